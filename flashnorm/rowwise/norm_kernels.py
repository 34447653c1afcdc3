"""A norm across all heads of a token, forward and backward. A CTA takes one token at a time."""

import operator
from collections.abc import Iterable
from typing import NamedTuple

import cutlass
import torch
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64, cute

from flashnorm.device import ptx
from flashnorm.device.control import Invariant
from flashnorm.device.dtypes import DSL_DTYPES, stand_in, stand_in_rows
from flashnorm.device.jagged import Sequences, rows_first
from flashnorm.device.norm import Channels, ColumnSums, RowNorm, Statistics
from flashnorm.device.pieces import Piece, Source, across_lanes, add, elementwise
from flashnorm.device.tiles import GlobalRows, lane_index
from flashnorm.rowwise.variant import VECTOR, Variant


class Settings(NamedTuple):
    cu_seqlens: cute.Tensor | None
    weight: cute.Tensor | None
    bias: cute.Tensor | None
    eps: Float32
    weight_offset: Float32

    @classmethod
    def stand_in(cls, variant: Variant) -> "Settings":
        dtypes = (torch.int32 if variant.packed else None, variant.norm.weight_dtype, variant.norm.bias_dtype)
        cu_seqlens, weight, bias = (stand_in(dtype, 1) for dtype in dtypes)
        return cls(cu_seqlens, weight, bias, Float32(0), Float32(0))


class Token(NamedTuple):
    batch: Int32
    row: Int32
    owned: Boolean  # by a sequence; the other packed rows read as zeros, and get zeros


class RowCta(Invariant):
    """Piece j of thread t is vector `j * threads + t` of the token."""

    def __init__(self, variant: Variant, settings: Settings, like: cute.Tensor) -> None:
        self.variant, self.dtype = variant, DSL_DTYPES[variant.dtype]
        self.thread = Int32(cute.arch.thread_idx()[0])
        self.rows, self.tokens = Int32(like.shape[0]), Int32(like.shape[0] * like.shape[3])
        count = Int32(0 if settings.cu_seqlens is None else cute.size(settings.cu_seqlens) - 1)
        self.first_owned, self.end_owned = Sequences(settings.cu_seqlens, count, self.rows).owned()
        self.smem = cutlass.memory.SmemAllocator()
        self.warp_sums = Int32(self.smem.allocate(8 * 32, byte_alignment=16).toint())
        self.pieces = range(variant.vectors_per_thread)
        self.norm = RowNorm(
            centred=variant.norm.centred,
            width=variant.width,
            pieces=len(self.pieces),
            total=self.total,
            eps=settings.eps,
            weight=self.staged(settings.weight, settings.weight_offset),
            bias=self.staged(settings.bias, Float32(0.0)),
        )

    def column(self, j: int) -> Int32:
        return (self.thread + j * self.variant.threads) * VECTOR

    def exists(self, j: int) -> Boolean:
        return self.column(j) < self.variant.width

    def staged(self, parameter: cute.Tensor | None, offset: Float32) -> Channels | None:
        """Shared memory as an extension of each thread's registers: it reads back only what it wrote."""
        if parameter is None:
            return None
        half_bytes = 16 * self.variant.threads
        start = Int32(self.smem.allocate(2 * half_bytes * len(self.pieces), byte_alignment=16).toint())
        own = start + 16 * self.thread
        for j in self.pieces:
            column = cutlass.min(self.column(j), self.variant.width - VECTOR)
            for half in (0, 1):
                values = [Float32(parameter[column + 4 * half + i]) + offset for i in range(4)]
                ptx.store("shared", own + (2 * j + half) * half_bytes, values)
        return lambda j: [
            x for half in (0, 1) for x in ptx.load("shared", own + (2 * j + half) * half_bytes, Float32, 4)
        ]

    def total(self, values: list[Float32]) -> list[Float32]:
        values, warps = across_lanes(values, 32, operator.add), self.variant.threads // 32
        if warps == 1:
            return values
        cute.arch.sync_threads()  # everyone has read the previous sums
        ptx.store("shared", self.warp_sums + 8 * (self.thread >> 5), values, wanted=lane_index() == 0)
        cute.arch.sync_threads()
        sums = ptx.load("shared", self.warp_sums + 8 * cutlass.min(lane_index(), warps - 1), Float32, len(values))
        return across_lanes([ptx.select(lane_index() < warps, x, 0.0) for x in sums], 32, operator.add)

    def token(self, index: Int32) -> Token:
        batch = index // self.rows
        row = index - batch * self.rows
        return Token(batch, row, (row >= self.first_owned) & (row < self.end_owned))

    def address(self, tensor: cute.Tensor, token: Token, j: int) -> Int64:
        head, channel = self.column(j) // self.variant.head_dim, self.column(j) % self.variant.head_dim
        return GlobalRows.of(tensor, token.batch, head, token.row, Int32(1)).address + Int64(2 * channel)

    def read(self, tensor: cute.Tensor, token: Token) -> Source:
        vectors = [
            ptx.load_or(0, self.address(tensor, token, j), token.owned & self.exists(j), Int32, 4) for j in self.pieces
        ]
        return lambda j: [[x for word in vectors[j] for x in ptx.unpack(ptx.opaque(word), self.dtype)]]

    def write(self, tensor: cute.Tensor, token: Token, pieces: Iterable[Piece]) -> None:
        for j, (values,) in enumerate(pieces):
            words = [ptx.pack(values[i], values[i + 1], self.dtype) for i in range(0, VECTOR, 2)]
            words = [ptx.select(token.owned, word, 0, Int32) for word in words]
            ptx.store("global", self.address(tensor, token, j), words, wanted=self.exists(j))

    def statistics(self, x: Source, token: Token) -> Statistics:
        def drop_padding(j: int, piece: Piece) -> Piece:
            whole = (j + 1) * self.variant.threads * VECTOR <= self.variant.width
            return piece if whole else elementwise(lambda value: ptx.select(self.exists(j), value, 0.0), piece)

        mean, (rstd,), _ = self.norm.statistics(x, drop_padding=drop_padding)
        return Statistics(mean, [ptx.select(token.owned, rstd, 0.0)])


