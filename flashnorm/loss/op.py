"""The loss's operator and its derivative."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flashnorm.loss import plan
from flashnorm.loss.call import BOOSTS, Call, Results, ScaleCall
from flashnorm.runtime.autograd import Derivative, Keeping, Kept
from flashnorm.runtime.descriptions import pack, unpack
from flashnorm.runtime.operator import Operator
from flashnorm.runtime.plan import Route
from flashnorm.runtime.program import Builder
from flashnorm.runtime.views import Shape, View

scale = Operator(
    "cross_entropy_backward", shapes=lambda call: [Shape(call.matrix.shape, call.dtype)], planner=plan.plan_scale
)


def _shapes(call: Call) -> list[Shape | None]:
    (rows, width), words = call.x.shape, call.weight.shape[0]
    sizes: list[Any] = [() if call.sums else (rows,), None, None, None, None]
    if call.differentiates:
        of_weight, of_bias = None if call.frozen_weight else (words, width), None if call.bias is None else (1, words)
        sizes[1:] = (rows, width), (rows,), of_weight, of_bias
    return [None if own is None else Shape(own, torch.float32) for own in sizes]


def _named(call: Call, present: Sequence[Any]) -> Results:
    """The operator returns only the results that exist."""
    remaining = iter(present)
    return Results._make([shape and next(remaining) for shape in _shapes(call)])


def _plan(build: Builder, call: Call) -> tuple[list[View], list[Route]]:
    results = [build.tensor(shape) for shape in _shapes(call) if shape]
    return results, [plan.plan_forward(build, call, _named(call, results))]


def _kept(call: Call) -> Kept:
    arguments, results = len(pack(call)[0]), len([*filter(None, _shapes(call))])
    return Kept([*range(arguments), *range(arguments + 1, arguments + results)], public=1)


def _gradients(keeping: Keeping, kept: list[Tensor], upstreams: Sequence[Any], wanted: tuple[bool, ...]) -> list[Any]:
    call = unpack(kept, *keeping.description)._replace(for_backward=True)
    results, counted, row_weights = _named(call, [None, *kept[keeping.arguments :]]), call.targets >= 0, None
    # As in PyTorch, an ignored row's upstream gradient reaches nothing, even if it is NaN.
    upstream = torch.where(counted.any() if call.sums else counted, upstreams[0], 0.0)
    if not call.sums:
        sizes = upstream.abs().nan_to_num(0.0, 0.0)  # so that a row that is not finite spoils no other
        largest = F.pad(sizes, (0, 1), value=torch.finfo(torch.float32).tiny).amax()
        row_weights, upstream = upstream / largest, largest
    if not call.sums or (call.frozen_weight and wanted[1]):
        again = call._replace(sums=True, frozen_weight=not wanted[1], row_weights=row_weights)
        results = _named(again, forward(again))
    gradients: list[Any] = [None] * len(wanted)

    def scaled(matrix: Tensor, factors: Tensor, like: Tensor) -> Tensor:
        return scale(ScaleCall(matrix, factors, 1 / BOOSTS[call.x.dtype], like.dtype))[0]

    if wanted[0]:
        factors = torch.where(counted, results.factors * upstream, 0.0)
        gradients[0] = scaled(results.x_gradient, factors.unsqueeze(1), call.x)
    if wanted[1]:
        gradients[1] = scaled(results.weight_gradient, upstream.expand(len(call.weight), 1), call.weight)
    if call.bias is not None and wanted[2]:
        gradients[2] = scaled(results.bias_gradient, upstream.expand(1, 1), call.bias)[0]
    return gradients


def _flops(call: Call, tensors: Sequence[Tensor]) -> int:
    products = 1 + call.differentiates * (2 - call.frozen_weight)
    return int(2 * products * call.x.shape[0] * call.weight.numel())


forward = Operator(
    "cross_entropy",
    shapes=lambda call: [*filter(None, _shapes(call))],
    planner=_plan,
    derivative=Derivative(_kept, _gradients, scale, lambda call, results: None),
    flops=_flops,
)
