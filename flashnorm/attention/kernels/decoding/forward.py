"""The kernel. A cluster takes one head of a sequence's keys for a tile of rows, and its CTAs split those keys.

The new keys are attended to from shared memory, so no CTA reads a row of the cache that this launch writes.
"""

import math
from collections.abc import Iterator
from functools import partial

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64, cute

from flashnorm.attention.kernels.config import K, Q, Settings, V
from flashnorm.attention.kernels.decoding.config import BLOCK_KEYS, STRIP, WARPS, Cache, DecodingConfig, Tensors
from flashnorm.attention.kernels.decoding.merge import Merge, Partial
from flashnorm.attention.kernels.decoding.scores import Bias, PackedVisibility
from flashnorm.attention.kernels.decoding.sequence import CachedSequence
from flashnorm.attention.kernels.decoding.tokens import Row, TokenRows
from flashnorm.attention.kernels.scores import OnlineSoftmax, ScoreFunction, close_row
from flashnorm.device import ptx, vectors, warp_mma
from flashnorm.device.control import Action, Invariant, either, for_each, when
from flashnorm.device.dependent_launch import PREFETCHED_BYTES, WHOLE_CARVEOUT, prefetch, wait_for_previous_kernel
from flashnorm.device.dtypes import DSL_DTYPES
from flashnorm.device.fragments import quad_total
from flashnorm.device.tiles import (
    GlobalRows,
    Tile,
    WarpRows,
    Words,
    accumulator,
    lane_index,
    pack_fragment,
    read_accumulator,
    thread_rows,
)
from flashnorm.device.vectors import address_of

_MOST_CHANNELS_WITH_Q_IN_REGISTERS = 256


class DecodingForward:
    def __init__(self, config: DecodingConfig) -> None:
        self.config = config

    @cute.jit
    def __call__(
        self,
        tensors: Tensors,
        cache: Cache,
        settings: Settings,
        tiles: Int32,
        splits: Int32,
        shared_bytes: Int32,
        stream: CUstream,
    ) -> None:
        """More `shared_bytes` than it needs keep a third CTA off an SM."""
        self.decoding_forward(tensors, cache, settings, tiles, splits).launch(
            grid=(splits * tiles * cache.keys.shape[2] * tensors.q.shape[0], 1, 1),
            block=(32 * WARPS, 1, 1),
            cluster=(splits, 1, 1),
            smem=shared_bytes,
            preferred_smem_carveout=WHOLE_CARVEOUT,
            stream=stream,
            use_pdl=True,
        )

    @cute.kernel
    def decoding_forward(self, tensors: Tensors, cache: Cache, settings: Settings, tiles: Int32, splits: Int32) -> None:
        Cta(self.config, tensors, cache, settings, tiles, splits).run()


