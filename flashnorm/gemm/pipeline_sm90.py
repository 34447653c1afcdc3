"""The main loop on Hopper: two warpgroups multiply 64 rows each."""

from collections.abc import Callable

import cutlass
from cutlass import Boolean, Int32, cute

from flashnorm.device import mma_sm90 as mma
from flashnorm.device import ptx, tiles
from flashnorm.device.tiles import PIECE_COLUMNS, Words
from flashnorm.gemm.ring import Ring
from flashnorm.gemm.variant import MMA_WARPS, TILE_DEPTH, Product

Visitor = Callable[[Int32, Words], Words]  # takes a piece of A and its first column, and returns what to multiply


class Pipeline(Ring):
    def __init__(self, product: Product, smem: cutlass.memory.SmemAllocator, stages: int) -> None:
        super().__init__(product, smem, stages, MMA_WARPS * product.tiling.cluster)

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
        result = tiles.accumulator(self.product.tiling.columns)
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
        result = tiles.accumulator(self.product.tiling.columns)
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
