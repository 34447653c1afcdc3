"""The forward of a model whose head and loss are fused. It runs the model's own, with a stand-in for the head."""

import functools
import inspect
import threading
import traceback
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers.loss.loss_utils import ForCausalLMLoss

from flashnorm import torch_private
from flashnorm.integrations import notes
from flashnorm.integrations.notes import Handle, Notes, Site
from flashnorm.integrations.reading.wrappers import wrapper_is_idle
from flashnorm.integrations.transformers.deferred_logits import Head, Logits
from flashnorm.runtime.operator import PLAIN_TYPES
from flashnorm.torch_private import runs_while_tracing

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_NEEDS_LOGITS = "its forward does more with the logits than scale and cap them"


class _Call(threading.local):
    """The one in progress. It is not the model's to keep: threads and DataParallel's replicas share that."""

    def __init__(self) -> None:
        self.head: Head | None = None  # the stand-in


_call = _Call()


def head_name(module: Any) -> str | None:
    """That of the child which gives a transformers model's logits."""
    has_loss = hasattr(type(module), "loss_function") and "labels" in inspect.signature(module.forward).parameters
    head = module.get_output_embeddings() if has_loss else None
    return next((name for name, child in module.named_children() if child is head), None)


def _uncompiled(function: Any) -> Any:
    return function if function is ForCausalLMLoss else getattr(function, "_torchdynamo_orig_callable", function)


def _obstacle(model: Any, base: Any, head: Any) -> str | None:
    """Code that we do not know could hand the logits to an autograd.Function, which would not see them as a tensor."""
    if not base.forward.__module__.startswith("transformers.models."):
        return "its forward is not transformers'"
    if _uncompiled(model.loss_function) is not ForCausalLMLoss or F.cross_entropy.__module__ != F.__name__:
        return "its loss function has been replaced"
    if type(head) is not nn.Linear or type(head.weight) not in PLAIN_TYPES:
        return "its head is no plain torch.nn.Linear"
    if any([getattr(head, kind) or getattr(nn.modules.module, f"_global{kind}") for kind in _HOOKS]):
        return "its head has hooks"
    is_stock = nn.Linear.forward.__module__ == nn.Linear.__module__ and F.linear is torch_private.native.linear
    is_stock = is_stock and ("forward" not in head.__dict__ or wrapper_is_idle(head, None))
    return None if is_stock else "its head's forward has been replaced"


@runs_while_tracing
def _is_called_by_cpt() -> bool:
    """That method of PEFT's passes labels, and then reads the logits. It leaves no mark on the model."""
    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
    return any("_cpt_forward" in x.f_code.co_name and x.f_globals.get("__name__") == "peft.peft_model" for x in frames)


def _new_notes(obstacle: str | None, on_gpu: bool) -> Notes:
    taken = Notes((Site(notes.LOSS, obstacle),), on_gpu)
    taken.outcomes[0] = _NEEDS_LOGITS  # until the loss is fused
    return taken


@runs_while_tracing
def _stored_notes(obstacle: str | None, on_gpu: bool) -> str:
    return notes.store(_new_notes(obstacle, on_gpu), notes.LOSS)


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


def patched_class(base: Any, name: str, rebuild: Callable[[type, str], nn.Module]) -> Any:
    """`name` is the head's. `rebuild` makes an empty model of this class, for a copy or a pickle."""
    labels_at = list(inspect.signature(base.forward).parameters).index("labels") - 1
    own_loss_function = base.loss_function.fget

    @functools.wraps(base.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        labels, head = args[labels_at] if len(args) > labels_at else kwargs.get("labels"), self._modules[name]
        obstacle = (
            _obstacle(self, base, head)
            if self.training and labels is not None
            else "it is no training call with labels"
        )
        if obstacle is None and kwargs.get("inputs_embeds") is not None and _is_called_by_cpt():
            obstacle = "PEFT's CPT reads the logits"
        given = obstacle, obstacle is None and head.weight.is_cuda
        handle: Handle = _stored_notes(*given) if torch.compiler.is_compiling() else _new_notes(*given)
        notes.mark_as_last(self.flashnorm_loss, handle)
        outer, _call.head = _call.head, None if obstacle else Head(head, handle)
        try:
            return _without_stand_ins(base.forward(self, *args, **kwargs))
        finally:
            _call.head = outer

    def head(self: Any) -> Any:
        own, stand_in = self._modules[name], _call.head
        return stand_in if stand_in is not None and stand_in.head is own else own

    def loss_function(self: Any) -> Any:
        function = own_loss_function(self)
        return function if _call.head is None else _uncompiled(function)

    def reduce(self: nn.Module, protocol: int) -> tuple[object, ...]:
        return rebuild, (base, name), {key: x for key, x in self.__getstate__().items() if key != "flashnorm_loss"}

    # transformers looks for a model's source file by its module.
    members = {"forward": forward, "__reduce_ex__": reduce, "__module__": base.__module__, name: property(head)}
    members |= {"loss_function": base.loss_function.getter(loss_function), "flashnorm_base": base}
    return type(base.__name__, (base,), members)
