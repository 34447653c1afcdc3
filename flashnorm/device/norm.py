"""RMSNorm and LayerNorm, forward and backward, for any layout of a row over threads."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from cutlass import Float32

from flashnorm.device import ptx
from flashnorm.device.fragments import (
    Fragment,
    RowSums,
    Source,
    Total,
    add,
    multiply,
    multiply_add_rows,
    scale_rows,
    subtract_from_rows,
)

Channels = Callable[[int], list[Float32]]  # fragment number -> a weight or bias at this thread's columns
ColumnSums = Callable[[int, Fragment], None]  # takes each fragment's terms of a weight's or bias's gradient


class RowStatistics(NamedTuple):
    """One value for each of the thread's rows. RMSNorm has no mean."""

    mean: list[Float32] | None
    rstd: list[Float32]
    own_mean: list[Float32] | None = None  # of the part at hand, if the thread has just centred its values on it


class Peers(Protocol):
    """The holders of the other parts of a row. The parts' values end up spread over the lanes of a `Total`."""

    count: int

    def gather(self, values: list[Float32]) -> list[list[Float32]]: ...

    def total(self, parts: list[list[Float32]]) -> list[Float32]: ...


class UnevenParts(NamedTuple):
    """The widths of a row whose last part is narrower than the others."""

    whole: int
    own: Float32
    parts: list[Float32]  # of those that `Peers.gather` gives this thread


def mean_of(total: Float32, count: int | Float32) -> Float32:
    """Exact when the quotient is: a constant row must centre to 0, since rstd magnifies what is left."""
    share = 1 / count if isinstance(count, int) else ptx.reciprocal(count)
    if isinstance(count, int) and count & (count - 1) == 0:
        return total * share
    return ptx.fma(ptx.fma(total * share, -Float32(count), total), share, total * share)


class Affine:
    """What a norm does with rows whose statistics are known."""

    def __init__(self, weight: Channels | None, bias: Channels | None) -> None:
        self.weight, self.bias = weight, bias

    @staticmethod
    def centre(fragment: Fragment, mean: list[Float32] | None) -> Fragment:
        return fragment if mean is None else subtract_from_rows(fragment, mean)

    def standardise(self, fragment: Fragment, statistics: RowStatistics) -> Fragment:
        mean, rstd, own_mean = statistics
        if mean is None or own_mean is None:
            return scale_rows(self.centre(fragment, mean), rstd)
        offsets = [(own - m) * r for own, m, r in zip(own_mean, mean, rstd, strict=True)]
        return multiply_add_rows(self.centre(fragment, own_mean), rstd, offsets)

    def apply(self, j: int, fragment: Fragment, statistics: RowStatistics) -> Fragment:
        return self._biased(j, self._weighted(j, self.standardise(fragment, statistics)))

    def _biased(self, j: int, fragment: Fragment) -> Fragment:
        if self.bias is None:
            return fragment
        bias = self.bias(j)
        return [[x + b for x, b in zip(row, bias, strict=True)] for row in fragment]

    def _weighted(self, j: int, fragment: Fragment) -> Fragment:
        return fragment if self.weight is None else multiply(fragment, [self.weight(j)] * len(fragment))


