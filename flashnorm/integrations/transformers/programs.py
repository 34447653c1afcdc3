"""Makes a layer's program: its own forward for one kind of call, with the parts that can be fused replaced."""

import itertools
import re
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import nn

from flashnorm.integrations import notes
from flashnorm.integrations.notes import Site
from flashnorm.integrations.reading import hooks, source
from flashnorm.integrations.reading.graph import Functions, Graph, Known, Step, Unreadable
from flashnorm.integrations.reading.reader import Reader
from flashnorm.integrations.transformers.attention import Attention
from flashnorm.integrations.transformers.attention_functions import first_tensor
from flashnorm.integrations.transformers.linears import Linears
from flashnorm.integrations.transformers.modules import Dtypes, Modules, looks_like_norm, looks_linear
from flashnorm.integrations.transformers.reasons import is_attention_path
from flashnorm.integrations.transformers.rewrite import PARAMETERS, Rewrite
from flashnorm.integrations.transformers.runs import outline_runs

_numbers = itertools.count()
_CACHES = ("self_attention_cache", "cross_attention_cache")
_UNMATCHED = {
    "input": "no norm feeds its linear layers and nothing else",
    "output": "its last linear layer's result is not added to a residual",
    "attention": "its attention is neither transformers' nor PyTorch's function",
}


class Signature(NamedTuple):
    """A kind of call. Each argument is given by `kind_of`."""

    args: tuple[Any, ...]
    names: tuple[str, ...]
    kwargs: tuple[Any, ...]
    dtype: torch.dtype
    autocast: torch.dtype | None
    compiled: bool


class Program(NamedTuple):
    name: str
    signature: Signature
    functions: Functions
    sites: tuple[Site, ...]
    fused: frozenset[str]  # the paths of modules. If there is none, the layer runs its own forward.


def kind_of(value: Any) -> Any:
    """Its type, or itself if it is a bool. A pair of caches comes with the types of both."""
    kind = type(value)
    if kind.__name__ == "EncoderDecoderCache":
        return kind, *[type(getattr(value, name)) for name in _CACHES]
    return value if kind is bool else kind


def _argument(expression: str, name: str, kind: Any) -> Any:
    if isinstance(kind, tuple):
        parts = {x: Step(f"{expression}.{x}", kind=inner) for x, inner in zip(_CACHES, kind[1:], strict=True)}
        return Step(expression, kind=kind[0], name=name, parts=parts)
    return None if kind is type(None) else kind if isinstance(kind, bool) else Step(expression, kind=kind, name=name)


def _is_worth_entering(module: nn.Module) -> bool:
    if looks_linear(module) or looks_like_norm(module):
        return False
    return any(map(looks_linear, module.modules())) or any(x in type(module).__name__ for x in ("Drop", "LayerScale"))


def _rewritten(
    graph: Graph, base: type[nn.Module], signature: Signature, kept: Collection[str]
) -> tuple[Reader, Rewrite]:
    graph.steps = []
    reader = Reader(graph, lambda module: module.path not in kept and _is_worth_entering(module.value), signature.dtype)
    args = tuple([_argument(f"args[{i}]", str(i), kind) for i, kind in enumerate(signature.args)])
    kwargs = {
        x: _argument(f"kwargs[{x!r}]", x, kind) for x, kind in zip(signature.names, signature.kwargs, strict=True)
    }
    forward = source.without_checkpointing(graph.assume_same(f"{graph.constant(base).source}.forward"))
    graph.result = reader.call_method(Known("layer", graph.known("layer").value, ""), forward, args, kwargs)
    if graph.result is None:
        raise Unreadable("returns nothing")
    rewrite = Rewrite(Modules(reader, Dtypes(signature.dtype, signature.autocast)))
    attention = [Attention(rewrite, step).run() for step in [*graph.steps] if first_tensor(step) is not None]
    linears, owners = Linears(rewrite, attention, signature.compiled), {step.owner for step in attention} - {""}
    linears.of_attention |= {step for step in graph.steps if step.owner in owners}  # whatever their module is called
    linears.run()
    return reader, rewrite


def _sites(found: list[Site], kept: dict[str, str]) -> tuple[Site, ...]:
    """With one for each part that has none, which says why."""
    sites = list(found)
    for part in notes.PARTS:
        reasons = [reason for path, reason in kept.items() if is_attention_path(path) == part.startswith("attention")]
        if part != notes.QK and part not in [site.part for site in found]:
            sites.append(Site(part, reasons[-1] if reasons else _UNMATCHED[part.split()[-1]]))
    return tuple(sites)


def _blocks_of_experts(layer: nn.Module) -> dict[str, str]:
    names = [name for name, child in layer.named_children() if "experts" in child._modules]
    return {name: f"{name} is a block of experts" for name in names}


def make_program(layer: nn.Module, base: type[nn.Module], signature: Signature) -> Program:
    graph, fused = Graph(layer), frozenset[str]()
    try:
        if (obstacle := hooks.global_obstacle(graph)) is not None:
            sites: tuple[Site, ...] = (Site(notes.WHOLE_LAYER, obstacle),)
        else:
            reader, rewrite = _rewritten(graph, base, signature, ())
            kept, found = _blocks_of_experts(layer) | reader.kept, rewrite.sites
            # A module with nothing fused in it, such as a block of experts, is called as it is.
            idle = {x for x in reader.entered if not any(f"{path}.".startswith(f"{x}.") for path in rewrite.fused)}
            if idle and rewrite.fused:
                rewrite = _rewritten(graph, base, signature, idle)[1]
                parts = {site.part for site in rewrite.sites}
                found = rewrite.sites + [site for site in found if site.part not in parts]
            sites, fused = _sites(found, kept), frozenset(rewrite.fused)
            if any(reason.endswith(hooks.WEIGHTS_WANTED) for reason in kept.values()):
                sites, fused = (Site(notes.WHOLE_LAYER, hooks.WEIGHTS_WANTED),), frozenset()
    except Unreadable as error:
        sites = (Site(notes.WHOLE_LAYER, re.sub("^it has had its forward", "its forward has been", f"it {error}")),)
    if not fused:
        graph.steps, graph.result = [], None
    elif not signature.compiled:
        outline_runs(rewrite)
    name = f"{base.__name__} {next(_numbers)}"
    return Program(name, signature, graph.functions(PARAMETERS, name), sites, fused)
