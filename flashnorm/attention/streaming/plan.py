"""The host's choices: the order of the work, how to share out a group's heads, and where to normalise K and V."""

import functools

# Normalising on load repeats the work for each tile of queries that reads a key; a pass of its own does it once, but
# moves K and V through memory twice more.
MOST_READS_ON_LOAD = 3
_LAST_WAVES = 3


def normalises_on_load(reads: int, rotates: bool) -> bool:
    """With a rotation, the helper warps wait for its angles so long that the pass always wins."""
    return reads <= MOST_READS_ON_LOAD and not rotates


def order(columns: int, slots: int, section: int, multiprocessors: int) -> tuple[int, int, int, int]:
    """The fields of schedule.Order. The last section is wide enough to fill the GPU a few times over."""
    last_columns = -(-_LAST_WAVES * multiprocessors // slots)
    return columns, slots, section, max(columns - last_columns, 0) // section * section


@functools.lru_cache(maxsize=4096)
def heads_per_cta(group: int, key_blocks: int, multiprocessors: int) -> int:
    """In the backward: as much of a group as leaves enough CTAs. `key_blocks` counts over all key heads."""
    enough = [
        n for n in range(1, group + 1) if group % n == 0 and key_blocks * group >= _LAST_WAVES * multiprocessors * n
    ]
    return max(enough, default=1)
