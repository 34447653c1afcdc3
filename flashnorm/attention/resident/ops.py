"""The resident kernels as operators, with autograd and fake implementations."""

from typing import Any

import torch
from torch import Tensor

from flashnorm.attention.resident import launch
from flashnorm.attention.resident.variant import NO_LIMIT, NormCode, statistic_names
from flashnorm.runtime import gpu
from flashnorm.runtime.library import Operator
from flashnorm.spec import AttentionOptions, Norm, Packing

# The fields of launch.Call
_CALL = (
    "Tensor q, Tensor k, Tensor v, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, "
    "Tensor? q_weight, Tensor? q_bias, Tensor? k_weight, Tensor? k_bias, "
    "Tensor? v_weight, Tensor? v_bias, Tensor? out_weight, Tensor? out_bias, "
    "int[] norms, float[] eps, float[] weight_offsets, str activation, float scale, float softcap, "
    "SymInt window_left, SymInt window_right, bool inner_residual, bool outer_residual, SymInt max_seqlen_q"
)
_TENSORS = 13


def _forward(save_statistics: bool, *fields: Any) -> tuple[Tensor, Tensor]:
    call = launch.Call(*fields)
    out, statistics = _allocate_outputs(save_statistics, call)
    launch.forward(call, out, statistics)
    return out, statistics


def _allocate_outputs(save_statistics: bool, call: launch.Call) -> tuple[Tensor, Tensor]:
    q = call.q
    count = len(statistic_names(tuple(call.norms), call.activation)) if save_statistics else 0
    shape = (count, q.shape[0] if q.dim() == 4 else 1, q.shape[-2], q.shape[-3])
    return gpu.empty_like(q), q.new_empty(shape, dtype=torch.float32)


def _backward_fake(upstream: Tensor, statistics: Tensor, *fields: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in launch.Call(*fields).differentiable if x is not None]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.saved_statistics, *fields = inputs
    ctx.save_for_backward(output[1], *fields[:_TENSORS])
    ctx.scalars = fields[_TENSORS:]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, upstream: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    statistics, *tensors = ctx.saved_tensors
    call = launch.Call(*tensors, *ctx.scalars)
    if upstream is None:
        return (None,) * (1 + len(call))
    if not ctx.saved_statistics:
        # A graph that was traced without gradients, and is now run with them.
        with torch.no_grad():
            statistics = forward_op(True, *call)[1]
    gradients = iter(backward_op(upstream, statistics, *call))
    dq, dk, dv, *rest = (None if x is None else next(gradients) for x in call.differentiable)
    return None, dq, dk, dv, None, None, *rest, *[None] * len(ctx.scalars)


forward_op = Operator(
    f"resident_attention(bool save_statistics, {_CALL}) -> (Tensor, Tensor)",
    _forward,
    lambda save_statistics, *fields: _allocate_outputs(save_statistics, launch.Call(*fields)),
    derivative=(_setup_context, _differentiate),
)
backward_op = Operator(
    f"resident_attention_backward(Tensor upstream, Tensor statistics, {_CALL}) -> Tensor[]",
    lambda upstream, statistics, *fields: launch.backward(launch.Call(*fields), upstream, statistics),
    _backward_fake,
)


def _as_int(length: int) -> int:
    """Turns a NumPy integer into Python's, and leaves a symbolic one symbolic."""
    return length if isinstance(length, (int, torch.SymInt)) else int(length)


def resident_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    norms: tuple[Norm | None, ...],
    options: AttentionOptions,
    outer_residual: bool,
    packing: Packing | None,
) -> Tensor:
    """`norms` and `outer_residual` replace those of `options`."""
    parameters: list[Tensor | None] = []
    codes, eps, offsets = [0] * 4, [0.0] * 4, [0.0] * 4
    for place, norm in enumerate(norms):
        parameters += (None, None) if norm is None else (norm.weight, norm.bias)
        if norm is not None:
            codes[place] = NormCode.encode(norm.kind == "layer", norm.across_heads)
            eps[place], offsets[place] = float(norm.eps), float(norm.weight_offset)
    wants_gradient = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (q, k, v, *parameters))
    left, right = options.window()
    out: Tensor = forward_op(
        wants_gradient,
        q,
        k,
        v,
        None if packing is None else packing.cu_seqlens_q,
        None if packing is None else packing.cu_seqlens_k,
        *parameters,
        codes,
        eps,
        offsets,
        options.activation,
        options.scale(64 if q.shape[-1] == 64 else 128),
        float(options.softcap),
        NO_LIMIT if left is None else left,
        NO_LIMIT if right is None else right,
        options.inner_residual,
        outer_residual,
        q.shape[1] if packing is None else _as_int(packing.max_seqlen_q),
    )[0]
    return out
