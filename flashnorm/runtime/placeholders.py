"""Tensors without memory, on which a function is rehearsed to learn which operators it calls.

They allow views. Anything that would compute ends the rehearsal with `NotReplayable`, before it has any effect.
"""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from flashnorm import torch_private

_Result = TypeVar("_Result")


class NotReplayable(Exception):
    """The function does more than call our operators on views of its arguments."""


class Placeholder(Tensor):
    """A view of the tensor named `root`. Its `layout_twin` is the same view of a meta tensor."""

    root: str
    layout_twin: Tensor
    __torch_function__ = torch_private.no_torch_function

    @classmethod
    def of(cls, root: str, twin: Tensor, device: torch.device, requires_grad: bool = False) -> "Placeholder":
        x: Placeholder = torch_private.make_wrapper_subclass(
            cls, twin.shape, twin.stride(), twin.storage_offset(), None, twin.dtype, device=device
        )
        x.root, x.layout_twin = root, twin
        return x.requires_grad_() if requires_grad else x  # type: ignore[return-value]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        x, *others = args
        if not func.is_view or func is torch.ops.aten.detach.default or any([isinstance(y, Tensor) for y in others]):
            raise NotReplayable
        found = func(x.layout_twin, *others, **kwargs or {})
        twins = [found] if isinstance(found, Tensor) else found
        memory = torch_private.storage_key(x.layout_twin)
        if any([torch_private.storage_key(twin) != memory or twin.dtype != x.dtype or twin.is_neg() for twin in twins]):
            raise NotReplayable  # `reshape`, `contiguous` and `to` may copy
        views = [cls.of(x.root, twin, x.device) for twin in twins]
        return views[0] if isinstance(found, Tensor) else views


class _Scope(threading.local):
    rehearsal: Any = None  # a `fusion.rehearsal.Rehearsal`


scope = _Scope()


def current_rehearsal() -> Any:
    return None if torch.compiler.is_compiling() else scope.rehearsal


def end_rehearsal() -> None:
    """For code that must run in every call."""
    if current_rehearsal() is not None:
        raise NotReplayable


def in_every_call(function: Callable[..., _Result], *args: Any) -> _Result:
    """`function(*args)`, which may read its tensors' values. A replay calls it again, before its operator."""
    if (rehearsal := current_rehearsal()) is None:
        return function(*args)
    result: _Result = rehearsal.read(function, args)
    return result


def outside_rehearsal(function: Callable[..., _Result], *args: Any) -> _Result:
    """For work on real tensors."""
    rehearsal, scope.rehearsal = scope.rehearsal, None
    try:
        return function(*args)
    finally:
        scope.rehearsal = rehearsal
