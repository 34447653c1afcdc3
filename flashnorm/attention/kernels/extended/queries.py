"""A softmax warpgroup reads its tile of q, normalises and rotates it, and puts it where the MMA expects it.

It spreads a row over lanes as the row-wise kernels do, so its reads and writes of global memory are whole sectors.
"""

from collections.abc import Callable
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, cute

from flashnorm.attention.kernels.extended.config import TILE_ROWS
from flashnorm.attention.kernels.extended.tile_rows import TileRows, parameter_run, store_run
from flashnorm.device import ptx
from flashnorm.device.fragments import Source
from flashnorm.device.norm import Channels, RowNorm
from flashnorm.device.tiles import Tile
from flashnorm.device.vectors import Vector
from flashnorm.rowwise.kernels.config import Config, Settings
from flashnorm.rowwise.kernels.thread import RowThread, Token

THREADS = 128


class QueryRow(RowThread):
    """A thread's part in one row of the tile."""

    def __init__(self, config: Config, settings: Settings, rows: TileRows, step: int) -> None:
        self.config, self.settings, self.layout = config, settings, config.layout
        # Read afresh, so that nothing derived from it waits in a register through the softmax loop.
        row_in_step, self.lane = ptx.divide(ptx.fresh("tid.x") & (THREADS - 1), self.layout.lanes)
        self.index = step * (THREADS // self.layout.lanes) + row_in_step
        batch, self.head, row, exists = rows.row(self.index)
        self.own = Token(batch, row, exists, exists)
        self.works, self.fragments = Boolean(True), range(self.layout.fragments)
        self.norm = config.norm and RowNorm(
            centred=config.norm.centred,
            width=config.head_dim,
            fragments=len(self.fragments),
            total=self.head_total,
            eps=settings.eps,
            weight=self._channels(settings.weight, settings.weight_offset),
            bias=self._channels(settings.bias, None),
        )

    def _channels(self, parameter: cute.Tensor | None, offset: Float32 | None) -> Channels | None:
        size, vector = self.config.head_dim, self.layout.vector

        def read(j: int) -> list[Float32]:
            column = cutlass.min(self.column(j), size - vector) if self.layout.padded else self.column(j)
            values = parameter_run(parameter, size, self.head, column, vector)
            return values if offset is None else [x + offset for x in values]

        return None if parameter is None else read


class _Step(NamedTuple):
    """A row whose loads have started."""

    thread: QueryRow
    loaded: list[Vector]
    rotate: Callable[[Source, bool], Source]

    def finish(self, tile: Tile, mNormalised: cute.Tensor | None) -> None:
        thread, rope, size = self.thread, self.thread.config.rope, self.thread.config.head_dim
        x, early = thread.source(self.loaded), rope is not None and rope.before_norm
        x = self.rotate(x, False) if early else x
        if (norm := thread.norm) is not None:
            statistics = thread.statistics(x, thread.own)
            x = [norm.apply(j, x(j), statistics) for j in thread.fragments].__getitem__
        x = x if early else self.rotate(x, False)
        for j in thread.fragments:
            store_run(tile, thread.index, thread.column(j), x(j)[0], thread.has(j))
        if size < tile.columns:
            store_run(tile, thread.index, size, [Float32(0.0)] * (tile.columns - size), thread.lane == 0)
        if mNormalised is not None:
            thread.write(mNormalised, thread.own, map(x, thread.fragments))


def prepare(
    config: Config,
    settings: Settings,
    rows: TileRows,
    mQ: cute.Tensor,
    mNormalised: cute.Tensor | None,
    tile: Tile,
    wait_for_tile: Callable[[], None],
    steps_ahead: int,
) -> None:
    """A step whose loads are in flight takes 24 registers under fp32 tables."""

    def start(step: int) -> _Step:
        thread = QueryRow(config, settings, rows, step)
        return _Step(thread, thread.load(mQ, thread.own), thread.rotation(thread.own))

    steps = TILE_ROWS * config.layout.lanes // THREADS
    started = [start(step) for step in range(min(steps, steps_ahead))]
    wait_for_tile()
    for step in range(steps):
        if len(started) < steps:
            started.append(start(len(started)))
        started[step].finish(tile, mNormalised)
        ptx.stop_reordering()
    ptx.fence_for_async_proxy()
