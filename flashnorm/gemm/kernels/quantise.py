"""Rounds a matrix to FP8. One kernel finds the largest magnitudes, and another scales by them and rounds.

A peak is a magnitude's bits as an integer, so infinity and NaN are the largest. A scale is a power of two.
"""

import math
from collections.abc import Sequence
from functools import reduce

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64, cute

from flashnorm.device import ptx
from flashnorm.device.vectors import Vector, address_of
from flashnorm.gemm.kernels.config import PEAK_EXPONENT, Fp8Copy

_WARPS, _IN_FLIGHT = 8, 8
_STRETCH = 32 * 8 * _IN_FLIGHT  # the columns of a row that a warp searches
_ROWS, _COLUMNS = _WARPS * 4 * 8, 8 * 8  # that a CTA rounds. A thread has 8 by 8, and a warp stores whole sectors.
_NOT_FINITE = 255  # as an exponent


def _load_peak(peaks: cute.Tensor, index: Int32 | int, wanted: Boolean, path: str = ".nc") -> Int32:
    return ptx.load_or(0, address_of(peaks, index), wanted, Int32, 1, path)[0]


class FindPeaks:
    """Raises `of_rows`, and the one entry of `overall`. Both start at 0, or at another matrix's."""

    def __init__(self, config: None) -> None:
        pass

    @cute.jit
    def __call__(
        self, x: cute.Tensor, of_rows: cute.Tensor | None, overall: cute.Tensor | None, stream: CUstream
    ) -> None:
        grid = cute.ceil_div(x.shape[0], _WARPS) * cute.ceil_div(x.shape[1], _STRETCH), 1, 1
        self.find_peaks(x, of_rows, overall).launch(grid=grid, block=(32 * _WARPS, 1, 1), stream=stream)

    @cute.kernel
    def find_peaks(self, x: cute.Tensor, of_rows: cute.Tensor | None, overall: cute.Tensor | None) -> None:
        _find_peaks(x, of_rows, overall)


def _find_peaks(x: cute.Tensor, of_rows: cute.Tensor | None, overall: cute.Tensor | None) -> None:
    block, stretch = ptx.divide(Int32(cute.arch.block_idx()[0]), Int32(cute.ceil_div(x.shape[1], _STRETCH)))
    warp, lane = ptx.divide(Int32(cute.arch.thread_idx()[0]), 32)
    row, columns = block * _WARPS + warp, [stretch * _STRETCH + 8 * (32 * i + lane) for i in range(_IN_FLIGHT)]
    exists = row < x.shape[0]
    loaded = [Vector.load(address_of(x, row, i), x.element_type, 8, exists & (i < x.shape[1])) for i in columns]
    peak = reduce(cutlass.max, [ptx.bits_of(y) & 0x7FFFFFFF for vector in loaded for y in vector.values()])
    for mask in (1, 2, 4, 8, 16):
        peak = cutlass.max(peak, ptx.bits_of(ptx.butterfly(ptx.float_of(Int32(peak)), mask)))
    if of_rows is not None:
        ptx.raise_to(address_of(of_rows, row), Int32(peak), exists & (lane == 0))
    if overall is not None:  # few warps raise it, so that they do not queue at one address
        is_larger = peak > _load_peak(overall, 0, lane == 0, ".relaxed.gpu")
        ptx.raise_to(address_of(overall, 0), Int32(peak), is_larger & (lane == 0))


class Quantise:
    """`by_rows` has a peak for each row. `transposed` has one for all, and any columns beyond x's rows get 0."""

    def __init__(self, config: None) -> None:
        pass

    @cute.jit
    def __call__(self, x: cute.Tensor, by_rows: Fp8Copy | None, transposed: Fp8Copy | None, stream: CUstream) -> None:
        grid = cute.ceil_div(x.shape[0], _ROWS) * cute.ceil_div(x.shape[1], _COLUMNS), 1, 1
        self.quantise(x, by_rows, transposed).launch(grid=grid, block=(32 * _WARPS, 1, 1), stream=stream)

    @cute.kernel
    def quantise(self, x: cute.Tensor, by_rows: Fp8Copy | None, transposed: Fp8Copy | None) -> None:
        _quantise(x, by_rows, transposed)


def _scale_and_inverse(peak: Int32) -> tuple[Float32, Float32]:
    """The rounding would turn infinity into 448. So a scale of NaN takes it to the product."""
    exponent = Int32(cutlass.max((peak >> 23) - PEAK_EXPONENT, 1))
    scale = ptx.select(peak >> 23 == _NOT_FINITE, math.nan, ptx.float_of(exponent << 23))
    return scale, ptx.float_of((254 - exponent) << 23)


def _store(address: Int64, values: Sequence[Float32], factor: Float32, wanted: Boolean) -> None:
    words = [ptx.pack_fp8([y * factor for y in values[first : first + 4]]) for first in (0, 4)]
    ptx.store("global", address, words, wanted)


def _quantise(x: cute.Tensor, by_rows: Fp8Copy | None, transposed: Fp8Copy | None) -> None:
    down, across = ptx.divide(Int32(cute.arch.block_idx()[0]), Int32(cute.ceil_div(x.shape[1], _COLUMNS)))
    thread = Int32(cute.arch.thread_idx()[0])
    top, left = down * _ROWS + 8 * (thread >> 3), across * _COLUMNS + 8 * (thread & 7)
    has_columns = left < x.shape[1]
    exist = [has_columns & (top + i < x.shape[0]) for i in range(8)]
    loaded = [Vector.load(address_of(x, top + i, left), x.element_type, 8, exist[i]) for i in range(8)]
    if by_rows is not None:
        for i, peak in enumerate([_load_peak(by_rows.peaks, top + i, exist[i]) for i in range(8)]):
            scale, inverse = _scale_and_inverse(peak)
            _store(address_of(by_rows.values, top + i, left), loaded[i].values(), inverse, exist[i])
            ptx.store("global", address_of(by_rows.scales, top + i), [scale], exist[i] & (left == 0))
    if transposed is not None:
        scale, inverse = _scale_and_inverse(_load_peak(transposed.peaks, 0, Boolean(True)))
        has_room = has_columns & (top < transposed.values.shape[1])
        for i, column in enumerate(zip(*[vector.values() for vector in loaded], strict=True)):
            _store(address_of(transposed.values, left + i, top), column, inverse, has_room)
            ptx.store("global", address_of(transposed.scales, left + i), [scale], has_columns & (top == 0))
