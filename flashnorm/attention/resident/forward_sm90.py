"""The resident forward kernel for Hopper.

One warp loads. Three warps normalise and seal each sequence's K and V while the sequence before is still in use. Each
of three warpgroups takes every third query tile from load to store, so one's MMA or exchange hides behind the others'
arithmetic.
"""

import math
from collections.abc import Iterable
from typing import Any

import cutlass
from cutlass import Int32, const_expr, cute

from flashnorm.attention.features import OUT, K, Q, V
from flashnorm.attention.parts import SavedStatistics
from flashnorm.attention.resident import parts
from flashnorm.attention.resident.forward import ForwardCta, ForwardKernel, Work
from flashnorm.attention.resident.parts import ClusterNorms, Progress
from flashnorm.attention.resident.variant import FORWARD_ROWS, KEY_CHUNK
from flashnorm.attention.scores import OnlineSoftmax, ScoreFunction, Visibility, standing
from flashnorm.device import mma_sm90 as mma
from flashnorm.device import ptx, tiles, tma
from flashnorm.device.barriers import Barriers, initialise_barriers, sync_cluster
from flashnorm.device.pieces import Piece, Source, add, scale_rows
from flashnorm.device.tiles import SMEM_CAPACITY, WARP_ROWS, GlobalRows, Tile, WarpRows, Words
from flashnorm.device.transform import Transform, in_order

WARPGROUPS = 3
QUERY_WARPS = 4 * WARPGROUPS
KEY_WARPS = 3
KEY_STAGES = 2
BARRIER_BYTES = 512
MAX_QUERY_STAGES = 9
CLUSTER_QUERY_BYTES = 64 * 1024  # a cluster measures about 3% slower with more
REGISTERS = 65536 // 128  # for one thread of each warpgroup together


