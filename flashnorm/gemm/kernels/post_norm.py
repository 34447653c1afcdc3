"""A GEMM whose rows go through a norm, or through a norm's backward: what both architectures share.

The tile is rounded into shared memory, and epilogue warps take it from there in strips, beside the next tile's MMAs. A
CTA keeps its columns for life. The CTAs that share a row are a cluster, or else meet in global memory. Those are
neighbours in the grid, and CTAs start in order. So they all get an SM once the teams before them are through.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, cute

from flashnorm.device import ptx, tiles
from flashnorm.device.affine import StagedChannels
from flashnorm.device.barriers import Barriers
from flashnorm.device.control import Invariant, when
from flashnorm.device.dtypes import DSL_DTYPES
from flashnorm.device.exchange import ClusterExchange, MemoryRound, Round
from flashnorm.device.fragments import Fragment, add
from flashnorm.device.norm import Peers
from flashnorm.device.smem import most_stages
from flashnorm.device.tiles import WARP_ROWS, Tile
from flashnorm.gemm.kernels import strips
from flashnorm.gemm.kernels.config import (
    STRIPS,
    TILE_M,
    EpilogueConfig,
    EpilogueTensors,
    Grid,
    Settings,
    exchanges_in_memory,
    sharers,
)
from flashnorm.gemm.kernels.epilogues import Strip
from flashnorm.gemm.kernels.pipeline import MOST_STAGES, Operands
from flashnorm.gemm.kernels.schedule import ColumnSchedule, launch_shape


class PostNormKernel:
    cta: Any
    epilogue: Any

    def __init__(self, config: EpilogueConfig) -> None:
        self.config, self.tiling = config, config.gemm.tiling

    @cute.jit
    def __call__(
        self,
        a: Sequence[cute.Tensor],
        b: Sequence[cute.Tensor],
        bias: cute.Tensor | None,
        tensors: EpilogueTensors,
        settings: Settings | None,
        exchange_buffer: cute.Tensor | None,
        grid: Grid,
        stream: CUstream,
    ) -> None:
        """Computes the sum over `a` and `b`, plus the bias. `exchange_buffer` starts as zeros."""
        operands = tuple(map(Operands.describe, [self.config.gemm] * len(a), a, b))
        self.post_norm(operands, bias, tensors, settings, exchange_buffer, grid).launch(
            **launch_shape(grid, self.tiling, 12), stream=stream
        )

    @cute.kernel
    def post_norm(
        self,
        operands: Sequence[Operands],
        mBias: cute.Tensor | None,
        tensors: EpilogueTensors,
        settings: Settings | None,
        exchange_buffer: cute.Tensor | None,
        grid: Grid,
    ) -> None:
        self.cta(self, operands, mBias, tensors, settings, exchange_buffer, grid).run()


class PostNormCta(Invariant):
    """`number` counts the CTA's tiles, and `use` their strips. The epilogue warps take those in turn."""

    epilogue_warps: int
    epilogue_warp: Int32

    def __init__(
        self,
        kernel: PostNormKernel,
        operands: Sequence[Operands],
        mBias: cute.Tensor | None,
        tensors: EpilogueTensors,
        settings: Settings | None,
        exchange_buffer: cute.Tensor | None,
        grid: Grid,
    ) -> None:
        self.config, self.tiling, self.operands = kernel.config, kernel.tiling, operands
        self.mBias, self.tensors, self.exchange_buffer = mBias, tensors, exchange_buffer
        self.schedule = ColumnSchedule(grid, self.tiling, row_is_a_team=exchanges_in_memory(self.config))
        self.parts = sharers(self.config)
        self.columns = strips.Columns(self.config.width, self.tiling.columns, self.schedule.column_tile)
        self.settings, self.make_epilogue = settings, kernel.epilogue
        self.warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        self.allocate(cutlass.memory.SmemAllocator(), most_stages(self.allocate, MOST_STAGES))
        self.epilogue.stage_parameters()

    def allocate(self, smem: cutlass.memory.SmemAllocator, stages: int) -> None:
        columns, in_cluster = self.tiling.columns, self.parts > 1 and self.tiling.spans_row
        self.sOut = Tile.allocate(smem, TILE_M, columns, DSL_DTYPES[self.config.gemm.dtype])
        self.mainloop = self.make_mainloop(smem, stages)
        self.bias = None if self.mBias is None else StagedChannels.allocate(smem, columns)
        self.epilogue = self.make_epilogue(self.config, self.settings, self.columns, smem)
        self.exchange = ClusterExchange(smem, self.epilogue_warps, self.parts) if in_cluster else None
        self.schedule.allocate(smem)

    def make_mainloop(self, smem: cutlass.memory.SmemAllocator, stages: int) -> Any:
        raise NotImplementedError

    def wait_for_strip(self, use: Int32) -> None:
        raise NotImplementedError

    def release_strip(self, use: Int32) -> None:
        raise NotImplementedError

    def shared_barriers(self) -> list[Barriers]:
        exchange = [] if self.exchange is None else [self.exchange.arrived, self.exchange.consumed]
        return [self.schedule.published, *exchange]

    def start(self) -> None:
        """Before the CTA's first barrier."""
        if (bias := self.bias) is not None:
            when(self.warp == 1, lambda: bias.stage_stretch(self.mBias, self.columns.first))
        when(self.warp == 11, self.schedule.draw_second_cell)

    def stage_strip(self, strip: Int32, fragments: Iterable[Fragment]) -> None:
        rows = self.sOut.warp_rows(strip)
        for j, fragment in enumerate(fragments):
            rows.put(
                j, tiles.pack_fragment(fragment if self.bias is None else add(fragment, [self.bias(j)] * 2), rows.dtype)
            )

    def steps(self) -> Int32:
        return sum((operands.steps for operands in self.operands), Int32(0))

    def load(self, number: Int32, cell: Int32) -> None:
        # Cells are drawn in order, so some team will take this one next. One CTA fetches for all that share its row.
        use, following = number * self.steps(), cell + self.schedule.teams
        fetches = (self.columns.first == 0) & (following < self.schedule.cells)
        ahead = ptx.select(fetches, self.schedule.first_row(following), -1, Int32) if self.tiling.prefetches else None
        for operands in self.operands:
            self.mainloop.load(operands, self.schedule.first_row(cell), self.columns.first, use, ahead)
            use += operands.steps

    def peers(self, use: Int32) -> Peers:
        index = ptx.divide(use, self.epilogue_warps)[0]
        if self.exchange is not None:
            return Round(self.exchange, self.epilogue_warp, index)
        assert self.exchange_buffer is not None
        rank = ptx.divide(self.columns.first, self.columns.count)[0]
        group = (self.schedule.first_cell * self.tiling.cluster + self.schedule.rank) * self.epilogue_warps
        return MemoryRound(
            Int64(self.exchange_buffer.iterator.toint()), group + self.epilogue_warp, self.parts, rank, index
        )

    def strip(self, use: Int32, row: Int32, next_tile_row: Int32) -> Strip:
        """`row` is the tile's first."""
        index = ptx.divide(use, STRIPS)[1]
        following = index + self.epilogue_warps
        return Strip(
            row + index * WARP_ROWS,
            ptx.select(following < STRIPS, row, next_tile_row - TILE_M, Int32) + following * WARP_ROWS,
            peers=None if self.parts == 1 else strips.StripPeers(self.peers(use)),
            wait=lambda: self.wait_for_strip(use),
            read=lambda j, zero: strips.read_staged(self.sOut, index, j, zero),
            write=lambda j, words: strips.write_staged(self.sOut, index, j, words),
            release=lambda: self.release_strip(use),
        )

    @cute.jit
    def finish_strips(self) -> None:
        warps = self.epilogue_warps
        use, cell = Int32(self.epilogue_warp), Int32(self.schedule.first_cell)
        self.epilogue.start(self.config, self.tensors, self.schedule.first_row(cell) + use * WARP_ROWS)
        while cell < self.schedule.cells:
            number = ptx.divide(use, STRIPS)[0]
            following = self.schedule.wait_for_cell(number + 1)
            while use < (number + 1) * STRIPS:
                self.epilogue.run(self.strip(use, self.schedule.first_row(cell), self.schedule.first_row(following)))
                use += warps
            self.finish_tile(use - warps, cell)
            cell = following

    def finish_tile(self, last_use: Int32, cell: Int32) -> None:
        """Which strips share a partial sum must not depend on which CTA drew the tile, or the bits would."""
        residue = ptx.divide(ptx.divide(last_use, STRIPS)[1], self.epilogue_warps)[1]
        self.epilogue.finish_tile(ptx.divide(self.schedule.first_row(cell), TILE_M)[0] * self.epilogue_warps + residue)
