"""How many CTAs to launch. A CTA keeps one column (a head, or a group of heads) and takes a share of the batch.

The choice depends on shapes alone, so a repeated call adds its numbers up in the same order.
"""

import functools
import math

from flashnorm.attention.kernels.resident.config import Shares

_MAX_WAVES = 4
_SPLITS = (1, 2, 3, 4, 6, 8, 11, 16, 22, 33, 44, 66, 132)
# In the time of one tile:
_CTA_START = 1.0
_SEQUENCE_START = 1.0
_SUM_LAUNCH = 1.0
_SUM_PER_PART = 0.4
# The shortest single wave that can afford a second start for each SM
_FORWARD_TILES_FOR_TWO, _BACKWARD_TILES_FOR_TWO, _PACKED_BACKWARD_TILES_FOR_TWO = 300, 40, 50


def _share_counts(columns: int, capacity: int, most: int) -> set[int]:
    """Those that nearly fill a whole number of waves."""
    return {max(1, min(waves * capacity // columns, most)) for waves in range(1, _MAX_WAVES + 1)}


def _in_two_waves(shares: int, units: int) -> Shares:
    """If another kernel holds some SMs, a single wave's late CTAs double its time. With two thirds of the work in a
    first wave and the rest in a second, the other SMs do the second meanwhile. `units` of work cannot be cut."""
    each = math.ceil(units / shares)
    first = round(2 * each / 3)
    return Shares(2 * shares, first, each - first) if each >= 3 and shares * each < 4096 else Shares(2 * shares, 2, 1)


def _shares_of_tiles(columns: int, capacity: int, tiles: int, start: float, tiles_for_two: float) -> Shares:
    def duration(shares: int) -> float:
        return math.ceil(columns * shares / capacity) * (tiles / shares + start)

    shares = min(sorted(_share_counts(columns, capacity, tiles)), key=duration)
    is_long_wave = columns * shares <= capacity and tiles >= shares * tiles_for_two
    return _in_two_waves(shares, tiles) if is_long_wave else Shares(shares)


@functools.lru_cache(maxsize=4096)
def forward_shares(columns: int, capacity: int, tiles: int) -> Shares:
    """`tiles` estimates the work of one column, and `capacity` is how many CTAs run at once."""
    return _shares_of_tiles(columns, capacity, tiles, 4 * _CTA_START, _FORWARD_TILES_FOR_TWO)


@functools.lru_cache(maxsize=4096)
def packed_backward_shares(columns: int, capacity: int, tiles: int, heads: int) -> Shares:
    """Each of the `tiles` is done for so many `heads`. A share may start inside a sequence, so any lengths balance."""
    start = (_CTA_START + _SEQUENCE_START) / heads
    return _shares_of_tiles(columns, capacity, tiles, start, max(_PACKED_BACKWARD_TILES_FOR_TWO / heads, 3))


@functools.lru_cache(maxsize=4096)
def backward_shares_and_splits(
    columns: int, capacity: int, sequences: int, tiles: int, max_splits: int
) -> tuple[Shares, int]:
    """For a dense batch, whose shares hold whole sequences. With few, each is split, and its dK and dV summed after."""

    def duration(plan: tuple[int, int]) -> float:
        shares, splits = plan
        slowest = math.ceil(sequences / shares) * (math.ceil(tiles / splits) + _SEQUENCE_START) + _CTA_START
        summing = _SUM_LAUNCH + _SUM_PER_PART * splits * sequences * columns / capacity if splits > 1 else 0
        return math.ceil(columns * shares * splits / capacity) * slowest + summing

    plans = [
        (shares, splits)
        for splits in _SPLITS
        if splits <= max(max_splits, 1)
        for shares in sorted(_share_counts(columns * splits, capacity, sequences))
    ]
    shares, splits = min(plans, key=duration)
    is_long_wave = columns * shares <= capacity and sequences * tiles >= shares * _BACKWARD_TILES_FOR_TWO
    divides = splits == 1 and sequences >= 3 * shares
    return _in_two_waves(shares, sequences) if is_long_wave and divides else Shares(shares), splits
