"""The run-time arguments of the head's row-wise kernels."""

from typing import NamedTuple

from flashnorm.device.config import Array, Float, Int

STRETCH = 64  # of the sorted targets: the most that one warp sums row by row
CTA_THREADS, CLUSTER_CTAS = 1024, 8  # the most that share a row of logits


class Rows(NamedTuple):
    """What turns a row of products into its results."""

    targets: Array  # int64
    ignore_index: tuple[Int, Int]  # its low and its high word
    words: Int
    softcap: Float | None
    scale: Float  # multiplies the capped logits. It is positive.
    sign: Float  # of the losses: -1 makes them log-probabilities


class Values(NamedTuple):
    """A result for each row, which is 0 if the row is ignored."""

    losses: Array
    lse: Array | None
    entropy: Array | None
    is_top1: Array | None  # int32


class Upstreams(NamedTuple):
    """The gradients of the values, as [rows, 1] with any stride."""

    losses: Array | None = None  # 1 if there is none
    lse: Array | None = None
    entropy: Array | None = None


class Gradient(NamedTuple):
    """Of the logits."""

    matrix: Array  # may be the logits' own
    factors: Array  # get 0 for an ignored row, and otherwise 1
    upstreams: Upstreams
    boost: Float


class TargetLogits(NamedTuple):
    words: Array  # int32: negative if ignored, and the vocabulary's size if out of range
    exact: Array
    rounded: Array | None  # as the GEMM rounds the others


class Exponentials(NamedTuple):
    """What the GEMM's epilogue left."""

    peaks: Array
    sums: Array
    moments: Array | None
    rivals: Array | None


class Term(NamedTuple):
    """One of the products whose sum is the logits."""

    x: Array
    weight: Array
    x_gradient: Array | None = None  # starts as the target's term
    scaled: Array | None = None  # gets x times the rows' factors


class Factors(NamedTuple):
    upstream: Array | None  # of the losses, as in `Upstreams`
    rows: Array  # get what the matrix's rows are still to be multiplied by
    slopes: Array  # get the gradient of each row's target's logit


class SortedTargets(NamedTuple):
    words: Array  # the targets, in rising order
    rows: Array  # int64: where each came from
    slopes: Array  # by row
