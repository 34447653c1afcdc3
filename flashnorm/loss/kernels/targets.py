"""The passes before and after the GEMM of `gemm/kernels/epilogues/exponential.py`. A warp takes a row.

With `e = exp(logit - shift)`, the logits' gradient is `e / total`, less 1 at the target. The division is left to the
other operand or the result of each product, so nothing reads the matrix again to scale it.
"""

import math
import operator

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, cute

from flashnorm.device import logits, ptx, vectors
from flashnorm.device.fragments import across_lanes
from flashnorm.device.tiles import lane_index
from flashnorm.device.vectors import Vector, address_of
from flashnorm.loss.kernels.config import Exponentials, Rows

_WARPS = 8
_SERIES_UP_TO = 2.0**-6


def _own_row() -> Int32:
    return Int32(cute.arch.block_idx()[0] * _WARPS + cute.arch.warp_idx())


def _launch_shape(rows: Int32) -> dict[str, object]:
    return {"grid": (cute.ceil_div(rows, _WARPS), 1, 1), "block": (32 * _WARPS, 1, 1)}


def _values(matrix: cute.Tensor, row: Int32, column: Int32) -> list[Float32]:
    return Vector.load(address_of(matrix, row, column), matrix.element_type, 8, Boolean(True)).values()


def _dot(a: list[Float32], b: list[Float32], total: Float32) -> Float32:
    for x, y in zip(a, b, strict=True):
        total = ptx.fma(x, y, total)
    return total


class TargetLogits:
    """A row's is +inf if it is ignored, and NaN if its target is out of range."""

    def __init__(self, config: None) -> None:
        pass

    @cute.jit
    def __call__(
        self,
        x: cute.Tensor,
        weight: cute.Tensor,
        bias: cute.Tensor | None,
        rows: Rows,
        out: cute.Tensor,
        stream: CUstream,
    ) -> None:
        self.target_logits(x, weight, bias, rows, out).launch(**_launch_shape(x.shape[0]), stream=stream)

    @cute.kernel
    def target_logits(
        self, mX: cute.Tensor, mWeight: cute.Tensor, mBias: cute.Tensor | None, rows: Rows, mOut: cute.Tensor
    ) -> None:
        row = _own_row()
        if row < mX.shape[0]:
            target = rows.targets[row]
            word = Int32(cutlass.max(cutlass.min(target, mWeight.shape[0] - 1), 0))
            total = Float32(0.0)
            for column in cutlass.range(8 * lane_index(), mX.shape[1], 256, unroll=1):
                total = _dot(_values(mX, row, column), _values(mWeight, word, column), total)
            total = across_lanes([total], 32, operator.add)[0]
            if cutlass.const_expr(mBias is not None):
                total += Float32(mBias[word])  # type: ignore[index]
            logit = ptx.select(target == word, logits.capped(total, rows.softcap)[0], math.nan)
            ptx.store("global", address_of(mOut, row), [ptx.select(target < 0, math.inf, logit)], lane_index() == 0)


def _log_of_one_plus(x: Float32) -> Float32:
    series = x * ptx.fma(x, ptx.fma(x, 1 / 3, -0.5), 1.0)
    return ptx.select(x < _SERIES_UP_TO, series, logits.log(x + 1.0))


def _finish_row(row: Int32, rows: Rows, found: Exponentials) -> Float32:
    """Returns its factor."""
    target, logit, peak, others = rows.targets[row], found.target_logits[row], found.peaks[row], found.sums[row]
    below, leads = logit - logits.shift_of(logit, peak), lane_index() == 0
    total = others + logits.exp(below)
    loss = ptx.select(peak == 0, _log_of_one_plus(others), logits.log(total)) - below
    ptx.store("global", address_of(rows.losses, row), [ptx.select(target < 0, 0.0, loss)], leads)
    factor = ptx.reciprocal(total) * (1.0 if rows.weights is None else rows.weights[row])
    factor = ptx.select(target < 0, 0.0, factor)
    if found.matrix is not None:
        tanh = 0.0 if rows.softcap is None else logit * ptx.reciprocal(rows.softcap)
        exists = leads & (target >= 0) & (target < found.matrix.shape[1])
        entry = others * (tanh * tanh - 1.0)
        vectors.store(address_of(found.matrix, row, target), [entry], found.matrix.element_type, exists)
        ptx.store("global", address_of(rows.factors, row), [factor], leads)
    return factor


def _scale(mX: cute.Tensor, mScaled: cute.Tensor, row: Int32, column: Int32, factor: Float32) -> None:
    values = [x * factor for x in _values(mX, row, column)]
    vectors.store(address_of(mScaled, row, column), values, mScaled.element_type, Boolean(True))


class FinishRows:
    """Writes the losses, the factors, the targets' entries, and x times the factors."""

    def __init__(self, config: None) -> None:
        pass

    @cute.jit
    def __call__(
        self, x: cute.Tensor, scaled: cute.Tensor | None, rows: Rows, found: Exponentials, stream: CUstream
    ) -> None:
        self.finish_rows(x, scaled, rows, found).launch(**_launch_shape(x.shape[0]), stream=stream)

    @cute.kernel
    def finish_rows(self, mX: cute.Tensor, mScaled: cute.Tensor | None, rows: Rows, found: Exponentials) -> None:
        row = _own_row()
        if row < mX.shape[0]:
            factor = _finish_row(row, rows, found)
            if cutlass.const_expr(mScaled is not None):
                for column in cutlass.range(8 * lane_index(), mX.shape[1], 256, unroll=1):
                    _scale(mX, mScaled, row, column, factor)
