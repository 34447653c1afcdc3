"""Argument checks that the public functions share. None of them reads a GPU tensor's values."""

from collections.abc import Sequence

import torch
from torch import Tensor

from flashnorm import torch_private
from flashnorm.functional.sharding import with_whole_tensors
from flashnorm.runtime.backend import autocast_dtype, product_dtype
from flashnorm.runtime.groups import is_table_for, table_shapes
from flashnorm.spec import Norm, Rope, require_type

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def check_floating(name: str, x: Tensor) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    if x.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must have one of the dtypes {FLOAT_DTYPES}, got {x.dtype}")
    if x.layout != torch.strided or x.is_nested:
        raise TypeError(f"{name} must be an ordinary strided tensor, got a sparse or nested one")


def check_device(name: str, x: Tensor, like_name: str, like: Tensor) -> None:
    if x.device != like.device:
        raise ValueError(f"{name} must be on {like_name}'s device, {like.device}, got {x.device}")


def check_companion(name: str, x: Tensor, like_name: str, like: Tensor, *, or_fp32: bool = False) -> None:
    """`x` must share `like`'s device and dtype. With `or_fp32` it may also be fp32, or have autocast's dtype."""
    if (
        isinstance(x, Tensor)
        and x.dtype == like.dtype
        and x.device == like.device
        and x.layout == torch.strided
        and not x.is_nested
    ):
        return  # the usual case, in one step; `like` has been checked
    check_floating(name, x)
    check_device(name, x, like_name, like)
    if x.dtype != like.dtype and not (or_fp32 and x.dtype in (torch.float32, product_dtype(like))):
        expected = f"{like_name}'s dtype, {like.dtype}{', or torch.float32' if or_fp32 else ''}"
        raise TypeError(f"{name} must have {expected}, got {x.dtype}")


def checked_operand(
    name: str, x: Tensor, like_name: str, like: Tensor, *, unrounded: bool = False, or_fp32: bool = False
) -> Tensor:
    """A companion that autocast may convert. An `unrounded` one feeds a norm or a sum, and so keeps its digits."""
    if (dtype := autocast_dtype(like)) is None or like.dtype == torch.float64:
        check_companion(name, x, like_name, like, or_fp32=or_fp32)
        return x
    check_floating(name, x)
    check_device(name, x, like_name, like)
    if x.dtype == torch.float64:
        raise TypeError(f"{name} must have a dtype that autocast converts, as {like_name} has, got {x.dtype}")
    return x if x.dtype == dtype else x.to(torch.float32 if unrounded else dtype)


def check_shape(name: str, x: Tensor, allowed: Sequence[tuple[int, ...]]) -> None:
    shape = tuple(x.shape)
    for candidate in allowed:
        if len(shape) == len(candidate) and shape == candidate:
            return
    raise ValueError(f"{name} must have shape {' or '.join(str(list(s)) for s in allowed)}, got {list(shape)}")


def check_parameters(name: str, norm: Norm, like_name: str, like: Tensor, shapes: Sequence[tuple[int, ...]]) -> None:
    for field, parameter in (("weight", norm.weight), ("bias", norm.bias)):
        if parameter is not None:
            check_companion(f"{name}.{field}", parameter, like_name, like, or_fp32=True)
            check_shape(f"{name}.{field}", parameter, shapes)


def check_table(name: str, table: Tensor, x: Tensor, shape: tuple[int, ...]) -> None:
    """A scale, a shift or a gate, for activations of `shape` that are otherwise like `x`."""
    check_companion(name, table, "x", x, or_fp32=True)
    if not is_table_for(table.shape, shape):
        check_shape(name, table, table_shapes(shape))


def check_adaptation(norm: Norm, x: Tensor, shape: tuple[int, ...]) -> None:
    for name, table in (("norm.scale", norm.scale), ("norm.shift", norm.shift)):
        if table is not None:
            check_table(name, table, x, shape)


def check_gate(gate: Tensor, residual: Tensor | None, x: Tensor) -> None:
    if residual is None:
        raise ValueError("residual must be a tensor when there is a residual_gate, got None")
    check_table("residual_gate", gate, x, tuple(residual.shape))


