"""The GEMM whose rows go through a norm, or through a norm's backward: what both architectures share.

A CTA keeps its columns for life. The CTAs that share a row are a cluster, or else a team of `team.py`.
"""

import itertools
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import cutlass
from cutlass import Int32, cute

from flashnorm.device import ptx
from flashnorm.device.affine import StagedChannels
from flashnorm.device.control import when
from flashnorm.device.exchange import ClusterExchange, Round
from flashnorm.device.fragments import Fragment
from flashnorm.device.norm import Peers, RowStatistics
from flashnorm.device.smem import most_stages
from flashnorm.gemm.kernels import strips
from flashnorm.gemm.kernels.config import EPILOGUE_WARPS, Config, column_tiles
from flashnorm.gemm.kernels.cta import Arguments, GemmCta
from flashnorm.gemm.kernels.epilogue import StripWalk
from flashnorm.gemm.kernels.lazy_norm import apply_lazily
from flashnorm.gemm.kernels.pipeline import MOST_STAGES, Ahead
from flashnorm.gemm.kernels.schedule import ColumnSchedule
from flashnorm.gemm.kernels.team import TeamSchedule

_PARAMETERS_STAGED = 1  # a named barrier


class PostNormCta(GemmCta):
    warps = 12
    parameter_warps: int  # the first so many, which stage the bias and the norm's parameters, or read them
    epilogue_warp: Int32
    make_staged_tile: Any

    def __init__(self, config: Config, make_epilogue: Any, arguments: Arguments) -> None:
        super().__init__(config, make_epilogue, arguments)
        self.parts, self.epilogue_warps = column_tiles(config.width, self.tiling), EPILOGUE_WARPS[self.gemm.generation]
        if arguments.team is None:
            self.schedule = ColumnSchedule(arguments.grid, self.tiling)
        else:
            self.schedule = TeamSchedule(arguments.grid, self.tiling, arguments.team, self.epilogue_warps)
        self.columns = strips.Columns(config.width, self.tiling.columns, self.schedule.column_tile)
        (self.sources,) = self.layers[0].terms
        self.allocate(cutlass.memory.SmemAllocator(), most_stages(self.allocate, MOST_STAGES))

    def allocate(self, smem: cutlass.memory.SmemAllocator, stages: int) -> None:
        self.staged = self.make_staged_tile(self.gemm, smem)
        self.mainloop = self.make_mainloop(smem, stages)
        self.terms = [None if x is None else StagedChannels.allocate(smem, self.tiling.columns) for x in self.sources]
        self.epilogue = self.make_epilogue(self.config, self.arguments.tensors, self.columns, smem)
        in_cluster = self.parts > 1 and self.tiling.spans_row
        self.exchange = ClusterExchange(smem, self.epilogue_warps, self.parts) if in_cluster else None
        self.schedule.allocate(smem)
        self.barriers = [*self.staged.allocate_barriers(smem), self.schedule.published]
        self.barriers += [] if self.exchange is None else [self.exchange.arrived, self.exchange.consumed]

    def start(self) -> None:
        """Before the CTA's first barrier."""
        when(self.warp == self.warps - 1, self.schedule.start)

    def take_place(self) -> None:
        """After that barrier. The loading warp does not wait for the parameters."""
        self.schedule.take_place()
        self.columns.first = self.schedule.column_tile * self.columns.count
        when(self.warp < self.parameter_warps, self.stage_parameters)

    def stage_parameters(self) -> None:
        self.epilogue.stage_parameters()
        for source, staged in zip(self.sources, self.terms, strict=True):
            if staged is not None:
                when(self.warp == 1, partial(staged.stage_stretch, source, self.columns.first))
        cute.arch.sync_warp()
        cute.arch.barrier(barrier_id=_PARAMETERS_STAGED, number_of_threads=32 * self.parameter_warps)

    def tiles_in_row(self) -> int:
        return self.parts

    def column_scales(self, number: Int32) -> Any:
        return self.terms[0]

    def stage_strip(
        self, number: Int32, strip: Int32, fragments: Iterable[Fragment], row_scales: RowStatistics | None = None
    ) -> None:
        def result(j: int, product: Fragment) -> Fragment:
            return apply_lazily(product, row_scales, *[None if x is None else x(j) for x in self.terms])

        self.staged.put(number, strip, itertools.starmap(result, enumerate(fragments)))

    def load(self, number: Int32, cell: Int32) -> None:
        # Cells are drawn in order, so some team will take this one next. One CTA fetches for all that share its row.
        following = cell + self.schedule.teams
        fetches = (self.columns.first == 0) & (following < self.schedule.cells)
        ahead = ptx.select(fetches, self.schedule.first_row(following), -1, Int32) if self.tiling.prefetches else None
        self.load_tile(number, self.schedule.first_row(cell), Ahead(ahead), self.layers[0], self.columns.first)

    def peers(self, use: Int32, row: Int32) -> Peers | None:
        if self.parts == 1:
            return None
        index = ptx.divide(use, self.epilogue_warps)[0]
        if self.exchange is not None:
            return strips.StripPeers(Round(self.exchange, self.epilogue_warp, index))
        return strips.StripPeers(self.schedule.round(self.epilogue_warp, index, row, self.parts))

    def finish_strips(self, wait: Callable[[Int32], None]) -> None:
        StripWalk(self.config, self.epilogue, self.schedule, self.staged, wait, self.peers).run(self.epilogue_warp)
        if self.arguments.team is not None:
            self.schedule.finish()
