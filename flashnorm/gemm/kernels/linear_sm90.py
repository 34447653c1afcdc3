"""The GEMM of `linear.py` on Hopper. With a lazy norm, x passes through registers on its way to the tensor cores, and
leaves its moments there. With an epilogue, three of the four producer warps run that, and the fourth does all the rest.
"""

import cutlass
from cutlass import Int32, const_expr, cute

from flashnorm.device import ptx, tiles
from flashnorm.device.barriers import initialise_barriers, sync_cluster
from flashnorm.device.registers import set_registers
from flashnorm.gemm.kernels.config import EPILOGUE_WARPS, MMA_WARPS
from flashnorm.gemm.kernels.epilogue import HandedOverTile, StripWalk
from flashnorm.gemm.kernels.linear import LinearCta
from flashnorm.gemm.kernels.mainloop_sm90 import Mainloop
from flashnorm.gemm.kernels.schedule import TileCoord

# For each warpgroup
DIRECT_REGISTERS, EPILOGUE_REGISTERS, LAZY_EPILOGUE_REGISTERS = (232, 232, 40), (160, 160, 184), (192, 192, 120)


class Cta(LinearCta):
    warps, measuring_warps, make_staged_tile = MMA_WARPS + 4, MMA_WARPS, HandedOverTile

    def make_mainloop(self, smem: cutlass.memory.SmemAllocator, stages: int) -> Mainloop:
        return Mainloop(self.gemm, smem, stages, self.warp)

    def registers(self) -> tuple[int, ...]:
        if not self.has_epilogue:
            return DIRECT_REGISTERS
        return EPILOGUE_REGISTERS if self.lazy is None else LAZY_EPILOGUE_REGISTERS

    @cute.jit
    def run(self) -> None:
        initialise_barriers([self.mainloop.full, self.mainloop.empty, *self.barriers])
        self.start(MMA_WARPS + EPILOGUE_WARPS["sm90"] * self.has_epilogue)
        sync_cluster(self.tiling.cluster)
        if self.warp >= MMA_WARPS:
            set_registers(self.registers(), 2)
            self.serve(self.warp - MMA_WARPS)
        else:
            set_registers(self.registers(), 0)
            self.schedule.for_each_tile(self.multiply if const_expr(self.lazy is None) else self.multiply_lazily)
            if const_expr(not self.has_epilogue):
                self.output.finish()
        if const_expr(self.tiling.cluster > 1):
            sync_cluster(self.tiling.cluster)  # the peers signal this CTA's barriers until their last step

    @cute.jit
    def serve(self, producer: Int32) -> None:
        if const_expr(self.has_epilogue):
            if producer < EPILOGUE_WARPS["sm90"]:
                self.finish_strips(producer)
            else:
                self.schedule.produce(self.load_and_stage)
        elif producer == 0:
            self.schedule.produce(self.load)
        else:
            self.stage_ahead(producer)

    def finish_strips(self, warp: Int32) -> None:
        StripWalk(self.config, self.epilogue, self.schedule, self.output, self.output.wait).run(warp)

    def load_and_stage(self, number: Int32, cell: Int32) -> None:
        if self.centred:
            self.sample_shifts(number)
        self.load(number, cell)
        if self.has_terms and not self.ends_in_16_bits:
            self.stage_terms(number)

    def before_16_bits(self, number: Int32) -> None:
        """Those steps free no stage until the columns' scales are there."""
        if self.has_epilogue:
            self.stage_terms(number)

    def multiply(self, number: Int32) -> None:
        product, scales = self.multiply_strip(number)
        self.finish(number, product.__getitem__, scales, self.schedule.coord(number), self.warp)

    def multiply_lazily(self, number: Int32) -> None:
        (norm,) = self.lazy_norms(number, [self.warp])
        coord = TileCoord(*map(ptx.opaque, self.schedule.coord(number)))
        product = self.mainloop.multiply_visiting(number * self.steps(), self.steps(), norm.visit)
        whole, shifted = norm.finish()
        self.finish(number, tiles.read_accumulator(product).__getitem__, shifted, coord, self.warp)
        self.save(whole, coord, self.warp)
