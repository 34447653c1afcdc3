"""Which family of kernels serves an attention call.

The backward must come to the same answer, so it depends on nothing that a context or a mode can change.
"""

from typing import Any

import torch

from flashnorm.attention import flash_attn_4, streaming_grid
from flashnorm.attention.call import PLACES, Call
from flashnorm.attention.kernels.config import K, V
from flashnorm.attention.kernels.resident.config import MAX_KEYS, NARROWEST_TILE
from flashnorm.attention.kernels.short.config import LENGTHS, tile_lengths, tile_width
from flashnorm.attention.kernels.streaming.config import LARGEST_HEAD

SHORT, RESIDENT, STREAMING, EXTENDED = "short", "resident", "streaming", "extended"
FEWEST_SHORT_ITEMS = 16  # heads of sequences. Fewer take some microseconds in any family.


def longest_keys(call: Call) -> Any:
    return torch.sym_min(call.k.shape[-3], call.max_seqlen_k) if call.packed else call.k.shape[-3]


def may_be_resident(call: Call) -> bool:
    """At some length."""
    return not call.only_streams and int(call.q.shape[-1]) in MAX_KEYS


def keys_stay_on_chip(keys: int, head_dim: int) -> Any:
    """A bool, which is symbolic if `keys` is."""
    return head_dim in MAX_KEYS and keys <= MAX_KEYS[head_dim]


def is_resident(call: Call) -> Any:
    return not call.only_streams and keys_stay_on_chip(longest_keys(call), int(call.q.shape[-1]))


def may_be_short(call: Call) -> bool:
    """At some length. A packed batch's bias has a table whose edge only the other kernels mind."""
    has_more = call.inner_residual or call.sinks is not None or call.return_lse
    return not (has_more or (call.packed and call.scores.bias is not None)) and call.q.shape[-1] == call.v.shape[-1]


def longest_sequence(call: Call) -> Any:
    """In queries or keys. A `max_seqlen` under the mean length does not count."""
    sides = [(call.q.shape[-3], call.max_seqlen_q), (call.k.shape[-3], call.max_seqlen_k)]
    if not call.packed:
        return max([rows for rows, _ in sides])
    return max([max(min(rows, stated), -(-rows // max(call.sequences, 1))) for rows, stated in sides])


def is_short(call: Call) -> bool:
    """At the longest tile, the resident kernels' own norms are as fast as passes."""
    head_dim, has_passes = int(call.q.shape[-1]), any(map(call.transforms, PLACES)) or call.outer_residual
    has_rival = has_passes and may_be_resident(call) and tile_width(head_dim) >= NARROWEST_TILE
    longest = min(tile_lengths(head_dim)[-1], LENGTHS[-2] if has_rival else LENGTHS[-1])
    has_many = call.sequences * call.q.shape[-2] >= FEWEST_SHORT_ITEMS and call.k.shape[-3] > 0
    return bool(may_be_short(call) and has_many and longest_sequence(call) <= longest)


def has_large_heads(call: Call) -> bool:
    """Beyond our own kernels for Blackwell."""
    return max(int(call.q.shape[-1]), int(call.v.shape[-1])) > LARGEST_HEAD["sm100"]


def has_few_queries(call: Call) -> bool:
    """So that it pays to normalise K and V on load, or to split the keys, which only the streaming kernels do."""
    group, key_heads = call.q.shape[-2] // call.k.shape[-2], call.k.shape[-2]
    queries, on_load = min(call.max_seqlen_q, call.q.shape[-3]), call.transforms(K) or call.transforms(V)
    return not has_large_heads(call) and streaming_grid.has_few_queries(
        queries, group, call.sequences * key_heads, longest_keys(call), on_load and not call.k_rope.present
    )


def suits_flash_attn(call: Call) -> bool:
    is_usual = call.softmax and bool(call.scores.softmax_scale > 0) and not call.top_left
    return is_usual and all([x is None for x in call.scores[2:]])


def on_blackwell(call: Call, resident: bool, few_queries: bool) -> str:
    """The caller answers the two questions that depend on the lengths."""
    if resident:
        return RESIDENT
    if few_queries or not suits_flash_attn(call):
        return STREAMING
    return EXTENDED if flash_attn_4.is_usable() else STREAMING


def family_of(call: Call, generation: str, resident: bool) -> str:
    if resident:
        return RESIDENT
    return on_blackwell(call, False, has_few_queries(call)) if generation == "sm100" else STREAMING
