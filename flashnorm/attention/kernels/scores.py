"""From raw scores to the weights of the values: softcap, biases, masks, softmax or an activation, and dropout."""

import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import cutlass
from cutlass import Boolean, Float32, Int32, cute

from flashnorm.attention.kernels.changes import Changes
from flashnorm.attention.kernels.common import SavedStatistics
from flashnorm.attention.kernels.config import AttentionConfig, ScoreConfig, Scores, V
from flashnorm.device import activations, ptx
from flashnorm.device.control import when
from flashnorm.device.fragments import (
    Fragment,
    RowSums,
    across_lanes,
    elementwise,
    multiply,
    quad_total,
    scale_rows,
    subtract_from_rows,
)
from flashnorm.device.jagged import Span, clamp
from flashnorm.device.tiles import (
    WARP_ROWS,
    Words,
    lane_index,
    pack_fragment,
    read_accumulator,
    thread_rows,
    unpack_fragment,
    update_accumulator,
)


def standing(config: AttentionConfig, row: Int32 | int, queries: Span, keys: Span) -> Int32:
    """The key at which a sequence's query stands."""
    return Int32(row) if config.top_left else row + keys.length - queries.length


class Visibility:
    """Which of `columns` keys, from `first` on, a warp's rows see. Its first row stands at key `position`."""

    def __init__(
        self, position: Int32, keys: Int32, window: tuple[Int32, Int32], first: Int32 | int, columns: int
    ) -> None:
        self.position, self.keys, self.columns = position - first, keys - first, columns
        self.left, self.right = window

    def hides_any(self) -> Boolean:
        return (
            (self.keys < self.columns)
            | (self.position + self.right < self.columns - 1)
            | (self.position + (WARP_ROWS - 1) > self.left)
        )

    def row_steps(self) -> list[Int32]:
        return thread_rows()

    def bits(self) -> list[Int32]:
        """For each of the lane's rows, a word whose bit 4j + i says whether value i of fragment j is visible."""

        def columns_before(key: Int32) -> Int32:
            reach = Int32(cutlass.max(clamp(key, 0, self.columns) - (lane_index() & 3) * 2, 0))
            return ptx.low_bits((reach >> 3) * 2 + cutlass.min(reach & 7, 2))

        rows = [self.position + row for row in self.row_steps()]
        ends = [Int32(cutlass.min(row + self.right + 1, self.keys)) for row in rows]
        starts = [Int32(cutlass.max(row, self.left)) - self.left for row in rows]
        return [columns_before(end) & ~columns_before(start) for start, end in zip(starts, ends, strict=True)]


def hide(j: int, fragment: Fragment, bits: list[Int32], fill: float) -> Fragment:
    return [
        [ptx.select((word >> (4 * j + i)) & 1 != 0, x, fill) for i, x in enumerate(row)]
        for row, word in zip(fragment, bits, strict=True)
    ]


def softmax_rate(scale: Float32) -> Float32:
    return ptx.maximum(ptx.absolute(scale) * activations.LOG2_E, 1e-30)


def last_factor(config: ScoreConfig, scores: Scores) -> Float32:
    """Of a changed score. Softmax or the activation applies it on its way."""
    return Float32(1.0) if config.is_biased else scores.softcap if config.softcap else scores.softmax_scale


def late_factor(config: AttentionConfig, scores: Scores) -> Float32 | None:
    """Dropout's, for `p @ v` and dV. Rounded into softmax's weights, it would spoil what delta cancels."""
    return scores.dropout.factor if config.softmax and config.scores.dropout else None


def key_side_gradient(config: AttentionConfig, scores: Scores, place: int, sums: list[Fragment]) -> list[Fragment]:
    """dK or dV, from its accumulator."""
    factor = late_factor(config, scores) if place == V else None
    return sums if factor is None else [scale_rows(fragment, [factor] * 2) for fragment in sums]


