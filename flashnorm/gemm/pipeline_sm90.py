"""The main loop on Hopper: one warp loads tiles of A and B into a ring, and two warpgroups multiply 64 rows each.

The CTAs of a cluster share one operand, and take turns at loading it for all. `use` counts a CTA's steps.
"""

from collections.abc import Callable
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32, cute
from cutlass.cute.nvgpu import cpasync

from flashnorm.device import mma_sm90 as mma
from flashnorm.device import ptx, tiles, tma
from flashnorm.device.barriers import Barriers
from flashnorm.device.control import Invariant, when
from flashnorm.device.dtypes import DSL_DTYPES
from flashnorm.device.tiles import PIECE_COLUMNS, SMEM_CAPACITY, Tile, Words
from flashnorm.gemm.variant import MMA_WARPS, TILE_DEPTH, TILE_ROWS, Product

_MOST_STAGES, _BARRIER_BYTES = 6, 384

Visitor = Callable[[Int32, Words], Words]  # takes a piece of A and its first column, and returns what to multiply


class Operands(NamedTuple):
    a: tma.Descriptor
    b: tma.Descriptor
    steps: Int32

    @classmethod
    def describe(cls, product: Product, mA: cute.Tensor, mB: cute.Tensor) -> "Operands":
        tiling = product.tiling
        own, shared = cpasync.CopyBulkTensorTileG2SOp(), cpasync.CopyBulkTensorTileG2SMulticastOp()
        shared = shared if tiling.cluster > 1 else own
        a = tma.describe(mA, TILE_ROWS, TILE_DEPTH, shared if tiling.spans_row else own)
        b = tma.describe(mB, *_b_shape(product), own if tiling.spans_row else shared)
        return cls(a, b, Int32(cute.ceil_div(mA.shape[1], TILE_DEPTH)))


def _b_shape(product: Product) -> tuple[int, int]:
    columns = product.tiling.columns
    return (columns, TILE_DEPTH) if product.depth_major else (TILE_DEPTH, columns)


def stages_beside(product: Product, other_bytes: int) -> int:
    stage = 2 * TILE_DEPTH * (TILE_ROWS + product.tiling.columns)
    return min((SMEM_CAPACITY - _BARRIER_BYTES - other_bytes) // stage, _MOST_STAGES)


class Pipeline(Invariant):
    def __init__(self, product: Product, smem: cutlass.memory.SmemAllocator, stages: int) -> None:
        self.product, self.cluster, self.dtype = product, product.tiling.cluster, DSL_DTYPES[product.dtype]
        self.sA = Tile.allocate(smem, TILE_ROWS, TILE_DEPTH, self.dtype, stages)
        self.sB = Tile.allocate(smem, *_b_shape(product), self.dtype, stages)
        self.loaded, self.free = Barriers(smem, stages, 1), Barriers(smem, stages, MMA_WARPS * self.cluster)
        self.warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())

    @cute.jit
    def load(self, operands: Operands, row: Int32, column: Int32, first_use: Int32, ahead: Int32 | None = None) -> None:
        """`ahead` is the first row of a tile of A to bring into L2, or negative."""
        for step in cutlass.range(operands.steps, unroll=1):
            self._load_step(operands, row, column, step * TILE_DEPTH, first_use + step)
            if cutlass.const_expr(ahead is not None):
                if Int32(ahead) >= 0:
                    tma.prefetch_at(operands.a, self.sA, (ahead, step * TILE_DEPTH))

    def _load_step(self, operands: Operands, row: Int32, column: Int32, depth: Int32, use: Int32) -> None:
        index, landed = self.loaded.index(use), self.loaded.at(use)
        a = (operands.a, self.sA.nth(index), (row, depth))
        b = (operands.b, self.sB.nth(index), (column, depth) if self.product.depth_major else (depth, column))
        shared, own = (a, b) if self.product.tiling.spans_row else (b, a)
        self.free.wait_for_previous(use)
        self.loaded.expect(use, self.sA.size + self.sB.size)
        tma.load_at(*own, landed)
        if self.cluster == 1:
            tma.load_at(*shared, landed)
        else:
            has_turn = ptx.divide(use, self.cluster)[1] == cute.arch.block_idx_in_cluster()
            when(has_turn, lambda: tma.load_at(*shared, landed, self.cluster))

    def _release(self, use: Int32) -> None:
        if self.cluster == 1:
            self.free.arrive(use)
        else:
            lane = tiles.lane_index()
            cute.arch.sync_warp()
            ptx.arrive_in_peer(Int32(self.free.at(use).toint()), lane % self.cluster, lane < self.cluster)

    def _start(self, result: cute.Tensor, a: cute.Tensor, b: cute.Tensor, accumulate: Boolean | bool) -> None:
        mma.start(result, a, b, accumulate=accumulate, transpose_b=self.product.depth_major)

    @cute.jit
    def multiply(self, first_use: Int32, steps: Int32) -> cute.Tensor:
        """A warpgroup's rows of one tile. It frees each stage at once, and the other warpgroup fills the pause: with
        only three stages, a late load would otherwise hold up the next one too."""
        result = mma.accumulator(self.product.tiling.columns)
        for step in cutlass.range(steps, unroll=1):
            use = first_use + step
            index = self.loaded.index(use)
            self.loaded.wait(use)
            self._start(result, self.sA.nth(index).row_block(self.warp >> 2), self.sB.nth(index).tensor(), step > 0)
            mma.wait()
            self._release(use)
        return result

    @cute.jit
    def multiply_visiting(self, first_use: Int32, steps: Int32, visit: cutlass.Constexpr[Visitor]) -> cute.Tensor:
        """The same with A in registers. One half of a step is multiplied while the next is read."""
        result = mma.accumulator(self.product.tiling.columns)
        for step in cutlass.range(steps, unroll=1):
            use = first_use + step
            self.loaded.wait(use)
            self._start_half(result, step, use, 0, visit)
            if step > 0:
                self._release(use - 1)
            self._start_half(result, step, use, 1, visit)
        mma.wait()
        self._release(first_use + steps - 1)
        return result

    def _start_half(self, result: cute.Tensor, step: Int32, use: Int32, half: int, visit: Visitor) -> None:
        """And waits for the half before it."""
        index, depth = self.loaded.index(use), TILE_DEPTH // 2
        firsts, rows = range(half * depth, (half + 1) * depth, PIECE_COLUMNS), self.sA.nth(index).warp_rows(self.warp)
        read = {first: rows.words(first // PIECE_COLUMNS) for first in firsts}
        a = tiles.operand_registers([visit(step * TILE_DEPTH + first, x) for first, x in read.items()], self.dtype)
        b = self.sB.nth(index).stretch(half, depth, of_columns=self.product.depth_major)
        self._start(result, a, b, half > 0 or step > 0)
        mma.wait(still_running=1)
