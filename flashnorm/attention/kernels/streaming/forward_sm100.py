"""The streaming forward kernel on Blackwell. `attention/forward_sm100.py` has the warps' roles; warp 19 draws the
tiles and loads Q."""

import functools
from collections.abc import Callable

import cutlass
from cutlass import Int32, const_expr, cute

from flashnorm.attention.kernels.config import K, V
from flashnorm.attention.kernels.forward_sm100 import (
    FINISHING,
    LOADING,
    PREPARING,
    SCORING,
    SUMMING,
    WARPS,
    Job,
    Products,
    Weighing,
)
from flashnorm.attention.kernels.streaming.config import ForwardConfig
from flashnorm.attention.kernels.streaming.forward import ForwardCta, ForwardKernel, Roles
from flashnorm.device import tcgen05 as mma
from flashnorm.device.registers import set_registers

REGISTERS = (112, 112, 88, 120, 48)


class Cta(ForwardCta):
    """Step n has the pipeline's items 2n and 2n + 1."""

    @staticmethod
    def roles_of(config: ForwardConfig) -> Roles:
        return Roles(WARPS, PREPARING, 4, key_readers=1, finishing=4, issuers=2)

    def allocate(self, smem: cutlass.memory.SmemAllocator, kv_stages: int) -> None:
        super().allocate(smem, kv_stages)
        self.products = Products(self.config, smem)

    @cute.jit
    def run(self) -> None:
        self.products.memory.begin(self.barriers() + self.products.barriers())
        if self.warp < FINISHING:
            set_registers(REGISTERS, 0)
            self.weigh_tiles()
        elif self.warp < PREPARING:
            set_registers(REGISTERS, 2)
            self.for_each_tile(self.finish)
        elif self.warp < LOADING:
            set_registers(REGISTERS, 3)
            if const_expr(self.config.producers_take_queries or self.config.keys_on_load):
                self.prepare(draws=False)
        else:
            set_registers(REGISTERS, 4)
            if self.warp == LOADING:
                self.empty.wait_for_all_before(self.load_keys())
            elif self.warp == SCORING:
                self.for_each_tile(self.start_scores)
            elif self.warp == SUMMING:
                self.products.weights_empty.wait_for_all_before(self.for_each_tile(self.start_values))
            else:
                self.prepare(draws=True, transforms=False)
                self.zero_unowned_rows()
        self.products.memory.end()

    @cute.jit
    def for_each_tile(self, role: cutlass.Constexpr[Callable[[Int32, Int32, Int32], None]]) -> Int32:
        """`role` takes the tile, its first step and its blocks. Returns the number of steps."""
        tile, step = Int32(0), Int32(0)
        blocks = self.blocks_of(tile)
        while blocks > 0:
            role(tile, step, blocks)
            tile, step = tile + 1, step + blocks
            blocks = self.blocks_of(tile)
        return step

    @cute.jit
    def start_scores(self, tile: Int32, first: Int32, blocks: Int32) -> None:
        self.query_ready.wait(tile)
        for step in cutlass.range(first, first + blocks, unroll=1):
            self.ready.wait(2 * step)
            self.products.start_scores(step, self.query_tile(tile), self.kv_stage(K, 2 * step))
            mma.commit(self.empty, 2 * step)

    @cute.jit
    def start_values(self, tile: Int32, first: Int32, blocks: Int32) -> None:
        for step in cutlass.range(first, first + blocks, unroll=1):
            self.ready.wait(2 * step + 1)
            self.products.start_values(step, tile, self.kv_stage(V, 2 * step + 1), step > first)
            mma.commit(self.empty, 2 * step + 1)
        mma.commit(self.products.output_ready, tile)

    def weigh_tiles(self) -> None:
        weighing = Weighing(self.products, self.settings, self.warp, self.config.sums_rounded)

        def weigh(tile: Int32, first: Int32, blocks: Int32) -> None:
            close = functools.partial(self.close_softmax, tile, weighing.strip)
            places = functools.partial(self.corner, tile, weighing.strip), functools.partial(self.keys_before, tile)
            weighing.run(Job(tile, first, blocks, self.work(tile).position, self.work(tile).keys, close, *places))

        self.for_each_tile(weigh)

    @cute.jit
    def finish(self, tile: Int32, first: Int32, blocks: Int32) -> None:
        self.query_ready.wait(tile)
        self.products.wait_for_output(tile)
        first_strip, end = mma.strips_of(self.warp)
        for strip in cutlass.range(first_strip, end, unroll=1):
            self.finish_strip(tile, strip)
        self.products.output_empty.arrive(tile)
        self.query_empty.arrive(tile)

    def finish_strip(self, tile: Int32, strip: Int32) -> None:
        attended = functools.partial(self.products.attended, tile, strip)
        self.finish_rows(tile, strip, attended, self.products.output(tile, strip).hold)


class StreamingForward(ForwardKernel):
    cta = Cta
