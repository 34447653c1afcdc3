"""The gradient of attention's bias, for both architectures.

A CTA keeps one tile of it in registers, and walks over the scores that share the tile's entries: the samples, the heads
or whatever else the bias broadcasts along. For each it computes the scores and dP again. So the sum has a fixed order,
and needs no atomics. One warp loads, 64 channels at a time, and two warpgroups compute.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, cute

from flashnorm.attention.kernels.bias_table import ShownBlocks
from flashnorm.attention.kernels.changes import Changes, Corner
from flashnorm.attention.kernels.common import SavedStatistics, sequences_of, store_bias_gradient
from flashnorm.attention.kernels.config import UPSTREAM, AttentionConfig, K, Q, Settings, V
from flashnorm.attention.kernels.scores import ScoreFunction, Visibility, hide, softmax_gradient, standing
from flashnorm.attention.kernels.streaming.config import BIAS_TILE
from flashnorm.device import ptx, tiles, tma
from flashnorm.device.barriers import Barriers
from flashnorm.device.control import Invariant, either
from flashnorm.device.dtypes import DSL_DTYPES
from flashnorm.device.fragments import add, multiply
from flashnorm.device.jagged import Span, rows_first
from flashnorm.device.ptx import divide
from flashnorm.device.tiles import WARP_ROWS, WIDEST_BLOCK, RowRange, Tile

_WARPS, _STAGES, _REGISTERS = 8, 5, (232, 40)

Counts = tuple[Int32, ...]  # of sequences, heads, tiles of queries and tiles of keys


class Tensors(NamedTuple):
    q: cute.Tensor
    statistics: cute.Tensor
    delta: cute.Tensor
    partials: cute.Tensor  # [part, sequence, head, query, key]


class Term(NamedTuple):
    sequence: Int32
    head: Int32
    row: Int32
    column: Int32
    queries: Span
    keys: Span


def _digits(number: Int32, counts: Counts) -> list[Int32]:
    """With what is left over first."""
    digits = []
    for count in counts[::-1]:
        number, digit = divide(number, count)
        digits.append(digit)
    return [number, *digits[::-1]]


def _following(digits: list[Int32], counts: Counts) -> list[Int32]:
    """Those of the next number, without a division."""
    carry, result = Int32(1), []
    for digit, count in zip(digits[::-1], counts[::-1], strict=True):
        wraps = digit + carry == count
        result.append(ptx.select(wraps, 0, digit + carry, Int32))
        carry = Int32(wraps)
    return result[::-1]


class BiasGradientKernel:
    cores: Any  # as for the resident backward

    def __init__(self, config: AttentionConfig) -> None:
        self.config = config

    @cute.jit
    def __call__(
        self,
        q: cute.Tensor,
        k: cute.Tensor,
        v: cute.Tensor,
        dout: cute.Tensor,
        statistics: cute.Tensor,
        delta: cute.Tensor,
        partials: cute.Tensor,
        settings: Settings,
        tiles: Counts,
        terms: Counts,
        stream: CUstream,
    ) -> None:
        """Along each axis, either `tiles` or `terms` is 1."""
        sources = map(tma.with_run_time_width, map(rows_first, (q, k, v, dout)))
        loads = tuple(map(tma.describe, sources, [BIAS_TILE] * 4, [WIDEST_BLOCK] * 4))
        tensors = Tensors(rows_first(q), statistics, delta, partials)
        self.bias_gradient(loads, tensors, settings, tiles, terms, q.shape[-2] // k.shape[-2]).launch(
            grid=(partials.shape[0] * math.prod(tiles), 1, 1),
            block=(32 * (_WARPS + 4), 1, 1),
            min_blocks_per_mp=1,
            stream=stream,
        )

    @cute.kernel
    def bias_gradient(
        self,
        loads: tuple[tma.Descriptor, ...],
        tensors: Tensors,
        settings: Settings,
        own: Counts,
        terms: Counts,
        group: Int32,
    ) -> None:
        Cta(self.config, type(self).cores, loads, tensors, settings, (own, terms), group).run()


class Cta(Invariant):
    """`item` counts what has gone through the pipeline: slices of Q beside K, then of dO beside V."""

    def __init__(
        self,
        config: AttentionConfig,
        cores: Any,
        loads: tuple[tma.Descriptor, ...],
        tensors: Tensors,
        settings: Settings,
        counts: tuple[Counts, Counts],
        group: Int32,
    ) -> None:
        self.config, self.loads, self.tensors, self.settings, self.group = config, loads, tensors, settings, group
        self.warp, self.terms = cute.arch.make_warp_uniform(cute.arch.warp_idx()), counts[1]
        self.part, *self.own_tile = _digits(cute.arch.block_idx()[0], counts[0])
        self.queries, self.keys = sequences_of(settings, tensors.q)
        self.slices = [
            (pair, first) for pair in ((Q, K), (UPSTREAM, V)) for first in range(0, config.channels_at(pair[1]), 64)
        ]
        smem = cutlass.memory.SmemAllocator()
        self.stages = Tile.allocate(smem, BIAS_TILE, WIDEST_BLOCK, DSL_DTYPES[config.dtype], 2 * _STAGES)
        self.cores = cores(smem, self.warp, BIAS_TILE)
        self.full, self.empty = Barriers(smem, _STAGES, 1), Barriers(smem, _STAGES, _WARPS)

    @cute.jit
    def run(self) -> None:
        self.cores.begin([self.full, self.empty], 1)
        if self.warp >= _WARPS:
            cute.arch.setmaxregister_decrease(_REGISTERS[1])
            if self.warp == _WARPS:
                self.for_each_term(self.load)
        else:
            cute.arch.setmaxregister_increase(_REGISTERS[0])
            sums = tiles.accumulator(BIAS_TILE)
            sums.fill(0.0)
            self.for_each_term(functools.partial(self.add_term, sums))
            self.store(sums)
        self.cores.end(1)

    def term(self, summed: list[Int32]) -> Term:
        sequence, head, down, across = [a + b for a, b in zip(self.own_tile, summed, strict=True)]
        spans = self.queries.span(sequence), self.keys.span(sequence)
        return Term(sequence, head, down * BIAS_TILE, across * BIAS_TILE, *spans)

    def is_seen(self, term: Term) -> cutlass.Boolean:
        (left, right), position = self.settings.window, standing(self.config, term.row, term.queries, term.keys)
        in_window = (position - term.column + right > -BIAS_TILE) & (position - term.column - left < BIAS_TILE)
        shown = ShownBlocks(self.settings.scores.bias.shown, term.sequence, term.head, divide(term.row, BIAS_TILE)[0])
        block = divide(term.column, BIAS_TILE)[0]
        exists = (term.row < term.queries.length) & (term.column < term.keys.length)
        return exists & in_window & (shown.count_before(block + 1) > shown.count_before(block))

    @cute.jit
    def for_each_term(self, role: cutlass.Constexpr[Callable[[Term, Int32], None]]) -> None:
        item, total = Int32(0), math.prod(self.terms)
        each = cute.ceil_div(total, self.tensors.partials.shape[0])
        summed = _digits(self.part * each, self.terms)[1:]
        for _ in cutlass.range(cutlass.min(each, total - self.part * each), unroll=1):
            term = self.term(summed)
            summed = _following(summed, self.terms)
            if self.is_seen(term):
                role(term, item)
                item += len(self.slices)

    def stage(self, item: Int32, side: int) -> Tile:
        return self.stages.nth(2 * self.full.index(item) + side)

    def load(self, term: Term, first_item: Int32) -> None:
        rows = term.queries.start + term.row, term.keys.start + term.column
        heads = term.head, divide(term.head, self.group)[0]
        for index, (places, channel) in enumerate(self.slices):
            item = first_item + index
            self.empty.wait_for_previous(item)
            self.full.expect(item, 2 * self.stages.size)
            for side, place in enumerate(places):
                corner = rows[side], channel, heads[side], term.queries.batch
                tma.load_at(self.loads[place], self.stage(item, side), corner, self.full.at(item))

    def add_term(self, sums: cute.Tensor, term: Term, first_item: Int32) -> None:
        config, cores, scores, row = (
            self.config,
            self.cores,
            self.settings.scores,
            term.row + self.cores.strip * WARP_ROWS,
        )
        own = RowRange(term.queries.batch, term.head, term.queries.start + row, term.queries.length - row)
        saved = SavedStatistics(config.statistics, self.tensors.statistics, *own).read(tiles.thread_rows())
        saved |= SavedStatistics(["delta"] * config.softmax, self.tensors.delta, *own).read(tiles.thread_rows())
        position = standing(config, row, term.queries, term.keys)
        visibility = Visibility(position, term.keys.length, self.settings.window, term.column, BIAS_TILE)
        corner = Corner(term.sequence, term.head, row, term.column, visibility.position)
        changes = Changes(config.scores, scores, lambda: corner, BIAS_TILE)
        changes.draw()
        results = {K: cores.scores(), V: cores.channels(None)}
        for index, ((_, place), channel) in enumerate(self.slices):
            item = first_item + index
            self.full.wait(item)
            cores.multiply(
                results[place], self.stage(item, 0), self.stage(item, 1), accumulate=channel > 0, transpose_b=True
            )
            cores.wait()
            self.empty.arrive(item)
        raw, dP = cores.read(results[K]), cores.read(results[V])

        def add_all(masked: bool) -> None:
            function, totals = ScoreFunction(config, scores, by_bias=True), tiles.read_accumulator(sums)
            if masked:
                rows = zip(tiles.thread_rows(), visibility.bits(), strict=True)
                bits = [ptx.select(row < own.remaining, word, 0, Int32) for row, word in rows]
            for j, fragment in enumerate(ptx.paced(raw, every=2)):
                slopes = function.weights_and_slopes(j, fragment, changes, saved)[1]
                if config.softmax:
                    shifts = [[-delta] * 4 for delta in saved["delta"]]
                    gradient = softmax_gradient(scores, Float32(1.0), dP[j], shifts, slopes)
                else:
                    gradient = multiply(dP[j], slopes)
                tiles.write_accumulator(sums, [add(totals[j], hide(j, gradient, bits, 0.0) if masked else gradient)], j)

        either(visibility.hides_any() | (own.remaining < WARP_ROWS), add_all)

    def store(self, sums: cute.Tensor) -> None:
        *outer, down, across = self.part, *self.own_tile
        corner = *outer, down * BIAS_TILE + self.cores.strip * WARP_ROWS, across * BIAS_TILE
        store_bias_gradient(sums, self.tensors.partials, corner)
