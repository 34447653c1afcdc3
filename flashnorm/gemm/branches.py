"""The two ends of a residual branch, for `flashnorm.patch`. What no kernel takes goes to PyTorch, which checks it."""

from collections.abc import Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from flashnorm import reference
from flashnorm.gemm import fused, interface
from flashnorm.gemm.call import Layer
from flashnorm.rowwise.op import norm_rope
from flashnorm.runtime.backend import autocast_dtype, choose_route, substitute
from flashnorm.runtime.operator import wants_gradient
from flashnorm.runtime.plan import note_unfused
from flashnorm.spec import Norm

_WIDER = "the residual stream is wider than the products, and rounding it first could overflow or lose its variance"


def _fits(x: Tensor, layers: Sequence[Layer], width: int) -> bool:
    """Autocast leaves the residual stream in fp32, and the kernels would round it."""
    dtype, device = x.dtype, x.device
    for weight, bias in layers:
        if weight.dtype != dtype or weight.device != device or weight.dim() != 2 or weight.shape[1] != width:
            return False
        if bias is not None and (bias.dtype != dtype or bias.device != device or bias.shape != weight.shape[:1]):
            return False
    return autocast_dtype(x) in (None, dtype)


def _norm_fits(x: Tensor, norm: Norm | None, width: int) -> bool:
    parameters = () if norm is None else (norm.weight, norm.bias)
    return all([y is None or (y.shape == (width,) and y.device == x.device) for y in parameters])


def _is_fused(x: Tensor, norm: Norm | None, width: int) -> bool:
    return _norm_fits(x, norm, width) and choose_route(x, lambda: fused.obstacle(x, width)) == "fused"


def _is_decoding(x: Tensor) -> bool:
    """Then the host's time is all that counts, and PyTorch's own calls take the least."""
    return not torch.is_grad_enabled() and x.dim() == 3 and x.shape[1] == 1


def _pytorch_has(norm: Norm, x: Tensor) -> bool:
    alike = all([y is None or (y.dtype == x.dtype and y.shape == x.shape[-1:]) for y in (norm.weight, norm.bias)])
    return alike and norm.weight_offset == 0 and (norm.kind == "layer" or norm.bias is None)


def _unfused(x: Tensor, norm: Norm) -> Tensor:
    normalised: Tensor = (substitute.value or reference).normalise(x, norm)
    return normalised


def _by_pytorch(x: Tensor, norm: Norm, reason: str) -> Tensor:
    note_unfused("pytorch", reason)
    if not _pytorch_has(norm, x):
        return _unfused(x, norm)
    if norm.kind == "layer":
        return F.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.eps)
    return F.rms_norm(x, x.shape[-1:], norm.weight, norm.eps)


def normalise(x: Tensor, norm: Norm) -> Tensor:
    if not _is_fused(x, norm, x.shape[-1]):
        return _unfused(x, norm)
    return norm_rope(x.reshape(-1, 1, x.shape[-1]), norm, None).view(x.shape)


def open_branch(
    x: Tensor, layers: Sequence[Layer], norm: Norm | None, carries: bool = True
) -> tuple[Sequence[Tensor], Tensor]:
    """The projections of `norm(x)`, and `x`. With `carries`, that is for use as the residual."""
    inner, rounded = x, autocast_dtype(x)
    if norm is not None and _is_decoding(x) and _pytorch_has(norm, x):
        inner, norm = _by_pytorch(x, norm, "a single token takes the host least time that way"), None
    elif norm is not None and rounded not in (None, x.dtype) and (rounded == torch.float16 or norm.kind == "layer"):
        inner, norm = _by_pytorch(x, norm, _WIDER), None
    elif (norm or wants_gradient([x])) and _fits(x, layers, x.shape[-1]) and _is_fused(x, norm, x.shape[-1]):
        return fused.norm_linear(x, layers, norm, carries)
    if norm is None:
        return [F.linear(inner, layer.weight, layer.bias) for layer in layers], x
    return tuple(interface.norm_linear(x, [y.weight for y in layers], [y.bias for y in layers], norm=norm)), x


def _closes_fused(x: Tensor, layer: Layer, residual: Tensor, norm: Norm | None) -> bool:
    width = layer.weight.shape[0]
    alike = residual.dtype == x.dtype and residual.device == x.device and residual.shape == (*x.shape[:-1], width)
    return alike and _fits(x, [layer], x.shape[-1]) and _is_fused(x, norm, width)


def _sum(x: Tensor, layer: Layer, residual: Tensor) -> Tensor:
    if x.is_cuda and residual.dtype != (autocast_dtype(x) or x.dtype):
        note_unfused("pytorch", "the residual stream is wider than the products")
    return F.linear(x, layer.weight, layer.bias) + residual


def close_branch(x: Tensor, layer: Layer, residual: Tensor, norm: Norm | None, *, norm_first: bool) -> Tensor:
    """`norm(linear(x) + residual)`, or with `norm_first`, `norm(linear(x)) + residual`."""
    result: Tensor
    if not (norm is None and _is_decoding(x)) and _closes_fused(x, layer, residual, norm):
        kernels = "branches" if norm is None else "linear_norm"
        results = fused.linear_norm(
            x, layer, residual, norm, kernels, residual_after_norm=norm_first, returns_prenorm=norm is None
        )
        result = results.prenorm if norm is None else results.normalised
    elif norm is None:
        result = _sum(x, layer, residual)
    elif not norm_first:
        result = _unfused(_sum(x, layer, residual), norm)
    elif autocast_dtype(x) == torch.float16 and residual.dtype == torch.float32:
        result = _by_pytorch(F.linear(x, layer.weight, layer.bias).float(), norm, _WIDER) + residual
    else:
        result = cast(Tensor, interface.linear_norm(x, layer.weight, layer.bias, norm=norm)) + residual
    return result


def close_and_normalise(x: Tensor, layer: Layer, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    """The norm of `linear(x) + residual`, and that sum."""
    if _closes_fused(x, layer, residual, norm):
        results = fused.linear_norm(x, layer, residual, norm, "linear_norm", returns_prenorm=True)
        return results.normalised, results.prenorm
    total = _sum(x, layer, residual)
    return _unfused(total, norm), total


def join_branches(x: Tensor, closing: Layer, residual: Tensor, norm: Norm, opening: Layer) -> tuple[Tensor, Tensor]:
    """`opening` on the norm of `closing(x) + residual`, and that norm."""
    if _fits(x, [opening], closing.weight.shape[0]) and _closes_fused(x, closing, residual, norm):
        results = fused.linear_norm(x, closing, residual, norm, "branches", second=opening, returns_normalised=True)
        return results.out, results.normalised
    normalised = close_branch(x, closing, residual, norm, norm_first=False)
    return F.linear(normalised, opening.weight, opening.bias), normalised
