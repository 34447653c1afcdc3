"""The linear functions on the operators. Their arguments have been checked."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from flashnorm.gemm import joint, op
from flashnorm.gemm.call import LAYERS, Layer, PostNormCall, PostNormResults, PreNormCall, PreNormResults
from flashnorm.gemm.parameter_gradients import as_matrix
from flashnorm.gemm.products import are_ready
from flashnorm.rowwise.kernels.config import MAX_WIDTH
from flashnorm.rowwise.limits import TOO_WIDE_FOR_GPU, WIDEST_ON_OTHER_GPUS, common_obstacle
from flashnorm.rowwise.op import normalise_rows
from flashnorm.runtime import gpu, groups, trust
from flashnorm.runtime.backend import product_dtype
from flashnorm.runtime.plan import note_unfused
from flashnorm.spec import Norm


def obstacle(x: Tensor, width: int, norm: Norm | None = None, residual_gate: Tensor | None = None) -> str | None:
    """Why no kernel of ours can take a norm that is `width` wide, or None."""
    if width % 8 != 0 or not 0 < width <= MAX_WIDTH:
        return f"the kernels take norms over a multiple of 8 channels, from 8 to {MAX_WIDTH}"
    if reason := groups.size_obstacle(norm, residual_gate):
        return reason
    too_wide = width > WIDEST_ON_OTHER_GPUS and not gpu.fuses(x.get_device())
    return common_obstacle(x, token_dimensions=1) or (TOO_WIDE_FOR_GPU if too_wide else None)


def linear(x: Tensor, layer: Layer) -> Tensor:
    """By PyTorch."""
    out = F.linear(x, layer.weight, layer.bias)
    if layer.lora_a is None:
        return out
    low_rank = F.linear(x, layer.lora_a.to(out.dtype)) * layer.lora_scale
    return out + F.linear(low_rank, layer.lora_b.to(out.dtype))


class _Carried(torch.autograd.Function):
    """`x` for use as a residual. Its gradient goes to the operator that made `tap`, whose epilogue adds it for free."""

    @staticmethod
    def forward(ctx: object, x: Tensor, tap: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: object, upstream: Tensor) -> tuple[None, Tensor]:
        return None, upstream


def _carried(x: Tensor, results: PreNormResults) -> Tensor:
    return x if results.tap is None else _Carried.apply(x.detach(), results.tap)  # type: ignore[no-untyped-call]


class Opening(NamedTuple):
    """Layers on a norm. With `carries`, x goes on as a residual."""

    x: Tensor
    layers: Sequence[Layer]
    norm: Norm | None
    carries: bool


def _opening(
    x: Tensor, layers: Sequence[Layer], norm: Norm | None, carries: bool, dtype: torch.dtype, kernels: str
) -> PreNormCall:
    taps = carries and x.requires_grad and torch.is_grad_enabled()
    return PreNormCall(x, groups.norm_fields(norm), trust.gate(x.get_device(), kernels), dtype, taps, *layers)  # type: ignore[arg-type]


def norm_linear(
    x: Tensor, layers: Sequence[Layer], norm: Norm | None, carries: bool = False, dtype: torch.dtype | None = None
) -> tuple[Sequence[Tensor], Tensor]:
    """Also returns `x`. With `carries`, that is for use as a residual. `dtype` is the products', if x is wide."""
    if len(layers) > len(LAYERS):
        note_unfused("cublas", f"one kernel takes up to {len(LAYERS)} weights")
        inner = x if norm is None else normalise_rows(x, norm, dtype)
        return [linear(inner, layer) for layer in layers], x
    is_public = norm is not None and are_ready(layers, x.dtype) and dtype in (None, x.dtype)
    results = op.pre_norm(
        _opening(x, layers, norm, carries, dtype or x.dtype, "norm_linear" if is_public else "branches")
    )
    return results[: len(layers)], _carried(x, results)


def joint_norm_linear(streams: Sequence[Opening]) -> tuple[Tensor, list[tuple[Sequence[Tensor], Tensor]]]:
    """The results of both streams' first layers along the tokens, and for each the rest of `norm_linear`'s."""
    leading, trailing = [_opening(*stream, product_dtype(stream.x), "branches") for stream in streams]
    results = joint.forward(joint.Call(leading, trailing))
    own = zip(streams, joint.by_stream(results), strict=True)
    return results.leading_first, [(found[1 : len(layers)], _carried(x, found)) for (x, layers, _, _), found in own]


def linear_norm(
    x: Tensor,
    first: Layer,
    residual: Tensor | None,
    norm: Norm | None,
    kernels: str,
    residual_gate: Tensor | None = None,
    **fields: Any,
) -> PostNormResults:
    """`kernels` is the family that `trust` must allow, and `fields` are the call's others."""
    if not x.is_contiguous():
        x = as_matrix(x).view(x.shape)  # if that takes a copy, the backward need not make another
    call = PostNormCall(
        x,
        first,
        residual,
        groups.norm_fields(norm),
        trust.gate(x.get_device(), kernels),
        residual_gate=groups.as_table(residual_gate),
        **fields,
    )
    results: PostNormResults = op.post_norm(call)
    return results