class RowNorm(Affine):
    """A norm over rows of which `width` channels are at hand, `fragments` fragments of them in this thread."""

    def __init__(
        self,
        *,
        centred: bool,
        width: int,
        fragments: int,
        total: Total,
        eps: Float32,
        weight: Channels | None,
        bias: Channels | None,
        uneven: UnevenParts | None = None,
    ) -> None:
        super().__init__(weight, bias)
        self.centred, self.width, self.fragments, self.total = centred, width, fragments, total
        self.eps, self.uneven = eps, uneven

    def _whole_width(self, peers: Peers) -> int:
        return self.width * peers.count if self.uneven is None else self.uneven.whole

    def _paced(self, every: int) -> Iterator[int]:
        return ptx.paced(range(self.fragments), every, max(self.fragments, 8))

    def statistics(
        self,
        x: Source,
        peers: Peers | None = None,
        *,
        drop_padding: Callable[[int, Fragment], Fragment] | None = None,
        read_ahead: int | None = None,
    ) -> RowStatistics:
        """Padding columns must hold 0; `drop_padding` zeroes them again after centring.

        `read_ahead` bounds the fragments in flight, for a caller that is short of registers.
        """
        every = read_ahead or self.fragments
        mean = None
        if self.centred:
            sums = RowSums(chains=2)
            for j in self._paced(every):
                sums.add(x(j))
            own = self.width if self.uneven is None else self.uneven.own
            mean = [mean_of(total, own) for total in self.total(sums.result())]
        sums = RowSums(chains=2)
        for j in self._paced(every):
            deviation = self.centre(x(j), mean)
            if mean is not None and drop_padding is not None:
                deviation = drop_padding(j, deviation)
            sums.add(deviation, times=deviation)
        squares, width = self.total(sums.result()), self.width
        own_mean = None
        if peers is not None:
            own_mean, width = mean, self._whole_width(peers)
            mean, squares = self._merge(mean, squares, peers)
        return RowStatistics(mean, [ptx.rsqrt(ptx.fma(total, 1 / width, self.eps)) for total in squares], own_mean)

    def _merge(
        self, mean: list[Float32] | None, squares: list[Float32], peers: Peers
    ) -> tuple[list[Float32] | None, list[Float32]]:
        """Chan's rule. Centred moments keep the digits that E[x²] - mean² loses when the mean is large."""
        if mean is None:
            return None, peers.total(peers.gather(squares))
        rows = len(mean)
        parts = peers.gather(mean + squares)
        widths, means, count = [float(self.width)] * len(parts), [part[:rows] for part in parts], peers.count
        if self.uneven is not None:
            widths, count = self.uneven.parts, self.uneven.whole
            means = scale_rows(means, widths)
        mean = [mean_of(total, count) for total in peers.total(means)]
        moved = []
        for part, width in zip(parts, widths, strict=True):
            shifts = [part[row] - mean[row] for row in range(rows)]
            moved.append([ptx.fma(shift * width, shift, part[rows + r]) for r, shift in enumerate(shifts)])
        return mean, peers.total(moved)

    def backward(
        self,
        x: Source,
        upstream: Source,
        statistics: RowStatistics,
        *,
        weight_sums: ColumnSums | None,
        bias_sums: ColumnSums | None,
        peers: Peers | None = None,
        normalised: bool = False,
        read_ahead: int | None = None,
    ) -> Iterator[Fragment]:
        """Sums over the row now, and returns the input's gradient, whose fragments are computed on a second walk.

        If `x` is `normalised` already, that is without the weight and the bias, and `statistics` has no mean.
        """
        rstd = statistics.rstd
        # A long row leaves few registers free, and a parameter's sums take most of those.
        read_ahead = read_ahead or (8 if self.fragments <= 4 else 4 if weight_sums is None and bias_sums is None else 1)
        along, plain = RowSums(), RowSums()
        for j in self._paced(read_ahead):
            dy = upstream(j)
            if bias_sums is not None:
                bias_sums(j, dy)
            deviation = self.centre(x(j), statistics.mean)
            if weight_sums is not None:
                terms = multiply(dy, deviation)
                weight_sums(j, terms if normalised else scale_rows(terms, rstd))
            weighted = self._weighted(j, dy)
            along.add(weighted, times=deviation)
            if self.centred:
                plain.add(weighted)
        sums, width = self.total(along.result() + plain.result()), self.width
        if peers is not None:
            sums, width = peers.total(peers.gather(sums)), self._whole_width(peers)
        slopes = [sums[row] * (-1 / width) * r for row, r in enumerate(rstd)]
        slopes = slopes if normalised else [slope * r * r for slope, r in zip(slopes, rstd, strict=True)]
        offsets = [total * (-1 / width) * r for total, r in zip(sums[len(rstd) :], rstd, strict=False)] or None
        if offsets is not None and statistics.mean is not None:
            # The mean joins the offset, so that the second walk need not centre x again.
            offsets = [x - mean * slope for x, mean, slope in zip(offsets, statistics.mean, slopes, strict=True)]

        def gradient(j: int) -> Fragment:
            through_statistics = (
                scale_rows(x(j), slopes) if offsets is None else multiply_add_rows(x(j), slopes, offsets)
            )
            rows = zip(self._weighted(j, upstream(j)), through_statistics, rstd, strict=True)
            return [[ptx.fma(g, r, t) for g, t in zip(direct, rest, strict=True)] for direct, rest, r in rows]

        return map(gradient, range(self.fragments))


class AdaptiveNorm(RowNorm):
    """Each of a thread's rows has a weight and a bias of its own."""

    def __init__(self, *, weight: Source | None, bias: Source | None, **others: Any) -> None:
        super().__init__(weight=None, bias=None, **others)
        self.row_weights, self.row_biases = weight, bias

    def _biased(self, j: int, fragment: Fragment) -> Fragment:
        return fragment if self.row_biases is None else add(fragment, self.row_biases(j))

    def _weighted(self, j: int, fragment: Fragment) -> Fragment:
        return fragment if self.row_weights is None else multiply(fragment, self.row_weights(j))


class PaddedNorm(RowNorm):
    """In the MMA's layout, for a row that ends at a multiple of 8 within its fragments. The rest is 0, and stays so."""

    def _drop_padding(self, j: int, fragment: Fragment) -> Fragment:
        return [[x if 16 * j + 8 * (i // 2) < self.width else Float32(0.0) for i, x in enumerate(r)] for r in fragment]

    def statistics(self, x: Source, peers: Peers | None = None, **options: Any) -> RowStatistics:
        return super().statistics(x, peers, drop_padding=self._drop_padding, **options)

    def apply(self, j: int, fragment: Fragment, statistics: RowStatistics) -> Fragment:
        return self._drop_padding(j, super().apply(j, fragment, statistics))

    def backward(self, *given: Any, **options: Any) -> Iterator[Fragment]:
        return map(self._drop_padding, range(self.fragments), super().backward(*given, **options))
