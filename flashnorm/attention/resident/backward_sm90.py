"""The resident backward kernel for Hopper.

A CTA keeps one head and walks over whole sequences, 128 queries at a time. One warp loads. Each of two warpgroups owns
64 of a tile's rows for everything that runs along a row, and half of the keys for dK and dV, which stay in its
registers until the sequence ends. That leaves room for one more accumulator, so the rest lives in four buffers:

    sQ   q, normalised in place                     sP   P, then q again, then dq on its way out
    sY   the upstream gradient, then dO, then the   sS   the activation's slope, then dS
         upstream gradient again

What is needed "again" comes from L2, since there is no shared memory left to keep it in.
"""

from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import NamedTuple

import cutlass
import torch
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, const_expr, cute

from flashnorm.attention.resident import parts
from flashnorm.attention.resident.parts import Norms, SavedStatistics, Settings
from flashnorm.attention.resident.scores import ScoreFunction, Visibility, hide
from flashnorm.attention.resident.variant import BACKWARD_ROWS, BACKWARD_WARPS, KEY_CHUNK, OUT, K, Q, V, Variant
from flashnorm.device import mma_sm90 as mma
from flashnorm.device import ptx, tiles, tma
from flashnorm.device.affine import WarpColumnSums
from flashnorm.device.barriers import Barriers, initialise_barriers, sync_cluster
from flashnorm.device.control import Invariant, either, when
from flashnorm.device.dtypes import DSL_DTYPES, stand_in, stand_in_rows
from flashnorm.device.jagged import Span, rows_first
from flashnorm.device.norm import Statistics
from flashnorm.device.pieces import Piece, RowSums, Source, elementwise, multiply_add_rows, quad_total
from flashnorm.runtime.tuning import knob
from flashnorm.device.tiles import WARP_ROWS, GlobalRows, Tile, WarpRows, Words

# Of the 64K registers: 128 threads at the first figure and 256 at the second.
HELPER_REGISTERS, GRADIENT_REGISTERS = knob("hr", 24), knob("gr", 240)
SEQUENCE_OVERHEAD = 192  # what a sequence's keys and its last, partial tile cost, in query rows
UPSTREAM = 3  # follows q, k and v among the loads


class NamedBarrier(IntEnum):
    BOTH_WARPGROUPS = 1
    OWN_WARPGROUP = 2  # and 3


class Work(NamedTuple):
    """This CTA's tiles of one sequence, which count through the heads first. There is always at least one."""

    queries: Span
    keys: Span
    first_tile: Int32
    end_tile: Int32


class Progress(NamedTuple):
    sequences: Int32
    tiles: Int32


class Tensors(NamedTuple):
    """All but the last two are (row, channel, head, batch)."""

    k: cute.Tensor
    v: cute.Tensor
    dq: cute.Tensor
    dk: cute.Tensor  # a head for each column of CTAs, and the batch once for each split
    dv: cute.Tensor
    statistics: cute.Tensor
    parameter_sums: cute.Tensor  # [parameter, warp of any share and split, column of CTAs, channel]


