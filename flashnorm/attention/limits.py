"""Why the attention kernels cannot take a call."""

import operator

from torch import Tensor

from flashnorm.attention import flash_attn_4
from flashnorm.attention.call import Call
from flashnorm.attention.families import suits_flash_attn
from flashnorm.attention.kernels.streaming.config import LARGEST_HEAD
from flashnorm.attention.plan import pass_reason
from flashnorm.rowwise.limits import common_obstacle, width_obstacle
from flashnorm.runtime import gpu
from flashnorm.spec import AttentionOptions, Norm, Rope
from flashnorm.torch_private import runs_while_tracing

_ONLY_SOFTMAX = "on this GPU, the attention kernels take only softmax with a positive scale, no bias and no dropout"


@runs_while_tracing
def head_size_obstacle(index: int, head_dim: int, value_dim: int, suits: bool = True) -> str | None:
    """`suits` tells whether the call's options suit flash-attn, which matters only for its large heads."""
    if not gpu.fuses(index):
        return gpu.ROWWISE_ONLY
    largest = LARGEST_HEAD[gpu.generation(index)]
    if head_dim % 8 == 0 and value_dim % 8 == 0 and max(head_dim, value_dim) <= largest:
        return None
    if (head_dim, value_dim) in flash_attn_4.LARGE_HEADS:
        return flash_attn_4.obstacle() if suits else f"{_ONLY_SOFTMAX} at head sizes beyond {largest}"
    return f"on this GPU, the attention kernels take head sizes that are multiples of 8, up to {largest}"


def _steps(
    q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions
) -> list[tuple[int, int, Norm | None, Rope | None]]:
    """The heads and the head size at each place, with its norm and rotation."""
    (heads, head_dim), (key_heads, value_dim) = q.shape[-2:], v.shape[-2:]
    return [
        (heads, head_dim, options.q_norm, options.q_rope),
        (key_heads, head_dim, options.k_norm, options.k_rope),
        (key_heads, value_dim, options.v_norm, None),
        (heads, value_dim, options.out_norm, None),
    ]


def obstacle(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> str | None:
    index, sizes = q.get_device(), (operator.index(q.shape[-1]), operator.index(v.shape[-1]))
    suits = sizes not in flash_attn_4.LARGE_HEADS or suits_flash_attn(Call.of(q, k, v, options, None))
    if (reason := common_obstacle(q) or common_obstacle(k) or head_size_obstacle(index, *sizes, suits)) is not None:
        return reason
    for heads, head_dim, norm, rope in _steps(q, k, v, options):
        spanned = heads if norm is not None and norm.across_heads else 1
        half, interleaved = (0, False) if rope is None else (rope.half, rope.interleaved)
        if pass_reason(spanned, half, interleaved, 1) and (
            reason := width_obstacle(index, heads, head_dim, norm, rope)
        ):
            return reason
    return None


def takes_passes(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> bool:
    """Whether the row-wise kernels can do all the norms and rotations."""
    if not q.is_cuda or common_obstacle(q) or common_obstacle(k):
        return False
    return not any([width_obstacle(q.get_device(), *step) for step in _steps(q, k, v, options)])
