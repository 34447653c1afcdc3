"""The streaming backward kernel on Hopper.

P and dS are MMA operands straight from registers, where dK and dV stay too. Each of the two warpgroups has 64 of the
keys. Where dK and dV together would not fit in its registers, a block has only 64, and both
have the same keys: one computes P and dV, and hands the slopes to the other, which computes dS and dK. Either way they
meet over dS in shared memory, and each computes half of dQ. That comes a step late, so that neither waits for the
other.

A CTA takes one block of keys after another. Its fourth producer warp draws the next a few steps ahead.
"""

import functools
from collections.abc import Iterator
from typing import Any

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, const_expr, cute

from flashnorm.attention.kernels.config import K, V
from flashnorm.attention.kernels.streaming import shifts_sm90 as shifts
from flashnorm.attention.kernels.streaming.backward import BackwardCta, BackwardKernel
from flashnorm.attention.kernels.streaming.backward_tile import WARPS, ScoreStep
from flashnorm.attention.kernels.streaming.config import BackwardConfig
from flashnorm.device import ptx, tiles
from flashnorm.device import wgmma as mma
from flashnorm.device.barriers import Barriers, initialise_barriers
from flashnorm.device.control import Invariant, when
from flashnorm.device.sums import SumTile
from flashnorm.device.tiles import WARP_ROWS, Tile, Words

_SLOPES_WRITTEN = 2  # a named barrier
_STEPS_AHEAD = 3  # of the loads, when the next work is drawn


class KeySums(Invariant):
    """The accumulators that a warpgroup has, of dK and dV."""

    def __init__(self, places: tuple[int, ...], config: BackwardConfig) -> None:
        self.of = {place: tiles.accumulator(config.tile_width(place)) for place in places}
        for accumulator in self.of.values():
            accumulator.fill(0.0)

    def _vectors(self, buffer: Int64) -> Iterator[tuple[cute.Tensor, int, Int64]]:
        """Each four of the thread's values, and their place in a buffer that holds those of both warpgroups."""
        firsts = [(x, first) for x in self.of.values() for first in range(0, cute.size(x), 4)]
        own = buffer + 16 * Int32(cute.arch.thread_idx()[0])
        return ((x, first, own + index * (16 * 32 * WARPS)) for index, (x, first) in enumerate(firsts))

    def store_to(self, buffer: Int64) -> None:
        for accumulator, first, address in self._vectors(buffer):
            ptx.store("global", address, [accumulator[first + i] for i in range(4)])

    def add_from(self, buffer: Int64) -> None:
        for accumulator, first, address in ptx.paced(self._vectors(buffer), every=16, total=32):
            for i, x in enumerate(ptx.load("global", address, Float32, 4)):
                accumulator[first + i] += x