class ScoreFunction:
    """Softmax works in base 2, on `exp2((sign * argument - row_max) * rate)`. The rate is positive."""

    def __init__(self, config: AttentionConfig, scores: Scores, *, by_bias: bool = False) -> None:
        """With `by_bias`, the slopes are those by the bias, and not by the raw score."""
        self.config, self.scores, self.by_bias = config.scores, scores, by_bias
        self.softmax, scale, self.cap = config.softmax, last_factor(config.scores, scores), None
        self.first_factor = scores.softcap if config.scores.softcap else scores.softmax_scale  # before a bias
        self.late_factor = late_factor(config, scores)
        if config.scores.softcap:
            self.cap = activations.soft_cap(scores.softmax_scale * ptx.reciprocal(scores.softcap))
        if self.softmax:
            self.sign = ptx.select(scale > 0.0, 1.0, ptx.select(scale < 0.0, -1.0, 0.0))
            self.rate = softmax_rate(scale)
        else:
            self.activation = activations.ACTIVATIONS[config.activation](scale)

    def prepare(
        self, scores: cute.Tensor, visibility: Visibility, changes: Changes, branch: Callable[..., None] = when
    ) -> None:
        """Caps, biases and masks an accumulator of raw scores, in place."""
        if (cap := self.cap) is not None:
            update_accumulator(scores, lambda _, fragment: elementwise(lambda s: cap(s)[0], fragment))
        if self.config.is_biased:
            update_accumulator(scores, lambda j, fragment: changes.biased(j, fragment, self.first_factor))

        def mask() -> None:
            # Or ptxas tests them ahead of a branch that is a loop, and spills the results.
            bits = [*map(ptx.opaque, visibility.bits())] if self.config.depends_on_place else visibility.bits()
            if self.softmax:
                update_accumulator(scores, lambda j, x: hide(j, scale_rows(x, [self.sign] * 2), bits, -math.inf))
            else:
                update_accumulator(scores, lambda j, x: hide(j, x, bits, 0.0))

        branch(visibility.hides_any() | (self.sign != 1.0) if self.softmax else visibility.hides_any(), mask)

    def _shown(self, s: Float32, value: Float32) -> Float32:
        return ptx.select(s == -math.inf, 0.0, value) if self.config.bias else value

    def activate(self, j: int, fragment: Fragment, changes: Changes) -> Fragment:
        weights = elementwise(lambda s: self._shown(s, self.activation(s)[0]), fragment)
        return changes.dropped(
            j, scale_rows(weights, [self.scores.dropout.factor] * 2) if self.config.dropout else weights
        )

    def weights_and_slopes(
        self, j: int, fragment: Fragment, changes: Changes, saved: dict[str, list[Float32]]
    ) -> tuple[Fragment, Fragment]:
        """From raw scores, the backward's P and G. dS is G * dP, or for softmax what `softmax_gradient` gives. There G
        is never negative, so its sign can mark the weights that were dropped."""

        def exponent(s: Float32, row: int, _: int) -> Float32:
            return ptx.fma(ptx.fma(s, self.sign, -saved["row_max"][row]), self.rate, -saved["log_sum"][row])

        return self._weights_and_slopes(j, fragment, changes, exponent)

    def transposed_weights_and_slopes(
        self,
        j: int,
        fragment: Fragment,
        changes: Changes,
        row_maxima: list[Float32] | None,
        offsets: list[Float32] | None,
    ) -> tuple[Fragment, Fragment]:
        """The same with queries along the columns. Without `row_maxima`, they are part of `offsets` and the sign is 1.
        Without `offsets`, those are part of the scores."""

        def exponent(s: Float32, _: int, column: int) -> Float32:
            if offsets is None:
                return s * self.rate
            return ptx.fma(
                s if row_maxima is None else ptx.fma(s, self.sign, -row_maxima[column]), self.rate, offsets[column]
            )

        return self._weights_and_slopes(j, fragment, changes, exponent)

    def _weights_and_slopes(
        self, j: int, fragment: Fragment, changes: Changes, exponent: Callable[[Float32, int, int], Float32]
    ) -> tuple[Fragment, Fragment]:
        capped = [[(s, None) if self.cap is None else self.cap(s) for s in row] for row in fragment]
        arguments = [[s for s, _ in row] for row in capped]
        arguments = changes.biased(j, arguments, self.first_factor) if self.config.is_biased else arguments
        if self.softmax:
            signed = weights = [
                [ptx.exp2(exponent(s, row, i)) for i, s in enumerate(x)] for row, x in enumerate(arguments)
            ]
            if self.config.dropout:
                signed = changes.mask.select(j, weights, elementwise(operator.neg, weights))
                weights = elementwise(lambda weight: ptx.maximum(weight, 0.0), signed)
            if self.cap is None or self.by_bias:
                return weights, signed
            # The cap's own factor stays out of G, which is rounded to 16 bits and could underflow.
            return weights, elementwise(lambda weight, cap: weight * ptx.fma(-cap[0], cap[0], 1.0), signed, capped)

        def weight_and_slope(s: Float32, cap: Any) -> tuple[Float32, Float32]:
            weight, own_slope = self.activation(s)
            slope = own_slope() if self.cap is None or self.by_bias else own_slope() * cap[1]()
            slope = slope * self.first_factor if self.config.is_biased and not self.by_bias else slope
            return self._shown(s, weight), self._shown(s, slope)

        pairs = elementwise(weight_and_slope, arguments, capped)
        weights, slopes = [elementwise(operator.itemgetter(i), pairs) for i in (0, 1)]
        if not self.config.dropout:
            return weights, slopes
        factors = changes.dropped(j, [[self.scores.dropout.factor] * 4] * 2)
        return multiply(weights, factors), multiply(slopes, factors)