class Cta(Invariant):
    def __init__(
        self, config: DecodingConfig, tensors: Tensors, cache: Cache, settings: Settings, tiles: Int32, splits: Int32
    ) -> None:
        self.config, self.attention, self.tensors, self.cache = config, config.attention, tensors, cache
        self.settings, self.splits, self.dtype = settings, splits, DSL_DTYPES[config.attention.dtype]
        item, self.split = ptx.divide(Int32(cute.arch.block_idx()[0]), splits)
        item, self.tile = ptx.divide(item, tiles)
        self.batch, self.head = ptx.divide(item, Int32(cache.keys.shape[2]))
        self.queries, self.group = Int32(tensors.q.shape[1]), Int32(tensors.q.shape[2] // cache.keys.shape[2])
        self.warp = cute.arch.make_warp_uniform(Int32(cute.arch.thread_idx()[0] >> 5))
        self.strip = Int32(0) if config.strips == 1 else self.warp  # of rows
        self.own_rows = Int32(cutlass.min(self.queries * self.group - self.tile * config.rows, config.rows))
        smem = cutlass.memory.SmemAllocator()
        self.rings = [
            Tile.allocate(smem, BLOCK_KEYS, self.attention.tile_width(x), self.dtype, config.stages) for x in (K, V)
        ]
        self.q = Tile.allocate(smem, config.rows, self.attention.head_dim, self.dtype)

    def locate(self) -> None:
        """Reads the sequence's length, and takes this CTA's share of its blocks."""
        new = None if self.tensors.k is None else Int32(self.tensors.k.shape[1])
        self.sequence = CachedSequence(self.cache, self.batch, self.head, self.queries, new, self.settings.window[0])
        self.first, self.end = [ptx.divide((self.split + i) * self.sequence.blocks, self.splits)[0] for i in (0, 1)]

    def row(self, row: Int32 | int, strip: Int32 | int) -> Row:
        token, member = ptx.divide(self.tile * self.config.rows + STRIP * strip + row, self.group)
        return Row(token, self.head * self.group + member, token < self.queries)

    def prefetch_parameters(self) -> None:
        for table in [x for x in self.settings.parameters if x is not None]:
            size = table.shape[0] * table.shape[1] * (table.element_type.width // 8)
            start = partial(prefetch, address_of(table, 0, 0), size, Int32(cute.arch.thread_idx()[0]), 32 * WARPS)
            when(cute.arch.block_idx()[0] == 0, start)

    def prefetch_block(self, number: Int32) -> None:
        """Half of a warp's lanes take a row of keys, and half one of values."""
        key = self.sequence.block(number).start + STRIP * self.warp + (lane_index() & 15)
        place = self.sequence.place(key, key < self.sequence.length)
        for half, tensor in enumerate(self.cache[:2]):
            address = self.sequence.address(tensor, place)
            for offset in range(0, 2 * tensor.shape[3], PREFETCHED_BYTES):
                ptx.prefetch_to_l2(address + offset, place.exists & (lane_index() >> 4 == half))

    def strips_of(self, number: Int32, strip: Int32 | int) -> list[WarpRows]:
        """Of a block's keys and values."""
        stage = ptx.divide(number - self.first, self.config.stages)[1]
        return [ring.nth(stage).warp_rows(Int32(strip)) for ring in self.rings]

    def loading(self, number: Int32) -> Action:
        """Looks up the block's page at once, and returns what starts its copy. The block of the new tokens gets zeros,
        and a page that does not exist NaN."""
        block, is_own = self.sequence.block(number), number < self.end
        count = ptx.select(block.is_new, 0, block.end - block.start - STRIP * self.warp, Int32)
        place = self.sequence.place(block.start + STRIP * self.warp, is_own & (count > 0))

        def load(is_filled: bool) -> None:
            for strip, tensor in zip(self.strips_of(number, self.warp), self.cache[:2], strict=True):
                if is_filled:
                    strip.fill_from(Int32(0), ptx.select(count > 0, ptx.NAN_PAIR, 0, Int32))
                else:
                    stride = 2 * Int64(tensor.stride[1])
                    strip.start_copy_from(
                        GlobalRows(self.sequence.address(tensor, place), stride, count, tensor.shape[3])
                    )

        def start() -> None:
            when(is_own, lambda: either(~place.exists, load))
            cute.arch.cp_async_commit_group()

        return start

    def start_stages(self, first: int, end: int) -> None:
        for start in [self.loading(self.first + stage) for stage in range(first, end)]:
            start()

    def take_queries(self) -> None:
        rows = TokenRows(self.config, self.settings, Q, self.tensors.q, self.batch, self.sequence.first_query)

        def take(index: Int32) -> None:
            row = self.row(index, 0)
            rows.put(rows.words(row, Boolean(False)), self.q.warp_rows(Int32(0)), index, row.exists)

        rows.for_each_row(self.warp, self.own_rows, take)

    def append(self, which: int) -> None:
        """The new keys, or the values, into the first stage and the cache. A value that has no place there becomes NaN.
        The last warps start, since the first have the queries."""
        sequence, given, cached = self.sequence, self.tensors[1 + which], self.cache[which]
        assert given is not None
        rows = TokenRows(self.config, self.settings, (K, V)[which], given, self.batch, sequence.length)
        count = ptx.select((self.first == 0) & (self.end > 0), given.shape[1], 0, Int32)

        def take(index: Int32) -> None:
            row = Row(index, self.head, index < count)
            place = sequence.place(sequence.length + index, row.exists)
            words = rows.words(row, ~place.exists if which else Boolean(False))
            rows.put(words, self.rings[which].warp_rows(Int32(0)), index, row.exists)
            rows.store(words, sequence.address(cached, place), place.exists & (self.tile == 0))

        rows.for_each_row((self.warp + 1 + which) & (WARPS - 1), count, take)

    def sync_readers(self) -> None:
        """The warps that read one strip of keys."""
        cute.arch.sync_warp() if self.config.strips == 1 else cute.arch.sync_threads()

    def attend(self, number: Int32) -> None:
        block, own = self.sequence.block(number), [self.warp] if self.config.strips == 1 else [*range(WARPS)]
        first, columns = block.start + STRIP * own[0], STRIP * len(own)
        bias = Bias(self.settings.scores.bias, self.batch, self.rows, first, columns)
        start_next = self.loading(number + self.config.stages)
        cute.arch.cp_async_wait_group(self.config.stages - 1)
        self.sync_readers()

        strips, scores = [self.strips_of(number, strip) for strip in own], accumulator(columns)
        scores.fill(0.0)
        for j, query in enumerate(self.q_words or self.query_words()):
            warp_mma.add_by_channels(scores, query, [keys for keys, _ in strips], j)
        visibility = PackedVisibility(self.position, block.end, self.settings.window, first, columns)
        visibility.steps = self.steps
        self.function.prepare(scores, visibility, bias)  # type: ignore[arg-type]
        if self.attention.softmax:
            weights = self.softmax.absorb(scores, self.output)
        else:
            weights = [self.function.activate(j, x, bias) for j, x in enumerate(read_accumulator(scores))]  # type: ignore[arg-type]
        for fragment, (_, values) in zip(weights, strips, strict=True):
            warp_mma.add_by_rows(self.output, pack_fragment(fragment, self.dtype), values)
        self.sync_readers()
        start_next()

    def deliver(self, index: Int32, channel: Int32, merged: Partial) -> None:
        row, (*_, out, lse, sinks), factor = self.row(index, 0), self.tensors, Float32(1.0)
        if self.attention.softmax:
            row_max = ptx.select(merged.row_max == -math.inf, 0.0, merged.row_max)
            sink = None if sinks is None else Float32(sinks[row.head])
            factor, _, _, whole = close_row(row_max, merged.total, self.function.rate, sink)
            if lse is not None:
                ptx.store("global", address_of(lse, self.batch, row.head, row.token), [whole], channel == 0)
        values = [x * ptx.select(self.sequence.is_valid, factor, math.nan) for x in merged.values]
        vectors.store(address_of(out, self.batch, row.token, row.head, channel), values, self.dtype, Boolean(True))

    def query_words(self) -> Iterator[Words]:
        strip = self.q.warp_rows(self.strip)
        return map(strip.words, range(strip.fragments))

    def start(self) -> None:
        """If the cache is not settled, half of the ring waits for the tokens, whose loads would queue behind it."""
        config, early_stages = self.config, self.config.stages if self.config.settled else -(-self.config.stages // 2)
        when(self.warp < config.strips, lambda: self.q.warp_rows(self.warp).fill_from(Int32(0), Int32(0)))
        self.prefetch_parameters()
        self.locate()
        if not config.settled:
            for_each(self.first, Int32(cutlass.min(self.first + config.stages, self.end)), 1, self.prefetch_block)
            wait_for_previous_kernel()
            self.locate()
        self.start_stages(0, early_stages)
        cute.arch.sync_threads()  # the zeros are there
        if config.settled:
            wait_for_previous_kernel()
        self.take_queries()
        for which in (0, 1) if self.tensors.k is not None else ():
            self.append(which)
        self.start_stages(early_stages, config.stages)
        cute.arch.sync_threads()

    def run(self) -> None:
        self.start()
        is_kept = self.attention.head_dim + self.attention.value_dim <= _MOST_CHANNELS_WITH_Q_IN_REGISTERS
        self.q_words = [*self.query_words()] if is_kept else []
        self.rows, top = [self.row(row, self.strip) for row in thread_rows()], self.row(0, self.strip).token
        self.position, self.steps = self.sequence.first_query + top, [row.token - top for row in self.rows]
        self.function, self.output = (
            ScoreFunction(self.attention, self.settings.scores),
            accumulator(self.attention.value_dim),
        )
        self.output.fill(0.0)
        statistics, rate = [[Float32(0.0)] * 2] * 2, None
        if self.attention.softmax:
            self.softmax, rate = OnlineSoftmax(self.function), self.function.rate
            self.softmax.row_max.fill(-math.inf)
            self.softmax.sum.fill(0.0)
        for_each(self.first, self.end, 1, self.attend)
        if self.attention.softmax:
            totals = quad_total([self.softmax.sum[row] for row in (0, 1)])
            statistics = [[self.softmax.row_max[row], totals[row]] for row in (0, 1)]
        merge = Merge(self.config, self.rings[0].address, rate, self.own_rows)
        cute.arch.sync_threads()  # the rings are free
        merge.put(self.warp, self.output, statistics)
        merge.finish(self.split, self.splits, self.deliver)
