"""`norm(x) @ W.T` for up to three weights: what both architectures share.

Each of eight warps scales 16 rows of the product and stores them by TMA. Two helper warps work a tile ahead: one stages
the columns' terms, and one samples the rows' shifts.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cutlass
import torch
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, const_expr, cute
from cutlass.cute.nvgpu import cpasync

from flashnorm.device import ptx, tiles, tma
from flashnorm.device.affine import StagedChannels
from flashnorm.device.barriers import Barriers
from flashnorm.device.control import Invariant, when
from flashnorm.device.dtypes import stand_in, stand_in_matrix
from flashnorm.device.norm import Statistics
from flashnorm.device.pieces import Source
from flashnorm.device.tiles import PIECE_COLUMNS, WARP_ROWS, WIDEST_BLOCK, Tile
from flashnorm.gemm import statistics
from flashnorm.gemm.lazy_norm import LazyNorm, apply_lazily, sample_shift
from flashnorm.gemm.ring import Operands, stages_beside
from flashnorm.gemm.schedule import Grid, Place, Schedule
from flashnorm.gemm.variant import STRIPS, TILE_ROWS, PreNormVariant


class Layer(NamedTuple):
    operands: Operands
    out: tma.Descriptor
    width: Int32
    terms: Sequence[cute.Tensor | None]  # the scales, the row sums and the biases


def own_rows(strip: Int32) -> list[Int32]:
    return [strip * WARP_ROWS + row for row in tiles.thread_rows()]


class PreNormKernel:
    cta: Any

    def __init__(self, variant: PreNormVariant) -> None:
        self.variant = variant

    def stand_ins(self) -> tuple[object, ...]:
        variant, dtype = self.variant, self.variant.product.dtype
        wide = [torch.float32 if present else None for present in (variant.scaled, variant.centred)]
        layers = tuple(
            (stand_in_matrix(dtype), stand_in_matrix(dtype), *(stand_in(x, 1) for x in (*wide, bias)))
            for bias in variant.bias_dtypes
        )
        return stand_in_matrix(dtype), layers, stand_in(torch.float32, 2), Float32(0), Grid.stand_in()

    @cute.jit
    def __call__(
        self,
        mX: cute.Tensor,
        layers: Sequence[Sequence[cute.Tensor | None]],
        saved: cute.Tensor,
        eps: Float32,
        grid: Grid,
        stream: CUstream,
    ) -> None:
        """A layer is its weight, its result and its terms."""
        self.pre_norm(mX, tuple(map(functools.partial(self.describe, mX), layers)), saved, eps, grid).launch(
            **grid.launch_shape(self.variant.product.tiling, self.cta.warps), stream=stream
        )

    def describe(self, mX: cute.Tensor, layer: Sequence[cute.Tensor]) -> Layer:
        mW, mOut, *terms = layer
        out = tma.describe(mOut, WARP_ROWS, WIDEST_BLOCK, cpasync.CopyBulkTensorTileS2GOp())
        return Layer(Operands.describe(self.variant.product, mX, mW), out, Int32(mOut.shape[1]), terms)

    @cute.kernel
    def pre_norm(self, mX: cute.Tensor, layers: Sequence[Layer], saved: cute.Tensor, eps: Float32, grid: Grid) -> None:
        self.cta(self.variant, mX, layers, saved, eps, grid).run()


class PreNormCta(Invariant):
    """`number` counts the CTA's tiles."""

    warps: int
    measuring_warps: int
    own_bytes = 0  # of shared memory that a subclass adds

    def __init__(
        self,
        variant: PreNormVariant,
        mX: cute.Tensor,
        layers: Sequence[Layer],
        saved: cute.Tensor,
        eps: Float32,
        grid: Grid,
    ) -> None:
        self.variant, self.mX, self.layers, self.saved, self.eps = variant, mX, layers, saved, eps
        self.tiling, self.steps = variant.product.tiling, layers[0].operands.steps
        self.schedule, self.blocks = Schedule(grid, self.tiling), self.tiling.columns // WIDEST_BLOCK
        present = (variant.scaled, variant.centred, any(variant.bias_dtypes))

        # A warp stores through two blocks, or through a whole row of them if that costs no stage.
        small_bytes = 4 * (self.tiling.columns * sum(present) + TILE_ROWS * variant.centred) + self.own_bytes
        stages = {
            n: stages_beside(variant.product, small_bytes + 2 * TILE_ROWS * WIDEST_BLOCK * n) for n in (2, self.blocks)
        }
        self.buffers = self.blocks if stages[self.blocks] == stages[2] or self.blocks % 2 else 2
        smem = cutlass.memory.SmemAllocator()
        self.sOut = Tile.allocate(smem, WARP_ROWS, WIDEST_BLOCK, mX.element_type, STRIPS * self.buffers)
        self.pipeline = self.make_pipeline(smem, stages[self.buffers])
        self.terms = [StagedChannels.allocate(smem, self.tiling.columns) if x else None for x in present]
        self.has_terms = any(present)
        self.shifts = Int32(smem.allocate(4 * TILE_ROWS, byte_alignment=4).toint()) if variant.centred else None
        self.terms_ready, self.shifts_ready = (Barriers(smem, 1, 1, every_lane=True) for _ in range(2))
        self.terms_free, self.shifts_free = (
            Barriers(smem, 1, n, every_lane=True) for n in (STRIPS, self.measuring_warps)
        )
        self.warp, self.smem = self.pipeline.warp, smem

    def make_pipeline(self, smem: cutlass.memory.SmemAllocator, stages: int) -> Any:
        raise NotImplementedError

    def handovers(self) -> list[Barriers]:
        return [self.terms_ready, self.terms_free, self.shifts_ready, self.shifts_free]

    @cute.jit
    def help(self, helper: Int32) -> None:
        if helper == 0:
            self.schedule.for_each_tile(self.load)
        elif helper == 1:
            if const_expr(self.has_terms):
                self.schedule.for_each_tile(self.stage_terms)
        elif helper == 2:
            if const_expr(self.variant.centred):
                self.schedule.for_each_tile(self.sample_shifts)

    def in_layer(self, tile: Int32, action: Callable[[Layer, Int32], None]) -> None:
        """The layers' tiles are numbered on. `action` takes the one that has this tile, and its first column there."""
        columns = self.tiling.columns
        if len(self.layers) == 1:
            action(self.layers[0], tile * columns)
            return
        for layer in self.layers:
            when((tile >= 0) & (tile * columns < layer.width), functools.partial(action, layer, tile * columns))
            tile -= ptx.divide(layer.width + (columns - 1), columns)[0]

    # The helper warps

    def load(self, number: Int32) -> None:
        row, tile = self.schedule.place(number)
        self.in_layer(tile, lambda layer, column: self.pipeline.load(layer.operands, row, column, number * self.steps))

    def stage_terms(self, number: Int32) -> None:
        def stage(layer: Layer, first: Int32) -> None:
            for source, staged in zip(layer.terms, self.terms, strict=True):
                if staged is not None:
                    staged.stage_stretch(source, first)

        self.terms_free.wait_for_previous(number)
        self.in_layer(self.schedule.place(number).column, stage)
        self.terms_ready.arrive(number)

    def sample_shifts(self, number: Int32) -> None:
        mX, lane, first = self.mX, tiles.lane_index(), self.schedule.place(number).row
        shifts = []
        for done in range(0, TILE_ROWS, 32):
            row = first + done + lane
            start = Int64(mX.iterator.toint()) + 2 * Int64(row) * mX.stride[0]
            shifts.append(sample_shift(start, Int32(mX.shape[1]), row < mX.shape[0], mX.element_type))
        self.shifts_free.wait_for_previous(number)
        for index, shift in enumerate(shifts):
            ptx.store("shared", self.shifts + 4 * (32 * index + lane), [shift])
        self.shifts_ready.arrive(number)

    # For the warps that measure the rows, and those that store them

    def lazy_norms(self, number: Int32, strips: Sequence[Int32]) -> list[LazyNorm]:
        shifts: list[list[Int32] | None] = [None] * len(strips)
        if self.shifts is not None:
            self.shifts_ready.wait(number)
            shifts = [[ptx.load("shared", self.shifts + 4 * row, Int32, 1)[0] for row in own_rows(x)] for x in strips]
            self.shifts_free.arrive(number)
        return [
            LazyNorm(self.mX.element_type, Int32(self.mX.shape[1]), x, ragged=self.variant.ragged_depth) for x in shifts
        ]

    def save(self, whole: Statistics, place: Place, strip: Int32) -> None:
        rows = [place.row + row for row in own_rows(strip)]
        statistics.save(self.saved, rows, whole, (place.column == 0) & (tiles.lane_index() & 3 == 0))

    def finish(self, number: Int32, product: Source, shifted: Statistics, place: Place, strip: Int32) -> None:
        if self.has_terms:
            self.terms_ready.wait(number)
        self.store(product, shifted, place.row + strip * WARP_ROWS, place.column)
        if self.has_terms:
            self.terms_free.arrive(number)

    def store(self, product: Source, shifted: Statistics, row: Int32, tile: Int32) -> None:
        """Half of the buffers fill while TMA empties the others."""
        per_block = WIDEST_BLOCK // PIECE_COLUMNS
        at_once = self.blocks if self.buffers == self.blocks else 1

        def buffer(block: int) -> Tile:
            return self.sOut.nth(self.warp * self.buffers + block % self.buffers)

        def start_storing(blocks: range, layer: Layer, column: Int32) -> None:
            for block in blocks:
                tma.store_at(layer.out, buffer(block), (row, column + block * WIDEST_BLOCK))

        for first in range(0, self.blocks, at_once):
            blocks, words = range(first, first + at_once), {}
            for j in ptx.paced(range(first * per_block, blocks.stop * per_block), 2, per_block * at_once):
                terms = [None if staged is None else staged(j) for staged in self.terms]
                words[j] = tiles.pack_piece(apply_lazily(product(j), shifted, *terms), self.mX.element_type)
            cute.arch.cp_async_bulk_wait_group(self.buffers // at_once - 1, read=True)
            cute.arch.sync_warp()
            for j, piece in words.items():
                buffer(j // per_block).warp_rows(Int32(0)).put(j % per_block, piece)
            ptx.fence_for_async_proxy()
            cute.arch.sync_warp()
            self.in_layer(tile, functools.partial(start_storing, blocks))
            cute.arch.cp_async_bulk_commit_group()
