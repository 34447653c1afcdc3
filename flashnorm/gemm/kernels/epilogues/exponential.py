"""The loss's `exp(logit - shift)`, and each tile's sums of it. The target's own entry is left at 0.

A row's shift is its target's logit, which is known before the GEMM. bf16 has the range to hold the results, unless a
logit is far above the shift. Then the row's peak is noted, and a second launch takes that as the shift.
"""

import math

from cutlass import Float32, Int32, cute

from flashnorm.device import logits, ptx
from flashnorm.device.fragments import RowSums, across_lanes
from flashnorm.device.tiles import lane_index
from flashnorm.device.vectors import address_of
from flashnorm.gemm.kernels import strips
from flashnorm.gemm.kernels.epilogue import Epilogue, Strip
from flashnorm.gemm.kernels.launchers import Linear
from flashnorm.gemm.kernels.strips import SUBTILE_COLUMNS, Columns, GlobalStrip

_MOST_ABOVE_SHIFT = 40.0  # a row's sum stays under 2⁹⁰, which leaves room for the products that follow


def _read(vector: cute.Tensor, rows: list[Int32]) -> list[Int32]:
    return [ptx.load_or(0, address_of(vector, row), row < vector.shape[0], Int32)[0] for row in rows]


class ExponentialEpilogue(Epilogue):
    def run(self, strip: Strip) -> None:
        tensors, columns, rows = self.tensors, strip.own.columns, strips.own_rows(strip.own.row)
        target_logits, peaks = map(ptx.float_of, _read(tensors.target_logits, rows)), _read(tensors.peaks, rows)
        shifts = list(map(logits.shift_of, target_logits, peaks))
        targets = [target - columns.own() for target in _read(tensors.targets, rows)]
        out = None if tensors.out is None else GlobalStrip(tensors.out, strip.own)
        sums, largest = RowSums(chains=2), [Float32(-math.inf)] * len(rows)
        strip.wait()
        for j in self.fragments:
            fragment, terms, results = strips.unpack(strip.read(j, Int32(0)), self.dtype, Int32(0)), [], []
            if j == self.fragments[-1]:
                strip.release()
            for row, products in enumerate(fragment):
                values, slopes = zip(*[logits.capped(x, tensors.softcap) for x in products], strict=True)
                counted = [self.unless_left_out(x, columns, targets[row], j, i) for i, x in enumerate(values)]
                for x in counted:
                    largest[row] = ptx.maximum(largest[row], x)
                terms.append([logits.exp(x - shifts[row]) for x in counted])
                results.append([x if slope is None else x * slope for x, slope in zip(terms[row], slopes, strict=True)])
            sums.add(terms)
            if out is not None:
                out.write(j, strips.pack(results, self.dtype))
        self.report(rows, columns, strips.total(sums.result()), across_lanes(largest, 8, ptx.maximum), shifts)

    def unless_left_out(self, x: Float32, columns: Columns, target: Int32, j: int, i: int) -> Float32:
        """`target` counts from the lane's first column. The vocabulary may end anywhere."""
        column = j * SUBTILE_COLUMNS + i
        counts = target != column
        if not columns.always_has(j):
            counts &= columns.own() + column < columns.width
        return ptx.select(counts, x, -math.inf)

    def report(
        self, rows: list[Int32], columns: Columns, sums: list[Float32], largest: list[Float32], shifts: list[Float32]
    ) -> None:
        tensors, tile = self.tensors, ptx.divide(columns.first, columns.count)[0]
        for row, total, peak, shift in zip(rows, sums, largest, shifts, strict=True):
            reports = (row < tensors.partials.shape[1]) & (lane_index() & 7 == 0)
            overflows = reports & (peak - shift > _MOST_ABOVE_SHIFT)
            ptx.store("global", address_of(tensors.partials, tile, row), [total], reports)
            ptx.raise_to(address_of(tensors.new_peaks, row), logits.as_peak(peak), overflows)
            ptx.raise_to(address_of(tensors.overflowed, 0), Int32(1), overflows)


class Exponential(Linear):
    epilogue = ExponentialEpilogue
