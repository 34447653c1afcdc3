"""The linear operators and their derivatives. A GEMM with no norm or sum beside it is PyTorch's."""

import math
from collections.abc import Collection, Iterable, Set
from typing import Any

import torch
from torch import Tensor

from flashnorm.gemm import plan
from flashnorm.gemm.call import (
    LAYERS,
    GradientCall,
    Gradients,
    PostNormCall,
    PostNormResults,
    PreNormCall,
    PreNormResults,
    Term,
    with_width,
)
from flashnorm.rowwise import op as rowwise
from flashnorm.rowwise.call import Call as RowwiseCall
from flashnorm.runtime import autograd
from flashnorm.runtime.backend import known
from flashnorm.runtime.operator import Operator
from flashnorm.runtime.views import Shape, shapes_like

_NORM, _WEIGHTS = ("norm_weight", "norm_bias"), tuple(f"{name}_weight" for name in LAYERS)


def _flops(x: Tensor, weights: Iterable[Tensor | None]) -> int:
    return 2 * math.prod(x.shape[:-1]) * sum([weight.numel() for weight in weights if weight is not None])


def _result(x: Any, weight: Any, wanted: bool = True) -> Shape | None:
    return Shape(with_width(x, weight.shape[0]), x.dtype) if wanted and weight is not None else None


def _statistics(call: PreNormCall | PostNormCall, wanted: bool) -> Shape | None:
    """rstd, and any mean, of each row."""
    return Shape((1 + call.norm.centred, math.prod(call.x.shape[:-1])), torch.float32) if wanted else None


def _matrix(x: Tensor) -> Tensor:
    """cuBLAS takes strides of 32 bits."""
    matrix = x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    return matrix.contiguous() if known(matrix.stride(0) >= 2**31 - 1) else matrix


def _layer_gradients(
    name: str, upstream: Tensor, x: Tensor, weight: Tensor, wanted: Collection[str]
) -> dict[str, Tensor]:
    """Of its weight, laid out as that is, and of its bias. Both activations are matrices."""
    gradients = {}
    if f"{name}_weight" in wanted:
        gradients[f"{name}_weight"] = (
            torch.mm(x.t(), upstream).t() if weight.stride(0) == 1 else torch.mm(upstream.t(), x)
        )
    if f"{name}_bias" in wanted:
        gradients[f"{name}_bias"] = upstream.sum(0)
    return gradients


input_gradient = Operator(
    "norm_linear_backward",
    GradientCall,
    Gradients,
    shapes=lambda call: shapes_like(
        call.x, call.norm.weight, call.norm.bias, call.x if call.rebuilds_normalised else None
    ),
    planner=plan.plan_gradient,
    flops=lambda call: _flops(call.x, [term.weight for term in call.terms]),
)


def _pre_norm_shapes(call: PreNormCall) -> list[Shape | None]:
    outs = [_result(call.x, layer.weight) for layer in (call.first, call.second, call.third, call.fourth)]
    tap = Shape.like(call.x)._replace(hollow=True) if call.taps else None
    return [*outs, _statistics(call, call.for_backward and call.norm.present), tap]


def _pre_norm_backward_call(
    call: PreNormCall, statistics: Any, upstream: PreNormResults, rebuilds: bool
) -> GradientCall:
    return GradientCall(
        call.x,
        call.norm,
        call.gate,
        statistics,
        residual=upstream.tap,
        rebuilds_normalised=rebuilds and call.norm.present,
        first=Term(upstream.first, call.first.weight),
        second=Term(upstream.second, call.second.weight),
        third=Term(upstream.third, call.third.weight),
        fourth=Term(upstream.fourth, call.fourth.weight),
    )


def _pre_norm_gradients(restore: autograd.Restore, upstream: PreNormResults, wanted: Set[str]) -> autograd.Gradients:
    call, results = restore()
    backward = _pre_norm_backward_call(call, results.statistics, upstream, not wanted.isdisjoint(_WEIGHTS))
    gradients, normalised = {"x": upstream.tap}, call.x
    if backward.terms and not wanted.isdisjoint(("x", *_NORM)):
        found = input_gradient(backward)
        gradients, normalised = found._asdict(), call.x if found.normalised is None else found.normalised
    elif backward.rebuilds_normalised:
        normalised = rowwise.forward(RowwiseCall(_matrix(call.x).unsqueeze(1), call.norm)).out
    normalised = _matrix(normalised)
    for name in LAYERS:
        dy, weight = getattr(backward, name)
        if dy is not None:
            gradients |= _layer_gradients(name, _matrix(dy), normalised, weight, wanted)
    return gradients


