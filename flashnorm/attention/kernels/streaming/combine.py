"""Combines the results of a forward whose keys were split, and saves what that forward would have saved.

A warp takes one query of one head. Its lanes stand for the splits to find their weights, then for eight channels each.
"""

import math
import operator
from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, cute

from flashnorm.attention.kernels.common import SavedStatistics, sequences_of
from flashnorm.attention.kernels.config import SOFTMAX_STATISTICS, Settings
from flashnorm.attention.kernels.scores import close_row, last_factor, softmax_rate
from flashnorm.attention.kernels.streaming.config import CombineConfig
from flashnorm.device import ptx, remainders, vectors
from flashnorm.device.control import Invariant
from flashnorm.device.dtypes import DSL_DTYPES
from flashnorm.device.fragments import across_lanes
from flashnorm.device.jagged import rows_first
from flashnorm.device.ptx import divide
from flashnorm.device.tiles import GlobalRows, lane_index
from flashnorm.device.vectors import Vector

_WARPS, _CHANNELS, _IN_FLIGHT = 4, 8, 8


class Results(NamedTuple):
    attended: cute.Tensor
    remainders: tuple[cute.Tensor, ...]  # by level
    statistics: cute.Tensor
    lse: cute.Tensor | None


class CombineSplits:
    def __init__(self, config: CombineConfig) -> None:
        self.config = config

    @cute.jit
    def __call__(
        self,
        partials: tuple[Any, ...],
        results: tuple[Any, ...],
        sinks: cute.Tensor | None,
        settings: Settings,
        stream: CUstream,
    ) -> None:
        """`partials` and `results` are `Results`. The partials have the whole batch once for each split."""
        parts, whole = map(_with_rows_first, (partials, results))
        rows, _, heads, batch = whole.attended.shape
        self.combine_splits(parts, whole, sinks, settings).launch(
            grid=(cute.ceil_div(rows * heads * batch, _WARPS), 1, 1), block=(32 * _WARPS, 1, 1), stream=stream
        )

    @cute.kernel
    def combine_splits(self, parts: Results, whole: Results, sinks: cute.Tensor | None, settings: Settings) -> None:
        Row(self.config, parts, whole, sinks, settings).run()


def _with_rows_first(tensors: tuple[Any, ...]) -> Results:
    attended, kept, statistics, lse = tensors
    return Results(rows_first(attended), tuple(map(rows_first, kept)), statistics, lse)


class Row(Invariant):
    def __init__(
        self, config: CombineConfig, parts: Results, whole: Results, sinks: cute.Tensor | None, settings: Settings
    ) -> None:
        self.parts, self.whole, self.dtype = parts, whole, DSL_DTYPES[config.dtype]
        rows, _, heads, self.batches = whole.attended.shape
        self.splits = parts.attended.shape[3] // self.batches
        token, self.head = divide(cute.arch.block_idx()[0] * _WARPS + cute.arch.warp_idx(), heads)
        self.batch, self.row = divide(token, rows)
        self.exists, queries = self.batch < self.batches, sequences_of(settings, whole.attended)[0]
        first, end = queries.owned()
        self.owned = self.exists & (self.row >= first) & (self.row < end)
        if settings.seqused_q is not None:
            self.owned &= queries.uses(self.row)
        self.column = lane_index() * _CHANNELS
        self.has_channels = self.exists & (self.column < config.channels)
        self.rate = softmax_rate(last_factor(config.scores, settings.scores))
        self.sink = None if sinks is None else ptx.select(self.owned, sinks[self.head], -math.inf)

    def statistics(self, names: list[str], tensor: cute.Tensor, split: Int32 | int, exists: Boolean) -> SavedStatistics:
        return SavedStatistics(names, tensor, split * self.batches + self.batch, self.head, self.row, Int32(exists))

    def start(self, tensor: cute.Tensor, split: Int32 | int) -> cutlass.Int64:
        return GlobalRows.of(tensor, split * self.batches + self.batch, self.head, self.row, Int32(1)).address

    def own_weight(self) -> Float32:
        """Of the lane's split, and 0 if that saw no key. Saves the row's statistics."""
        lane, zero = lane_index(), Int32(0)
        exists = self.owned & (lane < self.splits)
        (row_max,), (log_sum,) = (
            self.statistics(SOFTMAX_STATISTICS, self.parts.statistics, lane, exists).read([zero]).values()
        )
        saw_keys = exists & ~(
            self.statistics(["lse"], self.parts.lse, lane, exists).read([zero])["lse"][0] == -math.inf
        )
        (peak,) = across_lanes([ptx.select(saw_keys, row_max, -math.inf)], 32, ptx.maximum)
        peak = ptx.select(peak == -math.inf, 0.0, peak)
        weight = ptx.select(saw_keys, ptx.exp2(ptx.fma(row_max - peak, self.rate, log_sum)), 0.0)
        factor, peak, log_sum, lse = close_row(peak, across_lanes([weight], 32, operator.add)[0], self.rate, self.sink)
        saves = self.exists & (lane == 0)
        saved = self.statistics(SOFTMAX_STATISTICS, self.whole.statistics, 0, saves)
        saved.put(zero, {"row_max": peak, "log_sum": log_sum}, saves)
        if self.whole.lse is not None:
            self.statistics(["lse"], self.whole.lse, 0, saves).put(zero, {"lse": lse}, saves)
        return weight * factor

    def add_splits(self, first: Int32, own_weight: Float32, total: cute.Tensor) -> None:
        loaded = []
        for split in [first + i for i in range(_IN_FLIGHT)]:
            weight = Float32(cute.arch.shuffle_sync(own_weight, split))
            wanted = self.has_channels & ~(weight == 0.0)
            values = Vector.load(
                self.start(self.parts.attended, split) + 2 * self.column, self.dtype, _CHANNELS, wanted
            )
            pairs = [
                remainders.load_run(self.start(x, split), self.column, _CHANNELS, wanted) for x in self.parts.remainders
            ]
            loaded.append((weight, values, pairs))
        for weight, values, pairs in loaded:
            for i, x in enumerate(remainders.restore_levels(values.values(), pairs, self.dtype)):
                total[i] = ptx.fma(x, weight, total[i])

    def store(self, total: cute.Tensor) -> None:
        values = [total[i] for i in range(_CHANNELS)]
        vectors.store(self.start(self.whole.attended, 0) + 2 * self.column, values, self.dtype, self.has_channels)
        for level, kept in enumerate(self.whole.remainders):
            remainders.store_run(values, self.dtype, self.start(kept, 0), self.column, self.has_channels, level)

    @cute.jit
    def run(self) -> None:
        weight, total = self.own_weight(), cute.make_rmem_tensor(_CHANNELS, Float32)
        total.fill(0.0)
        for first in cutlass.range(0, self.splits, _IN_FLIGHT, unroll=1):
            self.add_splits(first, weight, total)
        self.store(total)
