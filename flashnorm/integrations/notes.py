"""What a layer's last call did, for `explain`. A compiled call takes its notes while it is traced."""

import itertools
from typing import Any, NamedTuple

import torch
from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer as _despite_checkpointing

from flashnorm.runtime.backend import runs_while_tracing

PARTS = ("attention input", "qk norm and rope", "attention", "attention output", "mlp input", "mlp output")
ATTENTION_INPUT, QK, ATTENTION, ATTENTION_OUTPUT, MLP_INPUT, MLP_OUTPUT = PARTS
WHOLE_LAYER, LOSS = "whole layer", "loss"
LINEAR_INPUT, LINEAR_OUTPUT, NORM = "linear input", "linear output", "norm"  # in a graph, which need not have layers
EVERY_PART = (WHOLE_LAYER, *PARTS, LINEAR_INPUT, LINEAR_OUTPUT, NORM, LOSS)


class Site(NamedTuple):
    """A place in a layer where a part could be fused."""

    part: str
    obstacle: str | None = None  # why it is not, in any call of this program


class Notes:
    def __init__(self, sites: tuple[Site, ...], on_gpu: bool) -> None:
        self.sites, self.on_gpu = sites, on_gpu
        self.outcomes: dict[int, Any] = {}  # by site: a plan, a function that gives one, or why it kept its code


Handle = Notes | str  # a graph holds the key of its notes, since it takes no objects

_traced: dict[str, Notes] = {}
_keys = itertools.count()


def resolve(handle: Handle) -> Notes:
    return _traced[handle] if isinstance(handle, str) else handle


def store(notes: Notes) -> str:
    _traced[key := f"notes {next(_keys)}"] = notes
    return key


@runs_while_tracing
def note(handle: Handle, site: int, outcome: Any) -> bool:
    resolve(handle).outcomes[site] = outcome
    return True


class LayerState:
    """What a patched layer remembers between calls. None of it is saved with the layer."""

    def __init__(self) -> None:
        self.last: Handle | None = None
        self.programs: dict[object, Any] = {}  # the one that served last, by signature


def _set_last(state: LayerState, handle: Handle) -> None:
    state.last = handle


@runs_while_tracing
def _is_exporting() -> bool:
    """Traced by torch 2.11's compiler, PyTorch's function is always true."""
    return torch.compiler.is_exporting()


def mark_as_last(state: LayerState, handle: Handle) -> None:
    """torch.compile repeats the store after each run of its graph. A recomputation would store the same."""
    if not (torch.compiler.is_compiling() and _is_exporting()):
        _despite_checkpointing(_set_last, state, handle)


class Place(NamedTuple):
    """In a graph of the compiler backend."""

    notes: Handle
    module: str  # its path within what was compiled


# While `explain` listens, each graph that runs adds its places and its arguments.
listeners: list[list[tuple[list[Place], tuple[Any, ...]]]] = []
