"""The streaming backward kernel on Blackwell. dK and dV stay in tensor memory.

Two warpgroups turn a step's scores and dP into P and dS, while one warp starts the next step's products and the last
step's gradients. A third warpgroup moves the transposed dQ to shared memory. No buffer serves two purposes, so nothing
depends on the order in which MMAs with different results complete.
"""

from typing import Any

import cutlass
from cutlass import Int32, const_expr, cute

from flashnorm.attention.kernels.config import UPSTREAM, K, Q, V
from flashnorm.attention.kernels.streaming.backward import BackwardCta, BackwardKernel
from flashnorm.attention.kernels.streaming.backward_tile import WARPS, ScoreStep
from flashnorm.device import ptx, tiles
from flashnorm.device import tcgen05 as mma
from flashnorm.device.barriers import Barriers
from flashnorm.device.control import when
from flashnorm.device.fragments import Fragment
from flashnorm.device.registers import set_registers
from flashnorm.device.tiles import WARP_ROWS

MOVING, PRODUCING = WARPS, WARPS + 4  # the first warps
REGISTERS = (176, 176, 88, 72)


class Cta(BackwardCta):
    warps = PRODUCING + 4

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        smem, config, self.key_warp = self.smem, self.config, mma.strip_of(self.warp)
        self.memory = mma.TensorMemory(smem)
        self.sums = {place: self.memory.allocate(config.head_dim) for place in (K, V)}
        self.scores, self.dP, self.dQ = (self.memory.allocate(config.rows) for _ in range(3))
        self.weights = self.memory.allocate(config.rows // 2)
        self.keys_ready, self.products_empty = (mma.Handover(smem, 1, WARPS) for _ in range(2))
        self.products_ready, self.dq_ready = (mma.Handover(smem, 1, 1) for _ in range(2))
        self.ds_written, self.ds_empty = mma.Handover(smem, 1, WARPS), mma.Handover(smem, 1, 1)
        self.dq_moved, self.dq_added = mma.Handover(smem, 1, 4), Barriers(smem, 1, 1)

    @cute.jit
    def run(self) -> None:
        products = [self.keys_ready, self.products_ready, self.products_empty, self.ds_written, self.ds_empty]
        when(self.warp == PRODUCING, lambda: self.find_work(self.draw()))
        self.memory.begin([*self.barriers(), *products, self.dq_ready, self.dq_moved, self.dq_added])
        if self.warp < MOVING:
            set_registers(REGISTERS, 0)
            if self.work.keys > 0:
                self.differentiate()
        elif self.warp < PRODUCING:
            set_registers(REGISTERS, 2)
            if self.warp == MOVING:
                self.zero_unowned_rows()
            if self.work.keys > 0:
                self.for_each_step(self.move_query_gradient)
        else:
            set_registers(REGISTERS, 3)
            if self.work.keys > 0:
                if self.warp == PRODUCING + 3:
                    self.multiply()
                else:
                    self.produce(self.warp - PRODUCING)
                    when(self.warp == PRODUCING + 2, lambda: self.dq_added.arrive(Int32(0)))
        self.memory.end()

    # The warp that starts the MMAs

    @cute.jit
    def multiply(self) -> None:
        steps = self.work.steps
        self.keys_ready.wait(Int32(0))
        for use in cutlass.range(steps + 1, unroll=1):
            if use < steps:
                self.start_products(use)
            if use > 0:
                self.start_gradients(use - 1)
        self.empty.wait_for_all_before(steps)

    @cute.jit
    def start_products(self, use: Int32) -> None:
        self.full.wait(use)
        if const_expr(self.config.packed):
            queries = self.step(use)[0].queries
            for block in cutlass.range(queries >> 4, self.config.rows // WARP_ROWS, unroll=1):
                tiles.clear_rows_from(self.stage(use, Q).warp_rows(block), queries - block * WARP_ROWS)
                tiles.clear_rows_from(self.stage(use, UPSTREAM).warp_rows(block), queries - block * WARP_ROWS)
        self.products_empty.wait_for_previous(use)
        mma.start(self.scores, self.sKV[K], self.stage(use, Q), accumulate=False, transpose_b=True)
        mma.start(self.dP, self.sKV[V], self.stage(use, UPSTREAM), accumulate=False, transpose_b=True)
        mma.commit(self.products_ready, use)

    def start_gradients(self, use: Int32) -> None:
        self.ds_written.wait(use)
        mma.start(self.sums[V], self.weights, self.stage(use, UPSTREAM), accumulate=True)
        mma.start(self.sums[K], self.sS, self.stage(use, Q), accumulate=True)
        mma.commit(self.empty, use)
        self.dq_moved.wait_for_previous(use)
        mma.start(self.dQ, self.sKV[K], self.sS, accumulate=False, transpose_a=True)
        mma.commit(self.dq_ready, use)
        mma.commit(self.ds_empty, use)

    # The warpgroup that moves dQ

    def move_query_gradient(self, use: Int32, head: Int32, tile: Int32) -> None:
        """The two shares are halves of the queries at head size 64, and of the channels at 128."""
        warp, rows = self.warp & 3, self.config.share[0]
        narrow, queries = self.config.head_dim == 64, self.work.queries - tile * self.config.rows
        self.dq_ready.wait(use)
        strips = [tiles.read_accumulator(self.dQ.rows(2 * warp + i).load()) for i in range(2 - narrow)]
        self.dq_moved.arrive(use)
        for share in (0, 1):
            self.dq_empty.wait_for_previous(2 * use + share)
        if narrow:
            for share in (0, 1):
                self.put(share, [warp * WARP_ROWS], [strips[0][2 * share : 2 * share + 2]], queries - share * rows)
        else:
            self.put(warp >> 1, [((warp & 1) * 2 + i) * WARP_ROWS for i in (0, 1)], strips, queries)
        ptx.fence_for_async_proxy()
        for share in (0, 1):
            self.dq_staged.arrive(2 * use + share)

    def put(self, share: Int32 | int, channels: list[Int32], strips: list[list[Fragment]], queries: Int32) -> None:
        tile = self.sDq.nth(share)
        for channel, fragments in zip(channels, strips, strict=True):
            tile.put_transposed(channel, fragments, True)
        if self.config.packed:
            # The rows beyond go to the next sequence, and are 0 only if no key is NaN.
            when(queries < tile.rows, lambda: tile.clear_rows_from(queries, channels))

    # The two warpgroups

    def differentiate(self) -> None:
        for region in self.sums.values():
            region.rows(self.key_warp).clear()
        self.prepare_keys()
        mma.wait_for_writes()
        self.keys_ready.arrive(Int32(0))
        self.for_each_step(lambda use, *_: self.score_gradient(use))
        # After these, the MMAs are through with K, and TMA with the buffer that the parameters' sums will take.
        self.ds_empty.wait_for_previous(self.work.steps)
        self.dq_added.wait(Int32(0))
        self.finished.arrive(Int32(0))
        self.finished.wait(Int32(0))
        for place, region in self.sums.items():
            self.finish_keys(place, region.rows(self.key_warp).load())
        self.write_parameter_sums()

    def score_gradient(self, use: Int32) -> None:
        step = ScoreStep(self, use)
        self.full.wait(use)
        changes = step.changes(spare_registers=32)
        changes.draw()
        self.products_ready.wait(use)
        scores, dP = (region.rows(self.key_warp).load() for region in (self.scores, self.dP))
        self.products_empty.arrive(use)
        weights, slopes = step.weights_and_slopes(scores, changes, step.record.careful != 0)
        dS = [step.score_gradient(j, fragment, slopes) for j, fragment in enumerate(tiles.read_accumulator(dP))]
        self.ds_empty.wait_for_previous(use)
        self.weights.rows(self.key_warp).write_operand(map(weights.words, step.fragments))
        step.own_rows.write_words(dS)
        ptx.fence_for_async_proxy()
        mma.wait_for_writes()
        self.ds_written.arrive(use)


class StreamingBackward(BackwardKernel):
    cta = Cta
