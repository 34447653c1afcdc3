"""The resident forward kernel for Hopper.

One warp loads. Three warps normalise and seal each sequence's K and V while the sequence before is still in use. Each
of three warpgroups takes every third query tile from load to store, so one's MMA or exchange hides behind the others'
arithmetic.
"""

import itertools
import math
from collections.abc import Iterable
from typing import Any

import cutlass
from cutlass import Int32, const_expr, cute

from flashnorm.attention.kernels.changes import Changes, Corner
from flashnorm.attention.kernels.common import SavedStatistics
from flashnorm.attention.kernels.config import OUT, K, Q, V
from flashnorm.attention.kernels.resident import common
from flashnorm.attention.kernels.resident.common import ClusterNorms, Progress
from flashnorm.attention.kernels.resident.config import FORWARD_ROWS, KEY_CHUNK
from flashnorm.attention.kernels.resident.forward import ForwardCta, ForwardKernel, Work
from flashnorm.attention.kernels.scores import OnlineSoftmax, ScoreFunction, Visibility, standing
from flashnorm.device import ptx, tiles, tma
from flashnorm.device import wgmma as mma
from flashnorm.device.barriers import Barriers, initialise_barriers, sync_cluster
from flashnorm.device.fragments import Fragment, Source, add, scale_rows
from flashnorm.device.smem import most_stages
from flashnorm.device.tiles import WARP_ROWS, GlobalRows, RowRange, Tile, WarpRows, Words
from flashnorm.device.transform import Transform, in_order

WARPGROUPS = 3
QUERY_WARPS = 4 * WARPGROUPS
KEY_WARPS = 3
KEY_STAGES = 2
MAX_QUERY_STAGES = 9
CLUSTER_QUERY_BYTES = 64 * 1024  # a cluster measures about 3% slower with more
REGISTERS = 65536 // 128  # for one thread of each warpgroup together


