"""The kernel. A cluster takes one head of a sequence's keys for a tile of rows, and its CTAs split those keys.

The new keys are attended to from shared memory, so no CTA reads a row of the cache that this launch writes.
"""

import math
from functools import partial

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64, cute

from flashnorm.attention.kernels.config import K, Q, Settings, V
from flashnorm.attention.kernels.decoding.config import BLOCK_KEYS, STRIP, WARPS, Cache, DecodingConfig, Tensors
from flashnorm.attention.kernels.decoding.merge import Merge, Partial
from flashnorm.attention.kernels.decoding.scores import Bias, PackedVisibility
from flashnorm.attention.kernels.decoding.sequence import CachedSequence
from flashnorm.attention.kernels.decoding.tokens import Row, transform
from flashnorm.attention.kernels.scores import OnlineSoftmax, ScoreFunction, close_row
from flashnorm.device import ptx, vectors, warp_mma
from flashnorm.device.control import Invariant, either, for_each, when
from flashnorm.device.dependent_launch import PREFETCHED_BYTES, wait_for_previous_kernel
from flashnorm.device.dtypes import DSL_DTYPES
from flashnorm.device.fragments import quad_total
from flashnorm.device.tiles import (
    GlobalRows,
    ScatteredRows,
    Tile,
    WarpRows,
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
        self, tensors: Tensors, cache: Cache, settings: Settings, tiles: Int32, splits: Int32, stream: CUstream
    ) -> None:
        self.decoding_forward(tensors, cache, settings, tiles, splits).launch(
            grid=(splits * tiles * cache.keys.shape[2] * tensors.q.shape[0], 1, 1),
            block=(32 * WARPS, 1, 1),
            cluster=(splits, 1, 1),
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
        smem = cutlass.memory.SmemAllocator()
        self.rings = [
            Tile.allocate(smem, BLOCK_KEYS, self.attention.tile_width(x), self.dtype, config.stages) for x in (K, V)
        ]
        self.q = Tile.allocate(smem, config.rows, self.attention.head_dim, self.dtype).warp_rows(self.strip)

    def locate(self) -> None:
        """Reads the sequence's length, and takes this CTA's share of its blocks."""
        new = None if self.tensors.k is None else Int32(self.tensors.k.shape[1])
        self.sequence = CachedSequence(self.cache, self.batch, self.head, self.queries, new, self.settings.window[0])
        self.first, self.end = [ptx.divide((self.split + i) * self.sequence.blocks, self.splits)[0] for i in (0, 1)]

    def row(self, row: Int32 | int, strip: Int32 | int) -> Row:
        token, member = ptx.divide(self.tile * self.config.rows + STRIP * strip + row, self.group)
        return Row(token, self.head * self.group + member, token < self.queries)

    def prefetch(self) -> None:
        """What the ring will first load. Half of a warp's lanes take a row of keys, and half one of values."""
        for stage in range(self.config.stages):
            block = self.sequence.block(self.first + stage)
            key = block.start + STRIP * self.warp + (lane_index() & 15)
            place = self.sequence.place(key, (self.first + stage < self.end) & (key < self.sequence.length))
            for half, tensor in enumerate(self.cache[:2]):
                address = self.sequence.address(tensor, place)
                for offset in range(0, 2 * tensor.shape[3], PREFETCHED_BYTES):
                    ptx.prefetch_to_l2(address + offset, place.exists & (lane_index() >> 4 == half))

    def strips_of(self, number: Int32, strip: Int32 | int) -> list[WarpRows]:
        """Of a block's keys and values."""
        stage = ptx.divide(number - self.first, self.config.stages)[1]
        return [ring.nth(stage).warp_rows(Int32(strip)) for ring in self.rings]

    def start_loading(self, number: Int32) -> None:
        """A page that does not exist gives NaN."""
        block, offset = self.sequence.block(number), STRIP * self.warp
        count = block.end - block.start - offset
        is_cached = ~block.is_new & (count > 0)
        place, sources = self.sequence.place(block.start + offset, is_cached), []
        for old, new in zip(self.cache[:2], self.tensors[1:3], strict=True):
            start, stride = self.sequence.address(old, place), Int64(old.stride[1])
            if new is not None:
                start = ptx.select(block.is_new, address_of(new, self.batch, offset, self.head, 0), start, Int64)
                stride = ptx.select(block.is_new, new.stride[1], stride, Int64)
            sources.append(GlobalRows(start, 2 * stride, count, old.shape[3]))

        def load(is_lost: bool) -> None:
            for strip, source in zip(self.strips_of(number, self.warp), sources, strict=True):
                strip.fill_from(Int32(0), Int32(ptx.NAN_PAIR)) if is_lost else strip.start_copy_from(source)

        load(False) if self.cache.page_table is None else either(is_cached & ~place.exists, load)

    def load_if_own(self, number: Int32) -> None:
        when(number < self.end, partial(self.start_loading, number))
        cute.arch.cp_async_commit_group()

    def start_loading_queries(self) -> None:
        def locate(index: Int32) -> tuple[Int64, Boolean]:
            row = self.row(index, self.strip)
            return address_of(self.tensors.q, self.batch, row.token, row.head, 0), row.exists

        self.q.start_copy_from(ScatteredRows(locate, self.tensors.q.shape[3]))

    def append(self) -> None:
        """The warp's strip of the new tokens. If one has no place in the cache, the values become NaN."""
        sequence, strips, offset = self.sequence, self.strips_of(self.first, self.warp), STRIP * self.warp
        block = sequence.block(self.first)
        cute.arch.cp_async_wait_group(self.config.stages - 1)
        cute.arch.sync_warp()

        def row_at(index: Int32) -> Row:
            return Row(offset + index, self.head, block.start + offset + index < block.end)

        def locate(tensor: cute.Tensor, index: Int32) -> tuple[Int64, Boolean]:
            place = sequence.place(block.start + offset + index, row_at(index).exists & (self.tile == 0))
            return sequence.address(tensor, place), place.exists

        for place, strip, tensor in zip((K, V), strips, self.cache[:2], strict=True):
            transform(self.config, self.settings, place, strip, row_at, self.batch, block.start)
            strip.copy_to(ScatteredRows(partial(locate, tensor), tensor.shape[3]))
        exists = row_at(lane_index() & 15).exists
        is_lost = exists & ~sequence.place(block.start + offset + (lane_index() & 15), exists).exists
        when(cute.arch.vote_any_sync(is_lost), lambda: strips[1].fill_from(Int32(0), Int32(ptx.NAN_PAIR)))

    def sync_readers(self) -> None:
        """The warps that read one strip of keys."""
        cute.arch.sync_warp() if self.config.strips == 1 else cute.arch.sync_threads()

    def attend(self, number: Int32) -> None:
        block, own = self.sequence.block(number), [self.warp] if self.config.strips == 1 else [*range(WARPS)]
        first, columns = block.start + STRIP * own[0], STRIP * len(own)
        bias = Bias(self.settings.scores.bias, self.batch, self.rows, first, columns)
        cute.arch.cp_async_wait_group(self.config.stages - 1)
        self.sync_readers()

        strips, scores = [self.strips_of(number, strip) for strip in own], accumulator(columns)
        scores.fill(0.0)
        for j, query in enumerate(self.q_words or map(self.q.words, range(self.q.fragments))):
            for i, (keys, _) in enumerate(strips):
                words = keys.words(j)
                for half in (0, 1):
                    warp_mma.accumulate(scores, 2 * i + half, query, words[half::2], self.dtype)
        visibility = PackedVisibility(self.position, block.end, self.settings.window, first, columns)
        visibility.steps = self.steps
        self.function.prepare(scores, visibility, bias)  # type: ignore[arg-type]
        if self.attention.softmax:
            weights = self.softmax.absorb(scores, self.output)
        else:
            weights = [self.function.activate(j, x, bias) for j, x in enumerate(read_accumulator(scores))]  # type: ignore[arg-type]
        for fragment, (_, values) in zip(weights, strips, strict=True):
            rounded = pack_fragment(fragment, self.dtype)
            for j in range(values.fragments):
                words = values.words(j, transposed=True)
                for half in (0, 1):
                    warp_mma.accumulate(self.output, 2 * j + half, rounded, words[2 * half : 2 * half + 2], self.dtype)
        self.sync_readers()
        self.load_if_own(number + self.config.stages)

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

    def prepare_tokens(self) -> None:
        """The last warp takes a single strip of queries, since the first has the new keys."""
        config, sequence, has_strip = self.config, self.sequence, self.warp >= WARPS - self.config.strips
        when(has_strip, self.start_loading_queries)
        cute.arch.cp_async_commit_group()
        for stage in range(config.stages):
            self.load_if_own(self.first + stage)
        cute.arch.cp_async_wait_group(config.stages)
        cute.arch.sync_warp()
        row_at = partial(self.row, strip=self.strip)
        when(has_strip, lambda: transform(config, self.settings, Q, self.q, row_at, self.batch, sequence.first_query))
        if self.tensors.k is not None:
            when((self.first == 0) & (self.end > 0) & (STRIP * self.warp < self.tensors.k.shape[1]), self.append)
        cute.arch.sync_threads()
        is_kept = self.attention.head_dim + self.attention.value_dim <= _MOST_CHANNELS_WITH_Q_IN_REGISTERS
        self.q_words = [*map(self.q.words, range(self.q.fragments))] if is_kept else []
        self.rows = [*map(row_at, thread_rows())]
        top = row_at(0).token
        self.position, self.steps = sequence.first_query + top, [row.token - top for row in self.rows]

    def run(self) -> None:
        self.locate()
        self.prefetch()
        wait_for_previous_kernel()
        self.locate()
        self.prepare_tokens()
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
        rows = cutlass.min(self.queries * self.group - self.tile * self.config.rows, self.config.rows)
        merge = Merge(self.config, self.rings[0].address, rate, Int32(rows))
        cute.arch.sync_threads()  # the rings are free
        merge.put(self.warp, self.output, statistics)
        merge.finish(self.split, self.splits, self.deliver)
