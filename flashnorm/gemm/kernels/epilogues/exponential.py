"""The head's `exp((logit - shift) * scale)`, and each tile's sums of it. The target's own entry is left at 0.

A row's shift is its target's logit, which is known before the GEMM. bf16 has the range to hold the results, unless a
logit is far above the shift. Then the row's peak is noted, and a second launch takes that as the shift.

Most strips have no target and nothing to note. A plain walk takes those in half the instructions of the careful one.
"""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce

from cutlass import Boolean, Float32, Int32, cute

from flashnorm.device import logits, ptx
from flashnorm.device.activations import LOG2_E
from flashnorm.device.control import when
from flashnorm.device.fragments import RowSums, across_lanes, elementwise
from flashnorm.device.tiles import lane_index
from flashnorm.device.vectors import address_of
from flashnorm.gemm.kernels import strips
from flashnorm.gemm.kernels.epilogue import Epilogue, Strip
from flashnorm.gemm.kernels.launchers import Linear
from flashnorm.gemm.kernels.strips import SUBTILE_COLUMNS, Columns, GlobalStrip

_MOST_ABOVE_SHIFT = 40.0  # a row's sum stays under 2⁹⁰, which leaves room for the products that follow
_MOST_PLAIN_SUM = math.exp(_MOST_ABOVE_SHIFT - 1)
_MOST_PLAIN_SHIFT = 256.0

Exponent = Callable[[Float32, int, int], Float32]  # to base 2, from a logit, its row, and its column in the lane's own


def _read(vector: cute.Tensor, rows: list[Int32]) -> list[Int32]:
    return [ptx.load_or(0, address_of(vector, row), row < vector.shape[0], Int32)[0] for row in rows]


def _in_any_row(conditions: list[Boolean]) -> Int32:
    return Int32(cute.arch.vote_any_sync(reduce(operator.or_, conditions)))


