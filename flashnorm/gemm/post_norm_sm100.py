"""A norm after a product on Blackwell. Each of eight warps moves its own strip out of tensor memory and finishes it,
while the next tile is multiplied."""

from typing import Any

import cutlass
from cutlass import Int32, cute

from flashnorm.device import mma_sm100 as mma
from flashnorm.device import ptx
from flashnorm.gemm.epilogues import GradientEpilogue, NormEpilogue, SumEpilogue
from flashnorm.gemm.pipeline_sm100 import Pipeline
from flashnorm.gemm.post_norm import PostNormCta, PostNormKernel
from flashnorm.gemm.variant import (
    EPILOGUE_WARPS,
)

REGISTERS = (232, 232, 40)


class Cta(PostNormCta):
    epilogue_warps = EPILOGUE_WARPS["sm100"]

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.epilogue_warp = mma.strip_of(self.warp)

    def make_pipeline(self, smem: cutlass.memory.SmemAllocator, stages: int) -> Pipeline:
        return Pipeline(self.variant.product, smem, stages)

    @cute.jit
    def run(self) -> None:
        self.stage_bias()
        self.pipeline.begin(self.exchange_barriers())
        if self.warp < self.epilogue_warps:
            mma.set_registers(REGISTERS, 0)
            self.finish_strips()
        else:
            mma.set_registers(REGISTERS, 2)
            if self.warp == self.epilogue_warps:
                self.schedule.for_each_tile(self.load)
                self.pipeline.free.wait_for_all_before(self.schedule.count() * self.steps())
            elif self.warp == self.epilogue_warps + 1:
                self.schedule.for_each_tile(self.multiply)
        self.pipeline.end()

    def multiply(self, number: Int32) -> None:
        self.pipeline.multiply(number, self.steps(), self.pipeline.loaded)

    def wait_for_strip(self, use: Int32) -> None:
        number = ptx.divide(use, mma.STRIPS)[0]
        rows = self.pipeline.result(number, self.epilogue_warp)
        self.stage_strip(self.epilogue_warp, map(rows.source(at_once=4), range(rows.pieces)))
        self.pipeline.drained.arrive(number)
        cute.arch.sync_warp()

    def release_strip(self, use: Int32) -> None:
        cute.arch.sync_warp()


class PostNorm(PostNormKernel):
    cta, epilogue = Cta, NormEpilogue


class NormGradient(PostNormKernel):
    cta, epilogue = Cta, GradientEpilogue


class ProductSum(PostNormKernel):
    cta, epilogue = Cta, SumEpilogue
