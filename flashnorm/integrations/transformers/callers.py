"""Whether a model's caller reads the logits. Those in question leave no mark on the model, so the stack has to tell."""

import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import nn

from flashnorm.integrations.reading.hooks import has_foreign_hooks
from flashnorm.torch_private import runs_while_tracing

# Their code hands a model's output on, and reads no logits.
_WRAPPERS = ("torch.", "accelerate.", "peft.", "deepspeed.", "flashnorm.")
_TRAINER, _SEQ2SEQ_TRAINER = "transformers.trainer", "transformers.trainer_seq2seq"


def _callers() -> Iterator[tuple[str, FrameType]]:
    """With their modules' names. They start above the function that asks: a frame that held itself would leak."""
    return ((x.f_globals.get("__name__") or "", x) for x, _ in traceback.walk_stack(sys._getframe(2)))


@runs_while_tracing
def is_cpt() -> bool:
    """That method of PEFT's passes labels, and then reads the logits."""
    return any(home == "peft.peft_model" and "_cpt_forward" in x.f_code.co_name for home, x in _callers())


def _passes_output_on(outer: nn.Module, model: nn.Module) -> bool:
    """Whether nothing but wrappers stands between them, and no hook sees the output."""
    path = next((name for name, x in outer.named_modules() if x is model), None)
    if path is None:
        return False
    names = path.split(".") if path else []
    wrappers = [outer.get_submodule(".".join(names[:depth])) for depth in range(len(names))]
    are_known = all(type(x).__module__.startswith(_WRAPPERS) for x in wrappers)
    return are_known and not any(map(has_foreign_hooks, [*wrappers, model]))


def wants_loss_alone(model: Any) -> bool:
    """Whether the Trainer is evaluating, and will drop the logits unseen. A graph would serve other callers too."""
    if torch.compiler.is_compiling():
        return False
    for home, frame in _callers():
        if home in (_TRAINER, _SEQ2SEQ_TRAINER) and frame.f_code.co_name == "prediction_step":
            given = frame.f_locals
            # The second calls the model itself only for the loss beside generated tokens.
            drops = given["prediction_loss_only"] if home == _TRAINER else given["self"].label_smoother is None
            return bool(drops) and _passes_output_on(given["model"], model)
        if home != _TRAINER and not home.startswith(_WRAPPERS):
            break
    return False
