"""The resident forward kernel's launch and schedule, on both architectures.

A CTA keeps one head and walks over a share of the batch's query tiles.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, const_expr, cute

from flashnorm.attention.kernels.common import SavedStatistics, sequences_of
from flashnorm.attention.kernels.config import Settings
from flashnorm.attention.kernels.resident import common
from flashnorm.attention.kernels.resident.common import Progress
from flashnorm.attention.kernels.resident.config import KEY_CHUNK, Config, Shares
from flashnorm.device import ptx, tiles, tma
from flashnorm.device.control import Invariant
from flashnorm.device.dtypes import DSL_DTYPES
from flashnorm.device.jagged import Span, rows_first

SEQUENCE_OVERHEAD = 128  # what starting a sequence costs, in query rows


class Work(NamedTuple):
    """This CTA's share of one sequence. Its tiles count through the heads first."""

    queries: Span
    keys: Span
    first_row: Int32
    tiles: Int32
    sequence: Int32


class ForwardKernel:
    cta: Any

    def __init__(self, config: Config) -> None:
        self.config = config

    @cute.jit
    def __call__(
        self,
        q: cute.Tensor,
        k: cute.Tensor,
        v: cute.Tensor,
        out: cute.Tensor,
        statistics: cute.Tensor,
        settings: Settings,
        shares: Shares,
        stream: CUstream,
    ) -> None:
        sizes = self.cta.rows, KEY_CHUNK, KEY_CHUNK
        loads = tuple(map(tma.describe, map(rows_first, (q, k, v)), sizes, [self.config.head_dim] * 3))
        mOut = rows_first(out)
        self.resident_forward(loads, rows_first(q), mOut, statistics, settings, shares).launch(
            grid=(mOut.shape[2] // self.config.heads_per_cta, shares.total, 1),
            block=(32 * self.cta.warps, 1, 1),
            cluster=(self.config.cluster, 1, 1) if const_expr(self.config.cluster > 1) else None,
            min_blocks_per_mp=1,
            stream=stream,
        )

    @cute.kernel
    def resident_forward(
        self,
        loads: tuple[tma.Descriptor, ...],
        mQ: cute.Tensor,
        mOut: cute.Tensor,
        mStatistics: cute.Tensor,
        settings: Settings,
        shares: Shares,
    ) -> None:
        self.cta(self.config, loads, mQ, mOut, mStatistics, settings, shares).run()


class ForwardCta(Invariant):
    rows: int  # queries in a tile
    warps: int

    def __init__(
        self,
        config: Config,
        loads: tuple[tma.Descriptor, ...],
        mQ: cute.Tensor,
        mOut: cute.Tensor,
        mStatistics: cute.Tensor,
        settings: Settings,
        shares: Shares,
    ) -> None:
        self.config, self.loads, self.settings = config, loads, settings
        self.mQ, self.mOut, self.mStatistics = mQ, mOut, mStatistics
        self.dtype = DSL_DTYPES[config.dtype]
        self.warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        column, self.share, _ = cute.arch.block_idx()
        self.shares = cute.arch.grid_dim()[1]
        self.first_head = column * config.heads_per_cta
        self.queries, self.keys = sequences_of(settings, mOut)
        self.own_range = [self.share_start(shares, self.share + i) for i in (0, 1)]

    @cute.jit
    def for_each_sequence(self, role: cutlass.Constexpr[Callable[[Work, Progress], None]]) -> None:
        """Every warp of the cluster derives the same schedule. A tile belongs to the share in which it starts."""
        (first, skip), (last, stop) = self.own_range
        sequences_done, tiles_done = Int32(0), Int32(0)
        for index in cutlass.range(first, cutlass.min(last + 1, self.queries.count), unroll=1):
            queries = self.queries.span(index)
            count = (queries.length + (self.rows - 1)) >> (self.rows.bit_length() - 1)
            first_tile = ptx.select(index == first, skip, 0, Int32)
            count = ptx.select(index == last, cutlass.min(stop, count), count, Int32) - first_tile
            if count > 0:
                count *= self.config.heads_per_cta
                work = Work(queries, self.keys.span(index), first_tile * self.rows, count, index)
                role(work, Progress(sequences_done, tiles_done))
                sequences_done += 1
                tiles_done += work.tiles

    def share_start(self, shares: Shares, share: Int32) -> tuple[Int32, Int32]:
        """A sequence, and a tile of it."""
        cost = self.queries.share_start(*common.weight_before(shares, share), SEQUENCE_OVERHEAD)
        sequence = self.queries.locate(cost, SEQUENCE_OVERHEAD)
        rows = cutlass.max(cost - self.queries.cost_before(sequence, SEQUENCE_OVERHEAD), cutlass.Int64(0))
        return sequence, cute.arch.make_warp_uniform(Int32((rows + (self.rows - 1)) >> (self.rows.bit_length() - 1)))

    def head_and_row(self, work: Work, tile: Int32) -> tuple[Int32, Int32]:
        head, row = common.head_and_row(self.config, self.first_head, tile, self.rows)
        return head, work.first_row + row

    @cute.jit
    def zero_unowned_rows(self, warp: Int32, warps: cutlass.Constexpr[int]) -> None:
        worker, workers = self.share * warps + warp, self.shares * warps
        for head in cutlass.range(self.first_head, self.first_head + self.config.heads_per_cta, unroll=1):
            self.queries.zero_unowned_rows(self.mOut, Int32(0), head, worker, workers)
            saved = SavedStatistics(
                self.config.statistics, self.mStatistics, Int32(0), head, Int32(0), self.queries.rows
            )
            self.queries.for_each_unowned_row(32 * worker + tiles.lane_index(), 32 * workers, saved.zero)
