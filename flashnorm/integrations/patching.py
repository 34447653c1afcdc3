"""`patch`, which gives a model's layers a subclass with our forward. Pickles name this module's public functions.

What it imports late loads torch.compile's tracer, which `import flashnorm` must not.
"""

import functools
import itertools
import weakref
from collections.abc import Collection, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from flashnorm.integrations import image_patches
from flashnorm.runtime.backend import warn_once
from flashnorm.spec import Fp8, as_fp8, require_type

_Model = TypeVar("_Model", bound=nn.Module)

# PyTorch numbers hooks from 0 in each process, so on a model from a pickle, a new hook can replace one that is there.
_HOOK_ID = -1
REPLACED = "its forward has been replaced"


def _is_checkpointed(module: nn.Module) -> bool:
    return any(cls.__name__ == "GradientCheckpointingLayer" for cls in type(module).__mro__)


def _are_halves(inner: list[nn.Module]) -> bool:
    """Of one layer, as T5 lists its attention and its MLP. A pickle may hold them patched already."""
    differ = len({*map(type, inner)}) == len(inner) > 1
    return differ and not any(_is_checkpointed(x) or hasattr(x, "flashnorm_recipe") for x in inner)


def _is_transformers_layer(module: nn.Module, is_listed: bool) -> bool:
    from flashnorm.integrations.transformers.modules import looks_like_norm, looks_linear  # noqa: PLC0415

    classes = type(module).__mro__
    if not any(cls.__module__.startswith("transformers.models.") for cls in classes):
        return False
    repeats = is_listed or _is_checkpointed(module)
    return repeats and all(any(map(test, module.modules())) for test in (looks_linear, looks_like_norm))


def _layers_in(module: nn.Module, name: str, own: tuple[type, ...], is_listed: bool) -> Iterator[tuple[str, Any]]:
    """The innermost ones."""
    if isinstance(module, own) or hasattr(type(module), "flashnorm_recipe"):
        yield name, module
        return
    lists = isinstance(module, nn.ModuleList) or (is_listed and len(module._modules) == 1)  # a wrapper has one child
    children = module.named_children()
    inner = [x for key, child in children for x in _layers_in(child, f"{name}.{key}".lstrip("."), own, lists)]
    if _is_checkpointed(module) and not own and _are_halves([layer for _, layer in inner]):
        inner = [] if _is_transformers_layer(module, is_listed) and not overrides_forward(module) else inner
    yield from inner or [(name, module)] * _is_transformers_layer(module, is_listed)


def known_layers(model: nn.Module, own: tuple[type, ...] = ()) -> list[tuple[str, Any]]:
    if not (layers := list(_layers_in(model, "", own, False))):
        raise ValueError(
            "model must hold layers of transformers with a norm and a linear layer, or layers that are named in "
            f"patch(model, layers=...), got {type(model).__name__}"
        )
    return layers


def overrides_forward(layer: nn.Module) -> bool:
    """Whether a subclass of transformers' layer has a forward of its own."""
    from flashnorm.integrations.reading.source import without_checkpointing  # noqa: PLC0415

    stock: Any = next(cls for cls in type(layer).__mro__ if cls.__module__.startswith("transformers.models."))
    return without_checkpointing(type(layer).forward) is not without_checkpointing(stock.forward)


@functools.cache
def _patched_class(base: type) -> Any:
    from flashnorm.integrations.transformers.layer import patched_class  # noqa: PLC0415

    return patched_class(base, new_layer)


def new_layer(base: type) -> nn.Module:
    """An empty patched layer, which a copy or a pickle then fills."""
    from flashnorm.integrations.transformers.layer import adopt, new_options  # noqa: PLC0415

    layer: nn.Module = object.__new__(_patched_class(base))
    layer.__dict__["flashnorm_options"] = new_options(padding_at_ends=False, layers=1)  # format 1 has none
    adopt(layer)
    return layer


@functools.cache
def _norm_class(base: type) -> Any:
    from flashnorm.integrations.transformers.outer_norms import patched_class  # noqa: PLC0415

    return patched_class(base, new_norm)


def new_norm(base: type) -> nn.Module:
    """An empty patched norm, which a copy or a pickle then fills."""
    norm: nn.Module = object.__new__(_norm_class(base))
    return norm


