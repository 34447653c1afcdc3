"""Attention on DTensors. The batch and the heads stay sharded, and anything else is gathered."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from flashnorm.functional.sharding import Dimensions, Shards, own_dimensions, sharded_dimensions
from flashnorm.spec import AttentionOptions, Packing


def attend(
    local: Callable[..., Any],
    mesh: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: AttentionOptions,
    packing: Packing | None,
) -> Any:
    heads, key_heads = q.dim() - 2, k.shape[-2]
    independent = (heads,) if packing is not None else (0, heads)
    shards = Shards(mesh, [axis if axis in independent else None for axis in sharded_dimensions(q, mesh)])
    ranks, norms = shards.ranks_along(heads), (options.q_norm, options.k_norm, options.v_norm, options.out_norm)
    divides = q.shape[-2] % ranks == 0 and (key_heads == 1 or key_heads % ranks == 0)
    if not divides or any([norm is not None and norm.across_heads for norm in norms]):
        shards = Shards(mesh, [None if axis == heads else axis for axis in shards.axes])
    key_axis = None if key_heads == 1 else heads  # every rank needs a lone key head
    key_dimensions = {axis: at for axis, at in own_dimensions(k).items() if axis != heads or key_axis is not None}

    def broadcast(x: Tensor | None, rank: int) -> Any:
        """For a tensor that broadcasts to [B, H, ...] of this rank."""
        if x is None:
            return None
        own = {heads: x.dim() - rank + 1} | ({0: x.dim() - rank} if packing is None else {})
        return shards.local(x, {axis: at for axis, at in own.items() if at >= 0 and x.shape[at] != 1})

    options = options._replace(
        q_norm=shards.norm(options.q_norm, heads),
        k_norm=shards.norm(options.k_norm, key_axis),
        v_norm=shards.norm(options.v_norm, key_axis),
        out_norm=shards.norm(options.out_norm, heads),
        q_rope=shards.rope(options.q_rope, q.dim()),
        k_rope=shards.rope(options.k_rope, q.dim()),
        learnable_sink=shards.local(options.learnable_sink, {heads: 0}),
        attn_bias=broadcast(options.attn_bias, 4),
        alibi_slopes=broadcast(options.alibi_slopes, 2),
    )
    if packing is not None:
        packing = Packing(*[shards.local(x, {}) if isinstance(x, Tensor) else x for x in packing])  # type: ignore[arg-type]
    inputs = shards.local(q, own_dimensions(q)), shards.local(k, key_dimensions), shards.local(v, key_dimensions)
    found = local(*inputs, options, packing)
    out = shards.whole(found[0] if options.return_lse else found, own_dimensions(q), (*q.shape[:-1], v.shape[-1]))
    if not options.return_lse:
        return out
    dimensions: Dimensions = {heads: 0} if packing is not None else {0: 0, heads: 1}
    return out, shards.whole(found[1], dimensions, (*q.shape[:-3], q.shape[-2], q.shape[-3]))
