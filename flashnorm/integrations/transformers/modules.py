"""Which modules are linear layers, norms or activations that a kernel may replace. Each finding is an assumption."""

from functools import partial
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import nn

from flashnorm import probing, reference, torch_private
from flashnorm.integrations.reading import hooks
from flashnorm.integrations.reading.graph import Graph, Known, Star, Step, Unreadable, is_static
from flashnorm.integrations.reading.reader import Reader
from flashnorm.integrations.reading.source import REPLACED, is_from, require_own
from flashnorm.runtime.operator import PLAIN_TYPES

_CONV1D, _LORA = "transformers.pytorch_utils.Conv1D", "peft.tuners.lora.layer.Linear"
# These keep no state, and treat each value alike.
_HOMES_OF_ACTIVATIONS = (
    "torch.nn.modules.activation",
    "transformers.activations",
    "torch.nn.functional",
    torch_private.native.__name__,
)


class Dtypes(NamedTuple):
    stream: torch.dtype  # of the layer's input
    autocast: torch.dtype | None

    @property
    def compute(self) -> torch.dtype:
        return self.stream if self.stream == torch.float64 else self.autocast or self.stream


class Adapter(NamedTuple):
    down: Known
    up: Known
    scale: Known  # read at each call, since a schedule may change it
    rate: Known | float  # of its dropout


class Linear(NamedTuple):
    weight: Known
    bias: Known | None
    transposed: bool
    adapters: tuple[Adapter, ...] = ()


class NormModule(NamedTuple):
    argument: tuple[Any, ...]  # the first fields of a `Norm`
    weight_rank: int
    keeps_dtype: bool  # whether it gives the dtype that a kernel would, which counts unless a product rounds it anyway
    keeps_fp32: bool


def _full_name(module: nn.Module) -> str:
    return f"{type(module).__module__}.{type(module).__name__}"


def is_lora(module: nn.Module) -> bool:
    return _full_name(module) == _LORA


def looks_linear(module: nn.Module) -> bool:
    name = type(module).__name__
    return isinstance(module, nn.Linear) or "Conv1D" in name or ("Linear" in name and "Attention" not in name)


def looks_like_norm(module: nn.Module) -> bool:
    return "Norm" in type(module).__name__


def _unary_call_of(step: Any) -> Known | None:
    is_unary = isinstance(step, Step) and not step.kwargs and len(step.args or ()) == 1
    return step.callee if is_unary and step.callee and step.callee.path and isinstance(step.args[0], Step) else None


def is_linear_call(step: Any) -> bool:
    return (module := _unary_call_of(step)) is not None and looks_linear(module.value)


def is_norm_call(step: Any) -> bool:
    return (module := _unary_call_of(step)) is not None and looks_like_norm(module.value)


def assume_dependencies(graph: Graph, function: Any, owner: type | None = None) -> list[probing.Dependency]:
    found = probing.dependencies(function, owner)
    for holder, name, _ in found:
        graph.assume_same(f"{graph.constant(holder).source}.{name}")
    return found


