"""Where a batch's sequences lie, dense or packed, and how to share them out evenly."""

from collections.abc import Callable
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from flashnorm.device import ptx
from flashnorm.device.control import Invariant, for_each
from flashnorm.device.tiles import GlobalRows, lane_index


def rows_first(tensor: cute.Tensor) -> cute.Tensor:
    """[B, S, H, D] or packed [T, H, D], as (row, channel, head, batch). Packed rows are one batch entry."""
    *batch, rows, heads, channels = zip(tensor.shape, tensor.stride, strict=True)
    shape, stride = zip(rows, channels, heads, batch[0] if batch else (Int32(1), rows[1]), strict=True)
    return cute.make_tensor(tensor.iterator, cute.make_layout(shape, stride=stride))


class Span(NamedTuple):
    batch: Int32
    start: Int32
    length: Int32


def clamp(x: Int32, low: Int32 | int, high: Int32 | int) -> Int32:
    return Int32(cutlass.min(cutlass.max(x, low), high))


class Sequences(Invariant):
    """`count` sequences of `rows` rows each, or, with `boundaries`, packed into `rows` rows in all.

    With `used`, a packed sequence has only that many of its rows. Boundaries and lengths are clamped as they are read,
    so that no value of them can lead outside the tensor.
    """

    def __init__(
        self, boundaries: cute.Tensor | None, count: Int32, rows: Int32, used: cute.Tensor | None = None
    ) -> None:
        self.boundaries, self.count, self.rows, self.used = boundaries, count, rows, used

    def _boundary(self, index: Int32) -> Int32:
        assert self.boundaries is not None
        return clamp(self.boundaries[index], 0, self.rows)

    def owned(self) -> tuple[Int32, Int32]:
        """The first row of the first sequence, and the end of the last."""
        if self.boundaries is None:
            return Int32(0), self.rows
        return self._boundary(Int32(0)), self._boundary(self.count)

    def span(self, index: Int32) -> Span:
        """The whole warp asks for the same sequence."""
        if self.boundaries is None:
            return Span(index, Int32(0), self.rows)
        start, end = (cute.arch.make_warp_uniform(self._boundary(index + i)) for i in (0, 1))
        length = end - start
        if self.used is not None:
            length = cutlass.min(length, cute.arch.make_warp_uniform(self.used[index]))
        return Span(Int32(0), start, Int32(cutlass.max(length, 0)))

    @cute.jit
    def holder(self, row: Int32) -> Int32:
        """The sequence of a row that is within `owned`. For a single thread."""
        low, high = Int32(0), self.count
        while high - low > 1:
            middle = (low + high) >> 1
            is_before = self._boundary(middle) <= row
            low, high = ptx.select(is_before, middle, low, Int32), ptx.select(is_before, high, middle, Int32)
        return low

    def uses(self, row: Int32) -> Boolean:
        """Whether such a row is also within its sequence's `used`."""
        sequence = self.holder(row)
        return row - self._boundary(sequence) < self.used[sequence]  # type: ignore[index]

    def cost_before(self, index: Int32, overhead: int) -> Int64:
        """The work ahead of a sequence, in rows, if each sequence costs `overhead` rows beyond its own."""
        rows = Int64(index) * Int64(self.rows) if self.boundaries is None else Int64(self._boundary(index))
        return rows + Int64(index) * overhead

    def share_start(self, before: Int32, whole: Int32, overhead: int) -> Int64:
        """The cost at the fraction `before / whole` of the work, with `whole` under 4096."""
        # In fixed point: a 64-bit division is a subroutine call, which spills registers.
        fraction = (cutlass.Uint32(before) << 20) // cutlass.Uint32(whole)
        return (self.cost_before(self.count, overhead) * Int64(fraction)) >> 20

    @cute.jit
    def locate(self, cost: Int64, overhead: cutlass.Constexpr[int]) -> Int32:
        """The last index up to `count` with no more than `cost` before it, or 0. The warp probes 32 at a time."""
        low, candidates = Int32(0), self.count + 1
        while candidates > 1:
            step = (candidates + 31) >> 5
            offset = lane_index() * step
            probe = low + cutlass.min(offset, candidates - 1)
            passed = cute.arch.vote_ballot_sync((offset < candidates) & (self.cost_before(probe, overhead) <= cost))
            skipped = Int32(cutlass.max(Int32(cute.arch.popc(passed)) - 1, 0)) * step
            low += skipped
            candidates = Int32(cutlass.min(step, candidates - skipped))
        return cute.arch.make_warp_uniform(low)

    def nearest_start(self, before: Int32, whole: Int32, overhead: int) -> Int32:
        """The first sequence of a share, for work that cannot split a sequence."""
        cost = self.share_start(before, whole, overhead)
        index = self.locate(cost, overhead)
        following = Int32(cutlass.min(index + 1, self.count))
        past_middle = 2 * cost > self.cost_before(index, overhead) + self.cost_before(following, overhead)
        return cute.arch.make_warp_uniform(ptx.select(past_middle, following, index, Int32))

    @cute.jit
    def for_each_unowned_row(
        self, first: Int32, step: Int32, action: cutlass.Constexpr[Callable[[Int32], None]]
    ) -> None:
        """Visits every `step`-th of the packed rows that no sequence owns."""
        if cutlass.const_expr(self.boundaries is not None):
            before, end = self.owned()
            owned = Int32(cutlass.max(end - before, 0))
            for index in cutlass.range(first, self.rows - owned, step, unroll=1):
                action(ptx.select(index < before, index, index + owned, Int32))

    def zero_unowned_rows(self, tensor: cute.Tensor, batch: Int32, head: Int32, worker: Int32, workers: Int32) -> None:
        """For one head of a (row, channel, head, batch) tensor. Each worker is a warp."""
        vectors = tensor.shape[1] * tensor.element_type.width // 128
        lanes_per_row = 1 << (vectors - 1).bit_length()
        rows_per_warp = 32 // lanes_per_row

        def zero(row: Int32) -> None:
            start = GlobalRows.of(tensor, batch, head, row, Int32(1)).address
            vector = lane_index() % lanes_per_row
            ptx.store(
                "global", start + Int64(vector * 16), [Int32(0)] * 4, vectors == lanes_per_row or vector < vectors
            )

        self.for_each_unowned_row(worker * rows_per_warp + lane_index() // lanes_per_row, workers * rows_per_warp, zero)

    def for_each_head_with_unowned_rows(self, heads: Int32, action: Callable[[Int32], None]) -> None:
        first, end = self.owned()
        for_each(Int32(0), ptx.select(end - first < self.rows, heads, 0, Int32), 1, action)

    def zero_unowned_rows_of_all_heads(self, tensor: cute.Tensor, worker: Int32, workers: Int32) -> None:
        self.for_each_head_with_unowned_rows(
            tensor.shape[2], lambda head: self.zero_unowned_rows(tensor, Int32(0), head, worker, workers)
        )
