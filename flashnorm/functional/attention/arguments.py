"""The attention functions' argument checks."""

import torch
from torch import Tensor

from flashnorm import reference
from flashnorm.functional import arguments as checks
from flashnorm.spec import (
    AttentionOptions,
    Packing,
    as_bool,
    require_finite,
    require_integer,
    require_rate,
    require_type,
)

ACTIVATIONS = ("softmax", *reference.ACTIVATIONS)


def check_scalar_options(options: AttentionOptions) -> None:
    if options.softmax_scale is not None:
        require_finite("softmax_scale", options.softmax_scale)
    require_finite("softcap", options.softcap, non_negative=True)
    as_bool("causal", options.causal)
    as_bool("deterministic", options.deterministic)
    as_bool("inner_residual", options.inner_residual)
    as_bool("outer_residual", options.outer_residual)
    as_bool("return_lse", options.return_lse)
    require_rate("dropout_p", options.dropout_p)
    if options.activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {ACTIVATIONS}, got {options.activation!r}")
    if options.activation != "softmax" and (options.return_lse or options.learnable_sink is not None):
        name = "return_lse" if options.return_lse else "learnable_sink"
        raise ValueError(f'{name} needs activation="softmax", got {options.activation!r}')
    require_type("window_size", options.window_size, (tuple, list), "a pair (left, right)")
    if len(options.window_size) != 2:
        raise ValueError(f"window_size must be a pair (left, right), got {options.window_size}")
    for side in options.window_size:
        if side is not None:
            require_integer("each side of window_size", side, -1, "an int or None")


def check_sinks(sinks: Tensor | None, q: Tensor) -> None:
    if sinks is not None:
        checks.check_companion("learnable_sink", sinks, "q", q, or_fp32=True)
        checks.check_shape("learnable_sink", sinks, [(q.shape[-2],)])


def checked_options(
    q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, packing: Packing | None
) -> AttentionOptions:
    """In the result, RoPE's tables have a row for each token."""
    _check_shapes(q, k, v, packed=packing is not None)
    check_scalar_options(options)
    checks.check_head_norm("q_norm", options.q_norm, "q", q)
    checks.check_head_norm("k_norm", options.k_norm, "k", k)
    checks.check_head_norm("v_norm", options.v_norm, "v", v)
    if options.out_norm is not None:
        out = q if v.shape[-1] == q.shape[-1] else q[..., :1].expand(*q.shape[:-1], v.shape[-1])
        checks.check_head_norm("out_norm", options.out_norm, "q", out)
    if (options.inner_residual or options.outer_residual) and v.shape[-1] != q.shape[-1]:
        raise ValueError(f"with a residual, v must have q's head size, {q.shape[-1]}, got {v.shape[-1]}")
    check_sinks(options.learnable_sink, q)
    if packing is not None:
        _check_side("q", packing.cu_seqlens_q, packing.seqused_q, packing.max_seqlen_q, q)
        _check_side("k", packing.cu_seqlens_k, packing.seqused_k, packing.max_seqlen_k, k)
        checks.check_shape("cu_seqlens_k", packing.cu_seqlens_k, [tuple(packing.cu_seqlens_q.shape)])
    if options.is_biased:
        _check_biases(q, k, options, packing)
    q_rope = checks.checked_rope("q_rope", options.q_rope, "q", q)
    k_rope = checks.checked_rope("k_rope", options.k_rope, "k", k)
    unchanged = q_rope is options.q_rope and k_rope is options.k_rope
    return options if unchanged else options._replace(q_rope=q_rope, k_rope=k_rope)


def _check_shapes(q: Tensor, k: Tensor, v: Tensor, packed: bool) -> None:
    rank, layout = (3, "[T, H, D]") if packed else (4, "[B, S, H, D]")
    for name, shape in (("q", q.shape), ("k", k.shape), ("v", v.shape)):
        if len(shape) != rank or shape[-1] == 0 or shape[-2] == 0:
            raise ValueError(f"{name} must have shape {layout} with H and D at least 1, got {list(shape)}")
    checks.check_shape("k", k, [(*q.shape[:-3], k.shape[-3], k.shape[-2], q.shape[-1])])
    checks.check_shape("v", v, [(*k.shape[:-1], v.shape[-1])])
    if q.shape[-2] % k.shape[-2] != 0:
        raise ValueError(f"k's number of heads must divide q's {q.shape[-2]}, got {k.shape[-2]}")


def _check_biases(q: Tensor, k: Tensor, options: AttentionOptions, packing: Packing | None) -> None:
    if packing is None:
        full = q.shape[0], q.shape[2], q.shape[1], k.shape[1]
    else:
        full = packing.cu_seqlens_q.shape[0] - 1, q.shape[1], packing.max_seqlen_q, packing.max_seqlen_k
    if (bias := options.attn_bias) is not None:
        if isinstance(bias, Tensor) and bias.dtype == torch.bool and bias.layout == torch.strided:
            checks.check_device("attn_bias", bias, "q", q)
        else:
            checks.check_companion("attn_bias", bias, "q", q, or_fp32=True)
        sizes = zip(bias.shape[::-1], full[::-1], strict=False)
        if bias.dim() > 4 or any([own != size and own != 1 for own, size in sizes]):  # noqa: PLR1714
            raise ValueError(f"attn_bias must broadcast to [B, H, Sq, Sk], {list(full)}, got {list(bias.shape)}")
    if (slopes := options.alibi_slopes) is not None:
        checks.check_floating("alibi_slopes", slopes)
        if slopes.dtype not in (torch.float32, torch.promote_types(q.dtype, torch.float32)):
            raise TypeError(f"alibi_slopes must have dtype torch.float32, got {slopes.dtype}")
        checks.check_device("alibi_slopes", slopes, "q", q)
        checks.check_shape("alibi_slopes", slopes, [full[1:2], full[:2]])


def check_int32(name: str, lengths: Tensor, side: str, x: Tensor) -> None:
    require_type(name, lengths, Tensor, "a tensor")
    if lengths.dtype != torch.int32:
        raise TypeError(f"{name} must have dtype torch.int32, got {lengths.dtype}")
    checks.check_device(name, lengths, side, x)


def _check_side(side: str, cu_seqlens: Tensor, seqused: Tensor | None, max_seqlen: int, x: Tensor) -> None:
    name = f"cu_seqlens_{side}"
    check_int32(name, cu_seqlens, side, x)
    if cu_seqlens.dim() != 1 or cu_seqlens.shape[0] == 0:
        raise ValueError(f"{name} must have shape [B + 1], got {list(cu_seqlens.shape)}")
    if seqused is not None:
        check_int32(f"seqused_{side}", seqused, side, x)
        checks.check_shape(f"seqused_{side}", seqused, [(cu_seqlens.shape[0] - 1,)])
    require_integer(f"max_seqlen_{side}", max_seqlen, 0)
    if checks.is_readable(cu_seqlens):
        lengths = cu_seqlens.diff()
        if cu_seqlens[0] < 0 or cu_seqlens[-1] > x.shape[0] or (lengths < 0).any():
            raise ValueError(f"{name} must rise from 0 to at most {side}'s {x.shape[0]} rows, got {cu_seqlens}")
        if seqused is not None and ((seqused < 0) | (seqused > lengths)).any():
            raise ValueError(f"seqused_{side} must lie between 0 and the lengths, {lengths}, got {seqused}")
        if ((used := lengths if seqused is None else seqused) > max_seqlen).any():
            raise ValueError(
                f"max_seqlen_{side} must be at least the longest length, {int(used.max())}, got {max_seqlen}"
            )
