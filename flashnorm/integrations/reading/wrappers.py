"""A `forward` that is set on a module itself, as accelerate does for `device_map` and for mixed precision.

Such a wrapper holds the forward that the module's class had at the time, and so passes a later class by.
"""

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

from torch import nn

from flashnorm.integrations.reading.source import is_from

Redirect = Callable[[], None]  # to the forward of the module's class as it is then


def _is_own_forward(function: Any, module: nn.Module) -> bool:
    return type(function) is MethodType and function.__self__ is module and function.__func__ is type(module).forward


def _calls_hook(function: Any, module: nn.Module) -> bool:
    """Whether it runs accelerate's `_hf_hook` around the module's `_old_forward`."""
    is_accelerates = type(function) is partial and is_from(function.func, "accelerate.hooks", "new_forward")
    return is_accelerates and function.args[0] is module


def _redirect_through(module: nn.Module, name: str) -> Redirect | None:
    fields = vars(module)
    function = fields.get(name)
    if _is_own_forward(function, module):
        return lambda: fields.update({name: MethodType(type(module).forward, module)})
    if name == "forward" and _calls_hook(function, module):
        return _redirect_through(module, "_old_forward")
    function = getattr(function, "__func__", function)
    if not is_from(function, "accelerate.utils.operations", "forward"):
        return None
    casting = function.__wrapped__.model_forward  # type: ignore[union-attr]
    if not is_from(casting, "torch.amp.autocast_mode", "decorate_autocast"):
        return None
    cell = casting.__closure__[casting.__code__.co_freevars.index("func")]
    if cell.cell_contents is type(module).forward:
        return lambda: setattr(cell, "cell_contents", type(module).forward)
    wraps_hook = name == "forward" and _calls_hook(cell.cell_contents, module)
    return _redirect_through(module, "_old_forward") if wraps_hook else None


def change_class(module: nn.Module, cls: type) -> bool:
    """Unless its calls would not reach the forward of `cls`. Then the module stays as it is, since transformers
    checkpoints only in the forward of a layer's own class."""
    redirect = _redirect_through(module, "forward") if "forward" in vars(module) else lambda: None
    if redirect is not None:
        module.__class__ = cls
        redirect()
    return redirect is not None


def wrapper_is_idle(module: nn.Module, caller: nn.Module | None) -> bool:
    """Whether the module's `forward` attribute does no more than its class's would. accelerate's hook may move the
    inputs to where the `caller`'s has put its own, or with no caller anywhere."""
    fields = vars(module)
    if not _calls_hook(fields["forward"], module):
        return _is_own_forward(fields["forward"], module)
    hook = fields.get("_hf_hook")
    if f"{type(hook).__module__}.{type(hook).__name__}" != "accelerate.hooks.AlignDevicesHook":
        return False
    if hook.offload or hook.no_grad or hook.io_same_device:  # type: ignore[union-attr]
        return False
    device = getattr(hook if caller is None else vars(caller).get("_hf_hook"), "execution_device", None)
    return hook.execution_device in (None, device) and _is_own_forward(fields["_old_forward"], module)  # type: ignore[union-attr]
