"""Adds the targets' terms to the head's gradients, in a fixed order.

The rows are sorted by their targets. A word's run is summed by the warp at its start, up to the end of that stretch of
places. Where it goes on, an earlier kernel has summed its part of each further stretch.
"""

from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, cute

from flashnorm.device import ptx, vectors
from flashnorm.device.control import Invariant, when
from flashnorm.device.tiles import lane_index
from flashnorm.device.vectors import Vector, address_of
from flashnorm.loss.kernels.config import STRETCH, SortedTargets
from flashnorm.loss.kernels.rows import launch_shape, own_row

_IN_FLIGHT, _COLUMNS = 8, 256  # rows, and what a warp sums of each


class _Run(Invariant):
    """The places from `first` on that have its word. A stretch's row of `mParts` ends with the bias's term."""

    def __init__(self, mX: cute.Tensor, order: SortedTargets, mParts: cute.Tensor, first: Int32) -> None:
        self.mX, self.order, self.mParts, self.first = mX, order, mParts, first
        self.word, self.column = self.word_at(first), Int32(cute.arch.block_idx()[1]) * _COLUMNS + 8 * lane_index()
        self.stretch, self.has_columns = ptx.divide(first, STRETCH)[0], self.column < mX.shape[1]
        self.starts_here = self.word_at(first - 1) != self.word
        self.sums = cute.make_rmem_tensor(9, Float32)  # the last is the bias's
        self.sums.fill(0.0)

    def word_at(self, place: Int32) -> Int32:
        words = self.order.words
        return ptx.load_or(-1, address_of(words, place), (place >= 0) & (place < words.shape[0]), Int32)[0]

    def has(self, place: Int32) -> Boolean:
        """In its first stretch."""
        return (self.word_at(place) == self.word) & (place < (self.stretch + 1) * STRETCH)

    def add_rows(self, first: Int32) -> None:
        terms = []
        for place in [first + i for i in range(_IN_FLIGHT)]:
            belongs = self.has(place)
            row = ptx.load_or(0, address_of(self.order.rows, place), place < self.order.rows.shape[0], Int32)[0]
            (slope,) = ptx.load_or(0.0, address_of(self.order.slopes, row), belongs)
            address = address_of(self.mX, row, self.column)
            terms.append((slope, Vector.load(address, self.mX.element_type, 8, belongs & self.has_columns)))
        for slope, vector in terms:
            for i, x in enumerate([*vector.values(), 1.0]):
                self.sums[i] = ptx.fma(x, slope, self.sums[i])

    def add_parts(self, first: Int32) -> None:
        terms = []
        for stretch in [first + i for i in range(_IN_FLIGHT)]:
            belongs = self.word_at(stretch * STRETCH) == self.word
            own = Vector.load(address_of(self.mParts, stretch, self.column), Float32, 8, belongs & self.has_columns)
            terms.append((own, ptx.load_or(0.0, address_of(self.mParts, stretch, self.mX.shape[1]), belongs)))
        for vector, of_bias in terms:
            for i, x in enumerate(vector.values() + of_bias):
                self.sums[i] += x

    @cute.jit
    def sum_first_stretch(self) -> None:
        place = self.first
        while self.has(place):
            self.add_rows(place)
            place += _IN_FLIGHT

    def leave_part(self) -> None:
        values = [self.sums[i] for i in range(9)]
        vectors.store(address_of(self.mParts, self.stretch, self.column), values[:8], Float32, self.has_columns)
        ptx.store("global", address_of(self.mParts, self.stretch, self.mX.shape[1]), values[8:], self.column == 0)

    def finish(self, mWeight: cute.Tensor | None, mBias: cute.Tensor | None) -> None:
        def add_to_weight() -> None:
            address = address_of(mWeight, self.word, self.column)
            before = [x for offset in (0, 16) for x in ptx.load("global", address + offset, Float32, 4)]
            vectors.store(address, [x + self.sums[i] for i, x in enumerate(before)], Float32, Boolean(True))

        if mWeight is not None:
            when(self.has_columns, add_to_weight)
        if mBias is not None:
            when(self.column == 0, lambda: ptx.add_to_global(address_of(mBias, self.word), self.sums[8]))


class AddTargets:
    def __init__(self, config: None) -> None:
        pass

    @cute.jit
    def __call__(
        self,
        x: cute.Tensor,
        order: SortedTargets,
        parts: cute.Tensor,
        words: Int32,
        weight_gradient: cute.Tensor | None,
        bias_gradient: cute.Tensor | None,
        stream: CUstream,
    ) -> None:
        across = cute.ceil_div(x.shape[1], _COLUMNS)
        self.sum_stretches(x, order, parts, words).launch(**launch_shape(parts.shape[0], across), stream=stream)
        launcher = self.add_targets(x, order, parts, words, weight_gradient, bias_gradient)
        launcher.launch(**launch_shape(x.shape[0], across), stream=stream)

    @cute.kernel
    def sum_stretches(self, mX: cute.Tensor, order: SortedTargets, mParts: cute.Tensor, words: Int32) -> None:
        run = _Run(mX, order, mParts, own_row() * STRETCH)
        if (run.word >= 0) & (run.word < words) & ~run.starts_here:
            run.sum_first_stretch()
            run.leave_part()

    @cute.kernel
    def add_targets(
        self,
        mX: cute.Tensor,
        order: SortedTargets,
        mParts: cute.Tensor,
        words: Int32,
        mWeight: cute.Tensor | None,
        mBias: cute.Tensor | None,
    ) -> None:
        run = _Run(mX, order, mParts, own_row())
        if (run.word >= 0) & (run.word < words) & run.starts_here:
            run.sum_first_stretch()
            stretch = run.stretch + 1
            while run.word_at(stretch * STRETCH) == run.word:
                run.add_parts(stretch)
                stretch += _IN_FLIGHT
            run.finish(mWeight, mBias)
