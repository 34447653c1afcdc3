"""The passes before and after the GEMM of `gemm/kernels/epilogues/exponential.py`. A warp takes a row.

With `e = exp(logit - shift)`, the logits' gradient is `e / total`, less 1 at the target. The division is left to the
other operand or the result of each product, so nothing reads the matrix again to scale it.

The matrix has 0 at the target, whose term is added in fp32. Early in training that term is nearly all of a gradient,
and PyTorch's `p - 1` rounds to -1. A rounded entry times a rounded operand would have several times its error.
"""

import math
import operator
from collections.abc import Sequence

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, cute

from flashnorm.device import logits, ptx, vectors
from flashnorm.device.fragments import across_lanes
from flashnorm.device.tiles import lane_index
from flashnorm.device.vectors import Vector, address_of
from flashnorm.loss.kernels import config
from flashnorm.loss.kernels.config import Exponentials, Factors, Rows, Term, Values
from flashnorm.loss.kernels.rows import launch_shape, nearest_word, own_row, target_of, times_exponential, write_values

_SERIES_UP_TO = 2.0**-6


def _values(matrix: cute.Tensor, row: Int32, column: Int32) -> list[Float32]:
    return Vector.load(address_of(matrix, row, column), matrix.element_type, 8, Boolean(True)).values()


def _dot(a: list[Float32], b: list[Float32], total: Float32) -> Float32:
    for x, y in zip(a, b, strict=True):
        total = ptx.fma(x, y, total)
    return total


@cute.jit
def _lanes_share(term: cutlass.Constexpr[Term], row: Int32, word: Int32) -> Float32:
    total = Float32(0.0)
    for column in cutlass.range(8 * lane_index(), term.x.shape[1], 256, unroll=1):
        total = _dot(_values(term.x, row, column), _values(term.weight, word, column), total)
    return total


def _write_target(
    row: Int32, terms: Sequence[Term], mBias: cute.Tensor | None, rows: Rows, out: config.TargetLogits
) -> None:
    target, leads = target_of(rows, row), lane_index() == 0
    word, dtype = nearest_word(rows, target), terms[0].x.element_type
    (total,) = across_lanes([sum(_lanes_share(term, row, word) for term in terms)], 32, operator.add)
    if mBias is not None:
        total += Float32(mBias[word])
    ptx.store("global", address_of(out.words, row), [target], leads)
    for vector, product in ((out.exact, total), (out.rounded, ptx.unpack(ptx.pack(total, total, dtype), dtype)[0])):
        if vector is not None:
            logit = ptx.select(target == word, logits.capped(product, rows.softcap)[0], math.nan)
            ptx.store("global", address_of(vector, row), [ptx.select(target < 0, math.inf, logit)], leads)


class TargetLogits:
    """A row's is +inf if it is ignored, and NaN if its target is out of range."""

    def __init__(self, config: None) -> None:
        pass

    @cute.jit
    def __call__(
        self, terms: Sequence[Term], bias: cute.Tensor | None, rows: Rows, out: config.TargetLogits, stream: CUstream
    ) -> None:
        self.target_logits(terms, bias, rows, out).launch(**launch_shape(rows.targets.shape[0]), stream=stream)

    @cute.kernel
    def target_logits(
        self, terms: Sequence[Term], mBias: cute.Tensor | None, rows: Rows, out: config.TargetLogits
    ) -> None:
        row = own_row()
        if row < rows.targets.shape[0]:
            _write_target(row, terms, mBias, rows, out)


def _log_of_one_plus(x: Float32) -> Float32:
    series = x * ptx.fma(x, ptx.fma(x, 1 / 3, -0.5), 1.0)
    return ptx.select(x < _SERIES_UP_TO, series, logits.log(x + 1.0))


@cute.jit
def _scale(mSource: cute.Tensor, source: Int32, mOut: cute.Tensor, row: Int32, factor: Float32) -> None:
    for column in cutlass.range(8 * lane_index(), mSource.shape[1], 256, unroll=1):
        values = [x * factor for x in _values(mSource, source, column)]
        vectors.store(address_of(mOut, row, column), values, mOut.element_type, Boolean(True))


def _finish_row(
    row: Int32,
    rows: Rows,
    targets: config.TargetLogits,
    found: Exponentials,
    values: Values | None,
    factors: Factors | None,
    terms: Sequence[Term],
) -> None:
    target, logit, peak, others = targets.words[row], targets.exact[row], found.peaks[row], found.sums[row]
    shift, leads = logits.shift_of(logit, peak), lane_index() == 0
    below = (logit - shift) * rows.scale
    total = others + logits.exp(below)
    if values is not None:
        log_total = ptx.select(peak == 0, _log_of_one_plus(others), logits.log(total))
        moment = times_exponential(below) + (0.0 if found.moments is None else found.moments[row] * math.log(2))
        write_values(
            values,
            rows,
            row,
            target,
            leads,
            loss=log_total - below,
            shift=shift,
            log_total=log_total,
            mean_exponent=moment * ptx.reciprocal(total),
            is_top1=found.rivals is not None and found.rivals[row] == 0.0,
        )
    if factors is None:
        return
    upstream = rows.sign * (1.0 if factors.upstream is None else factors.upstream[row, 0])
    factor = ptx.reciprocal(total) * rows.scale * upstream
    tanh = 0.0 if rows.softcap is None else logit * ptx.reciprocal(rows.softcap)
    # The second is what the matrix lacks at the target.
    factor, entry = (ptx.select(target < 0, 0.0, x) for x in (factor, others * (tanh * tanh - 1.0)))
    ptx.store("global", address_of(factors.rows, row), [factor], leads)
    ptx.store("global", address_of(factors.slopes, row), [entry * factor], leads)
    for term in terms:
        if term.x_gradient is not None:
            _scale(term.weight, nearest_word(rows, target), term.x_gradient, row, entry)
        if term.scaled is not None:
            _scale(term.x, row, term.scaled, row, factor)


class FinishRows:
    """Writes the rows' results, and for the gradients the factors, the targets' terms, and x times the factors."""

    def __init__(self, config: None) -> None:
        pass

    @cute.jit
    def __call__(
        self,
        rows: Rows,
        targets: config.TargetLogits,
        found: Exponentials,
        values: Values | None,
        factors: Factors | None,
        terms: Sequence[Term],
        stream: CUstream,
    ) -> None:
        launcher = self.finish_rows(rows, targets, found, values, factors, terms)
        launcher.launch(**launch_shape(rows.targets.shape[0]), stream=stream)

    @cute.kernel
    def finish_rows(
        self,
        rows: Rows,
        targets: config.TargetLogits,
        found: Exponentials,
        values: Values | None,
        factors: Factors | None,
        terms: Sequence[Term],
    ) -> None:
        row = own_row()
        if row < rows.targets.shape[0]:
            _finish_row(row, rows, targets, found, values, factors, terms)
