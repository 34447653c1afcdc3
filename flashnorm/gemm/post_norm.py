"""A product whose rows go through a norm, or through a norm's backward: what both architectures share.

The tile is rounded into shared memory, and epilogue warps take it from there in strips, beside the next tile's MMAs. A
CTA keeps its columns for life. The CTAs that share a row are a cluster, or else meet in global memory.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import cutlass
import torch
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, cute

from flashnorm.device import ptx, tiles
from flashnorm.device.affine import StagedChannels
from flashnorm.device.barriers import Barriers
from flashnorm.device.control import Invariant, when
from flashnorm.device.dtypes import DSL_DTYPES, stand_in, stand_in_matrix
from flashnorm.device.exchange import ClusterExchange, MemoryRound, Round
from flashnorm.device.norm import Peers
from flashnorm.device.pieces import Piece, add
from flashnorm.device.tiles import WARP_ROWS, Tile
from flashnorm.gemm import strips
from flashnorm.gemm.epilogues import Settings, Strip
from flashnorm.gemm.ring import Operands, stages_beside
from flashnorm.gemm.schedule import Grid, Schedule
from flashnorm.gemm.variant import (
    STRIPS,
    TILE_ROWS,
    EpilogueVariant,
    GradientVariant,
    column_tiles,
    exchanges_in_memory,
    sharers,
)

_SMALL_BYTES = 3328  # the bias, the norm's parameters and the strips' barriers


class PostNormKernel:
    cta: Any
    epilogue: Any

    def __init__(self, variant: EpilogueVariant) -> None:
        self.variant, self.tiling = variant, variant.product.tiling

    def stand_ins(self) -> tuple[object, ...]:
        variant, product = self.variant, self.variant.product
        a, b = (tuple(stand_in_matrix(product.dtype) for _ in range(product.weights)) for _ in range(2))
        bias = stand_in(product.dtype if not isinstance(variant, GradientVariant) and variant.bias else None, 1)
        mail = stand_in(torch.int32 if exchanges_in_memory(variant) else None, 1)
        return a, b, bias, self.epilogue.stand_ins(variant), Settings.stand_in(variant), mail, Grid.stand_in()

    @cute.jit
    def __call__(
        self,
        a: Sequence[cute.Tensor],
        b: Sequence[cute.Tensor],
        mBias: cute.Tensor | None,
        tensors: Sequence[cute.Tensor | None],
        settings: Settings | None,
        mail: cute.Tensor | None,
        grid: Grid,
        stream: CUstream,
    ) -> None:
        """The product is the sum over `a` and `b`, plus the bias. `mail` is zeroed memory for the exchange."""
        operands = tuple(map(Operands.describe, [self.variant.product] * len(a), a, b))
        self.post_norm(operands, mBias, tensors, settings, mail, grid).launch(
            **grid.launch_shape(self.tiling, 12),
            cooperative=mail is not None,  # a CTA may wait for one of another cluster
            stream=stream,
        )

    @cute.kernel
    def post_norm(
        self,
        operands: Sequence[Operands],
        mBias: cute.Tensor | None,
        tensors: Sequence[cute.Tensor | None],
        settings: Settings | None,
        mail: cute.Tensor | None,
        grid: Grid,
    ) -> None:
        self.cta(self, operands, mBias, tensors, settings, mail, grid).run()


class PostNormCta(Invariant):
    """`number` counts the CTA's tiles, and `use` their strips. The epilogue warps take those in turn."""

    epilogue_warps: int
    epilogue_warp: Int32

    def __init__(
        self,
        kernel: PostNormKernel,
        operands: Sequence[Operands],
        mBias: cute.Tensor | None,
        tensors: Sequence[cute.Tensor | None],
        settings: Settings | None,
        mail: cute.Tensor | None,
        grid: Grid,
    ) -> None:
        self.variant, self.tiling, self.operands = kernel.variant, kernel.tiling, operands
        self.mBias, self.tensors, self.mail, self.schedule = mBias, tensors, mail, Schedule(grid, self.tiling)
        self.parts, columns = sharers(self.variant), self.tiling.columns
        self.first_row, tile = self.schedule.place(Int32(0))
        self.row_step = grid.clusters * self.tiling.cluster // column_tiles(self.variant.width, self.tiling) * TILE_ROWS
        self.columns = strips.Columns(self.variant.width, columns, tile)

        smem, in_cluster = cutlass.memory.SmemAllocator(), self.parts > 1 and self.tiling.spans_row
        self.sOut = Tile.allocate(smem, TILE_ROWS, columns, DSL_DTYPES[self.variant.product.dtype])
        others = self.sOut.size + _SMALL_BYTES + in_cluster * ClusterExchange.bytes_for(self.epilogue_warps, self.parts)
        self.pipeline = self.make_pipeline(smem, stages_beside(self.variant.product, others))
        self.bias = None if mBias is None else StagedChannels.allocate(smem, columns)
        self.epilogue = kernel.epilogue(self.variant, settings, self.columns, smem)
        self.exchange = ClusterExchange(smem, self.epilogue_warps, self.parts) if in_cluster else None
        self.warp, self.smem = self.pipeline.warp, smem

    def make_pipeline(self, smem: cutlass.memory.SmemAllocator, stages: int) -> Any:
        raise NotImplementedError

    def wait_for_strip(self, use: Int32) -> None:
        raise NotImplementedError

    def release_strip(self, use: Int32) -> None:
        raise NotImplementedError

    def exchange_barriers(self) -> list[Barriers]:
        return [] if self.exchange is None else [self.exchange.arrived, self.exchange.consumed]

    def stage_bias(self) -> None:
        if (bias := self.bias) is not None:
            when(self.warp == 1, lambda: bias.stage_stretch(self.mBias, self.columns.first))

    def stage_strip(self, strip: Int32, pieces: Iterable[Piece]) -> None:
        rows = self.sOut.warp_rows(strip)
        for j, piece in enumerate(pieces):
            rows.put(j, tiles.pack_piece(piece if self.bias is None else add(piece, [self.bias(j)] * 2), rows.dtype))

    def steps(self) -> Int32:
        return sum((operands.steps for operands in self.operands), Int32(0))

    def row(self, number: Int32) -> Int32:
        return self.first_row + number * self.row_step

    def load(self, number: Int32) -> None:
        use, row = number * self.steps(), self.row(number)
        fetches = (self.columns.first == 0) & (number + 1 < self.schedule.count())  # for all that share the row
        ahead = ptx.select(fetches, row + self.row_step, -1, Int32) if self.tiling.prefetches else None
        for operands in self.operands:
            self.pipeline.load(operands, row, self.columns.first, use, ahead)
            use += operands.steps

    def strip_row(self, use: Int32) -> Int32:
        number, strip = ptx.divide(use, STRIPS)
        return self.row(number) + strip * WARP_ROWS

    def slot(self) -> Int32:
        """The warp's number among those with the same columns."""
        return ptx.divide(self.first_row, TILE_ROWS)[0] * self.epilogue_warps + self.epilogue_warp

    def peers(self, use: Int32) -> Peers:
        index = ptx.divide(use, self.epilogue_warps)[0]
        if self.exchange is not None:
            return Round(self.exchange, self.epilogue_warp, index)
        assert self.mail is not None
        rank = ptx.divide(self.columns.first, self.columns.count)[0]
        return MemoryRound(Int64(self.mail.iterator.toint()), self.slot(), self.parts, rank, index)

    def strip(self, use: Int32) -> Strip:
        return Strip(
            self.strip_row(use),
            self.strip_row(use + self.epilogue_warps),
            peers=None if self.parts == 1 else strips.StripPeers(self.peers(use)),
            wait=lambda: self.wait_for_strip(use),
            read=lambda j, zero: strips.read_staged(self.sOut, ptx.divide(use, STRIPS)[1], j, zero),
            write=lambda j, words: strips.write_staged(self.sOut, ptx.divide(use, STRIPS)[1], j, words),
            release=lambda: self.release_strip(use),
        )

    @cute.jit
    def finish_strips(self) -> None:
        self.epilogue.start(self.variant, self.tensors, self.strip_row(self.epilogue_warp))
        for use in cutlass.range(self.epilogue_warp, self.schedule.count() * STRIPS, self.epilogue_warps, unroll=1):
            self.epilogue.run(self.strip(use))
        self.epilogue.finish(self.slot())
