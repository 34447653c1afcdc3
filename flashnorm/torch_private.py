"""Every private name of PyTorch's that we use, so that a new release has one file to be checked against.

The names of torch.compile's tracer and of Inductor are looked up on first use: `import flashnorm` must not load them.
"""

import pkgutil
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import _get_current_function_mode as current_function_mode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode as DispatchMode
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack as dispatch_modes

_Function = TypeVar("_Function", bound=Callable[..., Any])
_C: Any = torch._C

__all__ = ["DispatchMode", "current_function_mode", "dispatch_modes", "pytree"]

any_requires_grad, has_storage = _C._any_requires_grad, _C._has_storage
count_dispatch_modes, is_jit_tracing = _C._len_torch_dispatch_stack, _C._is_tracing
is_functorch_wrapper, is_legacy_batched = (
    _C._functorch.is_functorch_wrapped_tensor,
    _C._functorch.is_legacy_batchedtensor,
)
is_deterministic = _C._get_deterministic_algorithms
no_torch_function, make_wrapper_subclass = _C._disabled_torch_function_impl, Tensor._make_wrapper_subclass
saved_tensor_hooks = _C._autograd._top_saved_tensors_default_hooks
without_torch_function, assert_on_device = _C.DisableTorchFunction, torch._assert_async
flash_attention, flash_attention_backward = (
    torch.ops.aten._flash_attention_forward,
    torch.ops.aten._flash_attention_backward,
)
scaled_mm = torch._scaled_mm
native = _C._nn  # the functions of `torch.nn.functional` that are written in C++
# Inductor's own, which take the host a third of the time. The second does not check its bounds.
empty_strided_on_gpu, reinterpret = _C._dynamo.guards._empty_strided_cuda, _C._dynamo.guards._reinterpret_tensor

_LATE = {
    "dynamo": "torch._dynamo",
    "inductor": "torch._inductor",
    "FakeTensor": "torch._subclasses:FakeTensor",
    "OptimizedModule": "torch._dynamo:OptimizedModule",
    "comptime": "torch._dynamo.comptime:comptime",
    "despite_checkpointing": "torch._dynamo.utils:_disable_side_effect_safety_checks_for_current_subtracer",
    "enable_python_dispatcher": "torch._dispatch.python:enable_python_dispatcher",
    "register_backend": "torch._dynamo:register_backend",
}


def __getattr__(name: str) -> Any:
    if name not in _LATE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(_LATE[name])


def runs_while_tracing(function: _Function) -> _Function:
    """torch.compiler.assume_constant_result, without that function's import of the whole compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def under_transform() -> bool:
    """Whether torch.func or a forward-mode derivative is at work."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def is_any_mode_active() -> bool:
    """A dispatch mode, a function mode, a transform or TorchScript's tracer."""
    return bool(count_dispatch_modes() or _C._is_torch_function_mode_enabled() or under_transform() or is_jit_tracing())


def stop_allocating_to(pool: Any, device: torch.device) -> None:
    """Raises RuntimeError unless a capture has left the allocator doing so."""
    _C._cuda_endAllocateToPool(device.index, pool)


def version(x: Tensor) -> int | None:
    """The count of changes in place, which an inference tensor does not keep."""
    return None if x.is_inference() else x._version


def storage_key(x: Tensor) -> int:
    return int(x.untyped_storage()._cdata)


def storage_users(x: Tensor) -> int:
    """The tensors that share x's memory, x among them."""
    storage = x.untyped_storage()
    return int(_C._storage_Use_Count(storage._cdata)) - 1


def is_erased(node: Any) -> bool:
    """Of an FX graph."""
    return bool(node._erased)


def spin_on_gpu(cycles: int) -> None:
    torch.cuda._sleep(cycles)


def current_stream(index: int) -> int:
    return torch._C._cuda_getCurrentRawStream(index)


def current_device() -> int:
    return torch._C._cuda_getDevice()


def with_autograd() -> Any:
    """A context for an operator's body, which otherwise runs below autograd."""
    return _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.AutogradFunctionality, False)


def intercept(overload: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a call of the operator go to `function`, and returns the dispatcher's entry that it went to before."""
    dispatch: Callable[..., Any] = overload._op
    overload._op = function
    return dispatch


def map_legacy_batch(function: Callable[[list[Any]], list[Any]], tensors: list[Any]) -> list[Any]:
    """Calls `function` for each sample of what `autograd.grad(is_grads_batched=True)` has batched."""
    # A GPU's backward runs in a thread that does not know the level, so only the tensors can tell.
    batched = next(x for x in tensors if x is not None and is_legacy_batched(x))
    level = next((i for i in range(1, 64) if not is_legacy_batched(torch._remove_batch_dim(batched, i, 0, 0))), None)
    if level is None:
        raise NotImplementedError('gradients that are batched twice need backend("reference")')
    whole = [torch._remove_batch_dim(x, level, 0, 0) if x is not None and is_legacy_batched(x) else x for x in tensors]
    count = next(len(x) for x, given in zip(whole, tensors, strict=True) if x is not given)
    samples = [[x if x is y else x[i] for x, y in zip(whole, tensors, strict=True)] for i in range(count)]
    found = [None if each[0] is None else torch.stack(each) for each in zip(*map(function, samples), strict=True)]
    return [None if x is None else torch._add_batch_dim(x, 0, level) for x in found]


def allow_graph_cache(function: Callable[..., Any]) -> None:
    """Lets PyTorch keep traced graphs that call `function`. Its arguments must then tell all that it traces to."""
    import torch._inductor.config  # noqa: PLC0415

    torch._inductor.config.unsafe_marked_cacheable_functions[f"{function.__module__}.{function.__name__}"] = ""


def is_all_dynamic() -> bool:
    """As under `dynamic=True`. Otherwise a number is symbolic only once it has changed."""
    return not torch._dynamo.config.assume_static_by_default


def current_trace() -> tuple[object, str] | None:
    """torch.compile's record of the frame that it is tracing, and a name that is the same in the next start."""
    from torch._guards import CompileContext  # noqa: PLC0415

    context = CompileContext.try_get()
    return None if context is None else (context, str(CompileContext.current_trace_id()))
