"""Functions of ours that stand in torch.compile's graphs as single calls, and that its cache may keep.

That cache keys a graph by its code and its inputs. What such a function traces to depends also on our source and on the
settings that pick its route, so a digest of those is part of the call's handle for its notes.
"""

import hashlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.compiler import allow_in_graph

from flashnorm import torch_private
from flashnorm.runtime import trust
from flashnorm.runtime.backend import current_backend, substitute
from flashnorm.runtime.revision import OVERLOAD

_Function = TypeVar("_Function", bound=Callable[..., Any])

_functions: list[Callable[..., Any]] = []


def in_graph(function: _Function) -> _Function:
    _functions.append(function)
    return allow_in_graph(function)  # type: ignore[no-any-return]


def cache_key() -> str:
    """For the graph that is being traced. Each of our calls there must have it among its arguments."""
    for function in _functions:
        torch_private.allow_graph_cache(function)
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    settings = current_backend(), trust.override.value, type(substitute.value), *map(trust.fingerprint, gpus)
    return hashlib.sha256(f"{OVERLOAD} {settings}".encode()).hexdigest()[:16]
