"""`patch`, which gives a model's layers a subclass with our forward. Pickles name this module."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from flashnorm.integrations.transformers import masks, plan
from flashnorm.integrations.transformers.families import FAMILIES, Family
from flashnorm.integrations.transformers.layer import LayerCall
from flashnorm.integrations.transformers.modules import find
from flashnorm.spec import require_type

_Model = TypeVar("_Model", bound=nn.Module)


def _ancestor(cls: type, name: str) -> type | None:
    """The class of transformers' own."""
    known = (x for x in cls.__mro__ if x.__name__ == name and x.__module__.startswith("transformers.models."))
    return next(known, None)


def _layers(model: nn.Module) -> Iterator[tuple[str, Any, Family]]:
    for name, module in model.named_modules():
        yield from ((name, module, family) for family in FAMILIES.values() if _ancestor(type(module), family.layer))


def overrides_forward(module: nn.Module, stock_name: str) -> bool:
    """transformers wraps the forward of every subclass, such as FSDP's."""
    stock: Any = _ancestor(type(module), stock_name)
    return inspect.unwrap(type(module).forward) is not inspect.unwrap(stock.forward)


@functools.cache
def _patched_class(base: Any, family: Family) -> Any:
    stock: Any = _ancestor(base, family.layer)
    recipe = plan.Recipe(family, stock)

    def forward(
        self: nn.Module, *args: Any, flashnorm_call: Callable[..., LayerCall] = LayerCall, **kwargs: Any
    ) -> Any:
        """`explain` passes a `flashnorm_call` that takes notes."""
        if plan.gains_nothing(family, args[0] if args else kwargs["hidden_states"]) is None:
            inputs = plan.by_name(recipe.names, args, kwargs)
            if plan.layer_obstacle(self, recipe, inputs) is None:
                return flashnorm_call(self, recipe, inputs).run()
        kwargs.pop(masks.KEYWORD, None)
        return stock.forward(self, *args, **kwargs)

    def reduce(self: nn.Module, protocol: int) -> tuple[object, ...]:
        return new_layer, (base,), self.__getstate__()

    # The name stays: wrapping policies and device maps go by it.
    members = {"forward": forward, "__reduce_ex__": reduce, "flashnorm_recipe": recipe, "__module__": __name__}
    return type(base.__name__, (base,), members)


def new_layer(base: type) -> nn.Module:
    """Pickles of a whole patched model name this function and `pass_sequences`, so both must stay."""
    family = next(family for family in FAMILIES.values() if _ancestor(base, family.layer))
    layer: nn.Module = object.__new__(_patched_class(base, family))
    return layer


def pass_sequences(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Runs before the model that makes the masks, which hands its keyword arguments on to the layers."""
    names, causal, trusted = model.flashnorm_masking
    inputs = plan.by_name(names, args, kwargs)
    cache, embedded = inputs.get("cache"), inputs.get(names[0]) is None
    tokens = inputs.get("inputs_embeds" if embedded else names[0])
    if not plan.is_empty(cache):
        sequences = masks.Sequences(obstacle="the cache holds earlier tokens")
    elif not isinstance(tokens, torch.Tensor) or (names[0] == "input_ids" and tokens.dim() != 2 + embedded):
        sequences = masks.Sequences(obstacle="the input is not [batch, tokens]")
    else:
        sequences = masks.describe(inputs, tokens, causal=causal, trusted=trusted, cached=cache is not None)
    wanted = bool(inputs.get("output_attentions") or getattr(model.config, "output_attentions", False))
    return args, {**kwargs, masks.KEYWORD: sequences._replace(weights_wanted=wanted)}


def patch(model: _Model, *, padding_at_ends: bool = False) -> _Model:
    """Fuses the norms of a transformers model, in place, and returns it. Its parameters stay as they are.

    A compiled or captured model cannot read its `attention_mask`, and so keeps its own attention when given one.
    `padding_at_ends` promises that no row has padding between two real tokens, and lifts that limit.
    """
    require_type("model", model, nn.Module, "a torch.nn.Module")
    require_type("padding_at_ends", padding_at_ends, bool, "a bool")
    for _, layer, family in known_layers(model):
        if not hasattr(layer, "flashnorm_recipe") and not overrides_forward(layer, family.layer):
            layer.__class__ = _patched_class(layer.__class__, family)
    for module in model.modules():
        for family in FAMILIES.values():
            stock: Any = _ancestor(type(module), family.model)
            if stock is not None and not overrides_forward(module, family.model):
                _watch_inputs(module, stock, family, padding_at_ends)
    return model


def _watch_inputs(model: Any, stock: Any, family: Family, trusted: bool) -> None:
    layers = [layer for _, layer, _ in _layers(model)]
    if hasattr(model, "flashnorm_masking"):
        trusted |= model.flashnorm_masking[2]
    elif layers:
        model.register_forward_pre_hook(pass_sequences, with_kwargs=True)
    if layers:
        causal = getattr(find(layers[0], family.attention_module), "is_causal", None)
        model.flashnorm_masking = plan.positional_names(stock.forward), bool(causal), trusted


def known_layers(model: nn.Module) -> list[tuple[str, Any, Family]]:
    layers = list(_layers(model))
    if not layers:
        raise ValueError(f"model must be one of transformers' {', '.join(FAMILIES)}, got {type(model).__name__}")
    return layers
