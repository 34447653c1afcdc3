"""The resident backward kernel, for both architectures.

A CTA keeps one head and walks over its share of the sequences, 128 queries at a time. One warp loads and one
prefetches. Two warpgroups compute, and keep dK and dV on chip until the sequence ends, so no gradient needs atomics.

A dense batch may split all its sequences alike. A packed one is cut wherever a share ends, also inside a sequence. The
share that continues a sequence leaves its dK and dV apart, and `continuations.py` adds them.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, const_expr, cute

from flashnorm.attention.kernels.common import SavedStatistics, sequences_of
from flashnorm.attention.kernels.config import OUT, UPSTREAM, K, Q, Settings, V
from flashnorm.attention.kernels.resident import common
from flashnorm.attention.kernels.resident.backward_tile import Cores, TileStep
from flashnorm.attention.kernels.resident.common import ClusterNorms, Progress
from flashnorm.attention.kernels.resident.config import (
    BACKWARD_ROWS,
    BACKWARD_WARPS,
    KEY_CHUNK,
    Config,
    Continuations,
    Shares,
)
from flashnorm.attention.kernels.scores import key_side_gradient
from flashnorm.device import ptx, tiles, tma
from flashnorm.device.affine import RunningColumnSums
from flashnorm.device.barriers import Barriers
from flashnorm.device.control import Invariant, when
from flashnorm.device.dtypes import DSL_DTYPES
from flashnorm.device.fragments import Fragment, Source
from flashnorm.device.jagged import Span, rows_first
from flashnorm.device.norm import RowStatistics
from flashnorm.device.records import RegisterInt, SharedInt
from flashnorm.device.tiles import WARP_ROWS, GlobalRows, RowRange, Tile, WarpRows

SEQUENCE_OVERHEAD = 192  # what a sequence's keys and its last, partial tile cost, in query rows


class Work(NamedTuple):
    """This CTA's tiles of one sequence, which count through the heads first. There is always at least one."""

    queries: Span
    keys: Span
    first_tile: Int32
    end_tile: Int32


class Tensors(NamedTuple):
    """The first five are (row, channel, head, batch)."""

    k: cute.Tensor
    v: cute.Tensor
    dq: cute.Tensor
    dk: cute.Tensor  # a head for each column of CTAs, and the batch once for each split
    dv: cute.Tensor
    statistics: cute.Tensor
    parameter_sums: cute.Tensor  # [warp of any share and split, column of CTAs, parameter, channel]
    continuations: Continuations | None  # if packed


class BackwardKernel:
    cores: Callable[[cutlass.memory.SmemAllocator, Int32, int], Cores]

    def __init__(self, config: Config) -> None:
        self.config = config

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
        continuations: Continuations | None,
        settings: Settings,
        shares: Shares,
        splits: Int32,
        stream: CUstream,
    ) -> None:
        loads = tuple([tma.describe(rows_first(x), BACKWARD_ROWS, self.config.head_dim) for x in (q, k, v, upstream)])
        mK, mV, mDq, mDk, mDv = map(rows_first, (k, v, dq, dk, dv))
        tensors = Tensors(mK, mV, mDq, mDk, mDv, statistics, parameter_sums, continuations)
        self.resident_backward(loads, tensors, settings, shares).launch(
            grid=(tensors.dk.shape[2], shares.total, splits),
            block=(32 * (BACKWARD_WARPS + 4), 1, 1),
            cluster=(self.config.cluster, 1, 1) if const_expr(self.config.cluster > 1) else None,
            min_blocks_per_mp=1,
            stream=stream,
        )

    @cute.kernel
    def resident_backward(
        self, loads: tuple[tma.Descriptor, ...], tensors: Tensors, settings: Settings, shares: Shares
    ) -> None:
        BackwardCta(self.config, type(self).cores, loads, tensors, settings, shares).run()


