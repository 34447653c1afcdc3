"""The streaming backward kernel's buffers, its helper warps, and the work on K and V at either end, on both
architectures.

A CTA keeps one block of keys, normalised on load, while the queries that see them stream past, from the last to the
first and through its share of a group's heads. One warp loads Q and dO, one their statistics, and one adds each tile
of dQ to the sums in global memory. Two warpgroups compute P and dS.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cutlass
import torch
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64, const_expr, cute

from flashnorm.attention.features import OUT, UPSTREAM, K, Q, V
from flashnorm.attention.parts import Norms, SavedStatistics, Settings
from flashnorm.attention.scores import OnlineSoftmax, ScoreFunction, standing
from flashnorm.attention.streaming.backward_tile import WARPS, sync_both
from flashnorm.attention.streaming.schedule import Order
from flashnorm.attention.streaming.variant import BackwardVariant
from flashnorm.device import ptx, tiles, tma
from flashnorm.device.affine import SharedColumnSums, StagedChannels
from flashnorm.device.barriers import Barriers
from flashnorm.device.control import Invariant, when
from flashnorm.device.dtypes import DSL_DTYPES, stand_in, stand_in_rows
from flashnorm.device.jagged import clamp, rows_first
from flashnorm.device.ptx import divide
from flashnorm.device.records import Record
from flashnorm.device.sums import SumTile
from flashnorm.device.tiles import WARP_ROWS, GlobalRows, Tile, WarpRows
from flashnorm.device.transform import Transform


class Tensors(NamedTuple):
    dk: cute.Tensor  # (row, channel, head, batch), with a head for each share of a group
    dv: cute.Tensor
    statistics: cute.Tensor  # [statistic, batch, head, row], like `delta`
    delta: cute.Tensor
    parameter_sums: cute.Tensor  # [parameter, slot, head of dk, channel]
    handed_over: cute.Tensor  # [piece, value]: the dK and dV of all but the last piece of each split block
    turns: cute.Tensor  # [head, tile]: how many CTAs have added to a tile of dQ. Empty if any order will do.
    handovers: cute.Tensor  # [split block, 1]: how many threads have handed over


class Shares(NamedTuple):
    heads: Int32  # of queries, for one CTA
    parts_per_group: Int32
    whole: Int32  # blocks of keys that have one CTA each
    pieces: Int32  # CTAs for each of the rest


class Work(Record):
    keys: Int32  # from `first_key` to the sequence's end; 0 for an empty slot
    first_key: Int32
    batch: Int32
    part: Int32  # the head of dk
    key_head: Int32
    slot: Int32  # of the parameters' sums
    first_query: Int32  # of the sequence, like `queries`
    queries: Int32
    position: Int32  # the key at which that query stands, counted from `first_key`
    first_tile: Int32
    end_tile: Int32
    steps: Int32
    block: Int32
    first_turn: Int32
    split: Int32  # the block's number among those whose queries are split between CTAs, or negative
    piece: Int32
    finishes: Int32  # whether this is the block's last piece


class Step(Record):
    """What the warpgroups need to know of a tile of queries."""

    careful: Int32  # whether it has hidden keys, or softmax needs more than one FMA
    position: Int32
    queries: Int32


class BackwardKernel:
    cta: Any

    def __init__(self, variant: BackwardVariant) -> None:
        self.variant = variant

    def stand_ins(self) -> tuple[object, ...]:
        variant = self.variant
        shapes = [(dtype, 3 if variant.packed else 4) for dtype in (*[variant.dtype] * 4, torch.float32)]
        rows = tuple(stand_in_rows(*shape, variant.head_dim) for shape in (*shapes, *[(variant.dtype, 4)] * 2))
        sums = tuple(stand_in(torch.float32, 4) for _ in range(3))
        counters, split = (stand_in(torch.int32, 2), stand_in(torch.int32, 2)), (Int32(0), Int32(0))
        return rows, sums, stand_in(torch.float32, 2), counters, Settings.stand_in(variant), Order.stand_in(), split

    @cute.jit
    def __call__(
        self,
        rows: Sequence[cute.Tensor],
        sums: Sequence[cute.Tensor],
        handed_over: cute.Tensor,
        counters: Sequence[cute.Tensor],
        settings: Settings,
        order: Order,
        split: tuple[Int32, Int32],
        stream: CUstream,
    ) -> None:
        """`split` is the last two fields of Shares."""
        mQ, mK, mV, mDo, mDq, mDk, mDv = map(rows_first, rows)
        sizes = (self.variant.rows, self.variant.keys, self.variant.keys, self.variant.rows)
        loads = tuple(map(tma.describe, (mQ, mK, mV, mDo), sizes))
        shares = Shares(mQ.shape[2] // mDk.shape[2], mDk.shape[2] // mK.shape[2], *split)
        additions = SumTile.describe(mDq, self.variant.share[0])
        tensors = Tensors(mDk, mDv, sums[0], sums[1], sums[2], handed_over, counters[0], counters[1])
        ctas = shares.whole + (order.columns * order.slots - shares.whole) * shares.pieces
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
        self.cta(self.variant, loads, additions, mQ, tensors, settings, order, shares).run()


class BackwardCta(Invariant):
    """`use` counts the steps. After the last, the raw K and V come through the same stages, for their norms."""

    warps: int
    key_warp: Int32  # which 16 keys this warp has

    def __init__(
        self,
        variant: BackwardVariant,
        loads: tuple[tma.Descriptor, ...],
        additions: tma.Descriptor,
        mQ: cute.Tensor,
        tensors: Tensors,
        settings: Settings,
        order: Order,
        shares: Shares,
    ) -> None:
        self.variant, self.loads, self.additions, self.tensors = variant, loads, additions, tensors
        self.settings, self.order, self.dtype = settings, order, DSL_DTYPES[variant.dtype]
        self.heads, self.parts_per_group, self.whole, self.pieces = shares
        self.warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        self.warpgroup = self.warp >> 2
        self.queries, self.keys = settings.sequences(mQ)
        self.key_warps = variant.keys // WARP_ROWS  # if fewer than all, one warpgroup has dV and the other dK

        smem, size = cutlass.memory.SmemAllocator(), variant.head_dim
        self.sKV = {place: Tile.allocate(smem, variant.keys, size, self.dtype) for place in (K, V)}
        self.sQ = Tile.allocate(smem, variant.rows, size, self.dtype, 2 * variant.stages)
        self.sS = Tile.allocate(smem, variant.keys, variant.rows, self.dtype, variant.ds_buffers)
        self.sDq = SumTile.allocate(smem, *variant.share, 2)
        self.allocate_tiles(smem)
        self.columns = StagedChannels.allocate(smem, variant.rows, 3 * variant.stages)
        staged = [None if dtype is None else StagedChannels.allocate(smem, size) for dtype in variant.parameter_dtypes]
        self.norms = Norms(variant, settings, staged)
        self.work, self.first_step = Work.allocate(smem), Step.allocate(smem, variant.stages)
        self.keys_loaded = {place: Barriers(smem, 1, 1) for place in (K, V)}
        self.loaded = Barriers(smem, variant.stages, 2, every_lane=True)
        self.free = Barriers(smem, variant.stages, 1 if variant.blackwell else WARPS, every_lane=not variant.blackwell)
        self.finished = Barriers(smem, 1, WARPS, every_lane=True)
        self.dq_staged, self.dq_free = Barriers(smem, 2, WARPS // 2), Barriers(smem, 2, 1)
        self.smem = smem

    def allocate_tiles(self, smem: cutlass.memory.SmemAllocator) -> None:
        """A subclass's own, before the small buffers that would spoil their alignment."""

    def stage_shifts(
        self, use: Int32, columns: list[Int32], shifted: list[tuple[Float32, ...]], careful: Boolean
    ) -> None:
        """For a subclass whose MMAs add softmax's offset and delta."""

    def barriers(self) -> list[Barriers]:
        return [*self.keys_loaded.values(), self.loaded, self.free, self.dq_staged, self.dq_free, self.finished]

    @cute.jit
    def help(self, helper: Int32) -> None:
        if helper == 0:
            self.load()
        elif helper == 1:
            self.for_each_step(self.load_statistics)
        else:
            self.for_each_step(self.add_query_gradient)

    def stage(self, use: Int32, place: int) -> Tile:
        return self.sQ.nth(2 * self.loaded.index(use) + (place == UPSTREAM))

    def raw(self, use: Int32) -> Tile:
        """A stage, as a block of keys."""
        assert self.variant.keys <= 2 * self.variant.rows
        return Tile(self.stage(use, Q).address, self.variant.keys, self.variant.head_dim, self.dtype)

    def step(self, use: Int32) -> tuple[Step, list[StagedChannels]]:
        """With each query's peak if that is huge, the rest of its exponent's offset, and its delta times the scale."""
        index = self.loaded.index(use)
        return self.first_step.nth(index), [self.columns.nth(3 * index + i) for i in range(3)]

    # The schedule

    def find_work(self) -> None:
        rows, width, (left, right) = self.variant.rows, self.variant.keys, self.settings.window
        number, parts = cute.arch.block_idx()[0], self.tensors.dk.shape[2]
        split, piece = divide(Int32(cutlass.max(number - self.whole, 0)), self.pieces)
        pieces = ptx.select(number < self.whole, 1, self.pieces, Int32)
        self.work.write(split=ptx.select(pieces > 1, split, -1, Int32), piece=piece, finishes=piece == pieces - 1)
        number = Int32(cutlass.min(number, self.whole)) + split
        sequence, part, block, exists = self.order.place(number, self.keys, parts, width, backwards=False)
        queries, keys, first = self.queries.span(sequence), self.keys.span(sequence), block * width
        position = standing(self.variant, 0, queries, keys) - first
        first_tile = divide(Int32(cutlass.max(-position, right)) - right, rows)[0]
        end_tile = divide(clamp(width - position + left, 0, queries.length) + (rows - 1), rows)[0]
        count = Int32(cutlass.max(end_tile - first_tile, 0))
        first_tile, end_tile = (first_tile + divide(count * (piece + i), pieces)[0] for i in (0, 1))
        slot = divide(keys.start, width)[0] + sequence if self.variant.packed else sequence * self.order.slots
        tokens_before = queries.batch * self.queries.rows + queries.start
        self.work.write(keys=ptx.select(exists, keys.length - first, 0, Int32), first_key=keys.start + first)
        self.work.write(batch=keys.batch, part=part, key_head=divide(part, self.parts_per_group)[0], slot=slot + block)
        self.work.write(first_query=queries.start, queries=queries.length, position=position)
        self.work.write(first_tile=first_tile, end_tile=end_tile, steps=(end_tile - first_tile) * self.heads)
        self.work.write(block=block, first_turn=divide(tokens_before, rows)[0] + sequence)

    @cute.jit
    def for_each_step(self, role: cutlass.Constexpr[Callable[[Int32, Int32, Int32], None]]) -> None:
        """`role` takes the use, the head and the tile. All CTAs that share a tile reach it at about the same time."""
        tile, head = self.work.end_tile - 1, Int32(0)
        for use in cutlass.range(self.work.steps, unroll=1):
            role(use, self.work.part * self.heads + head, tile)
            head += 1
            if head == self.heads:
                tile, head = tile - 1, Int32(0)

    # The helper warps

    def load(self) -> None:
        def load_keys(place: int, tile: Tile, landed: Barriers, use: Int32) -> None:
            landed.expect(use, tile.size)
            tma.load(self.loads[place], tile, self.work.batch, self.work.key_head, self.work.first_key, landed.at(use))

        def load_queries(use: Int32, head: Int32, tile: Int32) -> None:
            source = (self.work.batch, head, self.work.first_query + tile * self.variant.rows)
            self.free.wait_for_previous(use)
            self.loaded.expect(use, 2 * self.sQ.size)
            for place in (Q, UPSTREAM):
                tma.load(self.loads[place], self.stage(use, place), *source, self.loaded.at(use))

        def reload_keys() -> None:
            for place in (K, V):
                if self.variant.norms[place] is not None:
                    use = self.work.steps + (place - K)
                    self.free.wait_for_previous(use)
                    self.loaded.arrive(use)  # in place of the statistics
                    load_keys(place, self.raw(use), self.loaded, use)

        for place in (K, V):
            load_keys(place, self.sKV[place], self.keys_loaded[place], Int32(0))
        self.for_each_step(load_queries)
        when(self.work.finishes != 0, reload_keys)

    def load_statistics(self, use: Int32, head: Int32, tile: Int32) -> None:
        """All is in registers before the stage is free: the loads take longer than those of Q and dO."""
        variant, work, tensors, (left, right) = self.variant, self.work, self.tensors, self.settings.window
        position, queries = work.position + tile * variant.rows, work.queries - tile * variant.rows
        hides_keys = (position + right < variant.keys - 1) | (position + variant.rows - 1 > left)
        careful = hides_keys | (work.keys < variant.keys) | (queries < variant.rows)
        columns = [tiles.lane_index() + done for done in range(0, variant.rows, 32) if variant.softmax]
        function = ScoreFunction(variant, self.settings.scale, self.settings.softcap)
        place = (work.batch, head, work.first_query + tile * variant.rows, Int32(cutlass.min(queries, variant.rows)))
        saved = SavedStatistics(variant.statistics, tensors.statistics, *place).read(columns)
        saved |= SavedStatistics(["delta"], tensors.delta, *place).read(columns)
        staged = []
        shifted: list[tuple[Float32, ...]] = []
        for peak, log_sum, delta in zip(*saved.values(), strict=False):
            huge = ptx.absolute(peak * function.rate) > OnlineSoftmax.LARGEST_FUSED_SHIFT
            offset = -ptx.select(huge, log_sum, ptx.fma(peak, function.rate, log_sum))
            staged.append((ptx.select(huge, peak, 0.0), offset, -delta * self.settings.scale))
            shifted.append((offset * ptx.reciprocal(function.rate), -delta))
            careful |= huge | (function.sign != 1.0)
        careful = cute.arch.vote_any_sync(careful)
        record, destinations = self.step(use)
        self.free.wait_for_previous(use)
        for column, values in zip(columns, staged, strict=True):
            for destination, value in zip(destinations, values, strict=True):
                destination.put(column, value, column < variant.rows)
        self.stage_shifts(use, columns, shifted, careful)
        record.write(careful=Int32(careful), position=position, queries=queries)
        self.loaded.arrive(use)

    @cute.jit
    def add_query_gradient(self, use: Int32, head: Int32, tile: Int32) -> None:
        work, turns, row = self.work, self.tensors.turns, tile * self.variant.rows
        counter = Int64(turns.iterator.toint()) + 4 * (Int64(head) * turns.stride[0] + work.first_turn + tile)
        if turns.shape[0] > 0:
            # The blocks of keys take turns from the first that this tile sees. CTAs start in that order too.
            reach = work.position + work.block * self.variant.keys + row
            left = self.settings.window[0]
            ptx.wait_for_turn(
                counter, work.block - divide(Int32(cutlass.max(reach, left)) - left, self.variant.keys)[0]
            )
        self.add_shares(use, work.batch, head, work.first_query + row)
        if turns.shape[0] > 0:
            cute.arch.cp_async_bulk_wait_group(0)
            with cute.arch.elect_one():
                ptx.end_turn(counter)

    def add_shares(self, use: Int32, batch: Int32, head: Int32, row: Int32) -> None:
        rows, channels = self.variant.share
        for warpgroup in (0, 1):
            down, across = (warpgroup * rows, 0) if rows < self.variant.rows else (0, warpgroup * channels)
            self.dq_staged.wait(2 * use + warpgroup)
            width = min(channels, self.variant.head_dim - across)
            self.sDq.nth(warpgroup).start_adding(self.additions, batch, head, row + down, across, width)
            cute.arch.cp_async_bulk_wait_group(0, read=True)
            self.dq_free.arrive(2 * use + warpgroup)

    @cute.jit
    def zero_unowned_rows(self) -> None:
        if const_expr(self.variant.packed):
            worker, head = divide(cute.arch.block_idx()[0], self.order.columns)
            self.keys.zero_unowned_rows(self.tensors.dk, Int32(0), head, worker, self.order.slots)
            self.keys.zero_unowned_rows(self.tensors.dv, Int32(0), head, worker, self.order.slots)

    # The two warpgroups

    def own_keys(self) -> tuple[Int32, Int32]:
        """The warp's first row in the tensor, and the rows left in the sequence."""
        return self.work.first_key + self.key_warp * WARP_ROWS, self.work.keys - self.key_warp * WARP_ROWS

    def transform(self, place: int, rows: WarpRows) -> Transform:
        return self.norms.transform(place, rows, self.work.batch, *self.own_keys())

    def prepare_keys(self) -> None:
        if any(self.norms.staged):
            self.norms.stage(Int32(0), self.work.key_head)
            sync_both()
        for place in (K, V):

            def prepare(place: int = place) -> None:
                rows = self.sKV[place].warp_rows(self.key_warp)
                self.transform(place, rows).apply_in_place(cache=True, held_back=8)
                tiles.clear_rows_from(rows, self.own_keys()[1])

            self.keys_loaded[place].wait(Int32(0))
            when((self.warpgroup == place - K) | (self.key_warps == WARPS), prepare)
        sync_both()

    def warp_sums(self, index: int, warp: Int32 | int) -> Int32:
        """A parameter's sums over one warp's keys take the place of dQ."""
        return self.sDq.address + ((index - 2 * K) * self.key_warps + warp) * (4 * self.variant.head_dim)

    def finish_keys(self, place: int, accumulator: cute.Tensor) -> None:
        """Takes dK or dV back through its rotation and norm, and stores it."""
        rows, (first, count) = self.sKV[place].warp_rows(self.key_warp), self.own_keys()
        if self.variant.norms[place] is not None:
            use = self.work.steps + (place - K)
            rows = self.raw(use).warp_rows(self.key_warp)
            self.loaded.wait(use)
            tiles.clear_rows_from(rows, count)
        weight_sums, bias_sums = (
            SharedColumnSums(self.warp_sums(index, self.key_warp), rows.columns) if self.norms.staged[index] else None
            for index in (2 * place, 2 * place + 1)
        )
        gradient = tiles.read_accumulator(accumulator)
        transform, cache = self.transform(place, rows), rows.pieces <= 4
        rows.write(transform.backward_from_input(gradient, count, weight_sums, bias_sums, cache=cache), held_back=2)
        rows.copy_to(GlobalRows.of(self.tensors[place - K], self.work.batch, self.work.part, first, count))

    def write_parameter_sums(self) -> None:
        present = [index for index in range(2 * K, 2 * OUT) if self.norms.staged[index] is not None]
        if present:
            self.finished.arrive(Int32(1))
            self.finished.wait(Int32(1))
        sums, channel = self.tensors.parameter_sums, Int32(cute.arch.thread_idx()[0])
        wanted, channel = channel < self.variant.head_dim, cutlass.min(channel, self.variant.head_dim - 1)
        for rank, index in enumerate(present):
            terms = [
                ptx.load("shared", self.warp_sums(index, w) + 4 * channel, Float32, 1)[0] for w in range(self.key_warps)
            ]
            offset = rank * sums.stride[0] + Int64(self.work.slot) * sums.stride[1] + self.work.part * sums.stride[2]
            ptx.store(
                "global", Int64(sums.iterator.toint()) + 4 * (offset + channel), [sum(terms[1:], terms[0])], wanted
            )
