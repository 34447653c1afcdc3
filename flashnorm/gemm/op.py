"""The linear operators and their derivatives. A GEMM with nothing to fuse is PyTorch's."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from typing import Any

import torch
from torch import Tensor

from flashnorm.gemm import plan
from flashnorm.gemm.call import (
    LAYERS,
    NO_TERM,
    GradientCall,
    Gradients,
    Layer,
    Opened,
    PostNormCall,
    PostNormResults,
    PreNormCall,
    PreNormResults,
    Term,
    opened_in,
    room_for_bias,
    total_rank,
    with_rounded,
    with_width,
)
from flashnorm.gemm.conversions import is_transposed
from flashnorm.gemm.parameter_gradients import as_matrix, bias_dtype, kept_parameters, parameter_gradients, reads_input
from flashnorm.rowwise import op as rowwise
from flashnorm.rowwise.call import Call as RowwiseCall
from flashnorm.rowwise.call import GateCall
from flashnorm.runtime import autograd
from flashnorm.runtime.operator import Operator
from flashnorm.runtime.schema import NO_NORM
from flashnorm.runtime.views import Shape, shapes_like

NORM = ("norm_weight", "norm_bias")
PRIVATE = ("low_rank", "normalised", "standardised", "rounded")
_NEED_INPUT_GRADIENT = frozenset(["x", *NORM, *[f"{name}_lora_a" for name in LAYERS]])


def _rows(x: Any) -> Any:
    return math.prod(x.shape[:-1])


def flops(x: Tensor, layers: Iterable[Layer]) -> int:
    matrices = [y for layer in layers for y in (layer.weight, layer.lora_a, layer.lora_b) if y is not None]
    return int(2 * _rows(x) * sum([matrix.numel() for matrix in matrices]))


def result_shape(x: Any, layer: Layer, dtype: torch.dtype, wanted: bool = True) -> Shape | None:
    return Shape(with_width(x, layer.weight.shape[0]), dtype) if wanted and layer.weight is not None else None


def low_rank_shape(x: Any, layers: Collection[Layer], dtype: torch.dtype) -> Shape | None:
    return Shape((_rows(x), total_rank(layers)), dtype) if any([y.lora_a is not None for y in layers]) else None


def rounded_shape(layers: Collection[Layer], dtype: torch.dtype, wanted: bool) -> Shape | None:
    """The forward keeps what it has rounded, as autocast does, so that the backward need not round it again."""
    weights = [layer.weight for layer in layers]
    if not wanted or any([weight.dtype == dtype for weight in weights]):
        return None
    sizes = sum([weight.shape[0] for weight in weights]), weights[0].shape[1]
    return Shape(sizes, dtype, transposed=is_transposed(weights[0]))


def rounded_upstream_shape(term: Term, dtype: torch.dtype) -> Shape | None:
    upstream = term.upstream
    return None if upstream is None or upstream.dtype == dtype else Shape((_rows(upstream), upstream.shape[-1]), dtype)


def as_multiplied(upstream: Tensor, found: Any, dtype: torch.dtype) -> Tensor:
    """For the parameters' gradients. `found` is from the GEMM for the input's gradient, if that has run."""
    if upstream.dtype == dtype:
        return upstream
    return upstream.to(dtype) if found is None else found.rounded_upstream


def biases_shape(layers: Iterable[Layer], dtype: torch.dtype | None) -> Shape | None:
    return None if dtype is None else Shape((sum(map(room_for_bias, layers)),), dtype)


def _statistics(call: PreNormCall | PostNormCall, wanted: bool) -> Shape | None:
    """rstd, and any mean, of each row."""
    return Shape((1 + call.norm.centred, _rows(call.x)), torch.float32) if wanted else None


def term(upstream: Any, layer: Layer) -> Term:
    """A backward has no bias."""
    return NO_TERM if upstream is None else Term(upstream, layer if layer.bias is None else layer._replace(bias=None))


def _gradient_shapes(call: GradientCall) -> list[Shape | None]:
    x, layers = call.x, [term.layer for term in call.terms]
    return [
        Shape(tuple(x.shape), torch.float32 if call.is_wide else x.dtype),
        *shapes_like(call.norm.weight, call.norm.bias, x if call.rebuilds_normalised else None),
        biases_shape(layers, call.bias_dtype),
        low_rank_shape(x, layers, x.dtype),
        Shape.like(x) if call.rounds else None,
        rounded_upstream_shape(call.first, x.dtype),
    ]


input_gradient = Operator(
    "norm_linear_backward",
    GradientCall,
    Gradients,
    shapes=_gradient_shapes,
    planner=plan.plan_gradient,
    flops=lambda call: flops(call.x, [term.layer for term in call.terms]),
)

# Layers on a norm


def opened_shapes(call: PreNormCall) -> list[Shape | None]:
    stands_in = Shape(tuple(call.x.shape), call.dtype) if call.for_backward and call.x.dtype != call.dtype else None
    return [
        _statistics(call, call.for_backward and call.norm.present),
        low_rank_shape(call.x, call.layers.values(), call.dtype),
        stands_in,
        stands_in if call.norm.parameters else None,
        rounded_shape(call.layers.values(), call.dtype, call.for_backward),
    ]


def kept_for_opening(call: Any, layers: Sequence[str]) -> tuple[str, ...]:
    """Of the arguments."""
    return (*["x"] * (call.x.dtype == call.dtype), *NORM, *kept_parameters(*layers))


def pre_norm_shapes(call: PreNormCall) -> list[Shape | None]:
    outs = [result_shape(call.x, layer, call.dtype) for layer in (call.first, call.second, call.third, call.fourth)]
    return [*outs, Shape.like(call.x)._replace(hollow=True) if call.taps else None, *opened_shapes(call)]


def opening_backward_call(
    call: PreNormCall, opened: Opened, upstreams: Sequence[Any], residual: Any, wanted: Collection[str]
) -> GradientCall:
    layers, is_wide = call.layers, opened.normalised is not None
    stand_in = opened.normalised if opened.standardised is None else opened.standardised
    rebuilds = call.norm.present and not is_wide and reads_input(layers, wanted)
    return GradientCall(
        *(stand_in if is_wide else call.x, call.norm, call.gate, opened.statistics, None, residual),
        *(is_wide, rebuilds, is_wide, bias_dtype(layers, wanted), is_wide and "x_tap" in wanted),
        *map(term, upstreams, with_rounded(layers.values(), opened.rounded)),
    )


def opening_gradients(
    call: PreNormCall, opened: Opened, upstreams: Sequence[Any], residual: Any, wanted: Set[str]
) -> dict[str, Tensor | None]:
    """`upstreams` are the layers', and `residual` is another gradient of x."""
    upstreams = [None if x is None else as_matrix(x) for x in upstreams]  # any copy serves both of its products
    backward, layers, found = opening_backward_call(call, opened, upstreams, residual, wanted), call.layers, None
    gradients, normalised = {"x": residual}, call.x if opened.normalised is None else opened.normalised
    if backward.terms and not wanted.isdisjoint(_NEED_INPUT_GRADIENT):
        found = input_gradient(backward)
        gradients = {
            "x": found.x,
            "x_tap": found.rounded,
            "norm_weight": found.norm_weight,
            "norm_bias": found.norm_bias,
        }
        normalised = normalised if found.normalised is None else found.normalised
    elif backward.rebuilds_normalised:
        normalised = rowwise.forward(RowwiseCall(call.x, call.norm, by_groups=True)).out
    named = dict(zip(layers, upstreams, strict=False))
    return gradients | parameter_gradients(layers, named, normalised, opened.low_rank, found, wanted)


