"""The backward. A warp has whole rows of scores, so it works out softmax's delta itself, and keeps its part of the
bias's gradient in registers for the whole walk."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cuda.bindings.driver import CUstream
from cutlass import Float32, cute

from flashnorm.attention.kernels.common import store_bias_gradient
from flashnorm.attention.kernels.config import UPSTREAM, K, Q, Settings, V
from flashnorm.attention.kernels.scores import ScoreFunction, hide, key_side_gradient, softmax_gradient
from flashnorm.attention.kernels.short.common import Item, ShortCta, by_channels, by_rows, launch_shape, strips_of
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
        of_bias: cute.Tensor | None,
        settings: Settings,
        walk: Walk,
        stream: CUstream,
    ) -> None:
        tensors = Tensors([*map(rows_first, inputs)], [*map(rows_first, gradients)], statistics, of_bias)
        shape = launch_shape(self.config, tensors.inputs[Q], walk)
        self.short_backward(tensors, settings, walk).launch(**shape, stream=stream)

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

    def through_scores(self, item: Item) -> list[Words]:
        """Returns dS, and leaves it and P in shared memory."""
        scores, (visibility, changes) = self.settings.scores, self.masks(item)
        saved, bits = self.statistics(self.tensors.statistics, item).read(thread_rows()), visibility.bits()
        raw, dP = [
            read_accumulator(by_channels(item.tiles[own].warp_rows(self.warp), item.tiles[other]))
            for own, other in ((Q, K), (UPSTREAM, V))
        ]

        def weights_and_slopes(*, by_bias: bool) -> list[list[Fragment]]:
            function = ScoreFunction(self.attention, scores, by_bias=by_bias)
            pairs = [function.weights_and_slopes(j, x, changes, saved) for j, x in enumerate(raw)]
            return [[hide(j, x, bits, 0.0) for j, x in enumerate(kind)] for kind in zip(*pairs, strict=True)]

        def gradients(slopes: list[Fragment], scale: Float32) -> list[Fragment]:
            if not self.attention.softmax:
                return [*map(multiply, dP, slopes)]
            shifts = [[-scale * x] * 4 for x in delta]
            return [softmax_gradient(scores, scale, x, shifts, slope) for x, slope in zip(dP, slopes, strict=True)]

        (weights, slopes), sums = weights_and_slopes(by_bias=False), RowSums(chains=2)
        self.weights.warp_rows(self.warp).write(weights)
        if self.attention.softmax:
            for x, weight in zip(dP, weights, strict=True):
                sums.add(x, times=weight)
            delta = [x * (1.0 if scores.dropout is None else scores.dropout.factor) for x in quad_total(sums.result())]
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

    def deliver(self, item: Item, place: int, fragments: list[Fragment], through: int) -> None:
        room = item.tiles[through].warp_rows(self.warp)
        room.write(fragments)
        room.copy_to(self.own_rows(self.tensors.gradients[place], item.sequence, item.head))

    def differentiate(self, item: Item) -> None:
        dq = read_accumulator(by_rows(self.through_scores(item), item.tiles[K]))
        cute.arch.sync_threads()  # P and dS are whole, and K and V are free
        self.deliver(item, Q, dq, through=K)
        for place, left, right in ((K, self.score_gradients, Q), (V, self.weights, UPSTREAM)):
            sums = read_accumulator(by_rows(self.own_columns(left), item.tiles[right]))
            self.deliver(item, place, key_side_gradient(self.attention, self.settings.scores, place, sums), place)

    def run(self) -> None:
        self.bias_sums.fill(0.0)
        self.for_each_item(self.differentiate)
        if self.tensors.of_bias is not None:
            corner = self.part, self.own_sequence, self.own_head, self.first_row, 0
            store_bias_gradient(self.bias_sums, self.tensors.of_bias, corner)
