"""The resident forward kernel on Blackwell. `attention/forward_sm100.py` has the warps' roles; warp 19 loads Q.

A ring of three slots holds a sequence's K, its V and the next K. q is normalised in place, and with a GDPA activation
it seeds the output's accumulator. The output's norm reads that in subtiles, once for each walk. The raw q comes from L2
again for the outer residual.
"""

import functools
from collections.abc import Callable
from typing import Any

import cutlass
from cutlass import Int32, cute

from flashnorm.attention.features import OUT, K, Q, V
from flashnorm.attention.forward_sm100 import (
    FINISHING,
    LOADING,
    OWN_BYTES,
    PREPARING,
    SCORING,
    SUMMING,
    WARPS,
    Job,
    Products,
    Weighing,
)
from flashnorm.attention.parts import SavedStatistics
from flashnorm.attention.resident import parts
from flashnorm.attention.resident.forward import ForwardCta, ForwardKernel, Work
from flashnorm.attention.resident.parts import ClusterNorms, Progress
from flashnorm.attention.resident.variant import KEY_CHUNK
from flashnorm.attention.scores import standing
from flashnorm.device import mma_sm100 as mma
from flashnorm.device import ptx, tiles, tma
from flashnorm.device.barriers import Barriers
from flashnorm.device.control import when
from flashnorm.device.norm import Statistics
from flashnorm.device.pieces import Source, add
from flashnorm.device.records import RegisterInt
from flashnorm.device.tiles import SMEM_CAPACITY, WARP_ROWS, GlobalRows, Tile

REGISTERS = (120, 120, 112, 96, 32)
SLOTS, MOST_QUERY_STAGES, BARRIER_BYTES = 3, 6, 512