def _pre_norm_gradients(restore: autograd.Restore, upstream: PreNormResults, wanted: Set[str]) -> autograd.Gradients:
    call, results = restore()
    return opening_gradients(call, opened_in(results), upstream[: len(LAYERS)], upstream.tap, wanted)


def likely_wanted(layers: Mapping[str, Layer]) -> list[str]:
    """To compile a backward's kernels ahead."""
    return [
        f"{name}_{x}" for name, layer in layers.items() for x in ("weight", "bias") if getattr(layer, x) is not None
    ]


def expected_pre_norm_backward(call: PreNormCall, results: PreNormResults) -> GradientCall:
    upstreams, residual = results[: len(LAYERS)], results.tap and call.x
    return opening_backward_call(call, opened_in(results), upstreams, residual, likely_wanted(call.layers))


pre_norm = Operator(
    "norm_linear",
    PreNormCall,
    PreNormResults,
    shapes=pre_norm_shapes,
    planner=plan.plan_pre_norm,
    derivative=autograd.Derivative(
        lambda call: autograd.Kept(kept_for_opening(call, LAYERS), Opened._fields),
        _pre_norm_gradients,
        input_gradient,
        expected_pre_norm_backward,
        constant_results=("statistics",),
        private_results=PRIVATE,
    ),
    flops=lambda call: flops(call.x, call.layers.values()),
)

# A norm or a sum after a layer


def post_norm_shapes(call: PostNormCall) -> list[Shape | None]:
    x, norm, for_backward = call.x, call.norm, call.for_backward
    stream = x.dtype if call.residual is None else call.residual.dtype
    has_prenorm = call.returns_prenorm or (for_backward and call.backward_reads_prenorm)
    return [
        result_shape(x, call.first, x.dtype if call.residual_after_norm else stream, has_prenorm),
        result_shape(x, call.first, stream, norm.present),
        result_shape(x, call.second, x.dtype),
        _statistics(call, call.hands_on_norm or (for_backward and call.second.weight is not None)),
        low_rank_shape(x, [call.first], x.dtype),
        result_shape(x, call.first, x.dtype, for_backward and call.residual_gate is not None),
        rounded_shape([call.first], x.dtype, for_backward),
    ]


