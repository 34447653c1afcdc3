"""Which calls the resident kernels serve, and which of a call's norms need a pass of their own."""

from torch import Tensor
from torch.autograd import forward_ad

from flashnorm import reference
from flashnorm.attention.resident import ops
from flashnorm.attention.resident.variant import MAX_CLUSTER, MAX_KEYS, MAX_ROWS
from flashnorm.rowwise.ops import norm_across_heads
from flashnorm.rowwise.variant import MAX_WIDTH
from flashnorm.runtime import gpu
from flashnorm.spec import AttentionOptions, Norm, Packing


def _needs_own_pass(norm: Norm | None, heads: int, heads_on_chip: int) -> bool:
    return norm is not None and norm.across_heads and heads > heads_on_chip


def obstacle(q: Tensor, k: Tensor, options: AttentionOptions, packing: Packing | None) -> str | None:
    """Why the kernels cannot serve this call, or None if they can. Lengths stay out of it: it warns once per text."""
    head_dim = q.shape[-1]
    if (reason := gpu.not_hopper(q.device.index)) is not None:
        return reason
    if head_dim != 64 and head_dim != 128:  # noqa: PLR1714 (a symbolic size cannot be hashed)
        return "the attention kernels take head sizes 64 and 128"
    limit = MAX_KEYS[64] if head_dim == 64 else MAX_KEYS[128]
    if k.shape[-3] > limit and (packing is None or packing.max_seqlen_k > limit):
        return f"the attention kernels take up to {limit} keys at this head size"
    if options.q_rope is not None or options.k_rope is not None:
        return "the attention kernels do not apply RoPE"
    if forward_ad._current_level >= 0:
        # An operator would drop the tangents without a word.
        return "the attention kernels have no forward-mode derivative"
    for x, first, second in ((q, options.q_norm, options.out_norm), (k, options.k_norm, options.v_norm)):
        width = x.shape[-2] * head_dim
        if x.numel() > MAX_ROWS * width:
            return f"the attention kernels take up to {MAX_ROWS} tokens"
        if _needs_own_pass(first, width, MAX_WIDTH) or _needs_own_pass(second, width, MAX_WIDTH):
            return f"a norm across heads takes up to {MAX_WIDTH} channels"
    return None


def attend(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, packing: Packing | None) -> Tensor:
    """A cluster holds up to 8 query heads, and a CTA one key head. A norm that spans more runs on its own."""
    cu_q, cu_k = (None, None) if packing is None else (packing.cu_seqlens_q, packing.cu_seqlens_k)

    def before(x: Tensor, norm: Norm | None, heads_on_chip: int, cu: Tensor | None) -> tuple[Tensor, Norm | None]:
        if norm is not None and _needs_own_pass(norm, x.shape[-2], heads_on_chip):
            return norm_across_heads(x, norm, None, cu), None
        return x, norm

    q1, q_norm = before(q, options.q_norm, MAX_CLUSTER, cu_q)
    k1, k_norm = before(k, options.k_norm, 1, cu_k)
    v1, v_norm = before(v, options.v_norm, 1, cu_k)
    late_norm = options.out_norm if _needs_own_pass(options.out_norm, q.shape[-2], MAX_CLUSTER) else None
    late_residual = options.outer_residual and (late_norm is not None or q1 is not q)
    norms = (q_norm, k_norm, v_norm, options.out_norm if late_norm is None else None)
    out = ops.resident_attention(q1, k1, v1, norms, options, options.outer_residual and not late_residual, packing)
    if late_norm is not None:
        return norm_across_heads(out, late_norm, q if late_residual else None, cu_q)
    return out + reference.owned_rows(q, cu_q) if late_residual else out
