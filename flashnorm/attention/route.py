"""Which family of kernels serves a call, and which of its norms and rotations need a pass of their own."""

import operator

from torch import Tensor

from flashnorm import reference
from flashnorm.attention import composed, ops
from flashnorm.attention.call import flatten
from flashnorm.attention.features import OUT, K, Q, V
from flashnorm.attention.resident.variant import MAX_CLUSTER, holds
from flashnorm.attention.streaming.variant import HEAD_DIMS
from flashnorm.rowwise.ops import common_obstacle, norm_rope, width_obstacle
from flashnorm.runtime import gpu, trust
from flashnorm.runtime.routes import without_autocast
from flashnorm.spec import AttentionOptions, Norm, Packing, Rope


def _is_resident(k: Tensor, head_dim: int, packing: Packing | None) -> bool:
    return holds(k.shape[-3], head_dim) or (packing is not None and holds(packing.max_seqlen_k, head_dim))


def _needs_own_pass(x: Tensor, norm: Norm | None, rope: Rope | None, heads_on_chip: int) -> bool:
    """A tile turns in whole pieces of 16 channels."""
    if rope is not None and rope.cos.shape[-1] % (8 if rope.interleaved else 16) != 0:
        return True
    return norm is not None and norm.across_heads and x.shape[-2] > heads_on_chip


def obstacle(q: Tensor, k: Tensor, options: AttentionOptions) -> str | None:
    """Why the kernels cannot serve this call, or None if they can. Lengths stay out of it: it warns once per text."""
    if (reason := common_obstacle(q) or common_obstacle(k)) is not None:
        return reason
    sizes = HEAD_DIMS[gpu.generation(q.device.index)]
    if operator.index(q.shape[-1]) not in sizes:
        return f"on this GPU, the attention kernels take head sizes {', '.join([str(size) for size in sizes])}"
    steps = ((q, options.q_norm, options.q_rope), (k, options.k_norm, options.k_rope))
    for x, norm, rope in (*steps, (k, options.v_norm, None), (q, options.out_norm, None)):
        if _needs_own_pass(x, norm, rope, 1) and (reason := width_obstacle(x, norm, rope)) is not None:
            return reason
    return None


def _in_passes(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, packing: Packing | None) -> Tensor:
    """The row-wise kernels, around a peer's attention."""
    cu_q, cu_k = (None, None) if packing is None else (packing.cu_seqlens_q, packing.cu_seqlens_k)

    def step(x: Tensor, norm: Norm | None, rope: Rope | None, cu: Tensor | None, plus: Tensor | None = None) -> Tensor:
        if norm is None and rope is None:
            return reference.owned_rows(x if plus is None else x + plus, cu)
        return norm_rope(x, norm, rope, cu, plus)

    q1, k1 = step(q, options.q_norm, options.q_rope, cu_q), step(k, options.k_norm, options.k_rope, cu_k)
    with without_autocast(q):
        out = composed.fastest_core(q1, k1, step(v, options.v_norm, None, cu_k), options, packing)
    out = out + q1 if options.inner_residual else out
    return step(out, options.out_norm, None, cu_q, q if options.outer_residual else None).contiguous()


def attend(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, packing: Packing | None) -> Tensor:
    """A resident cluster holds up to 8 query heads, and any other CTA one. A norm that spans more runs on its own."""
    resident = _is_resident(k, operator.index(q.shape[-1]), packing)
    if not trust.allows(q.device.index, trust.attention_kernels(resident, operator.index(q.shape[-1]))):
        return _in_passes(q, k, v, options, packing)
    query_heads = MAX_CLUSTER if resident else 1
    cu_q, cu_k = (None, None) if packing is None else (packing.cu_seqlens_q, packing.cu_seqlens_k)
    inputs, ropes = [q, k, v], [options.q_rope, options.k_rope, None]
    norms = [options.q_norm, options.k_norm, options.v_norm, options.out_norm]
    for place, heads_on_chip, cu_seqlens in ((Q, query_heads, cu_q), (K, 1, cu_k), (V, 1, cu_k)):
        if _needs_own_pass(inputs[place], norms[place], ropes[place], heads_on_chip):
            inputs[place] = norm_rope(inputs[place], norms[place], ropes[place], cu_seqlens)
            norms[place], ropes[place] = None, None
    late_norm = _needs_own_pass(q, options.out_norm, None, query_heads)
    late_residual = options.outer_residual and (late_norm or inputs[Q] is not q)
    if late_norm:
        norms[OUT] = None
    fields = flatten(inputs, norms, ropes[:2], options.outer_residual and not late_residual, options, packing)
    out = ops.run(ops.resident if resident else ops.streaming, fields)
    if late_norm:
        return norm_rope(out, options.out_norm, None, cu_q, q if late_residual else None)
    return out + reference.owned_rows(q, cu_q) if late_residual else out
