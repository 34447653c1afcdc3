"""The main loop on Hopper: two warpgroups multiply 64 rows each."""

from collections.abc import Callable
from functools import partial

import cutlass
from cutlass import Boolean, Int32, cute

from flashnorm.device import ptx, tiles
from flashnorm.device import wgmma as mma
from flashnorm.device.control import for_each
from flashnorm.device.tiles import FRAGMENT_COLUMNS, Tile, Words
from flashnorm.gemm.kernels.column_sums import ColumnSums
from flashnorm.gemm.kernels.config import MMA_WARPS, TILE_K, Gemm
from flashnorm.gemm.kernels.pipeline import Pipeline
from flashnorm.gemm.kernels.row_scales import RowScales

Visitor = Callable[[Int32, Words], Words]  # takes a fragment of A and its first column, and returns what to multiply


class Mainloop(Pipeline):
    def __init__(self, gemm: Gemm, smem: cutlass.memory.SmemAllocator, stages: int, warp: Int32) -> None:
        super().__init__(gemm, smem, stages, MMA_WARPS * gemm.tiling.cluster)
        self.warp = warp

    def _release(self, use: Int32) -> None:
        if self.cluster == 1:
            self.empty.arrive(use)
        else:
            lane = tiles.lane_index()
            cute.arch.sync_warp()
            ptx.arrive_in_peer(Int32(self.empty.at(use).toint()), lane % self.cluster, lane < self.cluster)

    def _as_fp8(self, pairs: cute.Tensor) -> cute.Tensor:
        """The same bytes. `cute.recast_tensor` would lose the swizzle."""
        start = cute.recast_ptr(pairs.iterator, self.sA.swizzle(), cutlass.Float8E4M3FN)
        return cute.make_tensor(start, cute.make_layout((pairs.shape[0], 2 * TILE_K), stride=(2 * TILE_K, 1)))

    def _start(self, result: cute.Tensor, a: cute.Tensor, b: cute.Tensor, accumulate: Boolean | bool) -> None:
        mma.start(result, a, b, accumulate=accumulate, transpose_b=self.gemm.k_major)

    def _take_step(
        self,
        result: cute.Tensor,
        use: Int32,
        accumulate: Boolean | bool,
        meanwhile: Callable[[Tile], None] | None,
        in_fp8: bool,
    ) -> None:
        """It frees the stage at once, and the other warpgroup fills the pause: with only three stages, a late load
        would otherwise hold up the next one too."""
        index = self.full.index(use)
        self.full.wait(use)
        a, b = self.sA.nth(index).row_block(self.warp >> 2), self.sB.nth(index).tensor()
        self._start(result, self._as_fp8(a) if in_fp8 else a, self._as_fp8(b) if in_fp8 else b, accumulate)
        if meanwhile is not None:
            meanwhile(self.sA.nth(index))
        mma.wait()
        self._release(use)

    def multiply(
        self, first_use: Int32, steps: Int32, sums: ColumnSums | None, scales: RowScales | None
    ) -> cute.Tensor:
        """A warpgroup's rows of one tile. With `scales` it is in FP8."""
        result = tiles.accumulator(self.gemm.tiling.columns)

        def take(step: Int32) -> None:
            meanwhile = None if sums is None else partial(sums, step)
            self._take_step(result, first_use + step, step > 0, meanwhile, scales is not None)
            if scales is not None:
                scales.after_step(step, result)

        for_each(Int32(0), steps, 1, take)
        return result

    def add_in_16_bits(self, result: cute.Tensor, first_use: Int32, steps: Int32) -> None:
        for_each(first_use, first_use + steps, 1, lambda use: self._take_step(result, use, True, None, False))

    @cute.jit
    def multiply_visiting(self, first_use: Int32, steps: Int32, visit: cutlass.Constexpr[Visitor]) -> cute.Tensor:
        """The same with A in registers. One half of a step is multiplied while the next is read."""
        result = tiles.accumulator(self.gemm.tiling.columns)
        for step in cutlass.range(steps, unroll=1):
            use = first_use + step
            self.full.wait(use)
            self._start_half(result, step, use, 0, visit)
            if step > 0:
                self._release(use - 1)
            self._start_half(result, step, use, 1, visit)
        mma.wait()
        self._release(first_use + steps - 1)
        return result

    def _start_half(self, result: cute.Tensor, step: Int32, use: Int32, half: int, visit: Visitor) -> None:
        """And waits for the half before it."""
        index, depth = self.full.index(use), TILE_K // 2
        firsts, rows = (
            range(half * depth, (half + 1) * depth, FRAGMENT_COLUMNS),
            self.sA.nth(index).warp_rows(self.warp),
        )
        read = {first: rows.words(first // FRAGMENT_COLUMNS) for first in firsts}
        a = tiles.operand_registers([visit(step * TILE_K + first, x) for first, x in read.items()], self.dtype)
        b = self.sB.nth(index).stretch(half, depth, of_columns=self.gemm.k_major)
        self._start(result, a, b, half > 0 or step > 0)
        mma.wait(still_running=1)
