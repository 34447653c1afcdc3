"""Families of problems with dropout around linear layers, and with a post-norm under autocast."""

from dataclasses import replace

import torch

import flashnorm
from flashnorm.verify.block_problems import LayerProblem, MlpProblem
from flashnorm.verify.linear_problems import LinearProblem
from tests.support.block_problems import GELU, LAYERS, MLPS
from tests.support.linear_problems import FP16, LAYER, LINEAR_FAMILIES, RMS
from tests.support.models import build, step, with_lora
from tests.support.problems import AFFINE_LAYER

DROPOUTS = {
    "post": replace(LINEAR_FAMILIES["post"], dropout=0.1),
    "post-late": replace(LINEAR_FAMILIES["post-late"], dropout=0.3),
    "late-autocast": replace(LINEAR_FAMILIES["post-late"], autocast=True, dropout=0.3),
    "no-residual": LinearProblem("linear_norm_linear", 300, 72, (264, 136), LAYER, dropout=0.5),
    "regrouped": LinearProblem(
        "linear_norm_linear", 300, 64, (136, 72), RMS, residual=True, return_prenorm=True, dropout=0.2
    ),
    "swiglu": replace(MLPS["swiglu"], dropout=0.1),
    "bare": MlpProblem(300, 72, 64, None, residual=None, dropout=0.25, **GELU),
    "bert": replace(LAYERS["bert"], dropout=0.1),
    "bert-autocast": replace(LAYERS["bert"], autocast=True, dropout=0.1),
    "post-norm-autocast": LayerProblem(300, 200, 72, None, FP16, autocast=True, out_norm=AFFINE_LAYER, **GELU),
    "t5": LayerProblem(300, 72, 136, RMS, activation="relu2", gated=False, dropout=0.1, hidden_dropout=0.2),
    "t5-gated-autocast": LayerProblem(300, 136, 200, RMS, autocast=True, dropout=0.1, hidden_dropout=0.2),
    "lora": replace(LAYERS["lora"], lora_dropout=0.05),
    "lora-gpt2": replace(LAYERS["lora-gpt2"], lora_dropout=0.3, dropout=0.1, hidden_dropout=0.2),
    "lora-72-bert-autocast": replace(LAYERS["bert"], autocast=True, rank=72, lora_dropout=0.2, dropout=0.1),
}


def with_dropout(family, **settings):
    """A patched model with dropout around its linear layers, and nowhere else. "LoRA" is a Llama with adapters."""
    if family == "LoRA":
        return flashnorm.patch(with_lora(build("Llama", **settings), r=8, lora_dropout=0.2)).train()
    model = build(family, **{"BERT": {"hidden_dropout_prob": 0.1}, "GPT-2": {"resid_pdrop": 0.1}}[family], **settings)
    if family == "BERT":
        model.bert.embeddings.dropout.p = 0.0
    return flashnorm.patch(model)


def seeded_step(model, inputs, call=None):
    torch.manual_seed(3)
    return step(model, inputs, call)


def kept_by(rows, width, rate, device):
    """The mask of one call, and what a kept 1 becomes."""
    x, weight = torch.ones(rows, 8, device=device).bfloat16(), torch.full((width, 8), 0.125, device=device).bfloat16()
    branch = flashnorm.linear_norm(x, weight, norm=flashnorm.Norm("rms"), dropout_p=rate, return_prenorm=True)[1]
    return branch != 0, branch.max()
