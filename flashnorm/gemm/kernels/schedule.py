"""Which tiles a CTA computes.

The grid is persistent. A team starts on the cell of its own number, and draws the rest from a counter. So if another
kernel holds some SMs, the teams that run do the work of those that must wait.

A team is one cluster, or in `team.py` several. Its first CTA draws a cell ahead, and posts it in global memory. Each
CTA's loading warp reads it there, and publishes it to the CTA's other warps. Neither ring needs a barrier to free an
entry: the pipeline's stages and the exchange keep all readers within ten cells.
"""

from collections.abc import Callable
from typing import NamedTuple

import cutlass
from cutlass import Int32, Int64, cute

from flashnorm.device import ptx
from flashnorm.device.barriers import Barriers
from flashnorm.device.control import Invariant
from flashnorm.device.records import SharedInt
from flashnorm.device.tiles import lane_index
from flashnorm.gemm.kernels.config import QUEUE_WORDS, TILE_M, Grid, Tiling

_RING = 16  # entries; in the queue's first row, the counter follows them


def launch_shape(grid: Grid, tiling: Tiling, warps: int) -> dict[str, object]:
    cluster = (tiling.cluster, 1, 1) if tiling.cluster > 1 else None
    ctas = (grid.clusters * tiling.cluster, 1, 1)
    return {"grid": ctas, "block": (32 * warps, 1, 1), "cluster": cluster, "min_blocks_per_mp": 1}


class TileCoord(NamedTuple):
    row: Int32  # the tile's first, which may be past the last
    column: Int32  # the tile's number


class Schedule(Invariant):
    """`number` counts the CTA's tiles."""

    cells: Int32

    def __init__(self, grid: Grid, tiling: Tiling) -> None:
        self.grid, self.tiling = grid, tiling
        self.cluster, self.rank = ptx.divide(cute.arch.block_idx()[0], tiling.cluster)
        self.first_cell, self.teams = self.cluster, grid.clusters
        self.leader = self.cluster  # the team's first cluster

    def allocate(self, smem: cutlass.memory.SmemAllocator) -> None:
        self.published = Barriers(smem, _RING, 1, every_lane=True)
        self.ring = Int32(smem.allocate(4 * _RING, byte_alignment=4).toint())

    def first_row(self, row_cell: Int32) -> Int32:
        return (row_cell if self.tiling.spans_row else row_cell * self.tiling.cluster + self.rank) * TILE_M

    def _in_queue(self, cluster: Int32, word: Int32 | int) -> Int64:
        return Int64(self.grid.queue.iterator.toint()) + Int64(4 * (cluster * QUEUE_WORDS + word))

    @staticmethod
    def _tag(number: Int32) -> Int32:
        """An entry's lowest bit flips with each lap, and so tells that it has arrived. Laps start at number 1,
        since the first cell is not posted."""
        return (ptx.divide(number - 1, _RING)[0] & 1) ^ 1

    def _leads(self) -> cutlass.Boolean:
        return (self.cluster == self.leader) & (self.rank == 0) & (lane_index() == 0)

    def counter(self) -> Int64:
        return self._in_queue(Int32(0), _RING)

    def _draw(self, leads: cutlass.Boolean) -> Int32:
        return ptx.fetch_and_increment(self.counter(), leads)

    def _post(self, number: Int32, drawn: Int32, leads: cutlass.Boolean) -> None:
        entry = self._in_queue(self.leader, number & (_RING - 1))
        ptx.store("relaxed.gpu.global", entry, [(drawn + self.teams) << 1 | self._tag(number)], leads)

    def draw_second_cell(self, leads: cutlass.Boolean) -> None:
        """At the start, or an early team would draw its third before a late one had its second."""
        self._post(Int32(1), self._draw(leads), leads)

    def start(self) -> None:
        """For one warp, before the CTA's first barrier, which hides its latency."""
        self.draw_second_cell(self._leads())

    def take_place(self) -> None:
        """For all warps, after that barrier."""

    def publish(self, number: Int32, cell: Int32) -> None:
        SharedInt(self.ring + 4 * (number & (_RING - 1))).write(cell)
        self.published.arrive(number)

    def wait_for_post(self, number: Int32) -> Int32:
        (word,) = ptx.poll(self._in_queue(self.leader, number & (_RING - 1)), 1, self._tag(number))
        cell: Int32 = cute.arch.make_warp_uniform(word >> 1)
        return cell

    def advance(self, number: Int32) -> Int32:
        """Both trips to L2 are under way at once, while the stages are full."""
        drawn = self._draw(self._leads())
        cell = self.wait_for_post(number)
        self.publish(number, cell)
        self._post(number + 1, drawn, self._leads())
        return cell

    @cute.jit
    def produce(self, load: cutlass.Constexpr[Callable[[Int32, Int32], None]]) -> Int32:
        """For the loading warp. `load` takes the number and the cell. Returns how many there were."""
        number, cell = Int32(0), Int32(self.first_cell)
        self.publish(number, cell)
        while cell < self.cells:
            load(number, cell)
            number += 1
            cell = self.advance(number)
        return number

    def coord_of(self, cell: Int32) -> TileCoord:
        raise NotImplementedError

    def coord(self, number: Int32) -> TileCoord:
        return self.coord_of(self.cell(number))

    def cell(self, number: Int32) -> Int32:
        """One that this warp has waited for."""
        return SharedInt(self.ring + 4 * (number & (_RING - 1))).read()

    def wait_for_cell(self, number: Int32) -> Int32:
        self.published.wait(number)
        return self.cell(number)

    @cute.jit
    def for_each_tile(self, action: cutlass.Constexpr[Callable[[Int32], None]]) -> None:
        number = Int32(0)
        cell = self.wait_for_cell(number)
        while cell < self.cells:
            action(number)
            number += 1
            cell = self.wait_for_cell(number)


