"""A norm's weight and bias, and their gradients, in the MMA's register layout."""

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from flashnorm.device import ptx
from flashnorm.device.control import Invariant
from flashnorm.device.fragments import Fragment
from flashnorm.device.tiles import FRAGMENT_COLUMNS, lane_index


class StagedChannels(Invariant):
    """An fp32 value for each column of a tile in shared memory, ordered so that a lane's share of a fragment is one
    load. It holds a head's weight or bias, or a statistic of each query of a transposed tile."""

    def __init__(self, address: Int32, width: int, channels: int) -> None:
        """A head has `channels`, and the columns beyond get 0."""
        self.address, self.width, self.channels = address, width, channels

    @classmethod
    def allocate(
        cls, smem: cutlass.memory.SmemAllocator, width: int, count: int = 1, channels: int | None = None
    ) -> "StagedChannels":
        """The first of `count` in a row."""
        return cls(Int32(smem.allocate(4 * width * count, byte_alignment=16).toint()), width, channels or width)

    def nth(self, index: Int32 | int) -> "StagedChannels":
        return StagedChannels(self.address + index * (4 * self.width), self.width, self.channels)

    def put(self, column: Int32, value: Float32, wanted: Boolean | bool = True) -> None:
        position = (column & ~14) | ((column & 6) << 1) | ((column & 8) >> 2)
        ptx.store("shared", self.address + 4 * position, [value], wanted)

    def _parameter(self, source: cute.Tensor, head: Int32, column: Int32, offset: Float32) -> Float32:
        """`source` is flat, and holds either one head's channels or every head's."""
        first = head * self.channels % cute.size(source)
        if self.channels == self.width and self.width % 32 == 0:
            return Float32(source[first + column]) + offset
        value = Float32(source[first + cutlass.min(column, self.channels - 1)]) + offset
        return ptx.select(column < self.channels, value, 0.0)

    @cute.jit
    def stage(self, source: cute.Tensor, head: Int32, offset: Float32) -> None:
        """For a whole CTA."""
        column = Int32(cute.arch.thread_idx()[0])
        if column < self.width:
            self.put(column, self._parameter(source, head, column, offset))

    def stage_by_warp(self, source: cute.Tensor, head: Int32, offset: Float32) -> None:
        columns = [lane_index() + first for first in range(0, self.width, 32)]
        for column, value in zip(columns, [self._parameter(source, head, x, offset) for x in columns], strict=True):
            self.put(column, value, self.width % 32 == 0 or column < self.width)

    def stage_stretch(self, source: cute.Tensor | None, first: Int32) -> None:
        """For a warp: a vector's values from `first` on, and 0 where there are none."""
        columns = [lane_index() + done for done in range(0, self.width, 32)]
        values = [Float32(0.0)] * len(columns)
        if source is not None:
            last = cute.size(source) - 1
            values = [ptx.select(first + x <= last, source[cutlass.min(first + x, last)], 0.0) for x in columns]
        for column, value in zip(columns, values, strict=True):
            self.put(column, value)

    def __call__(self, j: int) -> list[Float32]:
        return ptx.load("shared", self.address + (lane_index() & 3) * 16 + 4 * FRAGMENT_COLUMNS * j, Float32, 4)


class WarpColumnSums:
    """Adds up a warp's rows, two fragments at a time. Each lane delivers one column's sum, so the destination has room
    for a multiple of 32."""

    def __init__(self, width: int) -> None:
        self.width = width
        self._sums: list[Float32] = []

    def deliver(self, pair: int, total: Float32) -> None:
        raise NotImplementedError

    def _own_column(self) -> Int32:
        """In each pair of fragments."""
        lane = lane_index()
        return (lane >> 3) * 8 + (lane & 3) * 2 + ((lane >> 2) & 1)

    def __call__(self, j: int, fragment: Fragment) -> None:
        # Eight lanes hold the same columns. Each trade halves their number, until a lane has one of two fragments'.
        values = [top + bottom for top, bottom in zip(*fragment, strict=True)]
        self._sums += trade(trade(values, lane_bit=8), lane_bit=4)
        if j % 2 == 0 and FRAGMENT_COLUMNS * (j + 1) == self.width:
            self._sums.append(Float32(0.0))
        if len(self._sums) == 2:
            self.deliver(j // 2, trade(self._sums, lane_bit=16)[0])
            self._sums = []


class RunningColumnSums(WarpColumnSums):
    """In global memory that belongs to this warp alone.

    A given sum is only ever touched by one lane, in program order, so the result is the same on every run. Keeping
    the sums in memory costs no registers, which the backward does not have.
    """

    def __init__(self, address: Int64, width: int) -> None:
        super().__init__(width)
        self.address = address

    def _own(self, pair: int) -> Int64:
        return self.address + Int64(4 * self._own_column()) + 8 * FRAGMENT_COLUMNS * pair

    def clear(self) -> None:
        for pair in range(self.width // (2 * FRAGMENT_COLUMNS)):
            ptx.store("global", self._own(pair), [Float32(0.0)])

    def deliver(self, pair: int, total: Float32) -> None:
        ptx.add_to_global(self._own(pair), total)


class SharedColumnSums(WarpColumnSums):
    """Of a single tile, in shared memory."""

    def __init__(self, address: Int32, width: int) -> None:
        super().__init__(width)
        self.address = address

    def deliver(self, pair: int, total: Float32) -> None:
        ptx.store("shared", self.address + 4 * self._own_column() + 8 * FRAGMENT_COLUMNS * pair, [total])


def trade(values: list[Float32], lane_bit: int) -> list[Float32]:
    """Of two lanes, the lower sums the first half of their values, and the upper the second."""
    upper, half = (lane_index() & lane_bit) != 0, len(values) // 2
    return [
        ptx.select(upper, high, low) + ptx.butterfly(ptx.select(upper, low, high), lane_bit)
        for low, high in zip(values[:half], values[half:], strict=True)
    ]
