"""The backward. A warp has whole rows of scores, so it works out softmax's delta itself, and keeps its part of the
bias's gradient in registers for the whole walk. A long item computes its scores again for each result."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from cuda.bindings.driver import CUstream
from cutlass import Float32, cute

from flashnorm.attention.kernels.common import store_bias_gradient
from flashnorm.attention.kernels.config import UPSTREAM, K, Q, Settings, V
from flashnorm.attention.kernels.scores import ScoreFunction, hide, key_side_gradient, softmax_gradient
from flashnorm.attention.kernels.short.common import (
    Item,
    ShortCta,
    add_by_rows,
    by_channels,
    launch_shape,
    strips_of,
    zeros,
)
from flashnorm.attention.kernels.short.config import ShortConfig, Walk
from flashnorm.device.fragments import Fragment, RowSums, add, multiply, quad_total
from flashnorm.device.jagged import rows_first
from flashnorm.device.tiles import (
    Tile,
    Words,
    accumulator,
    pack_fragment,
    read_accumulator,
    thread_rows,
    update_accumulator,
)


class Tensors(NamedTuple):
    inputs: Sequence[cute.Tensor]  # q, k, v and the output's gradient
    gradients: Sequence[cute.Tensor]  # of q, k and v, each with q's heads
    statistics: cute.Tensor
    delta: cute.Tensor  # like a statistic, for long items
    of_bias: cute.Tensor | None  # [part, sequence, head, query, key]


class ShortBackward:
    def __init__(self, config: ShortConfig) -> None:
        self.config = config

    @cute.jit
    def __call__(
        self,
        inputs: Sequence[cute.Tensor],
        gradients: Sequence[cute.Tensor],
        statistics: cute.Tensor,
        delta: cute.Tensor,
        of_bias: cute.Tensor | None,
        settings: Settings,
        walk: Walk,
        stream: CUstream,
    ) -> None:
        tensors = Tensors([*map(rows_first, inputs)], [*map(rows_first, gradients)], statistics, delta, of_bias)
        self.short_backward(tensors, settings, walk).launch(**launch_shape(self.config, walk), stream=stream)

    @cute.kernel
    def short_backward(self, tensors: Tensors, settings: Settings, walk: Walk) -> None:
        Cta(self.config, tensors, settings, walk).run()


class Cta(ShortCta):
    def __init__(self, config: ShortConfig, tensors: Tensors, settings: Settings, walk: Walk) -> None:
        super().__init__(config, tensors.inputs, settings, walk)
        self.tensors, self.bias_sums = tensors, accumulator(self.length)
        self.weights, self.score_gradients = [
            Tile.allocate(self.smem, self.length, self.length, self.dtype) for _ in "PS"
        ]

    def rows_of_scores(self, item: Item) -> tuple[list[Fragment], Callable[..., list[list[Fragment]]]]:
        """dP, and a function that gives P and its slopes."""
        self.load_if_long(item)
        visibility, changes = self.masks(item)
        saved = self.statistics(self.attention.statistics, self.tensors.statistics, item).read(thread_rows())
        bits = visibility.bits()
        raw, dP = [
            read_accumulator(by_channels(item.tiles[own].warp_rows(self.warp), item.tiles[other]))
            for own, other in ((Q, K), (UPSTREAM, V))
        ]

        def weights_and_slopes(*, by_bias: bool = False) -> list[list[Fragment]]:
            function = ScoreFunction(self.attention, self.settings.scores, by_bias=by_bias)
            pairs = [function.weights_and_slopes(j, x, changes, saved) for j, x in enumerate(raw)]
            return [[hide(j, x, bits, 0.0) for j, x in enumerate(kind)] for kind in zip(*pairs, strict=True)]

        return dP, weights_and_slopes

    def delta_of_tile(self, dP: list[Fragment], weights: list[Fragment]) -> list[Float32]:
        sums, dropout = RowSums(chains=2), self.settings.scores.dropout
        for x, weight in zip(dP, weights, strict=True):
            sums.add(x, times=weight)
        return [x * (1.0 if dropout is None else dropout.factor) for x in quad_total(sums.result())]

    def save_delta(self, item: Item) -> None:
        total = cute.make_rmem_tensor(2, Float32)

        def add_keys(item: Item) -> None:
            dP, weights_and_slopes = self.rows_of_scores(item)
            for row, x in enumerate(self.delta_of_tile(dP, weights_and_slopes()[0])):
                total[row] += x

        total.fill(0.0)
        self.for_each_partner(item, K, add_keys)
        self.statistics(["delta"], self.tensors.delta, item).write({"delta": [total[0], total[1]]})

    def through_scores(self, item: Item) -> list[Words]:
        """Returns dS, and leaves it and P in shared memory."""
        scores, (dP, weights_and_slopes) = self.settings.scores, self.rows_of_scores(item)

        def gradients(slopes: list[Fragment], scale: Float32) -> list[Fragment]:
            if not self.attention.softmax:
                return [*map(multiply, dP, slopes)]
            shifts = [[-scale * x] * 4 for x in delta]
            return [softmax_gradient(scores, scale, x, shifts, slope) for x, slope in zip(dP, slopes, strict=True)]

        weights, slopes = weights_and_slopes()
        self.weights.warp_rows(self.warp).write(weights)
        if self.attention.softmax and item.is_long:
            delta = self.statistics(["delta"], self.tensors.delta, item).read(thread_rows(), path="")["delta"]
        elif self.attention.softmax:
            delta = self.delta_of_tile(dP, weights)
        if self.tensors.of_bias is not None:
            are_alike = self.attention.softmax and not self.attention.scores.softcap
            terms = gradients(slopes if are_alike else weights_and_slopes(by_bias=True)[1], Float32(1.0))
            update_accumulator(self.bias_sums, lambda j, total: add(total, terms[j]))
        dS = [pack_fragment(x, self.dtype) for x in gradients(slopes, scores.softmax_scale)]
        self.score_gradients.warp_rows(self.warp).write_words(dS)
        return dS

    def own_columns(self, tile: Tile) -> Iterator[Words]:
        """Transposed: the warp's keys, for each strip of queries."""
        for strip in strips_of(tile):
            first, third, second, fourth = strip.words(self.warp, transposed=True)
            yield [first, second, third, fourth]

    def query_gradient(self, item: Item) -> None:
        sums = zeros(self.attention.head_dim)
        self.for_each_partner(item, K, lambda item: add_by_rows(sums, self.through_scores(item), item.tiles[K]))
        cute.arch.sync_threads()  # P and dS are whole, and K and V are free
        self.store(item, Q, read_accumulator(sums), K, self.tensors.gradients[Q])

    def key_gradient(self, place: int, item: Item) -> None:
        left, right = (self.score_gradients, Q) if place == K else (self.weights, UPSTREAM)
        sums = zeros(self.attention.head_dim)

        def add_queries(item: Item) -> None:
            if item.is_long:
                self.through_scores(item)
                cute.arch.sync_threads()
            add_by_rows(sums, self.own_columns(left), item.tiles[right])

        self.for_each_partner(item, Q, add_queries)
        gradient = key_side_gradient(self.attention, self.settings.scores, place, read_accumulator(sums))
        self.store(item, place, gradient, place, self.tensors.gradients[place])

    def differentiate(self, item: Item) -> None:
        if item.is_long and self.attention.softmax:
            self.for_each_tile(item, Q, self.save_delta)
        self.for_each_tile(item, Q, self.query_gradient)
        for place in (K, V):
            self.for_each_tile(item, place, partial(self.key_gradient, place))

    def run(self) -> None:
        self.bias_sums.fill(0.0)
        self.for_each_item(self.differentiate)
        for place, gradient in enumerate(self.tensors.gradients):
            self.zero_unowned_rows(place, gradient)
        if self.tensors.of_bias is not None:
            corner = self.part, self.own_sequence, self.own_head, self.first_row, 0
            store_bias_gradient(self.bias_sums, self.tensors.of_bias, corner)
