"""Rounds a GEMM's fp32 operands inside its kernel, in warps that would otherwise wait for the first tile.

The sum is cut into slabs, which are rounded in order into global memory. A CTA's first tile waits for each slab in
turn, so its products follow just behind. Warps draw their chunks from a counter and never wait while they hold one.
So the CTAs that run finish the work, however many others still lack an SM.
"""

from typing import NamedTuple

from cutlass import Boolean, Int32, Int64, cute

from flashnorm.device import ptx, vectors
from flashnorm.device.control import Invariant, rarely
from flashnorm.device.dtypes import DSL_DTYPES
from flashnorm.device.tiles import lane_index
from flashnorm.gemm.kernels.config import EPILOGUE_WARPS, SLAB, TILE_K, Gemm, RoundingTensors

_LANE_VALUES, _LINE_VALUES = SLAB // 32, 32
_CHUNK_ROWS = 32  # all in flight at once; a chunk is SLAB values wide
_CHUNKS_IN_SQUARE = SLAB // _CHUNK_ROWS


class _Operand(NamedTuple):
    """As it is stored. Strides count values."""

    source: Int64
    source_stride: Int64
    destination: Int64
    destination_stride: Int64
    rows: Int32
    columns: Int32
    k_major: Int32
    first_chunk: Int32  # in each slab


class Rounding(Invariant):
    def __init__(self, gemm: Gemm, tensors: RoundingTensors) -> None:
        self.dtype, self.progress = DSL_DTYPES[gemm.dtype], tensors.progress
        self.warps = EPILOGUE_WARPS[gemm.generation]
        self.pairs = [(*pair, True) for pair in tensors.inputs] + [(*pair, gemm.k_major) for pair in tensors.weights]

    def _counter(self, slab: Int32 | int) -> Int64:
        """Of its finished chunks. The counter after the last slab's is that of all drawn chunks."""
        return Int64(self.progress.iterator.toint()) + Int64(4 * slab)

    def _slabs(self) -> Int32:
        return Int32(self.progress.shape[0] - 1)

    def _operands(self) -> tuple[list[_Operand], Int32]:
        """And the number of chunks in a slab."""
        found, chunks = [], Int32(0)
        for source, destination, k_major in self.pairs:
            places = [Int64(y) for x in (source, destination) for y in (x.iterator.toint(), x.stride[0])]
            found.append(_Operand._make([*places, *map(Int32, (*source.shape, k_major)), chunks]))
            chunks += _CHUNKS_IN_SQUARE * Int32(cute.ceil_div(source.shape[0 if k_major else 1], SLAB))
        return found, chunks

    def _draw(self) -> Int32:
        """Only the first lane gets it."""
        return ptx.fetch_and_increment(self._counter(self._slabs()), lane_index() == 0)

    @cute.jit
    def work(self) -> None:
        """For a whole warp with about 160 registers."""
        chunk = Int32(cute.arch.shuffle_sync(self._draw(), 0))
        while chunk < self._slabs() * self._operands()[1]:
            following = self._draw()
            self._round(chunk)
            chunk = Int32(cute.arch.shuffle_sync(following, 0))

    def _locate(self, chunk: Int32) -> tuple[_Operand, Int32, Int32, Int32]:
        """Its operand, its slab, and its first row and column."""
        (own, *others), in_slab = self._operands()
        slab, index = ptx.divide(chunk, in_slab)
        for other in others:
            is_later = index >= other.first_chunk
            own = _Operand._make([ptx.select(is_later, x, y, type(x)) for x, y in zip(other, own, strict=True)])
        square, part = ptx.divide(index - own.first_chunk, _CHUNKS_IN_SQUARE)
        row = ptx.select(own.k_major != 0, square, slab, Int32) * SLAB + part * _CHUNK_ROWS
        return own, slab, row, ptx.select(own.k_major != 0, slab, square, Int32) * SLAB

    def _prefetch(self, chunk: Int32) -> None:
        """The stages leave L1 too little room for the loads in flight to cover DRAM's latency."""
        own, _, row, column = self._locate(chunk)
        row += lane_index()
        address = own.source + 4 * (Int64(row) * own.source_stride + Int64(column))
        for first in range(0, SLAB, _LINE_VALUES):
            ptx.prefetch_to_l2(address + 4 * first, (row < own.rows) & (column + first < own.columns))

    def _round(self, chunk: Int32) -> None:
        self._prefetch(chunk + self.warps * cute.arch.grid_dim()[0])  # some warp will draw that one next
        own, slab, row, column = self._locate(chunk)
        column += lane_index() * _LANE_VALUES
        self._copy(own, row, column, ptx.select(column < own.columns, own.rows - row, 0, Int32))
        cute.arch.sync_warp()
        ptx.signal_stores(self._counter(slab), lane_index() == 0)

    def _copy(self, own: _Operand, row: Int32, column: Int32, count: Int32) -> None:
        address, loaded = own.source + 4 * (Int64(row) * own.source_stride + Int64(column)), []
        for i in range(_CHUNK_ROWS):
            loaded.append(ptx.load_or(0.0, address, Boolean(i < count), count=_LANE_VALUES, hint=".L1::no_allocate"))
            address += 4 * own.source_stride
        address, count = own.destination + 2 * (Int64(row) * own.destination_stride + Int64(column)), ptx.opaque(count)
        for i, values in enumerate(loaded):
            vectors.store(address, values, self.dtype, Boolean(i < count))
            address += 2 * own.destination_stride

    def wait(self, use: Int32) -> None:
        """For the loading warp, before each of its CTA's steps. After the first tile, all slabs are there."""
        slab, step = ptx.divide(use, SLAB // TILE_K)

        def wait_for_slab() -> None:
            ptx.wait_for_count(self._counter(slab), self._operands()[1])
            cute.arch.sync_warp()

        rarely((slab < self._slabs()) & (step == 0), wait_for_slab)
