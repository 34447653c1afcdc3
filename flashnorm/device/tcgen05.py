"""Blackwell's MMA, for one CTA or a pair, and the tensor memory that holds its results.

A warp reads and writes 16 rows at a time, in shapes that give it Hopper's register layout. So everything in `tiles.py`
holds here too. A warp can reach only rows 32w to 32w + 31, where w is its number in its warpgroup.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int16, Int32, cute
from cutlass.cute.nvgpu import tcgen05

from flashnorm.device import ptx, tiles
from flashnorm.device.barriers import Barriers, initialise_barriers, sync_cluster
from flashnorm.device.control import Invariant, when
from flashnorm.device.fragments import Fragment, Source
from flashnorm.device.tiles import FRAGMENT_COLUMNS, WARP_ROWS, Tile, Words

ROWS, COLUMNS = 128, 512
STRIPS = ROWS // WARP_ROWS
_SWIZZLE_CODES = {128: 2, 64: 4, 32: 6}  # by the bytes in a block's row


def strip_of(warp: Int32) -> Int32:
    """Where two warpgroups share a tile."""
    return (warp & 3) * 2 + ((warp >> 2) & 1)


def strips_of(warp: Int32) -> tuple[Int32, Int32]:
    """The first and the end, where one warpgroup has a tile."""
    return (warp & 3) * 2, (warp & 3) * 2 + 2


def _registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


class TensorRows(Invariant):
    """16 rows in tensor memory. Reads are complete when they return, and writes after `wait_for_writes`."""

    def __init__(self, address: Int32, fragments: int) -> None:
        self.address, self.fragments = address, fragments

    def read(self, first: int, count: int) -> list[Fragment]:
        """Up to 8 fragments, and a power of two."""
        cute.arch.sync_warp()  # a wait may have left the lanes apart
        load = f"tcgen05.ld.sync.aligned.16x256b.x{2 * count}.b32 {_registers(0, 8 * count)}, [${8 * count}];"
        at = self.address + first * FRAGMENT_COLUMNS
        values = ptx.asm(f"{load} tcgen05.wait::ld.sync.aligned;", [Float32] * (8 * count), at)
        return tiles.as_fragments(values)

    def source(self, at_once: int = 2) -> Source:
        """Reads anew on every walk. It must not outlive the branch in which it was first used."""
        subtile = functools.lru_cache(maxsize=1)(lambda first: self.read(first, at_once))
        return lambda j: subtile(j - j % at_once)[j % at_once]

    def load(self) -> cute.Tensor:
        registers = tiles.accumulator(self.fragments * FRAGMENT_COLUMNS)
        tiles.write_accumulator(registers, self.read(0, self.fragments))
        return registers

    def _store(self, shape: str, column: int, values: Sequence[Float32 | Int32]) -> None:
        text = f"tcgen05.st.sync.aligned.{shape}.x2.b32 [$0], {_registers(1, len(values))};"
        ptx.asm(text, [], self.address + column, *values)

    def write(self, fragments: Iterable[Fragment]) -> None:
        for j, fragment in enumerate(fragments):
            self._store(
                "16x256b",
                j * FRAGMENT_COLUMNS,
                [Float32(x) for i in (0, 2) for row in fragment for x in row[i : i + 2]],
            )

    def hold(self, fragments: Iterable[Fragment]) -> Source:
        """Keeps the fragments here in place of registers."""
        self.write(fragments)
        wait_for_writes()
        return self.source()

    def clear(self) -> None:
        self.write([[[Float32(0.0)] * 4] * 2] * self.fragments)

    def write_operand(self, fragments: Iterable[Words]) -> None:
        """As an MMA's A, with two values in a column."""
        for j, words in enumerate(fragments):
            self._store("16x128b", j * FRAGMENT_COLUMNS // 2, words)


def read_row(address: Int32, count: int) -> list[Float32]:
    """In the shape that gives each lane a row of its own."""
    cute.arch.sync_warp()
    load = f"tcgen05.ld.sync.aligned.32x32b.x{count}.b32 {_registers(0, count)}, [${count}];"
    return ptx.asm(f"{load} tcgen05.wait::ld.sync.aligned;", [Float32] * count, address)


def wait_for_writes() -> None:
    ptx.asm("tcgen05.wait::st.sync.aligned;", [])


class Region(Invariant):
    """Columns of tensor memory, on all 128 rows."""

    def __init__(self, memory: "TensorMemory", first: Int32 | int, columns: int) -> None:
        self.memory, self.first, self.columns = memory, first, columns

    def nth(self, index: Int32 | int) -> "Region":
        return Region(self.memory, self.first + index * self.columns, self.columns)

    def rows(self, strip: Int32) -> TensorRows:
        """A product of 64 rows lies in the even strips."""
        return TensorRows((strip * WARP_ROWS << 16) + self.first, self.columns // FRAGMENT_COLUMNS)


class TensorMemory(Invariant):
    """A CTA takes all of it, so its addresses start at 0. With two `ctas`, every MMA of the kernel is a pair's."""

    def __init__(self, smem: cutlass.memory.SmemAllocator, ctas: int = 1) -> None:
        self.ctas, self.group = ctas, f"cta_group::{ctas}"
        self.answer, self.used = Int32(smem.allocate(4, byte_alignment=4).toint()), 0

    def allocate(self, columns: int, count: int = 1) -> Region:
        """The first of `count` in a row."""
        first, self.used = self.used, self.used + columns * count
        assert self.used <= COLUMNS, "tensor memory is full"
        return Region(self, first, columns)

    def zero(self) -> Int32:
        """Its first address, read anew. ptxas cannot know that it is 0, so it keeps nothing derived from it."""
        word: Int32 = cute.arch.make_warp_uniform(ptx.load("shared", self.answer, Int32, 1)[0])
        return word

    def begin(self, barriers: list[Barriers], cluster: int = 1) -> None:
        """For every thread of the cluster. It sets the barriers up too."""

        def take() -> None:
            ptx.asm(f"tcgen05.alloc.{self.group}.sync.aligned.shared::cta.b32 [$0], {COLUMNS};", [], self.answer)
            ptx.asm(f"tcgen05.relinquish_alloc_permit.{self.group}.sync.aligned;", [])

        if self.ctas > 1:
            sync_cluster(cluster)  # the peer must have started
        cute.arch.sync_warp()
        when(_is_first_warp(), take)
        initialise_barriers(barriers)
        _sync(cluster)

    def end(self, cluster: int = 1) -> None:
        """For every thread of the cluster, once someone has waited for each MMA."""
        _sync(cluster)
        text = f"tcgen05.dealloc.{self.group}.sync.aligned.b32 $0, {COLUMNS};"
        when(_is_first_warp(), lambda: ptx.asm(text, [], Int32(0)))


def _is_first_warp() -> Boolean:
    return cute.arch.make_warp_uniform(ptx.fresh("tid.x") >> 5) == 0


def fence_before_sync() -> None:
    ptx.asm("tcgen05.fence::before_thread_sync;", [])


def fence_after_sync() -> None:
    ptx.asm("tcgen05.fence::after_thread_sync;", [])


def _sync(cluster: int) -> None:
    fence_before_sync()
    cute.arch.sync_warp()
    sync_cluster(cluster)
    fence_after_sync()


class Handover(Barriers):
    """Barriers that also order MMAs and accesses to tensor memory. Those that `commit` completes count one warp."""

    def wait(self, use: Int32) -> None:
        super().wait(use)
        cute.arch.sync_warp()
        fence_after_sync()

    def wait_for_previous(self, use: Int32) -> None:
        super().wait_for_previous(use)
        cute.arch.sync_warp()
        fence_after_sync()

    def arrive(self, use: Int32) -> None:
        fence_before_sync()
        super().arrive(use)


class Operand(NamedTuple):
    """A tile as one side of a product, whose sum runs along the tile's columns or else down its rows."""

    tile: Tile
    along_columns: bool

    @property
    def size_and_depth(self) -> tuple[int, int]:
        tile = self.tile
        return (tile.rows, tile.columns) if self.along_columns else (tile.columns, tile.rows)

    def fixed_bits(self) -> int:
        """Of the PTX manual's shared memory descriptor."""
        row_bytes = 2 * self.tile.block_columns
        between_blocks = 16 if self.along_columns else self.tile.rows * row_bytes
        return between_blocks >> 4 << 16 | 8 * row_bytes >> 4 << 32 | 1 << 46 | _SWIZZLE_CODES[row_bytes] << 61

    def start(self, zero: Int32) -> Int32:
        """The descriptor's low word."""
        return ((self.tile.address + zero & 0x3FFFF) >> 4) + (self.fixed_bits() & 0xFFFFFFFF)

    def descriptor(self, name: str, start: str, done: int) -> str:
        """PTX that sets the register `name` for the 16 terms from `done` on."""
        tile = self.tile
        block, column = divmod(done, tile.block_columns)
        offset = (block * tile.rows * tile.block_columns + column) if self.along_columns else done * tile.block_columns
        return f"add.s32 low, {start}, {offset >> 3}; mov.b64 {name}, {{low, {self.fixed_bits() >> 32}}};"


def instruction_bits(dtype: ptx.DType, rows: int, columns: int, a_along_columns: bool, b_along_columns: bool) -> int:
    """The manual's instruction descriptor, for fp32 sums."""
    assert rows in (64, ROWS, 2 * ROWS) and columns % 16 == 0 and 0 < columns <= 256
    types = 1 << 4 | (1 << 7 | 1 << 10) * (dtype is cutlass.BFloat16)
    return types | (not a_along_columns) << 15 | (not b_along_columns) << 16 | columns >> 3 << 17 | rows >> 4 << 24


def start(
    result: Region,
    a: Tile | Region,
    b: Tile,
    *,
    accumulate: Boolean | bool,
    transpose_a: bool = False,
    transpose_b: bool = False,
    terms: slice = slice(None),
) -> None:
    """For a whole warp. Starts `result (+)= a[:, terms] @ b[terms]`; only `commit` tells when it is done.

    In a pair, the first CTA starts it for both. Each has its own rows of `a` and of the result, and half of `b`.
    """
    left, right = Operand(a, not transpose_a) if isinstance(a, Tile) else None, Operand(b, transpose_b)
    columns, depth = right.size_and_depth
    rows, own_depth = (ROWS, 2 * a.columns) if left is None else left.size_and_depth
    rows, columns = rows * result.memory.ctas, columns * result.memory.ctas
    assert (columns, depth) == (result.columns, own_depth) and not (left is None and transpose_a)
    bits = instruction_bits(b.dtype, rows, columns, not transpose_a, transpose_b)
    text = "{ .reg .b32 low; .reg .b64 left, right; .reg .pred yes; setp.eq.s32 yes, $0, $0;"
    begin, end, _ = terms.indices(depth)
    for done in range(begin, end, FRAGMENT_COLUMNS):
        text += right.descriptor("right", "$2", done)
        text += f"add.s32 low, $1, {done // 2};" if left is None else left.descriptor("left", "$1", done)
        operands = f"[$0], {'[low]' if left is None else 'left'}, right, {bits}, {'yes' if done > begin else '$3'}"
        text += f"tcgen05.mma.{result.memory.group}.kind::f16 {operands};"
        if done % 32 == 16 and done + FRAGMENT_COLUMNS < end:
            text += "pmevent 0;"  # see ptx.stop_reordering: all descriptors at once would not fit in registers
    zero = result.memory.zero()
    first = zero + a.first if isinstance(a, Region) else Operand(a, not transpose_a).start(zero)
    arguments = zero + result.first, first, right.start(zero), Boolean(accumulate)
    with cute.arch.elect_one():
        ptx.asm(text + "}", [], *arguments)


def commit(barriers: Barriers, use: Int32, ctas: int = 1, *, paired: bool = False) -> None:
    """For the same warp: one arrival once all its MMAs so far are done, here or in all `ctas` of the cluster."""
    with cute.arch.elect_one():
        group = tcgen05.CtaGroup.TWO if paired else tcgen05.CtaGroup.ONE
        tcgen05.commit(barriers.at(use), Int16((1 << ctas) - 1) if ctas > 1 else None, group)
