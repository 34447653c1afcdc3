"""The unit in which a thread walks along its rows.

A fragment holds a few fp32 values of each row that the thread works on: `fragment[row][i]`. Walking one at a time keeps
few registers live, and lets one formula serve any layout.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence

from cutlass import Float32

from flashnorm.device import ptx

Fragment = list[list[Float32]]
Source = Callable[[int], Fragment]  # fragment number -> fragment; it may read memory again on every call
Combine = Callable[[Float32, Float32], Float32]
Total = Callable[[list[Float32]], list[Float32]]  # sums each value over the threads that share its row


def elementwise(function: Callable[..., Float32], *fragments: Fragment) -> Fragment:
    return [[function(*values) for values in zip(*rows, strict=True)] for rows in zip(*fragments, strict=True)]


def add(a: Fragment, b: Fragment) -> Fragment:
    return elementwise(operator.add, a, b)


def multiply(a: Fragment, b: Fragment) -> Fragment:
    return elementwise(operator.mul, a, b)


def scale_rows(fragment: Fragment, factors: Sequence[Float32]) -> Fragment:
    return [[x * factor for x in row] for row, factor in zip(fragment, factors, strict=True)]


def multiply_add_rows(fragment: Fragment, factors: Sequence[Float32], offsets: Sequence[Float32]) -> Fragment:
    return [[ptx.fma(x, factors[row], offsets[row]) for x in values] for row, values in enumerate(fragment)]


def subtract_from_rows(fragment: Fragment, offsets: Sequence[Float32]) -> Fragment:
    return [[x - offset for x in row] for row, offset in zip(fragment, offsets, strict=True)]


class RowSums:
    """A thread's running sum for each row. More chains hide an addition's latency, and cost a register each."""

    def __init__(self, chains: int = 1) -> None:
        self.chains = chains
        self._totals: dict[int, dict[int, Float32]] = {}

    def add(self, fragment: Fragment, times: Fragment | None = None) -> None:
        for row, values in enumerate(fragment):
            totals = self._totals.setdefault(row, {})
            for i, x in enumerate(values):
                total = totals.get(i % self.chains)
                if times is None:
                    totals[i % self.chains] = x if total is None else total + x
                else:
                    factor = times[row][i]
                    totals[i % self.chains] = x * factor if total is None else ptx.fma(x, factor, total)

    def result(self) -> list[Float32]:
        return [functools.reduce(operator.add, totals.values()) for totals in self._totals.values()]


def across_lanes(values: Iterable[Float32], lanes: int, combine: Combine) -> list[Float32]:
    """Combines each value over aligned groups of `lanes` lanes. All lanes of a group get the same bits."""
    result = list(values)
    for step in range(lanes.bit_length() - 1):
        result = [combine(x, ptx.butterfly(x, 1 << step)) for x in result]
    return result


def quad_total(values: list[Float32]) -> list[Float32]:
    """The `Total` of the MMA layout, where four neighbouring lanes share a row."""
    return across_lanes(values, 4, operator.add)
