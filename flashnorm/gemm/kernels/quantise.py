"""Rounds matrices to FP8, by rows and transposed. They may be an activation's gradients or a norm's result, which it
computes on its way.

A scale depends on values that other CTAs read, and reading all of them twice would cost most of what FP8 gains. So a
first launch guesses each scale from a few columns, with room to spare. The second rounds, and notes any peak that does
not fit. The third redoes the tiles that have such a peak, and usually ends at once.
"""

import itertools
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64, cute

from flashnorm.device import fp8, ptx, vectors
from flashnorm.device.control import Invariant, for_each, rarely, take_job, when
from flashnorm.device.dependent_launch import IS_SUPPORTED, wait_at_start
from flashnorm.device.fragments import scale_rows
from flashnorm.device.hidden import HiddenUnits, Words
from flashnorm.device.norm import Affine, Channels, RowStatistics
from flashnorm.device.tiles import lane_index
from flashnorm.device.vectors import Vector, address_of
from flashnorm.gemm.kernels.config import (
    FP8_COLUMNS,
    FP8_ROWS,
    Fp8Copy,
    Fp8Job,
    Fp8Pass,
    Fp8Phase,
    Fp8Target,
    Normalising,
)

_THREADS = FP8_ROWS  # each has 8 by 8 values, so a warp stores whole sectors both ways
_FEWEST_CTAS, _FEWEST_CTAS_WITH_AN_ACTIVATION = 4, 3  # on an SM
_ALONG_ROW, _ALONG_COLUMN = (1, 2, 4), (8, 16)  # the lanes' bits
# Doublings over a typical large value. The largest row's is already high among the others, which need the range below.
_ROOM_IN_A_ROW, _ROOM_OVERALL = 6, 4

_BAND = 8  # CTAs that start together go down so many tiles, so that their transposed stores are neighbours

Block = list[list[Float32]]


def _across(peak: Int32, lane_bits: Sequence[int], combine: Callable[..., Int32] = cutlass.max) -> Int32:
    for bit in lane_bits:
        peak = Int32(combine(peak, ptx.bits_of(ptx.butterfly(ptx.float_of(peak), bit))))
    return peak


def _nth(peaks: Sequence[Int32], index: Int32) -> Int32:
    return reduce(lambda found, i: ptx.select(index == i, peaks[i], found, Int32), range(1, len(peaks)), peaks[0])


def _typical(peak: Int32) -> Int32:
    """Of a row, from its lanes' peaks. One outlier does not raise it, or the rest of the row would lose its digits."""
    return _across(_across(peak, _ALONG_ROW[:1], cutlass.min), _ALONG_ROW[1:])


def _read(peaks: cute.Tensor, index: Int32 | int, wanted: Boolean, path: str = ".nc") -> Int32:
    return ptx.load_or(0, address_of(peaks, index), wanted, Int32, 1, path)[0]


