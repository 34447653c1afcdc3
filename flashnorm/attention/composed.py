"""The attention between the norms, for GPU calls that no kernel of ours serves."""

import torch
import torch.nn.functional as F
from torch import Tensor

from flashnorm import reference
from flashnorm.runtime import gpu
from flashnorm.spec import AttentionOptions, Packing

_FLASH_ATTN_HEAD_DIMS = (32, 64, 96, 128)


def fastest_core(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, packing: Packing | None) -> Tensor:
    deterministic = options.deterministic or torch.are_deterministic_algorithms_enabled()
    # The peers know only softmax and positive scales, and add up dq in no fixed order.
    if options.activation != "softmax" or options.scale(q.shape[-1]) <= 0 or q.numel() == 0 or k.numel() == 0:
        return reference.plain_core(q, k, v, options, packing)
    left, right = options.window()
    maskless = packing is None and left is None and (right is None or (right == 0 and q.shape[1] == k.shape[1]))
    if maskless and options.softcap == 0 and not deterministic:
        return _pytorch_attention(q, k, v, options, None, causal=right is not None)
    if _flash_attn_serves(q) and not options.top_left:
        return _flash_attention(q, k, v, options, packing, deterministic)
    if options.softcap == 0 and not deterministic:
        return reference.on_padded_batch(_pytorch_attention, q, k, v, options, packing)
    return reference.plain_core(q, k, v, options, packing)


def _pytorch_attention(
    q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, visible: Tensor | None, causal: bool = False
) -> Tensor:
    group = q.shape[2] // k.shape[2]
    if visible is not None and group > 1:
        # With a mask, only the slowest of PyTorch's kernels takes grouped heads.
        k, v = k.repeat_interleave(group, dim=2), v.repeat_interleave(group, dim=2)
    # PyTorch's kernels disagree on a row that sees no key, so show it every key and drop the result.
    blind = None if visible is None else ~visible.any(-1, keepdim=True)
    out = F.scaled_dot_product_attention(
        q.transpose(1, 2),
        k.transpose(1, 2),
        v.transpose(1, 2),
        attn_mask=None if visible is None or blind is None else visible | blind,
        is_causal=causal,
        scale=options.scale(q.shape[-1]),
        enable_gqa=bool(q.shape[2] != k.shape[2]),
    )
    return (out if blind is None else out.masked_fill(blind, 0)).transpose(1, 2)


def _flash_attn_serves(q: Tensor) -> bool:
    """Its functions are not operators, so torch.compile cannot trace them."""
    return (
        q.is_cuda
        and not torch.compiler.is_compiling()
        and q.shape[-1] in _FLASH_ATTN_HEAD_DIMS
        and gpu.unsupported(q.device.index) is None
    )


def _flash_attention(
    q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, packing: Packing | None, deterministic: bool
) -> Tensor:
    from flash_attn.cute import flash_attn_func, flash_attn_varlen_func  # noqa: PLC0415

    q, k, v = gpu.aligned_rows(q), gpu.aligned_rows(k), gpu.aligned_rows(v)
    shared = {
        "softmax_scale": options.scale(q.shape[-1]),
        "window_size": options.window(),
        "softcap": float(options.softcap),
        "deterministic": deterministic,
    }
    out: Tensor
    if packing is None:
        out, _ = flash_attn_func(q, k, v, **shared)
        return out
    # flash-attn trusts the boundaries and the maxima. Give it safe ones, and turn an understated maximum into NaN.
    cu_q = packing.cu_seqlens_q.clamp(0, q.shape[0]).cummax(0).values
    cu_k = packing.cu_seqlens_k.clamp(0, k.shape[0]).cummax(0).values
    understated = (cu_q.diff() > packing.max_seqlen_q).any() | (cu_k.diff() > packing.max_seqlen_k).any()
    cu_q, cu_k = cu_q * ~understated, cu_k * ~understated
    out, _ = flash_attn_varlen_func(
        reference.owned_rows(q, cu_q),
        reference.owned_rows(k, cu_k),
        reference.owned_rows(v, cu_k),
        cu_seqlens_q=cu_q,
        cu_seqlens_k=cu_k,
        max_seqlen_q=max(min(packing.max_seqlen_q, q.shape[0]), 1),
        max_seqlen_k=max(min(packing.max_seqlen_k, k.shape[0]), 1),
        **shared,
    )
    return reference.owned_rows(out, cu_q).masked_fill(understated, torch.nan)
