"""The streaming backward kernel on Hopper.

P and dS are MMA operands straight from registers, where dK and dV stay too. Each of the two warpgroups has 64 of the
keys. Beyond head size 128, dK and dV together would not fit in its registers, so both
have the same keys: one computes P and dV, and hands the slopes to the other, which computes dS and dK. Either way they
meet over dS in shared memory, and each computes half of dQ. That comes a step late, so that neither waits for the
other.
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
from flashnorm.device.tiles import WARP_ROWS, Tile, Words

_SLOPES_WRITTEN = 2  # a named barrier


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

    def __init__(self, cta: "Cta", use: Int32, sums: KeySums) -> None:
        super().__init__(cta, use)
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
        previous = QueryGradient(cta, self.use)
        previous.start()
        if has_values:
            mma.start(self.sums[V], tiles.operand_registers(rounded, cta.dtype), self.sDo.tensor(), accumulate=True)
        if has_keys:
            mma.start(self.sums[K], tiles.operand_registers(dS, cta.dtype), self.sQ.tensor(), accumulate=True)
            self.share(dS)
        if self.config.shifts_by_mma:
            # The fence that follows dQ serves dS too.
            previous.finish(still_running=len(self.sums))
            when(self.use == 0, ptx.fence_for_async_proxy)
            cta.ds_written.arrive(self.use)
        else:
            ptx.fence_for_async_proxy()
            cta.ds_written.arrive(self.use)
            previous.finish(still_running=len(self.sums))
        mma.wait()
        cta.empty.arrive(self.use)

    def clear_other_sequences(self) -> None:
        for tile in (self.sQ, self.sDo):
            inside = self.cta.warp < len(self.fragments)
            left = ptx.select(inside, self.record.queries - self.cta.warp * WARP_ROWS, WARP_ROWS, Int32)
            tiles.clear_rows_from(tile.warp_rows(self.cta.warp), left)
        # Not a named barrier, which warpgroups must reach from the same code. Partial tiles are the first steps.
        self.cta.cleared.arrive(self.use)
        self.cta.cleared.wait(self.use)

    def start_product(self, place: int, queries: tiles.Tile) -> cute.Tensor:
        result, own_keys = tiles.accumulator(self.config.rows), self.cta.sKV[place].row_block(self.cta.key_warp >> 2)
        mma.start(result, own_keys, queries.tensor(), accumulate=False, transpose_b=True)
        if self.config.shifts_by_mma:
            shifts.start_adding(result, self.cta.sHalves, self.cta.shifts(self.use, place))
        return result

    def share(self, fragments: list[Words]) -> None:
        when(self.use > 0, lambda: self.cta.ds_empty.wait(self.use - 1))
        for j, words in enumerate(fragments):
            self.own_rows.put(j, words)


class QueryGradient:
    """A warpgroup's share of the transposed dQ, for the step before `use`.

    The first step computes one too, and drops it: a branch around an MMA would serialise them all.

    An MMA gives 64 channels. The second warpgroup's end with the tile's, and it drops those that the first has too. A
    tile with under 64 channels is read on into V, and the channels beyond are never added to dQ.
    """

    def __init__(self, cta: "Cta", use: Int32) -> None:
        self.cta, self.config, self.use = cta, cta.config, use
        self.accumulators = [tiles.accumulator(cta.config.share[0]) for _ in range(cta.config.share[1] // 64)]
        self.second_start = max(cta.config.head_dim - cta.config.share[1], 0)

    def start(self) -> None:
        cta, size = self.cta, self.config.head_dim
        keys, sS = cta.sKV[K], cta.sS.nth((self.use + 1) & 1)
        cta.ds_written.wait_for_previous(self.use + 1)
        for index, result in enumerate(self.accumulators):
            block = (cta.warpgroup * self.second_start + 64 * index) >> (keys.block_columns.bit_length() - 1)
            dS = sS.columns_from(cta.warpgroup) if size <= 64 else sS.tensor()
            mma.start(result, keys.columns_from(block), dS, accumulate=False, transpose_a=True)

    def finish(self, still_running: int) -> None:
        mma.wait(still_running)
        self.cta.ds_empty.arrive(self.use)
        when(self.use > 0, self.stage)

    def stage(self) -> None:
        cta, number = self.cta, 2 * (self.use - 1) + self.cta.warpgroup
        overlap = self.second_start and self.config.share[1] - self.second_start
        tile, first = cta.sDq.nth(cta.warpgroup), (cta.warp & 3) * WARP_ROWS - (overlap and overlap * cta.warpgroup)
        channels = [first + 64 * index for index in range(len(self.accumulators))]
        own = [64 * index >= overlap or channel >= 0 for index, channel in enumerate(channels)]
        cta.dq_empty.wait_for_previous(number)
        for channel, accumulator, wanted in zip(channels, self.accumulators, own, strict=True):
            tile.put_transposed(channel, tiles.read_accumulator(accumulator), wanted)
        if self.config.packed:
            # The rows beyond go to the next sequence, and are 0 only if no key is NaN. The first steps have that tile.
            queries = cta.work.queries - cta.last_tile_start()
            queries -= cta.warpgroup * (self.config.rows - tile.rows)
            is_partial = (self.use <= cta.heads) & (queries < tile.rows)
            for channel, wanted in zip(channels, own, strict=True):
                when(is_partial & wanted, functools.partial(tile.clear_rows_from, queries, [channel]))
        ptx.fence_for_async_proxy()
        cta.dq_staged.arrive(number)


class Cta(BackwardCta):
    warps = WARPS + 4

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.key_warp = self.warp & (self.key_warps - 1)
        self.cleared = Barriers(self.smem, 1, WARPS, every_lane=True)
        self.ds_written, self.ds_empty = (Barriers(self.smem, 2, WARPS) for _ in range(2))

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
        initialise_barriers([*self.barriers(), self.cleared, self.ds_written, self.ds_empty])
        when(self.warp == WARPS, self.find_work)
        cute.arch.sync_threads()
        if self.warp >= WARPS:
            cute.arch.setmaxregister_decrease(self.config.registers[1])
            if self.warp == WARPS + 3:
                self.zero_unowned_rows()
                self.prefetch_for_successor()
            elif self.work.keys > 0:
                self.produce(self.warp - WARPS)
        else:
            cute.arch.setmaxregister_increase(self.config.registers[0])
            if self.work.keys > 0:
                if const_expr(self.config.shifts_by_mma):
                    shifts.fill_with_halves(self.sHalves)
                self.prepare_keys()
                if const_expr(self.key_warps == WARPS):
                    self.differentiate((K, V))
                elif self.warpgroup == 0:
                    self.differentiate((V,))
                else:
                    self.differentiate((K,))
                when(self.work.finishes != 0, self.write_parameter_sums)

    @cute.jit
    def differentiate(self, places: cutlass.Constexpr[tuple[int, ...]]) -> None:
        sums = KeySums(places, self.config)
        for use in cutlass.range(self.work.steps, unroll=1):
            TileStep(self, use, sums).run()
        if self.work.steps > 0:
            last = QueryGradient(self, self.work.steps)
            last.start()
            last.finish(still_running=0)
        # After these, both warpgroups are through with K, and TMA with the buffer that the parameters' sums will take.
        self.finished.arrive(Int32(0))
        self.finished.wait(Int32(0))
        for warpgroup in cutlass.range_constexpr(2):
            self.dq_empty.wait_for_previous(2 * self.work.steps + warpgroup)
        if const_expr(not self.config.packed):
            self.join_splits(sums)
        if self.work.finishes != 0:
            for index in cutlass.range_constexpr(len(places)):
                self.finish_keys(places[index], sums.of[places[index]])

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
