"""The operator and its derivative."""

from collections.abc import Collection, Set
from typing import Any

from flashnorm.attention import op as attention
from flashnorm.attention.plan import saved_shape
from flashnorm.gemm import op as gemm
from flashnorm.gemm.call import GradientCall, with_rounded, with_width
from flashnorm.gemm.parameter_gradients import as_matrix, bias_dtype, kept_parameters, parameter_gradients
from flashnorm.projected import plan
from flashnorm.projected.call import BackwardCall, Call, Gradients, Results
from flashnorm.runtime import autograd
from flashnorm.runtime.operator import Operator
from flashnorm.runtime.views import Shape

_ATTENTION_TENSORS = [f"attention_{attention.forward.arguments.names[i]}" for i in attention.forward.arguments.tensors]
_KEPT = autograd.Kept((*_ATTENTION_TENSORS, *kept_parameters("last"), *gemm.NORM), Results._fields[2:])


def _gradient_shapes(call: BackwardCall) -> list[Shape | None]:
    layers = [call.last.layer]
    return [
        *attention.gradient_shapes(call.attention),
        gemm.biases_shape(layers, call.bias_dtype),
        gemm.low_rank_shape(call.attended, layers, call.attended.dtype),
        gemm.rounded_upstream_shape(call.last, call.attended.dtype),
    ]


backward = Operator(
    "projected_attention_backward",
    BackwardCall,
    Gradients,
    shapes=_gradient_shapes,
    planner=plan.plan_backward,
    flops=lambda call: attention.backward_flops(call.attention) + gemm.flops(call.attended, [call.last.layer]),
)


def _shapes(call: Call) -> list[Shape | None]:
    residual, dtype, keeps = call.residual, call.attention.q.dtype, call.for_backward
    taps = keeps and residual.dtype != dtype and not call.norm.present
    return [
        Shape.like(residual),
        Shape(tuple(residual.shape), dtype, hollow=True) if taps else None,
        Shape(with_width(residual, call.last.weight.shape[1]), dtype) if keeps else None,
        saved_shape(call.attending) if keeps else None,
        gemm.result_shape(residual, call.last, dtype, keeps and call.norm.present),
        gemm.low_rank_shape(residual, [call.last], dtype),
        gemm.rounded_shape([call.last], dtype, keeps),
    ]


def _backward_call(call: Call, results: Results, upstream: Any, wanted: Collection[str]) -> BackwardCall:
    (layer,), sums = with_rounded([call.last], results.rounded), bias_dtype({"last": call.last}, wanted)
    return BackwardCall(results.attended, results.saved, call.attending, gemm.term(upstream, layer), call.gate, sums)


def _gradients(restore: autograd.Restore, upstreams: Results, wanted: Set[str]) -> autograd.Gradients:
    call, results = restore()
    gradients, found = {"residual": upstreams.out}, None
    upstream = upstreams.out if upstreams.tap is None else upstreams.tap
    if call.norm.present:
        through = gemm.input_gradient(GradientCall(results.prenorm, call.norm, call.gate, upstream=upstream))
        upstream, gradients["norm_weight"], gradients["norm_bias"] = through[:3]
    upstream = as_matrix(upstream)
    if "last_lora_a" in wanted or not wanted.isdisjoint(_ATTENTION_TENSORS):
        found = backward(_backward_call(call, results, upstream, wanted))
        gradients |= {f"attention_{name}": gradient for name, gradient in found._asdict().items()}
    upstream = gemm.as_multiplied(upstream, found, results.attended.dtype)
    layers, given = {"last": call.last}, (results.attended, results.low_rank, found, wanted)
    return gradients | parameter_gradients(layers, {"last": upstream}, *given)


def _expected_backward(call: Call, results: Results) -> BackwardCall | None:
    if not call.for_backward:
        return None
    upstream = results.attended.as_strided(results.out.shape, results.out.strides)  # in the products' dtype
    return _backward_call(call, results, upstream.as_matrix(), gemm.likely_wanted({"last": call.last}))


forward = Operator(
    "projected_attention",
    Call,
    Results,
    shapes=_shapes,
    planner=plan.plan_forward,
    derivative=autograd.Derivative(
        lambda call: _KEPT, _gradients, backward, _expected_backward, private_results=Results._fields[2:]
    ),
    flops=lambda call: attention.forward_flops(call.attention) + gemm.flops(call.residual, [call.last]),
)
