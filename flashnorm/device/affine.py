"""A norm's weight and bias, and their gradients, in the MMA's register layout."""

import cutlass
from cutlass import Float32, Int32, Int64, cute

from flashnorm.device import ptx
from flashnorm.device.control import Invariant
from flashnorm.device.pieces import Piece
from flashnorm.device.tiles import PIECE_COLUMNS, lane_index


class StagedChannels(Invariant):
    """One head's weight or bias in shared memory as fp32, ordered so that a lane's share of a piece is one load."""

    def __init__(self, smem: cutlass.memory.SmemAllocator, width: int) -> None:
        self.width = width
        self.address = Int32(smem.allocate(4 * width, byte_alignment=16).toint())

    @cute.jit
    def stage(self, source: cute.Tensor, head: Int32, offset: Float32) -> None:
        """`source` is flat, and holds either one head's channels or every head's."""
        column = Int32(cute.arch.thread_idx()[0])
        if column < self.width:
            value = Float32(source[head * self.width % cute.size(source) + column]) + offset
            place = (column & ~14) | ((column & 6) << 1) | ((column & 8) >> 2)
            ptx.store("shared", self.address + 4 * place, [value])

    def __call__(self, j: int) -> list[Float32]:
        return ptx.load("shared", self.address + (lane_index() & 3) * 16 + 4 * PIECE_COLUMNS * j, Float32, 4)


class WarpColumnSums:
    """Adds up a warp's rows into fp32 sums in global memory that belong to this warp alone.

    A given sum is only ever touched by one lane, in program order, so the result is the same on every run. Keeping
    the sums in memory costs no registers, which the backward does not have.
    """

    def __init__(self, address: Int64, width: int) -> None:
        self.address, self.width = address, width
        self._sums: list[Float32] = []

    def _own(self, pair: int) -> Int64:
        lane = lane_index()
        column = (lane >> 3) * 8 + (lane & 3) * 2 + ((lane >> 2) & 1)
        return self.address + Int64(4 * column) + 8 * PIECE_COLUMNS * pair

    def clear(self) -> None:
        for pair in range(self.width // (2 * PIECE_COLUMNS)):
            ptx.store("global", self._own(pair), [Float32(0.0)])

    def __call__(self, j: int, piece: Piece) -> None:
        # Eight lanes hold the same columns. Each trade halves their number, until a lane has one of two pieces'.
        values = [top + bottom for top, bottom in zip(*piece, strict=True)]
        self._sums += _trade(_trade(values, lane_bit=8), lane_bit=4)
        if j % 2 == 1:
            ptx.add_to_global(self._own(j // 2), _trade(self._sums, lane_bit=16)[0])
            self._sums = []


def _trade(values: list[Float32], lane_bit: int) -> list[Float32]:
    """Of two lanes, the lower sums the first half of their values, and the upper the second."""
    upper, half = (lane_index() & lane_bit) != 0, len(values) // 2
    return [
        ptx.select(upper, high, low) + ptx.butterfly(ptx.select(upper, low, high), lane_bit)
        for low, high in zip(values[:half], values[half:], strict=True)
    ]
