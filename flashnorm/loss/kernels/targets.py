"""The passes before and after the GEMM of `gemm/kernels/epilogues/exponential.py`. A warp takes a row.

With `e = exp(logit - shift)`, the logits' gradient is `e / total`, less 1 at the target. The division is left to the
other operand or the result of each product, so nothing reads the matrix again to scale it.

The matrix has 0 at the target, whose term is added in fp32. Early in training that term is nearly all of a gradient,
and PyTorch's `p - 1` rounds to -1. A rounded entry times a rounded operand would have several times its error.
"""

import math
import operator

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, cute

from flashnorm.device import logits, ptx, vectors
from flashnorm.device.control import Invariant, when
from flashnorm.device.fragments import across_lanes
from flashnorm.device.tiles import lane_index
from flashnorm.device.vectors import Vector, address_of
from flashnorm.loss.kernels.config import Exponentials, Rows, SortedTargets, TargetTerms

_WARPS = _IN_FLIGHT = 8
_SERIES_UP_TO = 2.0**-6


def _own_row() -> Int32:
    return Int32(cute.arch.block_idx()[0] * _WARPS + cute.arch.warp_idx())


def _launch_shape(rows: Int32, stretches: Int32 | int = 1) -> dict[str, object]:
    return {"grid": (cute.ceil_div(rows, _WARPS), stretches, 1), "block": (32 * _WARPS, 1, 1)}


def _values(matrix: cute.Tensor, row: Int32, column: Int32) -> list[Float32]:
    return Vector.load(address_of(matrix, row, column), matrix.element_type, 8, Boolean(True)).values()


def _nearest_word(target: Int32, mWeight: cute.Tensor) -> Int32:
    return Int32(cutlass.max(cutlass.min(target, mWeight.shape[0] - 1), 0))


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
            word = _nearest_word(target, mWeight)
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


def _finish_row(row: Int32, rows: Rows, found: Exponentials, terms: TargetTerms | None) -> tuple[Float32, Float32]:
    """Returns its factor, and what the matrix lacks at the target."""
    target, logit, peak, others = rows.targets[row], found.target_logits[row], found.peaks[row], found.sums[row]
    below, leads = logit - logits.shift_of(logit, peak), lane_index() == 0
    total = others + logits.exp(below)
    loss = ptx.select(peak == 0, _log_of_one_plus(others), logits.log(total)) - below
    ptx.store("global", address_of(rows.losses, row), [ptx.select(target < 0, 0.0, loss)], leads)
    factor = ptx.reciprocal(total) * (1.0 if rows.weights is None else rows.weights[row])
    tanh = 0.0 if rows.softcap is None else logit * ptx.reciprocal(rows.softcap)
    factor, entry = (ptx.select(target < 0, 0.0, x) for x in (factor, others * (tanh * tanh - 1.0)))
    if terms is not None:
        ptx.store("global", address_of(rows.factors, row), [factor], leads)
        ptx.store("global", address_of(terms.slopes, row), [entry * factor], leads)
    return factor, entry


def _scale(mSource: cute.Tensor, source: Int32, mOut: cute.Tensor, row: Int32, column: Int32, factor: Float32) -> None:
    values = [x * factor for x in _values(mSource, source, column)]
    vectors.store(address_of(mOut, row, column), values, mOut.element_type, Boolean(True))