def parameter_shapes(heads: int, head_dim: int, across_heads: bool) -> list[tuple[int, ...]]:
    return [(heads * head_dim if across_heads else head_dim,), (heads, head_dim)]


def check_head_norm(name: str, norm: Norm | None, x_name: str, x: Tensor, *, may_adapt: bool = False) -> None:
    """For `x` of shape [..., H, D]."""
    if norm is not None:
        require_type(name, norm, Norm, "a flashnorm.Norm or None")
        if norm.is_adaptive and not may_adapt:
            raise ValueError(f"{name} must have no scale or shift in attention; norm_rope takes them")
        if norm.weight is not None or norm.bias is not None:
            check_parameters(name, norm, x_name, x, parameter_shapes(x.shape[-2], x.shape[-1], norm.across_heads))


def check_has_no_heads(norm: Norm) -> None:
    if norm.across_heads:
        raise ValueError("norm.across_heads must be False in a linear layer, which has no heads, got True")


def _check_positions(name: str, rope: Rope, x_name: str, x: Tensor) -> None:
    positions, tokens, cos = rope.positions, x.shape[-3], rope.cos
    batches = [1, x.shape[0]] if x.dim() == 4 and not isinstance(positions, Tensor) else [1]
    rows = cos.shape[-2] if cos.dim() > 1 else 0
    check_shape(f"{name}.cos", cos, [(rows, cos.shape[-1]), *[(batch, rows, cos.shape[-1]) for batch in batches]])
    if not isinstance(positions, Tensor):
        if positions is not None and positions + tokens > rows:
            room = f"leave {x_name}'s {tokens} tokens within the table's {rows} rows"
            raise ValueError(f"{name}.positions must {room}, got {positions}")
        return
    check_device(f"{name}.positions", positions, x_name, x)
    check_shape(f"{name}.positions", positions, [(tokens,), (1, tokens), *[(x.shape[0], tokens)] * (x.dim() == 4)])
    if (rows == 0 and positions.numel() > 0) or (
        is_readable(positions) and ((positions < 0) | (positions >= rows)).any()
    ):
        raise ValueError(f"{name}.positions must be at least 0 and under the table's {rows} rows")


def is_readable(x: Tensor) -> bool:
    """On a GPU, reading the values would cost a sync; a traced tensor has none."""
    return x.is_cpu and not torch.compiler.is_compiling() and type(x) is Tensor and torch_private.has_storage(x)


def check_tables(name: str, rope: Rope, x_name: str, x: Tensor) -> None:
    """But for their rows."""
    require_type(name, rope, Rope, "a flashnorm.Rope or None")
    check_companion(f"{name}.cos", rope.cos, x_name, x, or_fp32=True)
    check_companion(f"{name}.sin", rope.sin, x_name, x, or_fp32=True)
    columns = rope.cos.shape[-1] if rope.cos.dim() > 0 else 0
    if columns == 0 or 2 * rope.half > x.shape[-1] or (rope.per_channel and columns % 2):
        count, each = (2, "two") if rope.per_channel else (1, "one")
        expected = (
            f"{count} to {x.shape[-1] // 2 * count} columns, {each} for each pair of {x_name}'s channels that turns"
        )
        raise ValueError(f"{name}.cos must have {expected}, got shape {list(rope.cos.shape)}")


def checked_rope(name: str, rope: Rope | None, x_name: str, x: Tensor) -> Rope | None:
    """For `x` of shape [B, S, H, D] or [T, H, D]. The result has a row for each token."""
    if rope is None:
        return None
    check_tables(name, rope, x_name, x)
    if rope.positions is None:
        own = (x.shape[-3], rope.cos.shape[-1])
        check_shape(f"{name}.cos", rope.cos, [own, (1, *own), *[(x.shape[0], *own)] * (x.dim() == 4)])
    else:
        _check_positions(name, rope, x_name, x)
        rope = with_whole_tensors(rope)
    return rope.for_tokens(x.shape[-3])
