"""A norm after a GEMM on Hopper. Two warpgroups multiply and stage a strip each. Three more warps do the rest
meanwhile, so neither their arithmetic nor their wait for the rest of the row holds up the tensor cores."""

from typing import Any

import cutlass
from cutlass import Int32, const_expr, cute

from flashnorm.device import tiles
from flashnorm.device.barriers import Barriers, initialise_barriers, sync_cluster
from flashnorm.gemm.kernels.config import (
    EPILOGUE_WARPS,
    MMA_WARPS,
)
from flashnorm.gemm.kernels.epilogues import GradientEpilogue, NormEpilogue, SumEpilogue
from flashnorm.gemm.kernels.mainloop_sm90 import Mainloop
from flashnorm.gemm.kernels.post_norm import PostNormCta, PostNormKernel

# A fourth warpgroup would leave each thread too few at the start for ptxas to accept a 256-wide MMA.
MMA_REGISTERS, EPILOGUE_REGISTERS = 160, 184


class Cta(PostNormCta):
    epilogue_warps = EPILOGUE_WARPS["sm90"]

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.epilogue_warp = self.warp - MMA_WARPS

    def allocate(self, smem: cutlass.memory.SmemAllocator, stages: int) -> None:
        super().allocate(smem, stages)
        # A barrier must always serve the same warp: one that skipped a phase could mistake it for its own.
        self.staged = Barriers(smem, MMA_WARPS * self.epilogue_warps, 1, every_lane=True)
        self.taken = Barriers(smem, MMA_WARPS, 1, every_lane=True)

    def make_mainloop(self, smem: cutlass.memory.SmemAllocator, stages: int) -> Mainloop:
        return Mainloop(self.config.gemm, smem, stages, self.warp)

    @cute.jit
    def run(self) -> None:
        initialise_barriers([self.mainloop.full, self.mainloop.empty, self.staged, self.taken, *self.shared_barriers()])
        self.start()
        sync_cluster(self.tiling.cluster)
        if self.warp < MMA_WARPS:
            cute.arch.setmaxregister_decrease(MMA_REGISTERS)
            self.schedule.for_each_tile(self.multiply)
        else:
            cute.arch.setmaxregister_increase(EPILOGUE_REGISTERS)
            if self.epilogue_warp < self.epilogue_warps:
                self.finish_strips()
            else:
                self.schedule.produce(self.load)
        if const_expr(self.tiling.cluster > 1):
            sync_cluster(self.tiling.cluster)  # the peers signal this CTA's barriers until their last step

    def multiply(self, number: Int32) -> None:
        fragments = tiles.read_accumulator(self.mainloop.multiply(number * self.steps(), self.steps()))
        use = number * MMA_WARPS + self.warp
        self.taken.wait_for_previous(use)
        self.stage_strip(self.warp, fragments)
        self.staged.arrive(use)

    def wait_for_strip(self, use: Int32) -> None:
        self.staged.wait(use)

    def release_strip(self, use: Int32) -> None:
        self.taken.arrive(use)


class PostNorm(PostNormKernel):
    cta, epilogue = Cta, NormEpilogue


class NormGradient(PostNormKernel):
    cta, epilogue = Cta, GradientEpilogue


class GemmSum(PostNormKernel):
    cta, epilogue = Cta, SumEpilogue
