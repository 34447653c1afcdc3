"""Attention as an operator, and its derivative."""

import math
import operator
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from flashnorm.attention import plan
from flashnorm.attention.call import BackwardCall, Call, Gradients, Results
from flashnorm.attention.kernels.config import NO_LIMIT, OUT
from flashnorm.reference import lengths_of
from flashnorm.runtime import autograd
from flashnorm.runtime.operator import Operator
from flashnorm.runtime.schema import NormFields, RopeFields
from flashnorm.runtime.views import Shape, shapes_like
from flashnorm.spec import AttentionOptions, Packing


def _flops(call: Call, with_keys: int, with_values: int) -> int:
    """Of so many products of each head size. As in PyTorch's count, masks save nothing, and sequences of unknown
    length are the longest."""
    if not call.packed:
        pairs = math.prod(call.q.shape[:2]) * call.k.shape[1]
    elif type(call.cu_seqlens_q) is Tensor:
        pairs = int(
            (lengths_of(call.cu_seqlens_q, call.seqused_q).long() * lengths_of(call.cu_seqlens_k, call.seqused_k)).sum()
        )
    else:
        pairs = call.max_seqlen_q * call.k.shape[0]
    flops: int = 2 * pairs * call.q.shape[-2] * (with_keys * call.q.shape[-1] + with_values * call.v.shape[-1])
    return flops


def forward_flops(call: Call) -> int:
    return _flops(call, 1, 1)


def backward_flops(call: Call) -> int:
    return _flops(call, 3, 2)


def gradient_shapes(call: Call) -> list[Shape | None]:
    return shapes_like(call.q, call.k, call.v, *call.parameters, call.sinks)


backward = Operator(
    "attention_backward",
    BackwardCall,
    Gradients,
    shapes=lambda call: gradient_shapes(call.forward),
    planner=plan.plan_backward,
    flops=lambda call: backward_flops(call.forward),
)


def _kept(call: Call) -> autograd.Kept:
    return autograd.Kept(results=("saved",), returned=("out", "lse") if plan.may_read_output(call) else ("lse",))


def _gradients(restore: autograd.Restore, upstream: Results, wanted: Collection[str]) -> autograd.Gradients:
    call, results = restore()
    dout = call.q.new_zeros(call.shape(OUT).sizes) if upstream.out is None else upstream.out
    # Merging partial results can give NaN for the gradient of an LSE that is -inf. As in the reference, it stops here.
    dlse = None if upstream.lse is None else upstream.lse.masked_fill(results.lse == -torch.inf, 0.0)
    gradients: dict[str, Tensor] = backward(BackwardCall(dout, dlse, results.out, results.saved, call))._asdict()
    return gradients


def _expected_call(call: Call, results: Results) -> BackwardCall | None:
    return BackwardCall(results.out, results.lse, results.out, results.saved, call) if call.for_backward else None


def _result_shapes(call: Call) -> tuple[Shape | None, ...]:
    lse = Shape((*call.q.shape[:-3], call.q.shape[-2], call.q.shape[-3]), torch.float32) if call.return_lse else None
    return call.shape(OUT), plan.saved_shape(call) if call.for_backward else None, lse


forward = Operator(
    "attention",
    Call,
    Results,
    shapes=_result_shapes,
    planner=plan.plan_forward,
    derivative=autograd.Derivative(_kept, _gradients, backward, _expected_call),
    flops=forward_flops,
)


def call_of(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, packing: Packing | None) -> Call:
    left, right = options.window()
    return Call(
        q,
        k,
        v,
        q_norm=NormFields.of(options.q_norm),
        k_norm=NormFields.of(options.k_norm),
        v_norm=NormFields.of(options.v_norm),
        out_norm=NormFields.of(options.out_norm),
        q_rope=RopeFields.of(options.q_rope, options.q_norm),
        k_rope=RopeFields.of(options.k_rope, options.k_norm),
        cu_seqlens_q=None if packing is None else packing.cu_seqlens_q,
        cu_seqlens_k=None if packing is None else packing.cu_seqlens_k,
        seqused_q=None if packing is None else packing.seqused_q,
        seqused_k=None if packing is None else packing.seqused_k,
        sinks=options.learnable_sink,
        max_seqlen_q=q.shape[1] if packing is None else packing.max_seqlen_q,
        max_seqlen_k=k.shape[1] if packing is None else packing.max_seqlen_k,
        activation=options.activation,
        scale=options.scale(operator.index(q.shape[-1])),
        softcap=float(options.softcap),
        window_left=NO_LIMIT if left is None else left,
        window_right=NO_LIMIT if right is None else right,
        inner_residual=bool(options.inner_residual),
        outer_residual=bool(options.outer_residual),
        top_left=options.top_left,
        deterministic=bool(options.deterministic),
        return_lse=bool(options.return_lse),
    )


def attend(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, packing: Packing | None) -> Any:
    call = call_of(q, k, v, options, packing)
    results = forward(call)
    return (results.out, results.lse) if call.return_lse else results.out
