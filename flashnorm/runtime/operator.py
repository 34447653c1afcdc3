"""Operators in the `flashnorm` namespace. Each describes its call, looks up the plan, and runs it.

Whatever depends on a length is decided in the plan, so a traced graph has no guard on it.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from flashnorm.runtime import gpu
from flashnorm.runtime.autograd import Autograd, Derivative, no_second_derivative
from flashnorm.runtime.plan import Plan, Route, latest, note
from flashnorm.runtime.program import Builder
from flashnorm.runtime.revision import OVERLOAD
from flashnorm.runtime.schema import Schema, traced_flatten
from flashnorm.runtime.signature import Kernel
from flashnorm.runtime.views import View, misalignment_of

PLAIN_TYPES = (Tensor, torch.nn.Parameter)

_LIBRARY = torch.library.Library("flashnorm", "FRAGMENT")
_FLOP_FORMULAS: dict[object, Callable[..., int]] = {}
_PLAIN_TYPES = frozenset(PLAIN_TYPES)
_MOST_PLANS = 2048


def wants_gradient(tensors: Sequence[Tensor | None]) -> bool:
    return is_grad_enabled() and any([x is not None and x.requires_grad for x in tensors])


def _differentiates(tensors: list[Tensor]) -> bool:
    """`wants_gradient`, in a form that is quicker but that torch.compile cannot follow."""
    return is_grad_enabled() and torch._C._any_requires_grad(*tensors)


def _is_observed(tensors: list[Tensor]) -> bool:
    """Whether a mode, a tracer, a transform or a tensor subclass needs to see the call."""
    return (
        not _PLAIN_TYPES.issuperset(map(type, tensors))
        or not tensors[0].is_cuda
        or not all(map(torch._C._has_storage, tensors))  # a batched gradient has none
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def _teach_flop_counters() -> None:
    """Those that are active. Registering the formulas on import would load Triton."""
    if "torch.utils.flop_counter" in sys.modules:
        for mode in _get_current_dispatch_mode_stack():
            counter = getattr(mode, "counter", None)
            if isinstance(counter, sys.modules["torch.utils.flop_counter"].FlopCounterMode):
                counter.flop_registry = _FLOP_FORMULAS | counter.flop_registry


@functools.lru_cache(maxsize=_MOST_PLANS)
def _plan(
    operator: "Operator", card: gpu.Gpu, device: torch.device, deterministic: bool, fields: tuple[Any, ...]
) -> Plan:
    """Each tensor among `fields` is given by its dtype, shape, strides and misalignment."""
    flat = list(fields)
    for i in operator.arguments.tensors:
        if flat[i] is not None:
            dtype, shape, strides, misalignment = flat[i]
            flat[i] = View(i, dtype, tuple(shape), strides, misalignment)
    call, build = operator.arguments.unflatten(flat), Builder(card, device, len(flat), deterministic)
    results = operator.results._make([shape and build.tensor(shape) for shape in operator.shapes(call)])
    route = operator.planner(build, call, results)

    def backward() -> Plan | None:
        if operator.derivative is None:
            return None
        expected = operator.derivative.expected_call(call, results)
        if expected is None:
            return None
        fields = [
            (x.dtype, x.shape, x.strides, x.misalignment) if isinstance(x, View) else x
            for x in traced_flatten(expected)
        ]
        return _plan(operator.derivative.operator, card, device, deterministic, tuple(fields))

    keeping = operator.autograd.keeping(flat, results, direct=True) if operator.autograd and call.for_backward else None
    return Plan(route, build.finish(results), backward, keeping)


def _traced(sizes: Sequence[Any]) -> tuple[Any, ...]:
    return tuple([size.node.hint if isinstance(size, torch.SymInt) else size for size in sizes])


def _backward_kernels(plan: Plan) -> list[Kernel]:
    backward = plan.backward() if plan.keeping else None
    return [] if backward is None else list(backward.program.kernels)


forget_plans = _plan.cache_clear


class Operator:
    """A `torch.library` operator with its fake implementation and its derivative.

    With as many arguments as ours have, the dispatcher and its autograd wrapper cost the host more than the rest of
    a call. So a call that nothing observes, eager or from a compiled graph, skips them and runs the same functions.
    """

    def __init__(
        self,
        name: str,
        call: Any,
        results: Any,
        *,
        shapes: Callable[[Any], Any],
        planner: Callable[[Builder, Any, Any], Route],
        derivative: Derivative | None = None,
        flops: Callable[[Any], int] | None = None,
    ) -> None:
        """`call` and `results` are named tuples, and the call's first field is a tensor. `shapes` gives a Shape or None
        for each result. With a `derivative`, the call has a field `for_backward`, which is set here. Like PyTorch's own
        formulas, `flops` counts matrix products only."""
        self.arguments, self.results = Schema(call), results
        self.shapes, self.planner, self.derivative = shapes, planner, derivative
        # A result of None is an undefined tensor. PyTorch's fallback for batched gradients takes no other kind.
        returned = ", ".join(["Tensor"] * len(results._fields))
        _LIBRARY.define(f"{name}.{OVERLOAD}({self.arguments}) -> ({returned})", tags=(torch.Tag.pt2_compliant_tag,))
        self.registered = getattr(getattr(torch.ops.flashnorm, name), OVERLOAD)
        if flops is not None:
            _FLOP_FORMULAS[self.registered.overloadpacket] = lambda *flat, **_: flops(self.arguments.unflatten(flat))
        _LIBRARY.impl(self.registered, self._run, "CompositeExplicitAutograd")
        torch.library.register_fake(self.registered, self._fake, lib=_LIBRARY)
        self.for_backward = None if derivative is None else self.arguments.names.index("for_backward")
        self.autograd = None if derivative is None else Autograd(name, self, derivative)
        torch.library.register_autograd(
            self.registered,
            no_second_derivative if self.autograd is None else self.autograd.backward,
            setup_context=None if self.autograd is None else self.autograd.setup_context,
            lib=_LIBRARY,
        )
        # A compiled graph calls `registered`, which hands its arguments to `_op`.
        self._dispatch, self.registered._op = self.registered._op, self._from_graph

    def _fake(self, *flat: Any) -> Any:
        def allocate(shape: Any) -> Tensor:
            if shape.hollow or shape.transposed:
                return flat[0].new_empty_strided(shape.sizes, shape.strides, dtype=shape.dtype)  # type: ignore[no-any-return]
            return flat[0].new_empty(shape.sizes, dtype=shape.dtype)  # type: ignore[no-any-return]

        results = [shape and allocate(shape) for shape in self.shapes(self.arguments.unflatten(flat))]
        return tuple(results) if len(results) > 1 else results[0]

    def _loaded_plan(self, flat: Sequence[Any]) -> Plan:
        fields = list(flat)
        for i in self.arguments.tensors:
            if (x := flat[i]) is not None:
                fields[i] = x.dtype, x.shape, x.stride(), misalignment_of(x)
        device, deterministic = flat[0].device, torch._C._get_deterministic_algorithms()
        card = gpu.describe(device.index)
        plan = _plan(self, card, device, deterministic, tuple(fields))
        if plan.program.depends_on_sms and (sms := gpu.available_sms(card)) < card.sms:
            plan = _plan(self, card._replace(sms=sms), device, deterministic, tuple(fields))
        note(plan)
        if plan.program.actions is None:
            plan.program.load(lambda: _backward_kernels(plan))
        return plan

    def _plan_later(self, flat: Sequence[Any]) -> Callable[[], Plan]:
        """For a tracer's tensors, at the sizes that they are traced with."""
        fields = [
            (x.dtype, _traced(x.shape), _traced(x.stride()), 0) if isinstance(x, Tensor) else _traced([x])[0]
            for x in flat
        ]
        device, deterministic = flat[0].device, torch._C._get_deterministic_algorithms()
        return lambda: _plan(self, gpu.describe(device.index), device, deterministic, tuple(fields))

    def _run(self, *flat: Any) -> Any:
        results = self._loaded_plan(flat).program.run(flat)
        return results if len(results) > 1 else results[0]

    def _from_graph(self, *flat: Any, **keywords: Any) -> Any:
        if not keywords and len(flat) == len(self.arguments.names):
            tensors = self.arguments.tensors_in(flat)
            if not (_is_observed(tensors) or _differentiates(tensors)):
                return self._run(*flat)
        return self._dispatch(*flat, **keywords)

    def _through_dispatcher(self, flat: list[Any]) -> Any:
        if self.for_backward is not None and wants_gradient([x for x in flat if isinstance(x, Tensor)]):
            flat[self.for_backward] = True
        if not torch.compiler.is_dynamo_compiling():
            latest.plan = self._plan_later(flat)
        results = self.registered(*flat)
        return self.results(results) if isinstance(results, Tensor) else self.results(*results)

    def __call__(self, call: Any) -> Any:
        if is_compiling():
            return self._through_dispatcher(traced_flatten(call))
        flat = list(self.arguments.flatten(call))
        tensors = self.arguments.tensors_in(flat)
        differentiates = _differentiates(tensors)
        if _is_observed(tensors) or (differentiates and self.autograd is None):
            _teach_flop_counters()
            return self._through_dispatcher(flat)
        if not differentiates:
            return tuple.__new__(self.results, self._loaded_plan(flat).program.run(flat))
        flat[self.for_backward] = True  # type: ignore[index]
        return tuple.__new__(self.results, self.autograd.apply(self._loaded_plan(flat), flat, *tensors))  # type: ignore[union-attr]
