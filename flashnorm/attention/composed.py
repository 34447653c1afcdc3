"""Attention by a peer's kernel, for GPU calls that no attention kernel of ours serves."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from flashnorm import reference
from flashnorm.attention.peers import call_peer
from flashnorm.rowwise.op import norm_rope
from flashnorm.runtime import gpu, trust
from flashnorm.runtime.backend import warn_once
from flashnorm.runtime.plan import note_unfused
from flashnorm.spec import AttentionOptions, Norm, Packing, Rope

_FLASH_ATTN_HEAD_DIMS = (32, 64, 96, 128)


def in_passes(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, packing: Packing | None) -> Tensor:
    """With our row-wise kernels around it, as on a Blackwell that has not been verified."""
    note_unfused("row-wise", trust.SWITCHED_OFF)
    cu_q, cu_k = (None, None) if packing is None else (packing.cu_seqlens_q, packing.cu_seqlens_k)

    def step(x: Tensor, norm: Norm | None, rope: Rope | None, cu: Tensor | None, plus: Tensor | None = None) -> Tensor:
        if norm is None and rope is None:
            return reference.owned_rows(x if plus is None else x + plus, cu)
        return norm_rope(x, norm, rope, cu, plus)

    q1, k1 = step(q, options.q_norm, options.q_rope, cu_q), step(k, options.k_norm, options.k_rope, cu_k)
    out = fastest_core(q1, k1, step(v, options.v_norm, None, cu_k), options, packing)
    out = out + q1 if options.inner_residual else out
    return step(out, options.out_norm, None, cu_q, q if options.outer_residual else None).contiguous()


def fastest_core(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, packing: Packing | None) -> Tensor:
    """The attention between the norms."""
    peer, plain = (functools.partial(x, options=options, packing=packing) for x in (_by_a_peer, reference.plain_core))
    out = call_peer(peer, plain, q, k, v)
    # The peers' backwards read their output. If it is the call's result too, the user may change it in place.
    is_result = packing is None and options.out_norm is None and not (options.inner_residual or options.outer_residual)
    return out.clone(memory_format=torch.contiguous_format) if is_result and out.requires_grad else out


def _by_a_peer(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, packing: Packing | None) -> Tensor:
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
        and gpu.unsupported(q.get_device()) is None
        and _flash_attn_imports()
    )


@functools.cache
def _flash_attn_imports() -> bool:
    """Its package shares a folder with flash-attn 2, whose older copy of it then fails in ways of its own."""
    try:
        from flash_attn.cute import flash_attn_func, flash_attn_varlen_func  # noqa: F401, PLC0415
    except Exception as error:
        warn_once(
            f"flashnorm is using PyTorch's attention, since flash_attn.cute does not import ({error!r}). "
            "If flash-attn 2 has overwritten it, run `pip install --force-reinstall --no-deps --pre flash-attn-4`."
        )
        return False
    return True


def _flash_attention(
    q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, packing: Packing | None, deterministic: bool
) -> Tensor:
    from flash_attn.cute import flash_attn_func, flash_attn_varlen_func  # noqa: PLC0415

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
