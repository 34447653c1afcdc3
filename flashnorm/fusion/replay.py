"""Makes a function of ours cost the host little more than its launches.

Its checks and choices depend only on its arguments' layouts and on a few settings. So it is rehearsed once for each
such key, which gives one block with one plan. A later call looks that up and runs it.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from flashnorm import torch_private
from flashnorm.fusion import op
from flashnorm.fusion.rehearsal import Rehearsal, Slot, with_tensors
from flashnorm.runtime import operator, trust
from flashnorm.runtime.backend import autocast_dtype, current_backend
from flashnorm.runtime.descriptions import pack
from flashnorm.runtime.placeholders import NotReplayable, scope
from flashnorm.runtime.plan import Plan
from flashnorm.runtime.recomputation import decided
from flashnorm.runtime.seeds import new_seed
from flashnorm.runtime.views import misalignment_of
from flashnorm.spec import Norm, Rope

_Function = TypeVar("_Function", bound=Callable[..., Any])

_MOST_ENTRIES = 1024
_SELF_EVIDENT = frozenset([type(None), str, torch.dtype, torch.Size, torch.device])
_NUMBERS = frozenset([bool, int, float])  # 1, 1.0 and True are equal, and mean different things to a check
_TENSORS = frozenset(operator.PLAIN_TYPES)
_NEW = object()


def _key(x: Any, tensors: dict[int, Tensor]) -> Any:
    """Adds each tensor to `tensors`, by its id. The key tells which of them are the same."""
    kind: Any = type(x)
    if kind in _TENSORS:
        if (identity := id(x)) in tensors:
            return Tensor, [*tensors].index(identity)
        tensors[identity] = x
        return x.dtype, x.shape, x.stride(), misalignment_of(x), x.requires_grad, x.get_device()
    if kind in _NUMBERS:
        return kind, x
    if kind is Norm or kind is Rope:
        x = x.__dict__.values()
    elif kind is dict:
        kind, x = tuple(x), x.values()
    elif not isinstance(x, (tuple, list)):
        raise NotReplayable
    return kind, *[y if type(y) in _SELF_EVIDENT else _key(y, tensors) for y in x]


class _Reading(NamedTuple):
    """A function that runs in every call. What follows depends on its result."""

    function: Callable[..., Any]
    args: Any
    following: dict[Any, Any]

    def run(self, tensors: list[Tensor]) -> Any:
        return self.function(*with_tensors(self.args, lambda slot: tensors[slot.number]))


class _Replay(NamedTuple):
    plan: Plan
    seeds: int
    inputs: list[int]  # the block's, among the tensors followed by the seeds
    result: Any  # with slots

    def run(self, tensors: list[Tensor]) -> Any:
        if self.seeds:
            tensors = [*tensors, *[new_seed(self.plan.request.device) for _ in range(self.seeds)]]
        outputs, result = op.forward.execute(self.plan, [tensors[i] for i in self.inputs]), self.result
        if type(result) is Slot and result.of_block:
            return outputs[result.number]
        return with_tensors(result, lambda slot: (outputs if slot.of_block else tensors)[slot.number])


class Replayed:
    """An entry is a `_Replay`, a `_Reading`, or None if the function has to run itself."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.entries = function, dict[Any, Any]()
        _instances.add(self)

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any], unread: tuple[Any, ...] = ()) -> Any:
        """`unread` are further arguments, which the function reads only on a path that ends a rehearsal."""
        # A joined block keeps other tensors than its parts do, so a recomputation goes by its forward's modes.
        if scope.rehearsal is not None or decided("is observed", torch_private.is_any_mode_active()):
            return self.function(*args, *unread, **kwargs)
        tensors: dict[int, Tensor] = {}
        try:
            given = _key(args, tensors), (kwargs and _key(kwargs, tensors)) or None
        except (NotReplayable, RuntimeError):  # a sparse, nested or batched tensor has no strides or no address
            tensors.clear()
        if not tensors or not (first := next(iter(tensors.values()))).is_cuda:
            return self.function(*args, *unread, **kwargs)
        backend = current_backend()
        modes = is_grad_enabled(), torch_private.is_deterministic(), autocast_dtype(first)
        entry = self.entries.get(key := (given, backend, trust.override.value, modes), _NEW)
        while type(entry) is _Reading:
            entry = entry.following.get(_key((entry.run([*tensors.values()]),), tensors), _NEW)
        if type(entry) is _Replay:
            return entry.run([*tensors.values()])
        replay = self._rehearse(key, backend, args, kwargs, unread) if entry is _NEW else None
        return self.function(*args, *unread, **kwargs) if replay is None else replay()

    def _rehearse(self, key: Any, backend: str, args: Any, kwargs: Any, unread: Any) -> Callable[[], Any] | None:
        entries, differentiates = self.entries, is_grad_enabled()

        def on_reading(function: Callable[..., Any], slots: Any, result: Any) -> None:
            nonlocal entries, key
            if type(entries.get(key)) is not _Reading:
                _store(entries, key, _Reading(function, slots, {}))
            entries, key = entries[key].following, _key((result,), {id(x): x for x in rehearsal.tensors})

        rehearsal = scope.rehearsal = Rehearsal(backend, on_reading)
        try:
            args, kwargs = with_tensors((args, kwargs), rehearsal.placeholder)
            with torch.no_grad():  # so that no hook on saved tensors sees it
                block, result = rehearsal.finish(self.function(*args, *unread, **kwargs), differentiates)
        except NotReplayable:
            _store(entries, key, None)
            return None
        finally:
            scope.rehearsal, tensors = None, rehearsal.tensors
            del rehearsal.on_reading  # a cycle would keep the tensors alive
        inputs, description = pack(block)
        plan = op.forward.plan_for(inputs, description, operator.wants_gradient(inputs))
        rehearsal.plan.append(plan)
        places = {id(x): i for i, x in enumerate([*tensors, *rehearsal.seeds])}
        _store(entries, key, replay := _Replay(plan, len(rehearsal.seeds), [places[id(x)] for x in inputs], result))
        return functools.partial(replay.run, tensors)


def _store(entries: dict[Any, Any], key: Any, entry: Any) -> None:
    if len(entries) >= _MOST_ENTRIES:
        entries.clear()
    entries[key] = entry


def _forget() -> None:
    for instance in _instances:
        instance.entries.clear()


_instances: weakref.WeakSet[Replayed] = weakref.WeakSet()
operator.caches_of_plans.append(_forget)


def replayed(function: _Function) -> _Function:
    memo = Replayed(function)

    @functools.wraps(function)
    def replay_or_trace(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs) if is_compiling() else memo(args, kwargs)

    return cast(_Function, replay_or_trace)
