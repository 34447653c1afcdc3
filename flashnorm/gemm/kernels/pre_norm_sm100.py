"""A norm before a GEMM on Blackwell. One warpgroup reads x from shared memory beside the MMA, for its moments.

LayerNorm's rare shift has to reach the MMA, so there that warpgroup goes first, and writes shifted rows back.
"""

import functools
from collections.abc import Callable

import cutlass
from cutlass import Int32, cute

from flashnorm.device import ptx
from flashnorm.device import tcgen05 as mma
from flashnorm.device.barriers import Barriers
from flashnorm.device.control import when
from flashnorm.device.norm import RowStatistics
from flashnorm.device.records import RowValues
from flashnorm.device.tiles import FRAGMENT_COLUMNS
from flashnorm.gemm.kernels.config import STRIPS, TILE_K
from flashnorm.gemm.kernels.lazy_norm import LazyNorm
from flashnorm.gemm.kernels.mainloop_sm100 import Mainloop
from flashnorm.gemm.kernels.pre_norm import PreNormCta, PreNormKernel

MEASURING, PRODUCING = 8, 12  # the first warps
REGISTERS = (168, 168, 120, 56)


class Cta(PreNormCta):
    warps, measuring_warps = 16, 4

    def allocate(self, smem: cutlass.memory.SmemAllocator, stages: int, buffers: int) -> None:
        super().allocate(smem, stages, buffers)
        self.rstd, self.mean = (RowValues.allocate(smem, 2) for _ in range(2))
        self.measured, self.applied = (Barriers(smem, 2, n, every_lane=True) for n in (self.measuring_warps, STRIPS))
        self.visited = Barriers(smem, self.mainloop.full.count, self.measuring_warps)

    def make_mainloop(self, smem: cutlass.memory.SmemAllocator, stages: int) -> Mainloop:
        return Mainloop(self.config.gemm, smem, stages)

    @cute.jit
    def run(self) -> None:
        when(self.warp == PRODUCING, self.schedule.draw_second_cell)
        self.mainloop.begin([*self.handovers(), self.measured, self.applied, self.visited])
        if self.warp < MEASURING:
            mma.set_registers(REGISTERS, 0)
            self.schedule.for_each_tile(self.scale)
            cute.arch.cp_async_bulk_wait_group(0, read=True)
        elif self.warp < PRODUCING:
            mma.set_registers(REGISTERS, 2)
            self.schedule.for_each_tile(self.measure)
        else:
            mma.set_registers(REGISTERS, 3)
            if self.warp == PRODUCING:
                self.mainloop.empty.wait_for_all_before(self.schedule.produce(self.load) * self.steps)
            elif self.warp == PRODUCING + 3:
                self.schedule.for_each_tile(self.multiply)
            else:
                self.stage_ahead(self.warp - PRODUCING)
        self.mainloop.end()

    def multiply(self, number: Int32) -> None:
        if self.config.centred:
            self.mainloop.multiply(number, self.steps, ready=self.visited)
        else:
            self.mainloop.multiply(number, self.steps, ready=self.mainloop.full, read=self.visited)

    def measure(self, number: Int32) -> None:
        strips = [mma.strips_of(self.warp)[0] + i for i in (0, 1)]
        norms = self.lazy_norms(number, strips)
        self.for_each_step(lambda step: self.visit(number * self.steps + step, step * TILE_K, strips, norms))
        results = [norm.finish(self.eps) for norm in norms]
        self.applied.wait_for_previous(number)
        for strip, (whole, shifted) in zip(strips, results, strict=True):
            self.rstd.nth(number & 1).write(strip, shifted.rstd)
            if shifted.mean is not None:
                self.mean.nth(number & 1).write(strip, shifted.mean)
            self.save(whole, self.schedule.coord(number), strip)
        self.measured.arrive(number)

    @cute.jit
    def for_each_step(self, action: cutlass.Constexpr[Callable[[Int32], None]]) -> None:
        for step in cutlass.range(self.steps, unroll=1):
            action(step)

    def visit(self, use: Int32, column: Int32, strips: list[Int32], norms: list[LazyNorm]) -> None:
        mainloop = self.mainloop
        mainloop.full.wait(use)
        for strip, norm in zip(strips, norms, strict=True):
            rows = mainloop.sA.nth(mainloop.full.index(use)).warp_rows(strip)
            words = [norm.visit(column + j * FRAGMENT_COLUMNS, rows.words(j)) for j in range(rows.fragments)]
            if norm.shifts is not None:
                moved = cute.arch.vote_any_sync((norm.shifts[0] | norm.shifts[1]) != 0)
                when(moved, functools.partial(rows.write_words, words))
        ptx.fence_for_async_proxy()
        self.visited.arrive(use)

    def scale(self, number: Int32) -> None:
        strip = mma.strip_of(self.warp)
        self.measured.wait(number)
        mean = self.mean.nth(number & 1).read(strip) if self.config.centred else None
        shifted = RowStatistics(mean, self.rstd.nth(number & 1).read(strip))
        self.applied.arrive(number)
        product = self.mainloop.result(number, strip).source()
        self.finish(number, product, shifted, self.schedule.coord(number), strip)
        self.mainloop.drained.arrive(number)


class PreNorm(PreNormKernel):
    cta = Cta
