"""Families of problems with an adaptive norm. A sample's tokens are no multiple of a strip's, so tiles span samples."""

import random

import torch

from flashnorm.verify.adaptive_problems import AdaptiveProblem, JointProblem
from flashnorm.verify.problems import RandomNorm
from tests.support.linear_problems import FP16, LAYER, RMS
from tests.support.problems import AFFINE_LAYER

FUNCTIONS = ("norm_linear", "linear_norm", "linear_norm_linear", "norm_mlp", "norm_rope")
ADAPTIVE = {
    "dit-mlp": AdaptiveProblem("norm_mlp", 3, 77, 264, 136, LAYER),
    "dit-projection": AdaptiveProblem("norm_linear", 7, 17, 72, 136, LAYER._replace(fp32=True), FP16),
    "dit-closing": AdaptiveProblem("linear_norm", 3, 77, 520, 72, LAYER),
    "per-token": AdaptiveProblem("linear_norm_linear", 2, 70, 136, 72, RMS, FP16, per_token=True),
    "per-token-mlp": AdaptiveProblem("norm_mlp", 2, 70, 72, 64, LAYER, per_token=True),
    "shift-alone": AdaptiveProblem("norm_linear", 2, 64, 64, 72, AFFINE_LAYER, tables=("shift",)),
    "autocast": AdaptiveProblem("norm_mlp", 3, 50, 136, 72, LAYER, autocast=True),
    "few-tokens": AdaptiveProblem("linear_norm_linear", 9, 5, 72, 64, LAYER, tables=("scale",)),
    "rotated": AdaptiveProblem("norm_rope", 3, 9, 40, 0, AFFINE_LAYER),
}
JOINT = {
    "joint": JointProblem(3, (21, 77), 264, 136, LAYER),
    "joint-per-token": JointProblem(2, (70, 9), 72, 64, AFFINE_LAYER, FP16, per_token=True),
    "joint-few-tokens": JointProblem(40, (1, 3), 64, 72, RMS),
    "joint-one-sample": JointProblem(1, (21, 77), 72, 64, LAYER),
    "joint-autocast": JointProblem(2, (17, 50), 72, 64, LAYER, autocast=True),
}


def random_adaptive_problem(seed, most=1500):
    draw = random.Random(seed)

    def coin(chance=0.5):
        return draw.random() < chance

    norm = RandomNorm(draw.choice(["rms", "layer"]), weight=coin(0.3), bias=coin(0.3), fp32=coin())
    sizes = draw.randint(1, 5), draw.randint(10, most // 3), *[8 * draw.randint(4, most // 8) for _ in range(2)]
    tables = tuple(name for name in ("scale", "shift", "residual_gate") if coin(0.8)) or ("scale",)
    return AdaptiveProblem(FUNCTIONS[seed % 5], *sizes, norm, draw.choice([torch.bfloat16, FP16]), coin(0.3), tables)