class TileStep(ScoreStep):
    cta: "Cta"

    def __init__(self, cta: "Cta", step: Int32, sums: KeySums) -> None:
        super().__init__(cta, step)
        self.sums = sums.of

    def run(self) -> None:
        cta, has_values, has_keys = self.cta, V in self.sums, K in self.sums
        cta.full.wait(self.use)
        if self.config.packed:
            when(self.record.queries < self.config.rows, self.clear_other_sequences)
        careful = self.record.careful != 0
        scores = self.start_product(K, self.sQ) if has_values else None
        dP_waits = has_values and self.config.scores.bias  # the bias takes its registers first
        dP = self.start_product(V, self.sDo) if has_keys and not dP_waits else None
        if scores is not None:
            changes = self.changes(spare_registers=32)
            changes.draw()
            mma.wait(still_running=(dP is not None) * (1 + self.config.shifts_by_mma))
            weights, slopes = self.weights_and_slopes(scores, changes, careful)
        dP = self.start_product(V, self.sDo) if has_keys and dP_waits else dP
        rounded: list[Words] = []  # P, fragment by fragment as dS frees the registers
        if dP is None:
            rounded = [weights.words(j) for j in self.fragments]
            self.share([slopes.words(j) for j in self.fragments])
            cute.arch.barrier_arrive(barrier_id=_SLOPES_WRITTEN, number_of_threads=32 * WARPS)
        else:
            mma.wait()
            if scores is None:
                cute.arch.barrier(barrier_id=_SLOPES_WRITTEN, number_of_threads=32 * WARPS)
            dS, at_once = [], 1 if self.config.packed else 2  # for want of registers
            for j, fragment in enumerate(
                ptx.paced(tiles.read_accumulator(dP), every=at_once, total=len(self.fragments))
            ):
                dS.append(self.score_gradient(j, fragment, self.own_rows if scores is None else slopes))
                if scores is not None:
                    rounded.append(weights.words(j))
        self.add_gradients(rounded, dS if has_keys else [])

    def add_gradients(self, weights: list[Words], dS: list[Words]) -> None:
        cta, previous = self.cta, QueryGradient(self.cta, self.step)
        overlaps = not self.config.computes_dq_last
        if overlaps:
            previous.start()
        if V in self.sums:
            mma.start(self.sums[V], tiles.operand_registers(weights, cta.dtype), self.sDo.tensor(), accumulate=True)
        if K in self.sums:
            mma.start(self.sums[K], tiles.operand_registers(dS, cta.dtype), self.sQ.tensor(), accumulate=True)
            self.share(dS)
        if overlaps and self.config.shifts_by_mma:
            # The fence that follows dQ serves dS too.
            previous.finish(still_running=len(self.sums))
            when(self.step == 0, ptx.fence_for_async_proxy)
            cta.ds_written.arrive(self.turn)
        else:
            ptx.fence_for_async_proxy()
            cta.ds_written.arrive(self.turn)
            if overlaps:
                previous.finish(still_running=len(self.sums))
        mma.wait()
        cta.empty.arrive(self.use)
        if not overlaps:
            previous.start()
            previous.finish(still_running=0)

    def clear_other_sequences(self) -> None:
        for tile in (self.sQ, self.sDo):
            inside = self.cta.warp < len(self.fragments)
            left = ptx.select(inside, self.record.queries - self.cta.warp * WARP_ROWS, WARP_ROWS, Int32)
            tiles.clear_rows_from(tile.warp_rows(self.cta.warp), left)
        self.cta.meet_from_any_code()

    def start_product(self, place: int, queries: tiles.Tile) -> cute.Tensor:
        result, own_keys = tiles.accumulator(self.config.rows), self.cta.sKV[place].row_block(self.cta.key_warp >> 2)
        mma.start(result, own_keys, queries.tensor(), accumulate=False, transpose_b=True)
        if self.config.shifts_by_mma:
            shifts.start_adding(result, self.cta.sHalves, self.cta.shifts(self.use, place))
        return result

    def share(self, fragments: list[Words]) -> None:
        self.cta.ds_empty.wait_for_previous(self.turn + 1)
        for j, words in enumerate(fragments):
            self.own_rows.put(j, words)


