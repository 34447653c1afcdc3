"""What the forward and the backward kernel share: their arguments, their norms, and the saved statistics."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import cutlass
import torch
from cutlass import Float32, Int32, Int64, cute

from flashnorm.attention.resident.variant import KEY_CHUNK, OUT, Q, Variant
from flashnorm.device import ptx, tma
from flashnorm.device.affine import StagedChannels
from flashnorm.device.barriers import Barriers
from flashnorm.device.control import when
from flashnorm.device.dtypes import stand_in
from flashnorm.device.exchange import ClusterExchange, Round
from flashnorm.device.jagged import Sequences, Span
from flashnorm.device.norm import RowNorm, Statistics
from flashnorm.device.pieces import quad_total
from flashnorm.device.tiles import PIECE_COLUMNS, Tile, WarpRows, clear_rows_from, lane_index, thread_rows

SMEM_CAPACITY = 227 * 1024


class Settings(NamedTuple):
    """The run-time arguments that both kernels take besides the activations."""

    cu_seqlens_q: cute.Tensor | None
    cu_seqlens_k: cute.Tensor | None
    parameters: Sequence[cute.Tensor | None]
    eps: Sequence[Float32]
    weight_offsets: Sequence[Float32]
    scale: Float32
    softcap: Float32
    window: tuple[Int32, Int32]
    key_rows: Int32  # not k's own size, which is never 0: TMA cannot describe an empty tensor

    @classmethod
    def stand_in(cls, variant: Variant) -> "Settings":
        cu_q, cu_k = (stand_in(torch.int32 if variant.packed else None, 1) for _ in range(2))
        parameters = tuple(stand_in(dtype, 1) for dtype in variant.parameter_dtypes)
        eps, offsets = (tuple(Float32(0) for _ in variant.norms) for _ in range(2))
        return cls(cu_q, cu_k, parameters, eps, offsets, Float32(0), Float32(0), (Int32(0), Int32(0)), Int32(0))

    def sequences(self, queries: cute.Tensor) -> tuple[Sequences, Sequences]:
        """The query side and the key side. `queries` is (row, channel, head, batch)."""
        count = Int32(queries.shape[3] if self.cu_seqlens_q is None else cute.size(self.cu_seqlens_q) - 1)
        return (
            Sequences(self.cu_seqlens_q, count, Int32(queries.shape[0])),
            Sequences(self.cu_seqlens_k, count, self.key_rows),
        )


class Progress(NamedTuple):
    """How much work a CTA has behind it, which gives every barrier's stage and phase."""

    sequences: Int32
    tiles: Int32


def key_chunks(variant: Variant, keys: Span) -> Int32 | int:
    """At least one, so that a sequence without keys is no special case."""
    return 1 if variant.max_keys == KEY_CHUNK else ptx.select(keys.length > KEY_CHUNK, 2, 1, Int32)


