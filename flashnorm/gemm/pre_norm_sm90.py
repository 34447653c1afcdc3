"""A norm before a product on Hopper. x passes through registers on its way to the tensor cores, and leaves its
moments there."""

import cutlass
from cutlass import Int32, const_expr, cute

from flashnorm.device import ptx, tiles
from flashnorm.device.barriers import initialise_barriers, sync_cluster
from flashnorm.gemm.pipeline_sm90 import Pipeline
from flashnorm.gemm.pre_norm import PreNormCta, PreNormKernel
from flashnorm.gemm.schedule import Place
from flashnorm.gemm.variant import MMA_WARPS

HELPER_REGISTERS, MMA_REGISTERS = 40, 232


class Cta(PreNormCta):
    warps, measuring_warps = MMA_WARPS + 4, MMA_WARPS

    def make_pipeline(self, smem: cutlass.memory.SmemAllocator, stages: int) -> Pipeline:
        return Pipeline(self.variant.product, smem, stages)

    @cute.jit
    def run(self) -> None:
        initialise_barriers([self.pipeline.loaded, self.pipeline.free, *self.handovers()])
        sync_cluster(self.tiling.cluster)
        if self.warp >= MMA_WARPS:
            cute.arch.setmaxregister_decrease(HELPER_REGISTERS)
            self.help(self.warp - MMA_WARPS)
        else:
            cute.arch.setmaxregister_increase(MMA_REGISTERS)
            self.schedule.for_each_tile(self.compute)
            cute.arch.cp_async_bulk_wait_group(0, read=True)
        if const_expr(self.tiling.cluster > 1):
            sync_cluster(self.tiling.cluster)  # the peers signal this CTA's barriers until their last step

    def compute(self, number: Int32) -> None:
        (norm,) = self.lazy_norms(number, [self.warp])
        place = Place(*map(ptx.opaque, self.schedule.place(number)))
        product = self.pipeline.multiply_visiting(number * self.steps, self.steps, norm.visit)
        whole, shifted = norm.finish(self.eps)
        self.finish(number, tiles.read_accumulator(product).__getitem__, shifted, place, self.warp)
        self.save(whole, place, self.warp)


class PreNorm(PreNormKernel):
    cta = Cta
