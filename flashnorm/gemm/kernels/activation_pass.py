"""The activation and its backward as passes of their own, beside cuBLAS's products."""

from collections.abc import Sequence

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import cute

from flashnorm.device import ptx
from flashnorm.device.dependent_launch import IS_SUPPORTED, wait_at_start
from flashnorm.device.hidden import HiddenUnits, Words
from flashnorm.device.vectors import Vector, load_pieces, store_pieces

_THREADS = 128


class _Units(HiddenUnits):
    def _times(self, a: Words, b: Words) -> Words:
        """GPUs before Hopper cannot multiply pairs of bf16. This gives the same bits."""
        return self._pack([x * y for x, y in zip(self._unpack(a), self._unpack(b), strict=True)])


class ActivationPass:
    """The matrices have one shape. See `HiddenUnits` for their order."""

    def __init__(self, activation: str) -> None:
        self.activation = activation

    @cute.jit
    def __call__(self, inputs: Sequence[cute.Tensor], outs: Sequence[cute.Tensor], stream: CUstream) -> None:
        rows, columns = outs[0].shape
        grid = rows, cute.ceil_div(columns, 8 * _THREADS), 1
        self.activate(inputs, outs).launch(grid=grid, block=(_THREADS, 1, 1), use_pdl=IS_SUPPORTED.get(), stream=stream)

    @cute.kernel
    def activate(self, inputs: Sequence[cute.Tensor], outs: Sequence[cute.Tensor]) -> None:
        wait_at_start()
        self.run(inputs, outs)

    def run(self, inputs: Sequence[cute.Tensor], outs: Sequence[cute.Tensor]) -> None:
        (row, block, _), dtype = cute.arch.block_idx(), outs[0].element_type
        column = 8 * cutlass.Int32(block * _THREADS + cute.arch.thread_idx()[0])
        loaded = [ptx.pack_all(load_pieces(x, row, column), dtype) for x in inputs]
        for out, words in zip(outs, self.compute(_Units(self.activation, dtype), loaded, len(outs)), strict=True):
            store_pieces(out, row, column, values=Vector(words, dtype, 8).values())

    def compute(self, units: HiddenUnits, inputs: list[Words], results: int) -> list[Words]:
        return units.forward(inputs, keeps=results > 1)


class ActivationGradientPass(ActivationPass):
    def compute(self, units: HiddenUnits, inputs: list[Words], results: int) -> list[Words]:
        return units.backward(inputs[0], inputs[1:], rebuilds=results > 2)