def softmax_gradient(scores: Scores, scale: Float32, dP: Fragment, shifts: Fragment, slopes: Fragment) -> Fragment:
    """dS, where `shifts` are `-scale * delta`. In fp32: a query's dS sums to 0, which a second rounding would spoil."""
    if scores.dropout is None:
        return multiply(elementwise(lambda x, shift: ptx.fma(x, scale, shift), dP, shifts), slopes)
    factor = scale * scores.dropout.factor

    def gradient(x: Float32, shift: Float32, slope: Float32) -> Float32:
        return ptx.fma(ptx.maximum(slope, 0.0) * factor, x, ptx.absolute(slope) * shift)

    return elementwise(gradient, dP, shifts, slopes)


_DROWNED = 200.0  # in base 2: scores that lie so far under a sink have no weight in fp32


def close_row(row_max: Float32, total: Float32, rate: Float32, sink: Float32 | None) -> tuple[Float32, ...]:
    """The factor for a row's output, the backward's row_max and log_sum, and the LSE. `total` is 0 if the row saw no
    key."""
    if sink is None:
        log_sum, factor = ptx.log2(total), ptx.reciprocal(total)
    else:
        # A bias may have put the row's maximum so low that the sink would vanish in their difference.
        is_drowned = ptx.fma(-row_max, rate, sink * activations.LOG2_E) > _DROWNED
        row_max, total = ptx.select(is_drowned, 0.0, row_max), ptx.select(is_drowned, 0.0, total)
        # As logarithms, since a sink may lie far above every score.
        terms = ptx.log2(total), ptx.fma(-row_max, rate, sink * activations.LOG2_E)
        larger = ptx.maximum(*terms)
        larger = ptx.select(larger == -math.inf, 0.0, larger)
        log_sum = larger + ptx.log2(ptx.exp2(terms[0] - larger) + ptx.exp2(terms[1] - larger))
        factor = ptx.exp2(-log_sum)
    lse = ptx.fma(row_max, rate * math.log(2), log_sum * math.log(2))  # row_max * rate could overflow
    return ptx.select(total == 0.0, 0.0, factor), row_max, ptx.select(log_sum == -math.inf, 0.0, log_sum), lse


