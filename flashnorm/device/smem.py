"""Sizes a pipeline by running a kernel's own allocations against a tally."""

from collections.abc import Callable
from typing import Any, Self

CAPACITY = 227 * 1024


class _Tally:
    """Takes the place of the DSL's SmemAllocator, and of the pointers that it returns."""

    def __init__(self) -> None:
        self.bytes = 0

    def allocate(self, size: int, byte_alignment: int) -> Self:
        self.bytes += -self.bytes % byte_alignment + size
        return self

    def allocate_array(self, dtype: Any, count: int) -> Self:
        return self.allocate(count * dtype.width // 8, dtype.width // 8)

    def toint(self) -> int:
        return 0


def most_stages(allocate: Callable[[Any, int], None], limit: int, fewest: int = 1) -> int:
    """`allocate` takes an allocator and a number of stages. It runs several times, so it must emit no instruction."""
    for stages in range(limit, fewest - 1, -1):
        allocate(tally := _Tally(), stages)
        if tally.bytes <= CAPACITY:
            return stages
    raise ValueError(f"{fewest} stages take {tally.bytes} bytes of shared memory, and there are {CAPACITY}")
