"""The forward."""

from collections.abc import Sequence

from cuda.bindings.driver import CUstream
from cutlass import cute

from flashnorm.attention.kernels.config import K, Q, Settings, V
from flashnorm.attention.kernels.scores import OnlineSoftmax, ScoreFunction
from flashnorm.attention.kernels.short.common import Item, ShortCta, by_channels, by_rows, launch_shape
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
        rows = [*map(rows_first, inputs)]
        launcher = self.short_forward(rows, rows_first(out), statistics, settings, walk)
        launcher.launch(**launch_shape(self.config, rows[Q], walk), stream=stream)

    @cute.kernel
    def short_forward(
        self, inputs: Sequence[cute.Tensor], mOut: cute.Tensor, mStatistics: cute.Tensor, settings: Settings, walk: Walk
    ) -> None:
        _attend(ShortCta(self.config, inputs, settings, walk), mOut, mStatistics)


def _attend(cta: ShortCta, mOut: cute.Tensor, mStatistics: cute.Tensor) -> None:
    function = ScoreFunction(cta.attention, cta.settings.scores)

    def attend(item: Item) -> None:
        (visibility, changes), own, factors = cta.masks(item), item.tiles[Q].warp_rows(cta.warp), None
        scores = by_channels(own, item.tiles[K])
        function.prepare(scores, visibility, changes)
        if cta.attention.softmax:
            softmax = OnlineSoftmax(function)
            weights = [changes.dropped(j, x) for j, x in enumerate(softmax.absorb(scores, None))]
            factors, statistics = softmax.close()
            cta.statistics(mStatistics, item).write(statistics)
        else:
            weights = [function.activate(j, x, changes) for j, x in enumerate(read_accumulator(scores))]
        output = read_accumulator(by_rows([pack_fragment(x, cta.dtype) for x in weights], item.tiles[V]))
        own.write(output if factors is None else [scale_rows(x, factors) for x in output])
        own.copy_to(cta.own_rows(mOut, item.sequence, item.head))

    cta.for_each_item(attend)
