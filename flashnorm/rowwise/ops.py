"""A norm and a rotation as one operator, with autograd and fake implementations."""

import math
import operator
from typing import Any

from torch import Tensor
from torch.autograd import forward_ad

from flashnorm import reference
from flashnorm.rowwise import launch
from flashnorm.rowwise.variant import MAX_ROWS, Layout
from flashnorm.runtime import gpu, trust
from flashnorm.runtime.library import Operator
from flashnorm.runtime.routes import runs_while_tracing
from flashnorm.spec import Norm, NormCode, Rope, RopeCode

# The fields of launch.Call
_CALL = (
    "Tensor x, Tensor? cu_seqlens, Tensor? weight, Tensor? bias, Tensor? cos, Tensor? sin, "
    "int norm, int rope, float eps, float weight_offset"
)
_TENSORS = 6


def _backward_fake(upstream: Tensor, residual: Tensor | None, *fields: Any) -> list[Tensor]:
    call = launch.Call(*fields)
    return [tensor.new_empty(tensor.shape) for tensor in (call.x, *call.parameters)]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1 : 1 + _TENSORS])
    ctx.scalars = inputs[1 + _TENSORS :]


def _differentiate(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    call = launch.Call(*ctx.saved_tensors, *ctx.scalars)
    gradients = iter(backward_op(upstream, None, *call))
    dx, dweight, dbias = (None if x is None else next(gradients) for x in (call.x, call.weight, call.bias))
    dresidual = reference.owned_rows(upstream, call.cu_seqlens) if ctx.needs_input_grad[0] else None
    return dresidual, dx, None, dweight, dbias, None, None, *[None] * len(ctx.scalars)


forward_op = Operator(
    f"norm_rope(Tensor? residual, {_CALL}) -> Tensor",
    lambda residual, *fields: launch.forward(launch.Call(*fields), residual),
    lambda residual, x, *fields: x.new_empty(x.shape),
    derivative=(_setup_context, _differentiate),
)
backward_op = Operator(
    f"norm_rope_backward(Tensor upstream, Tensor? residual, {_CALL}) -> Tensor[]",
    lambda upstream, residual, *fields: launch.backward(launch.Call(*fields), upstream, residual),
    _backward_fake,
)


@runs_while_tracing
def _fits(spanned_heads: int, head_dim: int, half: int, interleaved: bool) -> bool:
    return Layout.of(spanned_heads, head_dim, half, interleaved) is not None


def common_obstacle(x: Tensor, row_dimensions: int = 2) -> str | None:
    """Why no kernel at all can take `x`, or None. A token is its last `row_dimensions`."""
    if (reason := gpu.unsupported(x.device.index)) is not None:
        return reason
    if not trust.allows(x.device.index, trust.ROWWISE):
        return "the row-wise kernels failed `python -m flashnorm verify` on this GPU"
    if forward_ad._current_level >= 0:
        # An operator would drop the tangents without a word.
        return "the kernels have no forward-mode derivative"
    if x.numel() > MAX_ROWS * math.prod(x.shape[-row_dimensions:]):
        return f"the kernels take up to {MAX_ROWS} tokens"
    return None


def width_obstacle(x: Tensor, norm: Norm | None, rope: Rope | None) -> str | None:
    """Why a pass of its own cannot take this norm and rotation, or None if it can."""
    if x.shape[-1] % 8 != 0:
        return "the norm kernels take head sizes that are multiples of 8"
    spanned = operator.index(x.shape[-2]) if norm is not None and norm.across_heads else 1
    half = 0 if rope is None else operator.index(rope.cos.shape[-1])
    if not _fits(spanned, operator.index(x.shape[-1]), half, rope is not None and rope.interleaved):
        return "a norm or rotation takes up to 16384 channels, and across heads up to 1024 in each"
    return None


def norm_rope(
    x: Tensor, norm: Norm | None, rope: Rope | None, cu_seqlens: Tensor | None = None, residual: Tensor | None = None
) -> Tensor:
    """Over [..., H, D], plus `residual`, with 0 in the packed rows that belong to no sequence."""
    parameters = (None, None) if norm is None else (norm.weight, norm.bias)
    tables = (None, None) if rope is None else rope.tables()
    scalars = (0.0, 0.0) if norm is None else (float(norm.eps), float(norm.weight_offset))
    out: Tensor = forward_op(
        residual, x, cu_seqlens, *parameters, *tables, NormCode.of(norm), RopeCode.of(rope, norm), *scalars
    )
    return out
