"""Softmax attention by the packed flash kernels in PyTorch, which run on Ampere and later.

They know no sinks, no LSE gradient, no unused rows and only one head size. Each of these is arranged around them.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flashnorm import reference
from flashnorm.spec import AttentionOptions, Packing
from flashnorm.torch_private import flash_attention, flash_attention_backward, runs_while_tracing

MOST_SEQUENCES = 65535  # they are a dimension of its kernels' grid
_SPARE_CHANNELS = 8  # for the LSE's gradient


@runs_while_tracing
def is_available(index: int) -> bool:
    is_nvidias = torch.version.cuda is not None and torch.backends.cuda.is_flash_attention_available()
    return is_nvidias and torch.cuda.get_device_capability(index)[0] >= 8


def serves(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, packing: Packing | None) -> bool:
    """They add up dq in no fixed order, and with dropout some GPUs have no backward beyond 192 channels."""
    is_plain = options.activation == "softmax" and options.softcap == 0 and options.scale(q.shape[-1]) > 0
    size = max(q.shape[-1], v.shape[-1]) + _SPARE_CHANNELS * bool(options.return_lse)
    fits = size <= (192 if options.dropout_p > 0 else 256) and q.numel() > 0 and k.numel() > 0
    is_plain = is_plain and not (options.deterministic or options.top_left or options.is_biased)
    sequences = q.shape[0] if packing is None else packing.cu_seqlens_q.shape[0] - 1
    parts = 1 if packing is None or (packing.seqused_q is None and packing.seqused_k is None) else 3
    return is_plain and fits and sequences * parts <= MOST_SEQUENCES and is_available(q.get_device())


def _padded(tensors: list[Tensor], spare: int = 0) -> list[Tensor]:
    """To one size. Some GPUs have no backward between 192 and 256."""
    size = -(-max([x.shape[-1] for x in tensors]) // 8) * 8 + spare
    size = 256 if size > 192 else size
    return [
        x if x.shape[-1] == size and x.stride(-1) == 1 else F.pad(x, (0, size - x.shape[-1])).contiguous()
        for x in tensors
    ]


def _arguments(
    q: Tensor, k: Tensor, options: AttentionOptions, packing: Packing
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Those that the forward and the backward share."""
    cu_q, cu_k = packing.cu_seqlens_q, packing.cu_seqlens_k
    if packing.seqused_q is not None or packing.seqused_k is not None:
        # Each sequence becomes three: what is used, the other queries with no keys, and the other keys with no queries.
        used_q = cu_q[:-1] + reference.lengths_of(cu_q, packing.seqused_q)
        used_k = cu_k[:-1] + reference.lengths_of(cu_k, packing.seqused_k)
        cu_q = torch.cat([cu_q[:1], torch.stack([used_q, cu_q[1:], cu_q[1:]], 1).flatten()])
        cu_k = torch.cat([cu_k[:1], torch.stack([used_k, used_k, cu_k[1:]], 1).flatten()])
    # With a maximum of 1, they take every sequence to have one query. They cut a window down to the keys' maximum.
    queries = max(min(packing.max_seqlen_q, q.shape[0]), 2)
    left, right = options.window()
    keys = max(min(packing.max_seqlen_k, k.shape[0]), 1 if left is None and not right else queries)
    windows = {"window_size_left": -1 if left is None else left, "window_size_right": -1 if right is None else right}
    given = cu_q.contiguous(), cu_k.contiguous(), queries, keys, float(options.dropout_p), False
    return given, {"scale": options.scale(q.shape[-1]), **windows}


def attend(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, packing: Packing) -> tuple[Tensor, Tensor]:
    """With no sinks, and anything in the rows outside the sequences. The output has PyTorch's own derivative."""
    given, keywords = _arguments(q, k, options, packing)
    out, lse, *_ = flash_attention(*_padded([q, k, v]), *given, False, **keywords)
    return out[..., : v.shape[-1]], lse


def forward(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, packing: Packing) -> tuple[Tensor, Tensor]:
    out, lse = attend(q, k, v, options, packing)
    lse = lse.masked_fill(lse == torch.inf, -torch.inf)  # theirs, for a query that sees no key
    if options.learnable_sink is not None:
        lse, keys_only = torch.logaddexp(lse, options.learnable_sink.float()[:, None]), lse
        share = (keys_only - lse).exp().masked_fill(keys_only == -torch.inf, 0)
        out = torch.mul(out, share.T[..., None], out=torch.empty_like(out))
    outside = ~reference.is_owned(len(q), packing.cu_seqlens_q, packing.seqused_q)
    return out.masked_fill_(outside[:, None, None], 0).contiguous(), lse.masked_fill(outside, -torch.inf).contiguous()


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: AttentionOptions,
    packing: Packing,
    results: tuple[Tensor, Tensor],
    dout: Tensor,
    dlse: Tensor | None,
) -> list[Tensor]:
    """The gradients of q, k, v and any sinks. The first three may hold anything outside the sequences."""
    (out, lse), (given, keywords) = results, _arguments(q, k, options, packing)
    blind, sinks = lse == -torch.inf, []
    if options.learnable_sink is not None:
        slopes = (dout.float() * out).sum(-1).T.neg() + (0 if dlse is None else dlse)
        sinks = [((options.learnable_sink.float()[:, None] - lse).exp() * slopes).masked_fill(blind, 0).sum(1)]
    tensors = _padded([dout, q, k, v, out], 0 if dlse is None else _SPARE_CHANNELS)
    if dlse is not None:
        # The LSE's gradient comes off delta, which they take as the product of the output and its gradient.
        tensors[0][..., -1], tensors[4][..., -1] = -dlse.masked_fill(blind, 0).T, 1
    no_rng = q.new_zeros(2, dtype=torch.int64).view(torch.uint64)
    found = flash_attention_backward(*tensors, lse.masked_fill(blind, torch.inf), *given, no_rng, no_rng[0], **keywords)
    return [gradient[..., : x.shape[-1]].contiguous() for gradient, x in zip(found, (q, k, v), strict=True)] + sinks
