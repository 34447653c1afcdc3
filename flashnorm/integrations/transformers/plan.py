"""Which parts of a layer are fused in one call, and why the others keep the model's code."""

import inspect
import sys
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flashnorm.attention.kernels.streaming.config import HEAD_DIMS
from flashnorm.attention.limits import is_trusted
from flashnorm.attention.plan import is_resident
from flashnorm.integrations.transformers import masks, modules
from flashnorm.integrations.transformers.families import Branch, Family
from flashnorm.integrations.transformers.modules import find
from flashnorm.runtime import gpu, trust
from flashnorm.runtime.backend import HALF_DTYPES, autocast_dtype, current_backend, known
from flashnorm.runtime.operator import PLAIN_TYPES

# A layer's work, as tokens times width squared. With less, the host's time for our calls outweighs what the GPU saves.
LEAST_WORK, LEAST_WORK_WITH_RMS_NORM = 2**34, 2**32
NOTHING_TO_FUSE = "it has no norm, RoPE or padding, and PyTorch's kernel is as fast in less memory"


def positional_names(forward: Any) -> tuple[str, ...]:
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    return tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)


def by_name(names: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """transformers renamed `past_key_values` to `cache`."""
    named = {**dict(zip(names, args, strict=False)), **kwargs}
    if (cache := named.pop("past_key_values", None)) is not None:
        named["cache"] = cache
    return named


def is_empty(cache: Any, layer: int = 0) -> bool:
    return cache is None or (type(cache).__name__ == "DynamicCache" and bool(cache.get_seq_length(layer) == 0))


class Recipe:
    """What is fixed for a class of layers."""

    def __init__(self, family: Family, stock: type[nn.Module]) -> None:
        self.family, self.source, self.names = family, sys.modules[stock.__module__], positional_names(stock.forward)
        self.stock = stock
        paths = [path for branch in (family.attention, family.mlp) for path in (*branch.projections, branch.output)]
        parents = {path.rsplit(".", depth)[0] for path in paths for depth in range(1, path.count(".") + 1)}
        self.containers = tuple(sorted(parents))  # their forwards do not run


class LayerPlan(NamedTuple):
    """For each part, the reason why it keeps the model's code, or None."""

    attention_input: str | None
    qk_norm_and_rope: str | None
    attention: str | None
    attention_output: str | None
    mlp_input: str | None
    mlp_output: str | None


def compute_dtype(x: Tensor) -> torch.dtype:
    return x.dtype if x.dtype == torch.float64 else autocast_dtype(x) or x.dtype


def _least_work(family: Family, x: Tensor) -> int:
    if family.rms_norm is None:
        return LEAST_WORK
    if not torch.compiler.is_compiling():
        return 0  # eager RMSNorm is many small launches, which cost the host more than ours
    return LEAST_WORK_WITH_RMS_NORM if x.dtype in HALF_DTYPES else LEAST_WORK


def gains_nothing(family: Family, x: Tensor) -> str | None:
    """On a CPU the reference runs, so that a patched model can be checked anywhere."""
    if not x.is_cuda or current_backend() != "auto":
        return None
    if known(x.numel() * x.shape[-1] < _least_work(family, x)):
        return "the batch is too small to gain"
    if compute_dtype(x) not in HALF_DTYPES:
        return f"the kernels take bf16 or fp16, not {x.dtype}"
    return gpu.unsupported(x.get_device())


def layer_obstacle(layer: nn.Module, recipe: Recipe, inputs: dict[str, Any]) -> str | None:
    """Why the whole layer keeps its code, even if fusing it would gain."""
    x, cache = inputs["hidden_states"], inputs.get("cache")
    if type(x) not in PLAIN_TYPES:
        return f"its input is a {type(x).__name__}"
    if recipe.stock.forward.__module__ != recipe.stock.__module__:
        return "its forward has been replaced"
    if x.dim() != 3 or x.numel() == 0:
        return "its input is not [batch, tokens, width], or is empty"
    if cache is not None and type(cache).__name__ != "DynamicCache":
        return f"its cache is a {type(cache).__name__}"
    for path in recipe.containers:
        if (reason := modules.container_obstacle(layer, path, recipe.source.__name__)) is not None:
            return reason
    config = find(layer, recipe.family.attention_module).config
    for name in recipe.family.unsupported:
        if getattr(config, name, None):
            return f"the config sets {name}"
    if (sequences := inputs.get(masks.KEYWORD)) is not None and sequences.weights_wanted:
        return "attention weights were asked for"
    if sequences is None and config._attn_implementation != "sdpa":
        return "it was called outside its model, which may want attention weights"
    if inputs.get("encoder_hidden_states") is not None:
        return "it attends to an encoder"
    tables = inputs.get("position_embeddings")
    return "RoPE's tables need gradients" if tables is not None and tables[0].requires_grad else None


def attention_dropout(layer: nn.Module, family: Family) -> float:
    rate = find(layer, family.attention_dropout)
    probability: Any = rate.p if isinstance(rate, nn.Module) else rate
    return float(probability) if find(layer, family.attention_module).training else 0.0


def sequences_of(inputs: dict[str, Any]) -> masks.Sequences:
    x, mask, sequences = inputs["hidden_states"], inputs.get("attention_mask"), inputs.get(masks.KEYWORD)
    if mask is None:
        return masks.Sequences()
    if sequences is None or not isinstance(mask, Tensor) or (sequences.width or x.shape[1]) != x.shape[1]:
        return masks.Sequences(obstacle="the mask does not come from the model's own inputs")
    described: masks.Sequences = sequences
    return masks.Sequences() if described.from_positions and inputs.get("cache") is not None else described


def _is_plain_and_long(layer: nn.Module, family: Family, inputs: dict[str, Any]) -> bool:
    x, implementation = inputs["hidden_states"], find(layer, family.attention_module).config._attn_implementation
    plain = x.is_cuda and implementation == "sdpa" and inputs.get("position_embeddings") is None
    return plain and not known(is_resident(x.shape[1], find(layer, family.head_dim)))


def _has_stock_sdpa(recipe: Recipe) -> bool:
    """Libraries that split a sequence over GPUs replace one of these two."""
    registered = recipe.source.ALL_ATTENTION_FUNCTIONS["sdpa"].__module__ == "transformers.integrations.sdpa_attention"
    return bool(registered) and F.scaled_dot_product_attention is torch._C._nn.scaled_dot_product_attention


def _attention_obstacle(layer: nn.Module, recipe: Recipe, inputs: dict[str, Any]) -> str | None:
    family = recipe.family
    attention = find(layer, family.attention_module)
    # Reading the layer's index would give each layer a graph of its own.
    if (cache := inputs.get("cache")) is not None and not is_empty(cache, getattr(attention, "layer_idx", 0)):
        return "the cache holds earlier tokens"
    if (implementation := attention.config._attn_implementation) not in ("sdpa", "eager"):
        return f"the model is set to {implementation}"
    if not _has_stock_sdpa(recipe):
        return "another library has replaced sdpa"
    if attention_dropout(layer, family) > 0:
        return "attention dropout is active"
    if inputs.get("is_causal") is not None or getattr(attention.config, "is_causal", True) is False:
        return "is_causal overrides the model's mask"
    x, size = inputs["hidden_states"], find(layer, family.head_dim)
    if x.is_cuda and size not in HEAD_DIMS[gpu.generation(x.get_device())]:
        return f"there is no kernel for head size {size}"
    if x.is_cuda and not is_trusted(x.get_device(), x.shape[1], size):
        return trust.SWITCHED_OFF
    sequences = sequences_of(inputs)
    if sequences.padded and attention.is_causal and implementation == "eager":
        return "eager attention gives padding that sees no key the mean of all values"
    if sequences.obstacle is None and sequences.packing is None and _is_plain_and_long(layer, family, inputs):
        return NOTHING_TO_FUSE
    return sequences.obstacle


def _first(*reasons: str | None) -> str | None:
    for reason in reasons:
        if reason is not None:
            return reason
    return None


def make_plan(layer: nn.Module, recipe: Recipe, inputs: dict[str, Any]) -> LayerPlan:
    """For a layer with no `layer_obstacle`."""
    family, x = recipe.family, inputs["hidden_states"]
    dtype = compute_dtype(x)
    weight_dtypes = (dtype,) if autocast_dtype(x) is None else (dtype, torch.float32)

    def norm(path: str | None) -> str | None:
        return None if path is None else modules.norm_obstacle(layer, path, family, recipe.source.__name__, dtype)

    def opening(branch: Branch) -> str | None:
        linears = [modules.linear_obstacle(layer, path, weight_dtypes) for path in branch.projections]
        return _first(norm(branch.norm_before), *linears)

    def closing(branch: Branch) -> str | None:
        widened = branch.norm_after is not None and not family.norm_before_residual and x.dtype != dtype
        return _first(
            modules.linear_obstacle(layer, branch.output, weight_dtypes),
            None if branch.dropout is None else modules.dropout_obstacle(layer, branch.dropout),
            norm(branch.norm_after),
            "autocast keeps this norm in fp32" if widened else None,
        )

    return LayerPlan(
        opening(family.attention),
        _first(*[norm(path) for path in family.qk_norms]),
        _attention_obstacle(layer, recipe, inputs),
        closing(family.attention),
        opening(family.mlp),
        closing(family.mlp),
    )
