"""The argument checks of attention over a cache. They read no length, entry or page."""

from typing import Any

from torch import Tensor

from flashnorm.functional import arguments as checks
from flashnorm.functional.attention.arguments import check_int32, check_scalar_options, check_sinks
from flashnorm.functional.sharding import mesh_of
from flashnorm.rowwise.kernels.config import MAX_ROWS
from flashnorm.runtime.backend import product_dtype
from flashnorm.spec import AttentionOptions, KVCache, Rope


def _check_storage(q: Tensor, cache: KVCache) -> None:
    for name, x in (("q", q), ("k_cache", cache.keys), ("v_cache", cache.values)):
        checks.check_floating(name, x)
        checks.check_device(name, x, "q", q)
        if x.dim() != 4 or 0 in x.shape[2 if x is q else 0 :]:
            sizes = "[B, Sq, H, D] with H and D" if x is q else "[Bc, Smax, Hkv, D] with each size"
            raise ValueError(f"{name} must have shape {sizes} at least 1, got {list(x.shape)}")
        if x is not q and x.dtype != product_dtype(q):
            raise TypeError(f"{name} must have the dtype of q's products, {product_dtype(q)}, got {x.dtype}")
    checks.check_shape("k_cache", cache.keys, [(*cache.keys.shape[:3], q.shape[3])])
    checks.check_shape("v_cache", cache.values, [(*cache.keys.shape[:3], cache.values.shape[3])])
    if q.shape[2] % cache.keys.shape[2] != 0:
        raise ValueError(f"k_cache's number of heads must divide q's {q.shape[2]}, got {cache.keys.shape[2]}")


def _check_places(q: Tensor, cache: KVCache) -> None:
    vectors = {"cache_seqlens": cache.lengths, "cache_batch_idx": cache.entries, "cache_leftpad": cache.leftpad}
    for name, vector in vectors.items():
        if vector is not None:
            check_int32(name, vector, "q", q)
            checks.check_shape(name, vector, [(q.shape[0],)])
    if (table := cache.page_table) is not None:
        check_int32("page_table", table, "q", q)
        if table.dim() != 2 or table.shape[0] != q.shape[0] or table.shape[1] == 0:
            raise ValueError(f"page_table must have shape [{q.shape[0]}, at least 1], got {list(table.shape)}")
        if cache.entries is not None or cache.leftpad is not None:
            raise ValueError("cache_batch_idx and cache_leftpad must be None, since there is a page_table")
    elif cache.entries is None and cache.keys.shape[0] < q.shape[0]:
        raise ValueError(f"k_cache must have an entry for each of q's {q.shape[0]} sequences, got {len(cache.keys)}")
    if cache.capacity > MAX_ROWS:
        raise ValueError(f"a sequence may have room for up to {MAX_ROWS} rows, got {cache.capacity}")


def _checked_new(q: Tensor, k: Any, v: Any, cache: KVCache, options: AttentionOptions) -> tuple[Any, Any]:
    if k is None and v is None:
        for name in ("k_norm", "v_norm", "k_rope"):
            if getattr(options, name) is not None:
                raise ValueError(f"{name} must be None without k and v, since the cached rows are final")
        return None, None
    k = checks.checked_operand("k", k, "q", q, unrounded=options.k_norm is not None or options.k_rope is not None)
    v = checks.checked_operand("v", v, "q", q, unrounded=options.v_norm is not None)
    for name, x, stored in (("k", k, cache.keys), ("v", v, cache.values)):
        checks.check_shape(name, x, [(q.shape[0], k.shape[1] if k.dim() == 4 else 1, *stored.shape[2:])])
        if any([stride == 0 and size > 1 for size, stride in zip(stored.shape, stored.stride(), strict=True)]):
            raise ValueError(f"{name}_cache must not be an expanded tensor, since {name} is written into it")
    if cache.keys is cache.values:
        raise ValueError("v_cache must be another tensor than k_cache, since both are written")
    checks.check_head_norm("k_norm", options.k_norm, "k", k)
    checks.check_head_norm("v_norm", options.v_norm, "v", v)
    return k, v


def _checked_rope(name: str, rope: Rope | None, x_name: str, x: Any) -> Rope | None:
    """With `positions` of 0 if its tables have a row for each token."""
    if rope is None:
        return None
    checks.check_tables(name, rope, x_name, x)
    if rope.positions is None:
        checks.check_shape(f"{name}.cos", rope.cos, [(max(rope.cos.shape[0], 1), rope.cos.shape[-1])])
        return rope
    own: Any = checks.checked_rope(name, rope, x_name, x)
    return rope.with_tables(own.cos, own.sin, 0)


def checked(
    q: Tensor, k: Tensor | None, v: Tensor | None, cache: KVCache, options: AttentionOptions
) -> tuple[Tensor, Tensor | None, Tensor | None, AttentionOptions]:
    q = checks.checked_operand("q", q, "q", q, unrounded=options.q_norm is not None or options.q_rope is not None)
    _check_storage(q, cache)
    _check_places(q, cache)
    check_scalar_options(options)
    k, v = _checked_new(q, k, v, cache, options)
    if mesh_of([q, k, v, *cache[:2]]) is not None:
        raise TypeError("attention over a cache takes no DTensors: pass each rank's own tensors")
    checks.check_head_norm("q_norm", options.q_norm, "q", q)
    if options.out_norm is not None:
        checks.check_head_norm(
            "out_norm", options.out_norm, "q", q[..., :1].expand(*q.shape[:3], cache.values.shape[3])
        )
    check_sinks(options.learnable_sink, q)
    q_rope, k_rope = _checked_rope("q_rope", options.q_rope, "q", q), _checked_rope("k_rope", options.k_rope, "k", k)
    if k is not None and k.shape[1] == 0:
        k, v, k_rope, options = None, None, None, options._replace(k_norm=None, v_norm=None)
    return q, k, v, options._replace(q_rope=q_rope, k_rope=k_rope)
