"""TMA loads of one head's rows into a `Tile`, starting at any row."""

from typing import Protocol

from cutlass import Int32, cute
from cutlass.cute.nvgpu import cpasync

from flashnorm.device.tiles import Tile

Descriptor = tuple[cute.CopyAtom, cute.Tensor]


class Box(Protocol):
    rows: int
    columns: int

    def tensor(self) -> cute.Tensor: ...


def describe(tensor: cute.Tensor, rows: int) -> Descriptor:
    """On the host, for a (row, channel, head, batch) tensor. Rows past its end arrive as zeros."""
    columns = tensor.shape[1]
    like = Tile(0, rows, columns, tensor.element_type)
    layout = cute.make_composed_layout(like.swizzle(), 0, like.layout(rows, columns))
    atom, coordinates = cpasync.make_tiled_tma_atom(cpasync.CopyBulkTensorTileG2SOp(), tensor, layout, (rows, columns))
    return atom, coordinates


def partition(
    source: Descriptor, tile: Box, batch: Int32, head: Int32, row: Int32, column: Int32 | int = 0
) -> tuple[cute.Tensor, ...]:
    atom, coordinates = source
    from_row = cute.domain_offset((row, column), coordinates[None, None, head, batch])
    box = cute.local_tile(from_row, (tile.rows, tile.columns), (0, 0))
    whole = [cute.group_modes(tensor, 0, 2) for tensor in (tile.tensor(), box)]
    return tuple(cpasync.tma_partition(atom, 0, cute.make_layout(1), *whole))


def load(source: Descriptor, tile: Tile, batch: Int32, head: Int32, row: Int32, barrier: cute.Pointer) -> None:
    """For a whole warp. `tile.size` bytes complete on the barrier."""
    destination, box = partition(source, tile, batch, head, row)
    cute.copy(source[0], box, destination, tma_bar_ptr=barrier)


def prefetch(source: Descriptor, tile: Tile, batch: Int32, head: Int32, row: Int32) -> None:
    """Brings what `load` would read into L2."""
    cute.prefetch(source[0], partition(source, tile, batch, head, row)[1])