class ResidentBackward:
    def __init__(self, variant: Variant) -> None:
        self.variant = variant

    def stand_ins(self) -> tuple[object, ...]:
        variant = self.variant
        ranks = [3 if variant.packed else 4] * 5 + [4, 4]
        rows = [stand_in_rows(variant.dtype, rank, variant.head_dim) for rank in ranks]
        sums = [stand_in(torch.float32, 4) for _ in range(2)]
        return (*rows, *sums, Settings.stand_in(variant), Int32(0), Int32(0))

    @cute.jit
    def __call__(
        self,
        q: cute.Tensor,
        k: cute.Tensor,
        v: cute.Tensor,
        upstream: cute.Tensor,
        dq: cute.Tensor,
        dk: cute.Tensor,
        dv: cute.Tensor,
        statistics: cute.Tensor,
        parameter_sums: cute.Tensor,
        settings: Settings,
        shares: Int32,
        splits: Int32,
        stream: CUstream,
    ) -> None:
        loads = tuple([tma.describe(rows_first(tensor), BACKWARD_ROWS) for tensor in (q, k, v, upstream)])
        mK, mV, mDq, mDk, mDv = map(rows_first, (k, v, dq, dk, dv))
        tensors = Tensors(mK, mV, mDq, mDk, mDv, statistics, parameter_sums)
        self.resident_backward(loads, tensors, settings).launch(
            grid=(tensors.dk.shape[2], shares, splits),
            block=(32 * (BACKWARD_WARPS + 4), 1, 1),
            cluster=(self.variant.cluster, 1, 1) if const_expr(self.variant.cluster > 1) else None,
            min_blocks_per_mp=1,
            stream=stream,
        )

    @cute.kernel
    def resident_backward(self, loads: tuple[tma.Descriptor, ...], tensors: Tensors, settings: Settings) -> None:
        BackwardCta(self.variant, loads, tensors, settings).run()


