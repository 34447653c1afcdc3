"""The mask of a plain batch, while a CUDA graph is captured.

transformers then builds a mask that it would otherwise leave out, and a capture cannot read it. But it depends on no
input. So until the first layer starts, each step that works on such constants is repeated on the CPU.
"""

import threading
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from flashnorm.torch_private import current_function_mode, pytree, version

_FACTORIES = {"arange", "full", "ones", "tensor", "zeros"}
_STEPS = {"abs", "add", "and", "cumsum", "diff", "eq", "expand", "floordiv", "ge", "getitem", "gt", "le", "lt", "ne"}
_STEPS |= {"new_ones", "new_zeros", "or", "sub", "to", "unsqueeze", "view", "where"}
_IN_PLACE = ("__setitem__", "__iadd__", "__iand__", "__imul__", "__ior__", "__isub__", "__ixor__")

_twins = WeakTensorKeyDictionary()  # on the CPU, each with the version of the tensor that it stands for


def twin_of(x: Tensor) -> Tensor | None:
    twin, expected = _twins.get(x, (None, None))
    return twin if expected == version(x) else None


def _on_cpu(value: Any) -> Any:
    is_device = isinstance(value, torch.device) or (isinstance(value, str) and value.startswith("cuda"))
    return twin_of(value) if isinstance(value, Tensor) else "cpu" if is_device else value


class _Repeating(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        result, leaves = func(*args, **kwargs), pytree.tree_leaves((args, kwargs))
        are_constant = [twin_of(x) is not None for x in leaves if isinstance(x, Tensor)]
        if name in _IN_PLACE or "out" in kwargs or (name.endswith("_") and not name.endswith("__")):
            if any(are_constant):
                _twins.clear()  # its views too
        elif name.strip("_") in (_STEPS if are_constant else _FACTORIES) and all(are_constant):
            args, kwargs = pytree.tree_map(_on_cpu, (args, kwargs))
            _twins[result] = func(*args, **kwargs | ({} if are_constant else {"device": "cpu"})), version(result)
        return result


class _Scope(threading.local):
    mode: Any = None  # a `_Repeating`, while one is entered


_scope = _Scope()


def start() -> None:
    stop()
    if _scope.mode is None and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        _scope.mode = _Repeating()
        _scope.mode.__enter__()


def stop() -> None:
    """Unless another mode has been entered since. Then the owner's last hook does it."""
    if _scope.mode is not None and current_function_mode() is _scope.mode:
        _scope.mode.__exit__(None, None, None)
        _scope.mode = None
