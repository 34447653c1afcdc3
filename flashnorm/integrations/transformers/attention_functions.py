"""Whether a step's function is softmax attention as the kernels compute it, and with which settings."""

import inspect
import os
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from flashnorm import probing, reference, torch_private
from flashnorm.integrations.reading.graph import CALL, Graph, Known, Star, Step, Unreadable, is_static
from flashnorm.integrations.reading.loops import attend_to_each
from flashnorm.integrations.reading.source import is_from
from flashnorm.integrations.transformers.attending import EAGER, FLASH_ATTN, PYTORCH, SDPA, Scores
from flashnorm.integrations.transformers.modules import assume_dependencies
from flashnorm.spec import AttentionOptions

_INTEGRATIONS, _FLASH_UTILS = "transformers.integrations", "transformers.modeling_flash_attention_utils"
_SEQUENCES = ("position_ids", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
_UNDERSTOOD = {
    SDPA: ("dropout", "scaling", "is_causal", "position_bias"),
    EAGER: ("dropout", "scaling", "softcap", "position_bias"),
    FLASH_ATTN: ("dropout", "scaling", "is_causal", "softcap", "sliding_window", "deterministic", *_SEQUENCES),
    PYTORCH: ("dropout_p", "scale", "is_causal", "enable_gqa"),
}


class Settings(NamedTuple):
    kind: str
    mask: Any
    position_bias: Any
    causal: bool
    window: int | None  # flash-attn applies it; the others have it in their mask
    scores: Scores
    sequences: tuple[Any, ...]  # the values of `_SEQUENCES`
    cu_seqlens: Any = None  # if the model attends to each sequence in turn


def _single_call(step: Step) -> Step:
    """What the step does for each sequence, if it is a loop over them."""
    is_loop = step.callee is not None and step.callee.value is attend_to_each
    return Step(CALL, step.args[:1], step.args[2:], step.kwargs) if is_loop and step.args else step


def first_tensor(step: Step) -> int | None:
    """Where q stands among the arguments, if the step is a call of attention on q, k and v of [B, H, S, D]."""
    if (single := _single_call(step)) is not step:
        return 3 if first_tensor(single) == 1 else None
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


class _SteadyDropout(TorchFunctionMode):
    """Multiplies each key's weights by a number of its own, in dropout's place."""

    rate = 0.0

    def factors(self, keys: int) -> torch.Tensor:
        return 1 + self.rate * torch.arange(keys)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.dropout:
            return func(*args, **kwargs or {})
        self.rate = kwargs["p"] if kwargs["training"] else 0.0
        return args[0] * self.factors(args[0].shape[-1])


def _eager_dropout(function: Any, module: _Attributes, keywords: dict[str, Any], is_biased: bool) -> float | None:
    """The rate at which it drops weights, if it is softmax attention and adds its mask and any position bias."""
    options = AttentionOptions(keywords.get("scaling"), softcap=keywords.get("softcap") or 0.0)
    groups, size = getattr(module._module, "num_key_value_groups", 1), 24
    scales = torch.tensor([1e-2, 1, 10, 40]).double().view(-1, 1, 1, 1) * options.scale(size) ** -0.5 / size**0.25
    q, k, v = [
        (scales * probing.noise(4, 5, 2 * x, size, seed=i)).requires_grad_() for i, x in enumerate((groups, 1, 1))
    ]
    has_sinks = isinstance(getattr(module._module, "sinks", None), torch.Tensor)
    module._sinks = probing.noise(2 * groups, seed=3).requires_grad_() if has_sinks else None
    added, position = [probing.noise(4, 2 * groups, 5, 5, seed=i).double().requires_grad_() for i in (4, 5)]
    hidden = torch.ones(5, 5, dtype=torch.bool).triu()  # the first query sees no key
    masked = added + torch.where(hidden, torch.finfo(torch.float32).min, 0)
    for mask, extra in ((None, {}), (masked, {"position_bias": position} if is_biased else {})):
        with _SteadyDropout() as dropout:
            result = function(module, *[x.transpose(1, 2) for x in (q, k, v)], mask, **keywords, **extra)[0]
        sinks = module._sinks if "sinks" in module._read else None
        options = options._replace(learnable_sink=sinks, attn_bias=masked + position if extra else mask)
        expected = reference.weigh_values(q, k, v * dropout.factors(5).view(-1, 1, 1), options)[0]
        scored = [x for x in (q, k, sinks, None if mask is None else added, *extra.values()) if x is not None]
        if not probing.agree(result, expected, [v]) or not probing.agree(result[:2], expected[:2], scored, 1e-3):
            return None
    return float(dropout.rate)


def settings_of(graph: Graph, step: Step) -> Settings:
    """Raises Unreadable with the reason why attention keeps its code."""
    assert step.callee is not None and step.args is not None
    if (single := _single_call(step)) is not step:
        settings = settings_of(graph, single)
        if settings.kind == FLASH_ATTN or settings.mask is not None or settings.position_bias is not None:
            raise Unreadable("it attends to each sequence in turn, with a mask, a bias or flash-attn")
        return settings._replace(cu_seqlens=step.args[1])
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
        is_plain = type(value) in (bool, int, float) or name in (*_SEQUENCES, "position_bias")
        if not is_idle and not (name in _UNDERSTOOD[kind] and is_plain):
            raise Unreadable(f"attention is given {name}")
    used = {name: value for name, value in values.items() if name in mentioned and name in _UNDERSTOOD[kind]}
    position_bias, dropout = used.pop("position_bias", None), used.get("dropout", used.get("dropout_p")) or 0.0
    if dropout and kind == FLASH_ATTN and not _implementation(graph, step.args[0]).endswith("2"):
        raise Unreadable("attention dropout is active, which flash-attn has only in version 2")
    causal = used.get("is_causal", False if kind == PYTORCH else None)
    if causal is None:
        causal = graph.assume(f"getattr({step.args[0].source}, 'is_causal', True)")
    if kind == PYTORCH and causal and mask is not None:
        raise Unreadable("attention has both a mask and is_causal")
    if kind == EAGER:
        module = _Attributes(step.args[0].value)
        dropout = probing.probe(lambda: _eager_dropout(function, module, used, position_bias is not None))
        for name in sorted(module._read):
            if type(getattr(module._module, name, None)) in probing.PLAIN_VALUES:
                graph.assume_same(f"getattr({step.args[0].source}, {name!r}, None)")
        if dropout is None:
            raise Unreadable("the model's eager attention is not plain softmax attention")
        if "sinks" in module._read:
            sinks = Known(f"{step.args[0].source}.sinks", None)
    window = values.get("sliding_window")
    by_default = kind == FLASH_ATTN and os.environ.get("FLASH_ATTENTION_DETERMINISTIC") == "1"
    deterministic = by_default if used.get("deterministic") is None else used["deterministic"]
    scale, softcap = used.get("scaling", used.get("scale")), used.get("softcap") or 0.0
    return Settings(
        kind,
        mask,
        position_bias,
        bool(causal),
        window if type(window) is int else None,
        Scores(scale, softcap, float(dropout), deterministic, sinks),
        tuple([keywords.get(name) for name in _SEQUENCES]),
    )