class TableSchedule(Schedule):
    """Any cluster may take any cell."""

    def __init__(self, grid: Grid, tiling: Tiling) -> None:
        super().__init__(grid, tiling)
        self.cells = grid.rows * grid.columns
        if grid.wanted is not None:
            (wanted,) = ptx.load_or(1, Int64(grid.wanted.iterator.toint()), cute.size(grid.wanted) > 0, Int32)
            self.cells = cute.arch.make_warp_uniform(self.cells * wanted)

    def _in_band(self, cell: Int32) -> tuple[Int32, Int32, Int32]:
        """The band, and the row and column in it."""
        grid = self.grid
        band, rest = ptx.divide(cell, grid.band * grid.columns)
        height = Int32(cutlass.min(grid.band, grid.rows - band * grid.band))
        column, row = ptx.divide(rest, Int32(cutlass.max(height, 1)))
        return band, row, column

    def coord_of(self, cell: Int32) -> TileCoord:
        """A cell past the last has a column that exists too."""
        band, row, column = self._in_band(cell)
        return TileCoord(self.first_row(row + band * self.grid.band), Int32(cutlass.min(column, self.grid.columns - 1)))

    def first_to_read(self, cell: Int32) -> tuple[cutlass.Boolean, cutlass.Boolean]:
        """Whether this CTA would be the first to read the cell's A, and the first in its band to read its B."""
        (_, row, column), exists = self._in_band(cell), cell < self.cells
        return exists & (column == 0), exists & (self.grid.band > 1) & (row == 0) & (self.rank == 0)


class ColumnSchedule(Schedule):
    """A CTA keeps its column, so a cell is given by its row. Here a cluster holds whole rows."""

    def __init__(self, grid: Grid, tiling: Tiling) -> None:
        super().__init__(grid, tiling)
        self.cells, self.column_tile = grid.rows, self.rank if tiling.spans_row else Int32(0)

    def coord_of(self, cell: Int32) -> TileCoord:
        return TileCoord(self.first_row(cell), self.column_tile)
