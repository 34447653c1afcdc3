"""Why the attention kernels cannot take a call, or may not yet."""

import operator

from torch import Tensor

from flashnorm.attention.kernels.streaming.config import HEAD_DIMS
from flashnorm.attention.plan import is_resident, pass_reason
from flashnorm.rowwise.limits import common_obstacle, width_obstacle
from flashnorm.runtime import gpu, trust
from flashnorm.spec import AttentionOptions, Packing


def obstacle(q: Tensor, k: Tensor, options: AttentionOptions) -> str | None:
    if (reason := common_obstacle(q) or common_obstacle(k)) is not None:
        return reason
    sizes = HEAD_DIMS[gpu.generation(q.get_device())]
    if operator.index(q.shape[-1]) not in sizes:
        return f"on this GPU, the attention kernels take head sizes {', '.join([str(size) for size in sizes])}"
    steps = ((q, options.q_norm, options.q_rope), (k, options.k_norm, options.k_rope))
    for x, norm, rope in (*steps, (k, options.v_norm, None), (q, options.out_norm, None)):
        spanned = x.shape[-2] if norm is not None and norm.across_heads else 1
        half, interleaved = (0, False) if rope is None else (rope.cos.shape[-1], rope.interleaved)
        if pass_reason(spanned, half, interleaved, 1) and (reason := width_obstacle(x, norm, rope)) is not None:
            return reason
    return None


def is_trusted(index: int, keys: int, head_dim: int, packing: Packing | None = None) -> bool:
    """Only on a Blackwell with one family switched on does this depend on the length, and put a guard on a graph."""
    resident, streaming = [trust.allows(index, trust.attention_kernels(x, head_dim)) for x in (True, False)]
    if resident == streaming:
        return resident
    short = is_resident(keys, head_dim) or (packing is not None and is_resident(packing.max_seqlen_k, head_dim))
    return resident if short else streaming
