"""What the forward and the backward kernel share."""

from collections.abc import Callable
from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32

from flashnorm.attention.kernels.common import Norms, allocate_parameter
from flashnorm.attention.kernels.config import Settings
from flashnorm.attention.kernels.resident.config import KEY_CHUNK, Config, Shares
from flashnorm.device import ptx, tma
from flashnorm.device.barriers import Barriers
from flashnorm.device.control import when
from flashnorm.device.exchange import ClusterExchange, Round
from flashnorm.device.jagged import Span
from flashnorm.device.norm import RowStatistics
from flashnorm.device.tiles import Tile, WarpRows, clear_rows_from


class Progress(NamedTuple):
    """How much work a CTA has behind it, which gives every barrier's stage and phase."""

    sequences: Int32
    tiles: Int32


def weight_before(shares: Shares, share: Int32) -> tuple[Int32, Int32]:
    """Of the shares before this one, and of all."""

    def weight(count: Int32) -> Int32:
        early = Int32(cutlass.min(count, shares.total >> 1))
        return early * shares.first_weight + (count - early) * shares.second_weight

    return weight(share), weight(shares.total)


def key_chunks(config: Config, keys: Span) -> Int32 | int:
    """At least one, so that a sequence without keys is no special case."""
    return 1 if config.max_keys == KEY_CHUNK else ptx.select(keys.length > KEY_CHUNK, 2, 1, Int32)


def head_and_row(config: Config, first_head: Int32, tile: Int32, tile_rows: int) -> tuple[Int32, Int32]:
    """A CTA's tiles count through its heads first, then down the rows."""
    row_tile = Int32(cutlass.Uint32(tile) // config.heads_per_cta)
    return first_head + (tile - row_tile * config.heads_per_cta), row_tile * tile_rows


def load_keys(
    config: Config, source: tma.Descriptor, first: Tile, keys: Span, head: Int32, loaded: Barriers, use: Int32
) -> None:
    """Loads a sequence's K or V into consecutive tiles, one for each chunk."""

    def load(chunk: int) -> None:
        tma.load(source, first.nth(chunk), keys.batch, head, keys.start + chunk * KEY_CHUNK, loaded.at(use))

    loaded.expect(use, key_chunks(config, keys) * first.size)
    for_each_chunk(config, keys, load)


def prefetch_keys(config: Config, source: tma.Descriptor, like: Tile, keys: Span, head: Int32) -> None:
    def prefetch(chunk: int) -> None:
        tma.prefetch(source, like, keys.batch, head, keys.start + chunk * KEY_CHUNK)

    for_each_chunk(config, keys, prefetch)


def for_each_chunk(config: Config, keys: Span, action: Callable[[int], None]) -> None:
    action(0)
    if config.max_keys > KEY_CHUNK:
        when(keys.length > KEY_CHUNK, lambda: action(1))


class ClusterNorms(Norms):
    """With the exchange for norms that span the cluster."""

    config: Config

    def __init__(
        self,
        config: Config,
        settings: Settings,
        smem: cutlass.memory.SmemAllocator,
        warps: int,
        unused: int = -1,
        *,
        cramped: bool = False,
    ) -> None:
        """`unused` is the index of a parameter that this kernel never reads."""
        staged = [None if i == unused else allocate_parameter(config, smem, i) for i in range(len(settings.parameters))]
        super().__init__(config, settings, staged)
        self.exchange = ClusterExchange(smem, warps, config.cluster, sends=not cramped) if config.cluster > 1 else None

    def barriers(self) -> list[Barriers]:
        return [] if self.exchange is None else [self.exchange.arrived, self.exchange.consumed]

    def peers(self, place: int, order: tuple[int, ...], warp: Int32, tiles_done: Int32) -> Round | None:
        """The exchange for a norm that spans heads. `order` is that in which this warp meets its norms."""
        spanning = [p for p in order if (norm := self.config.norms[p]) is not None and norm.across_heads]
        if self.exchange is None or place not in spanning:
            return None
        return Round(self.exchange, warp, tiles_done * len(spanning) + spanning.index(place))


def transform_keys(norms: Norms, place: int, rows: WarpRows, keys: Span, first_key: Int32, *, cache: bool) -> None:
    norms.transform(place, rows, keys.batch, keys.start + first_key, keys.length - first_key).apply_in_place(
        cache=cache
    )


def seal_key_rows(config: Config, rows: WarpRows, first_key: Int32, keys: Int32) -> None:
    """Zeroes the rows of K or V past the sequence's end."""
    clear_rows_from(rows, keys - first_key)
    if config.packed:
        # max_seqlen_k understated this sequence. The host cannot know without a sync, so make the result NaN.
        when(keys > config.max_keys, lambda: rows.fill_from(Int32(0), Int32(ptx.NAN_PAIR)))


def prepare_key_rows(
    norms: ClusterNorms, place: int, rows: WarpRows, keys: Span, first_key: Int32, *, cache: bool
) -> None:
    """Both of these, for the forward."""
    when(first_key < keys.length, lambda: transform_keys(norms, place, rows, keys, first_key, cache=cache))
    seal_key_rows(norms.config, rows, first_key, keys.length)


def named(prefix: str, statistics: RowStatistics) -> dict[str, list[Float32]]:
    mean = {} if statistics.mean is None else {f"{prefix}_mean": statistics.mean}
    return mean | {f"{prefix}_rstd": statistics.rstd}


def unnamed(prefix: str, saved: dict[str, list[Float32]]) -> RowStatistics:
    return RowStatistics(saved.get(f"{prefix}_mean"), saved[f"{prefix}_rstd"])
