"""The head's operator and its derivative."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flashnorm.loss import kept, plan
from flashnorm.loss.call import BackwardCall, Call, Head, Results
from flashnorm.runtime.autograd import Derivative, Keeping, Kept
from flashnorm.runtime.backend import known
from flashnorm.runtime.descriptions import leaves, mapped, pack, unpack
from flashnorm.runtime.operator import Operator, take_over
from flashnorm.runtime.plan import Route
from flashnorm.runtime.program import Builder
from flashnorm.runtime.views import Shape, View


def _exist(call: Call) -> list[bool]:
    """For each of the results."""
    return [True, call.reduction != "none", *[name in call.outputs for name in Results._fields[2:5]], call.for_backward]


def _named(call: Call, present: Sequence[Any]) -> Results:
    remaining = iter(present)
    return Results._make([next(remaining, None) if exists else None for exists in _exist(call)])


def _shapes(call: Call) -> list[Shape]:
    vector, buffer = Shape((call.rows,), torch.float32), kept.buffer_shape(call) if call.for_backward else None
    shapes = vector, Shape((), torch.float32), vector, vector, vector._replace(dtype=torch.int32), buffer
    return [shape for shape, exists in zip(shapes, _exist(call), strict=True) if shape and exists]


def _plan(build: Builder, call: Call) -> tuple[list[View], list[Route]]:
    results = [*map(build.tensor, _shapes(call))]
    return results, [plan.plan_forward(build, call, _named(call, results))]


def _plan_backward(build: Builder, call: BackwardCall) -> tuple[list[View], list[Route]]:
    outs = kept.selected(call.forward.head, call.wanted, lambda x: build.tensor(Shape.like(x)))
    return [*filter(None, leaves(outs))], [plan.plan_backward(build, call, outs)]


def _backward_shapes(call: BackwardCall) -> list[Shape]:
    return [Shape.like(x) for x, flag in zip(leaves(call.forward.head), leaves(call.wanted), strict=True) if flag]


def _kept(call: Call) -> Kept:
    arguments, public = len(pack(call)[0]), sum(_exist(call)[:-1])
    return Kept([*range(arguments), arguments + public], public)


def _gradients(keeping: Keeping, saved: list[Tensor], upstreams: Sequence[Any], wanted: tuple[bool, ...]) -> list[Any]:
    call, flags = unpack(saved, *keeping.description), iter(wanted)
    head = mapped(call.head, lambda x: x is not None and next(flags))
    owns_kept = take_over(saved, [-1])
    tensors, description = pack(BackwardCall(call, saved.pop(), _named(call, upstreams), head, owns_kept))
    del call, saved[:]  # with the only references, the operator frees each tensor after its last use
    gradients = iter(backward.run(tensors, description))
    return [next(gradients) if flag else None for flag in wanted]


def _expected(call: Call, results: Sequence[View]) -> BackwardCall:
    losses, total, *_, buffer = _named(call, results)
    upstreams = Results(None if total else losses, total, None, None, None)
    return BackwardCall(call._replace(for_backward=False), buffer, upstreams, call.trained, owns_kept=True)


def _product_flops(call: Call, logits: bool, gradients: Head | None) -> int:
    flags = [(logits, *x) for x in zip(*gradients[:2], strict=True)] if gradients else [(logits,)] * len(call.head[0])
    return int(2 * call.rows * sum([sum(own) * x.numel() for own, x in zip(flags, call.head.weights, strict=True)]))


def _flops(call: Call, tensors: Sequence[Tensor]) -> int:
    is_early = call.for_backward and call.can_differentiate_early and not known(kept.excess_of_logits(call) <= 0)
    return _product_flops(call, True, call.trained if is_early else None)


def _backward_flops(given: BackwardCall, tensors: Sequence[Tensor]) -> int:
    call, has_logits = given.forward, known(kept.excess_of_logits(given.forward) <= 0)
    only_scales = not has_logits and kept.gradients_serve(call, given.upstreams, given.wanted)
    return 0 if only_scales else _product_flops(call, not has_logits, given.wanted)


backward = Operator("cross_entropy_backward", shapes=_backward_shapes, planner=_plan_backward, flops=_backward_flops)
_forward = Operator(
    "cross_entropy",
    shapes=_shapes,
    planner=_plan,
    derivative=Derivative(_kept, _gradients, backward, _expected),
    flops=_flops,
)


def forward(call: Call) -> Results:
    return _named(call, _forward(call))