class Cta(ForwardCta):
    rows, warps = FORWARD_ROWS, QUERY_WARPS + 4

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        config = self.config
        # Where the producer warps normalise, they need the registers that would keep the query beside P.
        self.keeps_query = not (config.transforms(K) or config.transforms(V))
        self.caches_keys = config.head_dim == 64
        self.query_registers = 160 if self.keeps_query else 152

        self.chunks, limit = config.max_keys // KEY_CHUNK, MAX_QUERY_STAGES
        if config.cluster > 1:
            limit = min(limit, CLUSTER_QUERY_BYTES // (2 * FORWARD_ROWS * config.head_dim))
        self.allocate(cutlass.memory.SmemAllocator(), most_stages(self.allocate, limit))

    def allocate(self, smem: cutlass.memory.SmemAllocator, query_stages: int) -> None:
        config, settings, self.query_stages = self.config, self.settings, query_stages
        self.sKV = Tile.allocate(smem, KEY_CHUNK, config.head_dim, self.dtype, 2 * self.chunks * KEY_STAGES)
        self.sQ = Tile.allocate(smem, FORWARD_ROWS, config.head_dim, self.dtype, self.query_stages)
        self.norms = ClusterNorms(config, settings, smem, QUERY_WARPS)
        # A barrier must always serve the same warpgroup: one that skipped a phase could mistake it for its own.
        self.query_full = Barriers(smem, math.lcm(self.query_stages, WARPGROUPS), 1)
        self.query_empty = Barriers(smem, self.query_stages, 4)
        self.full = {place: Barriers(smem, KEY_STAGES, 1) for place in (K, V)}
        self.ready = {place: Barriers(smem, KEY_STAGES, KEY_WARPS) for place in (K, V)}
        self.keys_empty = Barriers(smem, KEY_STAGES, QUERY_WARPS)

    @cute.jit
    def run(self) -> None:
        arrays = [self.query_full, self.query_empty, self.keys_empty, *self.full.values(), *self.ready.values()]
        initialise_barriers(arrays + self.norms.barriers())
        self.norms.stage(self.first_head, self.first_head // self.config.group)
        sync_cluster(self.config.cluster)
        if self.warp >= QUERY_WARPS:
            cute.arch.setmaxregister_decrease(REGISTERS - WARPGROUPS * self.query_registers)
            if self.warp == QUERY_WARPS:
                self.for_each_sequence(self.load)
            else:
                self.for_each_sequence(self.prepare_keys)
                self.zero_unowned_rows(self.warp - (QUERY_WARPS + 1), KEY_WARPS)
        else:
            cute.arch.setmaxregister_increase(self.query_registers)
            self.for_each_sequence(self.attend)
        if const_expr(self.config.cluster > 1):
            sync_cluster(self.config.cluster)

    def key_tile(self, place: int, done: Progress, chunk: Int32 | int) -> Tile:
        stage = Int32(cutlass.Uint32(done.sequences) % KEY_STAGES)
        return self.sKV.nth((2 * stage + (place - K)) * self.chunks + chunk)

    def query_tile(self, use: Int32) -> Tile:
        return self.sQ.nth(Int32(cutlass.Uint32(use) % self.query_stages))

    @cute.jit
    def load(self, work: cutlass.Constexpr[Work], done: cutlass.Constexpr[Progress]) -> None:
        head = self.first_head // self.config.group
        for place in cutlass.range_constexpr(K, V + 1):
            common.prefetch_keys(self.config, self.loads[place], self.sKV, work.keys, head)
        self.keys_empty.wait_for_previous(done.sequences)
        for place in cutlass.range_constexpr(K, V + 1):
            first = self.key_tile(place, done, 0)
            common.load_keys(self.config, self.loads[place], first, work.keys, head, self.full[place], done.sequences)
        for tile in cutlass.range(work.tiles, unroll=1):
            use = done.tiles + tile
            head, row = self.head_and_row(work, tile)
            self.query_empty.wait_for_previous(use)
            self.query_full.expect(use, self.sQ.size)
            barrier = self.query_full.at(use)
            tma.load(self.loads[Q], self.query_tile(use), work.queries.batch, head, work.queries.start + row, barrier)

    @cute.jit
    def prepare_keys(self, work: cutlass.Constexpr[Work], done: cutlass.Constexpr[Progress]) -> None:
        blocks_per_chunk = KEY_CHUNK // WARP_ROWS
        blocks = common.key_chunks(self.config, work.keys) * blocks_per_chunk
        for place in cutlass.range_constexpr(K, V + 1):
            self.full[place].wait(done.sequences)
            # The blocks do not divide by the warps, so the warps take turns at the extra one.
            first = Int32(cutlass.Uint32(self.warp + 2 * done.sequences + place) % KEY_WARPS)
            for block in cutlass.range(first, blocks, KEY_WARPS, unroll=1):
                rows = self.key_tile(place, done, block >> 3).warp_rows(block & 7)
                common.prepare_key_rows(self.norms, place, rows, work.keys, block * WARP_ROWS, cache=self.caches_keys)
            ptx.fence_for_async_proxy()
            self.ready[place].arrive(done.sequences)

    @cute.jit
    def attend(self, work: cutlass.Constexpr[Work], done: cutlass.Constexpr[Progress]) -> None:
        behind = Int32(cutlass.Uint32(done.tiles) % WARPGROUPS)
        first = Int32(cutlass.Uint32((self.warp >> 2) + WARPGROUPS - behind) % WARPGROUPS)
        for tile in cutlass.range(first, work.tiles, WARPGROUPS, unroll=1):
            self.attend_tile(work, done, tile)
        if first >= work.tiles:
            # Without the wait, a warp with no tile here could arrive twice in one phase.
            self.ready[V].wait(done.sequences)
            self.keys_empty.arrive(done.sequences)

    @cute.jit
    def attend_tile(self, work: cutlass.Constexpr[Work], done: cutlass.Constexpr[Progress], tile: Int32) -> None:
        use = done.tiles + tile
        own_tiles_done = Int32(cutlass.Uint32(use) // WARPGROUPS)
        head, row = self.head_and_row(work, tile)
        row += (self.warp & 3) * WARP_ROWS
        own = RowRange(work.queries.batch, head, work.queries.start + row, work.queries.length - row)
        saved = SavedStatistics(self.config.statistics, self.mStatistics, *own)
        rows = self.query_tile(use).warp_rows(self.warp & 3)

        self.query_full.wait(use)
        query, again = self.normalised_query(
            self.norms.transform(Q, rows, own.batch, own.first, own.remaining), saved, own_tiles_done
        )
        output = self.weigh_values(work, done, query, again, head, row, saved)
        if tile + WARPGROUPS >= work.tiles:
            self.keys_empty.arrive(done.sequences)
        # The raw query has waited in the tile for the outer residual, and the result now takes its place.
        self.stage_output(output, rows, saved, own_tiles_done)
        ptx.fence_for_async_proxy()
        rows.copy_to(GlobalRows.of(self.mOut, *own))
        self.query_empty.arrive(use)

    def normalised_query(
        self, transform: Transform, saved: SavedStatistics, tiles_done: Int32
    ) -> tuple[list[Words], Source]:
        """As an MMA operand, and as the source of the inner residual."""
        rows, norm = transform.rows, transform.norm
        if not transform.changes_anything:
            return [rows.words(j) for j in range(rows.fragments)], rows.fragment
        source, statistics = rows.cached(), None
        if transform.early is not None:
            # Rounded, as in the backward, which rotates the rows in place.
            rotated = in_order(transform.early.rotate(source, rows.fragments))
            source = [
                tiles.unpack_fragment(tiles.pack_fragment(x, self.dtype), self.dtype) for x in rotated
            ].__getitem__
        if norm is not None:
            statistics = norm.statistics(source, self.norms.peers(Q, (Q, OUT), self.warp, tiles_done))
            saved.write(common.named("q", statistics))
        numbered = {
            j: tiles.pack_fragment(fragment, self.dtype) for j, fragment in transform.result(source, statistics)
        }
        operand = [numbered[j] for j in range(rows.fragments)]

        def again(j: int) -> Fragment:
            if self.keeps_query or norm is None or statistics is None or self.config.ropes[Q] is not None:
                return tiles.unpack_fragment(operand[j], self.dtype)
            # Rounded like the operand, since the backward recomputes the output from that.
            fragment = norm.apply(j, rows.fragment(j), statistics)
            return tiles.unpack_fragment(tiles.pack_fragment(fragment, self.dtype), self.dtype)

        return operand, again

    def weigh_values(
        self,
        work: Work,
        done: Progress,
        query: list[Words],
        again: Source,
        head: Int32,
        row: Int32,
        saved: SavedStatistics,
    ) -> list[Fragment]:
        """activation(q @ k.T) @ v, plus the inner residual."""
        residual, position = map(again, range(len(query))), standing(self.config, row, work.queries, work.keys)
        function = ScoreFunction(self.config, self.settings.scores)
        softmax = OnlineSoftmax(function) if self.config.softmax else None
        output = tiles.accumulator(self.config.head_dim)
        seed = residual if self.config.inner_residual and softmax is None else None
        operand = tiles.operand_registers(query, self.dtype)

        def attend_chunk(chunk: int) -> None:
            scores = tiles.accumulator(KEY_CHUNK)
            if chunk == 0:
                self.ready[K].wait(done.sequences)
            mma.start(scores, operand, self.key_tile(K, done, chunk).tensor(), accumulate=False, transpose_b=True)
            corner = Corner(work.sequence, head, row, Int32(chunk * KEY_CHUNK), position - chunk * KEY_CHUNK)
            changes = Changes(self.config.scores, self.settings.scores, lambda: corner, KEY_CHUNK)
            changes.draw()
            mma.wait()
            visibility = Visibility(position, work.keys.length, self.settings.window, chunk * KEY_CHUNK, KEY_CHUNK)
            function.prepare(scores, visibility, changes)
            fragments: Iterable[Fragment]
            if softmax is None:
                paced = enumerate(ptx.paced(tiles.read_accumulator(scores), every=2))
                fragments = (function.activate(j, fragment, changes) for j, fragment in paced)
            else:
                fragments = map(
                    changes.dropped, itertools.count(), softmax.absorb(scores, output if chunk > 0 else None)
                )
            weights = tiles.operand_registers(
                [tiles.pack_fragment(fragment, self.dtype) for fragment in fragments], self.dtype
            )
            if chunk == 0:
                self.ready[V].wait(done.sequences)
                if seed is not None:
                    tiles.write_accumulator(output, seed)
            mma.start(output, weights, self.key_tile(V, done, chunk).tensor(), accumulate=chunk > 0 or seed is not None)
            mma.wait()

        common.for_each_chunk(self.config, work.keys, attend_chunk)
        fragments = tiles.read_accumulator(output)
        if softmax is not None:
            factors, statistics = softmax.close()
            fragments = [scale_rows(fragment, factors) for fragment in fragments]
            saved.write(statistics)
            if self.config.inner_residual:
                fragments = list(map(add, fragments, residual))
        return fragments

    def stage_output(self, output: list[Fragment], rows: WarpRows, saved: SavedStatistics, tiles_done: Int32) -> None:
        norm = self.norms[OUT]
        fragments = iter(output)
        if norm is not None:
            statistics = norm.statistics(output.__getitem__, self.norms.peers(OUT, (Q, OUT), self.warp, tiles_done))
            saved.write(common.named("out", statistics))
            fragments = (norm.apply(j, fragment, statistics) for j, fragment in enumerate(output))
        if self.config.outer_residual:
            fragments = (add(fragment, rows.fragment(j)) for j, fragment in enumerate(fragments))
        rows.write(fragments)


class ResidentForward(ForwardKernel):
    cta = Cta
