"""The streaming backward kernel's buffers, its producer warps, and the work on K and V at either end, on both
architectures.

A CTA keeps one block of keys, normalised on load, while the queries that see them stream past, from the last to the
first and through its share of a group's heads. One warp loads Q and dO, one their statistics, and one adds each tile
of dQ to the sums in global memory. Two warpgroups compute P and dS. The CTA then goes on to another block.
"""

import copy
import functools
import itertools
import operator
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, Self

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64, cute

from flashnorm.attention.kernels.bias_table import ShownBlocks
from flashnorm.attention.kernels.changes import Origin
from flashnorm.attention.kernels.common import Norms, SavedStatistics, allocate_parameter, sequences_of
from flashnorm.attention.kernels.config import OUT, UPSTREAM, BlockLists, K, Q, Settings, V
from flashnorm.attention.kernels.scores import OnlineSoftmax, ScoreFunction, key_side_gradient, standing
from flashnorm.attention.kernels.streaming.backward_tile import WARPS
from flashnorm.attention.kernels.streaming.config import BackwardConfig, Order, Splitting
from flashnorm.attention.kernels.streaming.schedule import locate_tile
from flashnorm.device import ptx, tiles, tma
from flashnorm.device.affine import SharedColumnSums, StagedChannels
from flashnorm.device.barriers import Barriers
from flashnorm.device.control import Invariant, when
from flashnorm.device.dtypes import DSL_DTYPES
from flashnorm.device.jagged import clamp, rows_first
from flashnorm.device.ptx import divide
from flashnorm.device.records import Record
from flashnorm.device.sums import SumTile
from flashnorm.device.tiles import WARP_ROWS, GlobalRows, RowRange, Tile, WarpRows
from flashnorm.device.transform import Transform
from flashnorm.device.vectors import address_of

_BOTH_WARPGROUPS = 1  # a named barrier
RECORDS = 2  # of works: no warp is further ahead of another


class Tensors(NamedTuple):
    dk: cute.Tensor  # (row, channel, head, batch), with a head for each share of a group
    dv: cute.Tensor
    statistics: cute.Tensor  # [statistic, batch, head, row], like `delta`
    delta: cute.Tensor
    parameter_sums: cute.Tensor  # [parameter, slot, head of dk, channel]
    handed_over: cute.Tensor  # [split, value]: the dK and dV of all but the last split of each split block
    semaphores: cute.Tensor  # [head, tile]: how many CTAs have added to a tile of dQ. Empty if any order will do.
    handovers: cute.Tensor  # [split block, 1]: how many threads have handed over
    tickets: cute.Tensor  # [1], zeroed. Empty if each CTA takes only the work of its own number.
    visitors: BlockLists | None  # with a bias and semaphores: the blocks of keys that each tile of queries sees


class Shares(NamedTuple):
    heads: Int32  # of queries, for one CTA
    parts_per_group: Int32
    whole: Int32  # blocks of keys that have one CTA each
    splits: Int32  # CTAs for each of the rest


class Work(Record):
    keys: Int32  # from `first_key` to the sequence's end; 0 for an empty slot, or if no work is left
    first_key: Int32
    batch: Int32
    part: Int32  # the head of dk
    key_head: Int32
    slot: Int32  # of the parameters' sums
    first_query: Int32  # of the sequence, like `queries`
    queries: Int32
    position: Int32  # the key at which that query stands, counted from `first_key`
    first_tile: Int32  # with a bias, its rank among the tiles that are shown, like `end_tile`
    end_tile: Int32
    steps: Int32
    block: Int32
    first_semaphore: Int32
    split_block: Int32  # the block's number among those whose queries are split between CTAs, or negative
    split: Int32
    finishes: Int32  # whether this is the block's last split


class Step(Record):
    """What the warpgroups need to know of a tile of queries."""

    careful: Int32  # whether it has hidden keys, or softmax needs more than one FMA
    position: Int32
    queries: Int32


