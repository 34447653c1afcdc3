"""`norm(x) @ W.T` for several weights: what both architectures share.

Each of eight warps scales 16 rows of the product and stores them by TMA. Two producer warps work a tile ahead: one
stages the columns' terms, and one samples the rows' shifts.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, const_expr, cute
from cutlass.cute.nvgpu import cpasync

from flashnorm.device import ptx, statistics, tiles, tma
from flashnorm.device.affine import StagedChannels
from flashnorm.device.barriers import Barriers
from flashnorm.device.control import Invariant, when
from flashnorm.device.fragments import Source
from flashnorm.device.norm import RowStatistics
from flashnorm.device.smem import most_stages
from flashnorm.device.tiles import FRAGMENT_COLUMNS, WARP_ROWS, WIDEST_BLOCK, Tile
from flashnorm.gemm.kernels.config import STRIPS, TILE_M, Grid, PreNormConfig, PreNormLayer, Terms
from flashnorm.gemm.kernels.lazy_norm import LazyNorm, apply_lazily, sample_shift
from flashnorm.gemm.kernels.pipeline import MOST_STAGES, Operands
from flashnorm.gemm.kernels.schedule import TableSchedule, TileCoord, launch_shape


class Layer(NamedTuple):
    operands: Operands
    out: tma.Descriptor
    width: Int32
    terms: Terms


def own_rows(strip: Int32) -> list[Int32]:
    return [strip * WARP_ROWS + row for row in tiles.thread_rows()]


class PreNormKernel:
    cta: Any

    def __init__(self, config: PreNormConfig) -> None:
        self.config = config

    @cute.jit
    def __call__(
        self,
        x: cute.Tensor,
        layers: Sequence[PreNormLayer],
        statistics: cute.Tensor,
        eps: Float32,
        grid: Grid,
        stream: CUstream,
    ) -> None:
        self.pre_norm(x, tuple(map(functools.partial(self.describe, x), layers)), statistics, eps, grid).launch(
            **launch_shape(grid, self.config.gemm.tiling, self.cta.warps), stream=stream
        )

    def describe(self, x: cute.Tensor, layer: PreNormLayer) -> Layer:
        out = tma.describe(layer.out, WARP_ROWS, WIDEST_BLOCK, cpasync.CopyBulkTensorTileS2GOp())
        return Layer(Operands.describe(self.config.gemm, x, layer.weight), out, Int32(layer.out.shape[1]), layer.terms)

    @cute.kernel
    def pre_norm(self, mX: cute.Tensor, layers: Sequence[Layer], saved: cute.Tensor, eps: Float32, grid: Grid) -> None:
        self.cta(self.config, mX, layers, saved, eps, grid).run()


class PreNormCta(Invariant):
    """`number` counts the CTA's tiles."""

    warps: int
    measuring_warps: int

    def __init__(
        self,
        config: PreNormConfig,
        mX: cute.Tensor,
        layers: Sequence[Layer],
        saved: cute.Tensor,
        eps: Float32,
        grid: Grid,
    ) -> None:
        self.config, self.mX, self.layers, self.saved, self.eps = config, mX, layers, saved, eps
        self.tiling, self.steps = config.gemm.tiling, layers[0].operands.steps
        self.schedule, self.blocks = TableSchedule(grid, self.tiling), self.tiling.columns // WIDEST_BLOCK
        self.warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())

        # A warp stores through two blocks, or through a whole row of them if that costs no stage.
        stages = {n: most_stages(functools.partial(self.allocate, buffers=n), MOST_STAGES) for n in (2, self.blocks)}
        buffers = self.blocks if stages[self.blocks] == stages[2] or self.blocks % 2 else 2
        self.allocate(cutlass.memory.SmemAllocator(), stages[buffers], buffers)

    def allocate(self, smem: cutlass.memory.SmemAllocator, stages: int, buffers: int) -> None:
        config, self.buffers = self.config, buffers
        present = (config.scaled, config.centred, any(config.bias_dtypes))
        self.sOut = Tile.allocate(smem, WARP_ROWS, WIDEST_BLOCK, self.mX.element_type, STRIPS * buffers)
        self.mainloop = self.make_mainloop(smem, stages)
        self.terms = [StagedChannels.allocate(smem, self.tiling.columns) if x else None for x in present]
        self.has_terms = any(present)
        self.shifts = Int32(smem.allocate(4 * TILE_M, byte_alignment=4).toint()) if config.centred else None
        self.schedule.allocate(smem)
        self.terms_ready, self.shifts_ready = (Barriers(smem, 1, 1, every_lane=True) for _ in range(2))
        self.terms_empty, self.shifts_empty = (
            Barriers(smem, 1, n, every_lane=True) for n in (STRIPS, self.measuring_warps)
        )

    def make_mainloop(self, smem: cutlass.memory.SmemAllocator, stages: int) -> Any:
        raise NotImplementedError

    def handovers(self) -> list[Barriers]:
        return [self.terms_ready, self.terms_empty, self.shifts_ready, self.shifts_empty, self.schedule.published]

    @cute.jit
    def stage_ahead(self, producer: Int32) -> None:
        """For the producer warps but the first, which loads."""
        if producer == 1:
            if const_expr(self.has_terms):
                self.schedule.for_each_tile(self.stage_terms)
        elif producer == 2:
            if const_expr(self.config.centred):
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

    # The producer warps

    def load(self, number: Int32, cell: Int32) -> None:
        row, tile = self.schedule.coord_of(cell)
        self.in_layer(tile, lambda layer, column: self.mainloop.load(layer.operands, row, column, number * self.steps))

    def stage_terms(self, number: Int32) -> None:
        def stage(layer: Layer, first: Int32) -> None:
            for source, staged in zip(layer.terms, self.terms, strict=True):
                if staged is not None:
                    staged.stage_stretch(source, first)

        self.terms_empty.wait_for_previous(number)
        self.in_layer(self.schedule.coord(number).column, stage)
        self.terms_ready.arrive(number)

    def sample_shifts(self, number: Int32) -> None:
        mX, lane, first = self.mX, tiles.lane_index(), self.schedule.coord(number).row
        shifts = []
        for done in range(0, TILE_M, 32):
            row = first + done + lane
            start = Int64(mX.iterator.toint()) + 2 * Int64(row) * mX.stride[0]
            shifts.append(sample_shift(start, Int32(mX.shape[1]), row < mX.shape[0], mX.element_type))
        self.shifts_empty.wait_for_previous(number)
        for index, shift in enumerate(shifts):
            ptx.store("shared", self.shifts + 4 * (32 * index + lane), [shift])
        self.shifts_ready.arrive(number)

    # For the warps that measure the rows, and those that store them

    def lazy_norms(self, number: Int32, strips: Sequence[Int32]) -> list[LazyNorm]:
        shifts: list[list[Int32] | None] = [None] * len(strips)
        if self.shifts is not None:
            self.shifts_ready.wait(number)
            shifts = [[ptx.load("shared", self.shifts + 4 * row, Int32, 1)[0] for row in own_rows(x)] for x in strips]
            self.shifts_empty.arrive(number)
        return [LazyNorm(self.mX.element_type, Int32(self.mX.shape[1]), x, ragged=self.config.ragged_k) for x in shifts]

    def save(self, whole: RowStatistics, coord: TileCoord, strip: Int32) -> None:
        rows = [coord.row + row for row in own_rows(strip)]
        statistics.save(self.saved, rows, whole, (coord.column == 0) & (tiles.lane_index() & 3 == 0))

    def finish(self, number: Int32, product: Source, shifted: RowStatistics, coord: TileCoord, strip: Int32) -> None:
        if self.has_terms:
            self.terms_ready.wait(number)
        self.store(product, shifted, coord.row + strip * WARP_ROWS, coord.column)
        if self.has_terms:
            self.terms_empty.arrive(number)

    def store(self, product: Source, shifted: RowStatistics, row: Int32, tile: Int32) -> None:
        """Half of the buffers fill while TMA empties the others."""
        per_block = WIDEST_BLOCK // FRAGMENT_COLUMNS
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
                words[j] = tiles.pack_fragment(apply_lazily(product(j), shifted, *terms), self.mX.element_type)
            cute.arch.cp_async_bulk_wait_group(self.buffers // at_once - 1, read=True)
            cute.arch.sync_warp()
            for j, fragment in words.items():
                buffer(j // per_block).warp_rows(Int32(0)).put(j % per_block, fragment)
            ptx.fence_for_async_proxy()
            cute.arch.sync_warp()
            self.in_layer(tile, functools.partial(start_storing, blocks))
            cute.arch.cp_async_bulk_commit_group()
