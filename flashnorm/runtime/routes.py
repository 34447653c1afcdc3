"""The backend switch, and what happens to a call that no kernel serves."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

BACKENDS = ("auto", "fused", "reference")
HALF_DTYPES = (torch.bfloat16, torch.float16)

Route = Literal["fused", "composed", "reference"]
_Function = TypeVar("_Function", bound=Callable[..., Any])

# One value for the process, not the thread: autograd's threads must take the same route when they recompute.
_backend = "auto"
_warned: set[str] = set()


class FallbackWarning(UserWarning):
    """A half-precision GPU call ran without flashnorm's kernels."""


def backend(name: str) -> contextlib.AbstractContextManager[None]:
    """Selects the route for the calls inside the `with` block, in every thread.

    "auto" takes the fastest route. "fused" takes the same kernels, but raises NotImplementedError where "auto"
    would fall back. "reference" always takes plain PyTorch.
    """
    if name not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, got {name!r}")
    return _switched_to(name)


def current_backend() -> str:
    return _backend


@contextlib.contextmanager
def _switched_to(name: str) -> Iterator[None]:
    global _backend  # noqa: PLW0603
    previous, _backend = _backend, name
    try:
        yield
    finally:
        _backend = previous


def runs_while_tracing(function: _Function) -> _Function:
    """torch.compiler.assume_constant_result, without that function's import of the whole compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@runs_while_tracing
def warn_once(message: str) -> bool:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, FallbackWarning, stacklevel=5)
    return True


def choose_route(x: Tensor, obstacle: Callable[[], str | None]) -> Route:
    """`obstacle` says why no kernel serves this half-precision GPU call, or returns None if one does."""
    if _backend == "reference":
        return "reference"
    eligible = x.is_cuda and x.dtype in HALF_DTYPES
    reason = obstacle() if eligible else f"the kernels take bf16 or fp16 on a GPU, not {x.dtype} on {x.device.type}"
    if reason is None:
        return "fused"
    if _backend == "fused":
        raise NotImplementedError(f"no fused kernel serves this call: {reason}")
    if not eligible:
        return "reference"
    warn_once(f"flashnorm is running this call unfused: {reason}")
    return "composed"


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype that autocast asks for on `x`'s device, or None if it is off."""
    device = x.device.type
    active = device != "meta" and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if active else None


def cast_for_autocast(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    """Like PyTorch's own matrix products, this leaves fp64 alone."""
    return x.to(dtype) if dtype is not None and x.is_floating_point() and x.dtype != torch.float64 else x


def without_autocast(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if autocast_dtype(x) is None else torch.autocast(x.device.type, enabled=False)
