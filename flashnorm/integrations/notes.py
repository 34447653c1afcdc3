"""What a layer's last call did, for `explain`. A compiled call takes its notes while it is traced."""

import itertools
import weakref
from typing import Any, NamedTuple

import torch

from flashnorm.integrations.graph_calls import cache_key
from flashnorm.runtime.plan import Plan
from flashnorm.torch_private import current_trace, despite_checkpointing, runs_while_tracing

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
        self.outcomes: dict[int, Any] = {}  # by site: why it kept its code, or see `plan_in`


Handle = Notes | str  # a graph holds the key of its notes, since it takes no objects

_NOWHERE = "no notes"
_traced: dict[str, Notes] = {}
_keys = itertools.count()
_stored_in_trace: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def resolve(handle: Handle) -> Notes:
    if isinstance(handle, str):
        return Notes((), on_gpu=False) if handle.startswith(_NOWHERE) else _traced[handle]
    return handle


def nowhere() -> str:
    """The handle for a graph whose notes have been taken already."""
    return f"{_NOWHERE} {cache_key()}"


def store(notes: Notes, subject: str) -> str:
    """The key stands in the graph. So it is the same in each start, or PyTorch's cache would not find the graph."""
    context, trace = current_trace() or (store, str(next(_keys)))
    _stored_in_trace[context] = count = _stored_in_trace.get(context, 0) + 1
    _traced[key := f"{subject} {trace} {count} {cache_key()}"] = notes
    return key


@runs_while_tracing
def note(handle: Handle, site: int, outcome: Any) -> bool:
    resolve(handle).outcomes[site] = outcome
    return True


def plan_in(outcome: Any, *, whole: bool = False) -> Plan | None:
    """An outcome is a plan or a function that gives one, perhaps paired with the number of the site's fusion."""
    plan, fusion = outcome if type(outcome) is tuple else (outcome, 0)
    plan = plan() if callable(plan) else plan
    return plan if plan is None or whole else plan.part(fusion)  # type: ignore[no-any-return]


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
        despite_checkpointing(_set_last, state, handle)


class Place(NamedTuple):
    """In a graph of the compiler backend."""

    notes: Handle
    module: str  # its path within what was compiled


# While `explain` listens, each graph that runs adds its places and its arguments.
listeners: list[list[tuple[list[Place], tuple[Any, ...]]]] = []
