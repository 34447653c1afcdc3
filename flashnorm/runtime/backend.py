"""The backend switch, and what happens to a call that no kernel serves."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeVar, cast

import torch
from torch import Tensor

from flashnorm.runtime.placeholders import end_rehearsal, scope
from flashnorm.runtime.plan import note_unfused
from flashnorm.runtime.recomputation import decided
from flashnorm.torch_private import runs_while_tracing, under_transform

BACKENDS = ("auto", "fused", "reference")
HALF_DTYPES = (torch.bfloat16, torch.float16)

Route = Literal["fused", "composed", "reference"]
_Function = TypeVar("_Function", bound=Callable[..., Any])


class Switch:
    """A setting that `with` blocks change. The open block that was entered last decides, in whatever order they end.

    It has one value for the process, not the thread: autograd's threads must take the same route when they recompute.
    """

    def __init__(self, default: Any) -> None:
        self.value = default
        self._open: dict[object, Any] = {None: default}
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def set_to(self, value: Any) -> Iterator[None]:
        block = object()
        with self._lock:
            self.value = self._open[block] = value
        try:
            yield
        finally:
            with self._lock:
                del self._open[block]
                self.value = next(reversed(self._open.values()))


_backend = Switch("auto")
# `compare` puts a peer here, under backend("reference"). It has the reference's functions, and runs in their place.
substitute = Switch(None)
plain_library = Switch(None)  # `check` puts one here, which takes a public function's arguments before we touch them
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
    return _backend.set_to(name)


def current_backend() -> str:
    name: str = _backend.value
    if torch.compiler.is_compiling():
        return name
    return decided("backend", name) if scope.rehearsal is None else str(scope.rehearsal.backend)


def public(function: _Function) -> _Function:
    name = function.__name__

    @functools.wraps(function)
    def checked_or_ours(*args: Any, **kwargs: Any) -> Any:
        return (function if plain_library.value is None else getattr(plain_library.value, name))(*args, **kwargs)

    return cast(_Function, checked_or_ours)


@runs_while_tracing
def warn_once(message: str) -> bool:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, FallbackWarning, stacklevel=5)
    return True


def known(condition: Any) -> bool:
    """False for a condition on a traced length that may go either way. Unlike `bool`, it puts no guard on the graph."""
    if not torch.compiler.is_compiling() and isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # noqa: PLC0415

    return statically_known_true(condition)


def choose_route(x: Tensor, obstacle: Callable[[], str | None], dtype: torch.dtype | None = None) -> Route:
    """`obstacle` says why no kernel serves this half-precision GPU call, or returns None if one does. `dtype` is that
    of the products, if it is not x's."""
    dtype = dtype or x.dtype
    name, eligible = current_backend(), x.is_cuda and dtype in HALF_DTYPES
    route: Route = "reference"
    if name == "reference":
        reason = 'the backend is "reference"'
    elif not eligible:
        reason = f"the kernels take bf16 or fp16 on a GPU, not {dtype} on {x.device.type}"
    elif under_transform():  # the operators would drop a tangent without a word
        reason = "the kernels do not run under torch.func or forward-mode derivatives"
    elif (found := obstacle()) is not None:
        route, reason = "composed", found
    else:
        return "fused"
    end_rehearsal()
    if name == "fused":
        raise NotImplementedError(f"no fused kernel serves this call: {reason}")
    if eligible and name == "auto":
        warn_once(f"flashnorm is running this call unfused: {reason}")
    note_unfused(route, reason)
    return route


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype that autocast asks for on `x`'s device, or None if it is off."""
    device = "cuda" if x.is_cuda else x.device.type  # a device object takes the host longer to make
    active = device != "meta" and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if active else None


def without_autocast(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if autocast_dtype(x) is None else torch.autocast(x.device.type, enabled=False)


def product_dtype(x: Tensor) -> torch.dtype:
    """What PyTorch would round `x` to for a matrix product."""
    return x.dtype if x.dtype == torch.float64 else autocast_dtype(x) or x.dtype
