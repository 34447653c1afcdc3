"""Calls under autocast whose fp32 inputs have a large mean, which a cast before the norm or the sum would lose."""

from dataclasses import replace

import torch

from flashnorm.verify.adaptive_problems import AdaptiveProblem
from flashnorm.verify.linear_problems import LinearProblem
from flashnorm.verify.problems import Problem, everywhere, pffn, qk_norm
from tests.support.linear_problems import FP16, LAYER, RMS
from tests.support.problems import AFFINE_LAYER

_SUM = {"bias": True, "residual": True, "return_prenorm": True}
_PROBLEMS = {
    "norm-linear": LinearProblem("norm_linear", 140, 136, (72, 64), AFFINE_LAYER, bias=True),
    "five-weights": LinearProblem("norm_linear", 40, 64, (8,) * 5, LAYER, FP16),
    "linear-norm": LinearProblem("linear_norm", 140, 72, (456,), AFFINE_LAYER, **_SUM),
    "no-residual": LinearProblem("linear_norm", 140, 72, (64,), RMS, FP16),
    "late-residual": LinearProblem("linear_norm", 140, 72, (64,), RMS, residual_after_norm=True, **_SUM),
    "two-layers": LinearProblem("linear_norm_linear", 140, 72, (136, 64), LAYER, FP16, **_SUM),
    "two-layers-alone": LinearProblem("linear_norm_linear", 140, 72, (64, 64), LAYER, bias=True),
    "gated": AdaptiveProblem("linear_norm", 3, 50, 72, 136, LAYER),
    "every-norm": Problem(2, 64, (50, 0, 9), (40, 9, 0), tail=3, norms=everywhere(AFFINE_LAYER)),
    "qk-norm": qk_norm(2, 50, 50, batch=1, dtype=FP16, options={"causal": True, "return_lse": True}),
    "pffn": pffn(2, (50, 9), (20, 9), tail=2, affine=True),
    "outer-residual": Problem(2, 64, 50, 50, norms={"out": RMS}, options={"outer_residual": True}),
    "inner-residual": Problem(2, 64, 50, 50, norms={"out": LAYER}, options={"inner_residual": True}),
}
UNDER_AUTOCAST = {name: replace(problem, autocast=True) for name, problem in _PROBLEMS.items()}


def with_large_means(problem, device):
    """In what reaches a norm or a sum before any product. In fp16, one channel is past its range too."""
    tensors = problem.tensors(device)
    if isinstance(problem, Problem):
        names = [place for place in "qkv" if place in problem.norms]
        names += ["q"] * ("q" not in names and "outer_residual" in problem.options)
    else:
        names = ["x"] if problem.function == "norm_linear" else ["residual"] * ("residual" in tensors)
    for name in names:
        tensors[name] += 100
        tensors[name][..., 3] += 1e5 * (problem.dtype == torch.float16)
    return tensors