class BackwardCta(Invariant):
    def __init__(
        self,
        config: Config,
        cores: Callable[..., Cores],
        loads: tuple[tma.Descriptor, ...],
        tensors: Tensors,
        settings: Settings,
        shares: Shares,
    ) -> None:
        self.weights = shares
        self.config, self.loads, self.tensors, self.settings = config, loads, tensors, settings
        self.dtype = DSL_DTYPES[config.dtype]
        self.warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        self.column, self.share, self.split = cute.arch.block_idx()
        _, self.shares, self.splits = cute.arch.grid_dim()
        self.first_head = self.column * config.heads_per_cta
        self.key_head = self.first_head // config.group
        self.queries, self.keys = sequences_of(settings, tensors.dq)
        self.reloads_query = config.norms[Q] is not None
        self.reloads_upstream = config.outer_residual and config.norms[OUT] is not None

        smem = cutlass.memory.SmemAllocator()
        self.chunks = config.max_keys // KEY_CHUNK
        self.sKV = {place: Tile.allocate(smem, KEY_CHUNK, config.head_dim, self.dtype, self.chunks) for place in (K, V)}
        self.sQ, self.sY = (Tile.allocate(smem, BACKWARD_ROWS, config.head_dim, self.dtype) for _ in range(2))
        self.sP, self.sS = (Tile.allocate(smem, BACKWARD_ROWS, KEY_CHUNK, self.dtype, self.chunks) for _ in range(2))
        self.norms = ClusterNorms(config, settings, smem, BACKWARD_WARPS, unused=2 * OUT + 1, cramped=self.chunks > 1)
        self.cores = cores(smem, self.warp, config.head_dim)
        self.strip = self.cores.strip
        self.full = {place: Barriers(smem, 1, 1) for place in (Q, K, V, UPSTREAM)}
        self.reloaded = Barriers(smem, 1, 1)
        # K's stands for V too, and the prefetching warp joins in on Q's.
        self.empty = {place: Barriers(smem, 1, BACKWARD_WARPS + (place == Q)) for place in (Q, K, UPSTREAM)}
        self.free_to_reload = Barriers(smem, 1, BACKWARD_WARPS)
        # The first sequence, their number, the tiles of the cuts, and perhaps how many each working warp has done.
        self.schedule = Int32(
            smem.allocate(4 * (4 + (BACKWARD_WARPS + 2) * self.cores.counts_in_memory), byte_alignment=4).toint()
        )
        self.first_sequence, self.sequence_count, self.first_cut, self.last_cut = (
            SharedInt(self.schedule + 4 * index) for index in range(4)
        )
        self.counting_register = None if self.cores.counts_in_memory else RegisterInt()

    @cute.jit
    def run(self) -> None:
        arrays = [*self.full.values(), self.reloaded, *self.empty.values(), self.free_to_reload]
        self.norms.stage(self.first_head, self.key_head)
        when(self.warp == BACKWARD_WARPS, self.find_own_sequences)
        self.cores.begin(arrays + self.norms.barriers(), self.config.cluster)
        if self.warp >= BACKWARD_WARPS:
            cute.arch.setmaxregister_decrease(self.cores.registers[1])
            if self.warp == BACKWARD_WARPS:
                self.for_each_sequence(self.load)
            elif self.warp == BACKWARD_WARPS + 1:
                self.for_each_sequence(self.prefetch)
        else:
            cute.arch.setmaxregister_increase(self.cores.registers[0])
            self.clear_parameter_sums()
            self.zero_unowned_rows()
            self.for_each_sequence(self.differentiate)
        self.cores.end(self.config.cluster)

    # The schedule

    def tiles_of(self, queries: Span) -> Int32:
        return ((queries.length + (BACKWARD_ROWS - 1)) >> 7) * self.config.heads_per_cta

    def cut(self, share: Int32) -> tuple[Int32, Int32]:
        """The sequence at which a share starts, and the tile: 0, or one that the sequence has."""
        queries = self.queries
        cost = queries.share_start(*common.weight_before(self.weights, share), SEQUENCE_OVERHEAD)
        sequence = queries.locate(cost, SEQUENCE_OVERHEAD)
        rows = Int32(cost - queries.cost_before(sequence, SEQUENCE_OVERHEAD)) - SEQUENCE_OVERHEAD // 2
        tile = Int32(cutlass.max((rows + BACKWARD_ROWS // 2) >> 7, 0)) * self.config.heads_per_cta
        is_last = sequence == queries.count
        is_past = (tile > 0) & (tile >= self.tiles_of(queries.span(cutlass.min(sequence, queries.count - 1))))
        return sequence + Int32(is_past & ~is_last), ptx.select(is_past | is_last, 0, tile, Int32)

    def find_own_sequences(self) -> None:
        if (continuations := self.tensors.continuations) is None:
            fractions = (common.weight_before(self.weights, self.share + i) for i in (0, 1))
            first, end = (self.queries.nearest_start(*fraction, SEQUENCE_OVERHEAD) for fraction in fractions)
        else:
            (first, first_cut), (last, last_cut) = (self.cut(self.share + i) for i in (0, 1))
            end = ptx.select((first == last) & (first_cut >= last_cut), first, last + Int32(last_cut > 0), Int32)
            self.first_cut.write(first_cut)
            self.last_cut.write(last_cut)
            continued = ptx.select((first_cut > 0) & (end > first), first, -1, Int32)
            address = Int64(continuations.sequences.iterator.toint()) + 4 * self.share
            ptx.store("global", address, [continued], (self.column == 0) & (tiles.lane_index() == 0))
        self.first_sequence.write(first)
        self.sequence_count.write(end - first)

    @cute.jit
    def for_each_sequence(self, role: cutlass.Constexpr[Callable[[Work, Progress], None]]) -> None:
        sequences_done, tiles_done = self.sequences_done, Int32(0)
        sequences_done.write(Int32(0))
        while sequences_done.read() < self.sequence_count.read():
            work = self.work(sequences_done.read())
            lead = ptx.opaque(tiles_done - work.first_tile)  # one register through the tiles, in place of two
            role(work, Progress(sequences_done.read(), lead + work.first_tile))
            sequences_done.write(sequences_done.read() + 1)
            tiles_done = lead + work.end_tile

    @property
    def sequences_done(self) -> SharedInt | RegisterInt:
        return self.counting_register or SharedInt(self.schedule + 16 + 4 * ptx.opaque(self.warp))

    def work(self, done: Int32) -> Work:
        """With nothing to do, it has a tile past the end, which yields the zeros that it owes dK and dV."""
        index = self.first_sequence.read() + done
        queries = self.queries.span(index)
        count = self.tiles_of(queries)
        if self.config.packed:
            first, last_cut = ptx.select(done == 0, self.first_cut.read(), 0, Int32), self.last_cut.read()
            end = ptx.select((done + 1 == self.sequence_count.read()) & (last_cut > 0), last_cut, count, Int32)
        else:
            each = Int32(cutlass.Uint32(count + self.splits - 1) // cutlass.Uint32(self.splits))
            first = Int32(cutlass.min(self.split * each, count))
            end = cutlass.min(first + each, count)
        return Work(queries, self.keys.span(index), first, Int32(cutlass.max(end, first + 1)))

    def rows_of(self, work: Work, tile: Int32, row_in_tile: Int32 | int = 0) -> RowRange:
        head, row = common.head_and_row(self.config, self.first_head, tile, BACKWARD_ROWS)
        row += row_in_tile
        return RowRange(work.queries.batch, head, work.queries.start + row, work.queries.length - row)

    # The producer warps

    @cute.jit
    def load(self, work: cutlass.Constexpr[Work], done: cutlass.Constexpr[Progress]) -> None:
        self.empty[K].wait_for_previous(done.sequences)
        for place in cutlass.range_constexpr(K, V + 1):
            common.load_keys(
                self.config,
                self.loads[place],
                self.sKV[place].nth(self.cores.zero()),
                work.keys,
                self.key_head,
                self.full[place],
                done.sequences,
            )
        for tile in cutlass.range(work.first_tile, work.end_tile, unroll=1):
            use = done.tiles + tile - work.first_tile
            source, zero = self.rows_of(work, tile).start, self.cores.zero()
            self.load_when_empty(Q, self.sQ.nth(zero), source, use)
            self.load_when_empty(UPSTREAM, self.sY.nth(zero), source, use)
            if const_expr(self.reloads_query or self.reloads_upstream):
                self.free_to_reload.wait(use)
                self.reloaded.expect(use, (self.reloads_query + self.reloads_upstream) * self.sQ.size)
                if const_expr(self.reloads_query):
                    tma.load(
                        self.loads[Q], self.sP.nth(zero).narrowed(self.config.head_dim), *source, self.reloaded.at(use)
                    )
                if const_expr(self.reloads_upstream):
                    tma.load(self.loads[UPSTREAM], self.sY.nth(zero), *source, self.reloaded.at(use))

    def load_when_empty(self, place: int, buffer: Tile, source: tuple[Int32, Int32, Int32], use: Int32) -> None:
        self.empty[place].wait_for_previous(use)
        self.full[place].expect(use, buffer.size)
        tma.load(self.loads[place], buffer, *source, self.full[place].at(use))

    @cute.jit
    def prefetch(self, work: cutlass.Constexpr[Work], done: cutlass.Constexpr[Progress]) -> None:
        """Runs one tile ahead: each buffer is single, so the trip from memory must be over before it is free."""
        for tile in cutlass.range(work.first_tile, work.end_tile, unroll=1):
            use = done.tiles + tile - work.first_tile
            if use > 0:
                self.full[Q].wait(use - 1)
                self.empty[Q].arrive(use - 1)  # or this warp could sleep through a whole phase
            if tile == work.first_tile:
                for place in cutlass.range_constexpr(K, V + 1):
                    common.prefetch_keys(self.config, self.loads[place], self.sKV[place], work.keys, self.key_head)
            rows = self.rows_of(work, tile)
            tma.prefetch(self.loads[Q], self.sQ, *rows.start)
            tma.prefetch(self.loads[UPSTREAM], self.sY, *rows.start)
            SavedStatistics(self.config.statistics, self.tensors.statistics, *rows).prefetch()

    # The two warpgroups

    @cute.jit
    def zero_unowned_rows(self) -> None:
        worker, workers = self.share * BACKWARD_WARPS + self.warp, self.shares * BACKWARD_WARPS
        self.keys.zero_unowned_rows(self.tensors.dk, self.split, self.column, worker, workers)
        self.keys.zero_unowned_rows(self.tensors.dv, self.split, self.column, worker, workers)
        for head in cutlass.range(self.first_head, self.first_head + self.config.heads_per_cta, unroll=1):
            self.queries.zero_unowned_rows(
                self.tensors.dq, Int32(0), head, worker * self.splits + self.split, workers * self.splits
            )

    def parameter_sums(self, index: int) -> RunningColumnSums | None:
        present = [dtype is not None for dtype in self.config.parameter_dtypes]
        if not present[index]:
            return None
        sums = self.tensors.parameter_sums
        warp = (self.split * self.shares + self.share) * BACKWARD_WARPS + self.warp
        offset = (
            Int64(warp) * sums.stride[0] + self.column * sums.stride[1] + sum(present[:index]) * self.config.head_dim
        )
        return RunningColumnSums(Int64(sums.iterator.toint()) + 4 * offset, self.config.head_dim)

    def clear_parameter_sums(self) -> None:
        for sums in map(self.parameter_sums, range(len(self.config.parameter_dtypes))):
            if sums is not None:
                sums.clear()

    def through_norm(
        self, place: int, x: Source, upstream: Source, statistics: RowStatistics, use: Int32
    ) -> Iterator[Fragment]:
        norm = self.norms[place]
        assert norm is not None
        return norm.backward(
            x,
            upstream,
            statistics,
            weight_sums=self.parameter_sums(2 * place),
            bias_sums=self.parameter_sums(2 * place + 1),
            peers=self.norms.peers(place, (OUT, Q), self.warp, use),
        )

    @cute.jit
    def differentiate(self, work: cutlass.Constexpr[Work], done: cutlass.Constexpr[Progress]) -> None:
        self.prepare_keys(work, done)
        dK, dV = self.zero_sums(0), self.zero_sums(self.chunks)
        for tile in cutlass.range(work.first_tile, work.end_tile, unroll=1):
            TileStep(self, work, done, tile, dK, dV).run()
        # Read anew, the keys' start needs no register through the tiles.
        keys = self.work(self.sequences_done.read()).keys if const_expr(self.cores.counts_in_memory) else work.keys
        self.finish_keys(keys, dK, dV)

    def zero_sums(self, first: int) -> list[Any]:
        return [self.cores.zero_sums(first + chunk) for chunk in range(self.chunks)]

    def prepare_keys(self, work: Work, done: Progress) -> None:
        for place in (K, V):

            def prepare(chunk: int, place: int = place) -> None:
                rows = self.sKV[place].nth(chunk).warp_rows(self.strip)
                first_key = chunk * KEY_CHUNK + self.strip * WARP_ROWS
                common.transform_keys(self.norms, place, rows, work.keys, first_key, cache=True)
                common.seal_key_rows(self.config, rows, first_key, work.keys.length)

            self.full[place].wait(done.sequences)
            common.for_each_chunk(self.config, work.keys, prepare)
        self.cores.sync_both()

    def finish_keys(self, keys: Span, dK: list[Any], dV: list[Any]) -> None:
        """Takes dK and dV back through their norms and stores them. A warp uses its own rows of sS and sP."""
        sides = ((K, self.tensors.k, self.tensors.dk, dK, self.sS), (V, self.tensors.v, self.tensors.dv, dV, self.sP))

        def staging(buffer: Tile, chunk: int) -> WarpRows:
            return buffer.nth(chunk).narrowed(self.config.head_dim).warp_rows(self.strip)

        def own_keys(chunk: int) -> tuple[Int32, Int32]:
            first = chunk * KEY_CHUNK + self.strip * WARP_ROWS
            return keys.start + first, keys.length - first

        def fetch(chunk: int) -> None:
            for place, raw, _, _, buffer in sides:
                if self.config.norms[place] is not None:
                    source = GlobalRows.of(raw, keys.batch, self.key_head, *own_keys(chunk))
                    staging(buffer, chunk).start_copy_from(source)

        def finish(chunk: int) -> None:
            batch = self.split * self.tensors.k.shape[3] + keys.batch
            for place, _, result, accumulators, buffer in sides:
                rows, sums = staging(buffer, chunk), self.cores.read(accumulators[chunk])
                gradient = key_side_gradient(self.config, self.settings.scores, place, sums)
                first, count = own_keys(chunk)
                transform = self.norms.transform(place, rows, keys.batch, first, count)
                totals = self.parameter_sums(2 * place), self.parameter_sums(2 * place + 1)
                rows.write(transform.backward_from_input(gradient, count, *totals, cache=self.config.head_dim == 64))
                destination = GlobalRows.of(result, batch, self.column, first, count)
                if (continuations := self.tensors.continuations) is not None:
                    apart = rows_first(continuations.dk if place == K else continuations.dv)
                    address = GlobalRows.of(apart, self.share, self.column, first - keys.start, count).address
                    continues = (self.sequences_done.read() == 0) & (self.first_cut.read() > 0)
                    destination = destination._replace(
                        address=ptx.select(continues, address, destination.address, Int64)
                    )
                rows.copy_to(destination)

        self.cores.sync_both()  # the other warpgroup's last MMA read these rows of sS
        common.for_each_chunk(self.config, keys, fetch)
        tiles.wait_for_copies()
        common.for_each_chunk(self.config, keys, finish)
