"""Operators in the `flashnorm` namespace. Each takes tensors and a description, looks up its plan, and runs it.

Whatever depends on a length is decided in the plan, so a traced graph has no guard on it.
"""

import functools
import sys
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from flashnorm import torch_private
from flashnorm.runtime import ahead, gpu
from flashnorm.runtime.autograd import Autograd, Derivative, no_second_derivative
from flashnorm.runtime.descriptions import SIGNATURE, Description, pack, unpack
from flashnorm.runtime.plan import Plan, Route, latest, note
from flashnorm.runtime.program import Builder
from flashnorm.runtime.revision import OVERLOAD
from flashnorm.runtime.views import Shape, View, misalignment_of

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
Planner = Callable[[Builder, Any], tuple[Sequence[View], Sequence[Route]]]  # gives the results

_LIBRARY = torch.library.Library("flashnorm", "FRAGMENT")
_FLOP_FORMULAS: dict[object, Callable[..., int]] = {}
_PLAIN_TYPES = frozenset(PLAIN_TYPES)
_MOST_PLANS = 2048
_TYPICAL_ROWS = 2048  # for the notes of a graph in which a mask picks them


def wants_gradient(tensors: Sequence[Tensor | None]) -> bool:
    return is_grad_enabled() and any([x is not None and x.requires_grad for x in tensors])


def _is_observed(tensors: Sequence[Tensor]) -> bool:
    """Whether a mode, a tracer, a transform or a tensor subclass needs to see the call."""
    return (
        not _PLAIN_TYPES.issuperset(map(type, tensors))
        or not tensors[0].is_cuda
        or not all(map(torch_private.has_storage, tensors))  # a batched gradient has none
        or torch_private.is_any_mode_active()
    )


def take_over(tensors: list[Tensor], positions: Sequence[int]) -> bool:
    """Whether the memory of those tensors would be freed with the list, so that a program may write over them. A
    retained graph, a hook or a tracer holds on to it. Memory that cannot be resized belongs to another library."""
    if not positions or is_compiling() or is_grad_enabled() or _is_observed(tensors):
        return False
    for i in positions:
        tensors[i] = tensors[i].detach()  # whoever else holds the tensor now counts as a user of its memory
    return all(
        [torch_private.storage_users(tensors[i]) == 1 and tensors[i].untyped_storage().resizable() for i in positions]
    )


def _teach_flop_counters() -> None:
    """Those that are active. Registering the formulas on import would load Triton."""
    if "torch.utils.flop_counter" in sys.modules:
        for mode in torch_private.dispatch_modes():
            counter = getattr(mode, "counter", None)
            if isinstance(counter, sys.modules["torch.utils.flop_counter"].FlopCounterMode):
                counter.flop_registry = _FLOP_FORMULAS | counter.flop_registry


class Request(NamedTuple):
    """All that a plan depends on."""

    operator: "Operator"
    description: Description
    for_backward: bool
    layouts: tuple[tuple[Any, ...], ...]  # of each tensor: its dtype, shape, strides and misalignment
    device: torch.device
    card: gpu.Gpu
    deterministic: bool

    def written(self, reversed_choices: Collection[Hashable] = ()) -> tuple[Builder, Any, Any, Any]:
        """A builder with its program, the call, its results and its routes. See `Builder.by_size`."""
        views = [View(i, dtype, tuple(shape), *rest) for i, (dtype, shape, *rest) in enumerate(self.layouts)]
        call = _unpacked(views, *self.description, self.for_backward)
        build = Builder(self.card, self.device, views, self.deterministic, reversed_choices)
        return build, call, *self.operator.planner(build, call)

    def backward(self, call: Any, results: Sequence[View]) -> "Request | None":
        """For contiguous gradients of all results."""
        derivative = self.operator.derivative
        if derivative is None or not self.for_backward or (expected := derivative.expected(call, results)) is None:
            return None
        views, description = pack(expected)
        layouts = tuple([(x.dtype, x.shape, x.strides, x.misalignment) for x in views])
        return self._replace(operator=derivative.operator, description=description, for_backward=False, layouts=layouts)


