"""What the forward and the backward kernel share."""

from collections.abc import Callable
from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32

from flashnorm.attention.parts import Norms, Settings
from flashnorm.attention.resident.variant import KEY_CHUNK, Variant
from flashnorm.device import ptx, tma
from flashnorm.device.affine import StagedChannels
from flashnorm.device.barriers import Barriers
from flashnorm.device.control import when
from flashnorm.device.exchange import ClusterExchange, Round
from flashnorm.device.jagged import Span
from flashnorm.device.norm import Statistics
from flashnorm.device.tiles import Tile, WarpRows, clear_rows_from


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


class ClusterNorms(Norms):
    """With the exchange for norms that span the cluster."""

    variant: Variant

    def __init__(
        self,
        variant: Variant,
        settings: Settings,
        smem: cutlass.memory.SmemAllocator,
        warps: int,
        unused: int = -1,
        *,
        cramped: bool = False,
    ) -> None:
        """`unused` is the index of a parameter that this kernel never reads."""
        staged = [
            None if tensor is None or index == unused else StagedChannels.allocate(smem, variant.head_dim)
            for index, tensor in enumerate(settings.parameters)
        ]
        super().__init__(variant, settings, staged)
        self.exchange = (
            ClusterExchange(smem, warps, variant.cluster, sends=not cramped) if variant.cluster > 1 else None
        )

    @staticmethod
    def bytes_for(variant: Variant, warps: int) -> int:
        parameters = sum(dtype is not None for dtype in variant.parameter_dtypes)
        exchange = ClusterExchange.bytes_for(warps, variant.cluster) if variant.cluster > 1 else 0
        return 4 * variant.head_dim * parameters + exchange

    def barriers(self) -> list[Barriers]:
        return [] if self.exchange is None else [self.exchange.arrived, self.exchange.consumed]

    def peers(self, place: int, order: tuple[int, ...], warp: Int32, tiles_done: Int32) -> Round | None:
        """The exchange for a norm that spans heads. `order` is that in which this warp meets its norms."""
        spanning = [p for p in order if (norm := self.variant.norms[p]) is not None and norm.across_heads]
        if self.exchange is None or place not in spanning:
            return None
        return Round(self.exchange, warp, tiles_done * len(spanning) + spanning.index(place))


def transform_keys(norms: Norms, place: int, rows: WarpRows, keys: Span, first_key: Int32, *, cache: bool) -> None:
    norms.transform(place, rows, keys.batch, keys.start + first_key, keys.length - first_key).apply_in_place(
        cache=cache
    )


def seal_key_rows(variant: Variant, rows: WarpRows, first_key: Int32, keys: Int32) -> None:
    """Zeroes the rows of K or V past the sequence's end."""
    clear_rows_from(rows, keys - first_key)
    if variant.packed:
        # max_seqlen_k understated this sequence. The host cannot know without a sync, so make the result NaN.
        when(keys > variant.max_keys, lambda: rows.fill_from(Int32(0), Int32(ptx.NAN_PAIR)))


def prepare_key_rows(
    norms: ClusterNorms, place: int, rows: WarpRows, keys: Span, first_key: Int32, *, cache: bool
) -> None:
    """Both of these, for the forward."""
    when(first_key < keys.length, lambda: transform_keys(norms, place, rows, keys, first_key, cache=cache))
    seal_key_rows(norms.variant, rows, first_key, keys.length)


def named(prefix: str, statistics: Statistics) -> dict[str, list[Float32]]:
    mean = {} if statistics.mean is None else {f"{prefix}_mean": statistics.mean}
    return mean | {f"{prefix}_rstd": statistics.rstd}


def unnamed(prefix: str, saved: dict[str, list[Float32]]) -> Statistics:
    return Statistics(saved.get(f"{prefix}_mean"), saved[f"{prefix}_rstd"])
