"""The resident forward kernel on Blackwell. `attention/forward_sm100.py` has the warps' roles; warp 19 loads Q.

A pipeline of three stages holds a sequence's K, its V and the next K. q is normalised in place, and with a GDPA
activation it seeds the output's accumulator. The output's norm reads that in subtiles, once for each walk. The raw q
comes from L2 again for the outer residual.
"""

import functools
from collections.abc import Callable
from typing import Any

import cutlass
from cutlass import Float32, Int32, cute

from flashnorm.attention.kernels.changes import Corner
from flashnorm.attention.kernels.common import SavedStatistics
from flashnorm.attention.kernels.config import OUT, K, Q, V
from flashnorm.attention.kernels.forward_sm100 import (
    FINISHING,
    LOADING,
    PREPARING,
    SCORING,
    SUMMING,
    WARPS,
    Job,
    Products,
    Weighing,
)
from flashnorm.attention.kernels.resident import common
from flashnorm.attention.kernels.resident.common import ClusterNorms, Progress
from flashnorm.attention.kernels.resident.config import KEY_CHUNK
from flashnorm.attention.kernels.resident.forward import ForwardCta, ForwardKernel, Work
from flashnorm.attention.kernels.scores import LazySoftmax, standing
from flashnorm.device import ptx, tiles, tma
from flashnorm.device import tcgen05 as mma
from flashnorm.device.barriers import Barriers
from flashnorm.device.control import when
from flashnorm.device.fragments import Source, add
from flashnorm.device.norm import RowStatistics
from flashnorm.device.records import RegisterInt
from flashnorm.device.registers import set_registers
from flashnorm.device.smem import most_stages
from flashnorm.device.tiles import WARP_ROWS, GlobalRows, RowRange, Tile

REGISTERS = (120, 120, 112, 96, 32)
KV_STAGES, MOST_QUERY_STAGES = 3, 6