class Cta(ForwardCta):
    """A sequence's K is the ring's item 2n, and its V the next. `use` counts the CTA's tiles."""

    rows, warps = mma.ROWS, WARPS

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        variant, smem = self.variant, cutlass.memory.SmemAllocator()
        self.chunks = variant.max_keys // KEY_CHUNK
        self.sKV = Tile.allocate(smem, KEY_CHUNK, variant.head_dim, self.dtype, SLOTS * self.chunks)
        taken = SLOTS * self.chunks * self.sKV.size + ClusterNorms.bytes_for(variant, 8) + OWN_BYTES + BARRIER_BYTES
        stages = min((SMEM_CAPACITY - taken) // (2 * self.rows * variant.head_dim), MOST_QUERY_STAGES)
        self.sQ = Tile.allocate(smem, self.rows, variant.head_dim, self.dtype, stages)
        self.norms, self.products = ClusterNorms(variant, self.settings, smem, 8), Products(variant, smem)
        self.query_loaded, self.loaded, self.free = (Barriers(smem, n, 1) for n in (stages, SLOTS, SLOTS))
        # Twice the slots, so that a barrier serves only K or only V: a warp that skipped a phase could mistake it.
        self.query_ready, self.query_free, self.ready = (
            Barriers(smem, n, 4, every_lane=True) for n in (stages, stages, 2 * SLOTS)
        )
        self.seeds = variant.inner_residual and not variant.softmax
        self.steps = RegisterInt()  # a warp's own count of steps, or the loading warp's of items

    @cute.jit
    def run(self) -> None:
        own = [self.query_loaded, self.query_ready, self.query_free, self.loaded, self.ready, self.free]
        self.norms.stage(self.first_head, self.first_head // self.variant.group)
        self.products.memory.begin(own + self.products.barriers() + self.norms.barriers(), self.variant.cluster)
        if self.warp < FINISHING:
            mma.set_registers(REGISTERS, 0)
            self.weigh_tiles()
        elif self.warp < PREPARING:
            mma.set_registers(REGISTERS, 2)
            self.for_each_tile(self.finish)
        elif self.warp < LOADING:
            mma.set_registers(REGISTERS, 3)
            self.for_each_tile(self.prepare)
            self.zero_unowned_rows(self.warp & 3, 4)
        else:
            mma.set_registers(REGISTERS, 4)
            if self.warp == LOADING:
                self.for_each_sequence(self.load_keys)
                self.free.wait_for_all_before(self.steps.read())
            elif self.warp == SCORING:
                self.for_each_tile(self.start_scores)
            elif self.warp == SUMMING:
                self.for_each_tile(self.start_values)
                self.products.weights_free.wait_for_all_before(self.steps.read())
            else:
                self.for_each_tile(self.load_queries)
        self.products.memory.end(self.variant.cluster)

    def for_each_tile(self, role: Callable[[Work, Progress, Int32], None]) -> None:
        self.for_each_sequence(lambda work, done: self.each_of(work, done, role))

    @cute.jit
    def each_of(
        self,
        work: cutlass.Constexpr[Work],
        done: cutlass.Constexpr[Progress],
        role: cutlass.Constexpr[Callable[[Work, Progress, Int32], None]],
    ) -> None:
        for tile in cutlass.range(work.tiles, unroll=1):
            role(work, done, tile)

    @cute.jit
    def for_each_strip(self, action: cutlass.Constexpr[Callable[[Int32], None]]) -> None:
        first, end = mma.strips_of(self.warp)
        for strip in cutlass.range(first, end, unroll=1):
            action(strip)

    @staticmethod
    def item(place: int, done: Progress) -> Int32:
        return 2 * done.sequences + (place - K)

    def key_tile(self, place: int, done: Progress, chunk: Int32 | int) -> Tile:
        return self.sKV.nth(self.free.index(self.item(place, done)) * self.chunks + chunk)

    def query_tile(self, use: Int32) -> Tile:
        return self.sQ.nth(self.query_free.index(use))

    def place_of(self, work: Work, tile: Int32, strip: Int32 | int) -> tuple[Int32, Int32, Int32, Int32]:
        """(batch, head, first row, rows left in the sequence)."""
        head, row = self.head_and_row(work, tile)
        row += strip * WARP_ROWS
        return work.queries.batch, head, work.queries.start + row, work.queries.length - row

    def saved(self, work: Work, tile: Int32, strip: Int32) -> SavedStatistics:
        return SavedStatistics(self.variant.statistics, self.mStatistics, *self.place_of(work, tile, strip))

    def measure(self, place: int, x: Source, saved: SavedStatistics, use: Int32, strip: Int32) -> Statistics | None:
        if (norm := self.norms[place]) is None:
            return None
        peers = self.norms.peers(place, (place,), self.warp - FINISHING, 2 * use + (strip & 1))
        statistics = norm.statistics(x, peers, read_ahead=2)
        saved.write(parts.named("q" if place == Q else "out", statistics))
        return statistics

    # The four single warps

    def load_keys(self, work: Work, done: Progress) -> None:
        head = self.first_head // self.variant.group
        for place in (K, V):
            item, first = self.steps.add(1), self.key_tile(place, done, 0)
            self.free.wait_for_previous(item)
            parts.load_keys(self.variant, self.loads[place], first, work.keys, head, self.loaded, item)

    def load_queries(self, work: Work, done: Progress, tile: Int32) -> None:
        use = done.tiles + tile
        self.query_free.wait_for_previous(use)
        self.query_loaded.expect(use, self.sQ.size)
        tma.load(self.loads[Q], self.query_tile(use), *self.place_of(work, tile, 0)[:3], self.query_loaded.at(use))

    def with_keys(
        self, place: int, work: Work, done: Progress, tile: Int32, start: Callable[[Int32, Tile, int], None]
    ) -> None:
        item = self.item(place, done)
        self.ready.wait(item)
        parts.for_each_chunk(
            self.variant, work.keys, lambda n: start(self.steps.add(1), self.key_tile(place, done, n), n)
        )
        when(tile + 1 == work.tiles, lambda: mma.commit(self.free, item))

    def start_scores(self, work: Work, done: Progress, tile: Int32) -> None:
        queries = self.query_tile(done.tiles + tile)
        self.query_ready.wait(done.tiles + tile)
        self.with_keys(K, work, done, tile, lambda step, keys, _: self.products.start_scores(step, queries, keys))

    def start_values(self, work: Work, done: Progress, tile: Int32) -> None:
        def start(step: Int32, values: Tile, chunk: int) -> None:
            self.products.start_values(step, done.tiles + tile, values, self.seeds or chunk > 0)

        self.with_keys(V, work, done, tile, start)
        mma.commit(self.products.output_ready, done.tiles + tile)

    # The preparing warpgroup

    def prepare(self, work: Work, done: Progress, tile: Int32) -> None:
        """V comes after the first queries, since its slot is the last to fall free."""
        use = done.tiles + tile

        def normalise(strip: Int32) -> None:
            rows, (batch, _, *extent) = self.query_tile(use).warp_rows(strip), self.place_of(work, tile, strip)
            transform = self.norms.transform(Q, rows, batch, *extent)
            transform.turn_early()
            statistics = self.measure(Q, rows.piece, self.saved(work, tile, strip), use, strip)
            rows.write_numbered(transform.result(rows.piece, statistics), held_back=1)

        when(tile == 0, lambda: self.prepare_keys(K, work, done))
        self.query_loaded.wait(use)
        if self.variant.transforms(Q):
            self.for_each_strip(normalise)
            ptx.fence_for_async_proxy()
        self.query_ready.arrive(use)
        when(tile == 0, lambda: self.prepare_keys(V, work, done))

    @cute.jit
    def prepare_keys(
        self, place: cutlass.Constexpr[int], work: cutlass.Constexpr[Work], done: cutlass.Constexpr[Progress]
    ) -> None:
        self.loaded.wait(self.item(place, done))
        for block in cutlass.range(self.warp & 3, parts.key_chunks(self.variant, work.keys) * mma.STRIPS, 4, unroll=1):
            rows = self.key_tile(place, done, block >> 3).warp_rows(block & 7)
            parts.prepare_key_rows(self.norms, place, rows, work.keys, block * WARP_ROWS, cache=False)
        ptx.fence_for_async_proxy()
        self.ready.arrive(self.item(place, done))

    # The weighing and the finishing warps

    def weigh_tiles(self) -> None:
        weighing = Weighing(self.products, self.settings, self.warp)

        def weigh(work: Work, done: Progress, tile: Int32) -> None:
            use, blocks = done.tiles + tile, parts.key_chunks(self.variant, work.keys)
            position = standing(self.variant, self.head_and_row(work, tile)[1], work.queries, work.keys)
            self.query_ready.wait(use)
            seed = self.query_tile(use).warp_rows(weighing.strip) if self.seeds else None
            saved = functools.partial(self.saved, work, tile, weighing.strip)
            weighing.run(Job(use, self.steps.add(blocks), blocks, position, work.keys.length, saved, seed))

        self.for_each_tile(weigh)

    def finish(self, work: Work, done: Progress, tile: Int32) -> None:
        use = done.tiles + tile
        self.query_ready.wait(use)
        self.products.wait_for_output(use)
        self.for_each_strip(functools.partial(self.finish_strip, work, tile, use))
        self.products.output_free.arrive(use)
        self.query_free.arrive(use)

    def finish_strip(self, work: Work, tile: Int32, use: Int32, strip: Int32) -> None:
        """The results leave through their own rows of the query's buffer."""
        variant, norm, place = self.variant, self.norms[OUT], self.place_of(work, tile, strip)
        rows, x = self.query_tile(use).warp_rows(strip), self.products.attended(use, strip)
        pieces = range(rows.pieces)
        if variant.inner_residual and not self.seeds:
            x = self.products.output(use, strip).hold(map(add, map(x, pieces), map(rows.piece, pieces)))
        if variant.outer_residual:
            cute.arch.sync_warp()
            rows.start_copy_from(GlobalRows.of(self.mQ, *place))
        statistics = self.measure(OUT, x, self.saved(work, tile, strip), use, strip)
        results = (x(j) if norm is None or statistics is None else norm.apply(j, x(j), statistics) for j in pieces)
        if variant.outer_residual:
            tiles.wait_for_copies()
            results = (add(piece, rows.piece(j)) for j, piece in enumerate(results))
        rows.write(results, held_back=1)
        ptx.fence_for_async_proxy()  # before the stores, which it would wait for
        rows.copy_to(GlobalRows.of(self.mOut, *place))


class ResidentForward(ForwardKernel):
    cta = Cta
