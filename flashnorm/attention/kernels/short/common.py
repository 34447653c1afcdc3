"""What both passes share: a CTA's walk over its items, their loads, and a warp's products.

Warp w loads, computes and stores rows 16w to 16w + 15 of each tile. While it works on one item, the next one lands.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import cutlass
from cutlass import Int32, cute

from flashnorm.attention.kernels.changes import Changes, Corner
from flashnorm.attention.kernels.common import SavedStatistics
from flashnorm.attention.kernels.config import K, Q, Settings, V
from flashnorm.attention.kernels.scores import Visibility
from flashnorm.attention.kernels.short.config import ShortConfig, Walk
from flashnorm.device import ptx, warp_mma
from flashnorm.device.control import Invariant, for_each, when
from flashnorm.device.dtypes import DSL_DTYPES
from flashnorm.device.tiles import WARP_ROWS, GlobalRows, Tile, WarpRows, Words, accumulator, wait_for_copies

_BIAS_REGISTERS = 32


def launch_shape(config: ShortConfig, q: cute.Tensor, walk: Walk) -> dict[str, tuple[Int32 | int, ...]]:
    """`q` is (row, channel, head, batch), like all activations here."""
    ctas = walk.parts * (q.shape[3] // walk.sequences) * (q.shape[2] // walk.heads)
    return {"grid": (ctas, 1, 1), "block": (2 * config.length, 1, 1)}


class Item(NamedTuple):
    sequence: Int32
    head: Int32
    tiles: list[Tile]  # by place


def strips_of(tile: Tile) -> list[WarpRows]:
    return [tile.warp_rows(Int32(strip)) for strip in range(tile.rows // WARP_ROWS)]


def by_channels(own: WarpRows, others: Tile) -> cute.Tensor:
    """`own @ others.T`"""
    sums = accumulator(others.rows)
    sums.fill(0.0)
    for j in range(own.fragments):
        warp_mma.add_by_channels(sums, own.words(j), strips_of(others), j)
    return sums


def by_rows(weights: Iterable[Words], others: Tile) -> cute.Tensor:
    """`weights @ others`"""
    sums = accumulator(others.columns)
    sums.fill(0.0)
    for words, strip in zip(weights, strips_of(others), strict=True):
        warp_mma.add_by_rows(sums, words, strip)
    return sums


class ShortCta(Invariant):
    def __init__(self, config: ShortConfig, inputs: Sequence[cute.Tensor], settings: Settings, walk: Walk) -> None:
        """`inputs` are by place."""
        self.config, self.attention, self.length = config, config.attention, config.length
        self.inputs, self.settings, self.walk, self.dtype = inputs, settings, walk, DSL_DTYPES[config.attention.dtype]
        self.warp = cute.arch.make_warp_uniform(Int32(cute.arch.thread_idx()[0] >> 5))
        (queries, _, heads, sequences), self.first_row = inputs[Q].shape, WARP_ROWS * self.warp
        self.queries, self.keys = Int32(queries), Int32(inputs[K].shape[0])
        self.group = ptx.divide(Int32(heads), Int32(inputs[K].shape[2]))[0]
        rest, self.own_head = ptx.divide(Int32(cute.arch.block_idx()[0]), ptx.divide(Int32(heads), walk.heads)[0])
        self.part, self.own_sequence = ptx.divide(rest, ptx.divide(Int32(sequences), walk.sequences)[0])
        self.smem = cutlass.memory.SmemAllocator()
        widths = map(self.attention.tile_width, range(len(inputs)))
        self.rings = [Tile.allocate(self.smem, self.length, width, self.dtype, 2) for width in widths]

    def own_rows(self, tensor: cute.Tensor, sequence: Int32, head: Int32) -> GlobalRows:
        return GlobalRows.of(tensor, sequence, head, self.first_row, tensor.shape[0] - self.first_row)

    def _item(self, turn: Int32) -> Item:
        sequence, head = ptx.divide(self.part + turn * self.walk.parts, self.walk.heads)
        return Item(self.own_sequence + sequence, self.own_head + head, [ring.nth(turn & 1) for ring in self.rings])

    def _start_loading(self, turn: Int32) -> None:
        sequence, head, tiles = self._item(turn)
        key_head = ptx.divide(head, self.group)[0]
        for place, (tensor, tile) in enumerate(zip(self.inputs, tiles, strict=True)):
            rows = self.own_rows(tensor, sequence, key_head if place in (K, V) else head)
            tile.warp_rows(self.warp).start_copy_from(rows)

    def for_each_item(self, action: Callable[[Item], None]) -> None:
        """A CTA has at least one."""
        walk = self.walk
        turns = ptx.divide(walk.sequences * walk.heads - self.part + (walk.parts - 1), walk.parts)[0]

        def step(turn: Int32) -> None:
            wait_for_copies()
            cute.arch.sync_threads()  # all warps have also left the other stage
            when(turn + 1 < turns, partial(self._start_loading, turn + 1))
            action(self._item(turn))

        self._start_loading(Int32(0))
        for_each(Int32(0), turns, 1, step)

    def masks(self, item: Item) -> tuple[Visibility, Changes]:
        position = self.first_row if self.attention.top_left else self.first_row + self.keys - self.queries
        corner = Corner(item.sequence, item.head, self.first_row, Int32(0), position)
        scores = self.attention.scores, self.settings.scores
        changes = Changes(*scores, lambda: corner, self.length, spare_registers=_BIAS_REGISTERS)
        changes.draw()
        return Visibility(position, self.keys, self.settings.window, 0, self.length), changes

    def statistics(self, tensor: cute.Tensor, item: Item) -> SavedStatistics:
        rows = self.first_row, self.queries - self.first_row
        return SavedStatistics(self.attention.statistics, tensor, item.sequence, item.head, *rows)
