"""The peers' kernels read a tensor's memory as it is, forward and backward. This sees to it that they can."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flashnorm import torch_private
from flashnorm.reference import Attended
from flashnorm.runtime.operator import PLAIN_TYPES
from flashnorm.runtime.views import ALIGNMENT, View, misalignment_of

Attention = Callable[[Tensor, Tensor, Tensor], Attended]


def _with_aligned_rows(x: Tensor) -> Tensor:
    if type(x) not in PLAIN_TYPES:
        return x
    readable = View(0, x.dtype, x.shape, x.stride(), misalignment_of(x)).has_aligned_rows(ALIGNMENT)
    return x if readable else x.clone(memory_format=torch.contiguous_format)


def _realigning_saved_tensors() -> contextlib.AbstractContextManager[None]:
    """Extends the user's hooks, which may give a saved tensor back at any address."""
    hooks = torch_private.saved_tensor_hooks(False)
    if hooks is None:
        return contextlib.nullcontext()

    def unpack(packed: Any) -> Tensor:
        x: Tensor = hooks[1](packed)
        return x.clone() if type(x) in PLAIN_TYPES and misalignment_of(x) != 0 else x

    return torch.autograd.graph.saved_tensors_hooks(hooks[0], unpack)


class _ReadableGradient(torch.autograd.Function):
    """A batched gradient has no memory to read, so the reference takes it, and the peer gets zeros."""

    @staticmethod
    def forward(ctx: Any, reference: Attention | None, out: Tensor, *inputs: Tensor) -> Tensor:
        ctx.reference = reference
        ctx.save_for_backward(*inputs)
        return out.view_as(out)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        if torch_private.has_storage(dout):
            return None, _with_aligned_rows(dout), None, None, None
        if ctx.reference is None:
            raise NotImplementedError('with sinks, a bias or dropout, batched gradients need backend("reference")')
        saved, wanted = ctx.saved_tensors, ctx.needs_input_grad[2:]
        with torch.enable_grad():
            inputs = [x.view_as(x) for x in saved]  # apart, even if q is k
            out = ctx.reference(*inputs)[0]
        leaves = [x for x, wants in zip(inputs, wanted, strict=True) if wants]
        gradients = iter(torch.autograd.grad(out, leaves, dout, create_graph=torch.is_grad_enabled()))
        return None, torch.zeros_like(out), *[next(gradients) if wants else None for wants in wanted]


def call_peer(peer: Attention, reference: Attention | None, q: Tensor, k: Tensor, v: Tensor) -> Attended:
    """`reference` computes the same from q, k and v alone, if anything can."""
    if torch.compiler.is_compiling():
        return peer(q, k, v)
    inputs = [_with_aligned_rows(x) for x in (q, k, v)]
    with _realigning_saved_tensors():
        out, lse = peer(*inputs)
    return _ReadableGradient.apply(reference, out, *inputs) if out.requires_grad else out, lse  # type: ignore[no-untyped-call]
