"""A norm before a GEMM on Hopper. x passes through registers on its way to the tensor cores, and leaves its
moments there."""

import cutlass
from cutlass import Int32, const_expr, cute

from flashnorm.device import ptx, tiles
from flashnorm.device.barriers import initialise_barriers, sync_cluster
from flashnorm.device.control import when
from flashnorm.gemm.kernels.config import MMA_WARPS
from flashnorm.gemm.kernels.mainloop_sm90 import Mainloop
from flashnorm.gemm.kernels.pre_norm import PreNormCta, PreNormKernel
from flashnorm.gemm.kernels.schedule import TileCoord

PRODUCER_REGISTERS, MMA_REGISTERS = 40, 232


class Cta(PreNormCta):
    warps, measuring_warps = MMA_WARPS + 4, MMA_WARPS

    def make_mainloop(self, smem: cutlass.memory.SmemAllocator, stages: int) -> Mainloop:
        return Mainloop(self.config.gemm, smem, stages, self.warp)

    @cute.jit
    def run(self) -> None:
        initialise_barriers([self.mainloop.full, self.mainloop.empty, *self.handovers()])
        when(self.warp == MMA_WARPS, self.schedule.draw_second_cell)
        sync_cluster(self.tiling.cluster)
        if self.warp >= MMA_WARPS:
            cute.arch.setmaxregister_decrease(PRODUCER_REGISTERS)
            if self.warp == MMA_WARPS:
                self.schedule.produce(self.load)
            else:
                self.stage_ahead(self.warp - MMA_WARPS)
        else:
            cute.arch.setmaxregister_increase(MMA_REGISTERS)
            self.schedule.for_each_tile(self.compute)
            cute.arch.cp_async_bulk_wait_group(0, read=True)
        if const_expr(self.tiling.cluster > 1):
            sync_cluster(self.tiling.cluster)  # the peers signal this CTA's barriers until their last step

    def compute(self, number: Int32) -> None:
        (norm,) = self.lazy_norms(number, [self.warp])
        coord = TileCoord(*map(ptx.opaque, self.schedule.coord(number)))
        product = self.mainloop.multiply_visiting(number * self.steps, self.steps, norm.visit)
        whole, shifted = norm.finish(self.eps)
        self.finish(number, tiles.read_accumulator(product).__getitem__, shifted, coord, self.warp)
        self.save(whole, coord, self.warp)


class PreNorm(PreNormKernel):
    cta = Cta
