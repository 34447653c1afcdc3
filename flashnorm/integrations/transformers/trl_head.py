"""Our head in the forward that TRL's trainers set on a model.

That forward runs the backbone, calls a chunked function of TRL's, and adds any auxiliary loss. We run the same code
with globals of its own, in which that function is ours. So TRL itself and other models stay as they are.
"""

import functools
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from flashnorm.integrations import parts
from flashnorm.integrations.notes import Handle
from flashnorm.integrations.reading.source import closure_of, is_from
from flashnorm.integrations.reading.wrappers import copy_of
from flashnorm.integrations.transformers import heads
from flashnorm.integrations.transformers.devices import device_obstacle
from flashnorm.runtime.backend import autocast_dtype, without_autocast
from flashnorm.runtime.operator import PLAIN_TYPES
from flashnorm.spec import Fp8

_VERSION = "1.21"  # the one whose forward we have read
_OUTPUTS = {"log_probs", "entropy", "is_top1", "mean_logits"}
_OF_SFT = ("log_probs", "entropy", "is_top1")  # only that trainer asks for these, and its loss is their mean
_logprobs = heads.with_notes(parts.logprobs)


class _Call(threading.local):
    """What TRL's forward does not pass on to the head: the notes, the targets with their -100, and `fp8`."""

    def __init__(self) -> None:
        self.given: tuple[Handle, Tensor, Fp8] | None = None


_call = _Call()


def _mean_logits(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The mean commutes with the product."""
    with torch.no_grad(), without_autocast(x):
        mean = x.float() @ weight.mean(0, dtype=torch.float32)
        return mean if bias is None else mean + bias.mean(dtype=torch.float32)


def _head(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> tuple[Tensor | None, ...]:
    """With the arguments and results of TRL's function."""
    _, temperature, _, softcap, scale, outputs, _, _, words = settings
    assert _call.given is not None
    handle, target, fp8 = _call.given
    if words is not None:
        weight, bias = weight[:words], None if bias is None else bias[:words]
    if autocast_dtype(x) is None:
        weight, bias = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
    logprobs, entropy, _, is_top1 = _logprobs(
        handle,
        x,
        (weight, bias, False, (), fp8),
        target.to(x.device).flatten(),
        scale,
        softcap or 0.0,
        expects_sum=outputs == _OF_SFT,
        temperature=temperature,
        outputs=("logprobs", *[name for name in ("entropy", "is_top1") if name in outputs]),
    )
    mean = _mean_logits(x, weight, bias) * (scale / temperature) if "mean_logits" in outputs else None
    return logprobs, entropy, None, mean, is_top1, None


def _obstacle(theirs: Any) -> str | None:
    """For every call of this forward."""
    from trl import __version__ as version  # noqa: PLC0415

    if not (version.startswith(f"{_VERSION}.") and is_from(theirs, "trl.trainer.utils", "_fused_forward")):
        return f"TRL {version} has set a head of its own, and flashnorm knows only that of TRL {_VERSION}"
    settings = closure_of(theirs)
    if lacking := sorted({*settings["outputs"]} - _OUTPUTS):
        return f"TRL asks for {' and '.join(lacking)}, which our head lacks"
    if "mean_logits" in settings["outputs"] and settings["final_logit_softcapping"] is not None:
        return "TRL asks for mean_logits, which our head lacks under a softcap"
    return "TRL is to run the head in fp32 (cast_lm_head_to_fp32)" if settings["cast_lm_head_to_fp32"] else None


def _call_obstacle(weight: Any, kwargs: dict[str, Any]) -> str | None:
    for name in ("support_ids", "score_ids"):
        if kwargs.get(name) is not None:
            return f"TRL passes {name}, which our head does not take"
    if hasattr(weight, "ds_id"):
        return "DeepSpeed's ZeRO-3 has sharded the head, which TRL gathers again for its own backward"
    if type(weight) not in PLAIN_TYPES and not hasattr(weight, "device_mesh"):  # TRL gathers a DTensor for us
        return f"its head holds a {type(weight).__name__}"
    return device_obstacle(weight)  # TRL's chunks take less memory than the reference


def with_our_head(theirs: Any) -> Callable[..., Any]:
    obstacle = _obstacle(theirs)
    # Without Triton that forward passes all rows, where it would wait for the GPU to pick those that count.
    changes = {"_ChunkedLogProbFunction": SimpleNamespace(apply=_head), "_use_triton": lambda device: False}
    ours = copy_of(theirs, changed_globals=changes)

    @functools.wraps(theirs)
    def around_trl(self: Any, *args: Any, **kwargs: Any) -> Any:
        if "flashnorm_loss" not in self.__dict__:  # a wrapper has kept this function past `unpatch`
            return theirs(self, *args, **kwargs)
        if obstacle is not None or not kwargs.get("fused_lm_head"):
            # A call that reaches the model's own forward takes new notes there.
            heads.start_notes(self, obstacle or "TRL passes the call to another forward than ours", None)
            return theirs(self, *args, **kwargs)
        head = self.get_output_embeddings()
        found = _call_obstacle(head.weight, kwargs)
        handle, shifted = heads.start_notes(self, found, head), kwargs.get("shift_labels")
        target = kwargs["labels"][:, 1:] if shifted is None else shifted
        outer, _call.given = _call.given, (handle, target, heads.fp8_of(self))
        try:
            return (theirs if found else ours)(self, *args, **kwargs)
        finally:
            _call.given = outer

    return around_trl
