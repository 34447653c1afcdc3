"""The norm of a CTA's rows of x. Each CTA works out their statistics while its weights are on their way to L2."""

import operator

import cutlass
from cutlass import Float32, Int32, cute

from flashnorm.device import ptx
from flashnorm.device.control import Invariant, for_each
from flashnorm.device.fragments import Fragment, RowSums, across_lanes, quad_total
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
        self.room = Int32(smem.allocate(8 * config.rows, byte_alignment=8).toint())

    def _means(self, rows: list[Int32], centres: list[Float32] | None, *, of_squares: bool) -> list[Float32]:
        """For a whole warp."""
        totals, count = cute.make_rmem_tensor(len(rows), Float32), _VECTORS_IN_FLIGHT // len(rows)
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
        """For the whole CTA. A warp takes one row of each tile."""
        own = [warp + TILE_ROWS * tile for tile in range(self.config.tiles)]
        rows = [first_row + row for row in own]
        means = self._means(rows, None, of_squares=False) if self.config.centred else None
        for i, variance in enumerate(self._means(rows, means, of_squares=True)):
            pair = Float32(0.0) if means is None else means[i], ptx.rsqrt(variance + self.tensors.eps)
            ptx.store("shared", self.room + 8 * own[i], pair, lane_index() == 0)
        cute.arch.sync_threads()
        places = [(lane_index() >> 2) + TILE_ROWS * tile for tile in range(self.config.tiles)]
        mean, rstd = map(list, zip(*[ptx.load("shared", self.room + 8 * x, Float32, 2) for x in places], strict=True))
        self.statistics = RowStatistics(mean if self.config.centred else None, rstd)

    def load_parameters(self, column: Int32) -> list[Vector | None]:
        return [None if x is None else x.load(0, column) for x in (self.weight, self.bias)]

    def apply(self, fragment: Fragment, parameters: list[Vector | None]) -> Fragment:
        weight, bias = parameters
        return RowNorm(
            centred=bool(self.config.centred),
            width=0,
            fragments=1,
            total=quad_total,
            eps=self.tensors.eps,
            weight=None if weight is None else lambda _: [x + self.tensors.weight_offset for x in weight.values()],
            bias=None if bias is None else lambda _: bias.values(),
        ).apply(0, fragment, self.statistics)
