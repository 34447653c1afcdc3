"""Argument checks of the functions that take an fp32 stream and fp32 parameters under autocast as they are."""

import torch
from torch import Tensor

from flashnorm.gemm.call import Layer
from flashnorm.runtime import checks
from flashnorm.runtime.backend import autocast_dtype, cast_for_autocast
from flashnorm.spec import Norm, require_type


def _unless_wide(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float32 else cast_for_autocast(x, autocast_dtype(x))


def checked_input(x: Tensor) -> Tensor:
    checks.check_floating("x", x)
    if x.dim() == 0:
        raise ValueError("x must have shape [..., K], got []")
    return _unless_wide(x)


def checked_companion(name: str, tensor: Tensor, x: Tensor) -> Tensor:
    if autocast_dtype(x) is None or x.dtype == torch.float64:
        checks.check_companion(name, tensor, "x", x)
        return tensor
    checks.check_floating(name, tensor)
    checks.check_device(name, tensor, "x", x)
    if tensor.dtype == torch.float64:
        raise TypeError(f"{name} must have a dtype that autocast converts, as x has, got {tensor.dtype}")
    return _unless_wide(tensor)


def checked_layer(prefix: str, weight: Tensor, bias: Tensor | None, width: int, x: Tensor) -> Layer:
    weight = checked_companion(f"{prefix}weight", weight, x)
    if weight.dim() != 2 or weight.shape[1] != width:
        raise ValueError(f"{prefix}weight must have shape [N, {width}], got {list(weight.shape)}")
    if bias is not None:
        bias = checked_companion(f"{prefix}bias", bias, x)
        checks.check_shape(f"{prefix}bias", bias, [(weight.shape[0],)])
    return Layer(weight, bias)


def check_optional_norm(norm: Norm | None, x: Tensor) -> None:
    if norm is None:
        return
    require_type("norm", norm, Norm, "a flashnorm.Norm or None")
    checks.check_has_no_heads(norm)
    if norm.is_adaptive:
        checks.check_adaptation(norm, x, tuple(x.shape))
    for name, parameter in (("norm.weight", norm.weight), ("norm.bias", norm.bias)):
        if parameter is not None:
            if parameter.dtype != autocast_dtype(x) or parameter.device != x.device:
                checks.check_companion(name, parameter, "x", x, or_fp32=True)
            checks.check_shape(name, parameter, [(x.shape[-1],)])
