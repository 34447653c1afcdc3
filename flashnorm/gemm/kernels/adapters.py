"""The three products of an adapter's `lora_a`, with its dropout. Each kernel moves the wide matrix once for all
adapters, masks it in registers, and scales nothing.

A warp multiplies by `mma.sync`, straight from global memory: each lane loads whole vectors, and the MMA's rows and
columns are numbered to suit. An MMA takes a tile of 8 ranks.
"""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, cute

from flashnorm.device import ptx, vectors, warp_mma
from flashnorm.device.control import for_each
from flashnorm.device.dropout import drawn_word
from flashnorm.device.fragments import add
from flashnorm.device.tiles import WARP_ROWS, lane_index
from flashnorm.device.vectors import Vector, address_of
from flashnorm.gemm.kernels.config import ADAPTER_ROWS, ADAPTER_WARPS, TILE_K, Adapter, Mask
from flashnorm.gemm.kernels.strips import Packed, pack, values_of

_TILE_RANKS = 8
_STEPS_AHEAD = 2  # of a prefetch


def _transposed(first: Int32, second: Int32) -> list[Int32]:
    """Two pairs."""
    return [ptx.pick_bytes(first, second, selector) for selector in (0x5410, 0x7632)]


def _exists(matrix: cute.Tensor, row: Int32, column: Int32) -> cutlass.Boolean:
    return (row < matrix.shape[0]) & (column < matrix.shape[1])


def _load(matrix: cute.Tensor, row: Int32, column: Int32, count: int = 8) -> list[Int32]:
    return Vector.load(address_of(matrix, row, column), matrix.element_type, count, _exists(matrix, row, column)).words


def _tiles(adapter: Adapter) -> range:
    return range(0, adapter.low_rank.shape[1], _TILE_RANKS)


class _Patch:
    """A lane's four rows of eight columns. They are half of each of two words of a mask, of which it draws one.

    The lanes of a quad lie along the axis that the MMA sums. So a warp has 32 by 32 values, or 16 by 64 if `sums_rows`.
    """

    def __init__(self, row: Int32, column: Int32, *, sums_rows: bool) -> None:
        quad, member = lane_index() >> 2, lane_index() & 3
        down, across = (member, quad) if sums_rows else (quad, member)
        self.rows = [row + 16 * (down >> 2) + 2 * (down & 3) + i for i in (0, 1, 8, 9)]
        self.column, self.place = column + 8 * across, ((row >> 2) + down, (column >> 3) + across)
        self.half, self.neighbour = across & 1, lane_index() ^ (4 if sums_rows else 1)

    def read(self, matrix: cute.Tensor) -> Packed:
        return [_load(matrix, row, self.column) for row in self.rows]

    def prefetch(self, matrix: cute.Tensor) -> None:
        for row in self.rows:
            ptx.prefetch_to_l2(address_of(matrix, row, self.column), _exists(matrix, row, self.column))

    def dropped(self, mask: Mask | None, words: Packed) -> Packed:
        if mask is None:
            return words
        own = drawn_word(mask.dropout, (Int32(0), mask.head, *self.place))
        other = ptx.from_lane(own, self.neighbour)
        quads = [ptx.select(self.half == quad, own, other, Int32) >> self.half for quad in (0, 1)]

        def kept(row: int, word: int) -> Int32:
            """A selector's digit from 8 on fills its byte with that byte's highest bit."""
            bits, byte = quads[word >> 1], 2 * (word & 1) + (row & 1)
            return ptx.pick_bytes(bits << 7 - (row & 2), bits << 3 - (row & 2), 0xCC88 + 0x1111 * byte)

        return [[x & kept(row, word) for word, x in enumerate(own)] for row, own in enumerate(words)]


