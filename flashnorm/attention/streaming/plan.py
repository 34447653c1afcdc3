"""The host's choices: the order of the work, how to share out a group's heads, and where to normalise K and V."""

import functools

# Normalising on load repeats the work for each tile of queries that reads a key; a pass of its own does it once, but
# moves K and V through memory twice more.
MOST_READS_ON_LOAD = 3
_LAST_WAVES, _BANDS = 3, 8
_FEWEST_TILES, _MOST_PIECES = 6, 6  # beyond these, adding up the pieces costs more than they save


def normalises_on_load(reads: int, rotates: bool) -> bool:
    """With a rotation, the helper warps wait for its angles so long that the pass always wins."""
    return reads <= MOST_READS_ON_LOAD and not rotates


def order(columns: int, slots: int, section: int, multiprocessors: int) -> tuple[int, ...]:
    """The fields of schedule.Order. The last section is wide enough to fill the GPU a few times over."""
    last_columns = -(-_LAST_WAVES * multiprocessors // slots)
    return columns, slots, section, max(columns - last_columns, 0) // section * section, 1


def backward_order(columns: int, slots: int, multiprocessors: int, *, even: bool) -> tuple[int, ...]:
    """The same for the backward, which slows by a fifth if the tiles of dQ that it adds to have left L2. So neighbours
    in a column start together: in bands, or all of them if every CTA takes equally long."""
    return *order(columns, slots, 1, multiprocessors)[:-1], slots if even else -(-slots // _BANDS)


def split_last_wave(ctas: int, tiles: int, multiprocessors: int) -> tuple[int, int]:
    """Of CTAs that each take `tiles` tiles of queries: how many stay whole, and the pieces of each of the others."""
    last_wave = ctas % multiprocessors
    pieces = min(multiprocessors // last_wave, tiles // _FEWEST_TILES, _MOST_PIECES) if last_wave else 1
    return (ctas - last_wave, pieces) if pieces > 1 else (ctas, 1)


@functools.lru_cache(maxsize=4096)
def heads_per_cta(group: int, key_blocks: int, multiprocessors: int) -> int:
    """In the backward: as much of a group as leaves enough CTAs. `key_blocks` counts over all key heads."""
    enough = [
        n for n in range(1, group + 1) if group % n == 0 and key_blocks * group >= _LAST_WAVES * multiprocessors * n
    ]
    return max(enough, default=1)
