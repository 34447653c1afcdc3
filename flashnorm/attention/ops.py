"""Each family of kernels as a pair of operators, with autograd and fake implementations."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from flashnorm.attention.call import DIFFERENTIABLE, SCHEMA, TENSORS, Call, tokens
from flashnorm.attention.resident import launch as resident_launch
from flashnorm.attention.streaming import launch as streaming_launch
from flashnorm.runtime.library import Operator, wants_gradient


def _product_flops(call: Call) -> int:
    """Of `q @ k.T`. As in PyTorch's count, masks save nothing, and sequences of unknown length are the longest."""
    cu_q, cu_k = call.cu_seqlens_q, call.cu_seqlens_k
    if cu_q is None or cu_k is None:
        pairs = tokens(call.q) * call.k.shape[1]
    elif type(cu_q) is Tensor:
        pairs = int((cu_q.diff().long() * cu_k.diff()).sum())
    else:
        pairs = call.max_seqlen_q * tokens(call.k)
    return 2 * pairs * call.q.shape[-2] * call.q.shape[-1]


def _define(name: str, launch: ModuleType) -> Operator:
    """`launch.SAVED` names the results that follow the output. They are empty unless `for_backward` is set."""

    def forward(for_backward: bool, *fields: Any) -> tuple[Tensor, ...]:
        call = Call(*fields)
        results: tuple[Tensor, ...] = launch.allocate(call, for_backward)
        launch.forward(call, *results)
        return results

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.for_backward, *fields = inputs
        ctx.save_for_backward(*fields[:TENSORS], *launch.to_save(Call(*fields), *output))
        ctx.scalars = fields[TENSORS:]
        ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)

    def differentiate(ctx: Any, upstream: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        call, saved = Call(*tensors[:TENSORS], *ctx.scalars), tensors[TENSORS:]
        if upstream is None:
            return (None,) * (1 + len(call))
        if not ctx.for_backward:
            # A graph that was traced without gradients, and is now run with them.
            with torch.no_grad():
                saved = launch.to_save(call, *forward_op(True, *call))
        gradients = iter(backward_op(upstream, *saved, *call))
        rest = [None] * (len(call) - DIFFERENTIABLE)
        return None, *[None if x is None else next(gradients) for x in call.differentiable], *rest

    count = 1 + len(launch.SAVED)
    forward_op = Operator(
        f"{name}(bool for_backward, {SCHEMA}) -> ({', '.join(['Tensor'] * count)})",
        forward,
        lambda for_backward, *fields: launch.allocate(Call(*fields), for_backward),
        derivative=(setup_context, differentiate),
        flops=lambda for_backward, *fields: 2 * _product_flops(Call(*fields)),
    )
    backward_op = Operator(
        f"{name}_backward({''.join(f'Tensor {x}, ' for x in ('upstream', *launch.SAVED))}{SCHEMA}) -> Tensor[]",
        lambda *arguments: launch.backward(Call(*arguments[count:]), *arguments[:count]),
        lambda *arguments: [x.new_empty(x.shape) for x in Call(*arguments[count:]).differentiable if x is not None],
        flops=lambda *arguments: 5 * _product_flops(Call(*arguments[count:])),
    )
    return forward_op


resident = _define("resident_attention", resident_launch)
streaming = _define("streaming_attention", streaming_launch)


def run(operator: Operator, fields: tuple[Any, ...]) -> Tensor:
    """`fields` are those of a Call."""
    out: Tensor = operator(wants_gradient(fields[:DIFFERENTIABLE]), *fields)[0]
    return out