class FinishRows:
    """Writes the losses. For the gradients, it writes the factors, the targets' terms, and x times the factors."""

    def __init__(self, config: None) -> None:
        pass

    @cute.jit
    def __call__(
        self,
        x: cute.Tensor,
        scaled: cute.Tensor | None,
        rows: Rows,
        found: Exponentials,
        terms: TargetTerms | None,
        stream: CUstream,
    ) -> None:
        self.finish_rows(x, scaled, rows, found, terms).launch(**_launch_shape(x.shape[0]), stream=stream)

    @cute.kernel
    def finish_rows(
        self, mX: cute.Tensor, mScaled: cute.Tensor | None, rows: Rows, found: Exponentials, terms: TargetTerms | None
    ) -> None:
        row = _own_row()
        if row < mX.shape[0]:
            factor, entry = _finish_row(row, rows, found, terms)
            if cutlass.const_expr(terms is not None):
                mWeight, mDx, _ = terms  # type: ignore[misc]
                word = _nearest_word(rows.targets[row], mWeight)
                for column in cutlass.range(8 * lane_index(), mX.shape[1], 256, unroll=1):
                    _scale(mWeight, word, mDx, row, column, entry)
                    if cutlass.const_expr(mScaled is not None):
                        _scale(mX, row, mScaled, row, column, factor)


class _Run(Invariant):
    """The rows that have one word for their target, in the sorted order. A warp sums 256 of their columns."""

    def __init__(self, mX: cute.Tensor, order: SortedTargets) -> None:
        self.mX, self.order, self.first = mX, order, _own_row()
        self.word, self.column = self.word_at(self.first), Int32(cute.arch.block_idx()[1]) * 256 + 8 * lane_index()
        self.sums = cute.make_rmem_tensor(9, Float32)  # the last is the bias's
        self.sums.fill(0.0)

    def word_at(self, place: Int32) -> Int32:
        words = self.order.words
        return ptx.load_or(-1, address_of(words, place), (place >= 0) & (place < words.shape[0]), Int32)[0]

    def add(self, first: Int32) -> None:
        terms = []
        for place in [first + i for i in range(_IN_FLIGHT)]:
            belongs = self.word_at(place) == self.word
            row = ptx.load_or(0, address_of(self.order.rows, place), place < self.order.rows.shape[0], Int32)[0]
            (slope,) = ptx.load_or(0.0, address_of(self.order.slopes, row), belongs)
            wanted = belongs & (self.column < self.mX.shape[1])
            terms.append((slope, Vector.load(address_of(self.mX, row, self.column), self.mX.element_type, 8, wanted)))
        for slope, vector in terms:
            for i, x in enumerate([*vector.values(), 1.0]):
                self.sums[i] = ptx.fma(x, slope, self.sums[i])

    def finish(self, mWeight: cute.Tensor | None, mBias: cute.Tensor | None) -> None:
        def add_to_weight() -> None:
            address = address_of(mWeight, self.word, self.column)
            before = [x for offset in (0, 16) for x in ptx.load("global", address + offset, Float32, 4)]
            vectors.store(address, [x + self.sums[i] for i, x in enumerate(before)], Float32, Boolean(True))

        if mWeight is not None:
            when(self.column < mWeight.shape[1], add_to_weight)
        if mBias is not None:
            when(self.column == 0, lambda: ptx.add_to_global(address_of(mBias, self.word), self.sums[8]))


class AddTargets:
    """Adds the targets' terms to the head's gradients. A word's are summed by one warp, so the bits never change."""

    def __init__(self, config: None) -> None:
        pass

    @cute.jit
    def __call__(
        self,
        x: cute.Tensor,
        order: SortedTargets,
        words: Int32,
        weight_gradient: cute.Tensor | None,
        bias_gradient: cute.Tensor | None,
        stream: CUstream,
    ) -> None:
        shape = _launch_shape(x.shape[0], cute.ceil_div(x.shape[1], 256))
        self.add_targets(x, order, words, weight_gradient, bias_gradient).launch(**shape, stream=stream)

    @cute.kernel
    def add_targets(
        self,
        mX: cute.Tensor,
        order: SortedTargets,
        words: Int32,
        mWeight: cute.Tensor | None,
        mBias: cute.Tensor | None,
    ) -> None:
        run = _Run(mX, order)
        if (run.word >= 0) & (run.word < words) & (run.word_at(run.first - 1) != run.word):
            place = run.first
            while run.word_at(place) == run.word:
                run.add(place)
                place += _IN_FLIGHT
            run.finish(mWeight, mBias)
