"""Finds a model's head, says whether our functions can take its place, and keeps a call's notes for `explain`."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from flashnorm import torch_private
from flashnorm.integrations import notes
from flashnorm.integrations.notes import Handle, Notes, Site
from flashnorm.integrations.parts import Fields
from flashnorm.integrations.reading.wrappers import wrapper_is_idle
from flashnorm.integrations.transformers.modules import is_lora
from flashnorm.runtime.backend import product_dtype
from flashnorm.runtime.operator import PLAIN_TYPES
from flashnorm.spec import Fp8
from flashnorm.torch_private import runs_while_tracing

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_NOT_PLAIN = "its head is no plain torch.nn.Linear"
_NEEDS_LOGITS = "its forward uses the head for more than a cross-entropy of scaled, biased or capped logits"


def head_path(module: Any) -> str | None:
    """That of the layer which gives a transformers model's logits. A model that holds another leaves the head to that
    one, unless it only joins an encoder to a decoder: then it computes the loss itself."""
    has_loss = hasattr(type(module), "loss_function") and "labels" in inspect.signature(module.forward).parameters
    head = module.get_output_embeddings() if has_loss else None
    path = next((name for name, x in module.named_modules() if x is head), None) if head is not None else None
    if path is None or type(module).__name__.endswith("EncoderDecoderModel"):
        return path
    return None if any(map(head_path, modules_along(module, path)[:-1])) else path


def modules_along(model: Any, path: str) -> list[Any]:
    """The last is the head, or None if the path leads nowhere now."""
    found = [model]
    for name in path.split("."):
        found.append(None if found[-1] is None else found[-1]._modules.get(name))
    return found[1:]


def _is_plain(layer: Any) -> bool:
    return type(layer) is nn.Linear and type(layer.weight) in PLAIN_TYPES


def _active_adapters(head: Any) -> list[str]:
    return [] if head.disable_adapters or head.merged else [x for x in head.active_adapters if x in head.lora_A]


def _rate(dropout: Any) -> float:
    return dropout.p if type(dropout) is nn.Dropout and dropout.training else 0.0


def _adapter_obstacle(head: Any) -> str | None:
    names = _active_adapters(head)
    layers = [side[name] for name in names for side in (head.lora_A, head.lora_B)]
    dropouts = [head.lora_dropout[name] for name in names]
    if not _is_plain(head.base_layer):
        return _NOT_PLAIN
    if head.disable_adapters and head.merged:
        return "its head is about to unmerge its adapters"
    is_usual = all([name not in head.lora_variant and isinstance(head.scaling[name], (int, float)) for name in names])
    is_usual = is_usual and all([type(x) in (nn.Dropout, nn.Identity) for x in dropouts])
    if not (is_usual and all([_is_plain(x) and x.bias is None for x in layers])):
        return "its head's adapter is no plain LoRA, such as DoRA or one with a bias"
    if len(names) > 1 and any([_rate(x) for x in dropouts]):
        return "its head has several active adapters, with dropout"
    dtype = product_dtype(head.base_layer.weight)
    if dtype == torch.float16 and any([product_dtype(x.weight) != dtype for x in layers]):
        return "its head's adapter is wider than fp16, where its products would underflow"
    return None


def obstacle(along: list[Any]) -> str | None:
    """`along` ends with the head. The modules before it get the logits too, and so must be as transformers has them."""
    *holders, head = along
    if found := _adapter_obstacle(head) if is_lora(head) else None if _is_plain(head) else _NOT_PLAIN:
        return found
    modules = [*holders, *head.modules()]
    if any([getattr(nn.modules.module, f"_global{kind}") or getattr(x, kind) for x in modules for kind in _HOOKS]):
        return "its head has hooks"
    is_stock = nn.Linear.forward.__module__ == nn.Linear.__module__ and F.linear is torch_private.native.linear
    is_stock = is_stock and all([type(x).forward.__module__.startswith("transformers.models.") for x in holders])
    is_stock = is_stock and all(["forward" not in x.__dict__ or wrapper_is_idle(x, None) for x in modules])
    return None if is_stock else "its head's forward has been replaced"


def fp8_of(model: Any) -> Fp8:
    fp8: Fp8 = model.__dict__.get("flashnorm_fp8", False)  # an older pickle has none
    return fp8


def as_linear(head: Any) -> Fields:
    """As `parts` takes it."""
    if not is_lora(head):
        return head.weight, head.bias, False, ()
    adapters = [
        (head.lora_A[name].weight, head.lora_B[name].weight, head.scaling[name], _rate(head.lora_dropout[name]))
        for name in _active_adapters(head)
    ]
    return head.base_layer.weight, head.base_layer.bias, False, tuple(adapters)


def _new_notes(obstacle: str | None, on_gpu: bool) -> Notes:
    taken = Notes((Site(notes.LOSS, obstacle),), on_gpu)
    taken.outcomes[0] = _NEEDS_LOGITS  # until the loss is fused
    return taken


@runs_while_tracing
def _stored_notes(obstacle: str | None, on_gpu: bool) -> str:
    return notes.store(_new_notes(obstacle, on_gpu), notes.LOSS)


def start_notes(model: Any, obstacle: str | None, head: Any) -> Handle:
    given = obstacle, obstacle is None and head.weight.is_cuda
    handle: Handle = _stored_notes(*given) if torch.compiler.is_compiling() else _new_notes(*given)
    notes.mark_as_last(model.flashnorm_loss, handle)
    return handle


def with_notes(part: Callable[..., Any]) -> Callable[..., Any]:
    """After a graph break each call has notes of its own, and a graph that took them would be compiled for each."""
    outside_graphs = torch.compiler.disable(part)

    def call(handle: Handle, *args: Any, **options: Any) -> Any:
        return (part if isinstance(handle, str) else outside_graphs)(handle, *args, **options)

    return call
