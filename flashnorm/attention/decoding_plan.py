"""Plans the decoding kernel: for a call with a cache, and for a few queries that need no gradient."""

import torch

from flashnorm.attention import operands
from flashnorm.attention.call import CacheFields, Call
from flashnorm.attention.kernels.config import OUT, K, V
from flashnorm.attention.kernels.decoding import config as kernel
from flashnorm.runtime import gpu
from flashnorm.runtime.program import Builder
from flashnorm.runtime.views import Aligned, View

NAME, HEADS_ON_CHIP = "decoding", 1
FORWARD = "flashnorm.attention.kernels.decoding.forward:DecodingForward"

_MOST_QUERIES = 16  # without a cache. The other families' tiles have room for 64 or more of each head.
_FEWEST_KEYS_OF_A_SPLIT = 2 * kernel.BLOCK_KEYS
_FEWEST_KEYS_TO_STREAM = {4: 2**14, 32: 2**15}  # by the most heads of keys in the batch
_CHANNELS_FOR_AN_SM = 186  # of k and v, in its CTAs. They reach memory's rate, and more only load the SMs unevenly.


def _needs_more_splits(call: Call) -> bool:
    """Than a cluster has. The streaming kernels take a second launch for theirs, and suit only a lone query so."""
    (batch, queries, _, head_dim), (_, keys, key_heads, _) = call.q.shape, call.k.shape
    is_long = any([batch * key_heads <= items and keys >= fewest for items, fewest in _FEWEST_KEYS_TO_STREAM.items()])
    return is_long and queries == 1 and head_dim > 64 and call.scores.bias is None and call.window_left >= keys


def takes(build: Builder, call: Call) -> bool:
    """For a forward that saves nothing."""
    if call.cache is not None:
        return True
    has_more = call.packed or call.inner_residual or call.outer_residual or call.top_left
    has_more = has_more or call.scores.dropout is not None or call.scores.alibi_slopes is not None
    if has_more or any(map(call.transforms, (K, V, OUT))) or build.gpu.generation != "sm90":
        return False
    (_, queries, heads, _), (_, keys, key_heads, _) = call.q.shape, call.k.shape
    is_few = queries <= _MOST_QUERIES and queries * heads // key_heads <= kernel.WARPS * kernel.STRIP
    return keys > 0 and build.by_size("few queries", is_few and not _needs_more_splits(call))


def _splits(build: Builder, call: Call, config: kernel.DecodingConfig, capacity: int, items: int) -> int:
    """No more than run in one wave. The host knows only how many keys there is room for."""
    wanted = -(-min(capacity, call.window_left + call.q.shape[1]) // _FEWEST_KEYS_OF_A_SPLIT)
    enough = -(-_CHANNELS_FOR_AN_SM * build.gpu.sms // (items * (call.q.shape[-1] + call.v.shape[-1])))
    is_bound_by_memory = 4 * items > build.gpu.sms and not (call.cache and call.cache.page_table)
    splits = max(min(wanted, enough if is_bound_by_memory else wanted, kernel.MOST_SPLITS), 1)
    while splits > 1 and items * splits > config.ctas_on_an_sm * gpu.concurrent_ctas(build.gpu, splits):
        splits -= 1
    return splits


def _bias(build: Builder, call: Call) -> View | None:
    """As [B, H, Sq, Sk]."""
    if (bias := call.scores.bias) is None:
        return None
    keys, sizes = call.k.shape[1], (*[1] * (4 - bias.dim()), *bias.shape)

    def broadcast(x: View, sizes: tuple[int, ...]) -> View:
        own = [0 if size == 1 else stride for size, stride in zip(x.shape, x.strides, strict=True)]
        return x.as_strided(sizes, (*[0] * (4 - x.dim()), *own))

    rows = broadcast(bias, (*sizes[:3], keys))
    rows = rows if rows.has_aligned_rows(rows.dtype.itemsize) else build.copy(rows)
    whole = broadcast(rows, (call.q.shape[0], call.q.shape[2], call.q.shape[1], keys))
    whole.dtype = torch.int8 if whole.dtype == torch.bool else whole.dtype
    return whole


def _parameter(build: Builder, x: View | None, channels: int) -> Aligned | None:
    return None if x is None else build.rows(build.contiguous(x).view(x.numel() // channels, channels))


def add_forward(build: Builder, call: Call, out: View, lse: View | None, saved: object) -> dict[str, str]:
    cache = call.cache or CacheFields(call.k, call.v)
    (batch, queries, heads, _), (_, rows, key_heads, _) = call.q.shape, cache.keys.shape
    pairs, widths = queries * heads // key_heads, [-(-x.shape[-1] // 16) * 16 for x in (call.q, call.v)]
    strips = 1 if build.by_size("one strip", pairs <= kernel.STRIP) else kernel.WARPS
    tiles = -(-pairs // (kernel.STRIP * strips))
    capacity = rows * (cache.page_table.shape[1] if cache.page_table else 1)
    parameters = [_parameter(build, x, call.shape(i // 2).sizes[-1]) for i, x in enumerate(call.parameters)]
    stored = [build.rows(x) for x in cache[:2]]
    new = [build.rows(x) if cache.appends else None for x in (call.k, call.v)]
    lengths, entries, leftpad = map(build.vector, (cache.lengths, cache.entries, cache.leftpad))
    tensors = kernel.Tensors(build.rows(call.q), *new, build.rows(out), lse, build.vector(call.sinks))  # type: ignore[call-arg]
    settings = operands.settings_of(build, call, _bias(build, call))._replace(parameters=parameters)  # type: ignore[arg-type]
    held = [x.view for x in stored if x is not None]
    pages = cache.page_table and build.contiguous(cache.page_table)
    is_settled = build.are_settled([*held, *filter(None, (lengths, entries, leftpad, pages))])
    config = kernel.DecodingConfig(call.config(build.gpu.generation, widths), strips, cache.by_place, is_settled)
    # One wave ends with its fullest SM, and a dependent launch fills the SMs unevenly if it can.
    items = batch * key_heads * tiles
    is_one_wave = items <= 2 * build.gpu.sms
    build.launch(
        FORWARD,
        config,
        tensors=tensors,
        cache=kernel.Cache(*stored, lengths, rows, entries, leftpad, pages),  # type: ignore[call-arg]
        settings=settings,
        tiles=tiles,
        splits=_splits(build, call, config, capacity, items),
        shared_bytes=max(config.shared_bytes, kernel.RING_BYTES * is_one_wave),
    )
    build.note_dependent_launch(written=[out, *filter(None, [lse]), *held])
    for given, own in zip(cache[:2], stored, strict=True):
        if cache.appends and own is not None and own.view != given:  # the kernel could not reach it in place
            build.call(torch.Tensor.copy_, given, own.view)
    return {}
