"""The streaming forward kernel's buffers, its schedule, and the warps that feed the others, on both architectures.

A CTA takes one tile of queries after another. One warp loads K and V into a pipeline. Three or four normalise and
rotate Q, and K and V if they are done on load. One draws the tiles, a step ahead, and loads Q.
"""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64, const_expr, cute

from flashnorm.attention.kernels.bias_table import ShownBlocks
from flashnorm.attention.kernels.changes import Corner, Origin
from flashnorm.attention.kernels.common import Norms, SavedStatistics, allocate_parameter, sequences_of
from flashnorm.attention.kernels.config import OUT, K, Q, Settings, V
from flashnorm.attention.kernels.scores import LazySoftmax, standing
from flashnorm.attention.kernels.streaming.config import ForwardConfig, Order, keeps_attended
from flashnorm.attention.kernels.streaming.schedule import locate_tile
from flashnorm.device import ptx, remainders, tiles, tma
from flashnorm.device.barriers import Barriers
from flashnorm.device.control import Invariant, when
from flashnorm.device.dtypes import DSL_DTYPES
from flashnorm.device.fragments import Fragment, Source, add
from flashnorm.device.jagged import rows_first
from flashnorm.device.ptx import divide
from flashnorm.device.records import Record
from flashnorm.device.smem import most_stages
from flashnorm.device.tiles import WARP_ROWS, GlobalRows, RowRange, Tile

MAX_KV_STAGES = 8


class Tensors(NamedTuple):
    """The first five are (row, channel, head, batch). Those for the backward are empty if there is none."""

    q: cute.Tensor
    out: cute.Tensor
    normalised_q: cute.Tensor
    attended: cute.Tensor
    remainders: tuple[cute.Tensor, ...]  # by level
    statistics: cute.Tensor
    lse: cute.Tensor | None  # laid out as one statistic
    sinks: cute.Tensor | None
    tile_counter: cute.Tensor  # one counter, at 0; or none, if each CTA has only one tile


class Work(Record):
    """A tile of queries, and the keys that any of them sees."""

    blocks: Int32  # of keys: at least one, or 0 once there are no more tiles
    batch: Int32
    head: Int32
    key_head: Int32
    first_query: Int32  # a row of the tensor, like `first_key`
    queries: Int32  # from there to the sequence's end, like `keys`
    first_key: Int32
    keys: Int32
    position: Int32  # the key at which the first query stands, counted from `first_key`
    result_batch: Int32  # if the keys are split


class Roles(NamedTuple):
    warps: int
    first_preparing: int
    preparing: int
    key_readers: int  # arrivals that free a stage of K or V
    finishing: int
    issuers: int  # 2 if one warp waits only for K and another only for V


class ForwardKernel:
    cta: Any

    def __init__(self, config: ForwardConfig) -> None:
        self.config = config

    @cute.jit
    def __call__(
        self,
        q: cute.Tensor,
        k: cute.Tensor,
        v: cute.Tensor,
        out: cute.Tensor,
        normalised_q: cute.Tensor,
        attended: cute.Tensor,
        remainders: tuple[cute.Tensor, ...],
        statistics: cute.Tensor,
        lse: cute.Tensor | None,
        sinks: cute.Tensor | None,
        tile_counter: cute.Tensor,
        settings: Settings,
        order: Order,
        ctas: Int32,
        stream: CUstream,
    ) -> None:
        mQ, mK, mV, mOut, mNormalised, mAttended = map(rows_first, (q, k, v, out, normalised_q, attended))
        mRemainders = tuple(map(rows_first, remainders))
        sizes = (self.config.rows, self.config.keys, self.config.keys)
        loads = tuple(map(tma.describe, (mQ, mK, mV), sizes, map(self.config.tile_width, (Q, K, V))))
        tensors = Tensors(mQ, mOut, mNormalised, mAttended, mRemainders, statistics, lse, sinks, tile_counter)
        self.streaming_forward(loads, tensors, settings, order, mQ.shape[2] // mK.shape[2]).launch(
            grid=(ctas, 1, 1),
            block=(32 * self.cta.roles_of(self.config).warps, 1, 1),
            min_blocks_per_mp=1,
            stream=stream,
        )

    @cute.kernel
    def streaming_forward(
        self, loads: tuple[tma.Descriptor, ...], tensors: Tensors, settings: Settings, order: Order, group: Int32
    ) -> None:
        self.cta(self.config, loads, tensors, settings, order, group).run()


