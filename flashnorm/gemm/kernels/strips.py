"""How an epilogue warp sees a tile: in strips of 16 rows, where each lane has 16-byte vectors.

Fragment j lies in subtile j, which is columns 64j to 64j + 63. Eight neighbouring lanes share four rows, so that each
access moves whole lines: the main loop leaves little of the path to memory free.
"""

import operator
from collections.abc import Callable
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from flashnorm.device import ptx
from flashnorm.device.affine import trade
from flashnorm.device.control import Invariant
from flashnorm.device.fragments import Fragment, across_lanes, elementwise
from flashnorm.device.norm import Peers
from flashnorm.device.tiles import WARP_ROWS, Tile, lane_index

SUBTILE_COLUMNS = 64
ROWS = 4  # of one lane

Packed = list[list[Int32]]  # a fragment as four words for each row


def own_rows(first: Int32) -> list[Int32]:
    return [first + (lane_index() >> 3) + 4 * i for i in range(ROWS)]


def _with_other_quad(values: list[Float32]) -> list[Float32]:
    """The lower of two quads has values for rows 0 and 1, and the upper for rows 2 and 3. Both get all four."""
    upper, result = (lane_index() & 4) != 0, []
    for first in range(0, len(values), 2):
        pairs = [(x, ptx.butterfly(x, 4)) for x in values[first : first + 2]]
        result += [ptx.select(upper, other, own) for own, other in pairs]
        result += [ptx.select(upper, own, other) for own, other in pairs]
    return result


def total(values: list[Float32]) -> list[Float32]:
    return across_lanes(values, 8, operator.add)


class StripPeers:
    """An exchange is between quads, which take two rows each."""

    def __init__(self, quads: Peers) -> None:
        self.quads, self.count, self.total = quads, quads.count, quads.total

    def gather(self, values: list[Float32]) -> list[list[Float32]]:
        upper = (lane_index() & 4) != 0
        own = [ptx.select(upper, values[i + 2], values[i]) for i in range(len(values)) if i % ROWS < 2]
        return [_with_other_quad(part) for part in self.quads.gather(own)]


def unpack(words: Packed, dtype: ptx.DType, zero: Int32) -> Fragment:
    """`zero` is opaque, so that ptxas unpacks again on each walk, and does not keep the values and spill."""
    if dtype is cutlass.BFloat16:
        low, high = zero + 65536, zero - 65536
        return [[ptx.float_of(x) for word in row for x in (word * low, word & high)] for row in words]
    return [[x for word in row for x in ptx.unpack(word ^ zero, dtype)] for row in words]


def values_of(words: Packed, dtype: ptx.DType) -> Fragment:
    return elementwise(ptx.float_of, words) if dtype is Float32 else unpack(words, dtype, Int32(0))


def pack(fragment: Fragment, dtype: ptx.DType) -> Packed:
    return [[ptx.pack(row[i], row[i + 1], dtype) for i in range(0, 8, 2)] for row in fragment]


def add(a: Packed, b: Packed, dtype: ptx.DType) -> Packed:
    return elementwise(lambda x, y: ptx.on_pairs("add", x, y, dtype), a, b)


def _staged_vectors(tile: Tile, strip: Int32, j: int, zero: Int32) -> list[Int32]:
    lane = lane_index()
    start = tile.address + zero + (strip * WARP_ROWS + (lane >> 3)) * 128 + (((lane & 7) ^ (lane >> 3)) << 4)
    return [(start ^ i % 2 * 64) + (j * tile.rows + 4 * i) * 128 for i in range(ROWS)]


def read_staged(tile: Tile, strip: Int32, j: int, zero: Int32) -> Packed:
    return [ptx.load("shared", address, Int32, 4) for address in _staged_vectors(tile, strip, j, zero)]


def write_staged(tile: Tile, strip: Int32, j: int, words: Packed) -> None:
    for address, vector in zip(_staged_vectors(tile, strip, j, Int32(0)), words, strict=True):
        ptx.store("shared", address, vector)


