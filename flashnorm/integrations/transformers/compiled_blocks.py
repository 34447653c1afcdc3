"""Hooks on the module that runs a model's layers. They let a layer that is compiled on its own know its mask.

A graph cannot read a tensor's values. So the masks and tables are read just before it starts, and passed in.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from flashnorm.integrations.reading.hooks import has_foreign_hooks
from flashnorm.integrations.transformers import captured_masks, contents, layouts, masks, rotations
from flashnorm.integrations.transformers.layer import KEYWORD, PROGRAM, choose_before_graph
from flashnorm.torch_private import OptimizedModule

WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def _nesting(module: nn.Module) -> list[nn.Module]:
    """The wrappers, and last the layer inside them."""
    inner = next((module._modules[name] for name in WRAPPED if name in module._modules), None)
    return [module] if inner is None else [module, *_nesting(inner)]


def _readings(arguments: list[tuple[Any, Any]], rows: int) -> dict[str, Any]:
    """By the name or position of the argument."""
    found: dict[str, Any] = {}
    for name, value in arguments:
        if type(value) is tuple and len(value) == 2 and type(value[0]) is type(value[1]) is Tensor:
            if value[0].is_floating_point() and value[0].dim() in (2, 3):
                found[str(name)] = contents.read(rotations.read_storages, *value)
        elif type(value) is Tensor and name != "hidden_states":
            if layouts.is_readable(value):
                found[str(name)] = contents.read(masks.read_mask, value)
            elif value.dim() == 2 and name == "position_ids" and rows == len(value) == 1:
                found[name] = contents.read(masks.read_positions, value)
            elif value.dim() == 2 and name in (1, "attention_mask"):
                found[str(name)] = contents.read(masks.read_padding, value)
            elif name in (1, "cu_seqlens") and layouts.are_boundaries(value):
                found[str(name)] = contents.read(masks.read_boundaries, value)
    return found


class _Informed:
    """Stands before a compiled call."""

    def __init__(self, call: Callable[..., Any], nesting: list[nn.Module]) -> None:
        self.flashnorm_call, self.nesting = call, nesting

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else kwargs.get("hidden_states")
        if torch.compiler.is_compiling() or type(x) is not Tensor or x.dim() == 0:
            return self.flashnorm_call(*args, **kwargs)
        captured_masks.stop()
        # A hook runs later. A user's could change what is read here, and FSDP's changes the parameters.
        hooked = [module for module in self.nesting if module._forward_pre_hooks or module._forward_hooks]
        if any(map(has_foreign_hooks, hooked)):
            return self.flashnorm_call(*args, **kwargs)
        readings = _readings([*enumerate(args[1:], 1), *kwargs.items()], len(x)) if contents.can_read(x) else {}
        if not any([module._forward_pre_hooks for module in hooked]):
            readings[PROGRAM] = choose_before_graph(self.nesting[-1], x, args, kwargs)
        kwargs[KEYWORD] = readings
        return self.flashnorm_call(*args, **kwargs)


def _blocks(owner: nn.Module) -> list[nn.Module]:
    lists = [x for x in owner._modules.values() if isinstance(x, (nn.ModuleList, nn.ModuleDict))]
    return [block for blocks in lists for block in blocks._modules.values() if block is not None]


def before_layers(owner: nn.Module) -> None:
    blocks = _blocks(owner)
    for block in blocks:
        if block._compiled_call_impl is None and type(block) is not OptimizedModule and len(block._modules) > 1:
            continue
        nesting = _nesting(block)
        for module in nesting if hasattr(type(nesting[-1]), "flashnorm_recipe") else ():
            name = "forward" if isinstance(module, OptimizedModule) else "_compiled_call_impl"
            if (call := module.__dict__.get(name)) is not None:
                module.__dict__[name] = call if isinstance(call, _Informed) else _Informed(call, nesting)
                break
    contents.start_forward(torch.is_inference_mode_enabled() and not any(map(has_foreign_hooks, blocks)))
    captured_masks.start()


def after_layers() -> None:
    captured_masks.stop()
    contents.end_forward()
