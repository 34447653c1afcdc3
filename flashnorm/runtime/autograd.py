"""What an operator's forward keeps, and how its backward gets that back."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flashnorm import torch_private
from flashnorm.runtime.descriptions import Description
from flashnorm.runtime.plan import Plan


class Kept(NamedTuple):
    """The tensors that a backward reads."""

    positions: Sequence[int]  # among the operator's tensors followed by its results
    public: int  # the first so many results go to the user. The others are only for the backward.


class Keeping(NamedTuple):
    """What the backwards of all calls with one plan share."""

    call: Any  # with views for its tensors
    description: Description
    arguments: int
    kept: Kept
    returned: list[int]  # of the kept positions, those that the user gets too, and may change in place
    spare: list[int]  # the arguments that only a second run of the forward needs
    memo: dict[Any, Any]  # for the derivative


class Derivative(NamedTuple):
    kept: Callable[[Any], Kept]
    # From the kept tensors, the public results' gradients and whether each argument wants one. It takes over the list.
    gradients: Callable[[Keeping, list[Tensor], Sequence[Any], tuple[bool, ...]], list[Any]]
    operator: Any  # that does the backward's work
    expected: Callable[[Any, Any], Any]  # the call of that operator, from the forward's and its results; or None


def no_second_derivative(*_: object) -> None:
    raise NotImplementedError('flashnorm\'s kernels have no second derivative; use backend("reference")')


@functools.cache
def _nothing(device: torch.device) -> Tensor:
    return torch.empty(0, device=device)


def _witness(x: Tensor) -> tuple[Tensor, int | None]:
    """A tensor that shares x's version counter but not its memory, and the version now."""
    counter = x.detach()
    counter.data = _nothing(x.device)
    return counter, torch_private.version(x)


def _changed(witnesses: list[tuple[Tensor, int | None]]) -> bool:
    return any([torch_private.version(counter) != version for counter, version in witnesses])


class Autograd:
    """The forward runs again if the user has changed a result that the backward reads, or if it was traced without
    gradients and so kept nothing. A tracer gets a copy of such a result, which its compiler removes."""

    def __init__(self, name: str, operator: Any, derivative: Derivative) -> None:
        self.operator, self.derivative = operator, derivative
        methods = {"forward": staticmethod(self._forward), "backward": staticmethod(self._backward)}
        function: Any = type(name, (torch.autograd.Function,), methods)
        # Takes the plan and the tensors. This skips Function.apply's own Python, which serves only torch.func.
        self.apply = super(torch.autograd.Function, function).apply  # type: ignore[misc]

    def keeping(self, call: Any, description: Description, arguments: int) -> Keeping:
        kept = self.derivative.kept(call)
        returned = [i for i in kept.positions if 0 <= i - arguments < kept.public]
        spare = [i for i in range(arguments) if i not in kept.positions] if returned else []
        return Keeping(call, description, arguments, kept, returned, spare, {})

    def _forward(self, ctx: Any, plan: Plan, *tensors: Tensor) -> tuple[Tensor, ...]:
        results = plan.program.run([*tensors])
        self._save(ctx, plan.keeping, [*tensors, *results])
        return tuple(results)

    def setup_context(self, ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
        tensors, sizes, reals, text, for_backward = inputs
        call, values = self.operator.call_of(tensors, sizes, reals, text, True), [*tensors, *output]
        keeping = self.keeping(call, Description(tuple(sizes), tuple(reals), text), len(tensors))
        if not for_backward:
            ctx.keeping, ctx.witnesses = keeping, None
            ctx.save_for_backward(*tensors)
            ctx.set_materialize_grads(False)
            return
        if torch_private.count_dispatch_modes() or any([type(values[i]) is not Tensor for i in keeping.returned]):
            for i in keeping.returned:
                values[i] = values[i].clone()
            keeping = keeping._replace(returned=[], spare=[])
        self._save(ctx, keeping, values)

    @staticmethod
    def _save(ctx: Any, keeping: Keeping, values: list[Tensor]) -> None:
        ctx.keeping, ctx.witnesses = keeping, ()
        if keeping.returned:
            spare = [values[i] for i in keeping.spare if not values[i].is_inference()]
            ctx.witnesses = [_witness(values[i]) for i in keeping.returned], list(map(_witness, spare))
            # `.data` has a version counter of its own, so autograd raises no error.
            for i in keeping.returned + keeping.spare:
                values[i] = values[i].clone() if values[i].is_inference() else values[i].data
        ctx.save_for_backward(*[values[i] for i in (*keeping.kept.positions, *keeping.spare)])
        ctx.set_materialize_grads(False)

    def _restore(self, ctx: Any) -> list[Tensor]:
        keeping, witnesses, saved = ctx.keeping, ctx.witnesses, [*ctx.saved_tensors]
        ctx.maybe_clear_saved_tensors()
        if witnesses is not None:
            # A second derivative needs another run too, since `.data` is cut off from the graph.
            if not witnesses or not (_changed(witnesses[0]) or torch.is_grad_enabled()):
                return saved[: len(keeping.kept.positions)]
            if _changed(witnesses[1]):
                raise RuntimeError(
                    "flashnorm has no gradient for a call whose result and input were both changed in place"
                )
            by_position = dict(zip((*keeping.kept.positions, *keeping.spare), saved, strict=True))
            saved = [by_position[i] for i in range(keeping.arguments)]
        sizes, reals, text = keeping.description
        values = saved + self.operator.registered(saved, [*sizes], [*reals], text, True)
        return [values[i] for i in keeping.kept.positions]

    def _gradients(self, ctx: Any, upstreams: Sequence[Any], wanted: tuple[bool, ...]) -> list[Any]:
        keeping, present = ctx.keeping, [x for x in upstreams if x is not None]
        if not present:
            return [None] * len(wanted)
        if any([x is not None for x in upstreams[keeping.kept.public :]]):
            no_second_derivative()
        upstreams, differentiate = upstreams[: keeping.kept.public], self.derivative.gradients
        if not any(map(torch_private.is_legacy_batched, present)):
            return differentiate(keeping, self._restore(ctx), upstreams, wanted)
        kept = self._restore(ctx)
        return torch_private.map_legacy_batch(lambda own: differentiate(keeping, [*kept], own, wanted), [*upstreams])

    def _backward(self, ctx: Any, *upstreams: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *self._gradients(ctx, upstreams, ctx.needs_input_grad[1:])

    def registered_backward(self, ctx: Any, upstreams: list[Tensor | None]) -> tuple[Any, ...]:
        # PyTorch takes an empty list of numbers for one of tensors.
        of_numbers: list[Any] = [None if numbers else [] for numbers in ctx.keeping.description[:2]]
        return self._gradients(ctx, upstreams, tuple(ctx.needs_input_grad[0])), *of_numbers, None, None
