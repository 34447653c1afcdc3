"""Why the attention kernels cannot take a call, or may not yet."""

import operator

from torch import Tensor

from flashnorm.attention.kernels.streaming.config import LARGEST_HEAD, tile_widths
from flashnorm.attention.plan import is_resident, pass_reason
from flashnorm.rowwise.limits import common_obstacle, width_obstacle
from flashnorm.runtime import gpu, trust
from flashnorm.runtime.backend import runs_while_tracing
from flashnorm.spec import AttentionOptions, Norm, Packing, Rope


@runs_while_tracing
def head_size_obstacle(index: int, head_dim: int, value_dim: int) -> str | None:
    if not gpu.fuses(index):
        return gpu.ROWWISE_ONLY
    largest = LARGEST_HEAD[gpu.generation(index)]
    fits = head_dim % 8 == 0 and value_dim % 8 == 0 and max(head_dim, value_dim) <= largest
    return (
        None if fits else f"on this GPU, the attention kernels take head sizes that are multiples of 8, up to {largest}"
    )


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
    if (reason := common_obstacle(q) or common_obstacle(k) or head_size_obstacle(index, *sizes)) is not None:
        return reason
    if options.dropout_p > 0:
        return "the kernels have no dropout"
    for heads, head_dim, norm, rope in _steps(q, k, v, options):
        spanned = heads if norm is not None and norm.across_heads else 1
        half, interleaved = (0, False) if rope is None else (rope.cos.shape[-1], rope.interleaved)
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


@runs_while_tracing
def _family_size(index: int, head_dim: int, value_dim: int) -> int:
    return tile_widths(head_dim, value_dim, gpu.generation(index))[0]


def is_trusted(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, packing: Packing | None) -> bool:
    """Only on a Blackwell with one family switched on does this depend on the length, and put a guard on a graph."""
    index, head_dim, value_dim = q.get_device(), operator.index(q.shape[-1]), operator.index(v.shape[-1])
    if trust.allows_all(index):
        return True
    size = _family_size(index, head_dim, value_dim)
    resident, streaming = [trust.allows(index, trust.attention_kernels(x, size)) for x in (True, False)]
    has_seqused = packing is not None and (packing.seqused_q is not None or packing.seqused_k is not None)
    only_streams = head_dim != value_dim or options.return_lse or options.learnable_sink is not None or has_seqused
    if resident == streaming or only_streams:
        return streaming
    short = is_resident(k.shape[-3], head_dim) or (packing is not None and is_resident(packing.max_seqlen_k, head_dim))
    return resident if short else streaming
