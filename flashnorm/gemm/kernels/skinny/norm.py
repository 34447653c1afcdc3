"""The norm of a CTA's rows of x. Unless it is lazy, each CTA first works out their statistics."""

import operator

import cutlass
from cutlass import Float32, Int32, cute

from flashnorm.device import ptx, warp_mma
from flashnorm.device.control import Invariant, for_each
from flashnorm.device.dtypes import DSL_DTYPES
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
        self.dtype = DSL_DTYPES[config.dtype]
        self.on_pairs = self.is_lazy and all([x is None or x.dtype is self.dtype for x in (self.x, self.weight)])
        self.squares = cute.make_rmem_tensor(4 * config.tiling.tiles, Float32) if config.norm == "lazy" else None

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

    def _weigh_pairs(self, rows: list[list[Int32]], weight: Vector | None) -> list[list[Int32]]:
        """In a fifth of the instructions of fp32. A tile's squares are the diagonal of its product with itself."""
        zero, dtype = Int32(0), self.dtype
        for tile, words in enumerate(rows) if self.squares is not None else ():
            for low, high in (words[:2], words[2:]):
                warp_mma.accumulate(self.squares, tile, (low, zero, high, zero), (low, high), dtype)
        if weight is None:
            return rows
        offset = ptx.pack(self.tensors.weight_offset, self.tensors.weight_offset, dtype)

        def weighted(x: Int32, factor: Int32) -> Int32:
            return ptx.on_pairs("fma", x, factor, dtype, ptx.on_pairs("mul", x, offset, dtype))

        return [[*map(weighted, words, weight.words)] for words in rows]

    def apply(self, rows: list[Vector], parameters: list[Vector | None]) -> list[list[Int32]]:
        """Each tile's words for the MMA."""
        if self.on_pairs:
            return self._weigh_pairs([row.words for row in rows], parameters[0])
        return [ptx.pack_all(row, self.dtype) for row in self._in_fp32([row.values() for row in rows], parameters)]

    def own_squares(self) -> list[Float32]:
        """The lane's part of its row's sum, for each tile."""
        if (sums := self.squares) is None:
            return []
        firsts, quad = range(0, cute.size(sums), 4), lane_index() >> 2
        if not self.on_pairs:
            return [sums[i] for i in firsts]
        on_diagonal = quad >> 1 == lane_index() & 3
        return [ptx.select(on_diagonal, ptx.select(quad & 1 == 0, sums[i], sums[i + 1]), 0.0) for i in firsts]

    def _in_fp32(self, fragment: Fragment, parameters: list[Vector | None]) -> Fragment:
        weight, bias = parameters
        factors = weight and [x + self.tensors.weight_offset for x in weight.values()]
        if self.squares is not None:
            (sums := RowSums(chains=2)).add(fragment, times=fragment)
            for tile, total in enumerate(sums.result()):
                self.squares[4 * tile] += total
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
