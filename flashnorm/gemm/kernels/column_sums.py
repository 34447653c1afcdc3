"""Sums A's columns while its tiles pass through shared memory. In a backward, that is a bias's gradient.

The CTAs that share a row of tiles read the same A, and take its steps in turn.
"""

import operator
from collections.abc import Iterable

from cutlass import Float32, Int32, cute

from flashnorm.device import ptx
from flashnorm.device.affine import trade
from flashnorm.device.control import rarely
from flashnorm.device.fragments import across_lanes
from flashnorm.device.tiles import Tile, lane_index
from flashnorm.device.vectors import address_of
from flashnorm.gemm.kernels.config import TILE_K, TILE_M
from flashnorm.gemm.kernels.schedule import TileCoord

VECTORS = TILE_K // 8  # in a row of a stage


class ColumnSums:
    """For one tile. `partials` is fp32 [row of tiles, steps * TILE_K], and a row has `tiles` tiles."""

    def __init__(self, partials: cute.Tensor, coord: TileCoord, tiles: Int32 | int, vectors: Iterable[Int32]) -> None:
        """`vectors` are this warp's."""
        self.partials, self.coord, self.tiles, self.vectors = partials, coord, tiles, vectors

    def __call__(self, step: Int32, stage: Tile) -> None:
        def add() -> None:
            for vector in self.vectors:
                self._add(step, stage, vector)

        rarely(ptx.divide(step, self.tiles)[1] == self.coord.column, add)

    def _add(self, step: Int32, stage: Tile, vector: Int32) -> None:
        lane = ptx.fresh("laneid")
        start, sums = stage.address + lane * (2 * TILE_K) + ((vector ^ (lane & 7)) << 4), list[Float32]()
        for row in ptx.paced(range(0, TILE_M, 32), every=2, total=4):
            words = ptx.load("shared", start + row * (2 * TILE_K), Int32, 4)
            values = [x for word in words for x in ptx.unpack(word, stage.dtype)]
            sums = [a + b for a, b in zip(sums, values, strict=True)] if sums else values
        total = across_lanes(trade(trade(trade(sums, 16), 8), 4), 4, operator.add)
        row, column = ptx.divide(self.coord.row, TILE_M)[0], step * TILE_K + vector * 8 + (lane >> 2)
        ptx.store("global", address_of(self.partials, row, column), total, lane_index() & 3 == 0)
