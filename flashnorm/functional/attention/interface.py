"""The public attention functions."""

from typing import Any

from torch import SymInt, Tensor

from flashnorm import reference
from flashnorm.attention import limits
from flashnorm.functional.arguments import check_floating
from flashnorm.functional.attention import autocast, clearance, composed, sharded
from flashnorm.functional.attention.arguments import checked_options
from flashnorm.functional.sharding import mesh_of
from flashnorm.fusion import calls
from flashnorm.fusion.replay import replayed
from flashnorm.runtime import trust
from flashnorm.runtime.backend import choose_route, product_dtype, public, substitute, without_autocast
from flashnorm.runtime.plan import note_unfused
from flashnorm.spec import AttentionOptions, Norm, Packing, Rope


@public
def flashnorm_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int | None, int | None] = (None, None),
    softcap: float = 0.0,
    deterministic: bool = False,
    q_norm: Norm | None = None,
    k_norm: Norm | None = None,
    v_norm: Norm | None = None,
    out_norm: Norm | None = None,
    q_rope: Rope | None = None,
    k_rope: Rope | None = None,
    activation: str = "softmax",
    inner_residual: bool = False,
    outer_residual: bool = False,
    learnable_sink: Tensor | None = None,
    return_lse: bool = False,
    dropout_p: float = 0.0,
    attn_bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
) -> Any:
    """Attention with its norms. `q` and the result are [B, Sq, H, D]; `k` and `v` are [B, Sk, Hkv, D].

        q1 = q_rope(q_norm(q));  k1 = k_rope(k_norm(k));  v1 = v_norm(v)
        s  = softmax_scale * q1 @ k1.T          # the default scale is D ** -0.5
        s  = softcap * tanh(s / softcap)        # if softcap > 0
        s  = s + attn_bias - alibi_slopes * |i + Sk - Sq - j|
        o  = dropout(activation(s)) @ v1        # over the visible keys
        o  = out_norm(o + q1) + q               # q1 with inner_residual, q with outer_residual

    Masks align to the bottom right, and `window_size` is (left, right) with both ends visible. `v` and the result
    may have another head size. `learnable_sink` is one more score for each head, whose key has no value. With
    `return_lse`, the result is the output and the fp32 LSE of [B, H, Sq]. `attn_bias` broadcasts to [B, H, Sq, Sk],
    and hides a key where it is -inf or False. `alibi_slopes` is fp32, [H] or [B, H].
    """
    options = AttentionOptions(
        softmax_scale, causal, window_size, softcap, deterministic,
        q_norm, k_norm, v_norm, out_norm, q_rope, k_rope,
        activation, inner_residual, outer_residual,
        False, learnable_sink, return_lse, dropout_p, attn_bias, alibi_slopes,
    )  # fmt: skip
    return attend(q, k, v, options, None)


@public
def flashnorm_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int | None, int | None] = (None, None),
    softcap: float = 0.0,
    deterministic: bool = False,
    q_norm: Norm | None = None,
    k_norm: Norm | None = None,
    v_norm: Norm | None = None,
    out_norm: Norm | None = None,
    q_rope: Rope | None = None,
    k_rope: Rope | None = None,
    activation: str = "softmax",
    inner_residual: bool = False,
    outer_residual: bool = False,
    learnable_sink: Tensor | None = None,
    return_lse: bool = False,
    dropout_p: float = 0.0,
    attn_bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
) -> Any:
    """`flashnorm_attn_func` on a packed batch. `q` and the result are [Tq, H, D]; `k` and `v` are [Tk, Hkv, D].

    Sequence b owns rows `cu_seqlens[b]` up to `cu_seqlens[b + 1]`, given in int32 on the same device, or the
    first `seqused[b]` of them. Other rows reach nothing, and their output and gradients are 0. The LSE is [H, Tq].
    `attn_bias` broadcasts to [B, H, max_seqlen_q, max_seqlen_k], with positions counted from each sequence's start.
    """
    options = AttentionOptions(
        softmax_scale, causal, window_size, softcap, deterministic,
        q_norm, k_norm, v_norm, out_norm, q_rope, k_rope,
        activation, inner_residual, outer_residual,
        False, learnable_sink, return_lse, dropout_p, attn_bias, alibi_slopes,
    )  # fmt: skip
    return attend(
        q, k, v, options, Packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q, seqused_k)
    )


@replayed
def attend(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, packing: Packing | None) -> Any:
    check_floating("q", q)
    q, k, v = autocast.checked_inputs(q, k, v, options)
    options = checked_options(q, k, v, options, packing)
    if packing is not None:
        packing = packing._replace(
            max_seqlen_q=_as_int(packing.max_seqlen_q), max_seqlen_k=_as_int(packing.max_seqlen_k)
        )
    steps = options.q_norm, options.k_norm, options.v_norm, options.out_norm, options.q_rope, options.k_rope
    if (
        mesh := mesh_of((q, k, v, options.learnable_sink, options.attn_bias, options.alibi_slopes), *steps)
    ) is not None:
        return sharded.attend(_attend, mesh, q, k, v, options, packing)
    return _attend(q, k, v, options, packing)


def _as_int(length: int) -> int:
    """NumPy's integers would overflow in products of lengths. A symbolic one stays symbolic."""
    return length if isinstance(length, (int, SymInt)) else int(length)


def _attend(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, packing: Packing | None) -> Any:
    dtype = product_dtype(q)
    route = choose_route(q, lambda: limits.obstacle(q, k, v, options), dtype)
    if substitute.value is not None:
        return substitute.value.attention(q, k, v, options, packing)
    if not q.dtype == k.dtype == v.dtype == dtype:
        takes_passes = route != "reference" and limits.takes_passes(q, k, v, options)
        return autocast.attend_unrounded(_attend, (q, k, v), options, packing, dtype, takes_passes)
    if route == "fused" and clearance.is_trusted(q, k, v, options, packing):
        return calls.attend(q, k, v, options, packing)
    with without_autocast(q):
        if route == "fused":
            note_unfused("row-wise", trust.SWITCHED_OFF)
        if route != "reference":
            return composed.attention(q, k, v, options, packing)
        return reference.attention(q, k, v, options, packing, composed.reference_core)
