"""The linear workloads, each with flashnorm, cuBLAS alone, and cuBLAS with a compiled norm."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor

import flashnorm
from benchmarks.workload import EPS, OURS, Contender, Workload, compiled, random_leaf
from flashnorm import Norm

ROWS = 262_144
SIZES = ((256, 256), (512, 512), (1024, 512), (1024, 1024), (2048, 2048))


def _weight(outputs: int, inputs: int) -> Tensor:
    return random_leaf(outputs, inputs, deviation=inputs**-0.5)


def _workload(
    inputs: list[Tensor | None], width: int, ours: Contender, bare: Contender, unfused: Contender
) -> Workload:
    """`inputs` start with x and the residual."""
    present, activations = ([x for x in some if x is not None] for some in (inputs, inputs[:2]))
    contenders = {OURS: ours, "bare: cuBLAS": bare, "unfused: cuBLAS": unfused}
    return Workload("Linear layers", present, contenders, (len(present[0]), width), activations)


def pre(rows: int, depth: int, width: int, times: int, *, affine: bool = False) -> Workload:
    x, weight = random_leaf(rows * times, depth), _weight(width, depth)
    gamma = random_leaf(depth, mean=1.0, deviation=0.1) if affine else None
    normalise = compiled(lambda x: F.rms_norm(x, (depth,), gamma, EPS))
    return _workload(
        [x, None, weight, gamma],
        width,
        partial(flashnorm.norm_linear, x, weight, norm=Norm("rms", gamma)),
        partial(F.linear, x, weight),
        lambda: F.linear(normalise(x), weight),
    )


def post(rows: int, depth: int, width: int, times: int, *, affine: bool = False) -> Workload:
    """If `affine`, with a residual too."""
    x, weight = random_leaf(rows * times, depth), _weight(width, depth)
    residual = random_leaf(rows * times, width) if affine else None
    gamma, beta = (random_leaf(width, mean=mean, deviation=0.1) if affine else None for mean in (1.0, 0.0))
    normalise = compiled(lambda h: F.layer_norm(h if residual is None else h + residual, (width,), gamma, beta, EPS))
    return _workload(
        [x, residual, weight, gamma, beta],
        width,
        partial(flashnorm.linear_norm, x, weight, norm=Norm("layer", gamma, beta), residual=residual),
        partial(F.linear, x, weight),
        lambda: normalise(F.linear(x, weight)),
    )


def regrouped(rows: int, depth: int, width: int, times: int) -> Workload:
    x, first, second = random_leaf(rows * times, depth), _weight(width, depth), _weight(depth, width)
    normalise = compiled(lambda h: F.layer_norm(h, (width,), eps=EPS))
    return _workload(
        [x, None, first, second],
        depth,
        partial(flashnorm.linear_norm_linear, x, first, second, norm=Norm("layer")),
        lambda: F.linear(F.linear(x, first), second),
        lambda: F.linear(normalise(F.linear(x, first)), second),
    )


# Each takes a multiplier for the number of rows.
WORKLOADS: dict[str, Callable[[int], Workload]] = {
    **{f"{make.__name__}-{k}x{n}": partial(make, ROWS, k, n) for make in (pre, post, regrouped) for k, n in SIZES},
    "pre-affine-768x2304": partial(pre, 32768, 768, 2304, affine=True),
    "pre-affine-4096x6144": partial(pre, 16384, 4096, 6144, affine=True),
    "post-affine-3072x768": partial(post, 32768, 3072, 768, affine=True),
    "post-affine-4096x4096": partial(post, 16384, 4096, 4096, affine=True),
}
