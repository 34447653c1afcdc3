"""Families of problems for the linear functions, and their hard values."""

import random
from dataclasses import replace

import torch

from flashnorm.runtime import trust
from flashnorm.verify.linear_problems import LinearProblem
from flashnorm.verify.problems import RandomNorm
from tests.support.problems import AFFINE_LAYER, each

RMS, LAYER = RandomNorm("rms", weight=True), RandomNorm("layer")
FP16 = torch.float16

LINEAR_FAMILIES = {
    "rms-shared": LinearProblem("norm_linear", 300, 512, (264, 72, 128, 48), RMS),
    "layer-pre": LinearProblem("norm_linear", 300, 200, (136,), AFFINE_LAYER, FP16, bias=True),
    "post": LinearProblem("linear_norm", 300, 72, (600,), AFFINE_LAYER, bias=True, residual=True),
    "post-late": LinearProblem(
        "linear_norm", 300, 136, (256,), RMS, FP16, residual=True, residual_after_norm=True, return_prenorm=True
    ),
    "regrouped": LinearProblem("linear_norm_linear", 300, 72, (504, 136), LAYER, transposed=True),
    "regrouped-affine": LinearProblem(
        "linear_norm_linear", 300, 64, (1024, 72), AFFINE_LAYER, bias=True, residual=True, return_prenorm=True
    ),
}
each_linear = each(LINEAR_FAMILIES)
TROUBLES = (
    "zero rows",
    "constant rows",
    "a large mean",
    "outliers",
    "a large first block",
    "zero weights",
    "tiny weights",
)


def routed(*, fused):
    """Small problems would all take cuBLAS and the row-wise kernels."""
    return trust.forced() if fused else trust.withheld()


def troubled(problem, trouble, device):
    """The trouble is in the norm's input, or in its weight."""
    tensors = problem.tensors(device)
    x, before = tensors["x"], getattr(problem, "function", "norm_linear") == "norm_linear"
    early_residual = not before and problem.residual and not problem.residual_after_norm
    rows = tensors["residual"] if early_residual else x
    if trouble == "zero rows":
        x[::3] = rows[::3] = 0
    elif trouble == "constant rows":
        if early_residual:
            x[::3], tensors["bias0"][:] = 0, 0
        rows[::3] = 100 if before or early_residual else 1
    elif trouble == "a large mean":
        rows += 100
        # In several channels: with one, a norm weight's gradient is one number, whose error is a matter of chance.
        for channel in range(8):
            rows[2 * channel :: 16, channel] = 0
    elif trouble == "outliers":
        rows[::2, 0] = rows[::5, 33] = 1e4
    elif trouble == "a large first block":
        rows[:, :32] += 50
    elif "norm_weight" in tensors:
        tensors["norm_weight"][:: 3 if trouble == "zero weights" else 1] *= 0 if trouble == "zero weights" else 1e-4
    return tensors


def random_linear_problem(seed, most=3000):
    draw = random.Random(seed)

    def coin(chance=0.5):
        return draw.random() < chance

    def size():
        return 8 * draw.randint(4, draw.choice([40, most // 8]))

    function, weight = draw.choice(["norm_linear", "linear_norm", "linear_norm_linear"]), coin(0.7)
    offset, eps = draw.choice([0.0, 1.0]) * weight, draw.choice([1e-6, 1e-5, 0.1])
    norm = RandomNorm(draw.choice(["rms", "layer"]), False, weight, coin(), False, coin(), eps, offset)
    count = {"norm_linear": draw.randint(1, 3), "linear_norm": 1, "linear_norm_linear": 2}[function]
    widths, dtype = tuple(size() for _ in range(count)), draw.choice([torch.bfloat16, FP16])
    problem = LinearProblem(function, draw.randint(20, most), size(), widths, norm, dtype, coin(), transposed=coin(0.3))
    if function == "norm_linear":
        return problem
    residual = coin()
    late = residual and function == "linear_norm" and coin()
    return replace(problem, residual=residual, residual_after_norm=late, return_prenorm=coin())
