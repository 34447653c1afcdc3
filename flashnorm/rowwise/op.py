"""The row-wise operators and their derivatives."""

from collections.abc import Collection

import torch
from torch import Tensor

from flashnorm import reference
from flashnorm.rowwise import plan
from flashnorm.rowwise.call import BackwardCall, Call, GateCall, GateGradients, Gradients, JoinCall, Results
from flashnorm.runtime import autograd, groups
from flashnorm.runtime.operator import Operator
from flashnorm.runtime.schema import NormFields, RopeFields
from flashnorm.runtime.views import Shape, shapes_like
from flashnorm.spec import Norm, Rope

backward = Operator(
    "norm_rope_backward",
    BackwardCall,
    Gradients,
    shapes=lambda call: shapes_like(call.forward.x, call.forward.norm.weight, call.forward.norm.bias),
    planner=plan.plan_backward,
)


def _gradients(restore: autograd.Restore, upstream: Results, wanted: Collection[str]) -> autograd.Gradients:
    call, _ = restore()
    gradients: dict[str, Tensor] = backward(BackwardCall(upstream.out, call))._asdict()
    if "residual" in wanted:
        gradients["residual"] = reference.owned_rows(upstream.out, call.cu_seqlens, call.seqused)
    return gradients


_KEPT = autograd.Kept(("x", "norm_weight", "norm_bias", "rope_cos", "rope_sin", "cu_seqlens", "seqused"))

forward = Operator(
    "norm_rope",
    Call,
    Results,
    shapes=lambda call: [Shape(tuple(call.x.shape), call.dtype or call.x.dtype)],
    planner=plan.plan_forward,
    derivative=autograd.Derivative(
        lambda call: _KEPT, _gradients, backward, lambda call, results: BackwardCall(results.out, call)
    ),
)


def _join_gradients(restore: autograd.Restore, upstream: Results, wanted: Collection[str]) -> autograd.Gradients:
    call, gradients = restore()[0], dict[str, Tensor]()
    pieces = upstream.out.split([call.first.x.shape[1], call.second.x.shape[1]], 1)
    for stream, piece in zip(("first", "second"), pieces, strict=True):
        found = backward(BackwardCall(piece, getattr(call, stream)))
        gradients |= {f"{stream}_{name}": gradient for name, gradient in found._asdict().items()}
    return gradients


def _joined_shape(call: JoinCall) -> list[Shape]:
    batch, tokens, *rest = call.first.x.shape
    return [Shape((batch, tokens + call.second.x.shape[1], *rest), call.first.x.dtype)]


join = Operator(
    "norm_rope_join",
    JoinCall,
    Results,
    shapes=_joined_shape,
    planner=plan.plan_join,
    derivative=autograd.Derivative(lambda call: autograd.Kept(), _join_gradients, backward, lambda call, results: None),
)

gate_backward = Operator(
    "residual_gate_backward",
    GateCall,
    GateGradients,
    shapes=lambda call: shapes_like(call.branch, call.gate),
    planner=plan.plan_gate,
)


def normalise_rows(x: Tensor, norm: Norm, dtype: torch.dtype | None = None) -> Tensor:
    """Over the last dimension. The norm may be adaptive."""
    out: Tensor = forward(Call(x, groups.norm_fields(norm), by_groups=True, dtype=dtype)).out
    return out


def norm_rope(
    x: Tensor,
    norm: Norm | None,
    rope: Rope | None,
    cu_seqlens: Tensor | None = None,
    seqused: Tensor | None = None,
    residual: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    steps = NormFields.of(norm), RopeFields.of(rope, norm)
    out: Tensor = forward(Call(x, *steps, cu_seqlens, residual, seqused, dtype=dtype)).out
    return out