def _unpacked(operands: Sequence[Any], sizes: Any, reals: Any, text: str, for_backward: bool) -> Any:
    call = unpack(operands, sizes, reals, text)
    return call._replace(for_backward=True) if for_backward else call


def _views_of(tensors: Sequence[Tensor]) -> list[View]:
    return [View(i, x.dtype, tuple(x.shape), x.stride()) for i, x in enumerate(tensors)]


@functools.lru_cache(maxsize=_MOST_PLANS)
def _plan(request: Request) -> Plan:
    operator, (build, call, results, routes) = request.operator, request.written()

    def backward() -> Plan | None:
        following = request.backward(call, results)
        return None if following is None else _plan(following)

    keeping = operator.autograd.keeping(call, request.description, build.arguments) if request.for_backward else None
    return Plan(tuple(routes), build.finish(results), backward, keeping, request)


caches_of_plans: list[Callable[[], None]] = [_plan.cache_clear]


def forget_plans() -> None:
    for clear in caches_of_plans:
        clear()


def ready(plan: Plan) -> Plan:
    """The plan for the current stream, with its kernels loaded."""
    if plan.program.depends_on_sms and (sms := gpu.available_sms(card := plan.request.card)) < card.sms:
        plan = _plan(plan.request._replace(card=card._replace(sms=sms)))
    note(plan)
    if plan.program.actions is None:
        plan.program.load(lambda: backward.program.kernels if (backward := plan.backward()) else [])
        ahead.note_new_plan(plan.request)
    return plan


def _hints(sizes: Sequence[Any]) -> tuple[Any, ...]:
    hints = [size.node.hint if isinstance(size, (torch.SymInt, torch.SymFloat)) else size for size in sizes]
    return tuple([_TYPICAL_ROWS if hint is None else hint for hint in hints])


class _Carried(torch.autograd.Function):
    """`x`, with its gradient sent to `result`. That is what a registered operator returns in place of an argument."""

    @staticmethod
    def forward(ctx: object, x: Tensor, result: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: object, upstream: Tensor) -> tuple[None, Tensor]:
        return None, upstream