class BackwardCta(Invariant):
    def __init__(
        self, variant: Variant, loads: tuple[tma.Descriptor, ...], tensors: Tensors, settings: Settings
    ) -> None:
        self.variant, self.loads, self.tensors, self.settings = variant, loads, tensors, settings
        self.dtype = DSL_DTYPES[variant.dtype]
        self.warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        self.warpgroup = self.warp >> 2
        self.column, self.share, self.split = cute.arch.block_idx()
        _, self.shares, self.splits = cute.arch.grid_dim()
        self.first_head = self.column * variant.heads_per_cta
        self.key_head = self.first_head // variant.group
        self.queries, self.keys = settings.sequences(tensors.dq)
        self.reloads_query = variant.norms[Q] is not None
        self.reloads_upstream = variant.outer_residual and variant.norms[OUT] is not None

        smem = cutlass.memory.SmemAllocator()
        self.chunks = variant.max_keys // KEY_CHUNK
        self.sKV = {
            place: Tile.allocate(smem, KEY_CHUNK, variant.head_dim, self.dtype, self.chunks) for place in (K, V)
        }
        self.sQ, self.sY = (Tile.allocate(smem, BACKWARD_ROWS, variant.head_dim, self.dtype) for _ in range(2))
        self.sP, self.sS = (Tile.allocate(smem, BACKWARD_ROWS, KEY_CHUNK, self.dtype, self.chunks) for _ in range(2))
        self.norms = Norms(variant, settings, smem, BACKWARD_WARPS, unused=2 * OUT + 1)
        self.loaded = {place: Barriers(smem, 1, 1) for place in (Q, K, V, UPSTREAM)}
        self.reloaded = Barriers(smem, 1, 1)
        # K's stands for V too, and the prefetching warp joins in on Q's.
        self.free = {place: Barriers(smem, 1, BACKWARD_WARPS + (place == Q)) for place in (Q, K, UPSTREAM)}
        self.free_to_reload = Barriers(smem, 1, BACKWARD_WARPS)
        self.schedule = Int32(smem.allocate(8, byte_alignment=8).toint())

    @cute.jit
    def run(self) -> None:
        arrays = [*self.loaded.values(), self.reloaded, *self.free.values(), self.free_to_reload]
        initialise_barriers(arrays + self.norms.barriers())
        self.norms.stage(self.first_head)
        when(self.warp == BACKWARD_WARPS, self.find_own_sequences)
        sync_cluster(self.variant.cluster)
        if self.warp >= BACKWARD_WARPS:
            cute.arch.setmaxregister_decrease(HELPER_REGISTERS)
            if self.warp == BACKWARD_WARPS:
                self.for_each_sequence(self.load)
            elif self.warp == BACKWARD_WARPS + 1:
                self.for_each_sequence(self.prefetch)
        else:
            cute.arch.setmaxregister_increase(GRADIENT_REGISTERS)
            self.clear_parameter_sums()
            self.zero_unowned_rows()
            self.for_each_sequence(self.differentiate)
        if const_expr(self.variant.cluster > 1):
            sync_cluster(self.variant.cluster)

    # The schedule

    def find_own_sequences(self) -> None:
        first, end = (self.queries.nearest_start(self.share + i, self.shares, SEQUENCE_OVERHEAD) for i in (0, 1))
        ptx.store("shared", self.schedule, [first, end - first], wanted=tiles.lane_index() == 0)

    def own_sequences(self, field: int) -> Int32:
        """The first (0) or their number (1), from shared memory: in registers they would spill."""
        return cute.arch.make_warp_uniform(ptx.load("shared", self.schedule + 4 * field, Int32, 1)[0])

    @cute.jit
    def for_each_sequence(self, role: cutlass.Constexpr[Callable[[Work, Progress], None]]) -> None:
        sequences_done, tiles_done = Int32(0), Int32(0)
        while sequences_done < self.own_sequences(1):
            work = self.work(self.own_sequences(0) + sequences_done)
            role(work, Progress(sequences_done, tiles_done))
            sequences_done += 1
            tiles_done += work.end_tile - work.first_tile

    def work(self, index: Int32) -> Work:
        """A split with nothing to do gets a tile past the end, which yields the zeros that it owes dK and dV."""
        queries = self.queries.span(index)
        count = ((queries.length + (BACKWARD_ROWS - 1)) >> 7) * self.variant.heads_per_cta
        each = Int32(cutlass.Uint32(count + self.splits - 1) // cutlass.Uint32(self.splits))
        first = Int32(cutlass.min(self.split * each, count))
        end = Int32(cutlass.max(cutlass.min(first + each, count), first + 1))
        return Work(queries, self.keys.span(index), first, end)

    def place_of(self, work: Work, tile: Int32, row_in_tile: Int32 | int = 0) -> tuple[Int32, Int32, Int32, Int32]:
        """(batch, head, first row, rows left in the sequence)."""
        head, row = parts.head_and_row(self.variant, self.first_head, tile, BACKWARD_ROWS)
        row += row_in_tile
        return work.queries.batch, head, work.queries.start + row, work.queries.length - row

    # The helper warps

    @cute.jit
    def load(self, work: cutlass.Constexpr[Work], done: cutlass.Constexpr[Progress]) -> None:
        self.free[K].wait_for_previous(done.sequences)
        for place in cutlass.range_constexpr(K, V + 1):
            parts.load_keys(
                self.variant,
                self.loads[place],
                self.sKV[place],
                work.keys,
                self.key_head,
                self.loaded[place],
                done.sequences,
            )
        for tile in cutlass.range(work.first_tile, work.end_tile, unroll=1):
            use = done.tiles + tile - work.first_tile
            source = self.place_of(work, tile)[:3]
            self.load_when_free(Q, self.sQ, source, use)
            self.load_when_free(UPSTREAM, self.sY, source, use)
            if const_expr(self.reloads_query or self.reloads_upstream):
                self.free_to_reload.wait(use)
                self.reloaded.expect(use, (self.reloads_query + self.reloads_upstream) * self.sQ.size)
                if const_expr(self.reloads_query):
                    tma.load(self.loads[Q], self.sP.narrowed(self.variant.head_dim), *source, self.reloaded.at(use))
                if const_expr(self.reloads_upstream):
                    tma.load(self.loads[UPSTREAM], self.sY, *source, self.reloaded.at(use))

    def load_when_free(self, place: int, buffer: Tile, source: tuple[Int32, Int32, Int32], use: Int32) -> None:
        self.free[place].wait_for_previous(use)
        self.loaded[place].expect(use, buffer.size)
        tma.load(self.loads[place], buffer, *source, self.loaded[place].at(use))

    @cute.jit
    def prefetch(self, work: cutlass.Constexpr[Work], done: cutlass.Constexpr[Progress]) -> None:
        """Runs one tile ahead: each buffer is single, so the trip from memory must be over before it is free."""
        for tile in cutlass.range(work.first_tile, work.end_tile, unroll=1):
            use = done.tiles + tile - work.first_tile
            if use > 0:
                self.loaded[Q].wait(use - 1)
                self.free[Q].arrive(use - 1)  # or this warp could sleep through a whole phase
            if tile == work.first_tile:
                for place in cutlass.range_constexpr(K, V + 1):
                    parts.prefetch_keys(self.variant, self.loads[place], self.sKV[place], work.keys, self.key_head)
            rows = self.place_of(work, tile)
            tma.prefetch(self.loads[Q], self.sQ, *rows[:3])
            tma.prefetch(self.loads[UPSTREAM], self.sY, *rows[:3])
            if const_expr(knob("l1", 1)):
                SavedStatistics(self.variant, self.tensors.statistics, *rows).prefetch()

    # The two warpgroups

    @cute.jit
    def zero_unowned_rows(self) -> None:
        worker, workers = self.share * BACKWARD_WARPS + self.warp, self.shares * BACKWARD_WARPS
        self.keys.zero_unowned_rows(self.tensors.dk, self.split, self.column, worker, workers)
        self.keys.zero_unowned_rows(self.tensors.dv, self.split, self.column, worker, workers)
        for head in cutlass.range(self.first_head, self.first_head + self.variant.heads_per_cta, unroll=1):
            self.queries.zero_unowned_rows(
                self.tensors.dq, Int32(0), head, worker * self.splits + self.split, workers * self.splits
            )

    def sync_warpgroup(self) -> None:
        """Hands what this warpgroup wrote to the tensor cores."""
        ptx.fence_for_async_proxy()
        cute.arch.barrier(barrier_id=self.warpgroup + int(NamedBarrier.OWN_WARPGROUP), number_of_threads=128)

    def sync_both(self) -> None:
        ptx.fence_for_async_proxy()
        cute.arch.barrier(barrier_id=int(NamedBarrier.BOTH_WARPGROUPS), number_of_threads=32 * BACKWARD_WARPS)

    def parameter_sums(self, index: int) -> WarpColumnSums | None:
        present = [dtype is not None for dtype in self.variant.parameter_dtypes]
        if not present[index]:
            return None
        sums = self.tensors.parameter_sums
        warp = (self.split * self.shares + self.share) * BACKWARD_WARPS + ptx.opaque(self.warp)
        offset = sum(present[:index]) * sums.stride[0] + Int64(warp) * sums.stride[1] + self.column * sums.stride[2]
        return WarpColumnSums(Int64(sums.iterator.toint()) + 4 * offset, self.variant.head_dim)

    def clear_parameter_sums(self) -> None:
        for sums in map(self.parameter_sums, range(len(self.variant.parameter_dtypes))):
            if sums is not None:
                sums.clear()

    def through_norm(
        self, place: int, x: Source, upstream: Source, statistics: Statistics, use: Int32 | None = None
    ) -> Iterator[Piece]:
        norm = self.norms[place]
        assert norm is not None
        return norm.backward(
            x,
            upstream,
            statistics,
            weight_sums=self.parameter_sums(2 * place),
            bias_sums=self.parameter_sums(2 * place + 1),
            peers=None if use is None else self.norms.peers(place, (OUT, Q), self.warp, use),
        )

    @cute.jit
    def differentiate(self, work: cutlass.Constexpr[Work], done: cutlass.Constexpr[Progress]) -> None:
        self.prepare_keys(work, done)
        dK, dV = self.zero_accumulators(), self.zero_accumulators()
        for tile in cutlass.range(work.first_tile, work.end_tile, unroll=1):
            TileStep(self, work, done, tile, dK, dV).run()
        self.finish_keys(work, dK, dV)

    def zero_accumulators(self) -> list[cute.Tensor]:
        accumulators = [mma.accumulator(self.variant.head_dim) for _ in range(self.chunks)]
        for accumulator in accumulators:
            accumulator.fill(0.0)
        return accumulators

    def prepare_keys(self, work: Work, done: Progress) -> None:
        for place in (K, V):

            def prepare(chunk: int, place: int = place) -> None:
                rows = self.sKV[place].nth(chunk).warp_rows(self.warp)
                parts.normalise_in_place(self.norms[place], rows, cache=True)
                parts.seal_key_rows(self.variant, rows, chunk * KEY_CHUNK + self.warp * WARP_ROWS, work.keys.length)

            self.loaded[place].wait(done.sequences)
            parts.for_each_chunk(self.variant, work.keys, prepare)
        self.sync_both()

    def finish_keys(self, work: Work, dK: list[cute.Tensor], dV: list[cute.Tensor]) -> None:
        """Takes dK and dV back through their norms and stores them. A warp uses its own rows of sS and sP."""
        sides = ((K, self.tensors.k, self.tensors.dk, dK, self.sS), (V, self.tensors.v, self.tensors.dv, dV, self.sP))

        def staging(buffer: Tile, chunk: int) -> WarpRows:
            return buffer.nth(chunk).narrowed(self.variant.head_dim).warp_rows(self.warp)

        def own_keys(chunk: int) -> tuple[Int32, Int32]:
            first = chunk * KEY_CHUNK + self.warp * WARP_ROWS
            return work.keys.start + first, work.keys.length - first

        def fetch(chunk: int) -> None:
            for place, raw, _, _, buffer in sides:
                if self.variant.norms[place] is not None:
                    source = GlobalRows.of(raw, work.keys.batch, self.key_head, *own_keys(chunk))
                    staging(buffer, chunk).start_copy_from(source)

        def finish(chunk: int) -> None:
            batch = self.split * self.tensors.k.shape[3] + work.keys.batch
            for place, _, result, accumulators, buffer in sides:
                rows, gradient = staging(buffer, chunk), tiles.read_accumulator(accumulators[chunk])
                first, count = own_keys(chunk)
                norm = self.norms[place]
                if norm is None:
                    rows.write(gradient)
                else:
                    mean, rstd, _ = norm.statistics(rows.piece)
                    # A padding row's rstd is infinite if eps is 0.
                    rstd = [ptx.select(row < count, r, 0.0) for row, r in zip(tiles.thread_rows(), rstd, strict=True)]
                    rows.write(self.through_norm(place, rows.piece, gradient.__getitem__, Statistics(mean, rstd)))
                rows.copy_to(GlobalRows.of(result, batch, self.column, first, count))

        self.sync_both()  # the other warpgroup's last MMA read these rows of sS
        parts.for_each_chunk(self.variant, work.keys, fetch)
        tiles.wait_for_copies()
        parts.for_each_chunk(self.variant, work.keys, finish)


class TileStep:
    """One warp's part in one tile of queries."""

    def __init__(
        self, cta: BackwardCta, work: Work, done: Progress, tile: Int32, dK: list[cute.Tensor], dV: list[cute.Tensor]
    ) -> None:
        self.cta, self.variant, self.keys, self.dK, self.dV = cta, cta.variant, work.keys, dK, dV
        self.use, self.sequences_done = done.tiles + tile - work.first_tile, done.sequences
        self.ends_sequence = tile + 1 == work.end_tile
        self.place = cta.place_of(work, tile, cta.warp * WARP_ROWS)
        self.rows_left = self.place[3]
        self.saved = SavedStatistics(cta.variant, cta.tensors.statistics, *self.place)
        self.query_rows, self.upstream_rows = cta.sQ.warp_rows(cta.warp), cta.sY.warp_rows(cta.warp)
        self.stores_slopes = self.variant.softcap or not self.variant.softmax

    def run(self) -> None:
        self.normalise_query()
        self.recompute_weights()
        delta = self.output_gradient()
        self.score_gradient(delta)
        self.query_gradient()

    def for_each_chunk(self, action: Callable[[int], None]) -> None:
        parts.for_each_chunk(self.variant, self.keys, action)

    def own_rows(self, buffer: Tile) -> cute.Tensor:
        return buffer.row_block(self.cta.warpgroup)

    def normalise_query(self) -> None:
        cta, rows, norm = self.cta, self.query_rows, self.cta.norms[Q]
        saved = self.saved.read("q_")
        cta.loaded[Q].wait(self.use)
        tiles.clear_rows_from(rows, self.rows_left)
        if norm is not None:
            source, statistics = rows.cached(), parts.unnamed("q", saved)
            rows.write(norm.apply(j, source(j), statistics) for j in range(rows.pieces))
        cta.sync_warpgroup()

    def recompute_weights(self) -> None:
        cta, saved = self.cta, self.saved.read(("peak", "log_sum"))

        def recompute(chunk: int) -> None:
            scores = mma.accumulator(KEY_CHUNK)
            keys = cta.sKV[K].nth(chunk).tensor()
            mma.start(scores, self.own_rows(cta.sQ), keys, accumulate=False, transpose_b=True)
            visibility = Visibility(self.keys.length - self.rows_left, self.keys.length, cta.settings.window, chunk)
            mma.wait()

            def write(masked: bool) -> None:
                function = ScoreFunction(self.variant, cta.settings.scale, cta.settings.softcap)
                bits = visibility.bits() if masked else None
                buffers = (cta.sP, cta.sS) if self.stores_slopes else (cta.sP,)
                for j, piece in enumerate(tiles.read_accumulator(scores)):
                    ptx.schedule_fence(j, 'sg')
                    for buffer, values in zip(buffers, function.weights_and_slopes(piece, saved), strict=False):
                        visible = values if bits is None else hide(j, values, bits, 0.0)
                        buffer.nth(chunk).warp_rows(cta.warp).put(j, tiles.pack_piece(visible, cta.dtype))

            either(visibility.hides_any(), write)

        self.for_each_chunk(recompute)

    def recompute_output(self, with_residual: bool) -> list[Piece]:
        cta, output = self.cta, mma.accumulator(self.variant.head_dim)
        if with_residual:
            tiles.write_accumulator(output, map(self.query_rows.piece, range(self.query_rows.pieces)))
        cta.sync_warpgroup()

        def weigh(chunk: int) -> None:
            values = cta.sKV[V].nth(chunk).tensor()
            mma.start(output, self.own_rows(cta.sP.nth(chunk)), values, accumulate=with_residual or chunk > 0)
            mma.wait()

        self.for_each_chunk(weigh)
        return tiles.read_accumulator(output)

    def output_gradient(self) -> list[Float32] | None:
        """Leaves dO in sY. For softmax, returns each row's delta: the sum of dO * (P @ v)."""
        cta, rows, softmax = self.cta, self.upstream_rows, self.variant.softmax
        normed = self.variant.norms[OUT] is not None
        with_residual = normed and self.variant.inner_residual
        saved = self.saved.read("out_")
        output = self.recompute_output(with_residual) if normed or softmax else []
        cta.loaded[UPSTREAM].wait(self.use)
        tiles.clear_rows_from(rows, self.rows_left)
        delta = RowSums()
        if normed:
            statistics = parts.unnamed("out", saved)

            def rounded(j: int, gradient: Piece) -> Words:
                words = tiles.pack_piece(gradient, cta.dtype)
                if softmax:
                    attended = output[j]
                    if with_residual:
                        attended = elementwise(lambda x, y: x - y, attended, self.query_rows.piece(j))
                    # dP comes from the rounded dO, and delta has to cancel against it.
                    delta.add(tiles.unpack_piece(words, cta.dtype), times=attended)
                return words

            gradients = cta.through_norm(OUT, output.__getitem__, rows.piece, statistics, self.use)
            rows.write_words(rounded(j, gradient) for j, gradient in enumerate(gradients))
        else:
            for j, attended in enumerate(output):
                delta.add(rows.piece(j), times=attended)
        return quad_total(delta.result()) if softmax else None

    def score_gradient(self, delta: list[Float32] | None) -> None:
        """Adds this tile to dV, and leaves dS in sS."""
        cta, scale = self.cta, self.cta.settings.scale

        def differentiate(chunk: int) -> None:
            dP = mma.accumulator(KEY_CHUNK)
            values, weights = cta.sKV[V].nth(chunk), cta.sP.nth(chunk)
            mma.start(dP, self.own_rows(cta.sY), values.tensor(), accumulate=False, transpose_b=True)
            mma.start(
                self.dV[chunk], weights.column_block(cta.warpgroup), cta.sY.tensor(), accumulate=True, transpose_a=True
            )
            mma.wait(still_running=1)
            result = cta.sS.nth(chunk).warp_rows(cta.warp)
            slopes = result if self.stores_slopes else weights.warp_rows(cta.warp)
            pieces = iter(tiles.read_accumulator(dP))
            if delta is not None:
                shifts = [-scale * x for x in delta]
                pieces = (multiply_add_rows(piece, [scale] * 2, shifts) for piece in pieces)
            result.write_combined("mul", pieces, slopes)
            mma.wait()

        cta.sync_both()
        self.for_each_chunk(differentiate)

    def start_query_and_key_products(self) -> cute.Tensor:
        """Returns the gradient of the normalised query. This tile's share of dK is still running."""
        cta, dQ = self.cta, mma.accumulator(self.variant.head_dim)
        seeded = self.variant.inner_residual or cta.chunks > 1
        if self.variant.inner_residual:
            tiles.write_accumulator(dQ, map(self.upstream_rows.piece, range(self.upstream_rows.pieces)))
        elif seeded:
            dQ.fill(0.0)
        cta.sync_both()
        if cta.reloads_query or cta.reloads_upstream:
            cta.free_to_reload.arrive(self.use)
        if not self.variant.outer_residual:
            cta.free[UPSTREAM].arrive(self.use)

        def start(chunk: int, still_running: int) -> None:
            dS = cta.sS.nth(chunk)
            mma.start(dQ, self.own_rows(dS), cta.sKV[K].nth(chunk).tensor(), accumulate=seeded)
            mma.start(
                self.dK[chunk], dS.column_block(cta.warpgroup), cta.sQ.tensor(), accumulate=True, transpose_a=True
            )
            mma.wait(still_running)

        if cta.chunks > 1:
            when(self.keys.length > KEY_CHUNK, lambda: start(1, still_running=0))
        start(0, still_running=1)
        return dQ

    def query_gradient(self) -> None:
        cta = self.cta
        saved = self.saved.read("q_")
        gradient = tiles.read_accumulator(self.start_query_and_key_products())
        rows = cta.sP.narrowed(self.variant.head_dim).warp_rows(cta.warp)
        pieces = iter(gradient)
        if cta.reloads_query or cta.reloads_upstream:
            cta.reloaded.wait(self.use)
        if cta.reloads_query:
            tiles.clear_rows_from(rows, self.rows_left)
            pieces = cta.through_norm(Q, rows.piece, gradient.__getitem__, parts.unnamed("q", saved), self.use)
        mma.wait()
        cta.free[Q].arrive(self.use)
        when(self.ends_sequence, lambda: cta.free[K].arrive(self.sequences_done))
        if self.variant.outer_residual:
            rows.write_combined("add", pieces, self.upstream_rows)
            cta.free[UPSTREAM].arrive(self.use)
        else:
            rows.write(pieces)
        rows.copy_to(GlobalRows.of(cta.tensors.dq, *self.place))
