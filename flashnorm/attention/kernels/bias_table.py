"""A bias or a mask in the order in which a kernel's warps read it, with lists of the blocks that it does not hide.

The table is arranged anew for each kernel. Its rows are the queries, or the keys if that kernel transposes its scores.
A strip's block is a row of fragments, and each of those a run of 16-byte vectors, one for every lane.
"""

import math
from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64, cute

from flashnorm.attention.kernels.config import BiasTable, BlockLists, TableConfig
from flashnorm.device import ptx, tiles
from flashnorm.device.config import Array
from flashnorm.device.control import Invariant
from flashnorm.device.dtypes import DSL_DTYPES
from flashnorm.device.fragments import Fragment
from flashnorm.device.jagged import clamp
from flashnorm.device.ptx import divide
from flashnorm.device.tiles import FRAGMENT_COLUMNS, WARP_ROWS, lane_index
from flashnorm.device.vectors import address_of

_WARPS, _RUN = 4, 16 * 32


def _place(tensor: cute.Tensor, *index: Int32) -> Int64:
    """An index past the end takes the last entry. That is also how a dimension of size 1 broadcasts."""
    inside = [cutlass.min(i, size - 1) for i, size in zip(index, tensor.shape, strict=False)]
    return address_of(tensor, *inside, *[0] * (len(tensor.shape) - len(index)))


