"""The queries and the new tokens, on their way from global memory through their norm and rotation.

A few lanes take a row, as in the row-wise kernels: most calls have too few rows for the MMA's layout.
"""

from collections.abc import Callable
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from flashnorm.attention.kernels.config import Settings
from flashnorm.attention.kernels.decoding.config import WARPS, DecodingConfig
from flashnorm.device import ptx
from flashnorm.device.control import for_each
from flashnorm.device.dtypes import DSL_DTYPES
from flashnorm.device.norm import Channels, RowNorm
from flashnorm.device.tiles import WarpRows, lane_index
from flashnorm.device.vectors import Vector, address_of
from flashnorm.rowwise.kernels.config import Config
from flashnorm.rowwise.kernels.share import RowShare


class Row(NamedTuple):
    token: Int32  # among the queries, or the new keys
    head: Int32
    exists: Boolean


class TokenRows(RowShare):
    """Of q, k or v. `first_place` is token 0's in the cache."""

    def __init__(
        self,
        config: DecodingConfig,
        settings: Settings,
        place: int,
        given: cute.Tensor,
        batch: Int32,
        first_place: Int32,
    ) -> None:
        attention = config.attention
        steps = attention.norms[place], attention.rope(place)
        super().__init__(Config(attention.dtype, 1, given.shape[3], 4, False, *steps, False), lane_index())
        self.settings, self.place, self.given, self.batch = settings, place, given, batch
        self.dtype, self.first_angle = DSL_DTYPES[attention.dtype], Int32(0)
        if self.config.rope is not None and config.by_place[place]:
            self.first_angle = first_place

    def for_each_row(self, warp: Int32, count: Int32, action: Callable[[Int32], None]) -> None:
        """Warp 0 takes the first rows. A warp's lanes go round together, so a row may be past the last."""
        each = 32 // self.layout.lanes
        for_each(warp * each, count, WARPS * each, lambda first: action(first + self.thread // self.layout.lanes))

    def _load(self, tensor: cute.Tensor, wanted: Boolean, *index: Int32) -> list[Vector]:
        addresses = [address_of(tensor, *index, self.column(j)) for j in self.fragments]
        dtype, count = tensor.element_type, self.layout.vector
        return [Vector.load(x, dtype, count, wanted & self.has(j), path="") for j, x in enumerate(addresses)]

    def _parameter(self, table: cute.Tensor | None, row: Row, offset: Float32) -> Channels | None:
        """`table` has a row for each head, or one for all."""
        if table is None:
            return None
        loaded = self._load(table, row.exists, Int32(cutlass.min(row.head, table.shape[0] - 1)))
        return lambda j: [x + offset for x in loaded[j].values()]

    def words(self, row: Row, is_lost: Boolean) -> list[list[Int32]]:
        """Each fragment's. A row that `is_lost`, or that RoPE's tables lack, becomes NaN. All loads come first."""
        config, settings, place = self.config, self.settings, self.place
        loaded = self._load(self.given, row.exists, self.batch, row.token, row.head)
        number = row.token + self.first_angle
        weight = self._parameter(settings.parameters[2 * place], row, settings.weight_offsets[place])
        bias = self._parameter(settings.parameters[2 * place + 1], row, Float32(0.0))
        rotate, early = None, config.rope is not None and config.rope.before_norm
        if config.rope is not None:
            tables = settings.tables[place]
            is_lost = is_lost | (number < 0) | (number >= tables.cos.shape[-2])  # type: ignore[union-attr]
            rotate = self.rotation_by(tables, self.batch, number, row.exists & ~is_lost)
        ptx.stop_reordering()
        x = rotate(self.source(loaded), False) if rotate and early else self.source(loaded)
        if config.norm is not None:
            norm = RowNorm(
                centred=config.norm.centred,
                width=config.head_dim,
                fragments=len(self.fragments),
                total=self.head_total,
                eps=settings.eps[place],
                weight=weight,
                bias=bias,
            )
            statistics = self.moments(norm, x)
            x = [norm.apply(j, x(j), statistics) for j in self.fragments].__getitem__
        x = rotate(x, False) if rotate and not early else x
        words = [vector.words for vector in loaded]
        if config.norm is not None or rotate is not None:
            words = [ptx.pack_all(x(j)[0], self.dtype) for j in self.fragments]
        return [[ptx.select(is_lost, ptx.NAN_PAIR, word, Int32) for word in own] for own in words]

    def put(self, words: list[list[Int32]], tile: WarpRows, index: Int32, wanted: Boolean) -> None:
        for j, own in enumerate(words):
            ptx.store("shared", tile.address(index, self.column(j)), own, wanted & self.has(j))

    def store(self, words: list[list[Int32]], address: Int64, wanted: Boolean) -> None:
        for j, own in enumerate(words):
            ptx.store("global", address + Int64(2 * self.column(j)), own, wanted & self.has(j))
