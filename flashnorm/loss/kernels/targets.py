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
from flashnorm.device.control import Invariant, when
from flashnorm.device.fragments import across_lanes
from flashnorm.device.tiles import lane_index
from flashnorm.device.vectors import Vector, address_of
from flashnorm.loss.kernels import config
from flashnorm.loss.kernels.config import Exponentials, Factors, Rows, SortedTargets, Term, Values
from flashnorm.loss.kernels.rows import nearest_word, target_of, times_exponential, write_values

_WARPS = _IN_FLIGHT = 8
_SERIES_UP_TO = 2.0**-6


def _own_row() -> Int32:
    return Int32(cute.arch.block_idx()[0] * _WARPS + cute.arch.warp_idx())


def _launch_shape(rows: Int32, stretches: Int32 | int = 1) -> dict[str, object]:
    return {"grid": (cute.ceil_div(rows, _WARPS), stretches, 1), "block": (32 * _WARPS, 1, 1)}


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
        self.target_logits(terms, bias, rows, out).launch(**_launch_shape(rows.targets.shape[0]), stream=stream)

    @cute.kernel
    def target_logits(
        self, terms: Sequence[Term], mBias: cute.Tensor | None, rows: Rows, out: config.TargetLogits
    ) -> None:
        row = _own_row()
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
    factor = ptx.reciprocal(total) * rows.scale * (1.0 if factors.upstream is None else factors.upstream[row, 0])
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
        launcher.launch(**_launch_shape(rows.targets.shape[0]), stream=stream)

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
        row = _own_row()
        if row < rows.targets.shape[0]:
            _finish_row(row, rows, targets, found, values, factors, terms)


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
