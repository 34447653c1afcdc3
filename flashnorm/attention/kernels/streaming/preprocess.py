"""The backward's first pass: takes the upstream gradient back through the output norm, computes softmax's delta, and
starts the fp32 sums for dQ with the inner residual's gradient, or with 0. The LSE's gradient is part of delta."""

from typing import NamedTuple

from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, cute

from flashnorm.attention.kernels.common import SavedStatistics
from flashnorm.attention.kernels.streaming.config import PreprocessConfig
from flashnorm.device import ptx, remainders
from flashnorm.device.dtypes import DSL_DTYPES
from flashnorm.device.fragments import Fragment, RowSums, add
from flashnorm.device.vectors import Vector
from flashnorm.rowwise.kernels.config import Settings
from flashnorm.rowwise.kernels.thread import NormGradient, RowThread, Token, all_rows_first, launch_shape


class Rows(NamedTuple):
    upstream: cute.Tensor
    attended: cute.Tensor | None  # p @ v
    normalised_q: cute.Tensor | None
    dout: cute.Tensor | None  # the gradient of p @ v, if there is an output norm
    dq_accum: cute.Tensor | None  # unless it has another head size than the output
    remainders: tuple[cute.Tensor, ...]  # of `attended`, by level


class BackwardPreprocess:
    def __init__(self, config: PreprocessConfig) -> None:
        self.config = config

    @cute.jit
    def __call__(
        self,
        upstream: cute.Tensor,
        attended: cute.Tensor | None,
        remainders: tuple[cute.Tensor, ...],
        normalised_q: cute.Tensor | None,
        dout: cute.Tensor | None,
        dq_accum: cute.Tensor | None,
        dlse: cute.Tensor | None,
        delta: cute.Tensor,
        sums: cute.Tensor,
        settings: Settings,
        stream: CUstream,
    ) -> None:
        rows = Rows._make(
            [*all_rows_first(upstream, attended, normalised_q, dout, dq_accum), tuple(all_rows_first(*remainders))]
        )
        shape = launch_shape(self.config.rows, settings, rows.upstream)
        self.backward_preprocess(rows, dlse, delta, sums, settings).launch(**shape, stream=stream)

    @cute.kernel
    def backward_preprocess(
        self, rows: Rows, mDlse: cute.Tensor | None, mDelta: cute.Tensor, mSums: cute.Tensor, settings: Settings
    ) -> None:
        _preprocess(
            self.config, RowThread(self.config.rows, settings, rows.upstream, *rows[:3]), rows, mDlse, mDelta, mSums
        )


def _zero_row(thread: RowThread, sums: cute.Tensor, token: Token) -> None:
    """Neighbouring lanes store neighbouring vectors, so that each store fills whole sectors."""
    start = thread.row_address(sums, token)
    for first in range(0, thread.config.head_dim, 4 * thread.layout.lanes):
        column = first + 4 * thread.lane
        wanted = token.exists & thread.works & (column < thread.config.head_dim)
        ptx.store("global", start + Int64(4 * column), [Int32(0)] * 4, wanted)


def _preprocess(
    config: PreprocessConfig,
    thread: RowThread,
    rows: Rows,
    mDlse: cute.Tensor | None,
    mDelta: cute.Tensor,
    mSums: cute.Tensor,
) -> None:
    mUpstream, mAttended, mQueries, mGradient, mDq, levels = rows
    dtype, through_norm = DSL_DTYPES[config.rows.dtype], NormGradient(thread)

    def rounded(fragment: Fragment) -> Fragment:
        return [Vector.rounded(fragment[0], dtype).values()]

    def step(index: Int32) -> None:
        token = thread.token(index)
        upstream = thread.read(mUpstream, token)
        attended = upstream if mAttended is None else thread.read(mAttended, token)
        if levels:
            starts = [thread.row_address(x, token) for x in levels]
            pairs = [
                [
                    remainders.load_run(x, thread.column(j), thread.layout.vector, token.owned & thread.has(j))
                    for x in starts
                ]
                for j in thread.fragments
            ]
            attended = [
                [remainders.restore_levels(attended(j)[0], pairs[j], dtype)] for j in thread.fragments
            ].__getitem__
        gradient = [upstream(j) for j in thread.fragments]
        if mGradient is not None:
            queries = None if mQueries is None else thread.read(mQueries, token)
            x = attended if queries is None else [add(attended(j), queries(j)) for j in thread.fragments].__getitem__
            gradient = list(through_norm(x, upstream, token))
            thread.write(mGradient, token, gradient)
        if mDq is not None:
            thread.write(mDq, token, gradient) if config.rows.residual else _zero_row(thread, mDq, token)
        if config.softmax:
            products = RowSums()
            for j, fragment in enumerate(gradient):
                # dP comes from the rounded dO, and delta has to cancel against it.
                products.add(fragment if mGradient is None else rounded(fragment), times=attended(j))
            (delta,), own = thread.head_total(products.result()), (token.batch, thread.head, token.row)
            if mDlse is not None:
                exists = Int32(token.owned & thread.works)
                delta -= SavedStatistics(["dlse"], mDlse, *own, exists).read([Int32(0)])["dlse"][0]
            wanted = token.exists & thread.works & (thread.lane == 0)
            SavedStatistics(["delta"], mDelta, *own, Int32(1)).put(Int32(0), {"delta": delta}, wanted)

    thread.for_each_token(step)
    through_norm.write_sums(mSums)
