"""What the kernels for short sequences are compiled for, and their run-time arguments."""

from typing import NamedTuple

from flashnorm.attention.kernels.config import AttentionConfig
from flashnorm.device.config import Int

LENGTHS = (16, 32, 64)
MOST_VALUES = 64 * 96  # of a tile. With more, too few CTAs would share an SM.


class ShortConfig(NamedTuple):
    attention: AttentionConfig
    length: int  # of a tile, in queries and in keys


class Walk(NamedTuple):
    """An item is one head of one sequence. A CTA keeps to one index of each axis that is not walked, and takes every
    `parts`-th item of the others."""

    sequences: Int  # that are walked: all, or 1
    heads: Int
    parts: Int
