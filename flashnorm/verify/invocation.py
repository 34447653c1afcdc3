"""A user's call, ready to be run again and again with all its gradients."""

import dataclasses
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from flashnorm import torch_private
from flashnorm.spec import Norm, Rope, TokenResults
from flashnorm.torch_private import pytree
from flashnorm.verify.problems import Tensors

_MOST_DESCRIBED = 3
_NORM_TENSORS = ("weight", "bias", "scale", "shift")


def _mapped(value: Any, name: str, change: Callable[[str, Tensor], Tensor]) -> Any:
    """RoPE's tables get no gradient, and so are left out."""
    if isinstance(value, Tensor):
        return change(name, value) if value.is_floating_point() else value
    if isinstance(value, Norm):
        fields = {field: _mapped(getattr(value, field), f"{name}.{field}", change) for field in _NORM_TENSORS}
        return dataclasses.replace(value, **fields)
    if type(value) in (list, tuple):
        return type(value)(_mapped(x, f"{name}[{index}]", change) for index, x in enumerate(value))
    if type(value) is dict:
        return {key: _mapped(x, f"{name}[{key!r}]", change) for key, x in value.items()}
    return value


def _positional_names(function: Callable[..., Any]) -> Iterator[str]:
    parameters = inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function).parameters
    named = [x.name for x in parameters.values() if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    return itertools.chain(named, (f"args[{index}]" for index in itertools.count(len(named))))


def _leaves_under(outputs: list[Tensor]) -> Iterator[Tensor]:
    waiting = [get_gradient_edge(x).node for x in outputs if x.requires_grad]
    seen = set(waiting)
    for node in waiting:
        if hasattr(node, "variable"):
            yield node.variable
        found = [x for x in dict.fromkeys(x for x, _ in node.next_functions) if x is not None and x not in seen]
        seen.update(found)
        waiting += found


class Invocation:
    """The gradients are those of the tensors that require one, or, if none does, of all floating-point arguments."""

    def __init__(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        if not callable(function):
            raise TypeError(f"function must be a function or a module, got {type(function).__name__}")
        self.function, self.arguments = function, dict[str, Tensor]()
        self._copies: dict[int, Tensor] = {}
        self.args = [_mapped(x, name, self._own) for x, name in zip(args, _positional_names(function), strict=False)]
        self.kwargs = {name: _mapped(x, name, self._own) for name, x in kwargs.items()}
        self.parameters = dict(function.named_parameters()) if isinstance(function, torch.nn.Module) else {}
        if not any(x.requires_grad for x in (*self.arguments.values(), *self.parameters.values())):
            for x in self.arguments.values():
                x.requires_grad_()
        self.leaves: Tensors = {}
        self.upstreams: Tensors = {}

    def _own(self, name: str, x: Tensor) -> Tensor:
        """With the same memory, but apart from the user's graph."""
        if id(x) not in self._copies:
            own = x.clone() if x.is_inference() else x.detach()
            self.arguments[name] = self._copies[id(x)] = own.requires_grad_(x.requires_grad)
        return self._copies[id(x)]

    def __str__(self) -> str:
        name = getattr(self.function, "__name__", type(self.function).__name__)
        described = [
            f"{key} {list(x.shape)} {str(x.dtype).removeprefix('torch.')}" for key, x in self.arguments.items()
        ][:_MOST_DESCRIBED]
        options = [
            key if value is True or isinstance(value, (Norm, Rope, Tensor)) else f"{key}={value!r}"
            for key, value in self.kwargs.items()
            if value is True or (value is not False and isinstance(value, (Norm, Rope, Tensor, str, int, float, tuple)))
        ]
        return f"{name}({', '.join(described + options)})"

    def outputs(self, own: Callable[[Tensor], Tensor] | None = None) -> Tensors:
        given = self.args, self.kwargs
        args, kwargs = given if own is None else _mapped(given, "", lambda _, x: own(x))
        found = pytree.tree_leaves(result := self.function(*args, **kwargs))
        tensors = [x for x in found if isinstance(x, Tensor) and x.is_floating_point()]
        if not tensors:
            raise ValueError("function must return at least one floating-point tensor")
        if isinstance(result, TokenResults):
            return {name: x for name, x in result._asdict().items() if x is not None and x.is_floating_point()}
        if self.kwargs.get("return_lse") and len(tensors) == 2:
            return {"out": tensors[0], "lse": tensors[1]}
        return {"out": tensors[0]} if len(tensors) == 1 else {f"out[{i}]": x for i, x in enumerate(tensors)}

    def forward(self) -> Tensors:
        with torch.no_grad():
            return self.outputs()

    def _learn(self, outputs: Tensors) -> None:
        """From the first run: the leaves, which a function may hold itself, and a random gradient for each output."""
        names = {id(x): name for name, x in (self.parameters | self.arguments).items()}
        found = {id(x): x for x in _leaves_under(list(outputs.values()))}
        self.leaves = {name: found.pop(key) for key, name in names.items() if key in found}
        self.leaves |= {f"captured {i} {list(x.shape)}": x for i, x in enumerate(found.values())}
        for seed, (name, x) in enumerate(outputs.items()):
            generator = torch.Generator(x.device).manual_seed(seed)
            self.upstreams[name] = torch.randn(x.shape, generator=generator, device=x.device, dtype=x.dtype)

    def train(self, own: Callable[[Tensor], Tensor] | None = None) -> Tensors:
        """The outputs and the gradients. `own` gives the tensor that stands for a leaf or an upstream gradient."""
        with torch.enable_grad():
            outputs = self.outputs(own)
        if not self.upstreams:
            self._learn(outputs)
        reached = {name: x for name, x in outputs.items() if x.requires_grad}
        results = {name: x.detach() for name, x in outputs.items()}
        if not reached:
            return results
        # With edges in place of tensors, a torch function mode stays on while a checkpoint recomputes.
        # An autograd.Function passes the mode by, and so may reach a leaf itself as well as what stands for it.
        with torch_private.without_torch_function():
            edges = [(name, get_gradient_edge(x)) for name, x in self.leaves.items()]
            if own is not None:
                edges += [(name, get_gradient_edge(own(x))) for name, x in self.leaves.items() if own(x) is not x]
        gradients = torch.autograd.grad(
            [get_gradient_edge(x) for x in reached.values()],
            [edge for _, edge in edges],
            [self.upstreams[name] if own is None else own(self.upstreams[name]) for name in reached],
            allow_unused=True,
        )
        for (name, _), x in zip(edges, gradients, strict=True):
            if x is not None:
                results[f"d {name}"] = results[f"d {name}"] + x if f"d {name}" in results else x
        return results

    @property
    def device(self) -> torch.device:
        """Once it has run."""
        return next(iter(self.upstreams.values())).device
