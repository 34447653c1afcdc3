"""What both passes share: a CTA's walk over its items, their loads, and a warp's products.

Warp w loads, computes and stores rows 16w to 16w + 15 of each tile. While it works on one item, the next one lands.
A packed sequence may be longer than its caller said. Its item is then *long*, and takes its tiles in turn.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32, cute

from flashnorm.attention.kernels.changes import Changes, Corner
from flashnorm.attention.kernels.common import SavedStatistics, sequences_of
from flashnorm.attention.kernels.config import K, Q, Settings, V
from flashnorm.attention.kernels.scores import Visibility, standing
from flashnorm.attention.kernels.short.config import ShortConfig, Walk
from flashnorm.device import ptx, warp_mma
from flashnorm.device.control import Invariant, for_each, when
from flashnorm.device.dtypes import DSL_DTYPES
from flashnorm.device.fragments import Fragment
from flashnorm.device.jagged import Sequences, Span
from flashnorm.device.tiles import (
    WARP_ROWS,
    GlobalRows,
    RowRange,
    Tile,
    WarpRows,
    Words,
    accumulator,
    clear_rows_from,
    wait_for_copies,
)

_BIAS_REGISTERS = 32


def launch_shape(config: ShortConfig, walk: Walk) -> dict[str, tuple[Int32 | int, ...]]:
    return {"grid": (walk.parts * walk.kept_sequences * walk.kept_heads, 1, 1), "block": (2 * config.length, 1, 1)}


class Side(NamedTuple):
    """An item's queries or keys."""

    span: Span
    extent: Int32  # with the rows that `seqused` leaves out, whose results are 0
    first: Int32 | int = 0  # of the tile, in the sequence

    @classmethod
    def of(cls, sequences: Sequences, index: Int32) -> "Side":
        whole = Sequences(sequences.boundaries, sequences.count, sequences.rows)
        return cls(sequences.span(index), whole.span(index).length)


class Item(NamedTuple):
    sequence: Int32
    head: Int32
    queries: Side
    keys: Side
    tiles: list[Tile]  # by place
    is_long: bool = False

    def side(self, place: int) -> Side:
        return self.keys if place in (K, V) else self.queries

    def at(self, place: int, first: Int32) -> "Item":
        side = self.side(place)._replace(first=first)
        return self._replace(keys=side) if place in (K, V) else self._replace(queries=side)


def zeros(columns: int) -> cute.Tensor:
    sums = accumulator(columns)
    sums.fill(0.0)
    return sums


