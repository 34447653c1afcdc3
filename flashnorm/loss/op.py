"""The loss's operator and its derivative."""

from collections.abc import Set
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flashnorm.loss import plan
from flashnorm.loss.call import BOOSTS, Call, Results, ScaleCall, Scaled
from flashnorm.runtime import autograd
from flashnorm.runtime.operator import Operator
from flashnorm.runtime.views import Shape

scale = Operator(
    "cross_entropy_backward",
    ScaleCall,
    Scaled,
    shapes=lambda call: [Shape(tuple(call.matrix.shape), call.dtype)],
    planner=plan.plan_scale,
)


def _shapes(call: Call) -> list[Shape | None]:
    (rows, width), words = call.x.shape, call.weight.shape[0]
    sizes: list[Any] = [() if call.sums else (rows,), None, None, None, None]
    if call.differentiates:
        of_weight, of_bias = None if call.frozen_weight else (words, width), None if call.bias is None else (1, words)
        sizes[1:] = (rows, width), (rows,), of_weight, of_bias
    return [None if own is None else Shape(own, torch.float32) for own in sizes]


def _gradients(restore: autograd.Restore, upstreams: Results, wanted: Set[str]) -> autograd.Gradients:
    (call, results), upstream = restore(), upstreams.loss
    frozen, row_weights, counted = "weight" not in wanted, None, call.targets >= 0
    # As in PyTorch, an ignored row's upstream gradient reaches nothing, even if it is NaN.
    upstream = torch.where(counted.any() if call.sums else counted, upstream, 0.0)
    if not call.sums:
        sizes = upstream.abs().nan_to_num(0.0, 0.0)  # so that a row that is not finite spoils no other
        largest = F.pad(sizes, (0, 1), value=torch.finfo(torch.float32).tiny).amax()
        row_weights, upstream = upstream / largest, largest
    if not call.sums or (call.frozen_weight and not frozen):
        results = forward(call._replace(sums=True, frozen_weight=frozen, row_weights=row_weights))
    unboost, gradients = 1 / BOOSTS[call.x.dtype], {}

    def scaled(matrix: Tensor, factors: Tensor, like: Tensor) -> Tensor:
        result: Tensor = scale(ScaleCall(matrix, factors, unboost, like.dtype)).matrix
        return result

    if "x" in wanted:
        factors = torch.where(counted, results.factors * upstream, 0.0)
        gradients["x"] = scaled(results.x_gradient, factors.unsqueeze(1), call.x)
    if "weight" in wanted:
        gradients["weight"] = scaled(results.weight_gradient, upstream.expand(len(call.weight), 1), call.weight)
    if "bias" in wanted:
        gradients["bias"] = scaled(results.bias_gradient, upstream.expand(1, 1), call.bias)[0]
    return gradients


def _flops(call: Call) -> int:
    products = 1 + call.differentiates * (2 - call.frozen_weight)
    return int(2 * products * call.x.shape[0] * call.weight.numel())


forward = Operator(
    "cross_entropy",
    Call,
    Results,
    shapes=_shapes,
    planner=plan.plan_forward,
    derivative=autograd.Derivative(
        lambda call: autograd.Kept(None, Results._fields[1:]),
        _gradients,
        scale,
        lambda call, results: None,
        private_results=Results._fields[1:],
    ),
    flops=_flops,
)