class Modules:
    """`linear` and `norm` take a step that calls such a module. They give its parts, or why it keeps its code."""

    def __init__(self, reader: Reader, dtypes: Dtypes) -> None:
        self.reader, self.graph, self.dtypes = reader, reader.graph, dtypes

    def linear(self, step: Step) -> Linear | str:
        module = step.operands[0]
        try:
            return self._adapted(module) if is_lora(module.value) else self._plain(module)
        except Unreadable as error:
            return f"{module.path} {error}"

    def norm(self, step: Step) -> NormModule | str:
        module = step.operands[0]
        try:
            return self._norm(module)
        except Unreadable as error:
            return f"{module.path} {error}"

    def activation(self, step: Step) -> str | None:
        """The name of the one that the step computes, if it calls a module or function that the kernels have."""
        callee = step.callee
        if callee is None or step.kwargs or len(step.args or ()) != 1:
            return None
        try:
            function = self._function(callee) if callee.path is None else self._stateless_forward(callee)
        except Unreadable:
            return None
        return probing.activation_name(function, reference.ACTIVATIONS)

    def dropout(self, step: Step | None) -> Any:
        """Its rate, if the step is PyTorch's dropout of its first argument, active and not in place."""
        if step is None or step.callee is None or step.callee.value is not nn.functional.dropout or not step.args:
            return None
        defaults = {"p": 0.5, "training": True, "inplace": False}
        given = defaults | dict(zip(defaults, step.args[1:], strict=False)) | step.kwargs
        is_plain = len(step.args) <= 4 and len(given) == 3 and not any(isinstance(x, Star) for x in step.args)
        if not (is_plain and isinstance(step.args[0], Step) and is_static(given)):
            return None
        return given["p"] if self._drops(step.callee.source, *map(self.graph.render, given.values())) else None

    def _drops(self, function: str, rate: str, training: str, in_place: str) -> bool:
        """The rate is read at each call, since a schedule may change it."""
        is_rate = f"isinstance({rate}, (int, float)) and 0 < {rate} <= 1"
        is_pytorchs = is_from(self.graph.assume_same(function), nn.functional.__name__, "dropout")
        return is_pytorchs and self.graph.assume(f"{is_rate} and {training} and not {in_place}")

    def _rate_of(self, module: Known) -> Known | float:
        """For an adapter's dropout."""
        if self.reader.is_idle(module):
            return 0.0
        graph, function = self.graph, f"{self.graph.constant(nn.functional).source}.dropout"
        if type(module.value) is nn.Dropout and not hooks.call_obstacle(graph, module):
            rate, training, in_place = [
                graph.hoisted(f"{graph.fields(module)}[{x!r}]") for x in ("p", "training", "inplace")
            ]
            if is_from(self._forward(module), nn.Dropout.__module__) and self._drops(
                function, rate.source, training.source, in_place.source
            ):
                return rate
        raise Unreadable("has a dropout with hooks, or another than PyTorch's usual one")

    def _function(self, function: Known) -> Any:
        """A partial or a method is new for each layer, so the assumptions are about its parts."""
        graph, source = self.graph, function.source
        if (kind := graph.assume_same(f"type({source})")) is partial:
            graph.assume_same(f"{source}.args")
            for name in graph.assume_same(f"list({source}.keywords)"):
                graph.assume_same(f"{source}.keywords[{name!r}]")
        own = graph.assume_same(source + {partial: ".func", MethodType: ".__func__"}.get(kind, ""))
        if getattr(own, "__module__", None) not in _HOMES_OF_ACTIVATIONS:
            raise Unreadable("is no activation of PyTorch's or transformers'")
        assume_dependencies(graph, own)
        return function.value

    def _stateless_forward(self, module: Known) -> Any:
        graph, cls, forward = self.graph, type(module.value), self._forward(module)
        holds_more = module.value._parameters or module.value._buffers or module.value._modules
        if holds_more or not any(is_from(forward, home) for home in _HOMES_OF_ACTIVATIONS):
            raise Unreadable("is no activation of PyTorch's or transformers'")
        assume_dependencies(graph, forward, cls)
        for name in sorted(probing.mentions(forward, cls) & vars(module.value).keys()):
            setting = graph.known(f"{graph.fields(module)}.get({name!r})")
            if callable(setting.value):
                self._function(setting)
            else:
                graph.assume_same(setting.source)
        return partial(forward, module.value)

    def _forward(self, module: Known) -> Any:
        if (obstacle := hooks.call_obstacle(self.graph, module)) is not None:
            raise Unreadable(obstacle)
        forward = self.graph.assume_same(f"{self.graph.constant(type(module.value)).source}.forward")
        try:
            require_own(forward, type(module.value))
        except Unreadable as error:
            if str(error) == REPLACED:
                raise
        return forward

    def _parameter(self, module: Known, name: str, dtypes: tuple[torch.dtype, ...]) -> Known | None:
        graph, fields = self.graph, self.graph.fields(module)
        # FSDP's first version turns a parameter into a plain attribute, and `functional_call` into a plain tensor.
        holder = fields if name in vars(module.value) else f"{fields}['_parameters']"
        found = graph.hoisted(f"{holder}.get({name!r})")
        if found.value is not getattr(module.value, name, None):
            raise Unreadable(f"has a {name} that is no parameter")
        if found.value is None:
            graph.assume(f"{found.source} is None")
            return None
        if not graph.assume(f"type({found.source}) in {graph.constant(PLAIN_TYPES).source}"):
            raise Unreadable(f"holds a {type(found.value).__name__}")
        if self.graph.assume_same(f"{found.source}.dtype") not in dtypes:
            raise Unreadable(f"holds {found.value.dtype}")
        return found

    def _plain(self, module: Known, or_fp32: bool = False) -> Linear:
        if type(module.value) is not nn.Linear and _full_name(module.value) != _CONV1D:
            raise Unreadable(f"is a {_full_name(module.value)}")
        self._forward(module)
        if (
            self.graph.assume_same(f"{self.graph.constant(nn.functional).source}.linear")
            is not torch_private.native.linear
        ):
            raise Unreadable("calls a torch.nn.functional.linear that has been replaced")
        widens = or_fp32 or self.dtypes.autocast is not None
        dtypes = (self.dtypes.compute, *[torch.float32] * widens)
        weight, bias = self._parameter(module, "weight", dtypes), self._parameter(module, "bias", dtypes)
        if weight is None:
            raise Unreadable("has no weight")
        return Linear(weight, bias, transposed=type(module.value) is not nn.Linear)

    def _adapted(self, module: Known) -> Linear:
        graph, source, fields, child = self.graph, module.source, self.graph.fields(module), self.reader.child
        self._forward(module)
        base = self._plain(child(module, "base_layer"))
        disabled, merged = graph.assume(f"{source}.disable_adapters"), graph.assume(f"{source}.merged")
        if disabled and merged:
            raise Unreadable("is about to unmerge its adapters")
        adapters = []
        for name in () if disabled or merged else graph.assume_same(f"{source}.active_adapters"):
            if not graph.assume(f"{name!r} in {graph.fields(child(module, 'lora_A'))}['_modules']"):
                continue
            if graph.assume(f"{name!r} in {fields}['lora_variant']"):
                raise Unreadable("has a variant of LoRA, such as DoRA")
            # PEFT keeps adapters in fp32. They have the range of bf16, but their products would underflow in fp16.
            or_fp32 = self.dtypes.compute == torch.bfloat16
            down, up = (self._plain(child(child(module, side), name), or_fp32) for side in ("lora_A", "lora_B"))
            if down.bias or up.bias:
                raise Unreadable("has an adapter with a bias")
            scale, dropout = graph.hoisted(f"{fields}['scaling'][{name!r}]"), child(child(module, "lora_dropout"), name)
            if not graph.assume(f"isinstance({scale.source}, (int, float))"):
                raise Unreadable("has an adapter whose scale is no number")
            adapters.append(Adapter(down.weight, up.weight, scale, self._rate_of(dropout)))
        if len(adapters) > 1 and any(adapter.rate for adapter in adapters):
            raise Unreadable("has several active adapters, with dropout")
        return base._replace(adapters=tuple(adapters))

    def _norm(self, module: Known) -> NormModule:
        graph, cls, dtypes = self.graph, type(module.value), self.dtypes
        forward = self._forward(module)
        called = assume_dependencies(graph, forward, cls)
        weight, bias = [self._parameter(module, x, (dtypes.compute, torch.float32)) for x in ("weight", "bias")]
        for name, _ in probing.settings_of(module.value):
            graph.assume_same(f"{graph.fields(module)}.get({name!r})")
        is_pytorchs = [x.function for x in called if x.name in ("layer_norm", "rms_norm")]
        if (form := probing.norm_form(module.value)) is None or form.dimensions != 1:
            raise Unreadable(f"is a {cls.__name__}, which is no RMSNorm or LayerNorm of the last dimension")
        if not all(is_from(x, nn.functional.__name__) for x in is_pytorchs):
            raise Unreadable("calls a function of PyTorch's that has been replaced")
        alike = all(x.value.dtype == dtypes.stream for x in (weight, bias) if x) and dtypes.stream == dtypes.compute
        keeps_dtype = form.keeps_dtype and alike and not (is_pytorchs and dtypes.autocast)
        keeps_fp32 = form.keeps_dtype and all(x.value.dtype == torch.float32 for x in (weight, bias) if x)
        rank = 1 if weight is None else weight.value.dim()
        return NormModule((form.kind, weight, bias, form.eps, form.weight_offset), rank, keeps_dtype, keeps_fp32)
