"""Reads what a mask or a table holds: once for each forward of a model, or once while a graph is traced."""

import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, fx

from flashnorm import torch_private
from flashnorm.integrations.transformers.mask_limits import Limit, limits_in
from flashnorm.runtime.gpu import is_captured
from flashnorm.torch_private import comptime

_Result = TypeVar("_Result")

_MOST_NODES = 200  # a mask or a table takes some dozens


class _Scope(threading.local):
    trusts_unversioned = False  # an inference tensor does not count its changes
    traced: "Example | None" = None


_scope = _Scope()
_readings: dict[tuple[Any, ...], tuple[Any, ...]] = {}


def start_forward(trusts_unversioned: bool) -> None:
    """Between forwards, a tensor may have been changed in a way that its version does not show."""
    _readings.clear()
    _scope.trusts_unversioned = trusts_unversioned


def end_forward() -> None:
    _scope.trusts_unversioned = False


def forget() -> None:
    _readings.clear()


def can_read(x: Tensor) -> bool:
    if torch.compiler.is_compiling() or torch_private.is_jit_tracing() or type(x) is not Tensor or x.is_meta:
        return False
    if torch_private.is_functorch_wrapper(x):
        return False
    return not is_captured(x)


@torch.compiler.disable
def _read_now(reader: Callable[..., _Result], arguments: tuple[Any, ...]) -> _Result:
    with torch.no_grad():
        return reader(*arguments)


def read(reader: Callable[..., _Result], *tensors: Tensor, settings: tuple[Any, ...] = ()) -> _Result:
    """`reader(*tensors, *settings)`, which may cost a sync, unless it has seen these very tensors unchanged."""
    versions = [*map(torch_private.version, tensors)]
    key = reader, settings, *map(id, tensors)
    if (entry := _readings.get(key)) and entry[1] == versions and (None not in versions or _scope.trusts_unversioned):
        result: _Result = entry[0]
        return result
    result = _read_now(reader, (*tensors, *settings))
    _readings[key] = result, versions, [weakref.ref(x, lambda _: _readings.pop(key, None)) for x in tensors]
    return result


class Example(NamedTuple):
    values: tuple[Tensor, ...] | None  # on the inputs that the graph is traced with, if they can be worked out
    inputs: frozenset[str]  # the names of the graph's tensors that they depend on
    limits: tuple[Limit, ...] | None = None  # None unless all the code that makes them is in sight


def _evaluate(node: fx.Node, values: dict[fx.Node, Any], inputs: set[str]) -> Any:
    if node not in values:
        example = node.meta.get("example_value")
        if isinstance(example, (torch.SymInt, torch.SymFloat, torch.SymBool)):
            values[node] = example.node.require_hint() if hasattr(example.node, "require_hint") else example.node.hint
        elif node.op == "placeholder":
            inputs.add(node.name)
            values[node] = node.meta["grapharg"].example.detach().clone()
        elif len(values) > _MOST_NODES or getattr(node.target, "__module__", "").startswith("flashnorm"):
            raise LookupError("it depends on much of the model")
        else:
            values[node] = None
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda x: _evaluate(x, values, inputs))
            target: Any = node.target
            function, args = (getattr(args[0], target), args[1:]) if node.op == "call_method" else (target, args)
            values[node] = function(*args, **kwargs)
    return values[node]


def _look_at_graph(context: Any) -> None:
    nodes, inputs = [proxy.node for proxy in context.get_local("tensors").as_proxy()], set[str]()
    # A change in place is no ancestor of the tensor's node.
    changed = any(node.op != "placeholder" and torch_private.version(node.meta["example_value"]) for node in nodes)
    try:
        with torch.no_grad():
            values: dict[fx.Node, Any] = {}
            found = tuple([_evaluate(node, values, inputs) for node in nodes])
    except Exception:
        found, changed = (), True
    is_whole = not changed and all(node.op != "placeholder" for node in nodes)
    limits = limits_in([*values]) if is_whole and context.get_local("with_limits").as_python_constant() else None
    _scope.traced = Example(None, frozenset(["unknown"])) if changed else Example(found, frozenset(inputs), limits)


def look_at(*tensors: Tensor, with_limits: bool = False) -> None:
    """While torch.compile traces, for a function that it runs at that time to `take_example` next."""
    comptime(_look_at_graph)


def take_example() -> Example:
    example, _scope.traced = _scope.traced, None
    return example or Example(None, frozenset(["unknown"]))
