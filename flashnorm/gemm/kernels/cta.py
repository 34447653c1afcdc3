"""What the CTAs of both GEMM kernels share. `number` counts a CTA's tiles."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, cute
from cutlass.cute.nvgpu import cpasync

from flashnorm.device import ptx, tma
from flashnorm.device.control import Invariant
from flashnorm.device.fragments import Fragment
from flashnorm.device.norm import Channels, RowStatistics
from flashnorm.device.tiles import WARP_ROWS, WIDEST_BLOCK, read_accumulator, write_accumulator
from flashnorm.gemm.kernels.column_sums import ColumnSums
from flashnorm.gemm.kernels.config import Config, Gemm, Grid, LayerTensors, LazyTensors, TeamTensors, Terms
from flashnorm.gemm.kernels.lazy_norm import apply_lazily
from flashnorm.gemm.kernels.pipeline import Ahead, Operands
from flashnorm.gemm.kernels.row_scales import BlockScales, RowScales
from flashnorm.gemm.kernels.schedule import TileCoord


class Layer(NamedTuple):
    operands: tuple[Operands, ...]
    terms: Sequence[Terms]
    width: Int32
    out: tma.Descriptor | None

    @classmethod
    def describe(cls, gemm: Gemm, tensors: LayerTensors) -> "Layer":
        """On the host."""
        inputs, weights, terms, out = tensors
        operands = tuple([Operands.describe(gemm, *pair) for pair in zip(inputs, weights, strict=True)])
        stored = None if out is None else tma.describe(out, WARP_ROWS, WIDEST_BLOCK, cpasync.CopyBulkTensorTileS2GOp())
        return cls(operands, terms, Int32(weights[0][0].shape[0 if gemm.k_major else 1]), stored)


class Arguments(NamedTuple):
    layers: tuple[Layer, ...]  # side by side. They have equally many steps, and there is only one before an epilogue.
    lazy: LazyTensors | None
    row_scales: cute.Tensor | None
    column_sums: cute.Tensor | None
    tensors: Any  # the epilogue's
    team: TeamTensors | None
    grid: Grid


class GemmCta(Invariant):
    warps: int
    schedule: Any
    mainloop: Any

    def __init__(self, config: Config, make_epilogue: Any, arguments: Arguments) -> None:
        self.config, self.gemm, self.tiling = config, config.gemm, config.gemm.tiling
        self.make_epilogue, self.arguments, self.layers = make_epilogue, arguments, arguments.layers
        self.ends_in_16_bits = self.gemm.fp8 and len(self.layers[0].operands) > 1  # with the adapters' term
        self.warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())

    def make_mainloop(self, smem: cutlass.memory.SmemAllocator, stages: int) -> Any:
        raise NotImplementedError

    def tiles_in_row(self) -> Int32 | int:
        raise NotImplementedError

    def steps(self) -> Int32:
        return sum((operands.steps for operands in self.layers[0].operands), Int32(0))

    def load_tile(self, number: Int32, row: Int32, ahead: Ahead, layer: Layer, column: Int32) -> None:
        use = number * self.steps()
        for i, operands in enumerate(layer.operands):
            if self.ends_in_16_bits and i > 0:
                self.before_16_bits(number)
            self.mainloop.load(operands, row, column, use, ahead)
            use += operands.steps

    def before_16_bits(self, number: Int32) -> None:
        """For the loading warp, between the loads in FP8 and the adapters'."""

    def column_scales(self, number: Int32) -> Channels:
        raise NotImplementedError

    def multiply_strip(self, number: Int32) -> tuple[list[Fragment], RowStatistics | None]:
        """For a warp that multiplies on Hopper. In FP8 it also returns the rows' scales, unless it has applied all."""
        first_use, given = number * self.steps(), self.arguments.row_scales
        if given is None:
            product = self.mainloop.multiply(first_use, self.steps(), self.column_sums(number, [self.warp]), None)
            return read_accumulator(product), None
        steps, top = self.layers[0].operands[0].steps, self.schedule.coord(number).row + self.warp * WARP_ROWS
        scales = RowScales(given, top) if cute.rank(given) == 1 else BlockScales(given, top, steps)
        product = self.mainloop.multiply(first_use, steps, None, scales)
        if not self.ends_in_16_bits:
            return read_accumulator(product), scales.of_sums()
        of_rows, of_columns, fragments = scales.of_sums(), self.column_scales(number), read_accumulator(product)
        numbered = ptx.paced(enumerate(fragments), every=2, total=len(fragments))
        write_accumulator(product, (apply_lazily(x, of_rows, of_columns(j), None, None) for j, x in numbered))
        self.mainloop.add_in_16_bits(product, first_use + steps, self.steps() - steps)
        return read_accumulator(product), None

    def column_sums(self, number: Int32, vectors: Iterable[Int32]) -> ColumnSums | None:
        if self.arguments.column_sums is None:
            return None
        coord = TileCoord(*map(ptx.opaque, self.schedule.coord(number)))
        return ColumnSums(self.arguments.column_sums, coord, self.tiles_in_row(), vectors)