def _unless_left_out(x: Float32, columns: Columns, target: Int32, column: int) -> Float32:
    """`target` and `column` count from the lane's first. The vocabulary may end anywhere."""
    counts = target != column
    if not columns.always_has(column // SUBTILE_COLUMNS):
        counts &= columns.own() + column < columns.width
    return ptx.select(counts, x, -math.inf)


class ExponentialEpilogue(Epilogue):
    def is_large(self, shift: Float32) -> Boolean:
        """Then it must be subtracted before the change of base, which would round it. An ignored row's is +inf."""
        return (ptx.absolute(shift) * self.tensors.scale > _MOST_PLAIN_SHIFT) & (shift < math.inf)

    def run(self, strip: Strip) -> None:
        tensors, columns, rows = self.tensors, strip.own.columns, strips.own_rows(strip.own.row)
        target_logits, peaks = map(ptx.float_of, _read(tensors.target_logits, rows)), _read(tensors.peaks, rows)
        shifts = list(map(logits.shift_of, target_logits, peaks))
        targets = [target - columns.own() for target in _read(tensors.targets, rows)]
        to_beat = [] if tensors.rivals is None else [*map(ptx.float_of, _read(tensors.rounded_target_logits, rows))]
        carefully = partial(self.walk_carefully, strip, shifts, targets, to_beat)
        strip.wait()
        if tensors.softcap is None:
            has_target = [(target >= 0) & (target < columns.count) for target in targets]
            is_ragged, needs_care = columns.first + columns.count > columns.width, cute.make_rmem_tensor(1, Int32)
            needs_care[0] = _in_any_row([is_ragged, *has_target, *map(self.is_large, shifts)])
            when(needs_care[0] == 0, partial(self.walk_plainly, strip, shifts, targets, to_beat, needs_care))
            when(needs_care[0] != 0, carefully)
        else:
            carefully()  # beside a softcap, a plain walk would save few of the instructions
        strip.release()

    def walk_plainly(
        self, strip: Strip, shifts: list[Float32], targets: list[Int32], to_beat: list[Float32], needs_care: cute.Tensor
    ) -> None:
        factor, largest = self.tensors.scale * LOG2_E, [Float32(-math.inf)] * len(shifts)
        offsets = [shift * -factor for shift in shifts]

        def exponent(x: Float32, row: int, _: int) -> Float32:
            largest[row] = ptx.maximum(largest[row], x)
            return ptx.fma(x, factor, offsets[row])

        sums = self.walk(strip, exponent)
        earlier = [ptx.select(target > 0, x, -math.inf) for target, x in zip(targets, largest, strict=True)]
        self.report_rivals(strip, to_beat, largest, earlier)
        needs_care[0] = _in_any_row([total > _MOST_PLAIN_SUM for total in sums])

    def walk_carefully(self, strip: Strip, shifts: list[Float32], targets: list[Int32], to_beat: list[Float32]) -> None:
        tensors, factor = self.tensors, self.tensors.scale * LOG2_E
        largest, earlier = ([Float32(-math.inf)] * len(shifts) for _ in range(2))
        before = [ptx.select(self.is_large(shift), shift, 0.0) for shift in shifts]
        offsets = [ptx.select(self.is_large(shift), 0.0, shift * -factor) for shift in shifts]

        def exponent(x: Float32, row: int, column: int) -> Float32:
            x = _unless_left_out(x, strip.own.columns, targets[row], column)
            largest[row] = ptx.maximum(largest[row], x)
            earlier[row] = ptx.select(targets[row] > column, largest[row], earlier[row])  # the columns rise
            if tensors.softcap is not None:
                return (x - shifts[row]) * factor
            # Rounded as in the plain walk, so that a row's bits do not depend on its neighbours' targets.
            return ptx.fma(x - before[row], factor, offsets[row])

        self.walk(strip, exponent)
        self.report_rivals(strip, to_beat, largest, earlier)
        peaks = across_lanes(largest, 8, ptx.maximum)
        for row, peak, shift in zip(strips.own_rows(strip.own.row), peaks, shifts, strict=True):
            overflows = self.reports(row) & ((peak - shift) * tensors.scale > _MOST_ABOVE_SHIFT)
            ptx.raise_to(address_of(tensors.new_peaks, row), logits.as_peak(peak), overflows)
            ptx.raise_to(address_of(tensors.overflowed, 0), Int32(1), overflows)

    def walk(self, strip: Strip, exponent: Exponent) -> list[Float32]:
        """Writes the exponentials and their sums, and returns the sums."""
        tensors, sums, moments = self.tensors, RowSums(chains=2), RowSums()
        out = None if tensors.out is None else GlobalStrip(tensors.out, strip.own)
        for j in ptx.paced(self.fragments, every=1, total=len(self.fragments)):
            words, terms, exponents, results = strip.read(j, Int32(0)), [], [], []
            for row, products in enumerate(strips.unpack(words, self.dtype, Int32(0))):
                values, slopes = zip(*[logits.capped(x, tensors.softcap) for x in products], strict=True)
                exponents.append([exponent(x, row, j * SUBTILE_COLUMNS + i) for i, x in enumerate(values)])
                terms.append([*map(ptx.exp2, exponents[row])])
                results.append([x if slope is None else x * slope for x, slope in zip(terms[row], slopes, strict=True)])
            sums.add(terms)
            if tensors.moments is not None:
                moments.add(terms, elementwise(logits.finite, exponents))
            if out is not None:
                out.write(j, words if self.options else strips.pack(results, self.dtype))
        if tensors.moments is not None:
            self.report(strip, tensors.moments, moments.result())
        return self.report(strip, tensors.sums, sums.result())

    def report_rivals(
        self, strip: Strip, to_beat: list[Float32], largest: list[Float32], earlier: list[Float32]
    ) -> None:
        """As in an argmax, a word before the target wins a tie."""
        if self.tensors.rivals is not None:
            beats = [(x > own) | (before >= own) for own, x, before in zip(to_beat, largest, earlier, strict=True)]
            self.report(strip, self.tensors.rivals, [ptx.select(x, 1.0, 0.0) for x in beats])

    def report(self, strip: Strip, partials: cute.Tensor, values: list[Float32]) -> list[Float32]:
        """Writes and returns their totals over the rows' lanes."""
        totals, tile = strips.total(values), ptx.divide(strip.own.columns.first, strip.own.columns.count)[0]
        for row, total in zip(strips.own_rows(strip.own.row), totals, strict=True):
            ptx.store("global", address_of(partials, tile, row), [total], self.reports(row))
        return totals

    def reports(self, row: Int32) -> Boolean:
        return (row < self.tensors.sums.shape[1]) & (lane_index() & 7 == 0)


class Exponential(Linear):
    epilogue = ExponentialEpilogue