class ForwardCta(Invariant):
    """`tile` counts the CTA's tiles. `item` counts what has gone through the pipeline: a block's K, then its V."""

    @staticmethod
    def roles_of(config: ForwardConfig) -> Roles:
        raise NotImplementedError

    def __init__(
        self,
        config: ForwardConfig,
        loads: tuple[tma.Descriptor, ...],
        tensors: Tensors,
        settings: Settings,
        order: Order,
        group: Int32,
    ) -> None:
        self.config, self.loads, self.tensors, self.settings = config, loads, tensors, settings
        self.order, self.group, self.dtype = order, group, DSL_DTYPES[config.dtype]
        self.warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        self.roles = roles = self.roles_of(config)
        self.producer = self.warp - roles.first_preparing  # among those that normalise
        self.queries, self.keys = sequences_of(settings, tensors.q)

        # A record is written once the tile before has a buffer, so its last user is through by then.
        self.records = config.query_stages + 1
        self.allocate(cutlass.memory.SmemAllocator(), most_stages(self.allocate, MAX_KV_STAGES, fewest=3))

    def allocate(self, smem: cutlass.memory.SmemAllocator, kv_stages: int) -> None:
        config, roles, self.kv_stages = self.config, self.roles, kv_stages
        self.sQ = Tile.allocate(smem, config.rows, config.head_dim, self.dtype, config.query_stages)
        if config.value_dim == config.head_dim:
            self.sKV = Tile.allocate(smem, config.keys, config.head_dim, self.dtype, kv_stages)
        else:  # the even stages are K's, and the odd ones V's
            self.kv_stages = kv_stages // 2 * 2
            self.sKV, self.sV = (
                Tile.allocate(smem, config.keys, config.tile_width(place), self.dtype, kv_stages // 2)
                for place in (K, V)
            )
        self.staged = [
            allocate_parameter(config, smem, index, self.records if by_head else 1)
            for index, by_head in enumerate(config.by_head)
        ]
        self.first_record = Work.allocate(smem, self.records)
        if config.scores.depends_on_place:
            self.first_origin = Origin.allocate(smem, self.records)
        self.published = Barriers(smem, self.records, 1, every_lane=True)
        # A barrier must always serve the same warp: one that skipped a phase could mistake it for its own.
        period = math.lcm(self.kv_stages, roles.issuers)
        self.query_full, self.full = Barriers(smem, config.query_stages, 1), Barriers(smem, period, 1)
        self.query_ready, self.ready = self.query_full, self.full
        if config.producers_take_queries:
            self.query_ready = Barriers(smem, config.query_stages, roles.preparing, every_lane=True)
        if config.keys_on_load:
            self.ready = Barriers(smem, period, roles.preparing, every_lane=True)
        self.query_empty = Barriers(smem, config.query_stages, roles.finishing, every_lane=True)
        self.empty, self.unsealed = Barriers(smem, self.kv_stages, roles.key_readers), Barriers(smem, 1, 1)

    def barriers(self) -> list[Barriers]:
        queries = self.published, self.query_full, self.query_ready, self.query_empty
        return list(dict.fromkeys([*queries, self.full, self.ready, self.empty, self.unsealed]))

    def work(self, tile: Int32) -> Work:
        return self.first_record.nth(divide(tile, self.records)[1])

    def origin(self, tile: Int32) -> Origin:
        return self.first_origin.nth(divide(tile, self.records)[1])

    def keys_before(self, tile: Int32, block: Int32 | int) -> Int32 | int:
        """From the work's first key to one of its blocks."""
        if not self.config.scores.bias:
            return block * self.config.keys
        origin = self.origin(tile)
        shown = self.shown_blocks(origin.sequence, origin.head, origin.row)
        return shown.nth(origin.first_rank + block) * self.config.keys

    def shown_blocks(self, sequence: Int32, head: Int32, row: Int32) -> ShownBlocks:
        return ShownBlocks(self.settings.scores.bias.shown, sequence, head, divide(row, self.config.rows)[0])

    def corner(self, tile: Int32, strip: Int32, keys_before: Int32 | int, position: Int32) -> Corner:
        origin = self.origin(tile)
        return Corner(
            origin.sequence, origin.head, origin.row + strip * WARP_ROWS, origin.column + keys_before, position
        )

    def blocks_of(self, tile: Int32) -> Int32:
        """Waits for the tile's record."""
        self.published.wait(tile)
        return self.work(tile).blocks

    def query_tile(self, tile: Int32) -> Tile:
        return self.sQ.nth(divide(tile, self.config.query_stages)[1])

    def kv_stage(self, place: int, item: Int32) -> Tile:
        stage = divide(item, self.kv_stages)[1]
        if self.config.value_dim == self.config.head_dim:
            return self.sKV.nth(stage)
        return (self.sKV if place == K else self.sV).nth(stage >> 1)

    def norms(self, tile: Int32) -> Norms:
        copy = divide(tile, self.records)[1]
        staged = [x and x.nth(copy if own else 0) for x, own in zip(self.staged, self.config.by_head, strict=True)]
        return Norms(self.config, self.settings, staged)

    def query_rows(self, tile: Int32, block: Int32) -> RowRange:
        """16 of a tile's rows, in the results. If the keys are split, nothing else is done with them."""
        work = self.work(tile)
        batch = work.result_batch if self.config.splits_keys else work.batch
        return RowRange(batch, work.head, work.first_query + block * WARP_ROWS, work.queries - block * WARP_ROWS)

    def transform(
        self, place: int, tile: Int32, rows: tiles.WarpRows, batch: Int32, first: Int32, count: Int32
    ) -> None:
        # A rotation needs the registers for its angles.
        cache = rows.fragments <= (8 if self.config.rope(place) is None else 4)
        roomy = rows.fragments <= 8 or place == Q
        transform = self.norms(tile).transform(place, rows, batch, first, count)
        transform.apply_in_place(cache=cache, read_ahead=8 if roomy else 2, held_back=2 if roomy else 1)

    def transform_queries(self, tile: Int32, block: Int32) -> None:
        rows, own = self.query_tile(tile).warp_rows(block), self.query_rows(tile, block)
        self.transform(Q, tile, rows, own.batch, own.first, own.remaining)
        ptx.fence_for_async_proxy()
        self.save_rows(rows, self.tensors.normalised_q, own)

    @staticmethod
    def save_rows(rows: tiles.WarpRows, tensor: cute.Tensor, own: RowRange) -> None:
        when(tensor.shape[0] > 0, lambda: rows.copy_to(GlobalRows.of(tensor, *own)))

    def close_softmax(self, tile: Int32, block: Int32, softmax: LazySoftmax) -> list[Float32]:
        """Saves the statistics of 16 rows, and returns the factors for their output."""
        tensors, own = self.tensors, self.query_rows(tile, block)
        factors, statistics = softmax.close(
            None if tensors.sinks is None else Float32(tensors.sinks[own.head]),
            None if tensors.lse is None else SavedStatistics(["lse"], tensors.lse, *own),
        )
        SavedStatistics(self.config.statistics, tensors.statistics, *own).write(statistics)
        return factors

    def finish_rows(
        self, tile: Int32, block: Int32, attended: Callable[[], Source], hold: Callable[[Iterable[Fragment]], Source]
    ) -> None:
        """`attended` reads `p @ v`, and `hold` keeps fragments for later walks. The results leave through their own
        rows of the query's buffer."""
        config = self.config
        rows, own = self.query_tile(tile).narrowed(config.value_dim).warp_rows(block), self.query_rows(tile, block)
        keeps = keeps_attended(
            config.norms[OUT] is not None, config.softmax, config.inner_residual or config.outer_residual
        )
        fragments = range(rows.fragments)

        def save_remainders() -> None:
            exact = [*map(attended(), fragments)]
            for level, kept in enumerate(self.tensors.remainders):
                remainders.store(exact, self.dtype, GlobalRows.of(kept, *own), level)

        if config.softmax:
            when(self.tensors.remainders[0].shape[0] > 0, save_remainders)

        def with_residual(j: int, fragment: Fragment) -> Fragment:
            total = add(fragment, rows.fragment(j)) if config.inner_residual else fragment
            if keeps:
                rows.put(j, tiles.pack_fragment(fragment, self.dtype))
            return total

        x = attended()
        if keeps or config.inner_residual:
            x = hold(map(with_residual, fragments, map(x, fragments)))
        if keeps:
            cute.arch.sync_warp()
            self.save_rows(rows, self.tensors.attended, own)
        if config.outer_residual:
            rows.start_copy_from(GlobalRows.of(self.tensors.q, *own))
        results: Iterable[Fragment] = map(x, fragments)
        if (norm := self.norms(tile)[OUT]) is not None:
            statistics = norm.statistics(x)
            results = (norm.apply(j, x(j), statistics) for j in fragments)
        if config.outer_residual:
            tiles.wait_for_copies()
            results = (add(fragment, rows.fragment(j)) for j, fragment in enumerate(results))
        rows.write(results, held_back=2)
        ptx.fence_for_async_proxy()  # before the stores, which it would wait for
        rows.copy_to(GlobalRows.of(self.tensors.out, *own))

    # The warp that loads K and V

    @cute.jit
    def load_keys(self) -> Int32:
        """Returns the number of items."""
        tile, item, sealed = Int32(0), Int32(0), Int32(0)
        blocks = self.blocks_of(tile)
        while blocks > 0:
            work = self.work(tile)
            batch, head, first, keys = work.batch, work.key_head, work.first_key, work.keys
            for block in cutlass.range(blocks, unroll=1):
                row = self.keys_before(tile, block)
                self.load_item(K, item, (batch, head, first + row), self.full, item)
                if (keys - row < self.config.keys) & (self.config.packed and not self.config.keys_on_load):
                    # The next sequence's rows would reach the result as 0 * NaN. In K, the mask drops them.
                    self.load_item(V, item + 1, (batch, head, first + row), self.unsealed, sealed)
                    self.unsealed.wait(sealed)
                    for part in cutlass.range(self.config.keys // WARP_ROWS, unroll=1):
                        tiles.clear_rows_from(self.kv_stage(V, item + 1).warp_rows(part), keys - row - part * WARP_ROWS)
                    self.full.arrive(item + 1)
                    sealed += 1
                else:
                    self.load_item(V, item + 1, (batch, head, first + row), self.full, item + 1)
                item += 2
            tile += 1
            blocks = self.blocks_of(tile)
        return item

    def load_item(
        self, place: int, item: Int32, source: tuple[Int32, Int32, Int32], landed: Barriers, use: Int32
    ) -> None:
        self.empty.wait_for_previous(item)
        stage = self.kv_stage(place, item)
        landed.expect(use, stage.size)
        tma.load(self.loads[place], stage, *source, landed.at(use))

    def zero_unowned_rows(self) -> None:
        if not self.config.packed or self.config.splits_keys:
            return
        worker, workers, tensors = cute.arch.block_idx()[0], cute.arch.grid_dim()[0], self.tensors
        results = tensors.out, tensors.normalised_q, tensors.attended, *tensors.remainders

        def zero(head: Int32) -> None:
            for x in results:
                when(
                    x.shape[0] > 0,
                    functools.partial(self.queries.zero_unowned_rows, x, Int32(0), head, worker, workers),
                )
            for names, tensor in ((self.config.statistics, tensors.statistics), (["lse"], tensors.lse)):
                if tensor is not None:
                    saved = SavedStatistics(names, tensor, Int32(0), head, Int32(0), self.queries.rows)
                    self.queries.for_each_unowned_row(32 * worker + tiles.lane_index(), 32 * workers, saved.zero)

        self.queries.for_each_head_with_unowned_rows(tensors.out.shape[2], zero)

    # The warps that prepare

    @cute.jit
    def prepare(self, draws: Boolean | bool, transforms: cutlass.Constexpr[bool] = True) -> None:
        tile, item, warps = Int32(0), Int32(0), self.roles.preparing
        if draws:
            self.publish(tile, cute.arch.block_idx()[0])
        blocks = self.blocks_of(tile)
        while blocks > 0:
            if draws:
                self.load_queries(tile)
                self.publish(tile + 1, self.draw())
            if const_expr(transforms and self.config.producers_take_queries):
                self.query_full.wait(tile)
                # The first, which on Hopper also draws the tiles, gets the smallest share.
                for part in cutlass.range(warps - 1 - self.producer, self.config.rows // WARP_ROWS, warps, unroll=1):
                    self.transform_queries(tile, part)
                self.query_ready.arrive(tile)
            if const_expr(transforms and self.config.keys_on_load):
                for block in cutlass.range(blocks, unroll=1):
                    self.transform_keys(K, tile, block, item)
                    self.transform_keys(V, tile, block, item + 1)
                    item += 2
            tile += 1
            blocks = self.blocks_of(tile)

    def draw(self) -> Int32:
        """Each CTA starts on the tile of its own number."""
        counter = self.tensors.tile_counter
        drawn = ptx.fetch_and_increment(Int64(counter.iterator.toint()), tiles.lane_index() < counter.shape[0])
        return cute.arch.make_warp_uniform(drawn) + cute.arch.grid_dim()[0]

    @cute.jit
    def publish(self, tile: Int32, number: Int32) -> None:
        """Writes the record of the first tile that exists, from `number` on."""
        work, found = self.work(tile), Boolean(False)
        work.write(blocks=0)
        while ~found & (number < self.order.columns * self.order.slots):
            heads = self.tensors.q.shape[2] * self.splits()
            coord = locate_tile(self.order, number, self.queries, heads, self.config.rows, backwards=True)
            found = coord.exists
            if found:
                self.describe(tile, coord.sequence, coord.head, coord.tile * self.config.rows)
            else:
                number = self.draw()
        self.published.arrive(tile)

    def splits(self) -> Int32 | int:
        return self.tensors.out.shape[3] // self.tensors.q.shape[3] if self.config.splits_keys else 1

    def describe(self, tile: Int32, sequence: Int32, head: Int32, row: Int32) -> None:
        """If the keys are split, `head` counts through all heads for each split."""
        split, head = divide(head, self.tensors.q.shape[2]) if self.config.splits_keys else (0, head)
        queries, keys, (left, right) = self.queries.span(sequence), self.keys.span(sequence), self.settings.window
        position, key_head = standing(self.config, row, queries, keys), divide(head, self.group)[0]
        config, first, length = self.config, Int32(cutlass.max(position, left)) - left, keys.length
        if config.scores.depends_on_place:  # a block starts where one of the bias's does, or one of dropout's
            first -= divide(first, config.keys if config.scores.bias else WARP_ROWS)[1]
        end = cutlass.min(position + cutlass.min(queries.length - row, config.rows) + right, keys.length)
        blocks = divide(Int32(cutlass.max(end, first + 1)) - first + (config.keys - 1), config.keys)[0]
        rank = Int32(0)
        if config.scores.bias:
            shown, block = self.shown_blocks(sequence, head, row), divide(first, config.keys)[0]
            first, rank = Int32(0), shown.count_before(block)
            blocks = shown.count_before(block + blocks) - rank
        if config.splits_keys:
            before, after = (divide(blocks * (split + i), self.splits())[0] for i in (0, 1))
            first, rank, blocks = (
                first + before * (config.keys * (not config.scores.bias)),
                rank + before,
                after - before,
            )
            self.work(tile).write(result_batch=split * self.tensors.q.shape[3] + queries.batch)
        if config.splits_keys or config.scores.bias:  # work with no blocks gets one with no keys
            length, blocks = ptx.select(blocks > 0, length, first, Int32), cutlass.max(blocks, 1)
        if config.scores.depends_on_place:
            self.origin(tile).write(sequence=sequence, head=head, row=row, column=first, first_rank=rank)
        self.work(tile).write(
            blocks=blocks, batch=queries.batch, head=head, key_head=key_head, position=position - first
        )
        self.work(tile).write(first_query=queries.start + row, queries=queries.length - row)
        self.work(tile).write(first_key=keys.start + first, keys=length - first)
        tma.prefetch(self.loads[Q], self.sQ, queries.batch, head, queries.start + row)
        norms = self.norms(tile)
        for index, staged in enumerate(norms.staged):
            if staged is not None:
                source = (self.settings.parameters[index], head if index // 2 in (Q, OUT) else key_head)
                stage = functools.partial(staged.stage_by_warp, *source, norms.offset(index))
                when((tile == 0) | self.config.by_head[index], stage)

    def load_queries(self, tile: Int32) -> None:
        work = self.work(tile)
        source = (work.batch, work.head, work.first_query)
        self.query_empty.wait_for_previous(tile)
        self.query_full.expect(tile, self.sQ.size)
        tma.load(self.loads[Q], self.query_tile(tile), *source, self.query_full.at(tile))

    @cute.jit
    def transform_keys(self, place: cutlass.Constexpr[int], tile: Int32, block: Int32, item: Int32) -> None:
        work, before = self.work(tile), self.keys_before(tile, block)
        batch, first, keys = work.batch, work.first_key + before, work.keys - before
        warps = self.roles.preparing
        self.full.wait(item)
        # The parts do not divide by the warps, so the warps take turns at the extra ones.
        for part in cutlass.range(
            divide(self.producer + 2 * item, warps)[1], self.config.keys // WARP_ROWS, warps, unroll=1
        ):
            rows, left = self.kv_stage(place, item).warp_rows(part), keys - part * WARP_ROWS
            if left > 0:
                self.transform(place, tile, rows, batch, first + part * WARP_ROWS, left)
            if const_expr(place == V):
                tiles.clear_rows_from(rows, left)
        ptx.fence_for_async_proxy()
        self.ready.arrive(item)
