"""The GEMM of `linear.py` on Blackwell. One warpgroup reads A from shared memory beside the MMA, for a lazy norm's
moments or for its columns' sums.

LayerNorm's rare shift has to reach the MMA, so there that warpgroup goes first, and writes shifted rows back.
"""

from functools import partial

import cutlass
from cutlass import Int32, cute

from flashnorm.device import ptx
from flashnorm.device import tcgen05 as mma
from flashnorm.device.barriers import Barriers
from flashnorm.device.control import when
from flashnorm.device.norm import RowStatistics
from flashnorm.device.records import RowValues
from flashnorm.device.registers import set_registers
from flashnorm.device.tiles import FRAGMENT_COLUMNS, Tile
from flashnorm.gemm.kernels.config import STRIPS, TILE_K
from flashnorm.gemm.kernels.epilogue import StagedTile, StripWalk
from flashnorm.gemm.kernels.lazy_norm import LazyNorm
from flashnorm.gemm.kernels.linear import LinearCta
from flashnorm.gemm.kernels.mainloop_sm100 import Mainloop

MEASURING, PRODUCING = 8, 12  # the first warps
LAZY_REGISTERS, REGISTERS = (168, 168, 120, 56), (200, 200, 56, 56)


class Cta(LinearCta):
    warps, measuring_warps, make_staged_tile = 16, 4, StagedTile

    def allocate(self, smem: cutlass.memory.SmemAllocator, stages: int, buffers: int) -> None:
        super().allocate(smem, stages, buffers)
        if self.lazy is not None:
            self.rstd, self.mean = (RowValues.allocate(smem, 2) for _ in range(2))
            self.measured, self.applied = (
                Barriers(smem, 2, n, every_lane=True) for n in (self.measuring_warps, STRIPS)
            )
            self.barriers += [self.measured, self.applied]

    def make_mainloop(self, smem: cutlass.memory.SmemAllocator, stages: int) -> Mainloop:
        is_visited = self.lazy is not None or self.arguments.column_sums is not None
        return Mainloop(self.gemm, smem, stages, self.measuring_warps * is_visited)

    def set_registers(self, warpgroup: int) -> None:
        set_registers(REGISTERS if self.lazy is None else LAZY_REGISTERS, warpgroup)

    @cute.jit
    def run(self) -> None:
        self.start(PRODUCING)
        self.mainloop.begin(self.barriers)
        if self.warp < MEASURING:
            self.set_registers(0)
            self.finish_tiles()
        elif self.warp < PRODUCING:
            self.set_registers(2)
            self.visit_tiles()
        else:
            self.set_registers(3)
            if self.warp == PRODUCING:
                self.mainloop.empty.wait_for_all_before(self.schedule.produce(self.load) * self.steps())
            elif self.warp == PRODUCING + 3:
                self.schedule.for_each_tile(self.multiply)
            else:
                self.stage_ahead(self.warp - PRODUCING)
        self.mainloop.end()

    def multiply(self, number: Int32) -> None:
        self.mainloop.multiply(number, self.steps(), visitors_first=self.centred)

    def visit_tiles(self) -> None:
        if self.mainloop.visited is not None:
            self.schedule.for_each_tile(self.sum_columns if self.lazy is None else self.measure)

    def sum_columns(self, number: Int32) -> None:
        self.mainloop.visit(number, self.steps(), self.column_sums(number, [(self.warp & 3) * 2 + i for i in (0, 1)]))

    def measure(self, number: Int32) -> None:
        strips = [mma.strips_of(self.warp)[0] + i for i in (0, 1)]
        norms = self.lazy_norms(number, strips)
        self.mainloop.visit(number, self.steps(), partial(self.measure_stage, strips, norms))
        results = [norm.finish() for norm in norms]
        self.applied.wait_for_previous(number)
        for strip, (whole, shifted) in zip(strips, results, strict=True):
            self.rstd.nth(number & 1).write(strip, shifted.rstd)
            if shifted.mean is not None:
                self.mean.nth(number & 1).write(strip, shifted.mean)
            self.save(whole, self.schedule.coord(number), strip)
        self.measured.arrive(number)

    def measure_stage(self, strips: list[Int32], norms: list[LazyNorm], step: Int32, stage: Tile) -> None:
        for strip, norm in zip(strips, norms, strict=True):
            rows = stage.warp_rows(strip)
            words = [norm.visit(step * TILE_K + j * FRAGMENT_COLUMNS, rows.words(j)) for j in range(rows.fragments)]
            if norm.shifts is not None:
                moved = cute.arch.vote_any_sync((norm.shifts[0] | norm.shifts[1]) != 0)
                when(moved, partial(rows.write_words, words))

    def finish_tiles(self) -> None:
        if self.has_epilogue:
            walk = StripWalk(self.config, self.epilogue, self.schedule, self.output, self.stage_strip)
            walk.run(mma.strip_of(self.warp))
        else:
            self.schedule.for_each_tile(self.drain)
            self.output.finish()

    def stage_strip(self, use: Int32) -> None:
        self.drain(ptx.divide(use, STRIPS)[0])
        cute.arch.sync_warp()

    def drain(self, number: Int32) -> None:
        strip, shifted = mma.strip_of(self.warp), None
        if self.lazy is not None:
            self.measured.wait(number)
            mean = self.mean.nth(number & 1).read(strip) if self.centred else None
            shifted = RowStatistics(mean, self.rstd.nth(number & 1).read(strip))
            self.applied.arrive(number)
        self.finish(number, self.mainloop.result(number, strip).source(), shifted, self.schedule.coord(number), strip)
        self.mainloop.drained.arrive(number)