def _post_norm_kept(call: PostNormCall) -> autograd.Kept:
    results = ["statistics", "low_rank", "branch", "rounded"] + ["normalised"] * call.backward_reads_normalised
    prenorm = ["prenorm"] * call.backward_reads_prenorm
    arguments = ("x", *kept_parameters("first", "second"), *NORM, "residual_gate")
    return (
        autograd.Kept(arguments, results, prenorm)
        if call.returns_prenorm
        else autograd.Kept(arguments, results + prenorm)
    )


def _post_norm_backward_call(
    call: PostNormCall, results: PostNormResults, upstream: PostNormResults, wanted: Collection[str]
) -> GradientCall:
    second = {} if upstream.out is None else {"second": call.second}
    return GradientCall(
        results.prenorm if call.backward_reads_prenorm else results.normalised,
        call.norm,
        call.gate,
        results.statistics,
        upstream=upstream.normalised,
        residual=upstream.prenorm,
        from_standardised=not call.backward_reads_prenorm,
        rebuilds_normalised=reads_input(second, wanted) and not call.backward_reads_normalised,
        bias_dtype=bias_dtype(second, wanted),
        first=term(upstream.out, call.second),
    )


def _expected_post_norm_backward(call: PostNormCall, results: PostNormResults) -> GradientCall | None:
    if call.hands_on_norm or not (call.norm.present and call.for_backward):
        return None
    prenorm = results.prenorm if call.returns_prenorm else None
    upstream = results._replace(
        prenorm=prenorm, normalised=None if call.backward_reads_normalised else results.normalised
    )
    return _post_norm_backward_call(call, results, upstream, likely_wanted({"second": call.second}))


def _first_layer_gradients(
    call: PostNormCall, low_rank: Any, rounded: Any, dh: Tensor, wanted: Set[str]
) -> dict[str, Tensor]:
    x, (layer,), layers, found = call.x, with_rounded([call.first], rounded), {"first": call.first}, None
    dh, sums, gradients = as_matrix(dh), bias_dtype(layers, wanted), {}
    if "x" in wanted and sums is None and layer.lora_a is None and layer.weight.dtype == dh.dtype == x.dtype:
        dx = torch.mm(dh, layer.weight)
        gradients["x"] = dx if x.dim() == 2 else dx.view(x.shape)
    elif "x" in wanted or "first_lora_a" in wanted:
        found = input_gradient(GradientCall(x, NO_NORM, call.gate, bias_dtype=sums, first=term(dh, layer)))
        gradients["x"] = found.x
    return gradients | parameter_gradients(
        layers, {"first": as_multiplied(dh, found, x.dtype)}, x, low_rank, found, wanted
    )


def _post_norm_gradients(restore: autograd.Restore, upstream: PostNormResults, wanted: Set[str]) -> autograd.Gradients:
    call, results = restore()
    gradients, dh, normalised, low_rank, found = {}, upstream.prenorm, results.normalised, results.low_rank, None
    only_second = call.backward_reads_normalised and all([name.startswith("second") for name in wanted])
    if (upstream.normalised is not None or upstream.out is not None) and not only_second:
        found = input_gradient(_post_norm_backward_call(call, results, upstream, wanted))
        gradients, dh = {"norm_weight": found.norm_weight, "norm_bias": found.norm_bias}, found.x
        normalised = normalised if found.normalised is None else found.normalised
    branch, rounded = results.branch, results.rounded
    del results
    if upstream.out is not None:
        gradients |= parameter_gradients(
            {"second": call.second}, {"second": upstream.out}, normalised, None, found, wanted
        )
    del normalised, found
    gradients["residual"] = upstream.normalised if call.residual_after_norm else dh
    if dh is not None and branch is not None:
        dh, gradients["residual_gate"] = rowwise.gate_backward(GateCall(dh, branch, call.residual_gate))
    del branch
    return gradients if dh is None else gradients | _first_layer_gradients(call, low_rank, rounded, dh, wanted)


post_norm = Operator(
    "linear_norm",
    PostNormCall,
    PostNormResults,
    shapes=post_norm_shapes,
    planner=plan.plan_post_norm,
    derivative=autograd.Derivative(
        _post_norm_kept,
        _post_norm_gradients,
        input_gradient,
        _expected_post_norm_backward,
        constant_results=("statistics",),
        private_results=("low_rank", "branch", "rounded"),
    ),
    flops=lambda call: flops(call.x, [call.first, call.second]),
)
