"""A norm after a GEMM on Hopper. Two warpgroups multiply and stage a strip each. Three more warps do the rest
meanwhile, so neither their arithmetic nor their wait for the rest of the row holds up the tensor cores."""

from typing import Any

import cutlass
from cutlass import Int32, const_expr, cute

from flashnorm.device.barriers import initialise_barriers, sync_cluster
from flashnorm.device.registers import set_registers
from flashnorm.gemm.kernels.config import EPILOGUE_WARPS, MMA_WARPS
from flashnorm.gemm.kernels.epilogue import HandedOverTile
from flashnorm.gemm.kernels.mainloop_sm90 import Mainloop
from flashnorm.gemm.kernels.post_norm import PostNormCta

# A fourth warpgroup would leave each thread too few at the start for ptxas to accept a 256-wide MMA.
REGISTERS = (160, 160, 184)


class Cta(PostNormCta):
    make_staged_tile, parameter_warps = HandedOverTile, MMA_WARPS + EPILOGUE_WARPS["sm90"]

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.epilogue_warp = self.warp - MMA_WARPS

    def make_mainloop(self, smem: cutlass.memory.SmemAllocator, stages: int) -> Mainloop:
        return Mainloop(self.gemm, smem, stages, self.warp)

    @cute.jit
    def run(self) -> None:
        initialise_barriers([self.mainloop.full, self.mainloop.empty, *self.barriers])
        self.start()
        sync_cluster(self.tiling.cluster)
        self.take_place()
        if self.warp < MMA_WARPS:
            set_registers(REGISTERS, 0)
            self.schedule.for_each_tile(self.multiply)
        else:
            set_registers(REGISTERS, 2)
            if self.epilogue_warp < self.epilogue_warps:
                self.finish_strips(self.staged.wait)
            else:
                self.schedule.produce(self.load)
        if const_expr(self.tiling.cluster > 1):
            sync_cluster(self.tiling.cluster)  # the peers signal this CTA's barriers until their last step

    def multiply(self, number: Int32) -> None:
        self.stage_strip(number, self.warp, *self.multiply_strip(number))
