"""The attention functions' argument checks."""

import torch
from torch import Tensor

from flashnorm import reference
from flashnorm.runtime import checks
from flashnorm.spec import AttentionOptions, Packing, as_bool, require_finite, require_integer, require_type

ACTIVATIONS = ("softmax", *reference.ACTIVATIONS)


def check_scalar_options(options: AttentionOptions) -> None:
    if options.softmax_scale is not None:
        require_finite("softmax_scale", options.softmax_scale)
    require_finite("softcap", options.softcap, non_negative=True)
    as_bool("causal", options.causal)
    as_bool("deterministic", options.deterministic)
    as_bool("inner_residual", options.inner_residual)
    as_bool("outer_residual", options.outer_residual)
    if options.activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {ACTIVATIONS}, got {options.activation!r}")
    require_type("window_size", options.window_size, (tuple, list), "a pair (left, right)")
    if len(options.window_size) != 2:
        raise ValueError(f"window_size must be a pair (left, right), got {options.window_size}")
    for side in options.window_size:
        if side is not None:
            require_integer("each side of window_size", side, -1, "an int or None")


def check_attention(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, packing: Packing | None) -> None:
    checks.check_companion("k", k, "q", q)
    checks.check_companion("v", v, "q", q)
    _check_shapes(q, k, v, packed=packing is not None)
    check_scalar_options(options)
    checks.check_head_norm("q_norm", options.q_norm, "q", q)
    checks.check_head_norm("k_norm", options.k_norm, "k", k)
    checks.check_head_norm("v_norm", options.v_norm, "v", v)
    checks.check_head_norm("out_norm", options.out_norm, "q", q)
    checks.check_rope("q_rope", options.q_rope, "q", q)
    checks.check_rope("k_rope", options.k_rope, "k", k)
    if packing is not None:
        _check_side("q", packing.cu_seqlens_q, packing.max_seqlen_q, q)
        _check_side("k", packing.cu_seqlens_k, packing.max_seqlen_k, k)
        checks.check_shape("cu_seqlens_k", packing.cu_seqlens_k, [tuple(packing.cu_seqlens_q.shape)])


def _check_shapes(q: Tensor, k: Tensor, v: Tensor, packed: bool) -> None:
    rank, layout = (3, "[T, H, D]") if packed else (4, "[B, S, H, D]")
    for name, shape in (("q", q.shape), ("k", k.shape)):
        if len(shape) != rank or shape[-1] == 0 or shape[-2] == 0:
            raise ValueError(f"{name} must have shape {layout} with H and D at least 1, got {list(shape)}")
    checks.check_shape("k", k, [(*q.shape[:-3], k.shape[-3], k.shape[-2], q.shape[-1])])
    checks.check_shape("v", v, [tuple(k.shape)])
    if q.shape[-2] % k.shape[-2] != 0:
        raise ValueError(f"k's number of heads must divide q's {q.shape[-2]}, got {k.shape[-2]}")


def _check_side(side: str, cu_seqlens: Tensor, max_seqlen: int, x: Tensor) -> None:
    name = f"cu_seqlens_{side}"
    require_type(name, cu_seqlens, Tensor, "a tensor")
    if cu_seqlens.dtype != torch.int32:
        raise TypeError(f"{name} must have dtype torch.int32, got {cu_seqlens.dtype}")
    checks.check_device(name, cu_seqlens, side, x)
    if cu_seqlens.dim() != 1 or cu_seqlens.shape[0] == 0:
        raise ValueError(f"{name} must have shape [B + 1], got {list(cu_seqlens.shape)}")
    require_integer(f"max_seqlen_{side}", max_seqlen, 0)
    # On a GPU, reading the values would cost a sync; a traced tensor has none.
    if cu_seqlens.is_cpu and not torch.compiler.is_compiling() and type(cu_seqlens) is Tensor:
        lengths = cu_seqlens.diff()
        if cu_seqlens[0] < 0 or cu_seqlens[-1] > x.shape[0] or (lengths < 0).any():
            raise ValueError(f"{name} must rise from 0 to at most {side}'s {x.shape[0]} rows, got {cu_seqlens}")
        if (lengths > max_seqlen).any():
            longest = int(lengths.max())
            raise ValueError(f"max_seqlen_{side} must be at least the longest length, {longest}, got {max_seqlen}")
