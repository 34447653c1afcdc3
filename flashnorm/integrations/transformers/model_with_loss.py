"""The forward of a model whose head and loss are fused. It runs the model's own, with a stand-in for the head."""

import functools
import inspect
import threading
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss, ForMaskedLMLoss

from flashnorm.integrations import notes
from flashnorm.integrations.reading.wrappers import is_trls
from flashnorm.integrations.transformers import callers, heads
from flashnorm.integrations.transformers.deferred_logits import Head, Logits
from flashnorm.integrations.transformers.traceable_loss import traceable
from flashnorm.integrations.transformers.trl_head import with_our_head

_Rebuild = Callable[[type, str], nn.Module]  # makes an empty module of our class, for a copy or a pickle
_OF_REPLICA = "flashnorm_loss_alone"


class _Call(threading.local):
    """The one in progress. It is not the model's to keep: threads and DataParallel's replicas share that."""

    def __init__(self) -> None:
        self.head: Head | None = None  # the stand-in


_call = _Call()


def _is_cross_entropy(function: Any) -> bool:
    return function is ForCausalLMLoss or function is ForMaskedLMLoss


def _uncompiled(function: Any) -> Any:
    return function if _is_cross_entropy(function) else getattr(function, "_torchdynamo_orig_callable", function)


def _loss_function_of(model: Any) -> Any:
    """For a model that names none, transformers would log a warning, which also breaks a graph."""
    names_one = hasattr(model, "_loss_function") or getattr(model, "loss_type", None) is not None
    return _uncompiled(model.loss_function) if names_one or model.flashnorm_has_own_loss else ForCausalLMLoss


def _code_obstacle(model: Any, base: Any, home: Any) -> str | None:
    """Code that we do not know could hand the logits to an autograd.Function, which would not see them as a tensor."""
    if not base.forward.__module__.startswith("transformers.models."):
        return "its forward is not transformers'"
    function = _loss_function_of(model)
    is_stock = F.cross_entropy.__module__ == F.__name__
    is_stock = is_stock and getattr(home, "CrossEntropyLoss", nn.CrossEntropyLoss) is nn.CrossEntropyLoss
    if is_stock and _is_cross_entropy(function):
        return None
    is_stock = is_stock and getattr(function, "__module__", "").startswith("transformers.loss.")
    return "its loss is no cross-entropy of tokens" if is_stock else "its loss function has been replaced"


def _call_obstacle(model: Any, labels: Any, kwargs: dict[str, Any]) -> str | None:
    if labels is None:
        return "it is no training call with labels"
    if not (model.training or model.__dict__.get(_OF_REPLICA) or callers.wants_loss_alone(model)):
        return "in eval() mode its caller may read the logits"
    return "PEFT's CPT reads the logits" if kwargs.get("inputs_embeds") is not None and callers.is_cpt() else None


def _returned(value: Any) -> Any:
    if not isinstance(value, Logits):
        return value
    return None if value.family.is_fused else value.tensor()


def _without_stand_ins(output: Any) -> Any:
    if isinstance(output, tuple):
        return tuple([_returned(x) for x in output])
    if not any([isinstance(x, Logits) for x in output.values()]):
        return output
    return type(output)(**{name: _returned(x) for name, x in output.items()})


def _subclass(base: Any, path: str, rebuild: _Rebuild, members: dict[str, Any]) -> Any:
    """If the head is its own child, it gives out the stand-in during a call."""

    def head(self: Any) -> Any:
        own, stand_in = self._modules[path], _call.head
        return stand_in if stand_in is not None and stand_in.head is own else own

    def reduce(self: nn.Module, protocol: int) -> tuple[object, ...]:
        stock = base.flashnorm_base if "flashnorm_generates" in vars(base) else base
        return rebuild, (stock, path), {key: x for key, x in self.__getstate__().items() if key != "flashnorm_loss"}

    # transformers looks for a model's source file by its module.
    members = members | {"__reduce_ex__": reduce, "__module__": base.__module__, "flashnorm_base": base}
    return type(base.__name__, (base,), members | ({} if "." in path else {path: property(head)}))


def holder_class(base: Any, name: str, rebuild: _Rebuild) -> Any:
    """For a module inside the model that has the head as its child, such as BERT's `cls.predictions`."""
    return _subclass(base, name, rebuild, {})


def patched_class(base: Any, path: str, rebuild: _Rebuild) -> Any:
    """`path` is the head's."""
    labels_at = list(inspect.signature(base.forward).parameters).index("labels") - 1
    own_loss_function, home = base.loss_function.fget, inspect.getmodule(base.forward)
    for_graphs = traceable(base.forward)

    @functools.wraps(base.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if "flashnorm_loss" not in self.__dict__:  # a wrapper has kept this function past `unpatch`
            return base.forward(self, *args, **kwargs)
        along, outer = heads.modules_along(self, path), _call.head
        if outer is not None and outer.head is along[-1]:  # the model around this decoder computes the loss
            notes.mark_as_last(self.flashnorm_loss, outer.notes)
            return base.forward(self, *args, **kwargs)
        labels = args[labels_at] if len(args) > labels_at else kwargs.get("labels")
        obstacle = _call_obstacle(self, labels, kwargs) or _code_obstacle(self, base, home) or heads.obstacle(along)
        handle = heads.start_notes(self, obstacle, along[-1])
        _call.head = None if obstacle else Head(along[-1], handle, heads.fp8_of(self))
        try:
            own = for_graphs() if obstacle is None and torch.compiler.is_compiling() else base.forward
            return _without_stand_ins(own(self, *args, **kwargs))
        finally:
            _call.head = outer

    def loss_function(self: Any) -> Any:
        function = own_loss_function(self)
        return function if _call.head is None else _uncompiled(function)

    def set_attribute(self: Any, name: str, value: Any) -> None:
        if name == "forward" and type(value) is MethodType and is_trls(value.__func__):
            value = MethodType(with_our_head(value.__func__), value.__self__)
        base.__setattr__(self, name, value)

    def replicate(self: Any) -> Any:
        """A replica serves one call, in a thread whose stack does not show the Trainer."""
        replica = base._replicate_for_data_parallel(self)
        vars(replica)[_OF_REPLICA] = not self.training and callers.wants_loss_alone(self)
        return replica

    members = {"forward": forward, "loss_function": base.loss_function.getter(loss_function)}
    members["flashnorm_has_own_loss"] = base.loss_function is not PreTrainedModel.loss_function
    members |= {"__setattr__": set_attribute, "flashnorm_around_trl": staticmethod(with_our_head)}
    return _subclass(base, path, rebuild, members | {"_replicate_for_data_parallel": replicate})
