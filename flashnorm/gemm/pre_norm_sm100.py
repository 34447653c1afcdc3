"""A norm before a product on Blackwell. One warpgroup reads x from shared memory beside the MMA, for its moments.

LayerNorm's rare shift has to reach the MMA, so there that warpgroup goes first, and writes shifted rows back.
"""

import functools
from collections.abc import Callable
from typing import Any

import cutlass
from cutlass import Int32, cute

from flashnorm.device import mma_sm100 as mma
from flashnorm.device import ptx
from flashnorm.device.barriers import Barriers
from flashnorm.device.control import when
from flashnorm.device.norm import Statistics
from flashnorm.device.records import RowValues
from flashnorm.device.tiles import PIECE_COLUMNS
from flashnorm.gemm.lazy_norm import LazyNorm
from flashnorm.gemm.pipeline_sm100 import Pipeline
from flashnorm.gemm.pre_norm import PreNormCta, PreNormKernel
from flashnorm.gemm.variant import STRIPS, TILE_DEPTH

MEASURING, HELPING = 8, 12  # the first warps
REGISTERS = (168, 168, 120, 56)


class Cta(PreNormCta):
    warps, measuring_warps, own_bytes = 16, 4, 4 * RowValues.SIZE

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        smem = self.smem
        self.rstd, self.mean = (RowValues.allocate(smem, 2) for _ in range(2))
        self.measured, self.applied = (Barriers(smem, 2, n, every_lane=True) for n in (self.measuring_warps, STRIPS))
        self.visited = Barriers(smem, self.pipeline.loaded.count, self.measuring_warps)

    def make_pipeline(self, smem: cutlass.memory.SmemAllocator, stages: int) -> Pipeline:
        return Pipeline(self.variant.product, smem, stages)

    @cute.jit
    def run(self) -> None:
        self.pipeline.begin([*self.handovers(), self.measured, self.applied, self.visited])
        if self.warp < MEASURING:
            mma.set_registers(REGISTERS, 0)
            self.schedule.for_each_tile(self.scale)
            cute.arch.cp_async_bulk_wait_group(0, read=True)
        elif self.warp < HELPING:
            mma.set_registers(REGISTERS, 2)
            self.schedule.for_each_tile(self.measure)
        else:
            mma.set_registers(REGISTERS, 3)
            self.help(self.warp - HELPING)
            if self.warp == HELPING:
                self.pipeline.free.wait_for_all_before(self.schedule.count() * self.steps)
            elif self.warp == HELPING + 3:
                self.schedule.for_each_tile(self.multiply)
        self.pipeline.end()

    def multiply(self, number: Int32) -> None:
        if self.variant.centred:
            self.pipeline.multiply(number, self.steps, ready=self.visited)
        else:
            self.pipeline.multiply(number, self.steps, ready=self.pipeline.loaded, read=self.visited)

    def measure(self, number: Int32) -> None:
        strips = [mma.strips_of(self.warp)[0] + i for i in (0, 1)]
        norms = self.lazy_norms(number, strips)
        self.for_each_step(lambda step: self.visit(number * self.steps + step, step * TILE_DEPTH, strips, norms))
        results = [norm.finish(self.eps) for norm in norms]
        self.applied.wait_for_previous(number)
        for strip, (whole, shifted) in zip(strips, results, strict=True):
            self.rstd.nth(number & 1).write(strip, shifted.rstd)
            if shifted.mean is not None:
                self.mean.nth(number & 1).write(strip, shifted.mean)
            self.save(whole, self.schedule.place(number), strip)
        self.measured.arrive(number)

    @cute.jit
    def for_each_step(self, action: cutlass.Constexpr[Callable[[Int32], None]]) -> None:
        for step in cutlass.range(self.steps, unroll=1):
            action(step)

    def visit(self, use: Int32, column: Int32, strips: list[Int32], norms: list[LazyNorm]) -> None:
        pipeline = self.pipeline
        pipeline.loaded.wait(use)
        for strip, norm in zip(strips, norms, strict=True):
            rows = pipeline.sA.nth(pipeline.loaded.index(use)).warp_rows(strip)
            words = [norm.visit(column + j * PIECE_COLUMNS, rows.words(j)) for j in range(rows.pieces)]
            if norm.shifts is not None:
                moved = cute.arch.vote_any_sync((norm.shifts[0] | norm.shifts[1]) != 0)
                when(moved, functools.partial(rows.write_words, words))
        ptx.fence_for_async_proxy()
        self.visited.arrive(use)

    def scale(self, number: Int32) -> None:
        strip = mma.strip_of(self.warp)
        self.measured.wait(number)
        mean = self.mean.nth(number & 1).read(strip) if self.variant.centred else None
        shifted = Statistics(mean, self.rstd.nth(number & 1).read(strip))
        self.applied.arrive(number)
        product = self.pipeline.result(number, strip).source()
        self.finish(number, product, shifted, self.schedule.place(number), strip)
        self.pipeline.drained.arrive(number)


class PreNorm(PreNormKernel):
    cta = Cta
