"""Converts several matrices to another dtype in one launch, and may scale them. Their widths are multiples of 8."""

from collections.abc import Sequence

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, cute

from flashnorm.device import ptx, vectors
from flashnorm.device.dependent_launch import IS_SUPPORTED, wait_at_start
from flashnorm.device.vectors import Vector, address_of
from flashnorm.gemm.kernels.config import Conversion

_THREADS, _IN_FLIGHT = 256, 4


class Convert:
    def __init__(self, config: None) -> None:
        pass

    @cute.jit
    def __call__(self, conversions: Sequence[Conversion], most_vectors: Int32, stream: CUstream) -> None:
        grid = cute.ceil_div(most_vectors, _THREADS * _IN_FLIGHT), len(conversions), 1
        self.convert(conversions).launch(grid=grid, block=(_THREADS, 1, 1), use_pdl=IS_SUPPORTED.get(), stream=stream)

    @cute.kernel
    def convert(self, conversions: Sequence[Conversion]) -> None:
        wait_at_start()
        block, number, _ = cute.arch.block_idx()
        for index in cutlass.range_constexpr(len(conversions)):
            if number == index:
                _convert(conversions[index], block * (_THREADS * _IN_FLIGHT) + cute.arch.thread_idx()[0])


def _convert(conversion: Conversion, first: Int32) -> None:
    source, destination, scale, factors = conversion
    loaded = []
    for index in range(_IN_FLIGHT):
        row, vector = ptx.divide(first + index * _THREADS, Int32(source.shape[1] >> 3))
        exists = row < source.shape[0]
        factor = scale if factors is None else scale * ptx.load_or(0.0, address_of(factors, row, 0), exists)[0]
        values = Vector.load(address_of(source, row, 8 * vector), source.element_type, 8, exists)
        loaded.append((address_of(destination, row, 8 * vector), values, factor, exists))
    for address, values, factor, exists in loaded:
        vectors.store(address, [x * factor for x in values.values()], destination.element_type, exists)
