"""16-bit tiles in shared memory, and a warp's 16 rows of one in the MMA's register layout.

A tile is a row of blocks of 64 columns, or of 32 or 16 if its width needs that. Each block is row-major, under the
swizzle that TMA and the tensor cores share. In registers, lane l holds rows l // 4 and l // 4 + 8. Fragment j is
columns 16j to 16j + 15, of which the lane has 2t, 2t + 1, 2t + 8 and 2t + 9, with t = l % 4.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import cutlass
from cutlass import AddressSpace, Boolean, Float32, Int32, Int64, cute

from flashnorm.device import ptx
from flashnorm.device.control import Action, Invariant
from flashnorm.device.fragments import Fragment, Source

WARP_ROWS = 16
FRAGMENT_COLUMNS = 16
WIDEST_BLOCK = 64

Words = list[Int32]  # a fragment as four pairs of 16-bit values: the MMA's A operand for 16 columns
Numbered = Iterable[tuple[int, Fragment]]  # fragments with their numbers, in any order


def lane_index() -> Int32:
    return Int32(cute.arch.lane_idx())


def thread_rows() -> list[Int32]:
    """The two of the warp's rows that this lane holds."""
    return [(lane_index() >> 2) + offset for offset in (0, 8)]


def pack_fragment(fragment: Fragment, dtype: ptx.DType, *, relu: bool = False) -> Words:
    return [ptx.pack(row[i], row[i + 1], dtype, relu=relu) for i in (0, 2) for row in fragment]


def unpack_fragment(words: Words, dtype: ptx.DType) -> Fragment:
    return [ptx.unpack(words[row], dtype) + ptx.unpack(words[row + 2], dtype) for row in (0, 1)]


