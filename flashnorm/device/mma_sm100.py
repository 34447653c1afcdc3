"""Blackwell's MMA for one CTA, and the tensor memory that holds its results.

A warp reads and writes 16 rows at a time, in shapes that give it Hopper's register layout. So everything in `tiles.py`
holds here too. A warp can reach only rows 32w to 32w + 31, where w is its number in its warpgroup.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int16, Int32, Int64, cute
from cutlass.cute.nvgpu import tcgen05

from flashnorm.device import ptx, tiles
from flashnorm.device.barriers import Barriers, initialise_barriers, sync_cluster
from flashnorm.device.control import Invariant, when
from flashnorm.device.pieces import Piece, Source
from flashnorm.device.tiles import PIECE_COLUMNS, WARP_ROWS, Tile, Words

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

    def __init__(self, address: Int32, pieces: int) -> None:
        self.address, self.pieces = address, pieces

    def read(self, first: int, count: int) -> list[Piece]:
        """Up to 8 pieces, and a power of two."""
        load = f"tcgen05.ld.sync.aligned.16x256b.x{2 * count}.b32 {_registers(0, 8 * count)}, [${8 * count}];"
        at = self.address + first * PIECE_COLUMNS
        values = ptx.asm(f"{load} tcgen05.wait::ld.sync.aligned;", [Float32] * (8 * count), at)
        return tiles.as_pieces(values)

    def source(self, at_once: int = 2) -> Source:
        """Reads anew on every walk. It must not outlive the branch in which it was first used."""
        subtile = functools.lru_cache(maxsize=1)(lambda first: self.read(first, at_once))
        return lambda j: subtile(j - j % at_once)[j % at_once]

    def load(self) -> cute.Tensor:
        registers = tiles.accumulator(self.pieces * PIECE_COLUMNS)
        tiles.write_accumulator(registers, self.read(0, self.pieces))
        return registers

    def _store(self, shape: str, column: int, values: Sequence[Float32 | Int32]) -> None:
        text = f"tcgen05.st.sync.aligned.{shape}.x2.b32 [$0], {_registers(1, len(values))};"
        ptx.asm(text, [], self.address + column, *values)

    def write(self, pieces: Iterable[Piece]) -> None:
        for j, piece in enumerate(pieces):
            self._store(
                "16x256b", j * PIECE_COLUMNS, [Float32(x) for i in (0, 2) for row in piece for x in row[i : i + 2]]
            )

    def clear(self) -> None:
        self.write([[[Float32(0.0)] * 4] * 2] * self.pieces)

    def write_operand(self, pieces: Iterable[Words]) -> None:
        """As an MMA's A, with two values in a column."""
        for j, words in enumerate(pieces):
            self._store("16x128b", j * PIECE_COLUMNS // 2, words)


def wait_for_writes() -> None:
    ptx.asm("tcgen05.wait::st.sync.aligned;", [])


class Region(Invariant):
    """Columns of tensor memory, on all 128 rows."""

    def __init__(self, first: Int32 | int, columns: int) -> None:
        self.first, self.columns = first, columns

    def nth(self, index: Int32 | int) -> "Region":
        return Region(self.first + index * self.columns, self.columns)

    def rows(self, strip: Int32) -> TensorRows:
        """A product of 64 rows lies in the even strips."""
        return TensorRows((strip * WARP_ROWS << 16) + self.first, self.columns // PIECE_COLUMNS)


class TensorMemory(Invariant):
    """A CTA takes all of it, so its addresses start at 0."""

    def __init__(self, smem: cutlass.memory.SmemAllocator) -> None:
        self.answer, self.used = smem.allocate_array(Int32, 1), 0

    def allocate(self, columns: int, count: int = 1) -> Region:
        """The first of `count` in a row."""
        first, self.used = self.used, self.used + columns * count
        assert self.used <= COLUMNS, "tensor memory is full"
        return Region(first, columns)

    def begin(self, barriers: list[Barriers], cluster: int = 1) -> None:
        """For every thread of the cluster. It sets the barriers up too."""

        def take() -> None:
            cute.arch.sync_warp()
            cute.arch.alloc_tmem(COLUMNS, self.answer)
            cute.arch.relinquish_tmem_alloc_permit()

        initialise_barriers(barriers)
        when(_is_first_warp(), take)
        _sync(cluster)

    def end(self, cluster: int = 1) -> None:
        """For every thread of the cluster, once someone has waited for each MMA."""
        _sync(cluster)
        when(
            _is_first_warp(),
            lambda: cute.arch.dealloc_tmem(cute.arch.retrieve_tmem_ptr(Int32, 16, self.answer), COLUMNS),
        )


def _is_first_warp() -> Boolean:
    return cute.arch.make_warp_uniform(cute.arch.warp_idx()) == 0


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


def set_registers(budgets: Sequence[int], warpgroup: int) -> None:
    """`budgets` has the registers for a thread of each warpgroup. They share out what the CTA starts with."""
    at_start = 65536 // (128 * len(budgets)) // 8 * 8
    assert sum(budgets) <= at_start * len(budgets)
    if budgets[warpgroup] != at_start:
        change = (
            cute.arch.setmaxregister_increase if budgets[warpgroup] > at_start else cute.arch.setmaxregister_decrease
        )
        change(budgets[warpgroup])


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

    def descriptor(self, done: int) -> Int64:
        """For the 16 terms from `done` on."""
        tile = self.tile
        block, column = divmod(done, tile.block_columns)
        offset = (block * tile.rows * tile.block_columns + column) if self.along_columns else done * tile.block_columns
        low = ((tile.address & 0x3FFFF) >> 4) + (offset >> 3) + (self.fixed_bits() & 0xFFFFFFFF)
        high = self.fixed_bits() >> 32
        return ptx.asm(f"mov.b64 $0, {{$1, {high}}};", [Int64], Int32(low), pure=True)[0]


def instruction_bits(dtype: ptx.DType, rows: int, columns: int, a_along_columns: bool, b_along_columns: bool) -> int:
    """The manual's instruction descriptor, for fp32 sums."""
    assert rows in (64, ROWS) and columns % 16 == 0 and 0 < columns <= 256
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
) -> None:
    """For a whole warp. Starts `result (+)= a @ b`; only `commit` tells when it is done."""
    left, right = Operand(a, not transpose_a) if isinstance(a, Tile) else None, Operand(b, transpose_b)
    columns, depth = right.size_and_depth
    rows, own_depth = (ROWS, 2 * a.columns) if left is None else left.size_and_depth
    assert (columns, depth) == (result.columns, own_depth) and not (left is None and transpose_a)
    bits = instruction_bits(b.dtype, rows, columns, not transpose_a, transpose_b)
    text = f"tcgen05.mma.cta_group::1.kind::f16 [$0], {'[$1]' if left is None else '$1'}, $2, $3, $4;"
    with cute.arch.elect_one():
        for done in range(0, depth, PIECE_COLUMNS):
            first = (
                Int32(a.first + done // 2) if isinstance(a, Region) else Operand(a, not transpose_a).descriptor(done)
            )
            adds = Boolean(True if done else accumulate)
            ptx.asm(text, [], Int32(result.first), first, right.descriptor(done), Int32(bits), adds)


def commit(barriers: Barriers, use: Int32, ctas: int = 1) -> None:
    """For the same warp: one arrival once all its MMAs so far are done, here or in all `ctas` of the cluster."""
    with cute.arch.elect_one():
        tcgen05.commit(barriers.at(use), Int16((1 << ctas) - 1) if ctas > 1 else None)
