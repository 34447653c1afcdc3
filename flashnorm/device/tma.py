"""TMA copies between a `Tile` and a matrix, or one head's rows, starting anywhere."""

from typing import Protocol

from cutlass import Int16, Int32, cute
from cutlass.cute.nvgpu import cpasync

from flashnorm.device.tiles import Tile

Descriptor = tuple[cute.CopyAtom, cute.Tensor]
Corner = tuple[Int32 | int, ...]  # a box's first row and column, then any head and batch


class Box(Protocol):
    rows: int
    columns: int

    def tensor(self) -> cute.Tensor: ...


def with_run_time_width(tensor: cute.Tensor) -> cute.Tensor:
    """CuTe would cut a box down to a width that it knows at compile time."""
    shape = (tensor.shape[0], Int32(tensor.shape[1]), *tensor.shape[2:])
    return cute.make_tensor(tensor.iterator, cute.make_layout(shape, stride=tensor.stride))


def describe(
    tensor: cute.Tensor, rows: int, columns: int | None = None, operation: cute.atom.CopyOp | None = None
) -> Descriptor:
    """On the host, for a matrix or a (row, channel, head, batch) tensor; by default, for loads of whole rows. What
    lies past its edge arrives as zeros, or is not stored."""
    columns = columns or tensor.shape[1]
    if isinstance(tensor.shape[1], int) and tensor.shape[1] < columns:
        tensor = with_run_time_width(tensor)
    like = Tile(0, rows, columns, tensor.element_type)
    layout = cute.make_composed_layout(like.swizzle(), 0, like.layout(rows, columns))
    operation = operation or cpasync.CopyBulkTensorTileG2SOp()
    atom, coordinates = cpasync.make_tiled_tma_atom(operation, tensor, layout, (rows, columns))
    return atom, coordinates


def partition(described: Descriptor, tile: Box, corner: Corner) -> tuple[cute.Tensor, ...]:
    atom, coordinates = described
    from_corner = cute.domain_offset(corner[:2], coordinates[None, None, *corner[2:]])
    box = cute.local_tile(from_corner, (tile.rows, tile.columns), (0, 0))
    whole = [cute.group_modes(tensor, 0, 2) for tensor in (tile.tensor(), box)]
    return tuple(cpasync.tma_partition(atom, 0, cute.make_layout(1), *whole))


def load_at(source: Descriptor, tile: Tile, corner: Corner, barrier: cute.Pointer, ctas: int = 1) -> None:
    """For a whole warp. `tile.size` bytes complete on the barrier, in this CTA or in all `ctas` of the cluster."""
    destination, box = partition(source, tile, corner)
    multicast = {"mcast_mask": Int16((1 << ctas) - 1)} if ctas > 1 else {}
    cute.copy(source[0], box, destination, tma_bar_ptr=barrier, **multicast)


def store_at(destination: Descriptor, tile: Box, corner: Corner) -> None:
    """For a whole warp. It joins the next bulk group."""
    cute.copy(destination[0], *partition(destination, tile, corner))


def prefetch_at(source: Descriptor, tile: Tile, corner: Corner) -> None:
    """Brings what `load_at` would read into L2."""
    cute.prefetch(source[0], partition(source, tile, corner)[1])


def load(source: Descriptor, tile: Tile, batch: Int32, head: Int32, row: Int32, barrier: cute.Pointer) -> None:
    load_at(source, tile, (row, 0, head, batch), barrier)


def prefetch(source: Descriptor, tile: Tile, batch: Int32, head: Int32, row: Int32) -> None:
    prefetch_at(source, tile, (row, 0, head, batch))