class Cta(ForwardCta):
    """A sequence's K is the pipeline's item 2n, and its V the next. `use` counts the CTA's tiles."""

    rows, warps = mma.ROWS, WARPS

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.chunks = self.config.max_keys // KEY_CHUNK
        self.allocate(cutlass.memory.SmemAllocator(), most_stages(self.allocate, MOST_QUERY_STAGES))
        self.seeds = self.config.inner_residual and not self.config.softmax
        self.steps = RegisterInt()  # a warp's own count of steps, or the loading warp's of items

    def allocate(self, smem: cutlass.memory.SmemAllocator, stages: int) -> None:
        config = self.config
        self.sKV = Tile.allocate(smem, KEY_CHUNK, config.head_dim, self.dtype, KV_STAGES * self.chunks)
        self.sQ = Tile.allocate(smem, self.rows, config.head_dim, self.dtype, stages)
        self.norms, self.products = ClusterNorms(config, self.settings, smem, 8), Products(config, smem)
        self.query_full, self.full, self.empty = (Barriers(smem, n, 1) for n in (stages, KV_STAGES, KV_STAGES))
        # Twice the stages, so that a barrier serves only K or only V: a warp that skipped a phase could mistake it.
        self.query_ready, self.query_empty, self.ready = (
            Barriers(smem, n, 4, every_lane=True) for n in (stages, stages, 2 * KV_STAGES)
        )

    @cute.jit
    def run(self) -> None:
        own = [self.query_full, self.query_ready, self.query_empty, self.full, self.ready, self.empty]
        self.norms.stage(self.first_head, self.first_head // self.config.group)
        self.products.memory.begin(own + self.products.barriers() + self.norms.barriers(), self.config.cluster)
        if self.warp < FINISHING:
            set_registers(REGISTERS, 0)
            self.weigh_tiles()
        elif self.warp < PREPARING:
            set_registers(REGISTERS, 2)
            self.for_each_tile(self.finish)
        elif self.warp < LOADING:
            set_registers(REGISTERS, 3)
            self.for_each_tile(self.prepare)
            self.zero_unowned_rows(self.warp & 3, 4)
        else:
            set_registers(REGISTERS, 4)
            if self.warp == LOADING:
                self.for_each_sequence(self.load_keys)
                self.empty.wait_for_all_before(self.steps.read())
            elif self.warp == SCORING:
                self.for_each_tile(self.start_scores)
            elif self.warp == SUMMING:
                self.for_each_tile(self.start_values)
                self.products.weights_empty.wait_for_all_before(self.steps.read())
            else:
                self.for_each_tile(self.load_queries)
        self.products.memory.end(self.config.cluster)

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
        return self.sKV.nth(self.empty.index(self.item(place, done)) * self.chunks + chunk)

    def query_tile(self, use: Int32) -> Tile:
        return self.sQ.nth(self.query_empty.index(use))

    def rows_of(self, work: Work, tile: Int32, strip: Int32 | int) -> RowRange:
        head, row = self.head_and_row(work, tile)
        row += strip * WARP_ROWS
        return RowRange(work.queries.batch, head, work.queries.start + row, work.queries.length - row)

    def saved(self, work: Work, tile: Int32, strip: Int32) -> SavedStatistics:
        return SavedStatistics(self.config.statistics, self.mStatistics, *self.rows_of(work, tile, strip))

    def measure(self, place: int, x: Source, saved: SavedStatistics, use: Int32, strip: Int32) -> RowStatistics | None:
        if (norm := self.norms[place]) is None:
            return None
        peers = self.norms.peers(place, (place,), self.warp - FINISHING, 2 * use + (strip & 1))
        statistics = norm.statistics(x, peers, read_ahead=2)
        saved.write(common.named("q" if place == Q else "out", statistics))
        return statistics

    # The four single warps

    def load_keys(self, work: Work, done: Progress) -> None:
        head = self.first_head // self.config.group
        for place in (K, V):
            item, first = self.steps.add(1), self.key_tile(place, done, 0)
            self.empty.wait_for_previous(item)
            common.load_keys(self.config, self.loads[place], first, work.keys, head, self.full, item)

    def load_queries(self, work: Work, done: Progress, tile: Int32) -> None:
        use = done.tiles + tile
        self.query_empty.wait_for_previous(use)
        self.query_full.expect(use, self.sQ.size)
        tma.load(self.loads[Q], self.query_tile(use), *self.rows_of(work, tile, 0).start, self.query_full.at(use))

    def with_keys(
        self, place: int, work: Work, done: Progress, tile: Int32, start: Callable[[Int32, Tile, int], None]
    ) -> None:
        item = self.item(place, done)
        self.ready.wait(item)
        common.for_each_chunk(
            self.config, work.keys, lambda n: start(self.steps.add(1), self.key_tile(place, done, n), n)
        )
        when(tile + 1 == work.tiles, lambda: mma.commit(self.empty, item))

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
        """V comes after the first queries, since its stage is the last to fall free."""
        use = done.tiles + tile

        def normalise(strip: Int32) -> None:
            rows, (batch, _, *extent) = self.query_tile(use).warp_rows(strip), self.rows_of(work, tile, strip)
            transform = self.norms.transform(Q, rows, batch, *extent)
            transform.rotate_early()
            statistics = self.measure(Q, rows.fragment, self.saved(work, tile, strip), use, strip)
            rows.write_numbered(transform.result(rows.fragment, statistics), held_back=1)

        when(tile == 0, lambda: self.prepare_keys(K, work, done))
        self.query_full.wait(use)
        if self.config.transforms(Q):
            self.for_each_strip(normalise)
            ptx.fence_for_async_proxy()
        self.query_ready.arrive(use)
        when(tile == 0, lambda: self.prepare_keys(V, work, done))

    @cute.jit
    def prepare_keys(
        self, place: cutlass.Constexpr[int], work: cutlass.Constexpr[Work], done: cutlass.Constexpr[Progress]
    ) -> None:
        self.full.wait(self.item(place, done))
        for block in cutlass.range(self.warp & 3, common.key_chunks(self.config, work.keys) * mma.STRIPS, 4, unroll=1):
            rows = self.key_tile(place, done, block >> 3).warp_rows(block & 7)
            common.prepare_key_rows(self.norms, place, rows, work.keys, block * WARP_ROWS, cache=False)
        ptx.fence_for_async_proxy()
        self.ready.arrive(self.item(place, done))

    # The weighing and the finishing warps

    def weigh_tiles(self) -> None:
        weighing = Weighing(self.products, self.settings, self.warp)

        def weigh(work: Work, done: Progress, tile: Int32) -> None:
            use, blocks = done.tiles + tile, common.key_chunks(self.config, work.keys)
            head, row = self.head_and_row(work, tile)
            position = standing(self.config, row, work.queries, work.keys)
            corner = functools.partial(Corner, work.sequence, head, row + weighing.strip * WARP_ROWS)
            self.query_ready.wait(use)
            seed = self.query_tile(use).warp_rows(weighing.strip) if self.seeds else None

            def close(softmax: LazySoftmax) -> list[Float32]:
                factors, statistics = softmax.close()
                self.saved(work, tile, weighing.strip).write(statistics)
                return factors

            weighing.run(Job(use, self.steps.add(blocks), blocks, position, work.keys.length, close, corner, seed=seed))

        self.for_each_tile(weigh)

    def finish(self, work: Work, done: Progress, tile: Int32) -> None:
        use = done.tiles + tile
        self.query_ready.wait(use)
        self.products.wait_for_output(use)
        self.for_each_strip(functools.partial(self.finish_strip, work, tile, use))
        self.products.output_empty.arrive(use)
        self.query_empty.arrive(use)

    def finish_strip(self, work: Work, tile: Int32, use: Int32, strip: Int32) -> None:
        """The results leave through their own rows of the query's buffer."""
        config, norm, own = self.config, self.norms[OUT], self.rows_of(work, tile, strip)
        rows, x = self.query_tile(use).warp_rows(strip), self.products.attended(use, strip)
        fragments = range(rows.fragments)
        if config.inner_residual and not self.seeds:
            x = self.products.output(use, strip).hold(map(add, map(x, fragments), map(rows.fragment, fragments)))
        if config.outer_residual:
            cute.arch.sync_warp()
            rows.start_copy_from(GlobalRows.of(self.mQ, *own))
        statistics = self.measure(OUT, x, self.saved(work, tile, strip), use, strip)
        results = (x(j) if norm is None or statistics is None else norm.apply(j, x(j), statistics) for j in fragments)
        if config.outer_residual:
            tiles.wait_for_copies()
            results = (add(fragment, rows.fragment(j)) for j, fragment in enumerate(results))
        rows.write(results, held_back=1)
        ptx.fence_for_async_proxy()  # before the stores, which it would wait for
        rows.copy_to(GlobalRows.of(self.mOut, *own))


class ResidentForward(ForwardKernel):
    cta = Cta
