"""Rotary embedding. Its backward is the same rotation, the other way."""

from collections.abc import Iterator
from typing import NamedTuple

from cutlass import Float32, Int32, Int64, cute

from flashnorm.device import ptx
from flashnorm.device.dtypes import stand_in_rows
from flashnorm.device.pieces import Piece, Source
from flashnorm.device.tiles import PIECE_COLUMNS, lane_index, thread_rows
from flashnorm.device.vectors import Vector
from flashnorm.spec import RopeVariant

Values = list[Float32]


def turn_halves(first: Values, second: Values, angles: list[Values], backward: bool) -> list[Values]:
    """Value i of `first` pairs with value i of `second`. `angles` are the cosines and the sines."""
    cos, sin = angles
    pairs = list(zip(first, second, cos, [-s for s in sin] if backward else sin, strict=True))
    return [[ptx.fma(a, c, -(b * s)) for a, b, c, s in pairs], [ptx.fma(b, c, a * s) for a, b, c, s in pairs]]


def turn_neighbours(values: Values, angles: list[Values], backward: bool) -> Values:
    return [x for pair in zip(*turn_halves(values[::2], values[1::2], angles, backward), strict=True) for x in pair]


class Tables(NamedTuple):
    """[row, pair] or [batch, row, pair]."""

    cos: cute.Tensor | None
    sin: cute.Tensor | None

    @classmethod
    def stand_in(cls, rope: RopeVariant | None) -> "Tables":
        if rope is None:
            return cls(None, None)
        return cls(*(stand_in_rows(dtype, 2 + rope.batched, rope.half) for dtype in (rope.cos_dtype, rope.sin_dtype)))

    def row(self, batch: Int32, row: Int32, pair: Int32) -> list[tuple[Int64, ptx.DType]]:
        """Where cos and sin of a row begin, from `pair` on."""
        places = []
        for table in self:
            assert table is not None
            *batch_stride, row_stride, _ = table.stride
            offset = Int64(row) * row_stride + Int64(pair) + (Int64(batch) * batch_stride[0] if batch_stride else 0)
            places.append(
                (Int64(table.iterator.toint()) + offset * (table.element_type.width // 8), table.element_type)
            )
        return places


class TileRotation:
    """For a warp's 16 rows in the MMA's layout, where whole pieces must turn. Rows from `count` on turn to 0."""

    def __init__(self, rope: RopeVariant, tables: Tables, batch: Int32, first: Int32, count: Int32) -> None:
        self.rope, self.tables, self.batch, self.first, self.count = rope, tables, batch, first, count
        self.before_norm = rope.before_norm

    def turn(self, source: Source, pieces: int, *, backward: bool = False) -> Iterator[tuple[int, Piece]]:
        """A piece is read before it is yielded, and never after, so it may be overwritten."""
        run = 1 if self.rope.interleaved else 2  # neighbouring pairs that a lane holds
        in_quad = (ptx.opaque(lane_index()) & 3) * run
        rows = [(self.tables.row(self.batch, self.first + row, in_quad), row < self.count) for row in thread_rows()]

        def angles(row: int, j: int) -> list[Values]:
            places, exists = rows[row]
            starts = [(2 * j + i) * 4 * run for i in (0, 1)]
            return [
                [x for at in starts for x in Vector.load(start + at * dtype.width // 8, dtype, run, exists).values()]
                for start, dtype in places
            ]

        turning = 2 * self.rope.half // PIECE_COLUMNS
        if self.rope.interleaved:
            for j in range(turning):
                yield j, [turn_neighbours(x, angles(row, j), backward) for row, x in enumerate(source(j))]
        else:
            for j in range(turning // 2):
                halves = enumerate(zip(source(j), source(j + turning // 2), strict=True))
                turned = [turn_halves(a, b, angles(row, j), backward) for row, (a, b) in halves]
                yield j, [first for first, _ in turned]
                yield j + turning // 2, [second for _, second in turned]
        for j in range(turning, pieces):
            yield j, source(j)
