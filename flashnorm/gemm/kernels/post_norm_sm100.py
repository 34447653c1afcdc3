"""A norm after a GEMM on Blackwell. Each of eight warps moves its own strip out of tensor memory and finishes it,
while the next tile is multiplied."""

from typing import Any

import cutlass
from cutlass import Int32, const_expr, cute

from flashnorm.device import ptx
from flashnorm.device import tcgen05 as mma
from flashnorm.device.registers import set_registers
from flashnorm.gemm.kernels.column_sums import VECTORS
from flashnorm.gemm.kernels.epilogue import StagedTile
from flashnorm.gemm.kernels.mainloop_sm100 import Mainloop
from flashnorm.gemm.kernels.post_norm import PostNormCta

REGISTERS = (232, 232, 40)
SUMMING_WARPS = 2  # the last


class Cta(PostNormCta):
    make_staged_tile, parameter_warps = StagedTile, mma.STRIPS

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.epilogue_warp = mma.strip_of(self.warp)

    def make_mainloop(self, smem: cutlass.memory.SmemAllocator, stages: int) -> Mainloop:
        return Mainloop(self.gemm, smem, stages, SUMMING_WARPS * (self.arguments.column_sums is not None))

    @cute.jit
    def run(self) -> None:
        self.start()
        self.mainloop.begin(self.barriers)
        self.take_place()
        if self.warp < self.epilogue_warps:
            set_registers(REGISTERS, 0)
            self.finish_strips(self.drain)
        else:
            set_registers(REGISTERS, 2)
            if self.warp == self.epilogue_warps:
                self.mainloop.empty.wait_for_all_before(self.schedule.produce(self.load) * self.steps())
            elif self.warp == self.epilogue_warps + 1:
                self.schedule.for_each_tile(self.multiply)
            elif const_expr(self.mainloop.visited is not None):
                self.schedule.for_each_tile(self.sum_columns)
        self.mainloop.end()

    def multiply(self, number: Int32) -> None:
        self.mainloop.multiply(number, self.steps())

    def sum_columns(self, number: Int32) -> None:
        vectors = [(self.warp & 1) + first for first in range(0, VECTORS, SUMMING_WARPS)]
        self.mainloop.visit(number, self.steps(), self.column_sums(number, vectors))

    def drain(self, use: Int32) -> None:
        number = ptx.divide(use, mma.STRIPS)[0]
        rows = self.mainloop.result(number, self.epilogue_warp)
        self.stage_strip(number, self.epilogue_warp, map(rows.source(at_once=4), range(rows.fragments)))
        self.mainloop.drained.arrive(number)
        cute.arch.sync_warp()
