"""The main loop on Blackwell: one warp starts the MMAs, into two accumulators in turn. `number` counts the tiles.

In a pair, the first CTA's warp starts them for both. Each CTA's loads land on its own barrier, since its other warps
may read the stage too. The second CTA's warp waits for what the first's does, and relays that.
"""

from collections.abc import Callable
from typing import Any

import cutlass
from cutlass import Int32, cute

from flashnorm.device import ptx
from flashnorm.device import tcgen05 as mma
from flashnorm.device.barriers import Barriers, Relay
from flashnorm.device.tiles import Tile
from flashnorm.gemm.kernels.config import Gemm
from flashnorm.gemm.kernels.pipeline import Pipeline


class Mainloop(Pipeline):
    def __init__(self, gemm: Gemm, smem: cutlass.memory.SmemAllocator, stages: int, visitors: int) -> None:
        """A stage is free once every CTA of the cluster has committed it. In a pair, the two arrivals are the first
        CTA's commit and that of the CTA's own warp. `visitors` is the number of other warps that read each stage."""
        super().__init__(gemm, smem, stages, gemm.tiling.cluster)
        self.visited = Barriers(smem, stages, visitors) if visitors else None
        self.relay = Relay(smem, stages) if gemm.tiling.paired else None
        self.memory = mma.TensorMemory(smem, 1 + gemm.tiling.paired)
        self.results = self.memory.allocate(gemm.tiling.columns, 2)
        self.done, self.drained = mma.Handover(smem, 2, 1), mma.Handover(smem, 2, mma.STRIPS)

    def begin(self, others: list[Barriers]) -> None:
        optional = [barriers for barriers in (self.relay, self.visited) if barriers is not None]
        self.memory.begin([self.full, self.empty, self.done, self.drained, *optional, *others], self.cluster)

    def end(self) -> None:
        self.memory.end(self.cluster)

    @cute.jit
    def visit(self, number: Int32, steps: Int32, action: cutlass.Constexpr[Callable[[Int32, Tile], None]]) -> None:
        """For each visitor. `action` takes the step and its stage of A. Visitors cannot arrive on `empty` themselves: a
        peer that is a lap ahead would take their place."""
        assert self.visited is not None
        for step in cutlass.range(steps, unroll=1):
            use = number * steps + step
            self.full.wait(use)
            action(step, self.sA.nth(self.full.index(use)))
            ptx.fence_for_async_proxy()
            self.visited.arrive(use)

    def multiply(self, number: Int32, steps: Int32, *, visitors_first: bool = False) -> None:
        """They go first if they may change A."""
        self._multiply(number, steps, *((self.visited, None) if visitors_first else (self.full, self.visited)))

    @cute.jit
    def _multiply(
        self, number: Int32, steps: Int32, ready: cutlass.Constexpr[Any], read: cutlass.Constexpr[Any]
    ) -> None:
        self.drained.wait_for_previous(number)
        if cutlass.const_expr(self.relay is None):
            for step in cutlass.range(steps, unroll=1):
                use = number * steps + step
                ready.wait(use)
                self._start(number, use, step > 0)
                if cutlass.const_expr(read is not None):
                    read.wait(use)
                mma.commit(self.empty, use, self.cluster)
            mma.commit(self.done, number)
        else:
            self._multiply_in_pair(number, steps, ready, read)

    @cute.jit
    def _multiply_in_pair(
        self, number: Int32, steps: Int32, ready: cutlass.Constexpr[Any], read: cutlass.Constexpr[Any]
    ) -> None:
        assert self.relay is not None
        leads = cute.arch.make_warp_uniform(cute.arch.block_idx_in_cluster()) == 0
        for step in cutlass.range(steps, unroll=1):
            use = number * steps + step
            ready.wait(use)
            if leads:
                self.relay.wait(use)
                self._start(number, use, step > 0)
                mma.commit(self.empty, use, 2, paired=True)
            else:
                mma.fence_before_sync()  # the first step also relays that the accumulator is drained
                self.relay.arrive(use)
            if cutlass.const_expr(read is not None):
                read.wait(use)
            self.empty.arrive(use)
        if leads:
            mma.commit(self.done, number, 2, paired=True)

    def _start(self, number: Int32, use: Int32, accumulate: cutlass.Boolean) -> None:
        mma.fence_after_sync()
        a, b = self.sA.nth(self.full.index(use)), self.sB.nth(self.full.index(use))
        mma.start(self.results.nth(number & 1), a, b, accumulate=accumulate, transpose_b=self.gemm.k_major)

    def result(self, number: Int32, strip: Int32) -> mma.TensorRows:
        """Waits for it. Arrive on `drained` afterwards."""
        self.done.wait(number)
        return self.results.nth(number & 1).rows(strip)
