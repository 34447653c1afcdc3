"""What rounding to 16 bits loses, kept as a byte: the last bit that the value has before it is rounded, and seven more.

Softmax's backward subtracts `dO · O` from every dP. For a query with few keys the difference is small, and O's rounding
would swamp it. A row's bytes lie in whole chunks of 32 channels, in the order that a quad of the MMA's layout stores
them.

A byte of the next level refines what that gives in the same way. Over very many keys dq is so small that it needs one.
"""

from collections.abc import Sequence

import cutlass
from cutlass import Boolean, Float32, Int32, Int64

from flashnorm.device import ptx
from flashnorm.device.fragments import Fragment
from flashnorm.device.tiles import FRAGMENT_COLUMNS, GlobalRows, lane_index, thread_rows


def _first_bit(dtype: ptx.DType, level: int) -> int:
    """Of the byte, in an fp32 word."""
    return ((9, 2) if dtype is cutlass.BFloat16 else (6, 1))[level]


def _word(values: Sequence[Float32], dtype: ptx.DType, level: int = 0) -> Int32:
    a, b, c, d = map(ptx.bits_of, values)
    byte, shift = divmod(_first_bit(dtype, level), 8)
    halves = 0x5410 + 0x1111 * byte  # of each value, the two bytes that hold its eight bits
    to_nearest = 0x10001 << (shift - 1)
    low, high = ((ptx.pick_bytes(x, y, halves) + to_nearest) >> shift for x, y in ((a, b), (c, d)))
    return ptx.pick_bytes(low, high, 0x6420)


def store(fragments: Sequence[Fragment], dtype: ptx.DType, rows: GlobalRows, level: int) -> None:
    for index, row in enumerate(thread_rows()):
        start = rows.address + Int64(row) * rows.stride + Int64((lane_index() & 3) * 8)
        for j in range(0, rows.columns // FRAGMENT_COLUMNS, 2):
            words = [_word(fragment[index], dtype, level) for fragment in fragments[j : j + 2]]
            ptx.store("global", start + 16 * j, [*words, Int32(0)][:2], row < rows.count)


class RowWriter:
    """For a thread that walks along a whole row, eight values at a time."""

    def __init__(self, dtype: ptx.DType, channels: int) -> None:
        self.dtype, self.channels, self.done = dtype, channels, 0
        self.values: list[Float32] = []
        self.words: list[list[Int32]] = []  # for each 16 values, a word for each lane of a quad

    def add(self, values: list[Float32], row: Int64, wanted: Boolean) -> None:
        self.values, self.done = self.values + values, self.done + len(values)
        is_last = self.done == self.channels
        if len(self.values) == FRAGMENT_COLUMNS or is_last:
            x, self.values = self.values + [Float32(0.0)] * 8, []
            self.words.append([_word([*x[i : i + 2], *x[i + 8 : i + 10]], self.dtype) for i in range(0, 8, 2)])
        if len(self.words) == 2 or is_last:
            low, high = [*self.words, [Int32(0)] * 4][:2]
            words, self.words = [word for pair in zip(low, high, strict=True) for word in pair], []
            for half in (0, 1):
                ptx.store(
                    "global", row + (self.done - 1) // 32 * 32 + 16 * half, words[4 * half : 4 * half + 4], wanted
                )


def _pair_addresses(row: Int64, column: Int32, count: int) -> list[Int64]:
    """Of the four or eight values from `column` on, in the row whose bytes start at `row`."""
    start = row + Int64((column & ~31) + ((column & 24) >> 2) + (4 * (column & 4) if count == 4 else 0))
    return [start + 8 * lane for lane in range(count // 2)]


def store_run(values: list[Float32], dtype: ptx.DType, row: Int64, column: Int32, wanted: Boolean, level: int) -> None:
    words = [_word(values[first : first + 4], dtype, level) for first in range(0, len(values), 4)]
    for i, address in enumerate(_pair_addresses(row, column, len(values))):
        ptx.store_half(address, words[i // 2] >> (i % 2 * 16), wanted)


def load_run(row: Int64, column: Int32, count: int, wanted: Boolean) -> list[Int32]:
    return [ptx.load_half_or_zero(address, wanted) for address in _pair_addresses(row, column, count)]


def trade_runs(words: list[Int32]) -> list[Int32]:
    """What `load_run` would give for eight values, from the eight bytes at their place. A quad has a whole chunk."""

    def swap(low: Int32, high: Int32, lane_bit: int) -> list[Int32]:
        upper = (lane_index() & lane_bit) != 0
        other = ptx.bits_of(ptx.butterfly(ptx.float_of(ptx.select(upper, low, high, Int32)), lane_bit))
        return [ptx.select(upper, other, low, Int32), ptx.select(upper, high, other, Int32)]

    first, second = swap(words[0], words[1], 2)
    even, odd = swap(ptx.pick_bytes(first, second, 0x5410), ptx.pick_bytes(first, second, 0x7632), 1)
    return [even, odd, even >> 16, odd >> 16]


def restore(values: list[Float32], pairs: list[Int32], dtype: ptx.DType, level: int = 0) -> list[Float32]:
    """From rounded values, and what `load_run` gave for them."""
    first, restored = _first_bit(dtype, level), []
    for i, x in enumerate(values):
        byte, own = pairs[i // 2] << (24 - i % 2 * 8), ptx.bits_of(x) << (24 - first)
        # A rounded value has only the byte's first bit, which changed if rounding went up. Their XOR is the difference.
        steps = (byte ^ own if level == 0 else byte - own) >> 24
        restored.append(ptx.float_of(ptx.bits_of(x) + (ptx.select(x == 0.0, 0, steps, Int32) << first)))
    return restored


def restore_levels(values: list[Float32], levels: Sequence[list[Int32]], dtype: ptx.DType) -> list[Float32]:
    for level, pairs in enumerate(levels):
        values = restore(values, pairs, dtype, level)
    return values
