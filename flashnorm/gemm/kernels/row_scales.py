"""The scales of A's rows in an FP8 product, for a warp's 16 rows. They apply as a lazy RMSNorm's rstd does."""

from functools import partial

import cutlass
from cutlass import Int32, cute

from flashnorm.device import fp8, ptx, tiles
from flashnorm.device.control import Invariant, when
from flashnorm.device.fragments import scale_rows
from flashnorm.device.norm import RowStatistics
from flashnorm.device.vectors import address_of

# Doublings. A block that lies further below its row's largest counts as if it lay there, or the sums would overflow.
_DEEPEST_BLOCK = 48


class RowScales(Invariant):
    """One for each row."""

    def __init__(self, scales: cute.Tensor, first_row: Int32) -> None:
        rows = [first_row + row for row in tiles.thread_rows()]
        self.scales = [ptx.load_or(0.0, address_of(scales, row), row < scales.shape[0])[0] for row in rows]

    def after_step(self, step: Int32, sums: cute.Tensor) -> None:
        pass

    def of_sums(self) -> RowStatistics:
        return RowStatistics(None, self.scales)


class BlockScales(RowScales):
    """One for each row and step, as `Fp8Blocks` has them. Between two steps, the sums go from one's scale to the
    other's. That is exact, but takes a seventh of a step's time."""

    def __init__(self, exponents: cute.Tensor, first_row: Int32, steps: Int32) -> None:
        self.exponents, self.first_row, self.steps = exponents, first_row, steps
        # A word has four steps' exponents, and the lowest is this step's.
        self.words, self.next_words, self.largest = [cute.make_rmem_tensor(2, Int32) for _ in range(3)]
        self._load(self.words, Int32(0))
        self.next_words.fill(0)
        self.largest.fill(0)

    def _load(self, words: cute.Tensor, step: Int32) -> None:
        for i, row in enumerate([ptx.opaque(self.first_row) + row for row in tiles.thread_rows()]):
            exists = (row < self.exponents.shape[0]) & (step < self.steps)
            words[i] = ptx.load_or(0, address_of(self.exponents, row, step), exists, Int32)[0]

    def _count_step(self) -> list[Int32]:
        """Returns its exponents."""
        for i in (0, 1):
            self.largest[i] = cutlass.max(self.largest[i], self.words[i] & 255)
        return [Int32(cutlass.max(self.words[i] & 255, self.largest[i] - _DEEPEST_BLOCK)) for i in (0, 1)]

    def after_step(self, step: Int32, sums: cute.Tensor) -> None:
        def advance() -> None:
            before = self._count_step()
            for i in (0, 1):
                self.words[i] >>= 8
            # In different steps, or ptxas would wait for the load at once.
            when(step & 3 == 0, lambda: self._load(self.next_words, step + 4))
            when(step & 3 == 3, lambda: self.words.store(self.next_words.load()))
            changes = [old - new for old, new in zip(before, self._count_step(), strict=True)]
            when(cute.arch.vote_any_sync(changes[0] | changes[1] != 0), partial(_double, sums, changes))

        when(step + 1 < self.steps, advance)

    def of_sums(self) -> RowStatistics:
        return RowStatistics(None, [fp8.scale_of(x, self.largest[i]) for i, x in enumerate(self._count_step())])


def _double(sums: cute.Tensor, times: list[Int32]) -> None:
    """For each row. They may be negative."""
    factors = [ptx.float_of(Int32(cutlass.max(x + 127, 0)) << 23) for x in times]
    tiles.update_accumulator(sums, lambda _, fragment: scale_rows(fragment, factors))
