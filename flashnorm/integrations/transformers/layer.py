"""The forward of a patched layer: it finds the program for the call, and runs that or the layer's own forward."""

import warnings
import weakref
from collections import Counter
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from flashnorm.integrations import notes
from flashnorm.integrations.notes import LayerState, Notes, Site
from flashnorm.integrations.reading import hooks
from flashnorm.integrations.reading.source import without_checkpointing
from flashnorm.integrations.transformers import captured_masks, contents
from flashnorm.integrations.transformers.devices import device_obstacle
from flashnorm.integrations.transformers.programs import Program, Signature, kind_of, make_program
from flashnorm.runtime.backend import (
    FallbackWarning,
    autocast_dtype,
    plain_library,
)
from flashnorm.runtime.operator import PLAIN_TYPES
from flashnorm.runtime.recomputation import current_region, decided
from flashnorm.spec import Fp8
from flashnorm.torch_private import runs_while_tracing

KEYWORD, PROGRAM = "flashnorm_readings", "the program"  # see `compiled_blocks`
_MOST_PROGRAMS = 256  # for a signature. Layers may differ, as in their scale.

_recipes: dict[str, "Recipe"] = {}
# The programs that graphs may take, by name. torch.compile cannot take a function that it is handed as a constant.
_programs: dict[str, Program] = {}
# Their functions, as attributes. It reads a dict once in a trace, and would miss those of a model's second tower.
_holds, _runs = ModuleType("holds"), ModuleType("runs")


class Recipe:
    """What the patched layers of one class share."""

    def __init__(self, base: type[nn.Module]) -> None:
        self.base, self.name = base, f"{base.__name__} {len(_recipes)}"
        self.layers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.programs: dict[object, list[Program]] = {}
        _recipes[self.name] = self

    @torch.compiler.disable
    def program(self, layer: nn.Module, signature: tuple[Any, ...]) -> Program:
        programs = self.programs.setdefault(signature, [])
        found = next((program for program in reversed(programs) if program.functions.holds(layer)), None)
        if found is None:
            programs.append(found := make_program(layer, self.base, Signature(*signature)))
            if len(programs) > _MOST_PROGRAMS:
                oldest = programs.pop(0).name
                for table in (_programs, vars(_holds), vars(_runs)):
                    table.pop(oldest, None)
            if found.signature.compiled:
                _programs[found.name] = found
                setattr(_holds, found.name, found.functions.holds)
                setattr(_runs, found.name, found.functions.run_unchecked)
        return found


def adopt(layer: Any) -> None:
    layer.__dict__["flashnorm_state"] = LayerState()
    layer.flashnorm_recipe.layers.add(layer)


def new_options(padding_at_ends: bool, layers: int, fp8: Fp8 = False) -> dict[str, Any]:
    """A model's layers share them. They are saved in its pickle, so they are a plain dict."""
    return {"padding_at_ends": padding_at_ends, "calls_before_warning": layers, "fp8": fp8}


def _obstacle(x: Any) -> str | None:
    """Why no program is looked for. On a CPU the reference runs, so that a patched model can be checked anywhere."""
    if plain_library.value is not None:
        return "check runs the model's own code too"
    if type(x) not in PLAIN_TYPES:
        return f"its input is a {type(x).__name__}"
    if x.dim() > 1 and (reason := device_obstacle(x)) is not None:
        return reason
    if x.dim() < 2 or x.numel() == 0 or not x.is_floating_point() or x.is_nested:
        return "its input is not [..., tokens, width], or is empty"
    return None


def _signature(x: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any], compiled: bool) -> tuple[Any, ...]:
    positional, named = tuple([kind_of(value) for value in args]), tuple([kind_of(value) for value in kwargs.values()])
    return positional, tuple(kwargs), named, x.dtype, autocast_dtype(x), compiled


def _count_idle_call(options: dict[str, Any], sites: tuple[Site, ...], calls: int = 1) -> None:
    """Warns once the model has made as many calls as it has layers, and fused nothing. A fused call ends the count."""
    if options["calls_before_warning"] > 0:
        options["calls_before_warning"] -= calls
        if options["calls_before_warning"] <= 0:
            message = f"flashnorm has fused nothing in this patched model, since {sites[0].obstacle}"
            warnings.warn(f"{message}. flashnorm.explain(model) says more.", FallbackWarning, stacklevel=2)


