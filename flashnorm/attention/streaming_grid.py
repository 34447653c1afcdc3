"""The streaming kernels' heuristics: the order of the work, how to share out a group's heads or a query's keys,
and where to normalise K and V."""

from functools import partial

from flashnorm.attention.kernels.streaming.config import MOST_SPLITS, Order, Splitting

# Normalising on load repeats the work for each tile of queries that reads a key; a pass of its own does it once, but
# moves K and V through memory twice more.
MOST_READS_ON_LOAD = 3
_LAST_WAVES, _BANDS = 3, 8
_MOST_SPLITS = 6  # of the queries: adding up more costs what they save
FEWEST_BLOCKS_TO_SPLIT = 16
_TILE, _HALF_A_GPU = 128, 64  # rows, and SMs
_TILE_START, _COMBINING = 2, 4  # in the time of a block of keys
_KEYS_START, _HANDOVER = 3, 1  # in the time of a tile of queries


def normalises_on_load(reads: int, rotates: bool) -> bool:
    """With a rotation, the producer warps wait for its angles so long that the pass always wins."""
    return reads <= MOST_READS_ON_LOAD and not rotates


def has_few_queries(queries: int, group: int, columns: int, keys: int, could_normalise_on_load: bool) -> bool:
    """Roughly, for any GPU: whether a call would normalise on load or split its keys. `columns` counts key heads."""
    if could_normalise_on_load and group * -(-queries // _TILE) <= MOST_READS_ON_LOAD:
        return True
    return columns * -(-group * queries // _TILE) <= _HALF_A_GPU and keys >= FEWEST_BLOCKS_TO_SPLIT * _TILE


def key_splits(tiles: int, blocks: int, sms: int) -> int:
    """In the forward: over how many CTAs to split the `blocks` of keys that each of the `tiles` of queries sees."""

    def duration(splits: int) -> int:
        return -(-tiles * splits // sms) * (-(-blocks // splits) + _TILE_START) + _COMBINING * (splits > 1)

    best = min(range(1, min(blocks, MOST_SPLITS) + 1), key=duration, default=1)
    return best if blocks >= FEWEST_BLOCKS_TO_SPLIT and duration(best) < 0.85 * duration(1) else 1


def order(columns: int, slots: int, section: int, sms: int) -> Order:
    """The last section is wide enough to fill the GPU a few times over."""
    last_columns = -(-_LAST_WAVES * sms // slots)
    return Order(columns, slots, section, lead=max(columns - last_columns, 0) // section * section, band=1)


def backward_order(columns: int, slots: int, sms: int, *, even: bool) -> Order:
    """The backward slows by a fifth if the tiles of dQ that it adds to have left L2. So neighbours in a column start
    together: in bands, or all of them if every CTA takes equally long."""
    return order(columns, slots, 1, sms)._replace(band=slots if even else -(-slots // _BANDS))


def _split_duration(heads: int, tiles: int, splits: int) -> int:
    return heads * -(-tiles // splits) + _HANDOVER * splits * (splits > 1)


def split_last_wave(ctas: int, heads: int, tiles: int, sms: int) -> Splitting:
    """For CTAs that each take `tiles` whole tiles of queries, of so many heads."""
    last_wave = ctas % sms
    most = min(sms // last_wave, tiles, _MOST_SPLITS) if last_wave else 1
    splits = min(range(1, most + 1), key=partial(_split_duration, heads, tiles), default=1)
    return Splitting(ctas - last_wave, splits) if splits > 1 else Splitting(ctas, 1)


def heads_per_cta(group: int, key_blocks: int, tiles: int, splittable: int, sms: int, *, even: bool) -> int:
    """In the backward: how much of a group. `key_blocks` counts over all key heads, and each sees up to `tiles` of
    queries, of which so many are `splittable`. Uneven CTAs need a few waves to finish together."""

    def duration(heads: int) -> float:
        ctas, longest = key_blocks * group // heads, heads * tiles + _KEYS_START
        earlier = (-(-ctas // sms) - 1) * (longest if even else (longest + _KEYS_START) / 2)
        last = _split_duration(heads, tiles, split_last_wave(ctas, heads, splittable, sms).splits)
        return earlier + last + (heads < group) * ctas / sms  # which sums the parts

    divisors = [n for n in range(group, 0, -1) if group % n == 0]
    fewest = next((n for n in divisors if not even and key_blocks * group >= _LAST_WAVES * sms * n), 1)
    return min([n for n in divisors if n >= fewest], key=duration)


def parts_of_sums(tiles: int, terms: int, sms: int) -> int:
    """For a bias's gradient: over how many CTAs to spread the terms of each tile."""

    def duration(parts: int) -> int:
        return -(-tiles * parts // sms) * (-(-terms // parts) + _TILE_START) + _COMBINING * (parts > 1)

    return min(range(1, min(terms, -(-_LAST_WAVES * sms // tiles)) + 1), key=duration)
