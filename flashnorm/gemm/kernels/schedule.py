"""Which tiles a CTA computes. The grid is persistent, and its clusters take turns."""

from collections.abc import Callable
from typing import NamedTuple

import cutlass
from cutlass import Int32, cute

from flashnorm.device import ptx
from flashnorm.device.control import Invariant
from flashnorm.gemm.kernels.config import TILE_M, Grid, Tiling


def launch_shape(grid: Grid, tiling: Tiling, warps: int) -> dict[str, object]:
    cluster = (tiling.cluster, 1, 1) if tiling.cluster > 1 else None
    ctas = (grid.clusters * tiling.cluster, 1, 1)
    return {"grid": ctas, "block": (32 * warps, 1, 1), "cluster": cluster, "min_blocks_per_mp": 1}


class TileCoord(NamedTuple):
    row: Int32  # the tile's first, which may be past the last
    column: Int32  # the tile's number


class Schedule(Invariant):
    def __init__(self, grid: Grid, tiling: Tiling) -> None:
        self.grid, self.tiling = grid, tiling

    def first_cell(self) -> tuple[Int32, Int32]:
        """And the CTA's rank in its cluster."""
        return ptx.divide(cute.arch.block_idx()[0], self.tiling.cluster)

    def count(self) -> Int32:
        grid = self.grid
        return ptx.divide(grid.rows * grid.columns - self.first_cell()[0] + grid.clusters - 1, grid.clusters)[0]

    def coord(self, number: Int32) -> TileCoord:
        grid, (first, rank) = self.grid, self.first_cell()
        band, rest = ptx.divide(first + number * grid.clusters, grid.band * grid.columns)
        height = Int32(cutlass.min(grid.band, grid.rows - band * grid.band))
        column, row = ptx.divide(rest, Int32(cutlass.max(height, 1)))
        row += band * grid.band
        if self.tiling.spans_row:
            return TileCoord(row * TILE_M, rank)
        return TileCoord((row * self.tiling.cluster + rank) * TILE_M, column)

    @cute.jit
    def for_each_tile(self, action: cutlass.Constexpr[Callable[[Int32], None]]) -> None:
        for number in cutlass.range(self.count(), unroll=1):
            action(number)
