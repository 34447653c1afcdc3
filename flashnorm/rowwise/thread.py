"""One thread's part in a row-wise kernel. It keeps its head and channels, and takes every so many tokens."""

import operator
from collections.abc import Callable, Iterable
from typing import NamedTuple

import cutlass
import torch
from cutlass import Boolean, Float32, Int32, Int64, cute

from flashnorm.device import ptx, rope, vectors
from flashnorm.device.control import Invariant
from flashnorm.device.dtypes import stand_in, stand_in_rows
from flashnorm.device.jagged import Sequences
from flashnorm.device.norm import Channels, RowNorm, Statistics
from flashnorm.device.pieces import Piece, Source, across_lanes, elementwise
from flashnorm.device.tiles import GlobalRows, lane_index
from flashnorm.device.vectors import Vector
from flashnorm.rowwise.variant import Variant


class Settings(NamedTuple):
    cu_seqlens: cute.Tensor | None
    weight: cute.Tensor | None
    bias: cute.Tensor | None
    tables: rope.Tables
    eps: Float32
    weight_offset: Float32
    slots: Int32  # tokens that the grid takes at a time

    @classmethod
    def stand_in(cls, variant: Variant) -> "Settings":
        dtypes = (torch.int32 if variant.packed else None, *(variant.norm or [None] * 4)[2:])
        cu_seqlens, weight, bias = (stand_in(dtype, 1) for dtype in dtypes)
        return cls(cu_seqlens, weight, bias, rope.Tables.stand_in(variant.rope), Float32(0), Float32(0), Int32(0))

    def launch_shape(self, variant: Variant, like: cute.Tensor) -> dict[str, tuple[Int32 | int, ...]]:
        layout = variant.layout
        ctas = self.slots
        if variant.spanned_heads == 1:
            ctas = cute.ceil_div(self.slots * like.shape[2] * layout.lanes, layout.threads)
        return {"grid": (ctas, 1, 1), "block": (layout.threads, 1, 1)}


def stand_in_tokens(variant: Variant, present: bool = True, dtype: torch.dtype | None = None) -> cute.Tensor | None:
    return stand_in_rows(dtype or variant.dtype, variant.rank, variant.head_dim) if present else None


class Token(NamedTuple):
    batch: Int32
    row: Int32
    exists: Boolean
    owned: Boolean  # by a sequence; the other packed rows read as zeros, and get zeros


