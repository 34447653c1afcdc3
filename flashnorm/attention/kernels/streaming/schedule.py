"""From a number to a tile of some sequence and head, with no pass over the lengths beforehand."""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64

from flashnorm.attention.kernels.streaming.config import Order
from flashnorm.device import ptx
from flashnorm.device.jagged import Sequences
from flashnorm.device.ptx import divide


class TileCoord(NamedTuple):
    sequence: Int32
    head: Int32
    tile: Int32
    exists: Boolean


def locate_tile(
    order: Order, number: Int32, sequences: Sequences, heads: Int32, rows: int, *, backwards: bool
) -> TileCoord:
    """For a whole warp."""
    leading = number < order.lead * order.slots
    width = ptx.select(leading, order.section, order.columns - order.lead, Int32)
    first = ptx.select(leading, 0, order.lead, Int32)
    section, rest = divide(number - first * order.slots, width * order.slots)
    band, rest = divide(rest, width * order.band)
    column, slot = divide(rest, Int32(cutlass.min(order.band, order.slots - band * order.band)))
    slot += band * order.band
    slot, column = order.slots - 1 - slot if backwards else slot, first + section * width + column
    if sequences.boundaries is None:
        return TileCoord(*divide(column, heads), slot, Boolean(True))
    index = Int32(cutlass.min(sequences.locate(Int64(slot + 1) * rows - 1, rows), sequences.count - 1))
    span = sequences.span(index)
    tile = slot - divide(span.start, rows)[0] - index
    return TileCoord(index, column, tile, (tile >= 0) & (tile < divide(span.length + (rows - 1), rows)[0]))
