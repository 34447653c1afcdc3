"""Checks what a user says about a class of layers against its forward."""

import inspect
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn

from flashnorm.integrations.transformers.programs import Signature, make_program
from flashnorm.spec import require_type


def _check(layer: Any, norms: Collection[str]) -> None:
    """For a call that gives a tensor for each parameter without a default."""
    base = layer.flashnorm_recipe.base if hasattr(layer, "flashnorm_recipe") else type(layer)
    parameters = list(inspect.signature(base.forward).parameters.values())[1:]
    required = [x for x in parameters if x.default is x.empty and x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
    names = tuple([x.name for x in required if x.kind is x.KEYWORD_ONLY])
    if (weight := next((x for x in layer.parameters() if x.dim() == 2), None)) is None:
        raise ValueError(f"layers must name classes with a linear layer, got {base.__name__}")
    kinds = (Tensor,) * (len(required) - len(names)), names, (Tensor,) * len(names)
    program = make_program(layer, base, Signature(*kinds, weight.dtype, None, compiled=True))
    missing = [path for path in norms if path not in program.fused or path not in dict(layer.named_modules())]
    if missing or not program.fused:
        reasons = "; ".join(f"{site.part}: {site.obstacle}" for site in program.sites if site.obstacle)
        what = ", ".join(missing) if missing else "anything"
        raise ValueError(f"the forward of {base.__name__} does not let flashnorm fuse {what} ({reasons})")


def check_descriptions(model: nn.Module, layers: Any) -> tuple[type, ...]:
    """Returns the classes."""
    require_type("layers", layers, Mapping, "a dict from classes of layers to the paths of their norms")
    for cls, norms in layers.items():
        if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
            raise TypeError(f"layers must have classes of modules as its keys, got {cls!r}")
        if not isinstance(norms, (list, tuple, set)) or not all(isinstance(path, str) for path in norms):
            raise TypeError(f"layers must give a list of paths for {cls.__name__}, got {norms!r}")
        if not (instances := [module for module in model.modules() if isinstance(module, cls)]):
            raise ValueError(f"layers must name classes that the model holds, got {cls.__name__}")
        for layer in instances:
            _check(layer, norms)
    return tuple(layers)
