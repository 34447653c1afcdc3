"""The interface of an epilogue, and how a tile reaches one.

The tile is rounded into shared memory. Epilogue warps take it from there in strips, in turn, while the next tile is
multiplied. `use` counts a CTA's strips.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, cute

from flashnorm.device import ptx, tiles
from flashnorm.device.barriers import Barriers
from flashnorm.device.control import Invariant
from flashnorm.device.dtypes import DSL_DTYPES
from flashnorm.device.fragments import Fragment
from flashnorm.device.norm import Peers
from flashnorm.device.tiles import WARP_ROWS, Tile
from flashnorm.gemm.kernels import strips
from flashnorm.gemm.kernels.config import EPILOGUE_WARPS, STRIPS, TILE_M, Config, Gemm
from flashnorm.gemm.kernels.schedule import Schedule, TileCoord
from flashnorm.gemm.kernels.strips import Columns, Packed, Position


class Strip(NamedTuple):
    own: Position
    next: Position  # of the warp's next strip, whose rows may not exist
    peers: Peers | None
    wait: Callable[[], None]
    read: Callable[[int, Int32], Packed]  # the product, between `wait` and `release`
    write: Callable[[int, Packed], None]  # over the lane's own part of it
    release: Callable[[], None]


class Epilogue(Invariant):
    """A subclass finishes strips in `run`. Its constructor may allocate shared memory, and emits no instruction."""

    def __init__(self, config: Config, tensors: Any, columns: Columns, smem: cutlass.memory.SmemAllocator) -> None:
        """`columns` are those of the CTA's first tile."""
        self.options, self.tensors, self.columns = config.options, tensors, columns
        self.dtype, self.fragments = DSL_DTYPES[config.gemm.dtype], columns.fragments

    def stage_parameters(self) -> None:
        """For a CTA's first 256 threads or more, before any strip."""

    def start(self, first: Position) -> None:
        """Before a warp's first strip."""

    def run(self, strip: Strip) -> None:
        raise NotImplementedError

    def finish_tile(self, part: Int32) -> None:
        """After a warp's last strip of a tile. `part` numbers those strips, the same whichever CTA has the tile."""


class StagedTile(Invariant):
    """On Blackwell, where a warp finishes the strip that it has staged itself."""

    def __init__(self, gemm: Gemm, smem: cutlass.memory.SmemAllocator) -> None:
        self.tile = Tile.allocate(smem, TILE_M, gemm.tiling.columns, DSL_DTYPES[gemm.dtype])

    def allocate_barriers(self, smem: cutlass.memory.SmemAllocator) -> list[Barriers]:
        return []

    def put(self, number: Int32, strip: Int32, fragments: Iterable[Fragment]) -> None:
        rows = self.tile.warp_rows(strip)
        for j, fragment in enumerate(fragments):
            rows.put(j, tiles.pack_fragment(fragment, rows.dtype))

    def release(self, use: Int32) -> None:
        cute.arch.sync_warp()


class HandedOverTile(StagedTile):
    """On Hopper, where the warps that multiply stage it."""

    def allocate_barriers(self, smem: cutlass.memory.SmemAllocator) -> list[Barriers]:
        # A barrier must always serve the same warp: one that skipped a phase could mistake it for its own.
        self.staged = Barriers(smem, STRIPS * EPILOGUE_WARPS["sm90"], 1, every_lane=True)
        self.taken = Barriers(smem, STRIPS, 1, every_lane=True)
        return [self.staged, self.taken]

    def put(self, number: Int32, strip: Int32, fragments: Iterable[Fragment]) -> None:
        use = number * STRIPS + strip
        self.taken.wait_for_previous(use)
        super().put(number, strip, fragments)
        self.staged.arrive(use)

    def wait(self, use: Int32) -> None:
        self.staged.wait(use)

    def release(self, use: Int32) -> None:
        self.taken.arrive(use)


class StripWalk(Invariant):
    """An epilogue warp's way through its CTA's tiles."""

    def __init__(
        self,
        config: Config,
        epilogue: Epilogue,
        schedule: Schedule,
        staged: StagedTile,
        wait: Callable[[Int32], None],
        peers: Callable[[Int32, Int32], Peers | None] = lambda use, row: None,
    ) -> None:
        self.config, self.epilogue, self.schedule, self.staged = config, epilogue, schedule, staged
        self.wait, self.peers, self.warps = wait, peers, EPILOGUE_WARPS[config.gemm.generation]

    def _position(self, coord: TileCoord, strip: Int32) -> Position:
        columns = Columns(self.config.width, self.config.gemm.result_columns, coord.column)
        return Position(coord.row + strip * WARP_ROWS, columns)

    def _strip(self, use: Int32, coord: TileCoord, following: TileCoord) -> Strip:
        index, tile = ptx.divide(use, STRIPS)[1], self.staged.tile
        stays, beyond = index + self.warps < STRIPS, following._replace(row=following.row - TILE_M)
        later = TileCoord(*[ptx.select(stays, own, other, Int32) for own, other in zip(coord, beyond, strict=True)])
        return Strip(
            own := self._position(coord, index),
            self._position(later, index + self.warps),
            self.peers(use, own.row),
            wait=lambda: self.wait(use),
            read=lambda j, zero: strips.read_staged(tile, index, j, zero),
            write=lambda j, words: strips.write_staged(tile, index, j, words),
            release=lambda: self.staged.release(use),
        )

    @cute.jit
    def run(self, warp: Int32) -> None:
        use, cell = Int32(warp), Int32(self.schedule.first_cell)
        self.epilogue.start(self._position(self.schedule.coord_of(cell), use))
        while cell < self.schedule.cells:
            number = ptx.divide(use, STRIPS)[0]
            following = self.schedule.wait_for_cell(number + 1)
            while use < (number + 1) * STRIPS:
                self.epilogue.run(self._strip(use, self.schedule.coord_of(cell), self.schedule.coord_of(following)))
                use += self.warps
            self._finish_tile(use - self.warps, cell)
            cell = following

    def _finish_tile(self, last_use: Int32, cell: Int32) -> None:
        residue = ptx.divide(ptx.divide(last_use, STRIPS)[1], self.warps)[1]
        self.epilogue.finish_tile(ptx.divide(self.schedule.coord_of(cell).row, TILE_M)[0] * self.warps + residue)
