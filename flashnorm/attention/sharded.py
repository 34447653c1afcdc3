"""Attention on DTensors. The batch and the heads stay sharded, and anything else is gathered."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from flashnorm.runtime.sharding import Shards, own_dimensions, sharded_dimensions
from flashnorm.spec import AttentionOptions, Packing


def attend(
    local: Callable[..., Tensor],
    mesh: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: AttentionOptions,
    packing: Packing | None,
) -> Tensor:
    heads, key_heads = q.dim() - 2, k.shape[-2]
    independent = (heads,) if packing is not None else (0, heads)
    shards = Shards(mesh, [axis if axis in independent else None for axis in sharded_dimensions(q, mesh)])
    ranks, norms = shards.ranks_along(heads), (options.q_norm, options.k_norm, options.v_norm, options.out_norm)
    divides = q.shape[-2] % ranks == 0 and (key_heads == 1 or key_heads % ranks == 0)
    if not divides or any([norm is not None and norm.across_heads for norm in norms]):
        shards = Shards(mesh, [None if axis == heads else axis for axis in shards.axes])
    key_axis = None if key_heads == 1 else heads  # every rank needs a lone key head
    key_dimensions = {axis: at for axis, at in own_dimensions(k).items() if axis != heads or key_axis is not None}
    options = options._replace(
        q_norm=shards.norm(options.q_norm, heads),
        k_norm=shards.norm(options.k_norm, key_axis),
        v_norm=shards.norm(options.v_norm, key_axis),
        out_norm=shards.norm(options.out_norm, heads),
        q_rope=shards.rope(options.q_rope, q.dim()),
        k_rope=shards.rope(options.k_rope, q.dim()),
    )
    if packing is not None:
        packing = packing._replace(
            cu_seqlens_q=shards.local(packing.cu_seqlens_q, {}), cu_seqlens_k=shards.local(packing.cu_seqlens_k, {})
        )
    inputs = shards.local(q, own_dimensions(q)), shards.local(k, key_dimensions), shards.local(v, key_dimensions)
    return shards.whole(local(*inputs, options, packing), own_dimensions(q), q.shape)