class StripBias:
    """Of a warp's 16 rows in one block. It reads its first `ahead` words at once, and the others when they are used."""

    def __init__(self, table: BiasTable, sequence: Int32, head: Int32, row: Int32, column: Int32, ahead: int) -> None:
        self.dtype, columns = table.entries.element_type, table.entries.shape[4] // WARP_ROWS
        self.start = _place(table.entries, sequence, head, row >> 4, divide(column, columns)[0]) + 16 * lane_index()
        self.runs = self.dtype.width // 16
        self.loaded = [self._load(run) for run in range(min(ahead // 4, self.runs * columns // FRAGMENT_COLUMNS))]

    def _load(self, run: int) -> list[Int32]:
        return ptx.load("global.nc", self.start + run * _RUN, Int32, 4)

    def fragment(self, j: int) -> Fragment:
        runs = range(j * self.runs, (j + 1) * self.runs)
        words = [self.loaded[run] if run < len(self.loaded) else self._load(run) for run in runs]
        if self.dtype is Float32:
            return [[*map(ptx.float_of, row)] for row in words]
        return tiles.unpack_fragment(words[0], self.dtype)


class ShownBlocks:
    """The blocks in which a tile of rows sees anything. The whole warp asks together."""

    def __init__(self, shown: BlockLists, sequence: Int32, head: Int32, tile: Int32) -> None:
        self.blocks, self.start = shown.lists.shape[3] >> 1, _place(shown.lists, sequence, head, tile)
        self.are_alike = shown.is_alike_across != 0

    def _read(self, index: Int32) -> Int32:
        return cute.arch.make_warp_uniform(ptx.load("global.nc", self.start + 4 * index, Int32, 1)[0])

    def count_before(self, block: Int32) -> Int32:
        return self._read(clamp(block, 0, self.blocks)) * ptx.select(self.are_alike, block, 1, Int32)

    def nth(self, rank: Int32) -> Int32:
        return ptx.select(self.are_alike, rank, self._read(self.blocks + 1 + clamp(rank, 0, self.blocks - 1)), Int32)


class Sides(NamedTuple):
    """For the rows, then for the columns."""

    lengths: tuple[Int32, Int32]
    boundaries: tuple[Array, Array]  # if packed
    used: tuple[Array, Array]  # or None


class ArrangeBias:
    def __init__(self, config: TableConfig) -> None:
        self.config = config

    @cute.jit
    def __call__(
        self,
        bias: cute.Tensor,
        table: BiasTable,
        flags: cute.Tensor,
        sides: tuple[Any, ...],
        heads_together: Int32,
        stream: CUstream,
    ) -> None:
        """`bias` is [sequence, head, row, column, 1], and `sides` are `Sides`. `flags` is room to say which blocks
        are shown, as [sequence, head, strip, block]. Each run of `heads_together` gets the same lists."""
        shape, lists = {"block": (32 * _WARPS, 1, 1), "stream": stream}, table.shown.lists
        tiles_in_all = lists.shape[0] * lists.shape[1] * lists.shape[2]
        self.arrange_bias(bias, table.entries, flags, Sides(*sides)).launch(
            grid=(cute.ceil_div(cute.size(flags), _WARPS), 1, 1), **shape
        )
        self.list_blocks(flags, lists, heads_together).launch(grid=(cute.ceil_div(tiles_in_all, _WARPS), 1, 1), **shape)

    @cute.kernel
    def arrange_bias(self, mBias: cute.Tensor, mEntries: cute.Tensor, mFlags: cute.Tensor, sides: Sides) -> None:
        _Block(self.config, mBias, mEntries, mFlags, sides).run()

    @cute.kernel
    def list_blocks(self, mFlags: cute.Tensor, mLists: cute.Tensor, heads: Int32) -> None:
        _list_blocks(self.config.rows // WARP_ROWS, mFlags, mLists, heads)


def _own_index(sizes: tuple[Int32, ...]) -> list[Int32]:
    """The warp's. Its first coordinate is past the end if it has nothing to do."""
    rest, index = cute.arch.block_idx()[0] * _WARPS + cute.arch.make_warp_uniform(cute.arch.warp_idx()), []
    for size in sizes[:0:-1]:
        rest, own = divide(rest, size)
        index.append(own)
    return [rest, *index[::-1]]


class _Block(Invariant):
    """A warp arranges one block of one strip."""

    def __init__(
        self, config: TableConfig, mBias: cute.Tensor, mEntries: cute.Tensor, mFlags: cute.Tensor, sides: Sides
    ) -> None:
        self.config, self.bias, self.entries, self.flags, self.sides = config, mBias, mEntries, mFlags, sides
        self.index = _own_index(mFlags.shape)

    @cute.jit
    def run(self) -> None:
        if self.index[0] < self.flags.shape[0]:
            is_shown = self.arrange(self.is_too_short())
            ptx.store("global", address_of(self.flags, *self.index), [Int32(is_shown)], lane_index() == 0)

    @cute.jit
    def is_too_short(self) -> Boolean:
        """For one of its sequences. The host cannot know that without a sync, so the entries become NaN."""
        found = Boolean(False)
        if cutlass.const_expr(self.config.packed):
            is_shared, count = self.flags.shape[0] == 1, cute.size(self.sides.boundaries[0]) - 1
            end = ptx.select(is_shared, count, self.index[0] + 1, Int32)
            for sequence in cutlass.range(self.index[0] + lane_index(), end, 32, unroll=1):
                found = found | self.is_longer(sequence, 0) | self.is_longer(sequence, 1)
        return cute.arch.vote_any_sync(found)

    def is_longer(self, sequence: Int32, side: int) -> Boolean:
        longest, boundaries, used = [field[side] for field in self.sides]
        length = boundaries[sequence + 1] - boundaries[sequence]
        return (length if used is None else cutlass.min(length, used[sequence])) > longest

    def entry(self, row: Int32, column: Int32) -> Float32:
        """Past the edge it is -inf."""
        address, dtype = _place(self.bias, *self.index[:2], row, column), self.bias.element_type
        exists = (row < self.sides.lengths[0]) & (column < self.sides.lengths[1])
        if dtype is Float32:
            return ptx.load_or(-math.inf, address, exists)[0]
        if dtype.width == 8:
            return ptx.select(ptx.load_byte_or_zero(address, exists) != 0, 0.0, -math.inf)
        return ptx.select(exists, ptx.unpack(ptx.load_half_or_zero(address, exists), dtype)[0], -math.inf)

    def arrange(self, is_too_short: Boolean) -> Boolean:
        """Returns whether any entry is not -inf."""
        dtype, (strip, block) = DSL_DTYPES[self.config.dtype], self.index[2:]
        rows = [strip * WARP_ROWS + row for row in tiles.thread_rows()]
        destination, is_shown = _place(self.entries, *self.index) + 16 * lane_index(), Boolean(False)
        first = block * self.config.columns + 2 * (lane_index() & 3)
        fragments = [
            [[self.entry(row, first + done + i) for i in (0, 1, 8, 9)] for row in rows]
            for done in range(0, self.config.columns, FRAGMENT_COLUMNS)
        ]
        for given in fragments:
            fragment = [[ptx.select(is_too_short, math.nan, x) for x in row] for row in given]
            for x in fragment[0] + fragment[1]:
                is_shown |= ~(x == -math.inf)
            for run in fragment if dtype is Float32 else [tiles.pack_fragment(fragment, dtype)]:
                ptx.store("global", destination, run)
                destination += _RUN
        return cute.arch.vote_any_sync(is_shown)


@cute.jit
def _is_shown(
    strips: cutlass.Constexpr[int], mFlags: cute.Tensor, index: list[Int32], heads: Int32, block: Int32
) -> Boolean:
    found, first = Boolean(False), index[1] - divide(index[1], heads)[1]
    for head in cutlass.range(first, first + heads, unroll=1):
        for strip in cutlass.range_constexpr(strips):
            address = _place(mFlags, index[0], head, index[2] * strips + strip, block)
            found = found | (ptx.load("global", address, Int32, 1)[0] != 0)
    return found & (block < mFlags.shape[3])


@cute.jit
def _list_blocks(strips: cutlass.Constexpr[int], mFlags: cute.Tensor, mLists: cute.Tensor, heads: Int32) -> None:
    """A warp writes a tile's list: for each block and for the end, the shown ones before it. Then their numbers, and
    those of the hidden ones from the back."""
    index, blocks, count = _own_index(mLists.shape[:3]), mFlags.shape[3], Int32(0)
    if index[0] < mLists.shape[0]:
        start = _place(mLists, *index)
        for first in cutlass.range(0, blocks + 1, 32, unroll=1):
            block = first + lane_index()
            is_shown = _is_shown(strips, mFlags, index, heads, block)
            votes = Int32(cute.arch.vote_ballot_sync(is_shown))
            before = count + Int32(cute.arch.popc(votes & ptx.low_bits(lane_index())))
            rank = ptx.select(is_shown, before, blocks - 1 - (block - before), Int32)
            ptx.store("global", start + 4 * block, [before], block <= blocks)
            ptx.store("global", start + 4 * (blocks + 1 + rank), [block], block < blocks)
            count += Int32(cute.arch.popc(votes))