class OnlineSoftmax:
    """Softmax over chunks of keys. The state is in register tensors, so that it can leave a run-time branch."""

    # Up to here, rounding row_max * rate changes a weight by under 1e-5.
    LARGEST_FUSED_SHIFT = 256.0

    def __init__(self, function: ScoreFunction) -> None:
        self.rate, self.late_factor = function.rate, function.late_factor
        self.row_max, self.sum = (cute.make_rmem_tensor(2, Float32) for _ in range(2))

    def _finite_peaks(self) -> list[Float32]:
        """A row that has seen no key has no maximum."""
        return [ptx.select(self.row_max[row] == -math.inf, 0.0, self.row_max[row]) for row in (0, 1)]

    @staticmethod
    def _own_peaks(scores: cute.Tensor, before: list[Float32]) -> list[Float32]:
        fragments, own = read_accumulator(scores), []
        for row in (0, 1):
            chains = [functools.reduce(ptx.maximum, [fragment[row][i] for fragment in fragments]) for i in range(4)]
            own.append(functools.reduce(ptx.maximum, chains + before[row : row + 1]))
        return own

    def _move_peaks(
        self, scores: cute.Tensor, own: list[Float32]
    ) -> tuple[list[Float32], list[Float32], list[Boolean]]:
        """The rows' finite maxima, what to add to `score * rate`, and whether the maxima were taken from the scores."""
        for row, row_max in enumerate(across_lanes(own, 4, ptx.maximum)):
            self.row_max[row] = row_max
        row_maxima = self._finite_peaks()
        shifts = [row_max * self.rate for row_max in row_maxima]
        huge = [ptx.absolute(shift) > self.LARGEST_FUSED_SHIFT for shift in shifts]

        def subtract_huge_peaks() -> None:
            offsets = [ptx.select(huge[row], row_maxima[row], 0.0) for row in (0, 1)]
            update_accumulator(scores, lambda _, fragment: subtract_from_rows(fragment, offsets))

        when(cute.arch.vote_any_sync(huge[0] | huge[1]), subtract_huge_peaks)
        return row_maxima, [ptx.select(huge[row], 0.0, -shifts[row]) for row in (0, 1)], huge

    def _exponentiate(self, scores: cute.Tensor, shifts: list[Float32]) -> tuple[list[Fragment], list[Float32]]:
        weights, sums = [], RowSums(chains=2)
        for fragment in read_accumulator(scores):
            weights.append([[ptx.exp2(ptx.fma(x, self.rate, shifts[row])) for x in fragment[row]] for row in (0, 1)])
            sums.add(weights[-1])
        # With dropout, a sum that came later would keep the undropped weights in registers.
        return weights, sums.result() if self.late_factor is None else [*map(ptx.settled, sums.result())]

    def absorb(self, scores: cute.Tensor, earlier_output: cute.Tensor | None) -> list[Fragment]:
        """The unnormalised weights for prepared scores. Rescales the output of the chunk before, if there was one."""
        before = [] if earlier_output is None else [self.row_max[row] for row in (0, 1)]
        row_maxima, shifts, _ = self._move_peaks(scores, self._own_peaks(scores, before))
        weights, totals = self._exponentiate(scores, shifts)
        if earlier_output is not None:
            factors = [ptx.exp2((before[row] - row_maxima[row]) * self.rate) for row in (0, 1)]
            update_accumulator(earlier_output, lambda _, fragment: scale_rows(fragment, factors))
            totals = [ptx.fma(self.sum[row], factors[row], totals[row]) for row in (0, 1)]
        self.sum[0], self.sum[1] = totals
        return weights

    def close(
        self, sink: Float32 | None = None, lse: SavedStatistics | None = None
    ) -> tuple[list[Float32], dict[str, list[Float32]]]:
        """The factors for the output, and the LSE's two terms. Kept apart, a huge maximum cannot swallow the sum."""
        totals, row_maxima = quad_total([self.sum[row] for row in (0, 1)]), self._finite_peaks()
        rows = [close_row(row_maxima[row], totals[row], self.rate, sink) for row in (0, 1)]
        factors, row_maxima, log_sums, whole = map(list, zip(*rows, strict=True))
        factors = factors if self.late_factor is None else [x * self.late_factor for x in factors]
        if lse is not None:
            lse.write({"lse": whole})
        return factors, {"row_max": row_maxima, "log_sum": log_sums}


