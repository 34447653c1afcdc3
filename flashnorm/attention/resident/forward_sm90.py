"""The resident forward kernel for Hopper.

A CTA keeps one head and walks over an equal share of the batch's query tiles. One warp loads. Three warps normalise
and seal each sequence's K and V while the sequence before is still in use. Each of three warpgroups takes every third
query tile from load to store, so one's MMA or exchange hides behind the others' arithmetic.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import cutlass
import torch
from cuda.bindings.driver import CUstream
from cutlass import Int32, const_expr, cute

from flashnorm.attention.features import OUT, K, Q, V
from flashnorm.attention.parts import SavedStatistics, Settings
from flashnorm.attention.resident import parts
from flashnorm.attention.resident.parts import ClusterNorms, Progress
from flashnorm.attention.resident.variant import FORWARD_ROWS, KEY_CHUNK, Variant
from flashnorm.attention.scores import OnlineSoftmax, ScoreFunction, Visibility, standing
from flashnorm.device import mma_sm90 as mma
from flashnorm.device import ptx, tiles, tma
from flashnorm.device.barriers import Barriers, initialise_barriers, sync_cluster
from flashnorm.device.control import Invariant
from flashnorm.device.dtypes import DSL_DTYPES, stand_in, stand_in_rows
from flashnorm.device.jagged import Span, rows_first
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
SEQUENCE_OVERHEAD = 128  # what starting a sequence costs, in query rows


class Work(NamedTuple):
    """This CTA's share of one sequence. Its tiles count through the heads first."""

    queries: Span
    keys: Span
    first_row: Int32
    tiles: Int32


class ResidentForward:
    def __init__(self, variant: Variant) -> None:
        self.variant = variant

    def stand_ins(self) -> tuple[object, ...]:
        variant = self.variant
        rows = [stand_in_rows(variant.dtype, 3 if variant.packed else 4, variant.head_dim) for _ in range(4)]
        return (*rows, stand_in(torch.float32, 4), Settings.stand_in(variant), Int32(0))

    @cute.jit
    def __call__(
        self,
        q: cute.Tensor,
        k: cute.Tensor,
        v: cute.Tensor,
        out: cute.Tensor,
        statistics: cute.Tensor,
        settings: Settings,
        shares: Int32,
        stream: CUstream,
    ) -> None:
        loads = (
            tma.describe(rows_first(q), FORWARD_ROWS),
            tma.describe(rows_first(k), KEY_CHUNK),
            tma.describe(rows_first(v), KEY_CHUNK),
        )
        mOut = rows_first(out)
        self.resident_forward(loads, mOut, statistics, settings).launch(
            grid=(mOut.shape[2] // self.variant.heads_per_cta, shares, 1),
            block=(128 * (WARPGROUPS + 1), 1, 1),
            cluster=(self.variant.cluster, 1, 1) if const_expr(self.variant.cluster > 1) else None,
            min_blocks_per_mp=1,
            stream=stream,
        )

    @cute.kernel
    def resident_forward(
        self, loads: tuple[tma.Descriptor, ...], mOut: cute.Tensor, mStatistics: cute.Tensor, settings: Settings
    ) -> None:
        ForwardCta(self.variant, loads, mOut, mStatistics, settings).run()


class ForwardCta(Invariant):
    def __init__(
        self,
        variant: Variant,
        loads: tuple[tma.Descriptor, ...],
        mOut: cute.Tensor,
        mStatistics: cute.Tensor,
        settings: Settings,
    ) -> None:
        self.variant, self.loads, self.settings = variant, loads, settings
        self.mOut, self.mStatistics = mOut, mStatistics
        self.dtype = DSL_DTYPES[variant.dtype]
        self.warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        column, self.share, _ = cute.arch.block_idx()
        self.shares = cute.arch.grid_dim()[1]
        self.first_head = column * variant.heads_per_cta
        self.queries, self.keys = settings.sequences(mOut)
        self.own_range = [self.share_start(self.share + i) for i in (0, 1)]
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
                self.zero_unowned_rows()
        else:
            cute.arch.setmaxregister_increase(self.query_registers)
            self.for_each_sequence(self.attend)
        if const_expr(self.variant.cluster > 1):
            sync_cluster(self.variant.cluster)

    @cute.jit
    def for_each_sequence(self, role: cutlass.Constexpr[Callable[[Work, Progress], None]]) -> None:
        """Every warp of the cluster derives the same schedule. A tile belongs to the share in which it starts."""
        (first, skip), (last, stop) = self.own_range
        sequences_done, tiles_done = Int32(0), Int32(0)
        for index in cutlass.range(first, cutlass.min(last + 1, self.queries.count), unroll=1):
            queries = self.queries.span(index)
            count = (queries.length + (FORWARD_ROWS - 1)) >> 6
            first_tile = ptx.select(index == first, skip, 0, Int32)
            count = ptx.select(index == last, cutlass.min(stop, count), count, Int32) - first_tile
            if count > 0:
                work = Work(
                    queries, self.keys.span(index), first_tile * FORWARD_ROWS, count * self.variant.heads_per_cta
                )
                role(work, Progress(sequences_done, tiles_done))
                sequences_done += 1
                tiles_done += work.tiles

    def share_start(self, share: Int32) -> tuple[Int32, Int32]:
        """A sequence, and a tile of it."""
        cost = self.queries.share_start(share, self.shares, SEQUENCE_OVERHEAD)
        sequence = self.queries.locate(cost, SEQUENCE_OVERHEAD)
        rows = cutlass.max(cost - self.queries.cost_before(sequence, SEQUENCE_OVERHEAD), cutlass.Int64(0))
        return sequence, cute.arch.make_warp_uniform(Int32((rows + (FORWARD_ROWS - 1)) >> 6))

    def head_and_row(self, work: Work, tile: Int32) -> tuple[Int32, Int32]:
        head, row = parts.head_and_row(self.variant, self.first_head, tile, FORWARD_ROWS)
        return head, work.first_row + row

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
                if block * WARP_ROWS < work.keys.length:
                    parts.transform_keys(self.norms, place, rows, work.keys, block * WARP_ROWS, cache=self.caches_keys)
                parts.seal_key_rows(self.variant, rows, block * WARP_ROWS, work.keys.length)
            ptx.fence_for_async_proxy()
            self.ready[place].arrive(done.sequences)

    @cute.jit
    def zero_unowned_rows(self) -> None:
        worker, workers = self.share * KEY_WARPS + self.warp - (QUERY_WARPS + 1), self.shares * KEY_WARPS
        for head in cutlass.range(self.first_head, self.first_head + self.variant.heads_per_cta, unroll=1):
            self.queries.zero_unowned_rows(self.mOut, Int32(0), head, worker, workers)
            saved = SavedStatistics(
                self.variant.statistics, self.mStatistics, Int32(0), head, Int32(0), self.queries.rows
            )
            self.queries.for_each_unowned_row(32 * worker + tiles.lane_index(), 32 * workers, saved.zero)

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
        output = mma.accumulator(self.variant.head_dim)
        seed = residual if self.variant.inner_residual and softmax is None else None
        operand = tiles.operand_registers(query, self.dtype)

        def attend_chunk(chunk: int) -> None:
            scores = mma.accumulator(KEY_CHUNK)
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
