"""Attention that no attention kernel of ours serves: by a peer's kernel, or by the reference, in linear memory."""

import functools
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flashnorm import reference, torch_private
from flashnorm.attention import flash_attn_4, limits
from flashnorm.functional.attention import chunks, linear_memory, pytorch_biased, pytorch_packed
from flashnorm.functional.attention.peers import call_peer
from flashnorm.fusion.calls import norm_rope
from flashnorm.reference import Attended
from flashnorm.runtime import gpu
from flashnorm.runtime.backend import known, warn_once
from flashnorm.runtime.operator import PLAIN_TYPES
from flashnorm.spec import AttentionOptions, Norm, Packing, Rope, Side, sides_of
from flashnorm.torch_private import under_transform

_FLASH_ATTN_HEAD_DIMS = (32, 64, 96, 128)


def as_pass(
    x: Tensor,
    norm: Norm | None,
    rope: Rope | None,
    side: Side,
    plus: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """By our row-wise kernels, with 0 outside the sequences."""
    if norm is None and rope is None:
        return reference.owned_rows(x if plus is None else x + plus, *side).to(dtype=dtype)
    return norm_rope(x, norm, rope, *side, plus, dtype)


def after_attention(out: Tensor, q1: Tensor, q: Tensor, options: AttentionOptions, side: Side) -> Tensor:
    out = out + q1 if options.inner_residual else out
    if options.out_norm is not None or options.outer_residual:
        out = as_pass(out, options.out_norm, None, side, q if options.outer_residual else None)
    return out.contiguous()


def attention(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, packing: Packing | None) -> Any:
    """For bf16 or fp16 on a GPU. The norms are our row-wise kernels, where those can run."""
    if not limits.takes_passes(q, k, v, options):
        return reference.attention(q, k, v, options, packing, fastest_core)
    queries, keys = sides_of(packing)
    q1, k1 = as_pass(q, options.q_norm, options.q_rope, queries), as_pass(k, options.k_norm, options.k_rope, keys)
    out, lse = fastest_core(q1, k1, as_pass(v, options.v_norm, None, keys), options, packing)
    out = after_attention(out, q1, q, options, queries)
    return out if lse is None else (out, lse.contiguous())


def reference_core(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, packing: Packing | None) -> Attended:
    """It holds all scores if they are few, or if whatever watches the call needs plain operators."""
    if packing is None:
        scores = q.shape[0] * q.shape[1] * q.shape[2] * k.shape[1]
    else:
        scores = packing.cu_seqlens_q.shape[0] * q.shape[1] * packing.max_seqlen_q * packing.max_seqlen_k
    is_watched = not torch.compiler.is_compiling() and (type(q) not in PLAIN_TYPES or torch_private.is_jit_tracing())
    if known(scores <= chunks.FEWEST_SCORES) or is_watched or under_transform() or torch.compiler.is_exporting():
        return reference.plain_core(q, k, v, options, packing)
    return linear_memory.core(q, k, v, options, packing)


def fastest_core(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, packing: Packing | None) -> Attended:
    """The attention between the norms."""
    if torch.are_deterministic_algorithms_enabled():
        options = options._replace(deterministic=True)
    peer, plain = (functools.partial(x, options=options, packing=packing) for x in (_by_a_peer, reference.plain_core))
    needs_more = options.dropout_p > 0 or options.learnable_sink is not None or options.attn_bias is not None
    out, lse = call_peer(peer, None if needs_more else plain, q, k, v)
    # The peers' backwards read their output. If it is the call's result too, the user may change it in place.
    is_result = options.out_norm is None and not (options.inner_residual or options.outer_residual)
    return out.clone(memory_format=torch.contiguous_format) if is_result and out.requires_grad else out, lse


def has_peer(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, packing: Packing | None) -> bool:
    """Whether a flash kernel of PyTorch's or of flash-attn's takes the call. If not, it goes in chunks."""
    return pytorch_packed.serves(q, k, v, options, packing) or _flash_attn_takes(q, k, v, options, packing)


def _is_usual(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> bool:
    """Whether a peer's function computes it with nothing arranged around it."""
    is_usual = options.activation == "softmax" and options.scale(q.shape[-1]) > 0 and q.numel() > 0 and k.numel() > 0
    is_usual = is_usual and options.learnable_sink is None and not (options.return_lse or options.top_left)
    return is_usual and q.shape[-1] == v.shape[-1] and q.shape[-1] <= 256


def _flash_attn_takes(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, packing: Packing | None) -> bool:
    has_seqused = packing is not None and (packing.seqused_q is not None or packing.seqused_k is not None)
    has_more = options.dropout_p > 0 or options.is_biased or has_seqused
    return _is_usual(q, k, v, options) and not has_more and _flash_attn_serves(q)


def _by_a_peer(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, packing: Packing | None) -> Attended:
    left, right = options.window()
    maskless = packing is None and left is None and (right is None or (right == 0 and q.shape[1] == k.shape[1]))
    # Where its flash kernels do not serve, sdpa may hold all scores. By cuDNN, four queries would share a dropout mask.
    is_plain = _is_usual(q, k, v, options) and maskless and options.dropout_p == 0
    if is_plain and pytorch_packed.serves(q, k, v, options, packing):
        out = F.scaled_dot_product_attention(
            q.transpose(1, 2),
            k.transpose(1, 2),
            v.transpose(1, 2),
            is_causal=right is not None,
            scale=options.scale(q.shape[-1]),
            enable_gqa=operator.index(q.shape[2]) != operator.index(k.shape[2]),
        )
        return out.transpose(1, 2), None
    if packing is None and _is_usual(q, k, v, options) and pytorch_biased.serves(q, k, options):
        return pytorch_biased.attend(q, k, v, options), None
    if _flash_attn_takes(q, k, v, options, packing):
        return _flash_attention(q, k, v, options, packing), None
    return linear_memory.core(q, k, v, options, packing, may_use_flash=True)


def _flash_attn_serves(q: Tensor) -> bool:
    """Its functions are not operators, so torch.compile cannot trace them."""
    return (
        q.is_cuda
        and not torch.compiler.is_compiling()
        and q.shape[-1] in _FLASH_ATTN_HEAD_DIMS
        and gpu.unsupported(q.get_device()) is None
        and gpu.fuses(q.get_device())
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
            f"If flash-attn 2 has overwritten it, {flash_attn_4.REPAIR}."
        )
        return False
    return True


def _flash_attention(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, packing: Packing | None) -> Tensor:
    from flash_attn.cute import flash_attn_func, flash_attn_varlen_func  # noqa: PLC0415

    shared = {
        "softmax_scale": options.scale(q.shape[-1]),
        "window_size": options.window(),
        "softcap": float(options.softcap),
        "deterministic": bool(options.deterministic),
    }
    out: Tensor
    if packing is None:
        out, _ = flash_attn_func(q, k, v, **shared)
        return out
    packing, understated = linear_memory.made_safe(q, k, packing)
    out, _ = flash_attn_varlen_func(
        q,
        k,
        v,
        cu_seqlens_q=packing.cu_seqlens_q,
        cu_seqlens_k=packing.cu_seqlens_k,
        max_seqlen_q=max(min(packing.max_seqlen_q, q.shape[0]), 1),
        max_seqlen_k=max(min(packing.max_seqlen_k, k.shape[0]), 1),
        **shared,
    )
    outside = torch.where(understated, torch.nan, 0).to(out.dtype)
    return torch.where(reference.is_owned(len(q), packing.cu_seqlens_q, None)[:, None, None], out, outside)
