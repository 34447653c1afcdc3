"""A model's forward for torch.compile, whose own version of `nn.CrossEntropyLoss` takes nothing but tensors."""

import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch.nn.functional as F
from torch import nn

from flashnorm.integrations.reading.source import closure_of
from flashnorm.integrations.reading.wrappers import copy_of


def _loss(*args: Any, **kwargs: Any) -> Callable[[Any, Any], Any]:
    return lambda logits, target: F.cross_entropy(logits, target, *args, **kwargs)


def _with_globals(function: Any, changes: dict[str, Any]) -> Any:
    """Inside the same decorators."""
    if (inner := getattr(function, "__wrapped__", None)) is None:
        return copy_of(function, changed_globals=changes)
    names = [name for name, value in closure_of(function).items() if value is inner]
    return copy_of(function, **dict.fromkeys(names, _with_globals(inner, changes)))


def traceable(forward: Any) -> Callable[[], Any]:
    """Gives a copy that calls `F.cross_entropy` itself, or `forward` if a global that the copy froze has changed."""
    own, home = inspect.unwrap(forward), inspect.getmodule(forward)
    if home is None or "CrossEntropyLoss" not in own.__code__.co_names:
        return lambda: forward
    frozen = tuple([(name, vars(home)[name]) for name in own.__code__.co_names if name in vars(home)])
    our_nn = SimpleNamespace(**vars(nn) | {"CrossEntropyLoss": _loss})
    copy = _with_globals(forward, {"CrossEntropyLoss": _loss, "nn": our_nn})
    return lambda: copy if all([getattr(home, name) is value for name, value in frozen]) else forward
