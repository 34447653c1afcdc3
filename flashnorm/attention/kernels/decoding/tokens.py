"""The norm and the rotation of a strip whose rows are any tokens and heads."""

from collections.abc import Callable
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, cute

from flashnorm.attention.kernels.config import Settings
from flashnorm.attention.kernels.decoding.config import DecodingConfig
from flashnorm.device import ptx
from flashnorm.device.config import RopeConfig, Tables
from flashnorm.device.fragments import Fragment, Source, quad_total
from flashnorm.device.norm import AdaptiveNorm, PaddedNorm
from flashnorm.device.rope import TileRotation
from flashnorm.device.tiles import FRAGMENT_COLUMNS, WarpRows, lane_index, thread_rows
from flashnorm.device.transform import Transform, in_order
from flashnorm.device.vectors import Vector, address_of


class Row(NamedTuple):
    token: Int32  # among the queries, or the new keys
    head: Int32
    exists: Boolean


class _Norm(PaddedNorm, AdaptiveNorm):
    pass


class _Rotation(TileRotation):
    def __init__(self, rows: list[tuple[Int32, Boolean]], rope: RopeConfig, tables: Tables, batch: Int32) -> None:
        super().__init__(rope, tables, batch, Int32(0), Int32(0))
        self.rows = rows

    def table_rows(self) -> list[tuple[Int32, Boolean]]:
        return self.rows


def _parameter(table: cute.Tensor | None, rows: list[Row], offset: Float32) -> Source | None:
    """`table` has a row for each head, or one for all."""
    if table is None:
        return None

    def values(row: Row, j: int) -> list[Float32]:
        head, found = cutlass.min(row.head, table.shape[0] - 1), []
        for first in (FRAGMENT_COLUMNS * j, FRAGMENT_COLUMNS * j + 8):
            address = address_of(table, head, first + 2 * (lane_index() & 3))
            pair = Vector.load(address, table.element_type, 2, row.exists & (first < table.shape[1]))
            found += [x + offset for x in pair.values()]
        return found

    return lambda j: [values(row, j) for row in rows]


def transform(
    config: DecodingConfig,
    settings: Settings,
    place: int,
    strip: WarpRows,
    row_at: Callable[[Int32], Row],
    batch: Int32,
    first_place: Int32,
) -> None:
    """In place. `first_place` is token 0's in the cache. A row that RoPE's tables lack becomes NaN."""
    attention, rows = config.attention, [*map(row_at, thread_rows())]
    norm, rope, rotation, lacking = attention.norms[place], attention.rope(place), None, None
    if rope is not None:
        tables = settings.tables[place]
        numbers = [row.token + first_place if config.by_place[place] else row.token for row in rows]
        lacking = [(x < 0) | (x >= tables.cos.shape[-2]) for x in numbers]  # type: ignore[union-attr]
        wanted = [row.exists & ~lacks for row, lacks in zip(rows, lacking, strict=True)]
        rotation = _Rotation([*zip(numbers, wanted, strict=True)], rope, tables, batch)
    steps = Transform(
        norm
        and _Norm(
            centred=norm.centred,
            width=attention.channels_at(place),
            fragments=strip.fragments,
            total=quad_total,
            eps=settings.eps[place],
            weight=_parameter(settings.parameters[2 * place], rows, settings.weight_offsets[place]),
            bias=_parameter(settings.parameters[2 * place + 1], rows, Float32(0.0)),
        ),
        rotation,
        strip,
    )

    def finished(fragment: Fragment) -> Fragment:
        """A row of zeros that does not exist is NaN after a norm whose eps is 0."""
        fills = [ptx.select(row.exists, float("nan"), 0.0) for row in rows]
        are_filled = [~row.exists if lacking is None else ~row.exists | lacking[i] for i, row in enumerate(rows)]
        return [[ptx.select(are_filled[i], fills[i], x) for x in fragment[i]] for i in (0, 1)]

    if steps.changes_anything:
        steps.rotate_early()
        x = strip.cached()
        strip.write(map(finished, in_order(steps.result(x, None if steps.norm is None else steps.norm.statistics(x)))))