class Cta(ForwardCta):
    rows, warps = FORWARD_ROWS, QUERY_WARPS + 4

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        variant, settings = self.variant, self.settings
        # Where the helper warps normalise, they need the registers that would keep the query beside P.
        self.keeps_query = not (variant.transforms(K) or variant.transforms(V))
        self.caches_keys = variant.head_dim == 64
        self.query_registers = 160 if self.keeps_query else 152

        smem = cutlass.memory.SmemAllocator()
        self.chunks = variant.max_keys // KEY_CHUNK
        self.sKV = Tile.allocate(smem, KEY_CHUNK, variant.head_dim, self.dtype, 2 * self.chunks * KEY_STAGES)
        key_bytes = 2 * self.chunks * KEY_STAGES * self.sKV.size
        spare = SMEM_CAPACITY - key_bytes - ClusterNorms.bytes_for(variant, QUERY_WARPS) - BARRIER_BYTES
        if variant.cluster > 1:
            spare = min(spare, CLUSTER_QUERY_BYTES)
        self.query_stages = min(spare // (2 * FORWARD_ROWS * variant.head_dim), MAX_QUERY_STAGES)
        self.sQ = Tile.allocate(smem, FORWARD_ROWS, variant.head_dim, self.dtype, self.query_stages)
        self.norms = ClusterNorms(variant, settings, smem, QUERY_WARPS)
        # A barrier must always serve the same warpgroup: one that skipped a phase could mistake it for its own.
        self.query_loaded = Barriers(smem, math.lcm(self.query_stages, WARPGROUPS), 1)
        self.query_free = Barriers(smem, self.query_stages, 4)
        self.loaded = {place: Barriers(smem, KEY_STAGES, 1) for place in (K, V)}
        self.ready = {place: Barriers(smem, KEY_STAGES, KEY_WARPS) for place in (K, V)}
        self.keys_free = Barriers(smem, KEY_STAGES, QUERY_WARPS)

    @cute.jit
    def run(self) -> None:
        arrays = [self.query_loaded, self.query_free, self.keys_free, *self.loaded.values(), *self.ready.values()]
        initialise_barriers(arrays + self.norms.barriers())
        self.norms.stage(self.first_head, self.first_head // self.variant.group)
        sync_cluster(self.variant.cluster)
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
        if const_expr(self.variant.cluster > 1):
            sync_cluster(self.variant.cluster)

    def key_tile(self, place: int, done: Progress, chunk: Int32 | int) -> Tile:
        stage = Int32(cutlass.Uint32(done.sequences) % KEY_STAGES)
        return self.sKV.nth((2 * stage + (place - K)) * self.chunks + chunk)

    def query_tile(self, use: Int32) -> Tile:
        return self.sQ.nth(Int32(cutlass.Uint32(use) % self.query_stages))

    @cute.jit
    def load(self, work: cutlass.Constexpr[Work], done: cutlass.Constexpr[Progress]) -> None:
        head = self.first_head // self.variant.group
        for place in cutlass.range_constexpr(K, V + 1):
            parts.prefetch_keys(self.variant, self.loads[place], self.sKV, work.keys, head)
        self.keys_free.wait_for_previous(done.sequences)
        for place in cutlass.range_constexpr(K, V + 1):
            first = self.key_tile(place, done, 0)
            parts.load_keys(self.variant, self.loads[place], first, work.keys, head, self.loaded[place], done.sequences)
        for tile in cutlass.range(work.tiles, unroll=1):
            use = done.tiles + tile
            head, row = self.head_and_row(work, tile)
            self.query_free.wait_for_previous(use)
            self.query_loaded.expect(use, self.sQ.size)
            barrier = self.query_loaded.at(use)
            tma.load(self.loads[Q], self.query_tile(use), work.queries.batch, head, work.queries.start + row, barrier)

    @cute.jit
    def prepare_keys(self, work: cutlass.Constexpr[Work], done: cutlass.Constexpr[Progress]) -> None:
        blocks_per_chunk = KEY_CHUNK // WARP_ROWS
        blocks = parts.key_chunks(self.variant, work.keys) * blocks_per_chunk
        for place in cutlass.range_constexpr(K, V + 1):
            self.loaded[place].wait(done.sequences)
            # The blocks do not divide by the warps, so the warps take turns at the extra one.
            first = Int32(cutlass.Uint32(self.warp + 2 * done.sequences + place) % KEY_WARPS)
            for block in cutlass.range(first, blocks, KEY_WARPS, unroll=1):
                rows = self.key_tile(place, done, block >> 3).warp_rows(block & 7)
                parts.prepare_key_rows(self.norms, place, rows, work.keys, block * WARP_ROWS, cache=self.caches_keys)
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
            self.keys_free.arrive(done.sequences)

    @cute.jit
    def attend_tile(self, work: cutlass.Constexpr[Work], done: cutlass.Constexpr[Progress], tile: Int32) -> None:
        use = done.tiles + tile
        own_tiles_done = Int32(cutlass.Uint32(use) // WARPGROUPS)
        head, row = self.head_and_row(work, tile)
        row += (self.warp & 3) * WARP_ROWS
        place = (work.queries.batch, head, work.queries.start + row, work.queries.length - row)
        saved = SavedStatistics(self.variant.statistics, self.mStatistics, *place)
        rows = self.query_tile(use).warp_rows(self.warp & 3)

        self.query_loaded.wait(use)
        query, again = self.normalised_query(self.norms.transform(Q, rows, place[0], *place[2:]), saved, own_tiles_done)
        output = self.weigh_values(
            work, done, query, again, standing(self.variant, row, work.queries, work.keys), saved
        )
        if tile + WARPGROUPS >= work.tiles:
            self.keys_free.arrive(done.sequences)
        # The raw query has waited in the tile for the outer residual, and the result now takes its place.
        self.stage_output(output, rows, saved, own_tiles_done)
        ptx.fence_for_async_proxy()
        rows.copy_to(GlobalRows.of(self.mOut, *place))
        self.query_free.arrive(use)

    def normalised_query(
        self, transform: Transform, saved: SavedStatistics, tiles_done: Int32
    ) -> tuple[list[Words], Source]:
        """As an MMA operand, and as the source of the inner residual."""
        rows, norm = transform.rows, transform.norm
        if not transform.changes_anything:
            return [rows.words(j) for j in range(rows.pieces)], rows.piece
        source, statistics = rows.cached(), None
        if transform.early is not None:
            # Rounded, as in the backward, which turns the rows in place.
            turned = in_order(transform.early.turn(source, rows.pieces))
            source = [tiles.unpack_piece(tiles.pack_piece(x, self.dtype), self.dtype) for x in turned].__getitem__
        if norm is not None:
            statistics = norm.statistics(source, self.norms.peers(Q, (Q, OUT), self.warp, tiles_done))
            saved.write(parts.named("q", statistics))
        numbered = {j: tiles.pack_piece(piece, self.dtype) for j, piece in transform.result(source, statistics)}
        operand = [numbered[j] for j in range(rows.pieces)]

        def again(j: int) -> Piece:
            if self.keeps_query or norm is None or statistics is None or self.variant.ropes[Q] is not None:
                return tiles.unpack_piece(operand[j], self.dtype)
            # Rounded like the operand, since the backward recomputes the output from that.
            piece = norm.apply(j, rows.piece(j), statistics)
            return tiles.unpack_piece(tiles.pack_piece(piece, self.dtype), self.dtype)

        return operand, again

    def weigh_values(
        self, work: Work, done: Progress, query: list[Words], again: Source, position: Int32, saved: SavedStatistics
    ) -> list[Piece]:
        """activation(q @ k.T) @ v, plus the inner residual."""
        residual = map(again, range(len(query)))
        function = ScoreFunction(self.variant, self.settings.scale, self.settings.softcap)
        softmax = OnlineSoftmax(function.rate) if self.variant.softmax else None
        output = tiles.accumulator(self.variant.head_dim)
        seed = residual if self.variant.inner_residual and softmax is None else None
        operand = tiles.operand_registers(query, self.dtype)

        def attend_chunk(chunk: int) -> None:
            scores = tiles.accumulator(KEY_CHUNK)
            if chunk == 0:
                self.ready[K].wait(done.sequences)
            mma.start(scores, operand, self.key_tile(K, done, chunk).tensor(), accumulate=False, transpose_b=True)
            mma.wait()
            visibility = Visibility(position, work.keys.length, self.settings.window, chunk * KEY_CHUNK, KEY_CHUNK)
            function.prepare(scores, visibility)
            pieces: Iterable[Piece]
            if softmax is None:
                pieces = map(function.activate, ptx.paced(tiles.read_accumulator(scores), every=2))
            else:
                pieces = softmax.absorb(scores, output if chunk > 0 else None)
            weights = tiles.operand_registers([tiles.pack_piece(piece, self.dtype) for piece in pieces], self.dtype)
            if chunk == 0:
                self.ready[V].wait(done.sequences)
                if seed is not None:
                    tiles.write_accumulator(output, seed)
            mma.start(output, weights, self.key_tile(V, done, chunk).tensor(), accumulate=chunk > 0 or seed is not None)
            mma.wait()

        parts.for_each_chunk(self.variant, work.keys, attend_chunk)
        pieces = tiles.read_accumulator(output)
        if softmax is not None:
            factors, statistics = softmax.close()
            pieces = [scale_rows(piece, factors) for piece in pieces]
            saved.write(statistics)
            if self.variant.inner_residual:
                pieces = list(map(add, pieces, residual))
        return pieces

    def stage_output(self, output: list[Piece], rows: WarpRows, saved: SavedStatistics, tiles_done: Int32) -> None:
        norm = self.norms[OUT]
        pieces = iter(output)
        if norm is not None:
            statistics = norm.statistics(output.__getitem__, self.norms.peers(OUT, (Q, OUT), self.warp, tiles_done))
            saved.write(parts.named("out", statistics))
            pieces = (norm.apply(j, piece, statistics) for j, piece in enumerate(output))
        if self.variant.outer_residual:
            pieces = (add(piece, rows.piece(j)) for j, piece in enumerate(pieces))
        rows.write(pieces)


class ResidentForward(ForwardKernel):
    cta = Cta
