"""The main loop on Hopper: two warpgroups multiply 64 rows each."""

from collections.abc import Callable

import cutlass
from cutlass import Boolean, Int32, cute

from flashnorm.device import ptx, tiles
from flashnorm.device import wgmma as mma
from flashnorm.device.tiles import FRAGMENT_COLUMNS, Words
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
        if self.gemm.fp8:
            a, b = self._as_fp8(a), self._as_fp8(b)
        mma.start(result, a, b, accumulate=accumulate, transpose_b=self.gemm.k_major)

    @cute.jit
    def multiply(
        self,
        first_use: Int32,
        steps: Int32,
        sums: cutlass.Constexpr[ColumnSums | None],
        scales: cutlass.Constexpr[RowScales | None],
    ) -> cute.Tensor:
        """A warpgroup's rows of one tile. It frees each stage at once, and the other warpgroup fills the pause: with
        only three stages, a late load would otherwise hold up the next one too."""
        result = tiles.accumulator(self.gemm.tiling.columns)
        for step in cutlass.range(steps, unroll=1):
            use = first_use + step
            index = self.full.index(use)
            self.full.wait(use)
            self._start(result, self.sA.nth(index).row_block(self.warp >> 2), self.sB.nth(index).tensor(), step > 0)
            if cutlass.const_expr(sums is not None):
                sums(step, self.sA.nth(index))
            mma.wait()
            self._release(use)
            if cutlass.const_expr(scales is not None):
                scales.after_step(step, result)
        return result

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