def _register_of(j: int, row: int, i: int) -> int:
    return 8 * j + 4 * (i // 2) + 2 * row + i % 2


def accumulator(columns: int) -> cute.Tensor:
    """A warp's 16 rows of a product, in registers."""
    return cute.make_rmem_tensor(((2, 2, columns // 8), 1, 1), Float32)


def as_fragments(values: Sequence[Float32]) -> list[Fragment]:
    """From the order of an accumulator's registers."""
    return [[[values[_register_of(j, row, i)] for i in range(4)] for row in (0, 1)] for j in range(len(values) // 8)]


def read_accumulator(accumulator: cute.Tensor) -> list[Fragment]:
    values = accumulator.load()
    return as_fragments([Float32(values[i]) for i in range(cute.size(accumulator))])


def write_accumulator(accumulator: cute.Tensor, fragments: Iterable[Fragment], first: int = 0) -> None:
    for j, fragment in enumerate(fragments, first):
        for row, values in enumerate(fragment):
            for i, x in enumerate(values):
                accumulator[_register_of(j, row, i)] = x


def update_accumulator(accumulator: cute.Tensor, function: Callable[[int, Fragment], Fragment]) -> None:
    write_accumulator(accumulator, (function(j, fragment) for j, fragment in enumerate(read_accumulator(accumulator))))


class RowRange(NamedTuple):
    """Rows of one head, in a tensor of (row, channel, head, batch)."""

    batch: Int32
    head: Int32
    first: Int32
    remaining: Int32  # in the sequence, from `first` on

    @property
    def start(self) -> tuple[Int32, Int32, Int32]:
        return self.batch, self.head, self.first


class GlobalRows(NamedTuple):
    """Rows of one head in global memory, of which only the first `count` may be touched."""

    address: Int64
    stride: Int64  # bytes
    count: Int32
    columns: Int32 | int  # if it is known at compile time, a tile may be wider

    @classmethod
    def of(cls, tensor: cute.Tensor, batch: Int32, head: Int32, first: Int32, count: Int32) -> "GlobalRows":
        """`tensor` is (row, channel, head, batch)."""
        row_stride, _, head_stride, batch_stride = (Int64(x) * (tensor.element_type.width // 8) for x in tensor.stride)
        offset = Int64(batch) * batch_stride + Int64(head) * head_stride + Int64(first) * row_stride
        return cls(Int64(tensor.iterator.toint()) + offset, row_stride, Int32(count), tensor.shape[1])


class Tile:
    def __init__(self, address: Int32, rows: int, columns: int, dtype: ptx.DType) -> None:
        self.address, self.rows, self.columns, self.dtype = address, rows, columns, dtype
        self.size, self.block_columns = 2 * rows * columns, math.gcd(columns, WIDEST_BLOCK)

    @classmethod
    def allocate(
        cls, smem: cutlass.memory.SmemAllocator, rows: int, columns: int, dtype: ptx.DType, count: int = 1
    ) -> "Tile":
        """The first of `count` tiles in a row."""
        start = smem.allocate(2 * rows * columns * count, byte_alignment=1024)
        return cls(Int32(start.toint()), rows, columns, dtype)

    def nth(self, index: Int32 | int) -> "Tile":
        return Tile(self.address + index * self.size, self.rows, self.columns, self.dtype)

    def narrowed(self, columns: int) -> "Tile":
        return Tile(self.address, self.rows, columns, self.dtype)

    def swizzle(self) -> cute.Swizzle:
        return cute.make_swizzle((self.block_columns // 16).bit_length(), 4, 3)

    def layout(self, rows: int, columns: int) -> cute.Layout:
        block = self.block_columns
        return cute.make_layout((rows, (block, columns // block)), stride=(block, (1, self.rows * block)))

    def _view(self, offset: Int32 | int, rows: int, columns: int) -> cute.Tensor:
        start = cute.make_ptr(self.dtype, self.address + offset, AddressSpace.smem, assumed_align=1024)
        return cute.make_tensor(cute.recast_ptr(start, self.swizzle(), self.dtype), self.layout(rows, columns))

    def tensor(self) -> cute.Tensor:
        return self._view(0, self.rows, self.columns)

    def row_block(self, index: Int32) -> cute.Tensor:
        """64 of the rows."""
        return self._view(index * (64 * 2 * self.block_columns), 64, self.columns)

    def columns_from(self, block: Int32) -> cute.Tensor:
        """64 of the columns."""
        return self._view(block * (self.rows * 2 * self.block_columns), self.rows, 64)

    def stretch(self, index: int, count: int, *, of_columns: bool) -> cute.Tensor:
        """The `index`-th `count` rows, or columns."""
        shape = (self.rows, count) if of_columns else (count, self.columns)
        return cute.local_tile(self.tensor(), shape, (0, index) if of_columns else (index, 0))

    def warp_rows(self, index: Int32) -> "WarpRows":
        return WarpRows(self, index)


class WarpRows(Invariant):
    """Rows 16 * index to 16 * index + 15 of a tile. All lanes of one warp call each method together."""

    def __init__(self, tile: Tile, index: Int32) -> None:
        self.block_columns, self.row_bytes = tile.block_columns, 2 * tile.block_columns
        self.start = tile.address + index * (WARP_ROWS * self.row_bytes)
        self.block_bytes, self.columns, self.dtype = tile.rows * self.row_bytes, tile.columns, tile.dtype
        self.fragments = tile.columns // FRAGMENT_COLUMNS

    def _twist(self, row: Int32 | int) -> Int32:
        """What the swizzle XORs into the number of a row's 16-byte vectors."""
        return (row >> ((WIDEST_BLOCK // self.block_columns).bit_length() - 1)) & (self.block_columns // 8 - 1)

    def address(self, row: Int32, column: Int32) -> Int32:
        """Of one value. The row may lie in a later strip."""
        block, within = ptx.divide(column, self.block_columns)
        return self.start + block * self.block_bytes + row * self.row_bytes + (2 * within ^ (self._twist(row) << 4))

    def _matrix_address(self, j: Int32 | int) -> Int32:
        lane, each = lane_index(), self.block_columns // FRAGMENT_COLUMNS
        block, fragment = divmod(j, each) if isinstance(j, int) else ptx.divide(j, each)
        in_block = (lane & 15) * self.row_bytes + (((lane >> 4) ^ self._twist(lane)) << 4)
        return self.start + (in_block ^ (fragment * 32)) + block * self.block_bytes

    def words(self, j: Int32 | int, *, transposed: bool = False) -> Words:
        """`transposed` turns each block of 8 by 8."""
        return ptx.load_matrices(self._matrix_address(j), transposed=transposed)

    def fragment(self, j: int) -> Fragment:
        return unpack_fragment(self.words(j), self.dtype)

    def cached(self) -> Source:
        """Reads the rows once, and serves every later walk from registers."""
        words = [self.words(j) for j in range(self.fragments)]
        return [unpack_fragment(fragment, self.dtype) for fragment in words].__getitem__

    def put(self, j: int, words: Words) -> None:
        ptx.store_matrices(self._matrix_address(j), words)

    def _write_numbered_words(self, fragments: Iterable[tuple[int, Words]], held_back: int) -> None:
        """The stores trail behind, since ptxas will not lift the next fragments' loads above them."""
        waiting = []
        for entry in ptx.paced(fragments, every=min(2 * held_back, 4), total=max(self.fragments, 8)):
            waiting.append(entry)
            if len(waiting) > held_back:
                self.put(*waiting.pop(0))
        for entry in waiting:
            self.put(*entry)
        cute.arch.sync_warp()

    def write_words(self, fragments: Iterable[Words], held_back: int = 8, halfway: Action | None = None) -> None:
        """`halfway` runs once the first half of the fragments is written."""
        numbered = enumerate(fragments)
        if halfway is not None:
            self._write_numbered_words(itertools.islice(numbered, self.fragments // 2), held_back)
            halfway()
        self._write_numbered_words(numbered, held_back)

    def write_numbered(self, fragments: Numbered, held_back: int = 8) -> None:
        self._write_numbered_words(((j, pack_fragment(fragment, self.dtype)) for j, fragment in fragments), held_back)

    def write(self, fragments: Iterable[Fragment], held_back: int = 8) -> None:
        self.write_numbered(enumerate(fragments), held_back)

    def write_combined(
        self, operation: str, fragments: Iterable[Fragment], other: "WarpRows", halfway: Action | None = None
    ) -> None:
        """Writes `fragments` plus ("add") or times ("mul") `other`, in 16 bits: a third of the instructions of fp32."""
        combined = (
            [
                ptx.on_pairs(operation, a, b, self.dtype)
                for a, b in zip(pack_fragment(fragment, self.dtype), other.words(j), strict=True)
            ]
            for j, fragment in enumerate(fragments)
        )
        self.write_words(combined, halfway=halfway)

    def _vectors(self) -> Iterator[tuple[int, Int32, Int32, Int32]]:
        """This lane's 16-byte vectors when the warp walks along rows, one stretch of columns after the other:
        (rows since the stretch's first step, row, byte in the row, shared address)."""
        stretch = self.columns & -self.columns
        lanes_per_row, lanes_per_block = stretch // 8, self.block_columns // 8
        lane = ptx.opaque(lane_index())
        top, vector = lane >> (lanes_per_row.bit_length() - 1), lane & (lanes_per_row - 1)
        start = self.start + (vector >> (lanes_per_block.bit_length() - 1)) * self.block_bytes + top * self.row_bytes
        swizzled = ((vector & (lanes_per_block - 1)) ^ (top if lanes_per_block == 8 else self._twist(top))) << 4
        for first in range(0, self.columns, stretch):
            for step in range(0, WARP_ROWS, 32 // lanes_per_row):
                offset = step * self.row_bytes + first // self.block_columns * self.block_bytes
                yield (
                    step,
                    top + step,
                    (vector << 4) + 2 * first,
                    start + (swizzled ^ (self._twist(step) << 4)) + offset,
                )

    def _global_vectors(self, rows: GlobalRows) -> Iterator[tuple[Int32, Int64, Boolean]]:
        """(shared address, global address, whether the vector exists)."""
        padded = isinstance(rows.columns, int) and rows.columns < self.columns
        address, stride = rows.address, rows.stride * (256 // (self.columns & -self.columns))
        for step, row, offset, shared in self._vectors():
            address = rows.address + Int64(row) * rows.stride + Int64(offset) if step == 0 else address + stride
            yield shared, address, (row < rows.count) & (offset < 2 * rows.columns) if padded else row < rows.count

    def fill_from(self, first_row: Int32, word: Int32) -> None:
        for _, row, _, address in self._vectors():
            ptx.store("shared", address, [word] * 4, wanted=row >= first_row)
        ptx.fence_for_async_proxy()
        cute.arch.sync_warp()

    def copy_to(self, rows: GlobalRows) -> None:
        """Plain stores: TMA would clip at the tensor's edge, and so overwrite the next sequence."""
        moves = list(self._global_vectors(rows))
        for start in range(0, len(moves), 4):
            batch = [(ptx.load("shared", shared, Int32, 4), *rest) for shared, *rest in moves[start : start + 4]]
            for vector, address, exists in batch:
                ptx.store("global.L1::no_allocate", address, vector, wanted=exists)
        cute.arch.sync_warp()

    def start_copy_from(self, rows: GlobalRows) -> None:
        """Rows that do not exist arrive as zeros. Finish with `wait_for_copies`."""
        for shared, address, exists in self._global_vectors(rows):
            ptx.copy_or_zero(shared, address, exists)


def wait_for_copies() -> None:
    cute.arch.cp_async_commit_group()
    cute.arch.cp_async_wait_group(0)
    cute.arch.sync_warp()


@cute.jit
def clear_rows_from(rows: cutlass.Constexpr[WarpRows], first_row: Int32) -> None:
    """TMA reads on into the next sequence, and a NaN there would survive a product with 0."""
    if first_row < WARP_ROWS:
        rows.fill_from(first_row, Int32(0))


def operand_registers(fragments: Sequence[Words], dtype: ptx.DType) -> cute.Tensor:
    """The MMA's A operand, 64 rows by 16 columns for each fragment."""
    operand = cute.make_rmem_tensor(((2, 2, 2), 1, len(fragments)), dtype)
    write_operand(operand, fragments)
    return operand


def write_operand(operand: cute.Tensor, fragments: Sequence[Words], first: int = 0) -> None:
    as_words = cute.recast_tensor(operand, Int32)
    for i, word in enumerate((word for fragment in fragments for word in fragment), 4 * first):
        as_words[i] = word


def read_operand(operand: cute.Tensor) -> list[Words]:
    as_words = cute.recast_tensor(operand, Int32)
    return [[as_words[first + i] for i in range(4)] for first in range(0, cute.size(as_words), 4)]
