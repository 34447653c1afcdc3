"""Captures a step in a CUDA graph, and tells beforehand whether that can work: a failed capture is hard to undo."""

import contextlib
import functools
import gc
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from flashnorm import torch_private
from flashnorm.torch_private import pytree

_SYNCING_TAGS = frozenset([torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape])
_INDEXING = ("index", "index_put", "index_put_")
_COPYING = ("_to_copy", "copy_")
_SHARES_ITS_GENERATOR = torch.__version__ < "2.13"  # a capture then makes each draw of another thread fail

_lock = threading.RLock()  # held during a capture
_generating: list[object] = []
# cuBLAS has a workspace for each stream, which lies in the first graph's pool. So only a pool's graphs share a stream.
_stream_numbers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def _syncs(func: Any, inputs: list[Tensor], outputs: list[Tensor]) -> bool:
    name = func.overloadpacket.__name__
    if name in _INDEXING:
        return any([x.dtype == torch.bool or x.device != inputs[0].device for x in inputs[1:] if x.dim() > 0])
    if name in _COPYING:
        return len({x.device for x in inputs + outputs}) > 1
    if name == "lift_fresh":
        return outputs[0].device.type != "cpu"
    return inputs[0].dtype != torch.bfloat16 if name == "_grouped_mm" else not _SYNCING_TAGS.isdisjoint(func.tags)


class SyncWatch(torch_private.DispatchMode):
    """Notes the first operator that waits for the GPU, or copies to or from it."""

    found: str | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.is_inference_mode_enabled():  # a composite operator then arrives whole, and would hide its parts
            with self:
                if (result := func.decompose(*args, **kwargs or {})) is not NotImplemented:
                    return result
        result = func(*args, **kwargs or {})
        inputs, outputs = [[x for x in pytree.tree_leaves(y) if isinstance(x, Tensor)] for y in (args, result)]
        if self.found is None and _syncs(func, inputs, outputs):
            self.found = f"the model's step syncs with the host, in {func.overloadpacket}"
        return result


@contextlib.contextmanager
def generating() -> Iterator[None]:
    """Around each call of `generate`. None starts during a capture."""
    with _lock:
        _generating.append(call := object())
    try:
        yield
    finally:
        _generating.remove(call)


def can_capture(x: Tensor) -> bool:
    return x.device.type == "cuda"


@functools.cache
def _side_stream(device: torch.device, number: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _on(side: torch.cuda.Stream) -> Iterator[None]:
    """In the current stream's order."""
    side.wait_stream(current := torch.cuda.current_stream(side.device))
    try:
        with torch.cuda.stream(side):
            yield
    finally:
        current.wait_stream(side)


class EarlyReplay:
    """On the graph's own stream, so that the host can read the current stream's results without waiting for it."""

    def __init__(self, graph: Any, device: torch.device) -> None:
        self.side = _side_stream(device, _stream_numbers[graph])
        self.side.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(self.side):
            graph.replay()

    def join(self) -> None:
        torch.cuda.current_stream(self.side.device).wait_stream(self.side)


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """To collect an old graph would break a capture. And a graph must make its own casts, since any thread may free
    those in autocast's cache."""
    collects, caches = gc.isenabled(), torch.is_autocast_cache_enabled()
    gc.disable()
    torch.set_autocast_cache_enabled(False)
    torch.clear_autocast_cache()
    try:
        yield
    finally:
        torch.clear_autocast_cache()
        torch.set_autocast_cache_enabled(caches)
        if collects:
            gc.enable()


def _others_may_draw() -> bool:
    others = [x for x in threading.enumerate() if x is not threading.current_thread()]
    works = any([not x.daemon and not isinstance(x, threading.Timer) for x in others])
    return _SHARES_ITS_GENERATOR and (len(_generating) > 1 or works)


def _captured(step: Callable[[], Tensor], pool: Any) -> tuple[Any, Tensor]:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool=pool, capture_error_mode="thread_local")
    try:
        return graph, step()
    finally:
        graph.capture_end()


def _recover(pool: Any, device: torch.device) -> None:
    """A failed capture may leave the allocator and the random generator capturing. A sound one resets the latter."""
    with contextlib.suppress(RuntimeError):
        torch_private.stop_allocating_to(pool, device)
    with contextlib.suppress(RuntimeError):
        _captured(lambda: torch.zeros(1, device=device), None)


def capture(step: Callable[[], Tensor], device: torch.device, spent: Any) -> tuple[Any, Tensor] | str:
    """The graph and the result that it fills, or why there is none. It takes over the memory of any `spent` graph."""
    with _lock:
        if _others_may_draw():
            return "other threads are running, and before PyTorch 2.13 a capture would break their random numbers"
        if spent is None:
            taken = {*_stream_numbers.values()}
            pool, number = torch.cuda.graph_pool_handle(), next(i for i in itertools.count() if i not in taken)
        else:
            pool, number = spent.pool(), _stream_numbers[spent]
        with _on(_side_stream(device, number)), _undisturbed():
            try:
                graph, result = _captured(step, pool)
            except RuntimeError as error:  # as when another thread synchronises the whole device
                _recover(pool, device)
                return f"its capture failed: {str(error).splitlines()[0]}"
        _stream_numbers[graph] = number
        return graph, result
