"""What the decoding kernel is compiled for, and its run-time arguments."""

from typing import NamedTuple

from flashnorm.attention.kernels.config import AttentionConfig
from flashnorm.device.config import Array, Int

WARPS, STRIP = 4, 16  # each warp loads a strip of a block's keys, which lies within one page
BLOCK_KEYS = WARPS * STRIP
MOST_NEW_KEYS = BLOCK_KEYS
MOST_SPLITS = 8  # the largest cluster that every GPU takes
LARGEST_HEAD = 256
RING_BYTES = 96 * 1024  # so that two CTAs share an SM


class DecodingConfig(NamedTuple):
    """A CTA's rows are pairs of a query and a head, for one head of keys. With one strip of them, each warp takes
    the keys that it has loaded. With four, each takes a strip of rows and all keys."""

    attention: AttentionConfig
    strips: int
    by_place: tuple[bool, bool]  # whether RoPE's tables for q and k have a row for each place in the cache
    settled: bool  # whether the cache may be read before the previous kernel ends

    @property
    def rows(self) -> int:
        return STRIP * self.strips

    @property
    def _stage_bytes(self) -> int:
        return 2 * BLOCK_KEYS * (self.attention.head_dim + self.attention.value_dim)

    @property
    def stages(self) -> int:
        return min(max(RING_BYTES // self._stage_bytes, 2), 4)

    @property
    def shared_bytes(self) -> int:
        return self.stages * self._stage_bytes + -(-2 * self.rows * self.attention.head_dim // 1024) * 1024

    @property
    def ctas_on_an_sm(self) -> int:
        return 2 if self.stages * self._stage_bytes <= RING_BYTES else 1


class Cache(NamedTuple):
    keys: Array  # [entry or page, row, head, channel]
    values: Array
    lengths: Array | None
    length: Int  # of every sequence, if there are no `lengths`
    entries: Array | None  # of each sequence
    leftpad: Array | None
    page_table: Array | None


class Tensors(NamedTuple):
    q: Array
    k: Array | None  # of the new tokens
    v: Array | None
    out: Array
    lse: Array | None
    sinks: Array | None
