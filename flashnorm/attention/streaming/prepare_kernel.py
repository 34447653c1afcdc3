"""The backward's first pass: takes the upstream gradient back through the output norm, computes softmax's delta, and
starts the fp32 sums for dQ with the inner residual's gradient, or with 0."""

from collections.abc import Sequence

import torch
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute

from flashnorm.attention.streaming.variant import PrepareVariant
from flashnorm.device import ptx, remainders
from flashnorm.device.dtypes import DSL_DTYPES, stand_in
from flashnorm.device.pieces import Piece, RowSums, add, elementwise
from flashnorm.device.tiles import GlobalRows
from flashnorm.rowwise.norm_kernels import all_rows_first
from flashnorm.rowwise.thread import NormGradient, RowThread, Settings, stand_in_tokens


class PrepareBackward:
    def __init__(self, variant: PrepareVariant) -> None:
        self.variant = variant

    def stand_ins(self) -> tuple[object, ...]:
        rows, softmax = self.variant
        normed = rows.norm is not None
        wanted = (True, normed or softmax, softmax, normed and rows.residual, normed, True)
        dtypes = (None, None, torch.int8, None, None, torch.float32)
        tensors = tuple(stand_in_tokens(rows, present, dtype) for present, dtype in zip(wanted, dtypes, strict=True))
        return tensors, stand_in(torch.float32, 4), stand_in(torch.float32, 4), Settings.stand_in(rows)

    @cute.jit
    def __call__(
        self,
        tensors: Sequence[cute.Tensor | None],
        delta: cute.Tensor,
        sums: cute.Tensor,
        settings: Settings,
        stream: CUstream,
    ) -> None:
        """`tensors` are the upstream gradient, `p @ v`, its remainders, the normalised query, dO and dQ's sums."""
        rows = all_rows_first(tensors)
        shape = settings.launch_shape(self.variant.rows, rows[0])
        self.prepare_backward(rows, delta, sums, settings).launch(**shape, stream=stream)

    @cute.kernel
    def prepare_backward(
        self, rows: Sequence[cute.Tensor | None], mDelta: cute.Tensor, mSums: cute.Tensor, settings: Settings
    ) -> None:
        _prepare(self.variant, RowThread(self.variant.rows, settings, rows[0]), rows, mDelta, mSums)


def _prepare(
    variant: PrepareVariant,
    thread: RowThread,
    rows: Sequence[cute.Tensor | None],
    mDelta: cute.Tensor,
    mSums: cute.Tensor,
) -> None:
    mUpstream, mAttended, mRemainders, mQueries, mGradient, mDq = rows
    dtype, through_norm = DSL_DTYPES[variant.rows.dtype], NormGradient(thread)

    def rounded(piece: Piece) -> Piece:
        (values,) = piece
        words = [ptx.pack(values[i], values[i + 1], dtype) for i in range(0, len(values), 2)]
        return [[x for word in words for x in ptx.unpack(word, dtype)]]

    def step(index: Int32) -> None:
        token = thread.token(index)
        upstream = thread.read(mUpstream, token)
        attended = upstream if mAttended is None else thread.read(mAttended, token)
        if mRemainders is not None:
            row = GlobalRows.of(mRemainders, token.batch, thread.head, token.row, Int32(1)).address
            attended = [
                [remainders.restore(attended(j)[0], dtype, row, thread.column(j), token.owned & thread.has(j))]
                for j in thread.pieces
            ].__getitem__
        gradient = [upstream(j) for j in thread.pieces]
        if mGradient is not None:
            queries = None if mQueries is None else thread.read(mQueries, token)
            x = attended if queries is None else [add(attended(j), queries(j)) for j in thread.pieces].__getitem__
            gradient = list(through_norm(x, upstream, token))
            thread.write(mGradient, token, gradient)
        zeros = [elementwise(lambda _: Float32(0.0), piece) for piece in gradient]
        thread.write(mDq, token, gradient if variant.rows.residual else zeros)
        if variant.softmax:
            products = RowSums()
            for j, piece in enumerate(gradient):
                # dP comes from the rounded dO, and delta has to cancel against it.
                products.add(piece if mGradient is None else rounded(piece), times=attended(j))
            offset = Int64(token.batch) * mDelta.stride[1] + Int64(thread.head) * mDelta.stride[2] + Int64(token.row)
            wanted = token.exists & thread.works & (thread.lane == 0)
            ptx.store(
                "global", Int64(mDelta.iterator.toint()) + 4 * offset, thread.head_total(products.result()), wanted
            )

    thread.for_each_token(step)
    through_norm.write_sums(mSums)