def strips_of(tile: Tile) -> list[WarpRows]:
    return [tile.warp_rows(Int32(strip)) for strip in range(tile.rows // WARP_ROWS)]


def by_channels(own: WarpRows, others: Tile) -> cute.Tensor:
    """`own @ others.T`"""
    sums = zeros(others.rows)
    for j in range(own.fragments):
        warp_mma.add_by_channels(sums, own.words(j), strips_of(others), j)
    return sums


def add_by_rows(sums: cute.Tensor, weights: Iterable[Words], others: Tile) -> None:
    """`weights @ others`"""
    for words, strip in zip(weights, strips_of(others), strict=True):
        warp_mma.add_by_rows(sums, words, strip)


class ShortCta(Invariant):
    def __init__(self, config: ShortConfig, inputs: Sequence[cute.Tensor], settings: Settings, walk: Walk) -> None:
        """`inputs` are by place, each as (row, channel, head, batch)."""
        self.config, self.attention, self.length = config, config.attention, config.length
        self.inputs, self.settings, self.walk, self.dtype = inputs, settings, walk, DSL_DTYPES[config.attention.dtype]
        self.warp = cute.arch.make_warp_uniform(Int32(cute.arch.thread_idx()[0] >> 5))
        (self.queries, self.keys), self.first_row = sequences_of(settings, inputs[Q]), WARP_ROWS * self.warp
        self.group = ptx.divide(Int32(inputs[Q].shape[2]), Int32(inputs[K].shape[2]))[0]
        rest, self.own_head = ptx.divide(Int32(cute.arch.block_idx()[0]), walk.kept_heads)
        self.part, self.own_sequence = ptx.divide(rest, walk.kept_sequences)
        self.smem = cutlass.memory.SmemAllocator()
        widths = map(self.attention.tile_width, range(len(inputs)))
        self.rings = [Tile.allocate(self.smem, self.length, width, self.dtype, 2) for width in widths]

    def _sequences(self, place: int) -> Sequences:
        return self.keys if place in (K, V) else self.queries

    def own_rows(self, item: Item, place: int) -> RowRange:
        span, _, first = item.side(place)
        return RowRange(
            span.batch, item.head, span.start + first + self.first_row, span.length - first - self.first_row
        )

    def _item(self, turn: Int32) -> Item:
        sequence, head = ptx.divide(self.part + turn * self.walk.parts, self.walk.heads)
        sides = [Side.of(x, self.own_sequence + sequence) for x in (self.queries, self.keys)]
        tiles = [ring.nth(turn & 1) for ring in self.rings]
        return Item(self.own_sequence + sequence, self.own_head + head, sides[0], sides[1], tiles)

    def _start_loading(self, item: Item) -> None:
        key_head = ptx.divide(item.head, self.group)[0]
        for place, (tensor, tile) in enumerate(zip(self.inputs, item.tiles, strict=True)):
            rows = self.own_rows(item, place)._replace(head=key_head if place in (K, V) else item.head)
            tile.warp_rows(self.warp).start_copy_from(GlobalRows.of(tensor, *rows))

    def load_if_long(self, item: Item) -> None:
        if item.is_long:
            cute.arch.sync_threads()
            self._start_loading(item)
            wait_for_copies()
            cute.arch.sync_threads()

    def _fits(self, item: Item) -> Boolean:
        return cutlass.max(item.queries.extent, item.keys.extent) <= self.length

    def for_each_item(self, action: Callable[[Item], None]) -> None:
        """A CTA has at least one. Long ones have a walk of their own, so that the usual one keeps its registers."""
        walk, long_items = self.walk, cute.make_rmem_tensor(1, Int32)
        turns = ptx.divide(walk.sequences * walk.heads - self.part + (walk.parts - 1), walk.parts)[0]

        def step(turn: Int32) -> None:
            item, following = self._item(turn), self._item(Int32(cutlass.min(turn + 1, turns - 1)))
            wait_for_copies()
            cute.arch.sync_threads()  # all warps have also left the other stage
            when(turn + 1 < turns, partial(self._start_loading, following))
            if self.attention.packed:
                long_items[0] += Int32(~self._fits(item))
                when(self._fits(item), partial(action, item))
            else:
                action(item)

        def long_step(turn: Int32) -> None:
            item = self._item(turn)._replace(is_long=True)
            when(~self._fits(item), partial(action, item))

        long_items.fill(0)
        self._start_loading(self._item(Int32(0)))
        for_each(Int32(0), turns, 1, step)
        if self.attention.packed:
            for_each(Int32(0), ptx.select(long_items[0] > 0, turns, 0, Int32), 1, long_step)

    def for_each_tile(self, item: Item, place: int, action: Callable[[Item], None]) -> None:
        """Of its queries or its keys."""
        if item.is_long:
            for_each(Int32(0), item.side(place).extent, self.length, lambda first: action(item.at(place, first)))
        else:
            action(item)

    def for_each_partner(self, item: Item, place: int, action: Callable[[Item], None]) -> None:
        """The same, within a tile of the other side. Rows that `seqused` leaves out meet none."""
        if item.is_long:
            other = item.side(Q if place == K else K)
            end = ptx.select(other.first < other.span.length, item.side(place).span.length, 0, Int32)
            for_each(Int32(0), end, self.length, lambda first: action(item.at(place, first)))
        else:
            action(item)

    def masks(self, item: Item) -> tuple[Visibility, Changes]:
        row, column = item.queries.first + self.first_row, Int32(item.keys.first)
        position = standing(self.attention, row, item.queries.span, item.keys.span)
        corner = Corner(item.sequence, item.head, row, column, position - column)
        scores = self.attention.scores, self.settings.scores
        changes = Changes(*scores, lambda: corner, self.length, spare_registers=_BIAS_REGISTERS)
        changes.draw()
        return Visibility(position, item.keys.span.length, self.settings.window, column, self.length), changes

    def statistics(self, names: list[str], tensor: cute.Tensor, item: Item) -> SavedStatistics:
        return SavedStatistics(names, tensor, *self.own_rows(item, Q))

    def store(self, item: Item, place: int, fragments: list[Fragment], through: int, tensor: cute.Tensor) -> None:
        """The warp's rows of a result on that place's side, through its rows of the tile of `through`."""
        room, rows, side = item.tiles[through].warp_rows(self.warp), self.own_rows(item, place), item.side(place)
        room.write(fragments)
        if self._sequences(place).used is not None:
            clear_rows_from(room, rows.remaining)
        room.copy_to(GlobalRows.of(tensor, *rows.start, side.extent - side.first - self.first_row))

    def zero_unowned_rows(self, place: int, tensor: cute.Tensor) -> None:
        if self.attention.packed:
            warps = self.length // WARP_ROWS
            worker, workers = cute.arch.block_idx()[0] * warps + self.warp, cute.arch.grid_dim()[0] * warps
            self._sequences(place).zero_unowned_rows_of_all_heads(tensor, worker, workers)
