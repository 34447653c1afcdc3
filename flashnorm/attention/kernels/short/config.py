"""What the kernels for short sequences are compiled for, and their run-time arguments."""

from typing import NamedTuple

from flashnorm.attention.kernels.config import AttentionConfig
from flashnorm.device.config import Int

LENGTHS = (16, 32, 64)
_MOST_VALUES = 64 * 96  # of a tile. With more, too few CTAs would share an SM.


def tile_width(head_dim: int) -> int:
    return -(-head_dim // 16) * 16


def tile_lengths(head_dim: int) -> list[int]:
    """Those that leave room for such a head."""
    return [x for x in LENGTHS if x * tile_width(head_dim) <= _MOST_VALUES]


class ShortConfig(NamedTuple):
    attention: AttentionConfig
    length: int  # of a tile, in queries and in keys


class Walk(NamedTuple):
    """An item is one head of one sequence. A CTA keeps to one index of each axis that is not walked, and takes every
    `parts`-th item of the others."""

    sequences: Int  # that are walked: all, or 1
    heads: Int
    kept_sequences: Int  # that are not: 1, or all
    kept_heads: Int
    parts: Int
