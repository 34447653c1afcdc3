"""The MLP's operator and its derivative."""

from collections.abc import Collection, Set
from typing import Any

from flashnorm.gemm import op as gemm
from flashnorm.gemm.call import GradientCall as NormGradientCall
from flashnorm.gemm.call import opened_in, with_rounded
from flashnorm.gemm.parameter_gradients import bias_dtype, kept_parameters, parameter_gradients, reads_input
from flashnorm.mlp import plan
from flashnorm.mlp.call import OPENING, Call, GradientCall, Gradients, Results
from flashnorm.rowwise.call import GateCall
from flashnorm.rowwise.op import gate_backward
from flashnorm.runtime import autograd
from flashnorm.runtime.operator import Operator
from flashnorm.runtime.views import Shape, shapes_like


def _gradient_shapes(call: GradientCall) -> list[Shape | None]:
    like, layers = call.first_kept, [call.last.layer]
    return [
        *shapes_like(like, call.second_kept, like if call.rebuilds_hidden else None),
        gemm.biases_shape(layers, call.bias_dtype),
        gemm.low_rank_shape(like, layers, like.dtype),
        gemm.rounded_upstream_shape(call.last, like.dtype),
    ]


activation_gradient = Operator(
    "norm_mlp_backward",
    GradientCall,
    Gradients,
    shapes=_gradient_shapes,
    planner=plan.plan_gradient,
    flops=lambda call: gemm.flops(call.first_kept, [call.last.layer]),
)


def _shapes(call: Call) -> list[Shape | None]:
    x, dtype, residual = call.x, call.dtype, call.x if call.adds_x else call.residual
    hidden = gemm.result_shape(x, call.first, dtype, call.for_backward)
    statistics, *opened = gemm.opened_shapes(call.opening)
    return [
        gemm.result_shape(x, call.last, dtype if residual is None else residual.dtype),
        gemm.result_shape(x, call.last, dtype, call.for_backward and call.out_norm.present),
        gemm.low_rank_shape(x, [call.last], dtype),
        gemm.rounded_shape([call.last], dtype, call.for_backward),
        gemm.result_shape(x, call.last, dtype, call.for_backward and call.residual_gate is not None),
        *((None, hidden, hidden) if call.is_gated else (hidden, hidden, None)),
        statistics if call.ready.statistics is None else None,
        *opened,
    ]


def _kept(call: Call) -> autograd.Kept:
    arguments = (
        *gemm.kept_for_opening(call, OPENING),
        *kept_parameters("last"),
        "out_norm_weight",
        "out_norm_bias",
        "residual_gate",
        "ready_statistics",
    )
    return autograd.Kept(arguments, Results._fields[1:])


def _backward_call(call: Call, results: Results, upstream: Any, wanted: Collection[str]) -> GradientCall:
    last, (layer,) = {"last": call.last}, with_rounded([call.last], results.last_rounded)
    rebuilds, term = call.is_gated and reads_input(last, wanted), gemm.term(upstream, layer)
    kept = results.first_kept, results.second_kept
    return GradientCall(*kept, term, call.activation, call.gate, rebuilds, bias_dtype(last, wanted))


def _gradients(restore: autograd.Restore, upstreams: Results, wanted: Set[str]) -> autograd.Gradients:
    """Each tensor as wide as the hidden layer is freed as soon as it can be."""
    call, results = restore()
    gradients, upstream, opened, last_low_rank = {}, upstreams.out, opened_in(results), results.last_low_rank
    if call.ready.statistics is not None:
        opened = opened._replace(statistics=call.ready.statistics)
    residual = upstream
    if call.out_norm.present:
        found = gemm.input_gradient(NormGradientCall(results.prenorm, call.out_norm, call.gate, upstream=upstream))
        gradients = {"out_norm_weight": found.norm_weight, "out_norm_bias": found.norm_bias}
        upstream, residual = found.x, residual if call.residual_after_norm else found.x
    if results.branch is not None:
        upstream, gradients["residual_gate"] = gate_backward(GateCall(upstream, results.branch, call.residual_gate))
    found = activation_gradient(_backward_call(call, results, upstream, wanted))
    hidden, products = found.hidden if call.is_gated else results.hidden, found[:2]
    upstream = gemm.as_multiplied(upstream, found, call.dtype)
    del results
    gradients |= parameter_gradients({"last": call.last}, {"last": upstream}, hidden, last_low_rank, found, wanted)
    del hidden, found, upstream
    gradients["residual"] = residual
    return gradients | gemm.opening_gradients(call.opening, opened, products, residual if call.adds_x else None, wanted)


def _expected_backward(call: Call, results: Results) -> GradientCall | None:
    if not call.for_backward:
        return None
    upstream = results.prenorm or results.branch or results.out  # a norm's or a gate's backward rounds a wide gradient
    return _backward_call(call, results, upstream, gemm.likely_wanted({"last": call.last}))


forward = Operator(
    "norm_mlp",
    Call,
    Results,
    shapes=_shapes,
    planner=plan.plan_forward,
    derivative=autograd.Derivative(
        _kept,
        _gradients,
        activation_gradient,
        _expected_backward,
        constant_results=("statistics",),
        private_results=[name for name in Results._fields if name not in ("out", "statistics")],
    ),
    flops=lambda call: gemm.flops(call.x, [call.first, call.second, call.last]),
)
