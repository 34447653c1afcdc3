"""How many CTAs to launch. A CTA keeps one column (a head, or a group of heads) and takes a share of the batch.

The choice depends on shapes alone, so a repeated call adds its numbers up in the same order.
"""

import functools
import math

_MAX_WAVES = 4
_SPLITS = (1, 2, 3, 4, 6, 8, 11, 16, 22, 33, 44, 66, 132)
# In the time of one tile:
_CTA_START = 1.0
_SEQUENCE_START = 1.0
_SUM_LAUNCH = 1.0
_SUM_PER_PART = 0.4


def _share_counts(columns: int, capacity: int, most: int) -> set[int]:
    """Those that nearly fill a whole number of waves."""
    return {max(1, min(waves * capacity // columns, most)) for waves in range(1, _MAX_WAVES + 1)}


@functools.lru_cache(maxsize=4096)
def forward_shares(columns: int, capacity: int, tiles: int) -> int:
    """`tiles` estimates the work of one column, and `capacity` is how many CTAs run at once."""

    def duration(shares: int) -> float:
        return math.ceil(columns * shares / capacity) * (tiles / shares + 4 * _CTA_START)

    return min(sorted(_share_counts(columns, capacity, tiles)), key=duration)


@functools.lru_cache(maxsize=4096)
def backward_shares_and_splits(
    columns: int, capacity: int, sequences: int, mean_tiles: int, max_tiles: int, max_splits: int
) -> tuple[int, int]:
    """Shares hold whole sequences. With few or uneven sequences, each is also split, and its dK and dV summed after."""

    def duration(plan: tuple[int, int]) -> float:
        shares, splits = plan
        typical = math.ceil(sequences / shares) * (math.ceil(mean_tiles / splits) + _SEQUENCE_START)
        slowest = max(typical, math.ceil(max_tiles / splits) + _SEQUENCE_START) + _CTA_START
        summing = _SUM_LAUNCH + _SUM_PER_PART * splits * sequences * columns / capacity if splits > 1 else 0
        return math.ceil(columns * shares * splits / capacity) * slowest + summing

    plans = [
        (shares, splits)
        for splits in _SPLITS
        if splits <= max(max_splits, 1)
        for shares in sorted(_share_counts(columns * splits, capacity, sequences))
    ]
    return min(plans, key=duration)
