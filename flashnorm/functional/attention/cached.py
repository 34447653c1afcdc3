"""The public function for attention over a cache."""

import functools
import operator
from typing import Any

import torch
from torch import Tensor

from flashnorm import reference
from flashnorm.attention import limits
from flashnorm.attention.call import CacheFields
from flashnorm.attention.kernels.decoding.config import MOST_NEW_KEYS, STRIP
from flashnorm.attention.plan import pass_reason
from flashnorm.functional.arguments import check_floating
from flashnorm.functional.attention import cache_arguments, composed
from flashnorm.functional.attention.interface import attend
from flashnorm.fusion import calls
from flashnorm.fusion.replay import replayed
from flashnorm.runtime import trust
from flashnorm.runtime.backend import choose_route, known, public, substitute, without_autocast
from flashnorm.spec import AttentionOptions, KVCache, Norm, Rope, require_integer

KERNELS = "decoding"  # in `verify`'s record


@public
def flashnorm_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    *,
    cache_seqlens: int | Tensor,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int | None, int | None] = (None, None),
    softcap: float = 0.0,
    learnable_sink: Tensor | None = None,
    return_lse: bool = False,
    q_norm: Norm | None = None,
    k_norm: Norm | None = None,
    v_norm: Norm | None = None,
    out_norm: Norm | None = None,
    q_rope: Rope | None = None,
    k_rope: Rope | None = None,
    activation: str = "softmax",
) -> Any:
    """`flashnorm_attn_func` over a cache of [Bc, Smax, Hkv, D], or with `page_table` of [pages, page_size, Hkv, D].

    The new tokens' `k` and `v` are normalised, rotated, written after each sequence's `cache_seqlens` rows, and
    attended to. `cache_seqlens` is not changed. A `Rope` with no `positions` has a row for each place in the cache.

    It has no gradient, and never syncs. A row that does not fit is not written, and its sequence's output is NaN.
    """
    check_floating("q", q)
    if not isinstance(cache_seqlens, Tensor):  # as a tensor, each new length needs no new plan
        require_integer("cache_seqlens", cache_seqlens, 0, "an int or a tensor")
        cache_seqlens = q.new_full(q.shape[:1], torch.sym_min(cache_seqlens, 2**31 - 1), dtype=torch.int32)
    cache = KVCache(k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, page_table)
    options = AttentionOptions(
        softmax_scale, causal, window_size, softcap, False,
        q_norm, k_norm, v_norm, out_norm, q_rope, k_rope,
        activation, learnable_sink=learnable_sink, return_lse=return_lse,
    )  # fmt: skip
    with torch.no_grad():
        return attend_cached(q, k, v, cache, options)


@replayed
def attend_cached(q: Tensor, k: Tensor | None, v: Tensor | None, cache: KVCache, options: AttentionOptions) -> Any:
    """For a caller under `no_grad`."""
    q, k, v, options = cache_arguments.checked(q, k, v, cache, options)
    dtype = cache.keys.dtype
    route = choose_route(q, lambda: limits.obstacle(q, cache.keys, cache.values, options), dtype)
    if substitute.value is not None:
        return substitute.value.cached_attention(q, k, v, cache, options)
    with without_autocast(q):
        if route == "fused" and _suits_kernel(q, k, cache):
            return _by_kernel(q, k, v, cache, options)
        if route == "reference":
            plain = functools.partial(reference.attention, core=composed.reference_core)
            return reference.cached_attention(q, k, v, cache, options, attend=plain)
        pack: Any = reference.append_and_pack
        if limits.takes_passes(q, cache.keys, cache.values, options):
            pack = functools.partial(pack, prepare=_as_pass)
        return reference.cached_attention(q, k, v, cache, options, pack, attend)


def _as_pass(x: Tensor, norm: Norm | None, rope: Rope | None, dtype: torch.dtype) -> Tensor:
    return composed.as_pass(x, norm, rope, (None, None), dtype=dtype)


def _suits_kernel(q: Tensor, k: Tensor | None, cache: KVCache) -> bool:
    """With more tokens, the streaming kernels are the faster. A graph for any length takes those."""
    is_few = known(q.shape[1] <= MOST_NEW_KEYS) and (k is None or known(k.shape[1] <= MOST_NEW_KEYS))
    has_whole_strips = cache.page_table is None or cache.keys.shape[1] % STRIP == 0
    return is_few and has_whole_strips and q.numel() > 0 and trust.allows(q.get_device(), KERNELS)


def _needs_pass(x: Tensor, norm: Norm | None, rope: Rope | None, dtype: torch.dtype) -> bool:
    spanned = operator.index(x.shape[2]) if norm is not None and norm.across_heads else 1
    half, interleaved = (0, False) if rope is None else (operator.index(rope.half), rope.interleaved)
    return x.dtype != dtype or pass_reason(spanned, half, interleaved, 1) is not None


def _by_kernel(q: Tensor, k: Tensor | None, v: Tensor | None, cache: KVCache, options: AttentionOptions) -> Any:
    dtype, new = cache.keys.dtype, 0 if k is None else k.shape[1]

    def prepared(x: Any, norm: Norm | None, rope: Rope | None) -> tuple[Any, Norm | None, Rope | None]:
        if x is None or not _needs_pass(x, norm, rope, dtype):
            return x, norm, rope
        return _as_pass(x, norm, reference.rope_at_places(rope, cache, new, x.shape[1]), dtype), None, None

    q, q_norm, q_rope = prepared(q, options.q_norm, options.q_rope)
    k, k_norm, k_rope = prepared(k, options.k_norm, options.k_rope)
    v, v_norm, _ = prepared(v, options.v_norm, None)
    core = options._replace(q_norm=q_norm, k_norm=k_norm, v_norm=v_norm, out_norm=None, q_rope=q_rope, k_rope=k_rope)
    by_place = [rope is not None and rope.positions is None for rope in (q_rope, k_rope)]
    fields = CacheFields(*cache, appends=k is not None, by_place=(by_place[0], by_place[1]))
    found = calls.attend(q, cache.keys if k is None else k, cache.values if v is None else v, core, None, fields)
    if options.out_norm is None:
        return found
    out = calls.norm_rope(found[0] if options.return_lse else found, options.out_norm, None)
    return (out, found[1]) if options.return_lse else out