class _Sums:
    """A warp's accumulators for one tile of ranks."""

    def __init__(self, mmas: int) -> None:
        self.values, self.mmas = cute.make_rmem_tensor(4 * mmas, Float32), range(mmas)
        self.values.fill(0.0)

    def of(self, mma: int) -> list[Float32]:
        return [self.values[4 * mma + i] for i in range(4)]

    def add(self, mma: int, a: Sequence[Int32], b: Int32, dtype: ptx.DType) -> None:
        warp_mma.accumulate(self.values, mma, a, [b], dtype)

    def over_warps(self, room: Int32) -> list[list[Float32]]:
        """The whole CTA asks together."""
        thread = Int32(cute.arch.thread_idx()[0])

        def address(mma: int, thread: Int32) -> Int32:
            return room + 16 * (32 * ADAPTER_WARPS * mma + thread)

        cute.arch.sync_threads()
        for mma in self.mmas:
            ptx.store("shared", address(mma, thread), self.of(mma))
        cute.arch.sync_threads()
        threads = [32 * warp + lane_index() for warp in range(ADAPTER_WARPS)]
        return reduce(add, [[ptx.load("shared", address(i, x), Float32, 4) for i in self.mmas] for x in threads])


class _Kernel:
    def __init__(self, config: None) -> None:
        pass

    @cute.jit
    def __call__(
        self, wide: cute.Tensor, addend: cute.Tensor | None, adapters: Sequence[Adapter], grid: Any, stream: CUstream
    ) -> None:
        self.multiply(wide, addend, adapters).launch(grid=(*grid, 1), block=(32 * ADAPTER_WARPS, 1, 1), stream=stream)

    @cute.kernel
    def multiply(self, wide: cute.Tensor, addend: cute.Tensor | None, adapters: Sequence[Adapter]) -> None:
        self.run(wide, addend, adapters)

    def run(self, wide: cute.Tensor, addend: Any, adapters: Sequence[Adapter]) -> None:
        raise NotImplementedError


def _warp() -> Int32:
    return Int32(cute.arch.thread_idx()[0] >> 5)


def _room(mmas: int) -> Int32:
    return Int32(cutlass.memory.SmemAllocator().allocate(16 * 32 * ADAPTER_WARPS * mmas, byte_alignment=16).toint())


class AdapterDown(_Kernel):
    """`low_rank = dropout(x) @ down.T`. A CTA has 32 rows, and its warps take the columns in turn."""

    def run(self, x: cute.Tensor, addend: None, adapters: Sequence[Adapter]) -> None:
        first, room, stride = Int32(cute.arch.block_idx()[0]) * ADAPTER_ROWS, _room(2), 32 * ADAPTER_WARPS
        every = [{tile: _Sums(2) for tile in _tiles(adapter)} for adapter in adapters]

        def step(column: Int32) -> None:
            patch = _Patch(first, column, sums_rows=False)
            words = patch.read(x)
            _Patch(first, column + _STEPS_AHEAD * stride, sums_rows=False).prefetch(x)
            for (mask, down, _), tiles in zip(adapters, every, strict=True):
                weights = [_load(down, tile + (lane_index() >> 2), patch.column) for tile in tiles]
                rows = patch.dropped(mask, words)
                for sums, own in zip(tiles.values(), weights, strict=True):
                    for i, b in enumerate(own):
                        for mma in sums.mmas:
                            sums.add(mma, (rows[2 * mma][i], rows[2 * mma + 1][i]), b, x.element_type)

        for_each(32 * _warp(), Int32(x.shape[1]), Int32(stride), step)
        for (_, _, out), tiles in zip(adapters, every, strict=True):
            for tile, sums in tiles.items():
                pairs = [four[i : i + 2] for four in sums.over_warps(room) for i in (0, 2)]
                for row, pair in zip(_Patch(first, Int32(0), sums_rows=False).rows, pairs, strict=True):
                    address = address_of(out, row, tile + 2 * (lane_index() & 3))
                    vectors.store(address, pair, out.element_type, (row < out.shape[0]) & (_warp() == 0))


def _own_columns() -> Int32:
    """In the backward a CTA has 64, and some of the strips of 16 rows, which its warps take in turn."""
    return Int32(cute.arch.block_idx()[0]) * TILE_K