_PRE_NORM_KEPT = autograd.Kept(("x", *_NORM, *_WEIGHTS), ("statistics",))

pre_norm = Operator(
    "norm_linear",
    PreNormCall,
    PreNormResults,
    shapes=_pre_norm_shapes,
    planner=plan.plan_pre_norm,
    derivative=autograd.Derivative(
        lambda call: _PRE_NORM_KEPT,
        _pre_norm_gradients,
        input_gradient,
        lambda call, results: _pre_norm_backward_call(
            call, results.statistics, results._replace(tap=results.tap and call.x), True
        ),
        constant_results=("statistics",),
    ),
    flops=lambda call: _flops(call.x, [layer.weight for layer in call.layers.values()]),
)


def _post_norm_shapes(call: PostNormCall) -> list[Shape | None]:
    x, weight, for_backward = call.x, call.first.weight, call.for_backward
    prenorm = call.returns_prenorm or (for_backward and call.backward_reads_prenorm)
    statistics = _statistics(call, for_backward and call.second.weight is not None)
    return [
        _result(x, weight, prenorm),
        _result(x, weight, call.norm.present),
        _result(x, call.second.weight),
        statistics,
    ]


def _post_norm_kept(call: PostNormCall) -> autograd.Kept:
    results = ["statistics"] + ["normalised"] * call.backward_reads_normalised
    prenorm = ["prenorm"] * call.backward_reads_prenorm
    arguments = ("x", "first_weight", "second_weight", *_NORM)
    return (
        autograd.Kept(arguments, results, prenorm)
        if call.returns_prenorm
        else autograd.Kept(arguments, results + prenorm)
    )


def _post_norm_backward_call(
    call: PostNormCall, results: PostNormResults, upstream: PostNormResults, rebuilds: bool
) -> GradientCall:
    return GradientCall(
        results.prenorm if call.backward_reads_prenorm else results.normalised,
        call.norm,
        call.gate,
        results.statistics,
        upstream=upstream.normalised,
        residual=upstream.prenorm,
        from_normalised=not call.backward_reads_prenorm,
        rebuilds_normalised=rebuilds and upstream.out is not None and not call.backward_reads_normalised,
        first=Term(upstream.out, call.second.weight),
    )


def _expected_post_norm_backward(call: PostNormCall, results: PostNormResults) -> GradientCall | None:
    if not (call.norm.present and call.for_backward):
        return None
    prenorm = results.prenorm if call.returns_prenorm else None
    upstream = results._replace(
        prenorm=prenorm, normalised=None if call.backward_reads_normalised else results.normalised
    )
    return _post_norm_backward_call(call, results, upstream, rebuilds=True)


def _post_norm_gradients(
    restore: autograd.Restore, upstream: PostNormResults, wanted: Collection[str]
) -> autograd.Gradients:
    call, results = restore()
    gradients, dh, normalised = {}, upstream.prenorm, results.normalised
    only_second = call.backward_reads_normalised and all([name.startswith("second") for name in wanted])
    if (upstream.normalised is not None or upstream.out is not None) and not only_second:
        gradients = input_gradient(
            _post_norm_backward_call(call, results, upstream, "second_weight" in wanted)
        )._asdict()
        dh, rebuilt = gradients.pop("x"), gradients.pop("normalised")
        normalised = normalised if rebuilt is None else rebuilt
        del rebuilt
    del results
    if upstream.out is not None:
        rows = _matrix(dh if normalised is None else normalised)  # without it, only the bias wants a gradient
        gradients |= _layer_gradients("second", _matrix(upstream.out), rows, call.second.weight, wanted)
        del rows
    del normalised
    gradients["residual"] = upstream.normalised if call.residual_after_norm else dh
    if dh is not None:
        dh = _matrix(dh)
        if "x" in wanted:
            dx = torch.mm(dh, call.first.weight)
            gradients["x"] = dx if call.x.dim() == 2 else dx.view(call.x.shape)
        gradients |= _layer_gradients("first", dh, _matrix(call.x), call.first.weight, wanted)
    return gradients


post_norm = Operator(
    "linear_norm",
    PostNormCall,
    PostNormResults,
    shapes=_post_norm_shapes,
    planner=plan.plan_post_norm,
    derivative=autograd.Derivative(
        _post_norm_kept,
        _post_norm_gradients,
        input_gradient,
        _expected_post_norm_backward,
        constant_results=("statistics",),
    ),
    flops=lambda call: _flops(call.x, [call.first.weight, call.second.weight]),
)