def _down(matrix: cute.Tensor, row: Int32, column: Int32) -> list[Int64]:
    """The addresses in eight rows."""
    step = Int64(matrix.stride[0]) * (matrix.element_type.width // 8)
    return [*itertools.accumulate([step] * 7, initial=address_of(matrix, row, column))]


def _unpacked(rows: Sequence[Words], dtype: ptx.DType) -> Block:
    return [Vector(words, dtype, 8).values() for words in rows]


def _raise_shared(peaks: cute.Tensor, peak: Int32) -> None:
    """Few warps raise it, so that they do not queue at one address."""
    leads = lane_index() == 0
    ptx.raise_to(address_of(peaks, 0), peak, leads & (peak > _read(peaks, 0, leads, ".relaxed.gpu")))


def _note_misfits(peaks: Sequence[Int32], bounds: Sequence[Int32], note: Callable[[list[Int32]], None]) -> None:
    misfits = [ptx.select(fp8.fits(peak, bound), 0, peak, Int32) for peak, bound in zip(peaks, bounds, strict=True)]
    when(cute.arch.vote_any_sync(reduce(operator.or_, misfits) != 0), partial(note, misfits))


def _write(copy: Fp8Copy, top: Int32, left: Int32, rows: Block, bounds: list[Int32], exist: list[Boolean]) -> None:
    scales, inverses = zip(*map(fp8.scale_and_inverse, bounds), strict=True)
    for address, values, inverse, exists in zip(_down(copy.values, top, left), rows, inverses, exist, strict=True):
        fp8.store(address, values, inverse, exists)

    def write_scales() -> None:
        for i, (scale, exists) in enumerate(zip(scales, exist, strict=True)):
            ptx.store("global", address_of(copy.scales, top) + 4 * i, [scale], exists & (left == 0))

    rarely(cute.arch.vote_any_sync(left == 0), write_scales)


class _Tile(Invariant):
    """A thread's 8 by 8 values of one."""

    def __init__(self, config: Fp8Pass, job: Fp8Job, down: Int32, across: Int32) -> None:
        self.config, self.phase, self.job, thread = config, config.phase, job, ptx.fresh("tid.x")
        self.top, self.left = down * FP8_ROWS + 8 * (thread >> 3), across * FP8_COLUMNS + 8 * (thread & 7)
        self.has_columns = self.left < job.inputs[0].shape[1]
        self.exist = [self.has_columns & (self.top + i < job.inputs[0].shape[0]) for i in range(8)]

    def of_rows(self, vector: cute.Tensor) -> list[Int32]:
        start = address_of(vector, self.top)
        return [ptx.load_or(0, start + 4 * i, exists, Int32)[0] for i, exists in enumerate(self.exist)]

    def raise_rows(self, peaks: cute.Tensor, found: Sequence[Int32]) -> None:
        """The eight lanes along the rows have found the same, and take one each."""
        own = lane_index() & 7
        row, peak = self.top + own, _nth(found, own)
        ptx.raise_to(address_of(peaks, row), peak, (row < self.job.inputs[0].shape[0]) & (peak != 0))

    def has_misfit(self) -> Boolean:
        """In the warp's rows."""
        found = [x for target in self.job.targets if target.by_rows for x in self.of_rows(target.by_rows.peaks)]
        found += [_read(x.transposed.peaks, 0, Boolean(True)) for x in self.job.targets if x.transposed]
        return cute.arch.vote_any_sync(reduce(operator.or_, found) != 0)

    def load(self, matrix: cute.Tensor) -> list[Words]:
        rows = zip(_down(matrix, self.top, self.left), self.exist, strict=True)
        return [Vector.load(at, matrix.element_type, 8, exists).words for at, exists in rows]

    def through_activation(self, activation: str, loaded: list[list[Words]]) -> list[list[Words]]:
        dtype, compressed = self.job.inputs[0].element_type, self.job.compressed
        if compressed is not None:
            exponents = map(ptx.load_half_or_zero, _down(compressed.exponents, self.top, self.left >> 3), self.exist)
            loaded = [*loaded, self.load(compressed.values), [[x] for x in exponents]]
        units, rows = HiddenUnits(activation, dtype), []
        for upstream, *given in ptx.paced(zip(*loaded, strict=True), 1):
            kept = given if compressed is None else fp8.expanded(given[0], given[1][0], dtype)
            rows.append(units.backward(upstream, kept, rebuilds=len(self.job.targets) > len(kept)))
        return [*map(list, zip(*rows, strict=True))]

    def through_norm(self, given: Normalising, block: Block) -> Block:
        def channels(table: cute.Tensor | None, group: Int32, offset: Float32 | float) -> Channels | None:
            if table is None:
                return None
            return lambda _: [
                x + offset for x in vectors.load_pieces(table, group, self.left, wanted=group < table.shape[0])
            ]

        def apply(rows: slice) -> Block:
            group = Int32(0) if given.rows_each is None else ptx.divide(self.top + rows.start, given.rows_each)[0]
            affine = Affine(channels(given.weight, group, given.weight_offset), channels(given.bias, group, 0.0))
            return affine.apply(0, block[rows], RowStatistics(mean[rows] or None, rstd[rows]))

        mean, rstd = [[] if x is None else [*map(ptx.float_of, self.of_rows(x))] for x in (given.mean, given.rstd)]
        together = 8 if given.rows_each is None else 1
        return [row for first in range(0, 8, together) for row in apply(slice(first, first + together))]

    def run(self) -> None:
        loaded, dtype = [*map(self.load, self.job.inputs)], self.job.inputs[0].element_type
        if self.config.activation is not None:
            loaded = self.through_activation(self.config.activation, loaded)
        action = {Fp8Phase.SAMPLE: self.sample, Fp8Phase.MEASURE: self.measure}.get(self.phase, self.round)
        for target, words in ptx.paced(zip(self.job.targets, loaded, strict=True), 1, len(loaded)):
            if target.in_16_bits is not None and self.phase == Fp8Phase.GUESSED:
                for at, row, exists in zip(
                    _down(target.in_16_bits, self.top, self.left), words, self.exist, strict=True
                ):
                    ptx.store("global", at, row, exists)
            block = _unpacked(words, dtype)
            action(target, block if self.job.norm is None else self.through_norm(self.job.norm, block))

    def sample(self, target: Fp8Target, block: Block) -> None:
        typical = [_typical(fp8.peak_of(row)) for row in block]
        if target.by_rows is not None:
            self.raise_rows(target.by_rows.guesses, [fp8.raised(x, _ROOM_IN_A_ROW) for x in typical])
        if target.transposed is not None:
            overall = fp8.raised(_across(reduce(cutlass.max, typical), _ALONG_COLUMN), _ROOM_OVERALL)
            _raise_shared(target.transposed.guesses, overall)

    def columns(self, target: Fp8Target, block: Block) -> Block:
        if target.factors is not None:
            block = scale_rows(block, [*map(ptx.float_of, self.of_rows(target.factors))])
        return [*map(list, zip(*block, strict=True))]

    def raise_row_peaks(self, copy: Fp8Copy, own: Sequence[Int32]) -> None:
        self.raise_rows(copy.peaks, [_across(peak, _ALONG_ROW) for peak in own])

    def measure(self, target: Fp8Target, block: Block) -> None:
        """In place of a guess. Each row of a transposed copy then has its own scale."""
        if target.by_rows is not None:
            self.raise_row_peaks(target.by_rows, [*map(fp8.peak_of, block)])
        if target.transposed is not None:
            peaks, own = (
                [_across(fp8.peak_of(x), _ALONG_COLUMN) for x in self.columns(target, block)],
                lane_index() >> 3,
            )
            for first in (0, 4):  # four lanes share the eight columns
                peak = _nth(peaks[first : first + 4], own)
                ptx.raise_to(address_of(target.transposed.peaks, self.left + first + own), peak, self.has_columns)

    def bounds(self, copy: Fp8Copy, read: Callable[[cute.Tensor], list[Int32]]) -> list[Int32]:
        """A peak that is noted lies above the guess. While they are being noted, none counts."""
        if self.phase == Fp8Phase.REPAIR:
            return [*map(Int32, map(cutlass.max, read(copy.guesses), read(copy.peaks)))]
        return read(copy.guesses if self.phase == Fp8Phase.GUESSED else copy.peaks)

    def of_columns(self, vector: cute.Tensor) -> list[Int32]:
        if self.phase == Fp8Phase.MEASURED:
            return [_read(vector, self.left + i, self.has_columns) for i in range(8)]
        return [_read(vector, 0, Boolean(True))] * 8

    def round(self, target: Fp8Target, block: Block) -> None:
        peaks = [*map(fp8.peak_of, block)]
        if (copy := target.by_rows) is not None:
            _write(copy, self.top, self.left, block, bounds := self.bounds(copy, self.of_rows), self.exist)
            if self.phase == Fp8Phase.GUESSED:
                _note_misfits(peaks, bounds, partial(self.raise_row_peaks, copy))
        if (copy := target.transposed) is not None:
            bounds, has_room = self.bounds(copy, self.of_columns), self.has_columns & (self.top < copy.values.shape[1])
            _write(copy, self.left, self.top, self.columns(target, block), bounds, [has_room] * 8)
            if self.phase == Fp8Phase.GUESSED:
                _note_misfits([reduce(cutlass.max, peaks)], bounds[:1], partial(self.raise_overall, copy))
        if target.sums is not None and self.phase != Fp8Phase.REPAIR:
            self.write_sums(target.sums, block)

    @staticmethod
    def raise_overall(copy: Fp8Copy, own: list[Int32]) -> None:
        _raise_shared(copy.peaks, _across(own[0], (*_ALONG_ROW, *_ALONG_COLUMN)))

    def write_sums(self, sums: cute.Tensor, block: Block) -> None:
        """Of the warp's 32 rows."""
        totals = [sum(rest, x) for x, *rest in zip(*block, strict=True)]
        for bit in _ALONG_COLUMN:
            totals = [x + ptx.butterfly(x, bit) for x in totals]
        vectors.store(address_of(sums, self.top >> 5, self.left), totals, Float32, (lane_index() < 8) & self.exist[0])


class Quantise:
    """Each matrix has a multiple of 8 columns. Any columns of a transposed copy beyond its rows get 0, or a
    norm's bias."""

    def __init__(self, config: Fp8Pass) -> None:
        self.config = config

    @cute.jit
    def __call__(self, jobs: Sequence[Fp8Job], stream: CUstream) -> None:
        grid = sum(map(_ctas, jobs)), 1, 1
        ctas = _FEWEST_CTAS if self.config.activation is None else _FEWEST_CTAS_WITH_AN_ACTIVATION
        self.quantise(jobs).launch(
            grid=grid,
            block=(_THREADS, 1, 1),
            min_blocks_per_mp=1 if self.config.phase == Fp8Phase.REPAIR else ctas,
            preferred_smem_carveout=0,  # without one, the DSL asks the driver
            use_pdl=IS_SUPPORTED.get(),
            stream=stream,
        )

    @cute.kernel
    def quantise(self, jobs: Sequence[Fp8Job]) -> None:
        wait_at_start()
        take_job(jobs, _ctas, cute.arch.block_idx()[0], partial(_take_tiles, self.config))


def _ctas(job: Fp8Job) -> Int32:
    return Int32(cute.ceil_div(job.inputs[0].shape[0], _BAND * FP8_ROWS)) * _BAND * job.stretches


def _take_tiles(config: Fp8Pass, job: Fp8Job, number: Int32) -> None:
    """One, or in a repair each `job.stretches`-th of a row of them."""
    column, in_band = ptx.divide(number, _BAND)
    band, first = ptx.divide(column, job.stretches)
    down = band * _BAND + in_band
    if config.phase == Fp8Phase.REPAIR:
        end = ptx.select(
            _Tile(config, job, down, first).has_misfit(), cute.ceil_div(job.inputs[0].shape[1], FP8_COLUMNS), 0, Int32
        )
        for_each(first, end, job.stretches, lambda across: _Tile(config, job, down, across).run())
    else:
        _Tile(config, job, down, first).run()
