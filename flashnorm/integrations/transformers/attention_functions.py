"""Whether a step's function is softmax attention as the kernels compute it, and with which settings."""

import inspect
import os
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from flashnorm import probing, reference, torch_private
from flashnorm.integrations.reading.graph import Graph, Known, Star, Step, Unreadable, is_static
from flashnorm.integrations.reading.source import is_from
from flashnorm.integrations.transformers.attending import EAGER, FLASH_ATTN, PYTORCH, SDPA
from flashnorm.integrations.transformers.modules import assume_dependencies
from flashnorm.spec import AttentionOptions

_INTEGRATIONS, _FLASH_UTILS = "transformers.integrations", "transformers.modeling_flash_attention_utils"
_SEQUENCES = ("position_ids", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
_UNDERSTOOD = {
    SDPA: ("dropout", "scaling", "is_causal"),
    EAGER: ("dropout", "scaling", "softcap"),
    FLASH_ATTN: ("dropout", "scaling", "is_causal", "softcap", "sliding_window", "deterministic", *_SEQUENCES),
    PYTORCH: ("dropout_p", "scale", "is_causal", "enable_gqa"),
}


class Settings(NamedTuple):
    kind: str
    mask: Any
    causal: bool
    window: int | None  # flash-attn applies it; the others have it in their mask
    scale: float | None
    softcap: float
    deterministic: bool
    sequences: tuple[Any, ...]  # the values of `_SEQUENCES`
    sinks: Any


def first_tensor(step: Step) -> int | None:
    """Where q stands among the arguments, if the step is a call of attention on q, k and v of [B, H, S, D]."""
    if (callee := step.callee) is None or callee.path is not None or any(isinstance(x, Star) for x in step.args or ()):
        return None
    is_pytorchs = callee.source.endswith(".scaled_dot_product_attention")
    is_transformers = any(x in callee.source for x in ("ALL_ATTENTION_FUNCTIONS", "eager_attention_forward"))
    start = 0 if is_pytorchs else 1
    tensors = (step.args or ())[start : start + 3]
    found = (is_pytorchs or is_transformers) and len(tensors) == 3 and all(isinstance(x, Step) for x in tensors)
    return start if found else None


def _is_stock(graph: Graph, function: Any, module: str, name: str) -> bool:
    if not is_from(function, module, name):
        return False
    for holder, called, found in assume_dependencies(graph, function):
        if holder is F:
            is_stock = found is getattr(torch_private.native, called, None) or is_from(found, F.__name__)
        else:
            is_stock = getattr(found, "__globals__", {}).get("__name__", "").startswith("transformers.")
        if not is_stock:
            return False
    return True


def _implementation(graph: Graph, module: Known) -> Any:
    return graph.assume_same(f"getattr({graph.fields(module)}.get('config'), '_attn_implementation', None)")


def _kind(graph: Graph, step: Step) -> tuple[str, set[str]]:
    """And the names that the function could look for among its keywords."""
    assert step.callee is not None and step.args is not None
    function = graph.assume_same(step.callee.source)
    if first_tensor(step) == 0:
        if function is not torch_private.native.scaled_dot_product_attention:
            raise Unreadable("another library has replaced sdpa")
        return PYTORCH, {*step.kwargs}
    module = step.args[0]
    if not isinstance(module, Known) or module.path is None:
        raise Unreadable("attention is not given its own module")
    name = _implementation(graph, module)
    if name == "sdpa" and _is_stock(graph, function, f"{_INTEGRATIONS}.sdpa_attention", "sdpa_attention_forward"):
        return SDPA, probing.mentions(function)
    if name in ("flash_attention_2", "flash_attention_3", "flash_attention_4"):
        if _is_stock(graph, function, f"{_INTEGRATIONS}.flash_attention", "flash_attention_forward"):
            inner = function.__globals__["_flash_attention_forward"]
            if _is_stock(graph, inner, _FLASH_UTILS, "_flash_attention_forward"):
                options = inner.__globals__["_process_flash_attention_kwargs"]
                return FLASH_ATTN, {name for x in (function, inner, options) for name in probing.mentions(x)}
    elif name in ("eager", None) and is_from(function, function.__module__, "eager_attention_forward"):
        assume_dependencies(graph, function)
        return EAGER, probing.mentions(function)
    elif name not in ("sdpa", "eager"):
        raise Unreadable(f"the model is set to {name}")
    raise Unreadable(f"another library has replaced {name}")


class _Attributes:
    """Stands in for a module, and notes which of its plain attributes are read. Its sinks are made up."""

    def __init__(self, module: Any) -> None:
        self._module, self._read = module, set[str]()
        self._sinks: torch.Tensor | None = None

    def __getattr__(self, name: str) -> Any:
        self._read.add(name)
        if name == "sinks" and self._sinks is not None:
            return self._sinks
        if type(value := getattr(self._module, name)) not in probing.PLAIN_VALUES:
            raise LookupError(name)
        return value


def _eager_is_softmax(function: Any, module: _Attributes, keywords: dict[str, Any]) -> bool:
    options = AttentionOptions(keywords.get("scaling"), softcap=keywords.get("softcap") or 0.0)
    groups, size = getattr(module._module, "num_key_value_groups", 1), 24
    scales = torch.tensor([1e-2, 1, 10, 40]).double().view(-1, 1, 1, 1) * options.scale(size) ** -0.5 / size**0.25
    q, k, v = [
        (scales * probing.noise(4, 5, 2 * x, size, seed=i)).requires_grad_() for i, x in enumerate((groups, 1, 1))
    ]
    has_sinks = isinstance(getattr(module._module, "sinks", None), torch.Tensor)
    module._sinks = probing.noise(2 * groups, seed=3).requires_grad_() if has_sinks else None
    visible = torch.ones(5, 5, dtype=torch.bool).tril().expand(4, 1, 5, 5)
    for mask in (None, torch.where(visible, 0, torch.finfo(torch.float32).min).double()):
        result = function(module, *[x.transpose(1, 2) for x in (q, k, v)], mask, **keywords)[0]
        sinks = module._sinks if "sinks" in module._read else None
        options, scored = options._replace(learnable_sink=sinks), [x for x in (q, k, sinks) if x is not None]
        expected = reference.weigh_values(q, k, v, options._replace(attn_bias=None if mask is None else visible))[0]
        if not probing.agree(result, expected, [v]) or not probing.agree(result[:2], expected[:2], scored, 1e-3):
            return False
    return True


def settings_of(graph: Graph, step: Step) -> Settings:
    """Raises Unreadable with the reason why attention keeps its code."""
    assert step.callee is not None and step.args is not None
    (kind, mentioned), function = _kind(graph, step), step.callee.value
    mask_name = "attn_mask" if kind == PYTORCH else "attention_mask"
    names = [mask_name, "dropout_p", "is_causal"] if kind == PYTORCH else [*inspect.signature(function).parameters][4:]
    keywords = dict(zip(names, step.args[3 + (kind != PYTORCH) :], strict=False)) | step.kwargs
    mask = keywords.pop(mask_name, None)
    # Only flash-attn-4 is sure to use them. Eager attention takes them from its module.
    takes_sinks = kind == FLASH_ATTN and "s_aux" in mentioned and _implementation(graph, step.args[0]).endswith("4")
    sinks = keywords.pop("s_aux", None) if takes_sinks else None
    values = {
        name: graph.assume_same(x.source)
        if isinstance(x, Known) and is_static(x) and (name in mentioned or name == "sliding_window")
        else x
        for name, x in keywords.items()
    }
    for name, value in values.items():
        is_idle = name not in mentioned or value is None or (name == "output_attentions" and value is False)
        is_plain = type(value) in (bool, int, float) or name in _SEQUENCES
        if not is_idle and not (name in _UNDERSTOOD[kind] and is_plain):
            raise Unreadable(f"attention is given {name}")
    used = {name: value for name, value in values.items() if name in mentioned and name in _UNDERSTOOD[kind]}
    if used.get("dropout") or used.get("dropout_p"):
        raise Unreadable("attention dropout is active; set its rate to 0 in the model's config")
    causal = used.get("is_causal", False if kind == PYTORCH else None)
    if causal is None:
        causal = graph.assume(f"getattr({step.args[0].source}, 'is_causal', True)")
    if kind == PYTORCH and causal and mask is not None:
        raise Unreadable("attention has both a mask and is_causal")
    if kind == EAGER:
        module = _Attributes(step.args[0].value)
        is_softmax = probing.probe(lambda: _eager_is_softmax(function, module, used))
        for name in sorted(module._read):
            if type(getattr(module._module, name, None)) in probing.PLAIN_VALUES:
                graph.assume_same(f"getattr({step.args[0].source}, {name!r}, None)")
        if not is_softmax:
            raise Unreadable("the model's eager attention is not plain softmax attention")
        if "sinks" in module._read:
            sinks = Known(f"{step.args[0].source}.sinks", None)
    window = values.get("sliding_window")
    by_default = kind == FLASH_ATTN and os.environ.get("FLASH_ATTENTION_DETERMINISTIC") == "1"
    return Settings(
        kind,
        mask,
        bool(causal),
        window if type(window) is int else None,
        used.get("scaling", used.get("scale")),
        used.get("softcap") or 0.0,
        by_default if used.get("deterministic") is None else used["deterministic"],
        tuple([keywords.get(name) for name in _SEQUENCES]),
        sinks,
    )
