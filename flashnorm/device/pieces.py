"""The unit in which a thread walks along its rows.

A piece holds a few fp32 values of each row that the thread works on: `piece[row][i]`. Walking piece by piece keeps
few registers live, and lets one formula serve any layout.
"""

from collections.abc import Callable, Iterable, Sequence

from cutlass import Float32

from flashnorm.device import ptx

Piece = list[list[Float32]]
Source = Callable[[int], Piece]  # piece number -> piece; it may read memory again on every call
Total = Callable[[list[Float32]], list[Float32]]  # sums each value over the threads that share its row


def elementwise(function: Callable[..., Float32], *pieces: Piece) -> Piece:
    return [[function(*values) for values in zip(*rows, strict=True)] for rows in zip(*pieces, strict=True)]


def add(a: Piece, b: Piece) -> Piece:
    return elementwise(lambda x, y: x + y, a, b)


def multiply(a: Piece, b: Piece) -> Piece:
    return elementwise(lambda x, y: x * y, a, b)


def scale_rows(piece: Piece, factors: Sequence[Float32]) -> Piece:
    return [[x * factor for x in row] for row, factor in zip(piece, factors, strict=True)]


def subtract_from_rows(piece: Piece, offsets: Sequence[Float32]) -> Piece:
    return [[x - offset for x in row] for row, offset in zip(piece, offsets, strict=True)]


class RowSums:
    """A thread's running sum for each row, in two chains so that one's latency hides behind the other."""

    def __init__(self) -> None:
        self._chains: dict[tuple[int, int], Float32] = {}

    def add(self, piece: Piece, times: Piece | None = None) -> None:
        for row, values in enumerate(piece):
            for i, x in enumerate(values):
                before = self._chains.get((row, i % 2))
                if times is None:
                    after = x if before is None else before + x
                else:
                    after = x * times[row][i] if before is None else ptx.fma(x, times[row][i], before)
                self._chains[row, i % 2] = after

    def result(self) -> list[Float32]:
        return [self._chains[row, 0] + self._chains[row, 1] for row in range(len(self._chains) // 2)]


def across_lanes(
    values: Iterable[Float32], lanes: int, combine: Callable[[Float32, Float32], Float32]
) -> list[Float32]:
    """Combines each value over aligned groups of `lanes` lanes. All lanes of a group get the same bits."""
    result = list(values)
    for step in range(lanes.bit_length() - 1):
        result = [combine(x, ptx.butterfly(x, 1 << step)) for x in result]
    return result


def quad_total(values: list[Float32]) -> list[Float32]:
    """The `Total` of the MMA layout, where four neighbouring lanes share a row."""
    return across_lanes(values, 4, lambda a, b: a + b)