class QueryGradient:
    """A warpgroup's share of dQ, for the step before `step`.

    The first step computes one too, and drops it: a branch around an MMA would serialise them all.

    Beyond head size 32 it is transposed, and an MMA gives 64 channels. The second warpgroup's end with the tile's, and
    it drops those that the first has too. A narrower tile is read on into V, and those channels are never added to dQ.
    """

    def __init__(self, cta: "Cta", step: Int32) -> None:
        self.cta, self.config, self.step, self.turn = cta, cta.config, step, cta.first_turn + step
        (rows, channels), self.is_transposed = cta.config.share, cta.config.head_dim > 32
        columns = rows if self.is_transposed else cta.config.head_dim
        self.accumulators = [tiles.accumulator(columns) for _ in range(channels // 64)]
        self.second_start = max(cta.config.head_dim - channels, 0)

    def start(self) -> None:
        cta, size = self.cta, self.config.head_dim
        keys, sS = cta.sKV[K], cta.sS.nth((self.turn + 1) & 1)
        cta.ds_written.wait_for_previous(self.turn + 1)
        for index, result in enumerate(self.accumulators):
            block = (cta.warpgroup * self.second_start + 64 * index) >> (keys.block_columns.bit_length() - 1)
            dS = sS.columns_from(cta.warpgroup) if size <= 64 else sS.tensor()
            operands = (keys.columns_from(block), dS) if self.is_transposed else (dS, keys.tensor())
            mma.start(result, *operands, accumulate=False, transpose_a=True)

    def finish(self, still_running: int) -> None:
        mma.wait(still_running)
        self.cta.ds_empty.arrive(self.turn)
        when(self.step > 0, self.stage)

    def queries_left(self) -> Int32:
        """In the share. The rows beyond go to the next sequence, and are 0 only if no key is NaN. Only the first steps
        have that tile."""
        cta, rows = self.cta, self.config.share[0]
        left = cta.work.queries - cta.last_tile_start() - cta.warpgroup * (self.config.rows - rows)
        return ptx.select(self.step <= cta.heads, left, rows, Int32)

    def stage(self) -> None:
        cta, number = self.cta, 2 * (self.turn - 1) + self.cta.warpgroup
        tile, first = cta.sDq.nth(cta.warpgroup), (cta.warp & 3) * WARP_ROWS
        cta.dq_empty.wait_for_previous(number)
        if self.is_transposed:
            self.put_transposed(tile, first)
        else:
            rows = self.queries_left() if self.config.packed else None
            tile.put(first, tiles.read_accumulator(self.accumulators[0]), rows)
        ptx.fence_for_async_proxy()
        cta.dq_staged.arrive(number)

    def put_transposed(self, tile: SumTile, first: Int32) -> None:
        overlap = self.second_start and self.config.share[1] - self.second_start
        first -= overlap and overlap * self.cta.warpgroup
        channels = [first + 64 * index for index in range(len(self.accumulators))]
        own = [64 * index >= overlap or channel >= 0 for index, channel in enumerate(channels)]
        for channel, accumulator, wanted in zip(channels, self.accumulators, own, strict=True):
            tile.put_transposed(channel, tiles.read_accumulator(accumulator), wanted)
        if self.config.packed:
            queries = self.queries_left()
            for channel, wanted in zip(channels, own, strict=True):
                when((queries < tile.rows) & wanted, functools.partial(tile.clear_rows_from, queries, [channel]))


class Cta(BackwardCta):
    warps = WARPS + 4

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.key_warp = self.warp & (self.key_warps - 1)
        self.met = Barriers(self.smem, 1, WARPS, every_lane=True)
        self.ds_written, self.ds_empty = (Barriers(self.smem, 2, WARPS) for _ in range(2))
        self.nearly_loaded = Barriers(self.smem, 1, 1)

    def allocate_tiles(self, smem: cutlass.memory.SmemAllocator) -> None:
        config = self.config
        if config.shifts_by_mma:
            self.sShifts = Tile.allocate(smem, config.rows, shifts.TERMS, cutlass.BFloat16, 2 * config.stages)
            self.sHalves = Tile.allocate(smem, 64, shifts.TERMS, cutlass.BFloat16)

    def shifts(self, use: Int32, place: int) -> Tile:
        """Of the products with K or with V."""
        return self.sShifts.nth(2 * self.full.index(use) + (place - K))

    def stage_shifts(
        self, use: Int32, columns: list[Int32], shifted: list[tuple[Float32, ...]], careful: Boolean
    ) -> None:
        config = self.config
        if config.shifts_by_mma:
            for column, (offset, delta) in zip(columns, shifted, strict=True):
                shifts.put(self.shifts(use, K), column, ptx.select(careful, 0.0, offset), column < config.rows)
                shifts.put(self.shifts(use, V), column, delta, column < config.rows)
            ptx.fence_for_async_proxy()

    @cute.jit
    def run(self) -> None:
        initialise_barriers([*self.barriers(), self.met, self.ds_written, self.ds_empty, self.nearly_loaded])
        cute.arch.sync_threads()
        if self.warp >= WARPS:
            cute.arch.setmaxregister_decrease(self.config.registers[1])
            if self.warp == WARPS + 3:
                self.schedule(lambda cta: cta.nearly_loaded.wait(cta.number))
                self.zero_unowned_rows()
            else:
                self.for_each_work(Cta.produce)
        else:
            cute.arch.setmaxregister_increase(self.config.registers[0])
            if const_expr(self.config.shifts_by_mma):
                shifts.fill_with_halves(self.sHalves)
            if const_expr(self.key_warps == WARPS):
                self.for_each_work(lambda cta: cta.differentiate((K, V)))
            elif self.warpgroup == 0:
                self.for_each_work(lambda cta: cta.differentiate((V,)))
            else:
                self.for_each_work(lambda cta: cta.differentiate((K,)))

    # The producer warps

    @cute.jit
    def produce(self) -> None:
        if self.warp == WARPS:
            self.load()
        elif self.warp == WARPS + 1:
            self.load_all_statistics()
        else:
            self.for_each_step(self.add_query_gradient)

    def note_loading(self, step: Int32) -> None:
        when(step == cutlass.max(self.work.steps - _STEPS_AHEAD, 0), lambda: self.nearly_loaded.arrive(self.number))

    def load(self) -> None:
        super().load()
        when(self.work.steps == 0, lambda: self.nearly_loaded.arrive(self.number))

    # The two warpgroups

    def meet_from_any_code(self) -> None:
        """They must reach a named barrier from the same code. Two phases leave this one's parity as it was."""
        for phase in map(Int32, (0, 1)):
            self.met.arrive(phase)
            self.met.wait(phase)

    def meet(self) -> None:
        if self.key_warps == WARPS:
            super().meet()
        else:
            self.meet_from_any_code()

    @cute.jit
    def differentiate(self, places: cutlass.Constexpr[tuple[int, ...]]) -> None:
        self.prepare_keys()
        sums = KeySums(places, self.config)
        for step in cutlass.range(self.work.steps, unroll=1):
            TileStep(self, step, sums).run()
        when(self.work.steps > 0, self.add_last_query_gradient)
        self.finish(sums)

    def add_last_query_gradient(self) -> None:
        last = QueryGradient(self, self.work.steps)
        last.start()
        mma.wait()
        last.stage()

    def finish(self, sums: KeySums) -> None:
        self.leave_steps(sums.of)
        for share in range(2 if any(self.norms.staged) and not self.has_room_in_ds else 0):
            self.dq_empty.wait_for_previous(2 * (self.first_turn + self.work.steps) + share)
        if not self.config.packed:
            self.join_splits(sums)
        self.store_gradients(sums.of, sums.of.__getitem__)

    def release_raw(self, place: int) -> None:
        self.full.wait(self.use_of_raw(place))
        self.empty.arrive(self.use_of_raw(place))

    @cute.jit
    def join_splits(self, sums: KeySums) -> None:
        """The last split of a block of keys adds up the others' dK and dV. They started before it did."""
        buffers, others = self.tensors.handed_over, self.splits - 1
        if self.work.split_block >= 0:
            counter = Int64(self.tensors.handovers.iterator.toint()) + 4 * self.work.split_block
            size = Int64(4 * buffers.shape[1])
            first = Int64(buffers.iterator.toint()) + size * (self.work.split_block * others)
            if self.work.finishes != 0:
                ptx.wait_for_count(counter, others * (32 * WARPS))
                for split in cutlass.range(others, unroll=1):
                    sums.add_from(first + size * split)
            else:
                sums.store_to(first + size * self.work.split)
                ptx.signal_counter(counter)


class StreamingBackward(BackwardKernel):
    cta = Cta
