"""The two ends of a residual branch, for `flashnorm.patch`. The shapes are a model's own, and are not checked."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from flashnorm.gemm import fused, interface
from flashnorm.gemm.call import Layer
from flashnorm.runtime.backend import autocast_dtype, choose_route
from flashnorm.runtime.operator import wants_gradient
from flashnorm.runtime.plan import note_unfused
from flashnorm.spec import Norm


def _is_fused(x: Tensor, width: int, layers: Sequence[Layer]) -> bool:
    """Autocast leaves the residual stream in fp32, and the kernels would round it."""
    alike = autocast_dtype(x) in (None, x.dtype) and all([layer.weight.dtype == x.dtype for layer in layers])
    return alike and choose_route(x, lambda: fused.obstacle(x, width)) == "fused"


def _is_decoding(x: Tensor) -> bool:
    """Then the host's time is all that counts, and PyTorch's own calls take the least."""
    return x.shape[-2] == 1 and not torch.is_grad_enabled()


def _pytorch_has(norm: Norm, x: Tensor) -> bool:
    plain = norm.kind == "rms" and norm.bias is None and norm.weight_offset == 0
    return plain and norm.weight is not None and norm.weight.dtype == x.dtype


def open_branch(x: Tensor, layers: Sequence[Layer], norm: Norm | None) -> tuple[Sequence[Tensor], Tensor]:
    """The projections of `norm(x)`, and `x` as the residual."""
    inner = x
    if norm is not None and _is_decoding(x) and _pytorch_has(norm, x):
        note_unfused("pytorch", "a single token takes the host least time that way")
        inner, norm = F.rms_norm(x, x.shape[-1:], norm.weight, norm.eps), None
    elif (norm is not None or wants_gradient([x])) and _is_fused(x, x.shape[-1], layers):
        return fused.norm_linear(x, layers, norm, carries=True)
    if norm is None:
        return [F.linear(inner, layer.weight, layer.bias) for layer in layers], x
    return tuple(interface.norm_linear(x, [y.weight for y in layers], [y.bias for y in layers], norm=norm)), x


def close_branch(x: Tensor, layer: Layer, residual: Tensor, norm: Norm | None, *, norm_first: bool) -> Tensor:
    """`norm(linear(x) + residual)`, or with `norm_first`, `norm(linear(x)) + residual`."""
    plain = norm is None and _is_decoding(x)
    result: Tensor | tuple[Tensor, Tensor]
    if not plain and residual.dtype == x.dtype and _is_fused(x, layer.weight.shape[0], [layer]):
        if norm is None:
            result = fused.linear_norm(x, layer, residual, None, "branches", returns_prenorm=True).prenorm
        else:
            result = fused.linear_norm(
                x, layer, residual, norm, "linear_norm", residual_after_norm=norm_first
            ).normalised
    elif norm is None:
        result = F.linear(x, layer.weight, layer.bias) + residual
    else:
        result = interface.linear_norm(
            x, layer.weight, layer.bias, norm=norm, residual=None if norm_first else residual
        )
        assert isinstance(result, Tensor)
        result = result + residual if norm_first else result
    assert isinstance(result, Tensor)
    return result


def join_branches(
    x: Tensor, closing: Layer, residual: Tensor, norm: Norm, opening: Sequence[Layer]
) -> tuple[Sequence[Tensor], Tensor]:
    """Closes a branch with the residual and the norm, and opens the next on the result."""
    if len(opening) == 1 and residual.dtype == x.dtype and _is_fused(x, closing.weight.shape[0], [closing, *opening]):
        results = fused.linear_norm(x, closing, residual, norm, "branches", second=opening[0], returns_normalised=True)
        return [results.out], results.normalised
    return open_branch(close_branch(x, closing, residual, norm, norm_first=False), opening, None)
