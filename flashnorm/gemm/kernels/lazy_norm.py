"""A norm applied after the product that it feeds.

    norm(x) @ W.T = rstd * ((x - shift) @ W'.T - (mean - shift) * rowsum(W')) + bias'

`fold.py` has W' and bias'. The shift is 0 unless a row is nearly constant. There the two terms would cancel to
their rounding errors, and subtracting a value of the row's own is exact.
"""

from cutlass import Boolean, Float32, Int32, Int64, cute

from flashnorm.device import ptx
from flashnorm.device.control import Invariant
from flashnorm.device.fragments import Fragment, add, multiply, quad_total, scale_rows
from flashnorm.device.norm import RowStatistics
from flashnorm.device.tiles import Words
from flashnorm.device.vectors import Vector

_SAMPLES, _AGREEING = 8, 6


def sample_shift(row: Int64, width: Int32, exists: Boolean, dtype: ptx.DType) -> Int32:
    """Minus the shift, twice in a word. The samples come from two distant stretches, and a few may be outliers."""
    addresses = (row + Int64(width >> 3 << 1) * eighths & -8 for eighths in (1, 5))
    samples = [x for address in addresses for x in Vector.load(address, dtype, _SAMPLES // 2, exists).values()]
    a, b, c = samples[::3]
    median = ptx.maximum(ptx.minimum(a, b), ptx.minimum(ptx.maximum(a, b), c))
    agreeing = sum((Int32(ptx.absolute(x - median) < 0.25 * ptx.absolute(median)) for x in samples), Int32(0))
    negated = ptx.select(agreeing >= _AGREEING, -median, 0.0)
    return ptx.pack(negated, negated, dtype)


class LazyNorm(Invariant):
    """For a warp's 16 rows, in the MMA's layout. `shifts` are from `sample_shift`, and None for RMSNorm."""

    def __init__(
        self, dtype: ptx.DType, width: Int32, shifts: list[Int32] | None, eps: Float32, *, ragged: bool
    ) -> None:
        self.dtype, self.width, self.shifts, self.eps, self.ragged = dtype, width, shifts, eps, ragged
        # For each word of a fragment, the sum of squares and the plain sum.
        self.sums = cute.make_rmem_tensor(4 if shifts is None else 8, Float32)
        self.sums.fill(0.0)

    def visit(self, column: Int32, words: Words) -> Words:
        if self.shifts is not None:
            shifts = self.shifts * 2
            if self.ragged:
                shifts = [ptx.select(column + i // 2 * 8 < self.width, x, 0, Int32) for i, x in enumerate(shifts)]
            words = [ptx.on_pairs("add", word, shift, self.dtype) for word, shift in zip(words, shifts, strict=True)]
        for i, word in enumerate(words):
            for x in ptx.unpack(word, self.dtype):
                self.sums[i] = ptx.fma(x, x, self.sums[i])
                if self.shifts is not None:
                    self.sums[4 + i] += x
        return words

    def finish(self) -> tuple[RowStatistics, RowStatistics]:
        """Of the rows, and of the shifted rows."""
        sums = [
            self.sums[first + row] + self.sums[first + row + 2]
            for first in range(0, cute.size(self.sums), 4)
            for row in (0, 1)
        ]
        share = 1.0 / Float32(self.width)
        moments = [total * share for total in quad_total(sums)]
        if self.shifts is None:
            statistics = RowStatistics(None, [ptx.rsqrt(square + self.eps) for square in moments])
            return statistics, statistics
        squares, means = moments[:2], moments[2:]
        variances = [ptx.maximum(ptx.fma(-mean, mean, x), 0.0) for mean, x in zip(means, squares, strict=True)]
        rstd = [ptx.rsqrt(variance + self.eps) for variance in variances]
        whole = [mean - ptx.unpack(shift, self.dtype)[0] for mean, shift in zip(means, self.shifts, strict=True)]
        return RowStatistics(whole, rstd), RowStatistics(means, rstd)


def apply_lazily(
    product: Fragment,
    shifted: RowStatistics | None,
    scales: list[Float32] | None,
    row_sums: list[Float32] | None,
    biases: list[Float32] | None,
) -> Fragment:
    """The lists have a value for each of the fragment's columns. With no norm, there are only biases."""
    if shifted is None:
        return product if biases is None else add(product, [biases] * len(product))
    if shifted.mean is not None and row_sums is not None:
        rows = zip(product, shifted.mean, strict=True)
        product = [[ptx.fma(-mean, total, x) for x, total in zip(row, row_sums, strict=True)] for row, mean in rows]
    if scales is not None:
        product = multiply(product, [scales] * len(product))
    if biases is None:
        return scale_rows(product, shifted.rstd)
    rows = zip(product, shifted.rstd, strict=True)
    return [[ptx.fma(x, rstd, bias) for x, bias in zip(row, biases, strict=True)] for row, rstd in rows]
