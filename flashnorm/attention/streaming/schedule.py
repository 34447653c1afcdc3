"""From a number to a tile of some sequence and head, with no pass over the lengths beforehand."""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64

from flashnorm.device import ptx
from flashnorm.device.jagged import Sequences
from flashnorm.device.ptx import divide


class Place(NamedTuple):
    sequence: Int32
    head: Int32
    tile: Int32
    exists: Boolean


class Order(NamedTuple):
    """The work is a table. A column is a head, of one sequence if they are dense, and a slot holds a tile of it.

    Packed sequence s has the slots from `start // rows + s` on, of which the last may stay empty. The table is walked
    in sections of neighbouring columns, `band` slots at a time, so that CTAs share what they read. The last section
    takes all columns from `lead` on: walked from its longest tiles to its shortest, it lets the CTAs finish together.
    """

    columns: Int32
    slots: Int32
    section: Int32
    lead: Int32
    band: Int32

    @classmethod
    def stand_in(cls) -> "Order":
        return cls(*(Int32(0) for _ in cls._fields))

    def place(self, number: Int32, sequences: Sequences, heads: Int32, rows: int, *, backwards: bool) -> Place:
        """For a whole warp."""
        leading = number < self.lead * self.slots
        width = ptx.select(leading, self.section, self.columns - self.lead, Int32)
        first = ptx.select(leading, 0, self.lead, Int32)
        section, rest = divide(number - first * self.slots, width * self.slots)
        band, rest = divide(rest, width * self.band)
        column, slot = divide(rest, Int32(cutlass.min(self.band, self.slots - band * self.band)))
        slot += band * self.band
        slot, column = self.slots - 1 - slot if backwards else slot, first + section * width + column
        if sequences.boundaries is None:
            return Place(*divide(column, heads), slot, Boolean(True))
        index = Int32(cutlass.min(sequences.locate(Int64(slot + 1) * rows - 1, rows), sequences.count - 1))
        span = sequences.span(index)
        tile = slot - divide(span.start, rows)[0] - index
        return Place(index, column, tile, (tile >= 0) & (tile < divide(span.length + (rows - 1), rows)[0]))
