"""An fp32 tile in shared memory, which TMA adds to global memory.

It is a row of blocks of 32 columns, each row-major under the 128-byte swizzle.
"""

from collections.abc import Sequence

import cutlass
from cutlass import AddressSpace, Boolean, Float32, Int32, cute
from cutlass.cute.nvgpu import cpasync

from flashnorm.device import ptx, tma
from flashnorm.device.control import Invariant
from flashnorm.device.fragments import Fragment
from flashnorm.device.tiles import FRAGMENT_COLUMNS, lane_index

_BLOCK_COLUMNS, _ROW_BYTES = 32, 128


def _layout(rows: int, columns: int) -> cute.Layout:
    shape = (rows, (_BLOCK_COLUMNS, columns // _BLOCK_COLUMNS))
    return cute.make_layout(shape, stride=(_BLOCK_COLUMNS, (1, rows * _BLOCK_COLUMNS)))


class SumTile(Invariant):
    def __init__(self, address: Int32, rows: int, columns: int) -> None:
        self.address, self.rows, self.columns = address, rows, columns

    @classmethod
    def allocate(cls, smem: cutlass.memory.SmemAllocator, rows: int, columns: int, count: int) -> "SumTile":
        """The first of `count` in a row."""
        return cls(Int32(smem.allocate(4 * rows * columns * count, byte_alignment=1024).toint()), rows, columns)

    def nth(self, index: Int32 | int) -> "SumTile":
        return SumTile(self.address + index * (4 * self.rows * self.columns), self.rows, self.columns)

    @staticmethod
    def describe(tensor: cute.Tensor, rows: int) -> tma.Descriptor:
        """On the host, for a (row, channel, head, batch) tensor. Rows past its end are dropped."""
        columns = _BLOCK_COLUMNS
        tensor = tma.with_run_time_width(tensor) if tensor.shape[1] % columns else tensor
        layout = cute.make_composed_layout(cute.make_swizzle(3, 4, 3), 0, _layout(rows, columns))
        operation = cpasync.CopyReduceBulkTensorTileS2GOp()
        atom, coordinates = cpasync.make_tiled_tma_atom(operation, tensor, layout, (rows, columns))
        return atom, coordinates

    def tensor(self) -> cute.Tensor:
        start = cute.make_ptr(Float32, self.address, AddressSpace.smem, assumed_align=1024)
        swizzled = cute.recast_ptr(start, cute.make_swizzle(3, 4, 3), Float32)
        return cute.make_tensor(swizzled, _layout(self.rows, self.columns))

    def put(self, first: Int32, fragments: Sequence[Fragment], rows: Int32 | None) -> None:
        """A warp's 16 rows of an accumulator, from row `first` on. From `rows` on, they become 0."""
        lane = ptx.opaque(lane_index())
        for half in (0, 1):
            row = first + (lane >> 2) + 8 * half
            start = self.address + row * _ROW_BYTES + (lane & 1) * 8
            for j, fragment in enumerate(fragments):
                for upper in (0, 1):
                    pair = fragment[half][2 * upper : 2 * upper + 2]
                    vector = (((lane >> 1) & 1) ^ (lane >> 2)) ^ (j % 2 * 4 + 2 * upper)
                    values = pair if rows is None else [ptx.select(row < rows, x, 0.0) for x in pair]
                    ptx.store("shared", start + j // 2 * self.rows * _ROW_BYTES + (vector << 4), values)

    def put_transposed(self, column: Int32, fragments: Sequence[Fragment], wanted: Boolean | bool) -> None:
        """A warp's 16 rows of an accumulator become the columns from `column` on, which is a multiple of 16. Each
        store reaches all 32 banks."""
        lane = ptx.opaque(lane_index())
        pair, own = (lane & 3) * 2, (column & 16) + (lane >> 2)
        start = self.address + (column >> 5) * (self.rows * _ROW_BYTES) + pair * _ROW_BYTES + (own & 3) * 4
        for half in (0, 1):
            for odd in (0, 1):
                address = start + odd * _ROW_BYTES + ((((own >> 2) + 2 * half) ^ (pair + odd)) << 4)
                for j, fragment in enumerate(fragments):
                    for upper in (0, 1):
                        offset = (FRAGMENT_COLUMNS * j + 8 * upper) * _ROW_BYTES
                        ptx.store("shared", address + offset, [fragment[half][2 * upper + odd]], wanted)

    def clear_rows_from(self, first: Int32, columns: Sequence[Int32]) -> None:
        """In the 16 columns from each of `columns` on, which this warp has just put."""
        cute.arch.sync_warp()
        lane = ptx.opaque(lane_index())
        for column in columns:
            vector = (((column & 16) >> 2) + (lane & 3)) ^ (lane >> 2)
            start = self.address + ((column >> 5) * self.rows + (lane >> 2)) * _ROW_BYTES + (vector << 4)
            for done in range(0, self.rows, 8):
                ptx.store("shared", start + done * _ROW_BYTES, [Float32(0.0)] * 4, (lane >> 2) + done >= first)

    def start_adding(
        self, destination: tma.Descriptor, batch: Int32, head: Int32, row: Int32, column: int, columns: int
    ) -> None:
        """The first `columns`, for a whole warp, as one bulk group."""
        for done in range(0, columns, _BLOCK_COLUMNS):
            block = SumTile(self.address + 4 * self.rows * done, self.rows, _BLOCK_COLUMNS)
            tma.store_at(destination, block, (row, column + done, head, batch))
        cute.arch.cp_async_bulk_commit_group()