def head_and_row(variant: Variant, first_head: Int32, tile: Int32, tile_rows: int) -> tuple[Int32, Int32]:
    """A CTA's tiles count through its heads first, then down the rows."""
    row_tile = Int32(cutlass.Uint32(tile) // variant.heads_per_cta)
    return first_head + (tile - row_tile * variant.heads_per_cta), row_tile * tile_rows


def load_keys(
    variant: Variant, source: tma.Descriptor, first: Tile, keys: Span, head: Int32, loaded: Barriers, use: Int32
) -> None:
    """Loads a sequence's K or V into consecutive tiles, one for each chunk."""

    def load(chunk: int) -> None:
        tma.load(source, first.nth(chunk), keys.batch, head, keys.start + chunk * KEY_CHUNK, loaded.at(use))

    loaded.expect(use, key_chunks(variant, keys) * first.size)
    for_each_chunk(variant, keys, load)


def prefetch_keys(variant: Variant, source: tma.Descriptor, like: Tile, keys: Span, head: Int32) -> None:
    def prefetch(chunk: int) -> None:
        tma.prefetch(source, like, keys.batch, head, keys.start + chunk * KEY_CHUNK)

    for_each_chunk(variant, keys, prefetch)


def for_each_chunk(variant: Variant, keys: Span, action: Callable[[int], None]) -> None:
    action(0)
    if variant.max_keys > KEY_CHUNK:
        when(keys.length > KEY_CHUNK, lambda: action(1))


class Norms:
    """A CTA's four norms, with their parameters and the cluster's exchange in shared memory."""

    def __init__(
        self, variant: Variant, settings: Settings, smem: cutlass.memory.SmemAllocator, warps: int, unused: int = -1
    ) -> None:
        """`unused` is the index of a parameter that this kernel never reads."""
        self.variant, self.settings = variant, settings
        self.staged = [
            None if tensor is None or index == unused else StagedChannels(smem, variant.head_dim)
            for index, tensor in enumerate(settings.parameters)
        ]
        self.exchange = ClusterExchange(smem, warps, variant.cluster) if variant.cluster > 1 else None

    @staticmethod
    def bytes_for(variant: Variant, warps: int) -> int:
        parameters = sum(dtype is not None for dtype in variant.parameter_dtypes)
        return 4 * variant.head_dim * parameters + (ClusterExchange.bytes_for(warps) if variant.cluster > 1 else 0)

    def barriers(self) -> list[Barriers]:
        return [] if self.exchange is None else [self.exchange.published, self.exchange.consumed]

    def stage(self, head: Int32) -> None:
        for index, staged in enumerate(self.staged):
            if staged is not None:
                place, is_bias = divmod(index, 2)
                own_head = head if place in (Q, OUT) else head // self.variant.group
                offset = Float32(0.0) if is_bias else self.settings.weight_offsets[place]
                staged.stage(self.settings.parameters[index], own_head, offset)

    def __getitem__(self, place: int) -> RowNorm | None:
        norm = self.variant.norms[place]
        if norm is None:
            return None
        return RowNorm(
            centred=norm.centred,
            width=self.variant.head_dim,
            pieces=self.variant.head_dim // PIECE_COLUMNS,
            total=quad_total,
            eps=self.settings.eps[place],
            weight=self.staged[2 * place],
            bias=self.staged[2 * place + 1],
        )

    def peers(self, place: int, order: tuple[int, int], warp: Int32, tiles_done: Int32) -> Round | None:
        """The exchange for a norm that spans heads. `order` is that in which a tile meets its norms."""
        spanning = [p for p in order if (norm := self.variant.norms[p]) is not None and norm.across_heads]
        if self.exchange is None or place not in spanning:
            return None
        return Round(self.exchange, warp, tiles_done * len(spanning) + spanning.index(place))


def normalise_in_place(norm: RowNorm | None, rows: WarpRows, *, cache: bool) -> None:
    if norm is not None:
        source = rows.cached() if cache else rows.piece
        statistics = norm.statistics(source, read_ahead=None if cache else 2)
        rows.write((norm.apply(j, source(j), statistics) for j in range(rows.pieces)), held_back=1)


def seal_key_rows(variant: Variant, rows: WarpRows, first_key: Int32, keys: Int32) -> None:
    """Zeroes the rows of K or V past the sequence's end."""
    clear_rows_from(rows, keys - first_key)
    if variant.packed:
        # max_seqlen_k understated this sequence. The host cannot know without a sync, so make the result NaN.
        when(keys > variant.max_keys, lambda: rows.fill_from(Int32(0), Int32(ptx.NAN_PAIR)))


class SavedStatistics:
    """A warp's rows in the fp32 tensor [statistic, batch, head, row]. A first size of 0 turns saving off."""

    def __init__(
        self, variant: Variant, tensor: cute.Tensor, batch: Int32, head: Int32, first: Int32, count: Int32
    ) -> None:
        self.names, self.tensor, self.count = variant.statistics, tensor, count
        offset = Int64(batch) * tensor.stride[1] + Int64(head) * tensor.stride[2] + Int64(first)
        self.start = Int64(tensor.iterator.toint()) + 4 * offset

    def _address(self, name: str, row: Int32) -> Int64:
        return self.start + 4 * self.names.index(name) * self.tensor.stride[0] + Int64(4 * row)

    def write(self, values: dict[str, list[Float32]]) -> None:
        # Every lane of a quad has both rows' values. Its first two lanes store one row each.
        in_quad = lane_index() & 3
        row = (lane_index() >> 2) + 8 * in_quad
        wanted = (in_quad < 2) & (row < self.count) & (self.tensor.shape[0] > 0)
        for name, (top, bottom) in values.items():
            ptx.store("global", self._address(name, row), [ptx.select(in_quad == 0, top, bottom)], wanted)

    def zero(self, row: Int32) -> None:
        for name in self.names:
            ptx.store("global", self._address(name, row), [Float32(0.0)], self.tensor.shape[0] > 0)

    def read(self, prefixes: str | tuple[str, ...]) -> dict[str, list[Float32]]:
        """Rows that do not exist get values that make all their gradients 0."""
        return {
            name: [
                ptx.load_or(math.inf if name == "log_sum" else 0.0, self._address(name, row), row < self.count)[0]
                for row in thread_rows()
            ]
            for name in self.names
            if name.startswith(prefixes)
        }

    def prefetch(self) -> None:
        """Brings up to 128 rows into L1."""
        row = lane_index() * 4
        ptx.prefetch_to_l1([self._address(name, row) for name in self.names], row < self.count)


def named(prefix: str, statistics: Statistics) -> dict[str, list[Float32]]:
    mean = {} if statistics.mean is None else {f"{prefix}_mean": statistics.mean}
    return mean | {f"{prefix}_rstd": statistics.rstd}


def unnamed(prefix: str, saved: dict[str, list[Float32]]) -> Statistics:
    return Statistics(saved.get(f"{prefix}_mean"), saved[f"{prefix}_rstd"])
