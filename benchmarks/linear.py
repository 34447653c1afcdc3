"""The linear workloads."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

import flashnorm
from benchmarks.workload import Workload, random_leaf
from flashnorm import Norm
from flashnorm.verify.invocation import Invocation

ROWS = 262_144
SIZES = ((256, 256), (512, 512), (1024, 512), (1024, 1024), (2048, 2048))


def _weight(outputs: int, inputs: int) -> Tensor:
    return random_leaf(outputs, inputs, deviation=inputs**-0.5)


def _workload(activations: list[Tensor], width: int, invocation: Invocation) -> Workload:
    return Workload("Linear layers", activations, invocation, len(activations[0]) * width * activations[0].itemsize)


def pre(rows: int, depth: int, width: int, times: int, *, affine: bool = False) -> Workload:
    x, gamma = random_leaf(rows * times, depth), random_leaf(depth, mean=1.0, deviation=0.1) if affine else None
    return _workload([x], width, Invocation(flashnorm.norm_linear, x, _weight(width, depth), norm=Norm("rms", gamma)))


def post(rows: int, depth: int, width: int, times: int, *, affine: bool = False) -> Workload:
    """If `affine`, with a residual too."""
    x, residual = random_leaf(rows * times, depth), random_leaf(rows * times, width) if affine else None
    gamma, beta = (random_leaf(width, mean=mean, deviation=0.1) if affine else None for mean in (1.0, 0.0))
    options = {"norm": Norm("layer", gamma, beta), "residual": residual}
    invocation = Invocation(flashnorm.linear_norm, x, _weight(width, depth), **options)
    return _workload([x] if residual is None else [x, residual], width, invocation)


def regrouped(rows: int, depth: int, width: int, times: int) -> Workload:
    x, weights = random_leaf(rows * times, depth), (_weight(width, depth), _weight(depth, width))
    return _workload([x], depth, Invocation(flashnorm.linear_norm_linear, x, *weights, norm=Norm("layer")))


# Each takes a multiplier for the number of rows.
WORKLOADS: dict[str, Callable[[int], Workload]] = {
    **{f"{make.__name__}-{k}x{n}": partial(make, ROWS, k, n) for make in (pre, post, regrouped) for k, n in SIZES},
    "pre-affine-768x2304": partial(pre, 32768, 768, 2304, affine=True),
    "pre-affine-4096x6144": partial(pre, 16384, 4096, 6144, affine=True),
    "post-affine-3072x768": partial(post, 32768, 3072, 768, affine=True),
    "post-affine-4096x4096": partial(post, 16384, 4096, 4096, affine=True),
}
