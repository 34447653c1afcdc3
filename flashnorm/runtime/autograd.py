"""What an operator's forward keeps, and how its backward gets that back."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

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
    gradients: Callable[[Restore, Any, Collection[str]], Gradients]
    operator: Any  # that does the backward's work
    expected_call: Callable[[Any, Any], Any]  # of that operator, from the call and its results; or None
    constant_results: Collection[str] = ()


class _Witness:
    """Tells whether a tensor was changed in place. It shares the tensor's version counter, but not its memory."""

    def __init__(self, x: Tensor) -> None:
        self._counter, self._version = x.detach(), x._version
        self._counter.data = x.new_empty(0)

    def saw_change(self) -> bool:
        return self._counter._version != self._version


class Autograd:
    """The forward runs again if the user has changed a result that the backward reads, or if it was traced without
    gradients and so kept nothing. A tracer gets a copy of such a result, which its compiler removes."""

    def __init__(self, operator: Any, derivative: Derivative) -> None:
        self.operator, self.derivative, self.arguments = operator, derivative, operator.arguments
        self.positions = {name: i for i, name in enumerate([*self.arguments.names, *operator.results._fields])}

    def function(self, name: str, run: Callable[..., Any]) -> Any:
        def forward(ctx: Any, *flat: Any) -> Any:
            results = run(*flat)
            self.save(ctx, flat, results)
            return results

        methods = {"forward": staticmethod(forward), "backward": staticmethod(self.backward)}
        return type(name, (torch.autograd.Function,), methods)

    def save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        call, positions = self.arguments.unflatten(inputs), self.positions
        results = (output,) if isinstance(output, Tensor) else output
        values, kept = [*inputs, *results], self.derivative.kept(call) if call.for_backward else Kept()
        arguments = self.arguments.tensors if kept.arguments is None else [positions[x] for x in kept.arguments]
        saved = {i: values[i] for i in (*arguments, *[positions[x] for x in kept.results]) if values[i] is not None}
        ctx.result_witnesses, ctx.argument_witnesses = [], []
        returned = [positions[x] for x in kept.returned]
        if returned and (type(values[returned[0]]) is not Tensor or torch._C._len_torch_dispatch_stack()):
            saved |= {i: values[i].clone() for i in returned}
        elif returned:
            # `.data` has a version counter of its own, so autograd raises no error.
            spare = {i: values[i] for i in self.arguments.tensors if i not in saved and values[i] is not None}
            saved |= {i: x.clone() if x.is_inference() else x.data for i, x in spare.items()}
            saved |= {i: values[i].data for i in returned}
            ctx.result_witnesses = [_Witness(values[i]) for i in returned]
            ctx.argument_witnesses = [_Witness(x) for x in spare.values() if not x.is_inference()]
        ctx.save_for_backward(*saved.values())
        ctx.positions, ctx.scalars = list(saved), [*inputs, *[None] * len(results)]
        for i in self.arguments.tensors:
            ctx.scalars[i] = None
        constant = [values[positions[x]] for x in self.derivative.constant_results]
        ctx.mark_non_differentiable(*[x for x in constant if x is not None])
        ctx.set_materialize_grads(False)

    def _restore(self, ctx: Any) -> tuple[Any, Any]:
        values = list(ctx.scalars)
        for i, x in zip(ctx.positions, ctx.saved_tensors, strict=True):
            values[i] = x
        ctx.maybe_clear_saved_tensors()
        remaining = iter(values)
        call = self.arguments.unflatten(remaining)
        # For a second derivative too, since `.data` is cut off from the graph.
        if call.for_backward and not any([x.saw_change() or torch.is_grad_enabled() for x in ctx.result_witnesses]):
            return call, self.operator.results._make(remaining)
        if any([x.saw_change() for x in ctx.argument_witnesses]):
            raise RuntimeError("flashnorm has no gradient for a call whose result and input were both changed in place")
        call = call._replace(for_backward=True)
        return call, self.operator(call)

    def backward(self, ctx: Any, *upstreams: Tensor | None) -> tuple[Tensor | None, ...]:
        names = self.arguments.names
        gradients: list[Tensor | None] = [None] * len(names)
        if any([x is not None for x in upstreams]):
            needed = ctx.needs_input_grad
            wanted = {names[i] for i in self.arguments.tensors if needed[i]}
            found = self.derivative.gradients(lambda: self._restore(ctx), self.operator.results(*upstreams), wanted)
            for name in wanted:
                gradients[self.positions[name]] = found.get(name)
        return tuple(gradients)
