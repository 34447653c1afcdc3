"""Operators in the `flashnorm` namespace."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

_LIBRARY = torch.library.Library("flashnorm", "FRAGMENT")
PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_FLOP_FORMULAS: dict[object, Callable[..., int]] = {}


def _no_second_derivative(*_: object) -> None:
    raise NotImplementedError('flashnorm\'s kernels have no second derivative; use backend("reference")')


def wants_gradient(arguments: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any([isinstance(x, Tensor) and x.requires_grad for x in arguments])


def _is_observed(tensors: list[Tensor]) -> bool:
    """Whether a mode, a tracer, a transform or a tensor subclass needs to see the call."""
    return (
        not all([type(x) in PLAIN_TYPES and x.is_cuda for x in tensors])
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state() is not None
        or torch.overrides.has_torch_function(tensors)
    )


def _teach_flop_counters() -> None:
    """Those that are active. Registering the formulas on import would load Triton."""
    if "torch.utils.flop_counter" in sys.modules:
        for mode in _get_current_dispatch_mode_stack():
            counter = getattr(mode, "counter", None)
            if isinstance(counter, sys.modules["torch.utils.flop_counter"].FlopCounterMode):
                counter.flop_registry = _FLOP_FORMULAS | counter.flop_registry


class Operator:
    """A `torch.library` operator with its fake implementation and its derivative.

    With as many arguments as ours have, the dispatcher and its autograd wrapper cost the host more than the rest of
    a call. So a call that nothing observes skips them, and runs the same functions directly.
    """

    def __init__(
        self,
        schema: str,
        on_gpu: Callable[..., Any],
        fake: Callable[..., Any],
        derivative: tuple[Callable[..., None], Callable[..., Any]] | None = None,
        flops: Callable[..., int] | None = None,
    ) -> None:
        """`derivative` is (setup_context, backward). An operator that itself computes gradients has none. `flops`
        takes the arguments, and like PyTorch's own formulas counts matrix products only."""
        name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        if flops is not None:
            _FLOP_FORMULAS[getattr(torch.ops.flashnorm, name)] = lambda *arguments, **_: flops(*arguments)
        _LIBRARY.impl(name, on_gpu, "CUDA")
        self.registered, self.on_gpu = getattr(torch.ops.flashnorm, name).default, on_gpu
        torch.library.register_fake(self.registered, fake, lib=_LIBRARY)
        self.tensor_positions = [i for i, x in enumerate(self.registered._schema.arguments) if "Tensor" in str(x.type)]
        setup_context, backward = derivative or (None, _no_second_derivative)
        torch.library.register_autograd(self.registered, backward, setup_context=setup_context, lib=_LIBRARY)
        self.general = torch.library.get_kernel(self.registered, "AutogradCUDA")
        _LIBRARY.impl(name, self._dispatched, "AutogradCUDA", with_keyset=True)
        self.with_autograd = self.registered
        if setup_context is not None:

            def forward(ctx: Any, *arguments: Any) -> Any:
                output = on_gpu(*arguments)
                setup_context(ctx, arguments, output)
                return output

            methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
            function: Any = type(name, (torch.autograd.Function,), methods)
            self.with_autograd = function.apply

    def _tensors(self, arguments: Sequence[Any]) -> list[Tensor]:
        return [arguments[i] for i in self.tensor_positions if arguments[i] is not None]

    def _dispatched(self, keys: Any, *arguments: Any) -> Any:
        """A compiled graph's call has entered the dispatcher, but can skip the rest of it."""
        tensors = self._tensors(arguments)
        if _is_observed(tensors) or wants_gradient(tensors):
            return self.general.call_boxed(keys, *arguments)
        return self.on_gpu(*arguments)

    def __call__(self, *arguments: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.registered(*arguments)
        tensors = self._tensors(arguments)
        if _is_observed(tensors):
            _teach_flop_counters()
            return self.registered(*arguments)
        if wants_gradient(tensors):
            return self.with_autograd(*arguments)
        return self.on_gpu(*arguments)
