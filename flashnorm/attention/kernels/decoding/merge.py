"""Merges the partial results of a CTA's warps, and then those of a cluster's CTAs, through shared memory."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32, cute

from flashnorm.attention.kernels.decoding.config import MOST_SPLITS, STRIP, WARPS, DecodingConfig
from flashnorm.device import ptx
from flashnorm.device.control import Invariant, for_each
from flashnorm.device.tiles import FRAGMENT_COLUMNS, lane_index, read_accumulator, thread_rows

_RUN = 4  # channels that a thread merges at a time


class Partial(NamedTuple):
    """Of one row, over some keys. Without softmax, only the values count."""

    row_max: Float32
    total: Float32  # of the weights
    values: list[Float32]


def _merged(parts: list[Partial], rate: Float32 | None) -> Partial:
    weights, row_max = [Float32(1.0)] * len(parts), functools.reduce(ptx.maximum, [x.row_max for x in parts])
    if rate is not None:
        finite = ptx.select(row_max == -math.inf, 0.0, row_max)
        weights = [ptx.exp2((x.row_max - finite) * rate) for x in parts]
    sums = [Float32(0.0)] * (1 + _RUN)
    for part, weight in zip(parts, weights, strict=True):
        sums = [ptx.fma(x, weight, total) for x, total in zip((part.total, *part.values), sums, strict=True)]
    return Partial(row_max, sums[0], sums[1:])


def _meet_cluster() -> None:
    """The usual arrival would wait for the stores to global memory."""
    cute.arch.sync_warp()
    cute.arch.cluster_arrive_relaxed()
    cute.arch.cluster_wait()


class Merge(Invariant):
    """A row in `room` has its values, then a warp's two statistics, then the CTA's."""

    def __init__(self, config: DecodingConfig, room: Int32, rate: Float32 | None, rows: Int32) -> None:
        """`rows` of the CTA's exist."""
        self.config, self.room, self.rate, width = config, room, rate, config.attention.value_dim
        self.row_bytes, self.of_warp, self.of_cta = 4 * (width + 8), 4 * width, 4 * (width + 2)
        self.runs = config.attention.channels[1] // _RUN
        self.items, self.thread = rows * self.runs, Int32(cute.arch.thread_idx()[0])

    def put(self, warp: Int32, output: cute.Tensor, statistics: list[list[Float32]]) -> None:
        for i, row in enumerate(thread_rows()):
            start = self.room + (STRIP * warp + row) * self.row_bytes
            for j, fragment in enumerate(read_accumulator(output)):
                for half in (0, 1):
                    column = FRAGMENT_COLUMNS * j + 8 * half + 2 * (lane_index() & 3)
                    ptx.store("shared", start + 4 * column, fragment[i][2 * half : 2 * half + 2])
            place = self.of_warp if self.config.strips == 1 else self.of_cta
            ptx.store("shared", start + place, statistics[i], (lane_index() & 3) == 0)

    def _of_warps(self, item: Int32) -> None:
        """Into the first warp's rows."""
        row, run = ptx.divide(item, self.runs)
        starts = [self.room + (STRIP * warp + row) * self.row_bytes for warp in range(WARPS)]
        statistics = [ptx.load("shared", start + self.of_warp, Float32, 2) for start in starts]
        values = [ptx.load("shared", start + 4 * _RUN * run, Float32, _RUN) for start in starts]
        merged = _merged([Partial(*own, x) for own, x in zip(statistics, values, strict=True)], self.rate)  # type: ignore[call-arg]
        ptx.store("shared", starts[0] + 4 * _RUN * run, merged.values)
        ptx.store("shared", starts[0] + self.of_cta, merged[:2], run == 0)

    def finish(self, split: Int32, splits: Int32, deliver: Callable[[Int32, Int32, Partial], None]) -> None:
        """`deliver` takes a row, a first channel and their result. The cluster's threads share those out."""

        def of_ctas(item: Int32) -> None:
            (row, run), parts = ptx.divide(item, self.runs), []
            for rank in range(MOST_SPLITS):
                start = ptx.in_peer(self.room + row * self.row_bytes, Int32(cutlass.min(rank, splits - 1)))
                row_max, total = ptx.load_from_peer(start + self.of_cta, 2, rank < splits)
                values = ptx.load_from_peer(start + 4 * _RUN * run, _RUN, rank < splits)
                parts.append(Partial(ptx.select(rank < splits, row_max, -math.inf), total, values))
            deliver(row, _RUN * run, _merged(parts, self.rate))

        if self.config.strips == 1:
            cute.arch.sync_threads()
            for_each(self.thread, self.items, 32 * WARPS, self._of_warps)
        cute.arch.sync_threads()
        ptx.release_shared_to_cluster()
        _meet_cluster()
        for_each(split * (32 * WARPS) + self.thread, self.items, splits * (32 * WARPS), of_ctas)
        _meet_cluster()  # no CTA exits while a peer reads it
