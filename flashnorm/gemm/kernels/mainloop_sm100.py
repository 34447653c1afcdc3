"""The main loop on Blackwell: one warp starts the MMAs, into two accumulators in turn. `number` counts the tiles."""

import cutlass
from cutlass import Int32, cute

from flashnorm.device import tcgen05 as mma
from flashnorm.device.barriers import Barriers
from flashnorm.gemm.kernels.config import Gemm
from flashnorm.gemm.kernels.pipeline import Pipeline


class Mainloop(Pipeline):
    def __init__(self, gemm: Gemm, smem: cutlass.memory.SmemAllocator, stages: int) -> None:
        """A stage is free once every CTA of the cluster has committed it."""
        super().__init__(gemm, smem, stages, gemm.tiling.cluster)
        self.memory = mma.TensorMemory(smem)
        self.results = self.memory.allocate(gemm.tiling.columns, 2)
        self.done, self.drained = mma.Handover(smem, 2, 1), mma.Handover(smem, 2, mma.STRIPS)

    def begin(self, others: list[Barriers]) -> None:
        self.memory.begin([self.full, self.empty, self.done, self.drained, *others], self.cluster)

    def end(self) -> None:
        self.memory.end(self.cluster)

    @cute.jit
    def multiply(
        self,
        number: Int32,
        steps: Int32,
        ready: cutlass.Constexpr[Barriers],
        read: cutlass.Constexpr[Barriers | None] = None,
    ) -> None:
        """`read` tells that other warps are through with a stage. They cannot arrive on `free` themselves: a peer that
        is a lap ahead would take their place."""
        self.drained.wait_for_previous(number)
        for step in cutlass.range(steps, unroll=1):
            use = number * steps + step
            ready.wait(use)
            mma.fence_after_sync()
            self._start(number, self.full.index(use), step > 0)
            if cutlass.const_expr(read is not None):
                read.wait(use)
            mma.commit(self.empty, use, self.cluster)
        mma.commit(self.done, number)

    def _start(self, number: Int32, index: Int32, accumulate: cutlass.Boolean) -> None:
        a, b = self.sA.nth(index), self.sB.nth(index)
        mma.start(self.results.nth(number & 1), a, b, accumulate=accumulate, transpose_b=self.gemm.k_major)

    def result(self, number: Int32, strip: Int32) -> mma.TensorRows:
        """Waits for it. Arrive on `drained` afterwards."""
        self.done.wait(number)
        return self.results.nth(number & 1).rows(strip)
