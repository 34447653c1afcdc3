"""A norm and a rotation as an operator, and its derivative."""

from collections.abc import Collection

from torch import Tensor

from flashnorm import reference
from flashnorm.rowwise import plan
from flashnorm.rowwise.call import BackwardCall, Call, Gradients, Results
from flashnorm.runtime import autograd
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
    shapes=lambda call: [Shape.like(call.x)],
    planner=plan.plan_forward,
    derivative=autograd.Derivative(
        lambda call: _KEPT, _gradients, backward, lambda call, results: BackwardCall(results.out, call)
    ),
)


def norm_rope(
    x: Tensor,
    norm: Norm | None,
    rope: Rope | None,
    cu_seqlens: Tensor | None = None,
    seqused: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    out: Tensor = forward(Call(x, NormFields.of(norm), RopeFields.of(rope, norm), cu_seqlens, residual, seqused)).out
    return out