class Operator:
    """A `torch.library` operator with its fake implementation and its derivative.

    The dispatcher and its autograd wrapper cost the host more than the rest of a call. So a call that nothing observes,
    eager or from a compiled graph, skips them and runs the same functions.
    """

    def __init__(
        self,
        name: str,
        *,
        shapes: Callable[[Any], Sequence[Shape]],
        planner: Planner,
        derivative: Derivative | None = None,
        flops: Callable[[Any, Sequence[Tensor]], int] | None = None,
    ) -> None:
        """The functions get the call with views for its tensors. With a `derivative`, a call has a field
        `for_backward`, which is set here. Like PyTorch's own formulas, `flops` counts matrix products only."""
        self.shapes, self.planner, self.derivative = shapes, planner, derivative
        schema = f"{name}.{OVERLOAD}(Tensor[] tensors, {SIGNATURE}, bool for_backward) -> Tensor[]"
        _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        self.registered = getattr(getattr(torch.ops.flashnorm, name), OVERLOAD)
        if flops is not None:
            _FLOP_FORMULAS[self.registered.overloadpacket] = lambda *flat, **_: flops(self.call_of(*flat), flat[0])
        _LIBRARY.impl(self.registered, self._run, "CompositeExplicitAutograd")
        torch.library.register_fake(self.registered, self._fake, lib=_LIBRARY)
        torch.library.register_vmap(self.registered, self._for_each_sample, lib=_LIBRARY)
        self.autograd: Any = None if derivative is None else Autograd(name, self, derivative)
        torch.library.register_autograd(
            self.registered,
            no_second_derivative if self.autograd is None else self.autograd.registered_backward,
            setup_context=None if self.autograd is None else self.autograd.setup_context,
            lib=_LIBRARY,
        )
        self._dispatch = torch_private.intercept(self.registered, self._from_graph)

    @staticmethod
    def call_of(tensors: Sequence[Tensor], *rest: Any) -> Any:
        """From the registered operator's arguments."""
        return _unpacked(_views_of(tensors), *rest)

    def _fake(self, tensors: list[Tensor], *rest: Any) -> list[Tensor]:
        return [
            tensors[0].new_empty_strided(shape.sizes, shape.strides, dtype=shape.dtype)
            if shape.broadcast or shape.transposed
            else tensors[0].new_empty(shape.sizes, dtype=shape.dtype)
            for shape in self.shapes(self.call_of(tensors, *rest))
        ]

    def _for_each_sample(self, batch: Any, axes: Any, tensors: list[Tensor], *rest: Any) -> tuple[Any, Any]:
        """Only a backward gets here, under `torch.vmap` of `autograd.grad`."""
        pairs = list(zip(tensors, axes[0], strict=True))
        samples = [[x if axis is None else x.select(axis, i) for x, axis in pairs] for i in range(batch.batch_size)]
        results = [torch.stack(each) for each in zip(*[self.registered(x, *rest) for x in samples], strict=True)]
        return results, [0] * len(results)

    def plan_for(self, tensors: Sequence[Tensor], description: Description, for_backward: bool) -> Plan:
        layouts, device = (
            tuple([(x.dtype, x.shape, x.stride(), misalignment_of(x)) for x in tensors]),
            tensors[0].device,
        )
        card, deterministic = gpu.describe(device.index), torch_private.is_deterministic()
        return _plan(tuple.__new__(Request, (self, description, for_backward, layouts, device, card, deterministic)))

    def _plan_later(
        self, tensors: Sequence[Tensor], description: Description, for_backward: bool
    ) -> Callable[[], Plan]:
        """For a tracer's tensors, at the sizes that they are traced with."""
        layouts = tuple([(x.dtype, _hints(x.shape), _hints(x.stride()), 0) for x in tensors])
        traced = Description(_hints(description.sizes), _hints(description.reals), description.text)
        device, deterministic = tensors[0].device, torch_private.is_deterministic()
        return lambda: _plan(
            Request(self, traced, for_backward, layouts, device, gpu.describe(device.index), deterministic)
        )

    def _run(self, tensors: list[Tensor], sizes: Any, reals: Any, text: str, for_backward: bool) -> list[Tensor]:
        """A registered operator may not return an argument, so a tensor with no values takes the place of one."""
        program = ready(self.plan_for(tensors, Description(tuple(sizes), tuple(reals), text), for_backward)).program
        results: list[Tensor] = program.run([*tensors])
        for i in program.returned_arguments:
            results[i] = results[i].new_empty_strided(results[i].shape, [0] * results[i].dim())
        return results

    def _from_graph(self, *flat: Any, **keywords: Any) -> Any:
        if keywords or len(flat) != 5 or _is_observed(flat[0]) or wants_gradient(flat[0]):
            return self._dispatch(*flat, **keywords)
        return self._run(*flat)

    def execute(self, plan: Plan, tensors: list[Tensor]) -> Sequence[Tensor]:
        """For a call that nothing observes. It takes over the list, and frees each tensor after its last use."""
        plan = ready(plan)
        results: Sequence[Tensor] = (
            plan.program.run(tensors) if plan.keeping is None else self.autograd.apply(plan, *tensors)
        )
        return results

    def run(
        self, tensors: list[Tensor], description: Description, returned: Sequence[tuple[int, int]] = ()
    ) -> Sequence[Tensor]:
        """It may take over the list. `returned` pairs each result that is one of the tensors with that tensor."""
        if not is_compiling():
            differentiates = is_grad_enabled() and torch_private.any_requires_grad(*tensors)
            if not _is_observed(tensors) and not (differentiates and self.autograd is None):
                return self.execute(self.plan_for(tensors, description, differentiates), tensors)
            _teach_flop_counters()
        for_backward = self.derivative is not None and wants_gradient(tensors)
        if not torch.compiler.is_dynamo_compiling():
            latest.plan = self._plan_later(tensors, description, for_backward)
        sizes, reals, text = description
        results: list[Tensor] = [*self.registered(tensors, [*sizes], [*reals], text, for_backward)]
        for result, argument in returned:
            results[result] = _Carried.apply(tensors[argument].detach(), results[result])  # type: ignore[no-untyped-call]
        return results

    def __call__(self, call: Any) -> Sequence[Tensor]:
        return self.run(*pack(call))
