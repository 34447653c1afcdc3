"""The end of a tile, for a correction warp. A thread holds a whole row in tensor memory, so the output's norm needs no
exchange, only more walks along the row. Each walk is a loop, since these warps have few registers."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from flashnorm.attention.kernels.extended.tile_rows import Row, parameter_run, store_run
from flashnorm.device import ptx, remainders, vectors
from flashnorm.device.fragments import Fragment, RowSums, add
from flashnorm.device.norm import Channels, RowNorm, RowStatistics, mean_of
from flashnorm.device.tcgen05 import read_row
from flashnorm.device.tiles import Tile
from flashnorm.device.vectors import Vector
from flashnorm.rowwise.kernels.config import Config, Settings

_RUN, _STRETCH = 8, 32  # channels in a fragment, and in a turn of a loop
Runs = Iterator[tuple[Int32, Fragment]]  # with their first channels


class Tensors(NamedTuple):
    """All are (row, channel, head, batch)."""

    inner_residual: cute.Tensor | None
    outer_residual: cute.Tensor | None
    attended: cute.Tensor | None  # p @ v, to be saved
    remainders: cute.Tensor | None  # of its rounding


@cute.jit
def _walk(channels: cutlass.Constexpr[int], visit: cutlass.Constexpr[Callable[[Int32, int], Float32]]) -> Float32:
    """Adds up what `visit` returns for each stretch, given its first channel and its length."""
    total, whole = Float32(0.0), channels - channels % _STRETCH
    for first in cutlass.range(0, whole, _STRETCH, unroll=1):
        total += visit(first, _STRETCH)
    if cutlass.const_expr(channels % _STRETCH):
        total += visit(Int32(whole), channels % _STRETCH)
    return total


class Sums(NamedTuple):
    """A row of p @ v in tensor memory."""

    address: Int32
    factor: Float32  # softmax's
    is_empty: Boolean | None  # a sequence with no keys has a product with another's values, which may be NaN

    def runs(self, first: Int32, count: int, at_once: int) -> Runs:
        for read in range(0, count, at_once):
            values = [x * self.factor for x in read_row(self.address + first + read, at_once)]
            values = values if self.is_empty is None else [ptx.select(self.is_empty, 0.0, x) for x in values]
            for run in range(0, min(at_once, count - read), _RUN):
                yield first + (read + run), [values[run : run + _RUN]]
            ptx.stop_reordering()


class OutputRow:
    def __init__(self, config: Config, settings: Settings, tensors: Tensors, row: Row, sums: Sums, tile: Tile) -> None:
        self.tensors, self.row, self.sums, self.tile, self.size = tensors, row, sums, tile, config.head_dim
        self.at_once = 2 * _RUN if tensors.inner_residual is None and tensors.outer_residual is None else _RUN
        self.norm = config.norm and RowNorm(
            centred=config.norm.centred,
            width=self.size,
            fragments=self.size // _RUN,
            total=list,
            eps=settings.eps,
            weight=self._channels(settings.weight, settings.weight_offset),
            bias=self._channels(settings.bias, None),
        )

    def _channels(self, parameter: cute.Tensor | None, offset: Float32 | None) -> Channels | None:
        """Here a fragment's number is its first channel."""

        def read(first: Int32) -> list[Float32]:
            values = parameter_run(parameter, self.size, self.row.head, first, _RUN)
            return values if offset is None else [x + offset for x in values]

        return None if parameter is None else read

    def _plus(self, residual: cute.Tensor | None, first: Int32, fragment: Fragment) -> Fragment:
        """Not by the read-only path: this kernel may have written the residual."""
        if residual is None:
            return fragment
        words = ptx.load("global", self.row.address(residual) + Int64(2 * first), Int32, _RUN // 2)
        return add(fragment, [Vector(words, self.tile.dtype, _RUN).values()])

    def _before_norm(self, first: Int32, count: int) -> Runs:
        for at, x in self.sums.runs(first, count, self.at_once):
            yield at, self._plus(self.tensors.inner_residual, at, x)

    def _save(self, first: Int32, count: int) -> Float32:
        tensors, row, dtype = self.tensors, self.row, self.tile.dtype
        writer = remainders.RowWriter(dtype, count)
        for at, (values,) in self.sums.runs(first, count, self.at_once):
            if tensors.attended is not None:
                vectors.store(row.address(tensors.attended) + Int64(2 * at), values, dtype, row.exists)
            if tensors.remainders is not None:
                writer.add(values, row.address(tensors.remainders) + Int64(first), row.exists)
        return Float32(0.0)

    def _statistics(self, norm: RowNorm) -> RowStatistics:
        def total(mean: list[Float32] | None, squared: bool, first: Int32, count: int) -> Float32:
            sums = RowSums(chains=2)
            for _, x in self._before_norm(first, count):
                deviation = norm.centre(x, mean)
                sums.add(deviation, times=deviation if squared else None)
            return sums.result()[0]

        mean = [mean_of(_walk(self.size, partial(total, None, False)), self.size)] if norm.centred else None
        squares = _walk(self.size, partial(total, mean, True))
        return RowStatistics(mean, [ptx.rsqrt(ptx.fma(squares, 1 / self.size, norm.eps))])

    def finish(self, index: Int32) -> None:
        """Into row `index` of the tile."""
        if self.tensors.attended is not None or self.tensors.remainders is not None:
            _walk(self.size, self._save)
        statistics = self.norm and self._statistics(self.norm)

        def write(first: Int32, count: int) -> Float32:
            for at, x in self._before_norm(first, count):
                normalised = self.norm.apply(at, x, statistics) if self.norm and statistics else x
                store_run(self.tile, index, at, self._plus(self.tensors.outer_residual, at, normalised)[0], True)
            return Float32(0.0)

        _walk(self.size, write)
        ptx.fence_for_async_proxy()
