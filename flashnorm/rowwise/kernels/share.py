"""A thread's share of a head's channels, in the layout of `config.py`."""

import operator
from collections.abc import Callable

from cutlass import Boolean, Float32, Int32

from flashnorm.device import ptx, rope
from flashnorm.device.config import Tables
from flashnorm.device.control import Invariant
from flashnorm.device.fragments import Fragment, Source, across_lanes, elementwise
from flashnorm.device.norm import RowNorm, RowStatistics
from flashnorm.device.vectors import Vector
from flashnorm.rowwise.kernels.config import Config


class RowShare(Invariant):
    """With RoPE, fragments 2u and 2u + 1 are the vectors of the thread's unit u."""

    def __init__(self, config: Config, thread: Int32) -> None:
        self.config, self.layout, self.thread = config, config.layout, thread
        self.lane, self.fragments = ptx.divide(thread, self.layout.lanes)[1], range(self.layout.fragments)
        self.works = Boolean(True)

    def _unit_start(self, j: int) -> Int32:
        """In pairs of channels."""
        return (self.lane + j // 2 * self.layout.lanes) * self.layout.vector

    def column(self, j: int) -> Int32:
        start, rotating, half = self._unit_start(j), self.config.rope, self.config.head_dim // 2
        if rotating is None:
            return (self.lane + j * self.layout.lanes) * self.layout.vector
        if rotating.interleaved or rotating.half == half:
            return start + j % 2 * half
        return start + ptx.select(start < rotating.half, j % 2 * rotating.half, half if j % 2 else rotating.half, Int32)

    def fits(self, j: int) -> Boolean | bool:
        """Whether the fragment lies within a head."""
        unit = 1 if self.config.rope is None else 2
        before, count = j // unit * self.layout.lanes, self.config.head_dim // (unit * self.layout.vector)
        return before + self.layout.lanes <= count or self.lane < count - before

    def has(self, j: int) -> Boolean:
        return self.works & self.fits(j)

    def head_total(self, values: list[Float32]) -> list[Float32]:
        return across_lanes(values, self.layout.lanes, operator.add)

    def source(self, loaded: list[Vector]) -> Source:
        if len(loaded) * self.layout.vector <= 16:
            return [[vector.values()] for vector in loaded].__getitem__
        # Unpacked anew for each walk, or a long row would spill.
        return lambda j: [loaded[j]._replace(words=list(map(ptx.opaque, loaded[j].words))).values()]

    def moments(self, norm: RowNorm, x: Source) -> RowStatistics:
        def drop_padding(j: int, fragment: Fragment) -> Fragment:
            return elementwise(lambda value: ptx.select(self.has(j), value, 0.0), fragment)

        return norm.statistics(x, drop_padding=drop_padding if self.layout.padded else None)

    def rotation_by(
        self, tables: Tables, batch: Int32, row: Int32, wanted: Boolean
    ) -> Callable[[Source, bool], Source]:
        """Starts loading a row of the tables. The result rotates a source, forwards or, given True, backwards."""
        rotating, vector = self.config.rope, self.layout.vector
        if rotating is None:
            return lambda x, _: x
        partial = 2 * rotating.half < self.config.head_dim

        def fetch(j: int) -> tuple[rope.AngleRow, list[Vector], Boolean]:
            pair = self.column(j) >> 1 if rotating.interleaved else self._unit_start(j)
            count, rotates = vector // 2 if rotating.interleaved else vector, pair < rotating.half
            table = rope.AngleRow(rotating, tables, batch, row, pair)
            return table, table.load(0, count, wanted & rotates & self.has(j)), rotates

        angles = {j: fetch(j) for j in self.fragments[:: 1 if rotating.interleaved else 2]}

        def rotate(x: Source, backward: bool) -> Source:
            fragments = []
            for j, (table, loaded, rotates) in angles.items():
                cos_and_sin = table.angles(loaded)
                before = [x(j)[0]] if rotating.interleaved else [x(j)[0], x(j + 1)[0]]
                if rotating.interleaved:
                    after = [rope.rotate_neighbours(before[0], cos_and_sin, backward)]
                else:
                    after = rope.rotate_halves(before[0], before[1], cos_and_sin, backward)
                if partial:
                    after = elementwise(lambda new, old, rotates=rotates: ptx.select(rotates, new, old), after, before)
                fragments += [[values] for values in after]
            return fragments.__getitem__

        return rotate