def embed_patches(conv: nn.Conv2d, images: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Stands in for one module's `_conv_forward`. Its class stays, since quantisers and tracers go by the exact one."""
    if image_patches.is_one_product(conv, images, weight, bias):
        return image_patches.embed(images, weight, bias)
    return nn.Conv2d._conv_forward(conv, images, weight, bias)  # type: ignore[no-any-return]


class PatchEmbedding:
    """`embed_patches` for the module that holds this. A strong reference would keep that alive until a collection."""

    def __init__(self, conv: nn.Conv2d) -> None:
        self.conv = weakref.ref(conv)

    def __call__(self, images: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return embed_patches(self.conv(), images, weight, bias)  # type: ignore[arg-type]

    def __reduce__(self) -> tuple[object, ...]:
        return PatchEmbedding, (self.conv(),)


@functools.cache
def _class_with_generate(base: type) -> Any:
    from flashnorm.integrations.transformers.generation.generating import patched_class  # noqa: PLC0415

    return patched_class(base, new_generating_model)


def _generating_class(base: type) -> Any:
    """Or `base`, if it does not generate or is ours already."""
    generates = any(cls.__name__ == "GenerationMixin" for cls in base.__mro__)
    return _class_with_generate(base) if generates and not hasattr(base, "flashnorm_generates") else base


def new_generating_model(base: type) -> nn.Module:
    """An empty model with our `generate`, which a copy or a pickle then fills."""
    model: nn.Module = object.__new__(_generating_class(base))
    return model


@functools.cache
def _class_with_loss(base: type, head: str) -> Any:
    from flashnorm.integrations.transformers.model_with_loss import patched_class  # noqa: PLC0415

    return patched_class(base, head, new_model_with_loss)


def new_model_with_loss(base: type, head: str) -> nn.Module:
    """An empty model whose loss is fused, which a copy or a pickle then fills."""
    from flashnorm.integrations.notes import LayerState  # noqa: PLC0415

    model: nn.Module = object.__new__(_class_with_loss(_generating_class(base), head))
    vars(model)["flashnorm_loss"] = LayerState()
    return model


@functools.cache
def _holder_class(base: type, head: str) -> Any:
    from flashnorm.integrations.transformers.model_with_loss import holder_class  # noqa: PLC0415

    return holder_class(base, head, new_head_holder)


def new_head_holder(base: type, head: str) -> nn.Module:
    """An empty parent of a model's head, which a copy or a pickle then fills."""
    holder: nn.Module = object.__new__(_holder_class(base, head))
    return holder


def _patch_losses(model: nn.Module) -> None:
    from flashnorm.integrations.notes import LayerState  # noqa: PLC0415
    from flashnorm.integrations.reading.wrappers import change_class  # noqa: PLC0415
    from flashnorm.integrations.transformers.heads import head_path  # noqa: PLC0415

    if not (found := [(module, path) for module in model.modules() if (path := head_path(module))]):
        raise ValueError(f"loss=True needs a language model of transformers with its head, got {type(model).__name__}")
    for module, path in reversed(found):  # a decoder may hold the head of the model around it
        if "flashnorm_loss" in vars(module):
            continue
        base: type = _generating_class(type(module))
        if not change_class(module, _class_with_loss(base, path)):
            warn_once(f"flashnorm is leaving the loss to {base.__name__}, since {REPLACED}")
            continue
        vars(module)["flashnorm_loss"] = LayerState()
        parent, _, name = path.rpartition(".")
        holder: Any = module.get_submodule(parent)
        if not hasattr(holder, "flashnorm_base"):
            holder.__class__ = _holder_class(holder.__class__, name)


def before_layers(owner: nn.Module, args: object) -> None:
    if not torch.compiler.is_compiling():
        _eager_hooks()[0](owner)


def after_layers(owner: nn.Module, args: object, output: object) -> None:
    if not torch.compiler.is_compiling():
        _eager_hooks()[1]()


@functools.cache
def _eager_hooks() -> tuple[Any, Any]:
    from flashnorm.integrations.transformers import compiled_blocks  # noqa: PLC0415

    return compiled_blocks.before_layers, compiled_blocks.after_layers


def pass_sequences(model: Any, args: object, kwargs: object) -> None:
    """The hook of a model that was pickled in format 1, which has its options in `flashnorm_masking`."""
    if torch.compiler.is_compiling():
        for module in model.modules() if model.flashnorm_masking[2] else ():
            if hasattr(module, "flashnorm_options"):
                module.flashnorm_options["padding_at_ends"] = True
    elif not any(before_layers in module._forward_pre_hooks.values() for module in (model, *model.children())):
        patch(model, padding_at_ends=model.flashnorm_masking[2])


def patch(
    model: _Model,
    *,
    padding_at_ends: bool = False,
    layers: Mapping[type[nn.Module], Collection[str]] | None = None,
    loss: bool = False,
    fp8: Fp8 = False,
) -> _Model:
    """Fuses the norms of a transformers model, in place, and returns it. Its parameters stay as they are.

    A model that is compiled whole, or captured, cannot read its `attention_mask`, and so gives the kernels all of it.
    `padding_at_ends` promises that no row has padding between two real tokens, which lets them do without it.

    `layers` adds classes of your own, each with the paths of the norms that you expect to be fused. If its forward says
    otherwise, this raises ValueError and changes nothing.

    A language model's `generate` then takes a preallocated cache and a captured step.

    With `loss`, a language model's training call with labels fuses the head into the loss, and returns no logits.
    The Trainer's evaluation of a loss and TRL's trainers then take our head too.

    With `fp8="backward"`, the layers' linear layers and a fused head take FP8 for their gradients, where that is
    faster. With True, the layers take it for the forward too. The last call of `patch` decides.
    """
    from flashnorm.integrations.reading.wrappers import change_class  # noqa: PLC0415
    from flashnorm.integrations.transformers.layer import adopt, new_options  # noqa: PLC0415
    from flashnorm.integrations.transformers.own_layers import check_descriptions  # noqa: PLC0415

    require_type("model", model, nn.Module, "a torch.nn.Module")
    require_type("padding_at_ends", padding_at_ends, bool, "a bool")
    require_type("loss", loss, bool, "a bool")
    fp8, own = as_fp8(fp8), check_descriptions(model, {} if layers is None else layers)
    found = known_layers(model, own)
    if loss:
        _patch_losses(model)
    for module in model.modules():
        if (cls := _generating_class(type(module))) is not type(module):
            module.__class__ = cls
        if "flashnorm_loss" in vars(module):
            vars(module)["flashnorm_fp8"] = fp8
    promised = any(getattr(layer, "flashnorm_options", {}).get("padding_at_ends") for _, layer in found)
    options = new_options(padding_at_ends or promised, len(found), fp8)
    for name, layer in found:
        if not hasattr(layer, "flashnorm_recipe"):
            if not isinstance(layer, own) and overrides_forward(layer):
                continue
            if not change_class(layer, _patched_class(layer.__class__)):
                warn_once(f"flashnorm is leaving a {type(layer).__name__} as it is, since {REPLACED}")
                continue
            adopt(layer)
        layer.flashnorm_options = options
        _patch_owner(model, name)
    for embedding in image_patches.embeddings_in(model):
        vars(embedding).setdefault("_conv_forward", PatchEmbedding(embedding))
    return model


def _patch_owner(model: nn.Module, name: str) -> None:
    """The owner holds the list that the layer is in."""
    from flashnorm.integrations.transformers.outer_norms import is_written_out  # noqa: PLC0415

    path = name.split(".")
    ancestors = [model.get_submodule(".".join(path[:depth])) for depth in range(len(path))]
    for owner, child in reversed(list(itertools.pairwise(ancestors))):
        if isinstance(child, (nn.ModuleList, nn.ModuleDict)):
            if before_layers not in owner._forward_pre_hooks.values():
                owner._forward_pre_hooks[_HOOK_ID] = before_layers
                owner._forward_hooks[_HOOK_ID] = after_layers
                owner._forward_hooks_always_called[_HOOK_ID] = True
            for norm in filter(is_written_out, owner.children()):
                norm.__class__ = _norm_class(norm.__class__)  # type: ignore[arg-type]
            return
