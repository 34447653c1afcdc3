"""The two ends of a residual branch, for `flashnorm.patch`. The shapes are a model's own, and are not checked."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from flashnorm.gemm import interface, route
from flashnorm.runtime.routes import autocast_dtype, choose_route
from flashnorm.spec import Norm


def _is_fused(x: Tensor, width: int, weights: Sequence[Tensor]) -> bool:
    """Autocast leaves the residual stream in fp32, and the kernels would round it."""
    alike = autocast_dtype(x) in (None, x.dtype) and all([weight.dtype == x.dtype for weight in weights])
    return alike and choose_route(x, lambda: route.obstacle(x, width)) == "fused"


def _is_decoding(x: Tensor) -> bool:
    """Then the host's time is all that counts, and PyTorch's own calls take the least."""
    return x.shape[-2] == 1 and not torch.is_grad_enabled()


def _pytorch_has(norm: Norm, x: Tensor) -> bool:
    plain = norm.kind == "rms" and norm.bias is None and norm.weight_offset == 0
    return plain and norm.weight is not None and norm.weight.dtype == x.dtype


def open_branch(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], norm: Norm | None
) -> tuple[Sequence[Tensor], Tensor]:
    """The projections of `norm(x)`, and `x` as the residual."""
    inner = x
    if _is_decoding(x) and (norm is None or _pytorch_has(norm, x)):
        inner, norm = x if norm is None else F.rms_norm(x, x.shape[-1:], norm.weight, norm.eps), None
    elif _is_fused(x, x.shape[-1], weights):
        return route.linears(x, weights, biases) if norm is None else route.norm_linear(x, weights, biases, norm, True)
    if norm is None:
        return [F.linear(inner, weight, bias) for weight, bias in zip(weights, biases, strict=True)], x
    return tuple(interface.norm_linear(x, weights, biases, norm=norm)), x


def close_branch(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor, norm: Norm | None, *, norm_first: bool
) -> Tensor:
    """`norm(linear(x) + residual)`, or with `norm_first`, `norm(linear(x)) + residual`."""
    plain = norm is None and _is_decoding(x)
    if not plain and residual.dtype == x.dtype and _is_fused(x, weight.shape[0], [weight]):
        if norm is None:
            return route.linear_plus(x, weight, bias, residual)
        return route.linear_norm(x, weight, bias, norm, residual, norm_first, False)[0]
    if norm is None:
        return F.linear(x, weight, bias) + residual
    result = interface.linear_norm(x, weight, bias, norm=norm, residual=None if norm_first else residual)
    assert isinstance(result, Tensor)
    return result + residual if norm_first else result


def join_branches(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], residual: Tensor, norm: Norm
) -> tuple[Sequence[Tensor], Tensor]:
    """Closes a branch with the first weight, the residual and the norm, and opens the next with the other weights."""
    if residual.dtype == x.dtype and _is_fused(x, weights[0].shape[0], weights):
        return route.joined_branches(x, weights, biases, norm, residual)
    closed = close_branch(x, weights[0], biases[0], residual, norm, norm_first=False)
    return open_branch(closed, weights[1:], biases[1:], None)