def _run_eagerly(recipe: Recipe, layer: Any, x: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """None if the layer is to run its own forward."""
    captured_masks.stop()
    obstacle, region = _obstacle(x), current_region()
    if region is None or not region.is_recomputation:
        program, result = _choose_and_run(recipe, layer, obstacle, x, args, kwargs)
        if region is not None:
            region.decide(id(layer), program)
        return result
    # Hooks and settings may have changed since the forward. This run may stop early, so `explain` gets no notes of it.
    program = region.decide(id(layer), None)
    if program is None or not program.fused:
        return None
    return program.functions.run_unchecked(layer, args, kwargs, Notes(program.sites, x.is_cuda), {})


def _choose_and_run(
    recipe: Recipe, layer: Any, obstacle: str | None, x: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Program | None, Any]:
    state, options = layer.flashnorm_state, layer.flashnorm_options
    if obstacle is not None:
        state.last = taken = Notes((Site(notes.WHOLE_LAYER, obstacle),), on_gpu=False)
        _count_idle_call(options, taken.sites)
        return None, None
    if (layer._forward_pre_hooks or layer._forward_hooks) and hooks.has_foreign_hooks(layer):
        contents.forget()
    signature = _signature(x, args, kwargs, False)
    program, result = state.programs.get(signature), None
    if program is not None and program.fused:
        state.last = taken = Notes(program.sites, x.is_cuda)
        result = program.functions.run(layer, args, kwargs, taken, {})
    if result is None:
        if program is None or not program.functions.holds(layer):
            program = state.programs[signature] = recipe.program(layer, signature)
        state.last = taken = Notes(program.sites, x.is_cuda)
        if not program.fused:
            _count_idle_call(options, program.sites)
            return program, None
        result = program.functions.run(layer, args, kwargs, taken, {})
    options["calls_before_warning"] = 0
    return program, result


def choose_before_graph(layer: Any, x: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """The name of the program. Checking its assumptions here takes the host less time than a graph's guards would."""
    signature, programs = _signature(x, args, kwargs, True), layer.flashnorm_state.programs
    program = programs.get(signature)
    if program is None or program.name not in _programs or not program.functions.holds(layer):
        program = programs[signature] = layer.flashnorm_recipe.program(layer, signature)
    name: str = decided((id(layer), PROGRAM), program.name)
    return name


@runs_while_tracing
def _serves(name: str, signature: tuple[Any, ...]) -> bool:
    """transformers' checkpointing may have changed the call since the program was chosen."""
    return _programs[name].signature == signature


@runs_while_tracing
def _candidates(recipe_name: str, signature: tuple[Any, ...]) -> tuple[str, ...]:
    """The programs of all layers of this class. A graph may not depend on which of them it is traced for."""
    recipe = _recipes[recipe_name]
    counts = Counter(sorted(recipe.program(layer, signature).name for layer in [*recipe.layers]))
    return tuple([name for name, _ in counts.most_common()])


def _choose_in_graph(recipe_name: str, layer: Any, signature: tuple[Any, ...], chosen: str | None) -> str | None:
    if chosen is not None and _serves(chosen, signature):
        return chosen
    for name in _candidates(recipe_name, signature):
        if getattr(_holds, name)(layer):
            return name
    return None


@runs_while_tracing
def _start_notes(recipe_name: str, name: str | None, obstacle: str | None, on_gpu: bool) -> tuple[str, bool]:
    """Their key, and whether anything is fused."""
    program = None if name is None else _programs[name]
    sites = program.sites if program else (Site(notes.WHOLE_LAYER, obstacle or "it changes while it is traced"),)
    for layer in [*_recipes[recipe_name].layers]:
        if program is None or program.functions.holds(layer):
            if program and program.fused:
                layer.flashnorm_options["calls_before_warning"] = 0
            _count_idle_call(layer.flashnorm_options, sites)
    return notes.store(Notes(sites, on_gpu), name or recipe_name), bool(program and program.fused)


def _run_in_graph(recipe_name: str, layer: Any, x: Any, args: Any, kwargs: dict[str, Any], readings: Any) -> Any:
    name, obstacle = None, _obstacle(x)
    if obstacle is None:
        name = _choose_in_graph(recipe_name, layer, _signature(x, args, kwargs, True), readings.get(PROGRAM))
    key, fuses = _start_notes(recipe_name, name, obstacle, obstacle is None and x.is_cuda)
    notes.mark_as_last(layer.flashnorm_state, key)
    return getattr(_runs, name)(layer, args, kwargs, key, readings) if name is not None and fuses else None


def patched_class(base: Any, rebuild: Callable[[type], nn.Module]) -> Any:
    """`rebuild` makes an empty layer of this class from `base`, for a copy or a pickle."""
    recipe = Recipe(base)
    name = recipe.name  # a graph would make a number symbolic

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        readings = kwargs.pop(KEYWORD, None)
        x = args[0] if args else kwargs.get("hidden_states")
        if is_compiling():
            result = _run_in_graph(name, self, x, args, kwargs, readings or {})
            return base.forward(self, *args, **kwargs) if result is None else result
        result = _run_eagerly(recipe, self, x, args, kwargs)
        return without_checkpointing(base.forward)(self, *args, **kwargs) if result is None else result

    def reduce(self: nn.Module, protocol: int) -> tuple[object, ...]:
        state = {key: value for key, value in self.__getstate__().items() if key != "flashnorm_state"}
        return rebuild, (base,), state

    # The name stays: wrapping policies and device maps go by it.
    members = {
        "forward": forward,
        "__reduce_ex__": reduce,
        "flashnorm_recipe": recipe,
        "flashnorm_base": base,
        "__module__": rebuild.__module__,
    }
    return type(base.__name__, (base,), members)
