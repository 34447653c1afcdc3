"""A norm after a GEMM on Blackwell. Each of eight warps moves its own strip out of tensor memory and finishes it,
while the next tile is multiplied."""

from typing import Any

import cutlass
from cutlass import Int32, cute

from flashnorm.device import ptx
from flashnorm.device import tcgen05 as mma
from flashnorm.gemm.kernels.config import (
    EPILOGUE_WARPS,
)
from flashnorm.gemm.kernels.epilogues import GradientEpilogue, NormEpilogue, SumEpilogue
from flashnorm.gemm.kernels.mainloop_sm100 import Mainloop
from flashnorm.gemm.kernels.post_norm import PostNormCta, PostNormKernel

REGISTERS = (232, 232, 40)


class Cta(PostNormCta):
    epilogue_warps = EPILOGUE_WARPS["sm100"]

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.epilogue_warp = mma.strip_of(self.warp)

    def make_mainloop(self, smem: cutlass.memory.SmemAllocator, stages: int) -> Mainloop:
        return Mainloop(self.config.gemm, smem, stages)

    @cute.jit
    def run(self) -> None:
        self.start()
        self.mainloop.begin(self.shared_barriers())
        if self.warp < self.epilogue_warps:
            mma.set_registers(REGISTERS, 0)
            self.finish_strips()
        else:
            mma.set_registers(REGISTERS, 2)
            if self.warp == self.epilogue_warps:
                self.mainloop.empty.wait_for_all_before(self.schedule.produce(self.load) * self.steps())
            elif self.warp == self.epilogue_warps + 1:
                self.schedule.for_each_tile(self.multiply)
        self.mainloop.end()

    def multiply(self, number: Int32) -> None:
        self.mainloop.multiply(number, self.steps(), self.mainloop.full)

    def wait_for_strip(self, use: Int32) -> None:
        number = ptx.divide(use, mma.STRIPS)[0]
        rows = self.mainloop.result(number, self.epilogue_warp)
        self.stage_strip(self.epilogue_warp, map(rows.source(at_once=4), range(rows.fragments)))
        self.mainloop.drained.arrive(number)
        cute.arch.sync_warp()

    def release_strip(self, use: Int32) -> None:
        cute.arch.sync_warp()


class PostNorm(PostNormKernel):
    cta, epilogue = Cta, NormEpilogue


class NormGradient(PostNormKernel):
    cta, epilogue = Cta, GradientEpilogue


class GemmSum(PostNormKernel):
    cta, epilogue = Cta, SumEpilogue
