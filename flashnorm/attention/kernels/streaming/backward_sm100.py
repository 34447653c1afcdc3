"""The streaming backward kernel on Blackwell. dK and dV stay in tensor memory.

Two warpgroups turn a step's scores and dP into P and dS, while one warp starts the next step's products and the last
step's gradients. A third warpgroup moves the transposed dQ to shared memory. No buffer serves two purposes, so nothing
depends on the order in which MMAs with different results complete. The warp that loads also draws the works.
"""

from typing import Any

import cutlass
from cutlass import Int32, const_expr, cute

from flashnorm.attention.kernels.config import UPSTREAM, K, Q, V
from flashnorm.attention.kernels.streaming.backward import RECORDS, BackwardCta, BackwardKernel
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
        self.keys_ready, self.products_empty = (mma.Handover(smem, count, WARPS) for count in (RECORDS, 1))
        self.products_ready, self.dq_ready = (mma.Handover(smem, 1, 1) for _ in range(2))
        self.ds_written, self.ds_empty = mma.Handover(smem, 1, WARPS), mma.Handover(smem, 1, 1)
        self.dq_moved, self.dq_added = mma.Handover(smem, 1, 4), Barriers(smem, RECORDS, 1)
        self.raws_read = Barriers(smem, RECORDS, WARPS, every_lane=True)

    @cute.jit
    def run(self) -> None:
        products = [self.keys_ready, self.products_ready, self.products_empty, self.ds_written, self.ds_empty]
        self.memory.begin([*self.barriers(), *products, self.dq_ready, self.dq_moved, self.dq_added, self.raws_read])
        if self.warp < MOVING:
            set_registers(REGISTERS, 0)
            self.for_each_work(Cta.differentiate)
        elif self.warp < PRODUCING:
            set_registers(REGISTERS, 2)
            if self.warp == MOVING:
                self.zero_unowned_rows()
            self.for_each_work(lambda cta: cta.for_each_step(cta.move_query_gradient))
        else:
            set_registers(REGISTERS, 3)
            if self.warp == PRODUCING:
                self.schedule(Cta.load)
            elif self.warp == PRODUCING + 1:
                self.for_each_work(Cta.load_all_statistics)
            elif self.warp == PRODUCING + 2:
                self.for_each_work(Cta.add_query_gradients)
            else:
                self.for_each_work(Cta.multiply)
        self.memory.end()

    def add_query_gradients(self) -> None:
        self.for_each_step(self.add_query_gradient)
        self.dq_added.arrive(self.number)

    # The warp that starts the MMAs

    @cute.jit
    def multiply(self) -> None:
        steps = self.work.steps
        self.keys_ready.wait(self.number)
        for step in cutlass.range(steps + 1, unroll=1):
            if step < steps:
                self.start_products(self.use_of(step), self.first_turn + step)
            if step > 0:
                self.start_gradients(self.use_of(step - 1), self.first_turn + step - 1)
        self.empty.wait_for_all_before(self.use_of(steps))
        self.release_raws()

    def release_raws(self) -> None:
        """A stage takes one arrival, which is otherwise that of this warp's MMAs."""
        if self.reloaded:
            self.raws_read.wait(self.number)
        for place in self.reloaded:
            self.empty.arrive(self.use_of_raw(place))

    @cute.jit
    def start_products(self, use: Int32, turn: Int32) -> None:
        self.full.wait(use)
        if const_expr(self.config.packed):
            queries = self.step(use)[0].queries
            for block in cutlass.range(queries >> 4, self.config.rows // WARP_ROWS, unroll=1):
                tiles.clear_rows_from(self.stage(use, Q).warp_rows(block), queries - block * WARP_ROWS)
                tiles.clear_rows_from(self.stage(use, UPSTREAM).warp_rows(block), queries - block * WARP_ROWS)
        self.products_empty.wait_for_previous(turn)
        mma.start(self.scores, self.sKV[K], self.stage(use, Q), accumulate=False, transpose_b=True)
        mma.start(self.dP, self.sKV[V], self.stage(use, UPSTREAM), accumulate=False, transpose_b=True)
        mma.commit(self.products_ready, turn)

    def start_gradients(self, use: Int32, turn: Int32) -> None:
        self.ds_written.wait(turn)
        mma.start(self.sums[V], self.weights, self.stage(use, UPSTREAM), accumulate=True)
        mma.start(self.sums[K], self.sS, self.stage(use, Q), accumulate=True)
        mma.commit(self.empty, use)
        self.dq_moved.wait_for_previous(turn)
        mma.start(self.dQ, self.sKV[K], self.sS, accumulate=False, transpose_a=True)
        mma.commit(self.dq_ready, turn)
        mma.commit(self.ds_empty, turn)

    # The warpgroup that moves dQ

    def move_query_gradient(self, step: Int32, head: Int32, tile: Int32) -> None:
        """The two shares are halves of the queries at head size 64, and of the channels at 128."""
        warp, rows, turn = self.warp & 3, self.config.share[0], self.first_turn + step
        narrow, queries = self.config.head_dim == 64, self.work.queries - tile * self.config.rows
        self.dq_ready.wait(turn)
        strips = [tiles.read_accumulator(self.dQ.rows(2 * warp + i).load()) for i in range(2 - narrow)]
        self.dq_moved.arrive(turn)
        for share in (0, 1):
            self.dq_empty.wait_for_previous(2 * turn + share)
        if narrow:
            for share in (0, 1):
                self.put(share, [warp * WARP_ROWS], [strips[0][2 * share : 2 * share + 2]], queries - share * rows)
        else:
            self.put(warp >> 1, [((warp & 1) * 2 + i) * WARP_ROWS for i in (0, 1)], strips, queries)
        ptx.fence_for_async_proxy()
        for share in (0, 1):
            self.dq_staged.arrive(2 * turn + share)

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
        self.keys_ready.arrive(self.number)
        self.for_each_step(lambda step, *_: self.score_gradient(ScoreStep(self, step)))
        # After these, the MMAs are through with K, and TMA with the buffer that the parameters' sums will take.
        self.ds_empty.wait_for_previous(self.first_turn + self.work.steps)
        self.dq_added.wait(self.number)
        self.leave_steps(self.sums)
        self.store_gradients(self.sums, lambda place: self.sums[place].rows(self.key_warp).load())

    def release_raw(self, place: int) -> None:
        if place == self.reloaded[-1]:
            self.raws_read.arrive(self.number)

    def score_gradient(self, step: ScoreStep) -> None:
        turn = step.turn
        self.full.wait(step.use)
        changes = step.changes(spare_registers=32)
        changes.draw()
        self.products_ready.wait(turn)
        scores, dP = (region.rows(self.key_warp).load() for region in (self.scores, self.dP))
        self.products_empty.arrive(turn)
        weights, slopes = step.weights_and_slopes(scores, changes, step.record.careful != 0)
        dS = [step.score_gradient(j, fragment, slopes) for j, fragment in enumerate(tiles.read_accumulator(dP))]
        self.ds_empty.wait_for_previous(turn)
        self.weights.rows(self.key_warp).write_operand(map(weights.words, step.fragments))
        step.own_rows.write_words(dS)
        ptx.fence_for_async_proxy()
        mma.wait_for_writes()
        self.ds_written.arrive(turn)


class StreamingBackward(BackwardKernel):
    cta = Cta
