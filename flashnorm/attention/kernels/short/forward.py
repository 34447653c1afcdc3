"""The forward."""

import math
from collections.abc import Sequence

from cuda.bindings.driver import CUstream
from cutlass import cute

from flashnorm.attention.kernels.config import K, Q, Settings, V
from flashnorm.attention.kernels.scores import OnlineSoftmax, ScoreFunction
from flashnorm.attention.kernels.short.common import Item, ShortCta, add_by_rows, by_channels, launch_shape, zeros
from flashnorm.attention.kernels.short.config import ShortConfig, Walk
from flashnorm.device.fragments import scale_rows
from flashnorm.device.jagged import rows_first
from flashnorm.device.tiles import pack_fragment, read_accumulator


class ShortForward:
    def __init__(self, config: ShortConfig) -> None:
        self.config = config

    @cute.jit
    def __call__(
        self,
        inputs: Sequence[cute.Tensor],
        out: cute.Tensor,
        statistics: cute.Tensor,
        settings: Settings,
        walk: Walk,
        stream: CUstream,
    ) -> None:
        launcher = self.short_forward([*map(rows_first, inputs)], rows_first(out), statistics, settings, walk)
        launcher.launch(**launch_shape(self.config, walk), stream=stream)

    @cute.kernel
    def short_forward(
        self, inputs: Sequence[cute.Tensor], mOut: cute.Tensor, mStatistics: cute.Tensor, settings: Settings, walk: Walk
    ) -> None:
        _attend(ShortCta(self.config, inputs, settings, walk), mOut, mStatistics)


def _attend(cta: ShortCta, mOut: cute.Tensor, mStatistics: cute.Tensor) -> None:
    function = ScoreFunction(cta.attention, cta.settings.scores)

    def attend(item: Item) -> None:
        softmax = OnlineSoftmax(function) if cta.attention.softmax else None
        sums = zeros(cta.attention.value_dim)

        def add_keys(item: Item) -> None:
            cta.load_if_long(item)
            visibility, changes = cta.masks(item)
            scores = by_channels(item.tiles[Q].warp_rows(cta.warp), item.tiles[K])
            function.prepare(scores, visibility, changes)
            if softmax is not None:
                weights = softmax.absorb(scores, sums if item.is_long else None)
                weights = [changes.dropped(j, x) for j, x in enumerate(weights)]
            else:
                weights = [function.activate(j, x, changes) for j, x in enumerate(read_accumulator(scores))]
            add_by_rows(sums, [pack_fragment(x, cta.dtype) for x in weights], item.tiles[V])

        if softmax is not None:
            softmax.row_max.fill(-math.inf)
            softmax.sum.fill(0.0)
        cta.for_each_partner(item, K, add_keys)
        output = read_accumulator(sums)
        if softmax is not None:
            factors, statistics = softmax.close()
            cta.statistics(cta.attention.statistics, mStatistics, item).write(statistics)
            output = [scale_rows(x, factors) for x in output]
        cta.store(item, Q, output, Q, mOut)

    cta.for_each_item(lambda item: cta.for_each_tile(item, Q, attend))
    cta.zero_unowned_rows(Q, mOut)
