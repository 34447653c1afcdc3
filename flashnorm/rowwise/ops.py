"""The norm across heads as an operator, with autograd and fake implementations."""

from typing import Any

from torch import Tensor

from flashnorm import reference
from flashnorm.rowwise import launch
from flashnorm.runtime.library import Operator
from flashnorm.spec import Norm

# The fields of launch.Call
_CALL = "Tensor x, Tensor? cu_seqlens, Tensor? weight, Tensor? bias, bool centred, float eps, float weight_offset"


def _backward_fake(upstream: Tensor, *fields: Any) -> list[Tensor]:
    call = launch.Call(*fields)
    return [tensor.new_empty(tensor.shape) for tensor in (call.x, *call.parameters)]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:5])
    ctx.scalars = inputs[5:]


def _differentiate(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    call = launch.Call(*ctx.saved_tensors, *ctx.scalars)
    gradients = iter(backward_op(upstream, *call))
    dx, dweight, dbias = (None if x is None else next(gradients) for x in (call.x, call.weight, call.bias))
    dresidual = reference.owned_rows(upstream, call.cu_seqlens) if ctx.needs_input_grad[0] else None
    return dresidual, dx, None, dweight, dbias, None, None, None


forward_op = Operator(
    f"norm_across_heads(Tensor? residual, {_CALL}) -> Tensor",
    lambda residual, *fields: launch.forward(launch.Call(*fields), residual),
    lambda residual, x, *fields: x.new_empty(x.shape),
    derivative=(_setup_context, _differentiate),
)
backward_op = Operator(
    f"norm_across_heads_backward(Tensor upstream, {_CALL}) -> Tensor[]",
    lambda upstream, *fields: launch.backward(launch.Call(*fields), upstream),
    _backward_fake,
)


def norm_across_heads(x: Tensor, norm: Norm, residual: Tensor | None, cu_seqlens: Tensor | None) -> Tensor:
    """`norm(x) + residual` over [..., H, D], with 0 in the packed rows that belong to no sequence."""
    scalars = (norm.kind == "layer", float(norm.eps), float(norm.weight_offset))
    out: Tensor = forward_op(residual, x, cu_seqlens, norm.weight, norm.bias, *scalars)
    return out
