"""The rows of one of flash-attn's tiles of queries: where they are in global memory, and in shared memory."""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from flashnorm.attention.kernels.extended.config import TILE_ROWS
from flashnorm.device import ptx
from flashnorm.device.tiles import GlobalRows, Tile
from flashnorm.device.vectors import Vector


class Row(NamedTuple):
    batch: Int32
    head: Int32
    row: Int32
    exists: Boolean

    def address(self, tensor: cute.Tensor) -> Int64:
        """`tensor` is (row, channel, head, batch)."""
        return GlobalRows.of(tensor, self.batch, self.head, self.row, Int32(1)).address


class TileRows(NamedTuple):
    """With `heads` above 1, that many heads of a token are neighbouring rows, and `head` counts such groups."""

    block: Int32
    head: Int32
    sequence: Int32
    start: Int32 | None  # of a packed sequence
    length: Int32
    heads: int

    def row(self, index: Int32) -> Row:
        token, in_group = ptx.divide(self.block * TILE_ROWS + index, self.heads)
        head, exists = self.head * self.heads + in_group, token < self.length
        token = Int32(cutlass.min(token, self.length - 1))
        if self.start is None:
            return Row(self.sequence, head, token, exists)
        return Row(Int32(0), head, self.start + token, exists)


def parameter_run(parameter: cute.Tensor, head_dim: int, head: Int32, column: Int32 | int, count: int) -> list[Float32]:
    """Of a weight or a bias, which is flat and holds one head's channels or every head's."""
    first = column if cute.size(parameter) == head_dim else head * head_dim + column
    address = Int64(parameter.iterator.toint()) + Int64(first * (parameter.element_type.width // 8))
    return Vector.load(address, parameter.element_type, count, Boolean(True)).values()


def tile_at(start: cute.Pointer, columns: int, dtype: ptx.DType) -> Tile:
    """flash-attn lays out its tiles of q and of the output as we do."""
    return Tile(Int32(start.toint()), TILE_ROWS, columns, dtype)


def store_run(tile: Tile, row: Int32, column: Int32 | int, values: list[Float32], wanted: Boolean | bool) -> None:
    """Four or eight values, at a multiple of their number."""
    block, within = ptx.divide(Int32(column), tile.block_columns)
    plain = (block * tile.rows + row) * (2 * tile.block_columns) + 2 * within
    swizzled = plain ^ (((plain >> 7) & (tile.block_columns // 8 - 1)) << 4)
    words = [ptx.pack(values[i], values[i + 1], tile.dtype) for i in range(0, len(values), 2)]
    ptx.store("shared", tile.address + swizzled, words, wanted)
