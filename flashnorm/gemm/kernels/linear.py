"""The GEMM in which any CTA takes any tile, perhaps after a lazy norm: what both architectures share.

Each of eight warps applies the norm and the columns' terms to 16 rows of the product. It then stores them, or stages
them for an epilogue. Producer warps work a tile ahead: they stage the terms, and sample the rows' shifts.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import cutlass
from cutlass import Int32, Int64, const_expr, cute

from flashnorm.device import ptx, statistics, tiles
from flashnorm.device.affine import StagedChannels
from flashnorm.device.barriers import Barriers
from flashnorm.device.control import when
from flashnorm.device.fragments import Fragment, Source
from flashnorm.device.norm import RowStatistics
from flashnorm.device.smem import most_stages
from flashnorm.device.tiles import FRAGMENT_COLUMNS, WARP_ROWS, WIDEST_BLOCK
from flashnorm.gemm.kernels.config import STRIPS, TILE_M, Config
from flashnorm.gemm.kernels.cta import Arguments, GemmCta, Layer
from flashnorm.gemm.kernels.direct_store import DirectStore
from flashnorm.gemm.kernels.lazy_norm import LazyNorm, apply_lazily, sample_shift
from flashnorm.gemm.kernels.pipeline import MOST_STAGES, Ahead
from flashnorm.gemm.kernels.schedule import TableSchedule, TileCoord
from flashnorm.gemm.kernels.strips import Columns


def own_rows(strip: Int32) -> list[Int32]:
    return [strip * WARP_ROWS + row for row in tiles.thread_rows()]


class LinearCta(GemmCta):
    measuring_warps: int
    make_staged_tile: Any
    output: Any  # a StagedTile before an epilogue, and otherwise a DirectStore

    def __init__(self, config: Config, make_epilogue: Any, arguments: Arguments) -> None:
        super().__init__(config, make_epilogue, arguments)
        self.schedule, self.lazy = TableSchedule(arguments.grid, self.tiling), arguments.lazy
        self.centred, self.has_epilogue = config.lazy is not None and config.lazy.centred, make_epilogue is not None
        self.columns = Columns(config.width, self.gemm.result_columns, self.schedule.coord_of(Int32(0)).column)

        # A warp stores through two blocks, or through a whole row of them if that costs no stage.
        blocks = self.tiling.columns // WIDEST_BLOCK
        stages = {n: most_stages(partial(self.allocate, buffers=n), MOST_STAGES) for n in (2, blocks)}
        buffers = blocks if stages[blocks] == stages[2] or blocks % 2 else 2
        self.allocate(cutlass.memory.SmemAllocator(), stages[buffers], buffers)

    def allocate(self, smem: cutlass.memory.SmemAllocator, stages: int, buffers: int) -> None:
        every_terms = [terms for layer in self.layers for terms in layer.terms]
        present = [any(x is not None for x in sources) for sources in zip(*every_terms, strict=True)]
        self.output = (
            self.make_staged_tile(self.gemm, smem) if self.has_epilogue else DirectStore(self.gemm, smem, buffers)
        )
        self.mainloop = self.make_mainloop(smem, stages)
        self.terms = [StagedChannels.allocate(smem, self.tiling.columns) if x else None for x in present]
        self.has_terms = any(present)
        self.shifts = Int32(smem.allocate(4 * TILE_M, byte_alignment=4).toint()) if self.centred else None
        self.schedule.allocate(smem)
        self.terms_ready, self.shifts_ready = (Barriers(smem, 1, 1, every_lane=True) for _ in range(2))
        self.terms_empty, self.shifts_empty = (
            Barriers(smem, 1, n, every_lane=True) for n in (STRIPS, self.measuring_warps)
        )
        self.barriers = [self.terms_ready, self.terms_empty, self.shifts_ready, self.shifts_empty]
        self.barriers.append(self.schedule.published)
        if self.has_epilogue:
            self.epilogue = self.make_epilogue(self.config, self.arguments.tensors, self.columns, smem)
            self.barriers += self.output.allocate_barriers(smem)

    def start(self, loading_warp: int) -> None:
        """Before the CTA's first barrier."""
        when(self.warp == loading_warp, self.schedule.start)
        if self.has_epilogue:
            self.epilogue.stage_parameters()

    def tiles_in_row(self) -> Int32:
        return self.arguments.grid.columns

    def in_layer(self, tile: Int32, action: Callable[[Layer, Int32], None]) -> None:
        """The layers' tiles are numbered on. `action` takes the one that has this tile, and its first column there."""
        columns = self.gemm.result_columns
        if len(self.layers) == 1:
            action(self.layers[0], tile * columns)
            return
        for layer in self.layers:
            when((tile >= 0) & (tile * columns < layer.width), partial(action, layer, tile * columns))
            tile -= ptx.divide(layer.width + (columns - 1), columns)[0]

    # The producer warps

    @cute.jit
    def stage_ahead(self, producer: Int32) -> None:
        """For the producer warps but the first, which loads."""
        if producer == 1:
            if const_expr(self.has_terms):
                self.schedule.for_each_tile(self.stage_terms)
        elif producer == 2:
            if const_expr(self.centred):
                self.schedule.for_each_tile(self.sample_shifts)

    def _ahead(self, cell: Int32) -> Ahead:
        """Cells are drawn in order, so some cluster will take this one next."""
        if not self.tiling.prefetches:
            return Ahead()
        following = cell + self.schedule.teams
        (row, tile), (reads_a, reads_b) = self.schedule.coord_of(following), self.schedule.first_to_read(following)
        return Ahead(
            ptx.select(reads_a, row, -1, Int32), ptx.select(reads_b, tile * self.gemm.result_columns, -1, Int32)
        )

    def load(self, number: Int32, cell: Int32) -> None:
        row, tile = self.schedule.coord_of(cell)
        self.in_layer(tile, partial(self.load_tile, number, row, self._ahead(cell)))

    def stage_terms(self, number: Int32) -> None:
        def stage(layer: Layer, first: Int32) -> None:
            columns = self.gemm.result_columns
            for half, terms in enumerate(layer.terms):
                for source, staged in zip(terms, self.terms, strict=True):
                    if staged is not None:
                        StagedChannels(staged.address, columns, columns).nth(half).stage_stretch(source, first)

        self.terms_empty.wait_for_previous(number)
        self.in_layer(self.schedule.coord(number).column, stage)
        self.terms_ready.arrive(number)

    def sample_shifts(self, number: Int32) -> None:
        assert self.lazy is not None
        mX, lane, first = self.lazy.x, tiles.lane_index(), self.schedule.coord(number).row
        shifts = []
        for done in range(0, TILE_M, 32):
            row = first + done + lane
            start = Int64(mX.iterator.toint()) + 2 * Int64(row) * mX.stride[0]
            shifts.append(sample_shift(start, Int32(mX.shape[1]), row < mX.shape[0], mX.element_type))
        self.shifts_empty.wait_for_previous(number)
        for index, shift in enumerate(shifts):
            ptx.store("shared", self.shifts + 4 * (32 * index + lane), [shift])
        self.shifts_ready.arrive(number)

    # For the warps that measure the rows, and those that finish the product

    def column_scales(self, number: Int32) -> Any:
        self.terms_ready.wait(number)
        return self.terms[0]

    def lazy_norms(self, number: Int32, strips: Sequence[Int32]) -> list[LazyNorm]:
        assert self.lazy is not None and self.config.lazy is not None
        shifts: list[list[Int32] | None] = [None] * len(strips)
        if self.shifts is not None:
            self.shifts_ready.wait(number)
            shifts = [[ptx.load("shared", self.shifts + 4 * row, Int32, 1)[0] for row in own_rows(x)] for x in strips]
            self.shifts_empty.arrive(number)
        mX, ragged = self.lazy.x, self.config.lazy.ragged_k
        return [LazyNorm(mX.element_type, Int32(mX.shape[1]), x, self.lazy.eps, ragged=ragged) for x in shifts]

    def save(self, whole: RowStatistics, coord: TileCoord, strip: Int32) -> None:
        assert self.lazy is not None
        rows = [coord.row + row for row in own_rows(strip)]
        statistics.save(self.lazy.statistics, rows, whole, (coord.column == 0) & (tiles.lane_index() & 3 == 0))

    def finish(
        self, number: Int32, product: Source, shifted: RowStatistics | None, coord: TileCoord, strip: Int32
    ) -> None:
        def result(j: int) -> Fragment:
            terms = [None if staged is None else staged(j) for staged in self.terms]
            return apply_lazily(product(j), shifted, *terms)

        if self.has_terms:
            self.terms_ready.wait(number)
        if self.has_epilogue:
            count = self.tiling.columns // FRAGMENT_COLUMNS
            self.output.put(number, strip, map(result, ptx.paced(range(count), 2 if self.has_terms else count, count)))
        else:
            self.output.store(self.warp, result, coord.row + strip * WARP_ROWS, partial(self.in_layer, coord.column))
        if self.has_terms:
            self.terms_empty.arrive(number)
