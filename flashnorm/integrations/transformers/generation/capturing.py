"""Captures a step in a CUDA graph, and tells beforehand whether that can work: a failed capture is hard to undo."""

import contextlib
import functools
import threading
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

_lock = threading.RLock()  # of the side streams
_generating: list[object] = []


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
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def on_side_stream(device: torch.device) -> Iterator[None]:
    """In the current stream's order. The step before a capture runs here too, so that cuBLAS has a workspace."""
    current, side = torch.cuda.current_stream(device), _side_stream(device)
    with _lock:
        side.wait_stream(current)
        try:
            with torch.cuda.stream(side):
                yield
        finally:
            current.wait_stream(side)


def _others_may_draw() -> bool:
    threads = [x for x in threading.enumerate() if not x.daemon and x is not threading.current_thread()]
    return _SHARES_ITS_GENERATOR and (len(_generating) > 1 or bool(threads))


def capture(step: Callable[[], Tensor], device: torch.device, spent: Any) -> tuple[Any, Tensor] | str:
    """The graph and the result that it fills, or why there is none. It shares the memory of any `spent` graph."""
    with on_side_stream(device):
        if _others_may_draw():
            return "other threads are running, and before PyTorch 2.13 a capture would break their random numbers"
        graph = torch.cuda.CUDAGraph()
        try:
            graph.capture_begin(pool=spent and spent.pool(), capture_error_mode="thread_local")
            try:
                return graph, step()
            finally:
                graph.capture_end()
        except RuntimeError as error:  # as when another thread synchronises the whole device
            return f"its capture failed: {str(error).splitlines()[0]}"