class LazySoftmax(OnlineSoftmax):
    """For many blocks of keys. A maximum moves only when a weight would pass 2 ** HEADROOM, which is rare after the
    first block, so a step needs no shuffle and no rescaling."""

    HEADROOM = 8.0

    def __init__(self, function: ScoreFunction, sums_rounded: bool = False) -> None:
        super().__init__(function)
        self.sums_rounded = sums_rounded
        self.limit, self.shift, self.factor = (cute.make_rmem_tensor(2, Float32) for _ in range(3))
        self.moved = cute.make_rmem_tensor(1, Int32)
        for state in (self.row_max, self.sum, self.limit, self.shift):
            state.fill(0.0)

    def weights(self, scores: cute.Tensor, *, first: bool) -> list[Fragment]:
        """The unnormalised weights for prepared scores. `rounded` must follow, and after the first block `catch_up`."""
        own = self._own_peaks(scores, [])

        def move() -> None:
            before = [self.row_max[row] for row in (0, 1)]
            # A row's bits must not depend on the warp's other rows, which may be another sequence's.
            wanted = [
                ptx.select(own[row] > self.limit[row], ptx.maximum(own[row], before[row]), before[row])
                for row in (0, 1)
            ]
            row_maxima, shifts, huge = self._move_peaks(scores, own if first else wanted)
            for row in (0, 1):
                self.shift[row] = shifts[row]
                # A huge maximum has to be taken from every block's scores.
                reach = self.row_max[row] + self.HEADROOM * ptx.reciprocal(self.rate)
                self.limit[row] = ptx.select(huge[row], -math.inf, reach)
                if not first:
                    self.factor[row] = ptx.exp2((before[row] - row_maxima[row]) * self.rate)
                    self.sum[row] *= self.factor[row]

        if first:
            move()
        else:
            moves = cute.arch.vote_any_sync((own[0] > self.limit[0]) | (own[1] > self.limit[1]))
            self.moved[0] = Int32(moves)
            self.factor.fill(1.0)
            when(moves, move)
        weights, totals = self._exponentiate(scores, [self.shift[row] for row in (0, 1)])
        if not self.sums_rounded:
            self._count(totals, first)
        return weights

    def _count(self, totals: list[Float32], first: bool) -> None:
        for row in (0, 1):
            self.sum[row] = totals[row] if first else self.sum[row] + totals[row]

    def rounded(self, weights: Iterable[Fragment], dtype: ptx.DType, *, first: bool) -> list[Words]:
        """Divided by their own sum, the rounded weights add up to 1. Any other sum leaves an error in the output that
        grows with the values' mean, and through delta one in dq that grows with the keys' mean too."""
        words, sums = [pack_fragment(fragment, dtype) for fragment in weights], RowSums(chains=2)
        if self.sums_rounded:
            for own in words:
                sums.add(unpack_fragment(own, dtype))
            self._count(sums.result(), first)
        return words

    def catch_up(self, output: cute.Tensor) -> None:
        factors = [self.factor[row] for row in (0, 1)]
        when(self.moved[0] != 0, lambda: update_accumulator(output, lambda _, fragment: scale_rows(fragment, factors)))