class Columns(Invariant):
    """A CTA's stretch of a row that is `width` wide."""

    def __init__(self, width: int, count: int, tile: Int32) -> None:
        self.width, self.count, self.first = width, count, tile * count
        self.fragments = range(-(-min(count, width) // SUBTILE_COLUMNS))

    def own(self) -> Int32:
        """In fragment 0."""
        return self.first + (lane_index() & 7) * 8

    def always_has(self, j: int) -> bool:
        return (j + 1) * SUBTILE_COLUMNS <= (self.width - 1) % self.count + 1

    def has(self, j: int) -> Boolean:
        return Boolean(True) if self.always_has(j) else self.own() + j * SUBTILE_COLUMNS < self.width


class Position(NamedTuple):
    """Of a strip."""

    row: Int32
    columns: Columns


class GlobalStrip:
    """Rows that do not exist read as the last, which costs no predicates. Columns that do not exist read as 0.

    A row of a fragment has eight words in an fp32 matrix, and two in one of bytes.
    """

    def __init__(self, matrix: cute.Tensor, position: Position, rows: list[Int32] | None = None) -> None:
        """`rows` take the place of the lane's own, in a matrix that other strips read too."""
        self.columns, self.dtype, self.size = position.columns, matrix.element_type, matrix.element_type.width // 8
        start = Int64(matrix.iterator.toint()) + Int64(self.size * self.columns.own())
        stride, count = self.size * Int64(matrix.stride[0]), Int32(matrix.shape[0])
        self.rows = [
            (start + Int64(cutlass.Uint32(cutlass.min(row, count - 1))) * stride, row < count)
            for row in rows or own_rows(position.row)
        ]
        # Two accesses share each sector of an fp32 matrix.
        self.hint = ".L1::no_allocate" if self.size == 2 and rows is None else ""
        self.offsets = range(0, 8 * self.size, 16)

    def _vectors(self, j: int) -> list[tuple[Int64, Boolean]]:
        return [(start + self.size * SUBTILE_COLUMNS * j, exists & self.columns.has(j)) for start, exists in self.rows]

    def _load(self, address: Int64, wanted: Boolean | None) -> list[Int32]:
        count = min(2 * self.size, 4)
        if wanted is None:
            return [x for at in self.offsets for x in ptx.load(f"global.nc{self.hint}", address + at, Int32, count)]
        return [x for at in self.offsets for x in ptx.load_or(0, address + at, wanted, Int32, count)]

    def read(self, j: int) -> Packed:
        wanted = None if self.columns.always_has(j) else self.columns.has(j)
        return [self._load(address, wanted) for address, _ in self._vectors(j)]

    def read_or_zero(self, j: int) -> Packed:
        """For what is summed over rows."""
        return [self._load(address, exists) for address, exists in self._vectors(j)]

    def write(self, j: int, words: Packed) -> None:
        for row, own in enumerate(words):
            self.write_row(j, row, own)

    def write_row(self, j: int, row: int, words: list[Int32]) -> None:
        address, exists = self._vectors(j)[row]
        for at in self.offsets:
            ptx.store(f"global{self.hint}", address + at, words[at // 4 : at // 4 + 4], exists)

    def write_sum(self, j: int, fragment: Fragment, addend: Callable[[], Packed] | None) -> Fragment:
        """`addend` reads words of this matrix's dtype. Returns what it wrote."""
        if self.size == 2:
            words = pack(fragment, self.dtype)
            self.write(j, words := words if addend is None else add(words, addend(), self.dtype))
            return values_of(words, self.dtype)
        sums = fragment if addend is None else elementwise(lambda x, y: x + ptx.float_of(y), fragment, addend())
        self.write(j, sums)
        return sums

    def prefetch(self) -> None:
        for j in self.columns.fragments:
            for address, exists in self._vectors(j):
                ptx.prefetch_to_l2(address, exists)


class HeldStrip(Invariant):
    """Fragments in registers that last from one strip to the next. As each falls free, a later one starts loading."""

    def __init__(
        self, matrix: cute.Tensor | None, first: Position, *, halved: bool = False, single: bool = False
    ) -> None:
        """It holds a whole strip of the matrix, or with `halved` at most half of one, or a `single` fragment."""
        self.matrix, self.fragments = matrix, len(first.columns.fragments)
        self.count = 1 if single or (halved and self.fragments % 2) else self.fragments // (1 + halved)
        self.row_words = 4 if matrix is None else matrix.element_type.width // 4
        self.words = cute.make_rmem_tensor(self.row_words * ROWS * self.count, Int32)
        if matrix is not None:
            source = GlobalStrip(matrix, first)
            for j in range(self.count):
                self.write(j, source.read(j))

    def read(self, j: int) -> Packed:
        starts = [self.row_words * (ROWS * (j % self.count) + row) for row in range(ROWS)]
        return [[self.words[start + i] for i in range(self.row_words)] for start in starts]

    def write(self, j: int, words: Packed) -> None:
        for i, word in enumerate((word for row in words for word in row), self.row_words * ROWS * (j % self.count)):
            self.words[i] = word

    def refill(self, own: Position, following: Position) -> Callable[[int], None]:
        """Call the result with each fragment's number after its last use."""
        sources = [GlobalStrip(self.matrix, position) for position in (own, following)]

        def load_later(j: int) -> None:
            strip, later = divmod(j + self.count, self.fragments)
            self.write(j, sources[strip].read(later))

        return load_later


class StagedParameter(Invariant):
    """The CTA's columns of a norm's weight or bias, in fp32 in shared memory. A fragment has every lane's first four
    values, and then their others."""

    def __init__(self, smem: cutlass.memory.SmemAllocator, columns: Columns) -> None:
        self.address, self.columns = Int32(smem.allocate(4 * columns.count, byte_alignment=16).toint()), columns

    def stage(self, source: cute.Tensor, offset: Float32) -> None:
        """A thread takes a column."""
        thread, columns = Int32(cute.arch.thread_idx()[0]), self.columns
        value = Float32(source[cutlass.min(columns.first + thread, columns.width - 1)]) + offset
        position = (thread & ~60) | ((thread & 56) >> 1) | ((thread & 4) << 3)
        ptx.store("shared", self.address + 4 * position, [value], thread < columns.count)

    def read(self, j: int, zero: Int32) -> list[Float32]:
        start = self.address + zero + (lane_index() & 7) * 16 + 4 * SUBTILE_COLUMNS * j
        return [x for offset in (0, 128) for x in ptx.load("shared", start + offset, Float32, 4)]


def column_sums(fragment: Fragment) -> list[Float32]:
    """Over a strip's rows. Each lane gets two columns, from `summed_column` on."""
    return trade(trade([sum(rest, top) for top, *rest in zip(*fragment, strict=True)], lane_bit=16), lane_bit=8)


def summed_column(columns: Columns) -> Int32:
    """In fragment 0."""
    return columns.own() + (lane_index() >> 3) * 2


class ParameterSums(Invariant):
    """A warp's part of a weight's or a bias's gradient. Each lane keeps two columns of every fragment."""

    def __init__(self, columns: Columns) -> None:
        self.columns, self.sums = columns, cute.make_rmem_tensor(2 * len(columns.fragments), Float32)
        self.sums.fill(0.0)

    def __call__(self, j: int, fragment: Fragment) -> None:
        for i, value in enumerate(column_sums(fragment), 2 * j):
            self.sums[i] += value

    def flush(self, row: cute.Tensor) -> None:
        start = Int64(row.iterator.toint()) + Int64(4 * summed_column(self.columns))
        for j in self.columns.fragments:
            values = [self.sums[2 * j], self.sums[2 * j + 1]]
            ptx.store("global", start + 4 * SUBTILE_COLUMNS * j, values, self.columns.has(j))
        self.sums.fill(0.0)
