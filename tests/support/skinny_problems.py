"""Linear layers on a few rows."""

import random

import torch

from flashnorm.verify.block_problems import LayerProblem, MlpProblem
from flashnorm.verify.linear_problems import LinearProblem
from flashnorm.verify.problems import Forward, RandomNorm
from tests.support.problems import AFFINE_LAYER

RMS, FP16 = RandomNorm("rms", weight=True), torch.float16
_PROBLEMS = {
    "qkv": LinearProblem("norm_linear", 1, 1032, (136, 24, 40), RMS),
    "layernorm": LinearProblem("norm_linear", 64, 248, (72,), AFFINE_LAYER, FP16, bias=True),
    "wide-layernorm": LinearProblem("norm_linear", 64, 2312, (72,), AFFINE_LAYER, FP16, bias=True),
    "fp16-rms": LinearProblem("norm_linear", 7, 2040, (72,), RMS, FP16),
    "post-norm": LinearProblem(
        "linear_norm", 9, 200, (264,), AFFINE_LAYER, bias=True, residual=True, return_prenorm=True
    ),
    "late-residual": LinearProblem("linear_norm", 8, 8, (8,), RMS, residual=True, residual_after_norm=True),
    "two-layers": LinearProblem("linear_norm_linear", 33, 72, (64, 24), RMS, residual=True, autocast=True),
    "swiglu": MlpProblem(3, 136, 392, RMS._replace(weight_offset=1.0)),
    "gelu": MlpProblem(20, 72, 520, AFFINE_LAYER, bias=True, activation="gelu", gated=False, residual="other"),
    "lora": LayerProblem(5, 72, 136, RMS, bias=True, rank=40),
    "gemma-autocast": LayerProblem(17, 136, 128, RMS, autocast=True, out_norm=RMS, rank=8),
    "bert-autocast": LayerProblem(2, 72, 200, None, bias=True, out_norm=AFFINE_LAYER, autocast=True),
}
SKINNY = {name: Forward(problem) for name, problem in _PROBLEMS.items()}


def random_skinny_problem(seed, most=600):
    draw = random.Random(seed)
    sizes = draw.randint(1, 64), 8 * draw.randint(1, most // 8), 8 * draw.randint(1, most // 8)
    options = {"bias": draw.random() < 0.5, "gated": draw.random() < 0.5, "rank": draw.choice([0, 0, 8, 72])}
    return Forward(LayerProblem(*sizes, draw.choice([RMS, AFFINE_LAYER]), **options))
