"""What an operator's forward keeps, and how its backward gets that back."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flashnorm.runtime.plan import Plan

Restore = Callable[[], tuple[Any, Any]]  # gives the call and its results, with None for each tensor that was not kept
Gradients = Mapping[str, Tensor | None]  # by argument


class Kept(NamedTuple):
    """Tensors, by the names of the operator's arguments and results."""

    arguments: Collection[str] | None = None  # None is all
    results: Collection[str] = ()
    returned: Collection[str] = ()  # results that the user gets too, and may change in place


class Derivative(NamedTuple):
    kept: Callable[[Any], Kept]
    # Takes the results' gradients and the arguments that want one. It alone holds what it restores, and can free it.
    gradients: Callable[[Restore, Any, Set[str]], Gradients]
    operator: Any  # that does the backward's work
    expected_call: Callable[[Any, Any], Any]  # of that operator, from the call and its results; or None
    constant_results: Collection[str] = ()
    private_results: Collection[str] = ()  # only the backward reads them, so only a second derivative reaches them


class Keeping(NamedTuple):
    """`Kept` for one call, as positions among the operator's arguments followed by its results."""

    saved: list[int]
    returned: list[int]
    spare: list[int]  # arguments that only a second run of the forward needs
    constant: list[int]
    scalars: list[Any]  # with None for each tensor
    inputs: list[str]  # the names of the autograd node's inputs


def no_second_derivative(*_: object) -> None:
    raise NotImplementedError('flashnorm\'s kernels have no second derivative; use backend("reference")')


@functools.cache
def _nothing(device: torch.device) -> Tensor:
    return torch.empty(0, device=device)


def _witness(x: Tensor) -> tuple[Tensor, int]:
    """A tensor that shares x's version counter but not its memory, and the version now."""
    counter = x.detach()
    counter.data = _nothing(x.device)
    return counter, x._version


def _changed(witnesses: list[tuple[Tensor, int]]) -> bool:
    return any([counter._version != version for counter, version in witnesses])


class Autograd:
    """The forward runs again if the user has changed a result that the backward reads, or if it was traced without
    gradients and so kept nothing. A tracer gets a copy of such a result, which its compiler removes."""

    def __init__(self, name: str, operator: Any, derivative: Derivative) -> None:
        self.operator, self.derivative, self.arguments = operator, derivative, operator.arguments
        self.positions = {name: i for i, name in enumerate([*self.arguments.names, *operator.results._fields])}
        self.private = [operator.results._fields.index(name) for name in derivative.private_results]
        methods = {"forward": staticmethod(self._forward), "backward": staticmethod(self.backward)}
        function: Any = type(name, (torch.autograd.Function,), methods)
        # (plan, flat arguments, *tensors). This skips Function.apply's own Python, which serves only torch.func.
        self.apply = super(torch.autograd.Function, function).apply  # type: ignore[misc]

    def keeping(self, flat: Sequence[Any], results: Sequence[Any], *, direct: bool) -> Keeping:
        """`direct` is for `apply`, and not for the registered operator."""
        call, values, names = self.arguments.unflatten(flat), [*flat, *results], self.arguments.names

        def present(fields: Iterable[str]) -> list[int]:
            return [self.positions[name] for name in fields if values[self.positions[name]] is not None]

        kept, tensors = (
            self.derivative.kept(call) if call.for_backward else Kept(),
            [names[i] for i in self.arguments.tensors],
        )
        saved = present([*(tensors if kept.arguments is None else kept.arguments), *kept.results])
        returned = present(kept.returned)
        spare = [i for i in present(tensors) if i not in saved] if returned else []
        scalars = [None if name in tensors else x for name, x in zip(names, flat, strict=True)] + [None] * len(results)
        inputs = ["plan", "flat", *[names[i] for i in present(tensors)]] if direct else names
        return Keeping(saved, returned, spare, present(self.derivative.constant_results), scalars, inputs)

    def _forward(self, ctx: Any, plan: Plan, flat: Sequence[Any], *_: Tensor) -> tuple[Tensor | None, ...]:
        results: tuple[Tensor | None, ...] = plan.program.run(flat)
        self._save(ctx, plan.keeping, [*flat, *results])
        return results

    def setup_context(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        results = (output,) if isinstance(output, Tensor) else output
        keeping, values = self.keeping(inputs, results, direct=False), [*inputs, *results]
        if torch._C._len_torch_dispatch_stack() or any([type(values[i]) is not Tensor for i in keeping.returned]):
            for i in keeping.returned:
                values[i] = values[i].clone()
            keeping = keeping._replace(saved=keeping.saved + keeping.returned, returned=[], spare=[])
        self._save(ctx, keeping, values)

    @staticmethod
    def _save(ctx: Any, keeping: Keeping, values: list[Any]) -> None:
        saved, ctx.keeping = [values[i] for i in keeping.saved], keeping
        if keeping.returned:
            returned, spare = [values[i] for i in keeping.returned], [values[i] for i in keeping.spare]
            ctx.witnesses = list(map(_witness, returned)), [_witness(x) for x in spare if not x.is_inference()]
            # `.data` has a version counter of its own, so autograd raises no error.
            saved += [x.clone() if x.is_inference() else x.data for x in returned + spare]
        ctx.save_for_backward(*saved)
        if keeping.constant:
            ctx.mark_non_differentiable(*[values[i] for i in keeping.constant])
        ctx.set_materialize_grads(False)

    def _restore(self, ctx: Any) -> tuple[Any, Any]:
        keeping = ctx.keeping
        values = keeping.scalars.copy()
        for i, x in zip(keeping.saved + keeping.returned + keeping.spare, ctx.saved_tensors, strict=True):
            values[i] = x
        ctx.maybe_clear_saved_tensors()
        call = self.arguments.unflatten(values)
        # For a second derivative too, since `.data` is cut off from the graph.
        stale = keeping.returned and (_changed(ctx.witnesses[0]) or torch.is_grad_enabled())
        if call.for_backward and not stale:
            return call, self.operator.results._make(values[len(self.arguments.names) :])
        if stale and _changed(ctx.witnesses[1]):
            raise RuntimeError("flashnorm has no gradient for a call whose result and input were both changed in place")
        call = call._replace(for_backward=True)
        return call, self.operator(call)

    def backward(self, ctx: Any, *upstreams: Tensor | None) -> tuple[Tensor | None, ...]:
        names = ctx.keeping.inputs
        if not any([x is not None for x in upstreams]):
            return (None,) * len(names)
        if any([upstreams[i] is not None for i in self.private]):
            no_second_derivative()
        wanted = set(itertools.compress(names, ctx.needs_input_grad))
        found = self.derivative.gradients(lambda: self._restore(ctx), self.operator.results._make(upstreams), wanted)
        return tuple([found.get(name) if name in wanted else None for name in names])