def _own_rows() -> tuple[Int32, Int32]:
    """The first, and the stride."""
    part, parts = Int32(cute.arch.block_idx()[1]), Int32(cute.arch.grid_dim()[1])
    return (part * ADAPTER_WARPS + _warp()) * WARP_ROWS, parts * (ADAPTER_WARPS * WARP_ROWS)


class AdapterWeightGradient(_Kernel):
    """`low_rank.T @ dropout(x)`. An adapter's `down` gets the CTAs' parts of that, as fp32 [part, rank, channel]."""

    def run(self, x: cute.Tensor, addend: None, adapters: Sequence[Adapter]) -> None:
        (first, stride), room = _own_rows(), _room(4)
        every = [{tile: _Sums(4) for tile in _tiles(adapter)} for adapter in adapters]
        patch_at = partial(_Patch, column=_own_columns(), sums_rows=True)

        def step(row: Int32) -> None:
            patch = patch_at(row)
            words = patch.read(x)
            patch_at(row + _STEPS_AHEAD * stride).prefetch(x)
            for (mask, _, low_rank), tiles in zip(adapters, every, strict=True):
                ranks = [[_load(low_rank, i, tile + (lane_index() >> 2), 1)[0] for i in patch.rows] for tile in tiles]
                rows = patch.dropped(mask, words)
                for i in (0, 2):
                    columns = [*map(_transposed, rows[i], rows[i + 1])]
                    for sums, own in zip(tiles.values(), ranks, strict=True):
                        for mma, a in enumerate(columns):
                            sums.add(mma, a, _transposed(own[i], own[i + 1])[0], x.element_type)

        for_each(first, Int32(x.shape[0]), stride, step)
        part, column = Int32(cute.arch.block_idx()[1]), patch_at(first).column
        for (_, out, _), tiles in zip(adapters, every, strict=True):
            for tile, sums in tiles.items():
                totals = sums.over_warps(room)
                for i in (0, 1):
                    address = address_of(out, part, tile + 2 * (lane_index() & 3) + i, column)
                    values = [value for four in totals for value in four[i::2]]
                    vectors.store(address, values, Float32, (column < x.shape[1]) & (_warp() == 0))


class AdapterInputGradient(_Kernel):
    """`dx = addend + sum(dropout(low_rank @ down))`. Each MMA gives a part of that transposed."""

    def run(self, dx: cute.Tensor, addend: cute.Tensor | None, adapters: Sequence[Adapter]) -> None:
        (first, stride), dtype, pair = _own_rows(), dx.element_type, 2 * (lane_index() & 3)
        patch_at = partial(_Patch, column=_own_columns(), sums_rows=True)
        column = patch_at(first).column
        weights = [
            {tile: [*map(_transposed, *[_load(x.down, tile + pair + i, column) for i in (0, 1)])] for tile in _tiles(x)}
            for x in adapters
        ]

        def product(low_rank: cute.Tensor, tiles: dict[int, list[list[Int32]]], row: Int32) -> Packed:
            """For 8 rows, of which a lane gets two."""
            sums = _Sums(4)
            for tile, columns in tiles.items():
                (b,) = _load(low_rank, row + (lane_index() >> 2), tile + pair, 2)
                for mma, a in enumerate(columns):
                    sums.add(mma, a, b, dtype)
            return pack([[value for mma in sums.mmas for value in sums.of(mma)[i::2]] for i in (0, 1)], dtype)

        def step(row: Int32) -> None:
            patch = patch_at(row)
            terms = [] if addend is None else [patch.read(addend)]
            for (mask, _, low_rank), tiles in zip(adapters, weights, strict=True):
                terms.append(patch.dropped(mask, product(low_rank, tiles, row) + product(low_rank, tiles, row + 8)))
            total = terms[0] if len(terms) == 1 else pack(reduce(add, [values_of(x, dtype) for x in terms]), dtype)
            for own, words in zip(patch.rows, total, strict=True):
                ptx.store("global", address_of(dx, own, column), words, _exists(dx, own, column))

        for_each(first, Int32(dx.shape[0]), stride, step)
