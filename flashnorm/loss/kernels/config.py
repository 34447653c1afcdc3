"""The run-time arguments of the loss's row-wise kernels."""

from typing import NamedTuple

from flashnorm.device.config import Array, Float


class Rows(NamedTuple):
    """Vectors with an entry for each row."""

    targets: Array  # int32: negative if ignored, and the vocabulary's size if out of range
    weights: Array | None  # the gradient of each row's loss, if that is not 1
    losses: Array
    factors: Array | None  # get what the rows of x's gradient are still to be multiplied by
    softcap: Float | None


class Exponentials(NamedTuple):
    """What the GEMM's epilogue left."""

    target_logits: Array
    peaks: Array
    sums: Array


class TargetTerms(NamedTuple):
    weight: Array
    x_gradient: Array  # starts as the target's term
    slopes: Array  # get the gradient of each row's target's logit


class SortedTargets(NamedTuple):
    words: Array  # the targets, in rising order
    rows: Array  # int64: where each came from
    slopes: Array  # by row
