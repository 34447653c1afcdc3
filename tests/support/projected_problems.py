"""Families of problems for attention with its output projection."""

import random

import torch

from flashnorm.verify.problems import Problem, RandomNorm, qk_norm
from flashnorm.verify.projected_problems import ProjectedProblem
from tests.support.linear_problems import FP16, RMS
from tests.support.problems import AFFINE_LAYER

CAUSAL, LENGTHS = {"causal": True}, (140, 1, 0, 300, 9)

WITH_EPILOGUE = {
    "llama": ProjectedProblem(qk_norm(4, 150, 150, group=2, options=CAUSAL), 72),
    "gemma-jagged": ProjectedProblem(
        qk_norm(1, LENGTHS, LENGTHS, head_dim=256, tail=5, options=CAUSAL), 64, RMS, norm_first=True
    ),
    "five-heads-fp16": ProjectedProblem(
        Problem(5, 64, 7, 300, batch=9, dtype=FP16), 136, AFFINE_LAYER, norm_first=True, bias=True, transposed=True
    ),
    "lora-autocast": ProjectedProblem(qk_norm(2, 131, 131, batch=1), 72, bias=True, rank=8, autocast=True),
    "norm-after-the-sum": ProjectedProblem(Problem(2, 64, 20, 300, batch=1), 64, RMS),
}
WITHOUT_EPILOGUE = {
    "resident": ProjectedProblem(Problem(2, 64, 50, 50), 72, bias=True),
    "head-size-72": ProjectedProblem(Problem(2, 72, 50, 50), 64, rank=8),
    "head-across-tiles": ProjectedProblem(Problem(3, 128, 20, 140, batch=1), 64),
    "sinks": ProjectedProblem(Problem(16, 64, 20, 50, batch=1, group=8, sinks=True), 64),
}
PROJECTED = WITH_EPILOGUE | WITHOUT_EPILOGUE


def random_projected_problem(seed, most=1500):
    draw = random.Random(seed)

    def coin(chance=0.5):
        return draw.random() < chance

    lengths = tuple(draw.randint(0, most // 2) for _ in range(4)) if coin() else draw.randint(20, most)
    shape = {"head_dim": draw.choice([64, 64, 128, 128, 256, 96]), "group": (group := draw.choice([1, 2]))}
    options = {"causal": coin(), "softcap": draw.choice([0.0, 9.0])}
    dtype, heads = draw.choice([torch.bfloat16, FP16]), group * draw.randint(1, 5)
    attention = qk_norm(heads, lengths, lengths, **shape, dtype=dtype, options=options)
    norm, autocast = RandomNorm(draw.choice(["rms", "layer"]), weight=True) if coin() else None, coin(0.3)
    layer = {"bias": coin(), "transposed": coin(0.3), "rank": draw.choice([0, 16]), "autocast": autocast}
    return ProjectedProblem(
        attention, 8 * draw.randint(4, 160), norm, norm is not None and (autocast or coin()), **layer
    )
