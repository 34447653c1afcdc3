"""`unpatch`, which takes back all that `patch` has done to a model."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch import nn

from flashnorm.integrations import generations, patching
from flashnorm.integrations.reading.source import without_checkpointing
from flashnorm.integrations.reading.wrappers import change_class
from flashnorm.runtime.backend import warn_once
from flashnorm.spec import require_type

_Model = TypeVar("_Model", bound=nn.Module)
_Redo = Callable[[], object]

_FIELDS = ("flashnorm_state", "flashnorm_options", "flashnorm_loss", "flashnorm_fp8", "flashnorm_masking")
_HOOKS = (patching.before_layers, patching.after_layers, patching.pass_sequences)


@functools.cache
def _stock_class(cls: Any) -> Any:
    """FSDP and parametrisations may have put a subclass of their own on top of ours."""
    if "flashnorm_base" in vars(cls):
        return _stock_class(cls.flashnorm_base)
    if not hasattr(cls, "flashnorm_base"):
        return cls
    members = dict(vars(cls))
    inherited = [without_checkpointing(getattr(base, "forward", None)) for base in cls.__bases__]
    if without_checkpointing(cls.forward) in inherited:
        members.pop("forward", None)  # transformers has wrapped the one that it inherits
    return type(cls.__name__, tuple(map(_stock_class, cls.__bases__)), members)


def _remove(table: dict[Any, Any], key: Any) -> _Redo:
    return functools.partial(table.__setitem__, key, table.pop(key))


def _unpatch_module(module: Any) -> Iterator[_Redo]:
    fields, patched = vars(module), module.__class__
    if hasattr(patched, "flashnorm_base"):
        if not change_class(module, _stock_class(patched)):
            warn_once(f"flashnorm cannot unpatch a {patched.__name__}, since {patching.REPLACED}")
            return
        yield functools.partial(change_class, module, patched)
    if (recipe := getattr(patched, "flashnorm_recipe", None)) is not None:
        recipe.layers.discard(module)
        yield functools.partial(recipe.layers.add, module)
    yield from [_remove(fields, name) for name in _FIELDS if name in fields]
    embed = fields.get("_conv_forward")
    if isinstance(embed, patching.PatchEmbedding) or getattr(embed, "func", None) is patching.embed_patches:
        yield _remove(fields, "_conv_forward")
    for name in ("forward", "_compiled_call_impl"):
        if hasattr(call := fields.get(name), "flashnorm_call"):  # the next forward of a patched model wraps it again
            fields[name] = call.flashnorm_call
    tables = [(module._forward_pre_hooks, module._forward_pre_hooks_with_kwargs)]
    for hooks, marks in [*tables, (module._forward_hooks, module._forward_hooks_always_called)]:
        for key in [key for key, hook in hooks.items() if hook in _HOOKS]:
            yield from [_remove(table, key) for table in (hooks, marks) if key in table]


def is_patched(model: object) -> bool:
    return isinstance(model, nn.Module) and any(hasattr(module, "flashnorm_base") for module in model.modules())


@contextlib.contextmanager
def as_stock(model: nn.Module) -> Iterator[None]:
    redos = [redo for module in model.modules() for redo in _unpatch_module(module)]
    try:
        yield
    finally:
        for redo in redos:
            redo()


def unpatch(model: _Model) -> _Model:
    """Makes a patched model stock again, in place, and returns it. One that is not patched stays as it is."""
    require_type("model", model, nn.Module, "a torch.nn.Module")
    for module in model.modules():
        list(_unpatch_module(module))
        generations.of_models.pop(module, None)
    return model
