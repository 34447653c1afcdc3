"""RMSNorm and LayerNorm, forward and backward, for any layout of a row over threads."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from cutlass import Float32

from flashnorm.device import ptx
from flashnorm.device.pieces import Piece, RowSums, Source, Total, multiply, scale_rows, subtract_from_rows

Channels = Callable[[int], list[Float32]]  # piece number -> a weight or bias at this thread's columns
ColumnSums = Callable[[int, Piece], None]  # takes each piece's terms of a weight's or bias's gradient


class Statistics(NamedTuple):
    """One value for each of the thread's rows. RMSNorm has no mean."""

    mean: list[Float32] | None
    rstd: list[Float32]


class Peers(Protocol):
    """The holders of the other equal parts of a row. The parts' values end up spread over the lanes of a `Total`."""

    count: int

    def gather(self, values: list[Float32]) -> list[list[Float32]]: ...

    def total(self, parts: list[list[Float32]]) -> list[Float32]: ...


def _divide(total: Float32, count: int) -> Float32:
    """Exact when the quotient is: a constant row must centre to 0, since rstd magnifies what is left."""
    estimate = total * (1 / count)
    if count & (count - 1) == 0:
        return estimate
    return ptx.fma(ptx.fma(estimate, -float(count), total), 1 / count, estimate)


class RowNorm:
    """A norm over rows of which `width` channels are at hand, `pieces` pieces of them in this thread."""

    def __init__(
        self,
        *,
        centred: bool,
        width: int,
        pieces: int,
        total: Total,
        eps: Float32,
        weight: Channels | None,
        bias: Channels | None,
    ) -> None:
        self.centred, self.width, self.pieces, self.total = centred, width, pieces, total
        self.eps, self.weight, self.bias = eps, weight, bias

    def statistics(
        self, x: Source, peers: Peers | None = None, drop_padding: Callable[[int, Piece], Piece] | None = None
    ) -> Statistics:
        """Padding columns must hold 0; `drop_padding` zeroes them again after centring."""
        mean = None
        if self.centred:
            sums = RowSums()
            for j in range(self.pieces):
                sums.add(x(j))
            mean = [_divide(total, self.width) for total in self.total(sums.result())]
        sums = RowSums()
        for j in range(self.pieces):
            deviation = self.centre(x(j), mean)
            if mean is not None and drop_padding is not None:
                deviation = drop_padding(j, deviation)
            sums.add(deviation, times=deviation)
        squares, width = self.total(sums.result()), self.width
        if peers is not None:
            mean, squares = self._merge(mean, squares, peers)
            width *= peers.count
        return Statistics(mean, [ptx.rsqrt(ptx.fma(total, 1 / width, self.eps)) for total in squares])

    def _merge(
        self, mean: list[Float32] | None, squares: list[Float32], peers: Peers
    ) -> tuple[list[Float32] | None, list[Float32]]:
        """Chan's rule. Centred moments keep the digits that E[x²] - mean² loses when the mean is large."""
        if mean is None:
            return None, peers.total(peers.gather(squares))
        rows = len(mean)
        parts = peers.gather(mean + squares)
        mean = [_divide(total, peers.count) for total in peers.total([part[:rows] for part in parts])]
        moved = []
        for part in parts:
            shifts = [part[row] - mean[row] for row in range(rows)]
            moved.append([ptx.fma(shift * float(self.width), shift, part[rows + r]) for r, shift in enumerate(shifts)])
        return mean, peers.total(moved)

    @staticmethod
    def centre(piece: Piece, mean: list[Float32] | None) -> Piece:
        return piece if mean is None else subtract_from_rows(piece, mean)

    def apply(self, j: int, piece: Piece, statistics: Statistics) -> Piece:
        piece = self._weighted(j, scale_rows(self.centre(piece, statistics.mean), statistics.rstd))
        if self.bias is None:
            return piece
        bias = self.bias(j)
        return [[x + b for x, b in zip(row, bias, strict=True)] for row in piece]

    def _weighted(self, j: int, piece: Piece) -> Piece:
        return piece if self.weight is None else multiply(piece, [self.weight(j)] * len(piece))

    def backward(
        self,
        x: Source,
        upstream: Source,
        statistics: Statistics,
        *,
        weight_sums: ColumnSums | None,
        bias_sums: ColumnSums | None,
        peers: Peers | None = None,
    ) -> Iterator[Piece]:
        """Sums over the row now, and returns the input's gradient, to be computed piece by piece on a second walk."""
        rstd = statistics.rstd
        along, plain = RowSums(), RowSums()
        for j in range(self.pieces):
            deviation, dy = self.centre(x(j), statistics.mean), upstream(j)
            if weight_sums is not None:
                weight_sums(j, scale_rows(multiply(dy, deviation), rstd))
            if bias_sums is not None:
                bias_sums(j, dy)
            weighted = self._weighted(j, dy)
            along.add(weighted, times=deviation)
            if self.centred:
                plain.add(weighted)
        sums, width = self.total(along.result() + plain.result()), self.width
        if peers is not None:
            sums, width = peers.total(peers.gather(sums)), width * peers.count
        slopes = [sums[row] * (-1 / width) * r * r * r for row, r in enumerate(rstd)]
        offsets = [total * (-1 / width) * rstd[row] for row, total in enumerate(sums[len(rstd) :])]

        def gradient(j: int) -> Piece:
            deviation, weighted = self.centre(x(j), statistics.mean), self._weighted(j, upstream(j))
            result = []
            for row, r in enumerate(rstd):
                direct = [ptx.fma(g, r, offsets[row]) if offsets else g * r for g in weighted[row]]
                result.append([ptx.fma(d, slopes[row], g) for d, g in zip(deviation[row], direct, strict=True)])
            return result

        return map(gradient, range(self.pieces))
