"""Why a call of `generate` keeps transformers' own steps. Each function returns the reason, or None."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, GenerationMixin
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from flashnorm.integrations.reading import hooks
from flashnorm.integrations.reading.wrappers import is_known_wrapper
from flashnorm.integrations.transformers.devices import device_obstacle
from flashnorm.probing import PLAIN_VALUES
from flashnorm.torch_private import is_any_mode_active

_KNOWN_CODE = ("torch.nn.", "transformers.", "peft.", "flashnorm.")
_LAYER_TYPES = frozenset(["full_attention", "sliding_attention"])


def has_own(model: Any, method: str) -> bool:
    return getattr(getattr(model, method), "__func__", None) is not getattr(GenerationMixin, method)


def _of_module(name: str, module: nn.Module) -> str | None:
    """A graph would leave out whatever else its Python code does."""
    if hooks.has_users_hooks(module):
        return f"{name} has hooks"
    if module._compiled_call_impl is not None or not str(type(module).forward.__module__).startswith(_KNOWN_CODE):
        return f"{name} is compiled, or is a {type(module).__name__} with code that flashnorm does not know"
    is_replaced = "forward" in vars(module) and not is_known_wrapper(module)
    return f"the forward of {name} has been replaced" if is_replaced else None


def of_model(model: Any) -> str | None:
    config = model.config.get_text_config()
    if model.config.is_encoder_decoder:
        return "it is an encoder-decoder model"
    if has_own(model, name := "_update_model_kwargs_for_generation"):
        return f"the model has its own {name}"
    if kinds := sorted({*(getattr(config, "layer_types", None) or ())} - _LAYER_TYPES):
        return f"it has layers of {kinds[0]}"
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks or is_any_mode_active():
        return "a hook or a mode watches all modules"
    return next(filter(None, (_of_module(name or "the model", x) for name, x in model.named_modules())), None)


def of_cache(cache: Any) -> str | None:
    """After the prompt."""
    if cache is None:
        return "it runs without a cache"
    if getattr(cache, "_is_user_defined", False):
        return "the caller has passed a cache"
    is_usual = type(cache) is DynamicCache and not cache.offloading and len(cache.layers) > 0
    if not is_usual or any([type(x) not in (DynamicLayer, DynamicSlidingWindowLayer) for x in cache.layers]):
        return f"it has a {type(cache).__name__} that is not transformers' default"
    if any([x.keys is None or x.keys.dim() != 4 or (x.is_sliding and x.sliding_window < 2) for x in cache.layers]):
        return "a layer of its cache holds no keys"
    if len({x.keys.device for x in cache.layers}) > 1:
        return "its layers are on several devices"
    return device_obstacle(cache.layers[0].keys)


def of_inputs(inputs: dict[str, Any], cache_name: str) -> str | None:
    """Those of the first step after the prompt."""
    ids, positions = inputs.get("input_ids"), inputs.get("position_ids")
    device = inputs[cache_name].layers[0].keys.device
    if not all([type(x) is Tensor and x.shape[-1] == 1 and x.device == device for x in (ids, positions)]):
        return "a step does not get one token and its position_ids, on the cache's device"
    for name, value in inputs.items():
        is_setting = type(value) in PLAIN_VALUES and not (name.startswith("output_") and value)
        if not is_setting and name not in ("input_ids", "position_ids", "attention_mask", cache_name):
            return f"a step is given {name}"
    return None


def left_padding(mask: Any, ids: Tensor, tokens: int) -> Tensor | str:
    """Each sequence's, or why the mask of so many tokens is not that."""
    if mask is None:
        return ids.new_zeros(len(ids), dtype=torch.int32)
    if type(mask) is Tensor and mask.shape == (len(ids), tokens):
        real = mask.to(ids.device) != 0
        if (real[:, :-1] <= real[:, 1:]).all() & real[:, -1].all():
            return (~real).sum(1, dtype=torch.int32)
    return "its attention_mask hides more than padding on the left"
