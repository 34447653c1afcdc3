"""Whether a module of a layer still is what its family says, so that a kernel may stand in for it.

Users swap, wrap and hook modules at any time, so these checks run in every call. Each returns the reason, or None.
"""

from typing import Any

import torch
from torch import nn

from flashnorm.gemm.call import Layer
from flashnorm.integrations.transformers.families import Family
from flashnorm.runtime.operator import PLAIN_TYPES
from flashnorm.spec import Norm

_CONV1D = ("transformers.pytorch_utils", "Conv1D")


def find(layer: nn.Module, path: str) -> Any:
    found: Any = layer
    for name in path.split("."):
        found = found._modules[name] if name in found._modules else getattr(found, name)  # getattr is slow
    return found


def _is(module: object, where: str, name: str | None) -> bool:
    return type(module).__name__ == name and type(module).__module__ == where


def _tampered(module: nn.Module, path: str) -> str | None:
    if "forward" in module.__dict__ or type(module).forward.__module__ != type(module).__module__:
        return f"the forward of {path} has been replaced"
    # transformers leaves hooks of its own, which are idle unless attention weights are asked for.
    watched = module._forward_hooks and any(
        [getattr(hook, "__name__", "") != "output_capturing_hook" for hook in module._forward_hooks.values()]
    )
    if watched or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return f"{path} has hooks"
    return None


def _stranger(module: object, path: str) -> str:
    return f"{path} is a {type(module).__module__}.{type(module).__name__}"


def _leaf_obstacle(module: Any, path: str, dtypes: tuple[torch.dtype, ...]) -> str | None:
    registered = module._parameters  # quicker than getattr
    if "weight" not in registered:
        registered = {"weight": module.weight, "bias": getattr(module, "bias", None)}
    for parameter in (registered["weight"], registered.get("bias")):
        if parameter is not None and type(parameter) not in PLAIN_TYPES:
            return f"{path} holds a {type(parameter).__name__}"
        if parameter is not None and parameter.dtype not in dtypes:
            return f"{path} holds {parameter.dtype}"
    return _tampered(module, path)


def container_obstacle(layer: nn.Module, path: str, source: str) -> str | None:
    """`source` is the name of the Python module that defines the family."""
    module = find(layer, path)
    return _tampered(module, path) if type(module).__module__ == source else _stranger(module, path)


def linear_obstacle(layer: nn.Module, path: str, dtypes: tuple[torch.dtype, ...]) -> str | None:
    module = find(layer, path)
    known = type(module) is nn.Linear or _is(module, *_CONV1D)
    return _leaf_obstacle(module, path, dtypes) if known else _stranger(module, path)


def norm_obstacle(layer: nn.Module, path: str, family: Family, source: str, dtype: torch.dtype) -> str | None:
    module = find(layer, path)
    known = type(module) is nn.LayerNorm or _is(module, source, family.rms_norm)
    return _leaf_obstacle(module, path, (dtype, torch.float32)) if known else _stranger(module, path)


def dropout_obstacle(layer: nn.Module, path: str) -> str | None:
    module = find(layer, path)
    if type(module) is not nn.Dropout:
        return _stranger(module, path)
    return f"{path} is active" if module.training and module.p > 0 else _tampered(module, path)


def layer_of(linear: Any) -> Layer:
    """With its weight as [N, K]."""
    return Layer(linear.weight if type(linear) is nn.Linear else linear.weight.T, linear.bias)


def norm_of(module: Any, family: Family, across_heads: bool = False) -> Norm:
    if type(module) is nn.LayerNorm:
        return Norm("layer", module.weight, module.bias, module.eps, across_heads=across_heads)
    return Norm("rms", module.weight, None, getattr(module, family.rms_eps), family.weight_offset, across_heads)
