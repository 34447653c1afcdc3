"""A `forward` that is set on a module itself, as accelerate does for `device_map` and mixed precision, and TRL too.

Such a wrapper holds the forward that the module's class had at the time, and so passes a later class by.
"""

from functools import partial, update_wrapper
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn

from flashnorm.integrations.reading.source import closure_of, is_from


def _is_own_forward(function: Any, module: nn.Module) -> bool:
    return type(function) is MethodType and function.__self__ is module and function.__func__ is type(module).forward


def _calls_hook(function: Any, module: nn.Module) -> bool:
    """Whether it runs accelerate's `_hf_hook` around the module's `_old_forward`."""
    is_accelerates = type(function) is partial and is_from(function.func, "accelerate.hooks", "new_forward")
    return is_accelerates and function.args[0] is module


def is_trls(function: Any) -> bool:
    return isinstance(function, FunctionType) and str(function.__globals__.get("__name__")).startswith("trl.")


def copy_of(function: Any, changed_globals: dict[str, Any] | None = None, **changed_cells: Any) -> Any:
    """Copies of a model share its wrappers, so none is changed in place."""
    code, names = function.__code__, function.__globals__
    if changed_globals is not None:
        # torch.compile keeps its graphs by the code object, and finds a function's globals by their `__name__`.
        code, names = code.replace(), {key: x for key, x in names.items() if key != "__name__"} | changed_globals
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    closure = tuple([CellType(changed_cells[name]) if name in changed_cells else cell for name, cell in cells])
    copy = update_wrapper(FunctionType(code, names, None, function.__defaults__, closure), function)
    copy.__kwdefaults__, copy.__dict__ = function.__kwdefaults__, dict(vars(function))  # type: ignore[attr-defined]
    return copy


def _redirected_trl(function: Any, module: nn.Module, cls: Any) -> Any:
    """TRL's forward has a head of its own, and passes other calls to the one before it. `cls` may bring our head."""
    before = _redirected(closure_of(function).get("original_forward"), module, cls)
    function = function if before is None else copy_of(function, original_forward=before)
    return cls.flashnorm_around_trl(function) if hasattr(cls, "flashnorm_around_trl") else function


def _redirected(function: Any, module: nn.Module, cls: Any) -> Any:
    """The same wrappers around the forward of `cls`, or None if we do not know them."""
    if type(function) is MethodType and function.__self__ is module:
        inner = _redirected(function.__func__, module, cls)
        return inner and MethodType(inner, module)
    if function is type(module).forward:
        return cls.forward
    if _calls_hook(function, module):
        if (inner := _redirected(vars(module).get("_old_forward"), module, cls)) is not None:
            vars(module)["_old_forward"] = inner
        return inner and function
    if is_from(function, "accelerate.utils.operations", "forward"):
        inner = _redirected(function.__wrapped__.model_forward, module, cls)
        return inner and function.__globals__["convert_outputs_to_fp32"](inner)
    if is_from(function, "torch.amp.autocast_mode", "decorate_autocast"):
        inner = _redirected(closure_of(function)["func"], module, cls)
        return inner and copy_of(function, func=inner)
    if is_from(function, "flashnorm.integrations.transformers.trl_head", "around_trl"):
        function = function.__wrapped__
    has_head = hasattr(type(module), "loss_function")
    return _redirected_trl(function, module, cls) if has_head and is_trls(function) else None


def is_known_wrapper(module: nn.Module) -> bool:
    return _redirected(vars(module)["forward"], module, type(module)) is not None


def change_class(module: nn.Module, cls: type) -> bool:
    """Unless its calls would not reach the forward of `cls`. Then the module stays as it is, since transformers
    checkpoints only in the forward of a layer's own class."""
    if "forward" in vars(module) and cls.forward is not type(module).forward:  # type: ignore[attr-defined]
        if (forward := _redirected(vars(module)["forward"], module, cls)) is None:
            return False
        vars(module)["forward"] = forward
    module.__class__ = cls
    return True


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
