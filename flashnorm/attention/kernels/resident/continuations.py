"""Adds to a sequence's dK and dV what later shares of the backward found for it, in the order of the shares."""

import cutlass
import torch
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64, cute

from flashnorm.attention.kernels.resident.config import Continuations
from flashnorm.device import ptx, vectors
from flashnorm.device.control import Invariant
from flashnorm.device.dtypes import DSL_DTYPES
from flashnorm.device.jagged import Sequences
from flashnorm.device.tiles import lane_index
from flashnorm.device.vectors import Vector

_THREADS, _VALUES, _IN_FLIGHT = 256, 8, 4


class AddContinuations:
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = DSL_DTYPES[dtype]

    @cute.jit
    def __call__(
        self,
        continuations: Continuations,
        dk: cute.Tensor,
        dv: cute.Tensor,
        cu_seqlens_k: cute.Tensor,
        key_rows: Int32,
        stream: CUstream,
    ) -> None:
        """All tensors are contiguous, and `dk` and `dv` are [1, key, column, channel]."""
        shares, keys, columns, channels = continuations.dk.shape
        grid = cute.ceil_div(keys * columns * channels, _THREADS * _VALUES), shares, 2
        self.add_continuations(continuations, dk, dv, cu_seqlens_k, key_rows).launch(
            grid=grid, block=(_THREADS, 1, 1), stream=stream
        )

    @cute.kernel
    def add_continuations(
        self, continuations: Continuations, mDk: cute.Tensor, mDv: cute.Tensor, cu_seqlens: cute.Tensor, rows: Int32
    ) -> None:
        keys = Sequences(cu_seqlens, Int32(cute.size(cu_seqlens) - 1), rows)
        Adder(self.dtype, continuations, mDk, mDv).run(keys)


class Adder(Invariant):
    """A thread has eight values. Of the shares that continue a sequence, the first one's threads do the work of all."""

    def __init__(self, dtype: ptx.DType, continuations: Continuations, mDk: cute.Tensor, mDv: cute.Tensor) -> None:
        block, self.share, is_dv = cute.arch.block_idx()
        self.dtype, self.sequences = dtype, continuations.sequences
        self.shares, self.most_keys, columns, channels = continuations.dk.shape
        self.row_bytes = Int64(2 * columns * channels)
        self.offset = Int64(block * _THREADS + cute.arch.thread_idx()[0]) * (2 * _VALUES)
        self.whole, self.parts = (
            ptx.select(is_dv == 1, Int64(dv.iterator.toint()), Int64(dk.iterator.toint()), Int64) + self.offset
            for dk, dv in ((mDk, mDv), (continuations.dk, continuations.dv))
        )

    def continues(self, share: Int32, sequence: Int32) -> Boolean:
        return (share < self.shares) & (self.sequences[cutlass.min(share, self.shares - 1)] == sequence)

    def add(self, total: cute.Tensor, sources: list[tuple[Int64, Boolean]]) -> None:
        for vector in [Vector.load(address, self.dtype, _VALUES, wanted) for address, wanted in sources]:
            for i, x in enumerate(vector.values()):
                total[i] += x

    def add_shares(self, total: cute.Tensor, first: Int32, sequence: Int32, exists: Boolean) -> None:
        shares, size = [first + i for i in range(_IN_FLIGHT)], self.row_bytes * self.most_keys
        self.add(total, [(self.parts + size * share, exists & self.continues(share, sequence)) for share in shares])

    @cute.jit
    def run(self, keys: cutlass.Constexpr[Sequences]) -> None:
        sequence, first, end = self.sequences[self.share], Int32(self.shares), Int32(0)
        if sequence >= 0:
            for done in cutlass.range(0, self.shares, 32, unroll=1):
                found = cute.arch.vote_ballot_sync(self.continues(done + lane_index(), sequence))
                if found != 0:
                    first = Int32(cutlass.min(first, done + Int32(cute.arch.popc((found - 1) & ~found))))
                    end = done + 32
        if first == self.share:
            span, total = keys.span(sequence), cute.make_rmem_tensor(_VALUES, Float32)
            exists = self.offset < self.row_bytes * cutlass.min(span.length, self.most_keys)
            total.fill(0.0)
            self.add(total, [(self.whole + self.row_bytes * span.start, exists)])
            for share in cutlass.range(first, cutlass.min(end, self.shares), _IN_FLIGHT, unroll=1):
                self.add_shares(total, share, sequence, exists)
            values = [total[i] for i in range(_VALUES)]
            vectors.store(self.whole + self.row_bytes * span.start, values, self.dtype, exists)
