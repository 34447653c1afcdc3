"""Rotary embedding. Its backward is the same rotation, the other way."""

from collections.abc import Iterator

from cutlass import Boolean, Float32, Int32, Int64

from flashnorm.device import ptx
from flashnorm.device.config import RopeConfig, Tables
from flashnorm.device.fragments import Fragment, Source
from flashnorm.device.tiles import FRAGMENT_COLUMNS, lane_index, thread_rows
from flashnorm.device.vectors import Vector

Values = list[Float32]


def rotate_halves(first: Values, second: Values, angles: list[Values], backward: bool) -> list[Values]:
    """Value i of `first` pairs with value i of `second`. `angles` are the cosines and the sines: for both, or for
    `first` and then for `second`."""
    cosines, sines = (angles[0], angles[-2]), (angles[1], angles[-1])
    if backward:
        sines = [-s for s in sines[1]], [-s for s in sines[0]]
    return [
        [ptx.fma(a, c, -(b * s)) for a, b, c, s in zip(first, second, cosines[0], sines[0], strict=True)],
        [ptx.fma(b, c, a * s) for a, b, c, s in zip(first, second, cosines[1], sines[1], strict=True)],
    ]


def rotate_neighbours(values: Values, angles: list[Values], backward: bool) -> Values:
    return [x for pair in zip(*rotate_halves(values[::2], values[1::2], angles, backward), strict=True) for x in pair]


class AngleRow:
    """A row of the tables, from one pair on."""

    def __init__(self, rope: RopeConfig, tables: Tables, batch: Int32, row: Int32, pair: Int32) -> None:
        self.rope, self.starts = rope, []
        self.step = 2 if rope.per_channel and rope.interleaved else 1  # columns for each pair
        for table in tables:
            assert table is not None
            *batch_stride, row_stride, _ = table.stride
            offset = Int64(row) * row_stride + Int64(pair * self.step)
            offset += Int64(batch) * batch_stride[0] if batch_stride else 0
            dtype = table.element_type
            self.starts.append((Int64(table.iterator.toint()) + offset * (dtype.width // 8), dtype))

    def load(self, pair: int, count: int, wanted: Boolean) -> list[Vector]:
        """For `count` pairs, from so many after the first."""
        halves = (0, self.rope.half) if self.rope.per_channel and not self.rope.interleaved else (0,)
        return [
            Vector.load(start + (pair * self.step + half) * dtype.width // 8, dtype, count * self.step, wanted)
            for half in halves
            for start, dtype in self.starts
        ]

    def angles(self, loaded: list[Vector]) -> list[Values]:
        """As `rotate_halves` takes them."""
        return [vector.values()[first :: self.step] for first in range(self.step) for vector in loaded]


class TileRotation:
    """For a warp's 16 rows in the MMA's layout, where whole fragments must rotate. Rows from `count` on become 0."""

    def __init__(self, rope: RopeConfig, tables: Tables, batch: Int32, first: Int32, count: Int32) -> None:
        self.rope, self.tables, self.batch, self.first, self.count = rope, tables, batch, first, count
        self.before_norm = rope.before_norm

    def rotate(self, source: Source, fragments: int, *, backward: bool = False) -> Iterator[tuple[int, Fragment]]:
        """A fragment is read before it is yielded, and never after, so it may be overwritten."""
        run = 1 if self.rope.interleaved else 2  # neighbouring pairs that a lane holds
        in_quad = (ptx.opaque(lane_index()) & 3) * run
        rows = [
            (AngleRow(self.rope, self.tables, self.batch, self.first + row, in_quad), row < self.count)
            for row in thread_rows()
        ]

        def angles(row: int, j: int) -> list[Values]:
            table, exists = rows[row]
            left, right = [table.angles(table.load((2 * j + i) * 4 * run, run, exists)) for i in (0, 1)]
            return [a + b for a, b in zip(left, right, strict=True)]

        rotating = 2 * self.rope.half // FRAGMENT_COLUMNS
        if self.rope.interleaved:
            for j in range(rotating):
                yield j, [rotate_neighbours(x, angles(row, j), backward) for row, x in enumerate(source(j))]
        else:
            for j in range(rotating // 2):
                halves = enumerate(zip(source(j), source(j + rotating // 2), strict=True))
                rotated = [rotate_halves(a, b, angles(row, j), backward) for row, (a, b) in halves]
                yield j, [first for first, _ in rotated]
                yield j + rotating // 2, [second for _, second in rotated]
        for j in range(rotating, fragments):
            yield j, source(j)