class ParameterSums(Invariant):
    """A thread's columns of a weight's or a bias's gradient, over the CTA's tokens."""

    def __init__(self, cta: RowCta) -> None:
        self.cta = cta
        self.sums = cute.make_rmem_tensor(VECTOR * len(cta.pieces), Float32)
        self.sums.fill(0.0)

    def __call__(self, j: int, piece: Piece) -> None:
        for i, value in enumerate(piece[0]):
            self.sums[VECTOR * j + i] += value

    def write(self, destination: cute.Tensor) -> None:
        for j in self.cta.pieces:
            for half in (0, 4):
                address = Int64(destination.iterator.toint()) + Int64(4 * (self.cta.column(j) + half))
                values = [self.sums[VECTOR * j + half + i] for i in range(4)]
                ptx.store("global", address, values, wanted=self.cta.exists(j))


def _stand_in_rows(variant: Variant) -> cute.Tensor:
    return stand_in_rows(variant.dtype, 3 if variant.packed else 4, variant.head_dim)


class NormForward:
    def __init__(self, variant: Variant) -> None:
        self.variant = variant

    def stand_ins(self) -> tuple[object, ...]:
        x, residual, out = (_stand_in_rows(self.variant) for _ in range(3))
        return x, residual if self.variant.residual else None, out, Settings.stand_in(self.variant), Int32(0)

    @cute.jit
    def __call__(
        self,
        x: cute.Tensor,
        residual: cute.Tensor | None,
        out: cute.Tensor,
        settings: Settings,
        ctas: Int32,
        stream: CUstream,
    ) -> None:
        mResidual = None if cutlass.const_expr(residual is None) else rows_first(residual)
        self.norm_forward(rows_first(x), mResidual, rows_first(out), settings).launch(
            grid=(ctas, 1, 1), block=(self.variant.threads, 1, 1), stream=stream
        )

    @cute.kernel
    def norm_forward(
        self, mX: cute.Tensor, mResidual: cute.Tensor | None, mOut: cute.Tensor, settings: Settings
    ) -> None:
        cta = RowCta(self.variant, settings, mX)
        for index in cutlass.range(cute.arch.block_idx()[0], cta.tokens, cute.arch.grid_dim()[0], unroll=1):
            _normalise(cta, index, mX, mResidual, mOut)


def _normalise(cta: RowCta, index: Int32, mX: cute.Tensor, mResidual: cute.Tensor | None, mOut: cute.Tensor) -> None:
    token = cta.token(index)
    x, residual = cta.read(mX, token), None if mResidual is None else cta.read(mResidual, token)
    statistics = cta.statistics(x, token)
    pieces = (cta.norm.apply(j, x(j), statistics) for j in cta.pieces)
    cta.write(mOut, token, pieces if residual is None else (add(y, residual(j)) for j, y in enumerate(pieces)))


class NormBackward:
    def __init__(self, variant: Variant) -> None:
        self.variant = variant

    def stand_ins(self) -> tuple[object, ...]:
        rows = (_stand_in_rows(self.variant) for _ in range(3))
        return (*rows, stand_in(torch.float32, 4), Settings.stand_in(self.variant))

    @cute.jit
    def __call__(
        self,
        x: cute.Tensor,
        upstream: cute.Tensor,
        dx: cute.Tensor,
        parameter_sums: cute.Tensor,
        settings: Settings,
        stream: CUstream,
    ) -> None:
        """`parameter_sums` is contiguous: [parameter, CTA, head, channel]."""
        self.norm_backward(rows_first(x), rows_first(upstream), rows_first(dx), parameter_sums, settings).launch(
            grid=(parameter_sums.shape[1], 1, 1), block=(self.variant.threads, 1, 1), stream=stream
        )

    @cute.kernel
    def norm_backward(
        self, mX: cute.Tensor, mUpstream: cute.Tensor, mDx: cute.Tensor, mSums: cute.Tensor, settings: Settings
    ) -> None:
        cta = RowCta(self.variant, settings, mX)
        weight_sums = None if cutlass.const_expr(settings.weight is None) else ParameterSums(cta)
        bias_sums = None if cutlass.const_expr(settings.bias is None) else ParameterSums(cta)
        for index in cutlass.range(cute.arch.block_idx()[0], cta.tokens, cute.arch.grid_dim()[0], unroll=1):
            _differentiate(cta, index, mX, mUpstream, mDx, weight_sums, bias_sums)
        _write_sums(mSums, weight_sums, bias_sums)


def _differentiate(
    cta: RowCta,
    index: Int32,
    mX: cute.Tensor,
    mUpstream: cute.Tensor,
    mDx: cute.Tensor,
    weight_sums: ColumnSums | None,
    bias_sums: ColumnSums | None,
) -> None:
    token = cta.token(index)
    x, upstream = cta.read(mX, token), cta.read(mUpstream, token)
    statistics = cta.statistics(x, token)
    cta.write(mDx, token, cta.norm.backward(x, upstream, statistics, weight_sums=weight_sums, bias_sums=bias_sums))


def _write_sums(mSums: cute.Tensor, *candidates: ParameterSums | None) -> None:
    for slot, sums in enumerate(sums for sums in candidates if sums is not None):
        sums.write(mSums[slot, cute.arch.block_idx()[0], None, None])