class RowThread(Invariant):
    """Pieces 2u and 2u + 1 are the vectors of the thread's unit u."""

    def __init__(self, variant: Variant, settings: Settings, like: cute.Tensor) -> None:
        self.variant, self.settings, self.layout = variant, settings, variant.layout
        self.thread, block = Int32(cute.arch.thread_idx()[0]), Int32(cute.arch.block_idx()[0])
        self.rows, self.tokens, heads = Int32(like.shape[0]), Int32(like.shape[0] * like.shape[3]), Int32(like.shape[2])
        self.lane, shift = self.thread & (self.layout.lanes - 1), self.layout.lanes.bit_length() - 1
        if variant.spanned_heads == 1:
            row = (block * self.layout.threads + self.thread) >> shift
            self.slot, self.head = row // heads, row % heads
            self.works = self.slot < settings.slots
        else:
            self.slot, self.head = block, cutlass.min(self.thread >> shift, heads - 1)
            self.works = self.thread >> shift < heads
        count = Int32(0 if settings.cu_seqlens is None else cute.size(settings.cu_seqlens) - 1)
        self.first_owned, self.end_owned = Sequences(settings.cu_seqlens, count, self.rows).owned()
        self.smem = cutlass.memory.SmemAllocator()
        self.warp_sums = Int32(self.smem.allocate(8 * 32, byte_alignment=16).toint())
        self.pieces = range(2 * self.layout.units)
        self.norm = variant.norm and RowNorm(
            centred=variant.norm.centred,
            width=variant.spanned_heads * variant.head_dim,
            pieces=len(self.pieces),
            total=self.total,
            eps=settings.eps,
            weight=self.staged(settings.weight, settings.weight_offset),
            bias=self.staged(settings.bias, Float32(0.0)),
        )

    def _unit_start(self, j: int) -> Int32:
        """In pairs of channels."""
        return (self.lane + j // 2 * self.layout.lanes) * self.layout.vector

    def column(self, j: int) -> Int32:
        start, turning, half = self._unit_start(j), self.variant.rope, self.variant.head_dim // 2
        if turning is None or turning.interleaved or turning.half == half:
            return start + j % 2 * half
        return start + ptx.select(start < turning.half, j % 2 * turning.half, half if j % 2 else turning.half, Int32)

    def has(self, j: int) -> Boolean:
        half = self.variant.head_dim // 2
        whole = (j // 2 + 1) * self.layout.lanes * self.layout.vector <= half
        return self.works if whole else self.works & (self._unit_start(j) < half)

    def staged(self, parameter: cute.Tensor | None, offset: Float32) -> Channels | None:
        """Shared memory as an extension of each thread's registers: it reads back only what it wrote."""
        if parameter is None:
            return None
        run = min(self.layout.vector, 4)
        runs, stride = self.layout.vector // run, 4 * run * self.layout.threads
        own = Int32(self.smem.allocate(stride * runs * len(self.pieces), byte_alignment=16).toint())
        own += 4 * run * self.thread
        first = self.head * self.variant.head_dim % cute.size(parameter)
        for j in self.pieces:
            column = first + cutlass.min(self.column(j), self.variant.head_dim - self.layout.vector)
            for i in range(runs):
                values = [Float32(parameter[column + i * run + k]) + offset for k in range(run)]
                ptx.store("shared", own + (j * runs + i) * stride, values)
        return lambda j: [
            x for i in range(runs) for x in ptx.load("shared", own + (j * runs + i) * stride, Float32, run)
        ]

    def head_total(self, values: list[Float32]) -> list[Float32]:
        return across_lanes(values, self.layout.lanes, operator.add)

    def total(self, values: list[Float32]) -> list[Float32]:
        if self.variant.spanned_heads == 1 and self.layout.lanes <= 32:
            return self.head_total(values)
        values, warps = across_lanes(values, 32, operator.add), self.layout.threads // 32
        if warps == 1:
            return values
        cute.arch.sync_threads()  # everyone has read the previous sums
        ptx.store("shared", self.warp_sums + 8 * (self.thread >> 5), values, wanted=lane_index() == 0)
        cute.arch.sync_threads()
        sums = ptx.load("shared", self.warp_sums + 8 * cutlass.min(lane_index(), warps - 1), Float32, len(values))
        return across_lanes([ptx.select(lane_index() < warps, x, 0.0) for x in sums], 32, operator.add)

    @cute.jit
    def for_each_token(self, action: cutlass.Constexpr[Callable[[Int32], None]]) -> None:
        """All threads go round equally often, so an index may be past the last token."""
        for first in cutlass.range(0, self.tokens, self.settings.slots, unroll=1):
            action(first + self.slot)

    def token(self, index: Int32) -> Token:
        batch = Int32(cutlass.Uint32(index) // cutlass.Uint32(self.rows)) if self.variant.rank == 4 else Int32(0)
        row, exists = index - batch * self.rows, index < self.tokens
        owned = exists & (row >= self.first_owned) & (row < self.end_owned) if self.variant.packed else exists
        return Token(batch, row, exists, owned)

    def _addresses(self, tensor: cute.Tensor, token: Token) -> list[Int64]:
        start = GlobalRows.of(tensor, token.batch, self.head, token.row, Int32(1)).address
        return [start + Int64(self.column(j) * (tensor.element_type.width // 8)) for j in self.pieces]

    def load(self, tensor: cute.Tensor, token: Token) -> list[Vector]:
        return [
            Vector.load(address, tensor.element_type, self.layout.vector, token.owned & self.has(j))
            for j, address in enumerate(self._addresses(tensor, token))
        ]

    def prefetch(self, tensor: cute.Tensor, token: Token) -> None:
        for j, address in enumerate(self._addresses(tensor, token)):
            ptx.prefetch_to_l2(address, token.owned & self.has(j))

    def source(self, loaded: list[Vector]) -> Source:
        if len(loaded) * self.layout.vector <= 16:
            return [[vector.values()] for vector in loaded].__getitem__
        # Unpacked anew for each walk, or a long row would spill.
        return lambda j: [loaded[j]._replace(words=list(map(ptx.opaque, loaded[j].words))).values()]

    def read(self, tensor: cute.Tensor, token: Token) -> Source:
        return self.source(self.load(tensor, token))

    def write(self, tensor: cute.Tensor, token: Token, pieces: Iterable[Piece]) -> None:
        for j, (address, (values,)) in enumerate(zip(self._addresses(tensor, token), pieces, strict=True)):
            kept = [ptx.select(token.owned, x, 0.0) for x in values] if self.variant.packed else values
            vectors.store(address, kept, tensor.element_type, token.exists & self.has(j))

    def statistics(self, x: Source, token: Token) -> Statistics:
        def drop_padding(j: int, piece: Piece) -> Piece:
            return elementwise(lambda value: ptx.select(self.has(j), value, 0.0), piece)

        assert self.norm is not None
        mean, (rstd,), _ = self.norm.statistics(x, drop_padding=drop_padding if self.layout.padded else None)
        return Statistics(mean, [ptx.select(token.owned & self.works, rstd, 0.0)])

    def rotation(self, token: Token) -> Callable[[Source, bool], Source]:
        """Starts loading the token's angles. The result turns a source, forwards or, given True, backwards."""
        turning, vector = self.variant.rope, self.layout.vector
        if turning is None:
            return lambda x, _: x
        partial = 2 * turning.half < self.variant.head_dim

        def fetch(j: int) -> tuple[list[Vector], Boolean]:
            pair = self.column(j) >> 1 if turning.interleaved else self._unit_start(j)
            count, turns = vector // 2 if turning.interleaved else vector, pair < turning.half
            places = self.settings.tables.row(token.batch, token.row, pair)
            return [Vector.load(at, dtype, count, token.owned & turns & self.has(j)) for at, dtype in places], turns

        angles = {j: fetch(j) for j in self.pieces[:: 1 if turning.interleaved else 2]}

        def turn(x: Source, backward: bool) -> Source:
            pieces = []
            for j, (tables, turns) in angles.items():
                cos_and_sin = [table.values() for table in tables]
                before = [x(j)[0]] if turning.interleaved else [x(j)[0], x(j + 1)[0]]
                if turning.interleaved:
                    after = [rope.turn_neighbours(before[0], cos_and_sin, backward)]
                else:
                    after = rope.turn_halves(before[0], before[1], cos_and_sin, backward)
                if partial:
                    after = elementwise(lambda new, old, turns=turns: ptx.select(turns, new, old), after, before)
                pieces += [[values] for values in after]
            return pieces.__getitem__

        return turn


class ParameterSums(Invariant):
    """A thread's columns of a weight's or a bias's gradient, over its tokens."""

    def __init__(self, thread: RowThread) -> None:
        self.thread, self.vector = thread, thread.layout.vector
        self.sums = cute.make_rmem_tensor(self.vector * len(thread.pieces), Float32)
        self.sums.fill(0.0)

    def __call__(self, j: int, piece: Piece) -> None:
        for i, value in enumerate(piece[0]):
            self.sums[self.vector * j + i] += value

    def write(self, destination: cute.Tensor) -> None:
        """`destination` is a contiguous [slot, head, channel]."""
        thread = self.thread
        first = (Int64(thread.slot) * destination.shape[1] + thread.head) * thread.variant.head_dim
        for j in thread.pieces:
            address = Int64(destination.iterator.toint()) + 4 * (first + thread.column(j))
            values = [self.sums[self.vector * j + i] for i in range(self.vector)]
            vectors.store(address, values, Float32, thread.has(j))


class NormGradient(Invariant):
    """Takes gradients back through the thread's norm, and keeps the sums for its parameters."""

    def __init__(self, thread: RowThread) -> None:
        self.thread = thread
        self.sums = [None if x is None else ParameterSums(thread) for x in thread.settings[1:3]]

    def __call__(self, x: Source, upstream: Source, token: Token) -> Iterable[Piece]:
        assert self.thread.norm is not None
        statistics = self.thread.statistics(x, token)
        return self.thread.norm.backward(x, upstream, statistics, weight_sums=self.sums[0], bias_sums=self.sums[1])

    def write_sums(self, mSums: cute.Tensor) -> None:
        """`mSums` is [parameter, slot, head, channel]."""
        for index, sums in enumerate(sums for sums in self.sums if sums is not None):
            sums.write(mSums[index, None, None, None])