class BackwardKernel:
    cta: Any

    def __init__(self, config: BackwardConfig) -> None:
        self.config = config

    @cute.jit
    def __call__(
        self,
        q: cute.Tensor,
        k: cute.Tensor,
        v: cute.Tensor,
        dout: cute.Tensor,
        dq_accum: cute.Tensor,
        dk: cute.Tensor,
        dv: cute.Tensor,
        statistics: cute.Tensor,
        delta: cute.Tensor,
        parameter_sums: cute.Tensor,
        handed_over: cute.Tensor,
        semaphores: cute.Tensor,
        handovers: cute.Tensor,
        tickets: cute.Tensor,
        visitors: BlockLists | None,
        settings: Settings,
        order: Order,
        splitting: Splitting,
        ctas: Int32,
        stream: CUstream,
    ) -> None:
        mQ, mK, mV, mDo, mDq, mDk, mDv = map(rows_first, (q, k, v, dout, dq_accum, dk, dv))
        sizes = (self.config.rows, self.config.keys, self.config.keys, self.config.rows)
        loads = tuple(map(tma.describe, (mQ, mK, mV, mDo), sizes, map(self.config.tile_width, (Q, K, V, UPSTREAM))))
        shares = Shares(mQ.shape[2] // mDk.shape[2], mDk.shape[2] // mK.shape[2], *splitting)
        additions = SumTile.describe(mDq, self.config.share[0])
        turns = semaphores, handovers, tickets, visitors
        tensors = Tensors(mDk, mDv, statistics, delta, parameter_sums, handed_over, *turns)
        self.streaming_backward(loads, additions, mQ, tensors, settings, order, shares).launch(
            grid=(ctas, 1, 1), block=(32 * self.cta.warps, 1, 1), min_blocks_per_mp=1, stream=stream
        )

    @cute.kernel
    def streaming_backward(
        self,
        loads: tuple[tma.Descriptor, ...],
        additions: tma.Descriptor,
        mQ: cute.Tensor,
        tensors: Tensors,
        settings: Settings,
        order: Order,
        shares: Shares,
    ) -> None:
        self.cta(self.config, loads, additions, mQ, tensors, settings, order, shares).run()


class BackwardCta(Invariant):
    """`number` counts the CTA's works, `turn` its steps, and `use` the uses of its stages. After a work's last step,
    the raw K and V come through the same stages, for their norms."""

    warps: int
    key_warp: Int32  # which 16 keys this warp has

    def __init__(
        self,
        config: BackwardConfig,
        loads: tuple[tma.Descriptor, ...],
        additions: tma.Descriptor,
        mQ: cute.Tensor,
        tensors: Tensors,
        settings: Settings,
        order: Order,
        shares: Shares,
    ) -> None:
        self.config, self.loads, self.additions, self.tensors = config, loads, additions, tensors
        self.settings, self.order, self.dtype = settings, order, DSL_DTYPES[config.dtype]
        self.heads, self.parts_per_group, self.whole, self.splits = shares
        self.warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        self.warpgroup = self.warp >> 2
        self.queries, self.keys = sequences_of(settings, mQ)
        self.number, self.first_turn = Int32(0), Int32(0)
        self.reloaded = [place for place in (K, V) if config.norms[place] is not None]
        self.key_warps = config.keys // WARP_ROWS  # if fewer than all, one warpgroup has dV and the other dK

        smem = cutlass.memory.SmemAllocator()
        self.sKV = {place: Tile.allocate(smem, config.keys, config.tile_width(place), self.dtype) for place in (K, V)}
        self.sQ = Tile.allocate(smem, config.rows, config.head_dim, self.dtype, 2 * config.stages)
        self.sS = Tile.allocate(smem, config.keys, config.rows, self.dtype, config.ds_buffers)
        self.sDq = SumTile.allocate(smem, *config.share, 2)
        self.allocate_tiles(smem)
        self.columns = StagedChannels.allocate(smem, config.rows, 3 * config.stages)
        staged = [allocate_parameter(config, smem, index) for index in range(len(config.parameter_dtypes))]
        self.norms = Norms(config, settings, staged)
        self.work, self.first_step = Work.allocate(smem, RECORDS), Step.allocate(smem, config.stages)
        if config.scores.depends_on_place:  # a work's has its last tile's column
            self.origin, self.first_step_origin = [Origin.allocate(smem, n) for n in (RECORDS, config.stages)]
        self.keys_full = {place: Barriers(smem, 1, 1) for place in (K, V)}
        self.full = Barriers(smem, config.stages, 2, every_lane=True)
        self.empty = Barriers(smem, config.stages, 1 if config.blackwell else WARPS, every_lane=not config.blackwell)
        self.finished = Barriers(smem, 1, WARPS, every_lane=True)
        self.dq_staged, self.dq_empty = Barriers(smem, 2, WARPS // 2), Barriers(smem, 2, 1)
        self.published = Barriers(smem, RECORDS, 1, every_lane=True)
        self.work_done = Barriers(smem, RECORDS, self.warps - 1, every_lane=True)
        self.keys_empty = {place: Barriers(smem, 1, self.key_warps, every_lane=True) for place in (K, V)}
        self.smem = smem

    def at_work(self, number: Int32, first_turn: Int32) -> Self:
        later = copy.copy(self)
        later.number, later.first_turn, later.work = number, first_turn, self.work.nth(number & (RECORDS - 1))
        if self.config.scores.depends_on_place:
            later.origin = self.origin.nth(number & (RECORDS - 1))
        return later

    def use_of(self, step: Int32) -> Int32:
        return self.first_turn + step + self.number * len(self.reloaded)

    def use_of_raw(self, place: int) -> Int32:
        return self.use_of(self.work.steps + self.reloaded.index(place))

    def allocate_tiles(self, smem: cutlass.memory.SmemAllocator) -> None:
        """A subclass's own, before the small buffers that would spoil their alignment."""

    def stage_shifts(
        self, use: Int32, columns: list[Int32], shifted: list[tuple[Float32, ...]], careful: Boolean
    ) -> None:
        """For a subclass whose MMAs add softmax's offset and delta."""

    def barriers(self) -> list[Barriers]:
        of_works = *self.keys_full.values(), *self.keys_empty.values(), self.finished, self.published, self.work_done
        return [*of_works, self.full, self.empty, self.dq_staged, self.dq_empty]

    def stage(self, use: Int32, place: int) -> Tile:
        return self.sQ.nth(2 * self.full.index(use) + (place == UPSTREAM)).narrowed(self.config.tile_width(place))

    def raw(self, use: Int32, place: int) -> Tile:
        """A stage, as a block of keys."""
        assert self.config.keys <= 2 * self.config.rows
        return Tile(self.stage(use, Q).address, self.config.keys, self.config.tile_width(place), self.dtype)

    def step(self, use: Int32) -> tuple[Step, list[StagedChannels]]:
        """With each query's row maximum if that is huge, the rest of its exponent's offset, and its scaled delta."""
        index = self.full.index(use)
        return self.first_step.nth(index), [self.columns.nth(3 * index + i) for i in range(3)]

    # The schedule

    def works(self) -> Int32:
        return self.whole + (self.order.columns * self.order.slots - self.whole) * self.splits

    def draw(self) -> Int32:
        """A work waits only for lower tickets, and CUDA may start CTAs in any order. So they draw as they come."""
        has_tickets, counter = self.tensors.tickets.shape[0] > 0, Int64(self.tensors.tickets.iterator.toint())
        ticket = ptx.fetch_and_increment(counter, has_tickets & (tiles.lane_index() == 0))
        return ptx.select(has_tickets, cute.arch.make_warp_uniform(ticket), cute.arch.block_idx()[0], Int32)

    def find_work(self, number: Int32) -> None:
        """`number` is a ticket."""
        rows, width, (left, right) = self.config.rows, self.config.keys, self.settings.window
        parts = self.tensors.dk.shape[2]
        split_block, split = divide(Int32(cutlass.max(number - self.whole, 0)), self.splits)
        splits = ptx.select(number < self.whole, 1, self.splits, Int32)
        self.work.write(
            split_block=ptx.select(splits > 1, split_block, -1, Int32), split=split, finishes=split == splits - 1
        )
        number = Int32(cutlass.min(number, self.whole)) + split_block
        sequence, part, block, exists = locate_tile(self.order, number, self.keys, parts, width, backwards=False)
        queries, keys, first = self.queries.span(sequence), self.keys.span(sequence), block * width
        position = standing(self.config, 0, queries, keys) - first
        first_tile = divide(Int32(cutlass.max(-position, right)) - right, rows)[0]
        end_tile = divide(clamp(width - position + left, 0, queries.length) + (rows - 1), rows)[0]
        if self.config.scores.bias:
            shown = ShownBlocks(self.settings.scores.bias.shown, sequence, part * self.heads, block)
            first_tile, end_tile = shown.count_before(first_tile), shown.count_before(end_tile)
        count = Int32(cutlass.max(end_tile - first_tile, 0))
        first_tile, end_tile = (first_tile + divide(count * (split + i), splits)[0] for i in (0, 1))
        slot = divide(keys.start, width)[0] + sequence if self.config.packed else sequence * self.order.slots
        tokens_before = queries.batch * self.queries.rows + queries.start
        self.work.write(keys=ptx.select(exists, keys.length - first, 0, Int32), first_key=keys.start + first)
        self.work.write(batch=keys.batch, part=part, key_head=divide(part, self.parts_per_group)[0], slot=slot + block)
        self.work.write(first_query=queries.start, queries=queries.length, position=position)
        self.work.write(first_tile=first_tile, end_tile=end_tile, steps=(end_tile - first_tile) * self.heads)
        self.work.write(block=block, first_semaphore=divide(tokens_before, rows)[0] + sequence)
        if self.config.scores.depends_on_place:
            last = shown.nth(end_tile - 1) if self.config.scores.bias else end_tile - 1
            self.origin.write(sequence=sequence, row=first, column=last * rows)

    @cute.jit
    def schedule(self, until_next: cutlass.Constexpr[Callable[[Self], None]]) -> None:
        """For one warp. `until_next` returns when a work's loads are nearly done: an earlier draw would unbalance the
        last wave."""
        number, turn, ticket = Int32(0), Int32(0), self.draw()
        while ticket < self.works():
            self.at_work(number, turn).find_work(ticket)
            if self.at_work(number, turn).work.keys > 0:
                self.published.arrive(number)
                self.at_work(number, turn).prefetch()
                until_next(self.at_work(number, turn))
                turn += self.at_work(number, turn).work.steps
                number += 1
                self.work_done.wait_for_previous(number)
            cute.arch.sync_warp()  # every lane has read the record
            ticket = ptx.select(self.tensors.tickets.shape[0] > 0, self.draw(), self.works(), Int32)
        self.at_work(number, turn).work.write(keys=0)
        self.published.arrive(number)

    def prefetch(self) -> None:
        """A work's first loads, to L2. With few steps, it would wait for them for much of its time."""
        work, tensors = self.work, self.tensors
        batch, head, row = work.batch, work.part * self.heads, work.first_query + self.last_tile_start()

        def of_queries() -> None:
            for place in (Q, UPSTREAM):
                tma.prefetch(self.loads[place], self.stage(Int32(0), place), batch, head, row)
            own = row + 4 * tiles.lane_index()
            for tensor, index in [
                (tensors.statistics, 0),
                (tensors.statistics, 1),
                (tensors.delta, 0),
            ] * self.config.softmax:
                ptx.prefetch_to_l2(address_of(tensor, index, batch, head, own), own < tensor.shape[3])

        for place in (K, V):
            tma.prefetch(self.loads[place], self.sKV[place], batch, work.key_head, work.first_key)
        when(work.steps > 0, of_queries)

    @cute.jit
    def for_each_work(self, role: cutlass.Constexpr[Callable[[Self], None]]) -> None:
        number, turn = Int32(0), Int32(0)
        self.published.wait(number)
        while self.at_work(number, turn).work.keys > 0:
            role(self.at_work(number, turn))
            turn += self.at_work(number, turn).work.steps
            self.work_done.arrive(number)
            number += 1
            self.published.wait(number)

    def tile_at(self, rank: Int32) -> Int32:
        if not self.config.scores.bias:
            return rank
        work = self.work
        return ShownBlocks(
            self.settings.scores.bias.shown, self.origin.sequence, work.part * self.heads, work.block
        ).nth(rank)

    def last_tile_start(self) -> Int32:
        """The first of the last tile, counted from the sequence's start."""
        return self.origin.column if self.config.scores.bias else (self.work.end_tile - 1) * self.config.rows

    def step_origin(self, use: Int32) -> Origin:
        return self.first_step_origin.nth(self.full.index(use))

    @cute.jit
    def for_each_step(self, role: cutlass.Constexpr[Callable[[Int32, Int32, Int32], None]]) -> None:
        """`role` takes the step, the head and the tile. All CTAs that share a tile reach it at about the same time."""
        rank, head = self.work.end_tile - 1, Int32(0)
        for step in cutlass.range(self.work.steps, unroll=1):
            role(step, self.work.part * self.heads + head, self.tile_at(rank))
            head += 1
            if head == self.heads:
                rank, head = rank - 1, Int32(0)

    # The producer warps

    def note_loading(self, step: Int32) -> None:
        """Of that step's queries."""

    def load(self) -> None:
        def load_keys(place: int, tile: Tile, landed: Barriers, use: Int32) -> None:
            landed.expect(use, tile.size)
            tma.load(self.loads[place], tile, self.work.batch, self.work.key_head, self.work.first_key, landed.at(use))

        def load_queries(step: Int32, head: Int32, tile: Int32) -> None:
            source, use = (self.work.batch, head, self.work.first_query + tile * self.config.rows), self.use_of(step)
            self.note_loading(step)
            self.empty.wait_for_previous(use)
            self.full.expect(use, self.sQ.size + self.sQ.narrowed(self.config.value_dim).size)
            for place in (Q, UPSTREAM):
                tma.load(self.loads[place], self.stage(use, place), *source, self.full.at(use))

        for place in (K, V):
            self.keys_empty[place].wait_for_previous(self.number)
            load_keys(place, self.sKV[place], self.keys_full[place], self.number)
        self.for_each_step(load_queries)
        for place in self.reloaded:
            self.empty.wait_for_previous(use := self.use_of_raw(place))
            load_keys(place, self.raw(use, place), self.full, use)

    def load_statistics(self, step: Int32, head: Int32, tile: Int32) -> None:
        """All is in registers before the stage is free: the loads take longer than those of Q and dO."""
        use = self.use_of(step)
        config, work, tensors, (left, right) = self.config, self.work, self.tensors, self.settings.window
        position, queries = work.position + tile * config.rows, work.queries - tile * config.rows
        hides_keys = (position + right < config.keys - 1) | (position + config.rows - 1 > left)
        careful = hides_keys | (work.keys < config.keys) | (queries < config.rows)
        columns = [tiles.lane_index() + done for done in range(0, config.rows, 32) if config.softmax]
        function = ScoreFunction(config, self.settings.scores)
        own = RowRange(
            work.batch, head, work.first_query + tile * config.rows, Int32(cutlass.min(queries, config.rows))
        )
        saved = SavedStatistics(config.statistics, tensors.statistics, *own).read(columns)
        saved |= SavedStatistics(["delta"], tensors.delta, *own).read(columns)
        staged = []
        shifted: list[tuple[Float32, ...]] = []
        for row_max, log_sum, delta in zip(*saved.values(), strict=False):
            huge = ptx.absolute(row_max * function.rate) > OnlineSoftmax.LARGEST_FUSED_SHIFT
            offset = -ptx.select(huge, log_sum, ptx.fma(row_max, function.rate, log_sum))
            staged.append((ptx.select(huge, row_max, 0.0), offset, -delta * self.settings.scores.softmax_scale))
            shifted.append((offset * ptx.reciprocal(function.rate), -delta))
            careful |= huge | (function.sign != 1.0)
        careful = cute.arch.vote_any_sync(careful)
        record, destinations = self.step(use)
        self.empty.wait_for_previous(use)
        for column, values in zip(columns, staged, strict=True):
            for destination, value in zip(destinations, values, strict=True):
                destination.put(column, value, column < config.rows)
        self.stage_shifts(use, columns, shifted, careful)
        record.write(careful=Int32(careful), position=position, queries=queries)
        if config.scores.depends_on_place:
            self.step_origin(use).write(head=head, column=tile * config.rows)
        self.full.arrive(use)

    def load_all_statistics(self) -> None:
        """The raw stages have none, but a warp that skipped a phase could mistake it for its own."""
        self.for_each_step(self.load_statistics)
        for use in map(self.use_of_raw, self.reloaded):
            self.empty.wait_for_previous(use)
            self.full.arrive(use)

    @cute.jit
    def add_query_gradient(self, step: Int32, head: Int32, tile: Int32) -> None:
        work, semaphores, row = self.work, self.tensors.semaphores, tile * self.config.rows
        counter = Int64(semaphores.iterator.toint()) + 4 * (
            Int64(head) * semaphores.stride[0] + work.first_semaphore + tile
        )
        if semaphores.shape[0] > 0:
            # The blocks of keys take turns from the first that this tile sees. That is their numbers' order too.
            reach = work.position + work.block * self.config.keys + row
            left = self.settings.window[0]
            first = divide(Int32(cutlass.max(reach, left)) - left, self.config.keys)[0]
            ptx.wait_for_count(counter, self.visitors_since(first, head, tile))
        self.add_shares(self.first_turn + step, work.batch, head, work.first_query + row)
        if semaphores.shape[0] > 0:
            cute.arch.cp_async_bulk_wait_group(0)
            with cute.arch.elect_one():
                ptx.signal_counter(counter)

    def visitors_since(self, first: Int32, head: Int32, tile: Int32) -> Int32:
        """Of a tile, from a block of keys up to this CTA's. If a length is past the table's edge it counts too few,
        never too many."""
        if self.tensors.visitors is None:
            return self.work.block - first
        shown = ShownBlocks(self.tensors.visitors, self.origin.sequence, head, tile)
        return shown.count_before(self.work.block) - shown.count_before(first)

    def add_shares(self, turn: Int32, batch: Int32, head: Int32, row: Int32) -> None:
        rows, channels = self.config.share
        for warpgroup in (0, 1):
            down, across = (warpgroup * rows, 0) if rows < self.config.rows else (0, warpgroup * channels)
            self.dq_staged.wait(2 * turn + warpgroup)
            width = min(channels, self.config.channels_at(Q) - across)
            self.sDq.nth(warpgroup).start_adding(self.additions, batch, head, row + down, across, width)
            cute.arch.cp_async_bulk_wait_group(0, read=True)
            self.dq_empty.arrive(2 * turn + warpgroup)

    def zero_unowned_rows(self) -> None:
        for gradient in (self.tensors.dk, self.tensors.dv) if self.config.packed else ():
            self.keys.zero_unowned_rows_of_all_heads(gradient, cute.arch.block_idx()[0], cute.arch.grid_dim()[0])

    # The two warpgroups

    def own_keys(self) -> tuple[Int32, Int32]:
        """The warp's first row in the tensor, and the rows left in the sequence."""
        return self.work.first_key + self.key_warp * WARP_ROWS, self.work.keys - self.key_warp * WARP_ROWS

    def transform(self, place: int, rows: WarpRows) -> Transform:
        return self.norms.transform(place, rows, self.work.batch, *self.own_keys())

    def sync_both(self) -> None:
        """Hands what the warps wrote to each other and to the tensor cores."""
        ptx.fence_for_async_proxy()
        self.meet()

    def meet(self) -> None:
        cute.arch.barrier(barrier_id=_BOTH_WARPGROUPS, number_of_threads=32 * WARPS)

    def prepare_keys(self) -> None:
        def stage_parameters() -> None:
            self.norms.stage(Int32(0), self.work.key_head)
            self.sync_both()

        if any(self.norms.staged):
            sizes = [
                cute.size(x) > y.channels for x, y in zip(self.settings.parameters, self.norms.staged, strict=True) if y
            ]
            when(functools.reduce(operator.or_, sizes, self.number == 0), stage_parameters)
        for place in (K, V):

            def prepare(place: int = place) -> None:
                rows = self.sKV[place].warp_rows(self.key_warp)
                self.transform(place, rows).apply_in_place(cache=True, held_back=8)
                tiles.clear_rows_from(rows, self.own_keys()[1])

            self.keys_full[place].wait(self.number)
            when((self.warpgroup == place - K) | (self.key_warps == WARPS), prepare)
        self.sync_both()

    @property
    def has_room_in_ds(self) -> bool:
        """Its buffers are free as soon as the steps end, while TMA may still read dQ's."""
        return self.config.ds_buffers * self.config.rows >= self.config.head_dim and self.key_warps == WARPS

    def warp_sums(self, index: int, warp: Int32 | int) -> Int32:
        """A parameter's sums over one warp's keys."""
        start = (self.sS if self.has_room_in_ds else self.sDq).address
        return start + ((index - 2 * K) * self.key_warps + warp) * (128 * -(-self.config.head_dim // 32))

    def leaves_through_own_tile(self, place: int) -> bool:
        """Whether dK or dV keeps the next work's K or V waiting."""
        return place not in self.reloaded and (bool(self.reloaded) or not self.has_room_in_ds)

    def leave_steps(self, places: Collection[int]) -> None:
        """After this, both warpgroups are through with K, V and dS. The parameters' sums take a second phase."""
        phase = Int32(0) if any(self.norms.staged) else self.number
        self.finished.arrive(phase)
        self.finished.wait(phase)
        for place in itertools.filterfalse(self.leaves_through_own_tile, places):
            self.keys_empty[place].arrive(self.number)

    def store_gradients(self, places: Collection[int], accumulator_of: Callable[[int], cute.Tensor]) -> None:
        """`places` are those whose sums the warpgroup has."""
        late = [*filter(self.leaves_through_own_tile, places)]
        for place in [*late, *[x for x in (K, V) if x not in late]]:
            if place in places:
                when(self.work.finishes != 0, lambda place=place: self.finish_keys(place, accumulator_of(place)))
            if place in late:
                self.keys_empty[place].arrive(self.number)
            if place in self.reloaded:
                self.release_raw(place)
        self.write_parameter_sums()

    def release_raw(self, place: int) -> None:
        raise NotImplementedError

    def finish_keys(self, place: int, accumulator: cute.Tensor) -> None:
        """Takes dK or dV back through its rotation and norm, and stores it."""
        room, (first, count) = self.sKV[place], self.own_keys()
        if place in self.reloaded:
            room = self.raw(use := self.use_of_raw(place), place)
        elif not self.leaves_through_own_tile(place):
            room = Tile(self.sS.address, room.rows, room.columns, self.dtype)
        rows = room.warp_rows(self.key_warp)
        if place in self.reloaded:
            self.full.wait(use)
            tiles.clear_rows_from(rows, count)
        weight_sums, bias_sums = (
            SharedColumnSums(self.warp_sums(index, self.key_warp), rows.columns) if self.norms.staged[index] else None
            for index in (2 * place, 2 * place + 1)
        )
        gradient = key_side_gradient(self.config, self.settings.scores, place, tiles.read_accumulator(accumulator))
        transform, cache = self.transform(place, rows), rows.fragments <= 4
        rows.write(transform.backward_from_input(gradient, count, weight_sums, bias_sums, cache=cache), held_back=2)
        ptx.fence_for_async_proxy()  # before the stores, which it would wait for
        result = self.tensors.dk if place == K else self.tensors.dv
        rows.copy_to(GlobalRows.of(result, self.work.batch, self.work.part, first, count))

    def write_parameter_sums(self) -> None:
        present = [index for index in range(2 * K, 2 * OUT) if self.norms.staged[index] is not None]
        if present:
            self.finished.arrive(Int32(1))
            self.finished.wait(Int32(1))
        sums, thread = self.tensors.parameter_sums, Int32(cute.arch.thread_idx()[0])
        for rank, index in enumerate(present):
            channels = self.config.channels_at(index // 2)
            wanted, channel = (thread < channels) & (self.work.finishes != 0), cutlass.min(thread, channels - 1)
            terms = [
                ptx.load("shared", self.warp_sums(index, w) + 4 * channel, Float32, 1)[0] for w in range(self.key_warps)
            ]
            offset = rank * sums.stride[0] + Int64(self.work.slot) * sums.stride[1] + self.work.part * sums.stride[2]
            ptx.store(
                "global", Int64(sums.iterator.toint()) + 4 * (offset + channel), [sum(terms[1:], terms[0])], wanted
            )
