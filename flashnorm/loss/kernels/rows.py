"""How the head's kernels read a row's target and write its results."""

import math

from cutlass import Boolean, Float32, Int32, cute

from flashnorm.device import logits, ptx
from flashnorm.device.vectors import address_of
from flashnorm.loss.kernels.config import Rows, Values

_WARPS = 8  # of a CTA in which each takes a row


def own_row() -> Int32:
    return Int32(cute.arch.block_idx()[0] * _WARPS + cute.arch.warp_idx())


def launch_shape(rows: Int32, stretches: Int32 | int = 1) -> dict[str, object]:
    return {"grid": (cute.ceil_div(rows, _WARPS), stretches, 1), "block": (32 * _WARPS, 1, 1)}


def target_of(rows: Rows, row: Int32) -> Int32:
    """Negative if it is ignored, and the vocabulary's size if it is out of range."""
    low, high = ptx.load("global.nc", address_of(rows.targets, row), Int32, 2)
    word = ptx.select((high == 0) & (low >= 0) & (low < rows.words), low, rows.words, Int32)
    return ptx.select((low == rows.ignore_index[0]) & (high == rows.ignore_index[1]), -1, word, Int32)


def nearest_word(rows: Rows, target: Int32) -> Int32:
    return ptx.select((target >= 0) & (target < rows.words), target, 0, Int32)


def write_values(
    values: Values,
    rows: Rows,
    row: Int32,
    target: Int32,
    writes: Boolean,
    *,
    loss: Float32,
    shift: Float32,
    log_total: Float32,
    mean_exponent: Float32,
    is_top1: Boolean,
) -> None:
    """The row's exponents are `(logit - shift) * scale`. Their mean is weighted by the probabilities."""
    entropy = ptx.maximum(log_total - mean_exponent, 0.0)
    for out, x in zip(
        values[:3], (ptx.fma(loss, rows.sign, 0.0), ptx.fma(shift, rows.scale, log_total), entropy), strict=True
    ):
        if out is not None:
            result = ptx.select(target < 0, 0.0, ptx.select(target < rows.words, x, math.nan))
            ptx.store("global", address_of(out, row), [result], writes)
    if values.is_top1 is not None:
        flag = Int32(is_top1 & (target >= 0) & (target < rows.words))
        ptx.store("global", address_of(values.is_top1, row), [flag], writes)


def times_exponential(exponent: Float32) -> Float32:
    return logits.exp(exponent) * logits.finite(exponent)
