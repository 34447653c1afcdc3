"""The norm of a CTA's rows of x. Unless it is lazy, each CTA first works out their statistics."""

import operator

import cutlass
from cutlass import Float32, Int32, cute

from flashnorm.device import ptx
from flashnorm.device.control import Invariant, for_each
from flashnorm.device.fragments import Fragment, RowSums, across_lanes, multiply, quad_total
from flashnorm.device.norm import RowNorm, RowStatistics, mean_of
from flashnorm.device.tiles import lane_index
from flashnorm.device.vectors import Vector
from flashnorm.gemm.kernels.skinny.config import TILE_ROWS, SkinnyConfig, SkinnyTensors
from flashnorm.gemm.kernels.skinny.matrices import Matrix

_VECTORS_IN_FLIGHT = 8


class InputNorm(Invariant):
    def __init__(self, config: SkinnyConfig, tensors: SkinnyTensors, smem: cutlass.memory.SmemAllocator) -> None:
        self.config, self.tensors = config, tensors
        self.x, self.weight, self.bias = [Matrix.of([x]) for x in tensors[:3]]
        self.is_lazy, self.centred = config.norm in ("lazy", "weighted"), config.norm == "layer"
        self.room = Int32(smem.allocate(8 * config.tiling.rows, byte_alignment=8).toint())
        self.squares = cute.make_rmem_tensor(config.tiling.tiles, Float32) if config.norm == "lazy" else None

    def _means(self, rows: list[Int32], centres: list[Float32] | None, *, of_squares: bool) -> list[Float32]:
        """For a whole warp."""
        totals, count = cute.make_rmem_tensor(len(rows), Float32), -(-_VECTORS_IN_FLIGHT // len(rows))
        totals.fill(0.0)

        def step(first: Int32) -> None:
            columns, sums = [first + 8 * (32 * i + lane_index()) for i in range(count)], RowSums(chains=2)
            vectors = [[self.x.load(row, column) for row in rows] for column in columns]
            ptx.stop_reordering()
            for column, loaded in zip(columns, vectors, strict=True):
                fragment = RowNorm.centre([vector.values() for vector in loaded], centres)
                if centres is not None:
                    fragment = [[ptx.select(column < self.x.columns, x, 0.0) for x in row] for row in fragment]
                sums.add(fragment, fragment if of_squares else None)
            for i, total in enumerate(sums.result()):
                totals[i] += total

        for_each(Int32(0), self.x.columns, 8 * 32 * count, step)
        sums = across_lanes([totals[i] for i in range(len(rows))], 32, operator.add)
        return [mean_of(total, Float32(self.x.columns)) for total in sums]

    def prepare(self, first_row: Int32, warp: Int32) -> None:
        """For the whole CTA, whose warps share out the rows."""
        tiling = self.config.tiling
        if self.squares is not None:
            self.squares.fill(0.0)
        if self.is_lazy:
            return
        own = [warp + first for first in range(0, tiling.rows, tiling.warps)]
        rows = [first_row + row for row in own]
        means = self._means(rows, None, of_squares=False) if self.centred else None
        for i, variance in enumerate(self._means(rows, means, of_squares=True)):
            pair = Float32(0.0) if means is None else means[i], ptx.rsqrt(variance + self.tensors.eps)
            ptx.store("shared", self.room + 8 * own[i], pair, lane_index() == 0)
        cute.arch.sync_threads()
        places = [(lane_index() >> 2) + TILE_ROWS * tile for tile in range(tiling.tiles)]
        mean, rstd = map(list, zip(*[ptx.load("shared", self.room + 8 * x, Float32, 2) for x in places], strict=True))
        self.statistics = RowStatistics(mean if self.centred else None, rstd)

    def load_parameters(self, column: Int32) -> list[Vector | None]:
        return [None if x is None else x.load(0, column) for x in (self.weight, self.bias)]

    def apply(self, fragment: Fragment, parameters: list[Vector | None]) -> Fragment:
        weight, bias = parameters
        factors = weight and [x + self.tensors.weight_offset for x in weight.values()]
        if self.squares is not None:
            (sums := RowSums(chains=2)).add(fragment, times=fragment)
            for tile, total in enumerate(sums.result()):
                self.squares[tile] += total
        if self.is_lazy:
            return multiply(fragment, [factors] * len(fragment)) if factors else fragment
        return RowNorm(
            centred=self.centred,
            width=0,
            fragments=1,
            total=quad_total,
            eps=self.tensors.eps,
            weight=(lambda _: factors) if factors else None,
            bias=None if bias is None else lambda _: bias.values(),
        ).apply(0, fragment, self.statistics)

    def lazy_rstd(self, squares: list[Float32]) -> Float32:
        """From the parts of a row's sum."""
        return ptx.rsqrt(mean_of(sum(squares[1:], squares[0]), Float32(self.x.columns)) + self.tensors.eps)
