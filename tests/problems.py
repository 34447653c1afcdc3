"""Tests draw on a few families of problems, because each new set of options costs a compile."""

import random
from dataclasses import replace

import pytest
import torch

from flashnorm import reference
from flashnorm.verify import accuracy
from flashnorm.verify.problems import Problem, RandomNorm, everywhere, pffn

QUERIES, KEYS = (200, 1, 129, 64, 300), (128, 5, 127, 40, 77)
AFFINE_LAYER = RandomNorm("layer", weight=True, bias=True, fp32=True)
RESIDUALS = {"inner_residual": True, "outer_residual": True}

_DENSE = {
    "pffn": pffn(4, 200, 100, affine=True),
    "softmax": Problem(4, 64, 200, 100, group=2, norms=everywhere(AFFINE_LAYER)),
    "wide": Problem(10, 64, 200, 100, norms=everywhere(AFFINE_LAYER._replace(across_heads=True)), options=RESIDUALS),
}
_PACKED = {name: replace(problem, queries=QUERIES, keys=KEYS, tail=7) for name, problem in _DENSE.items()}
FAMILIES = {f"{name}-dense": p for name, p in _DENSE.items()} | {f"{name}-packed": p for name, p in _PACKED.items()}


def each(problems):
    return pytest.mark.parametrize("problem", problems.values(), ids=problems.keys())


each_dense, each_packed, each_family = each(_DENSE), each(_PACKED), each(FAMILIES)


def with_options(problem, **options):
    return replace(problem, options={**problem.options, **options})


def random_problem(seed):
    draw = random.Random(seed)
    head_dim = draw.choice([64, 128])
    key_heads, group = draw.choice([1, 2, 3, 5]), draw.choice([1, 1, 2, 4])

    def coin(chance=0.5):
        return draw.random() < chance

    def norm():
        weight = coin(0.7)
        offset = draw.choice([0.0, 1.0]) if weight else 0.0
        eps = draw.choice([1e-6, 1e-5, 0.1])
        return RandomNorm(draw.choice(["rms", "layer"]), coin(0.4), weight, coin(), coin(), coin(), eps, offset)

    return Problem(
        key_heads * group,
        head_dim,
        *(((), ()) if coin() else (0, 0)),
        group=group,
        dtype=draw.choice([torch.bfloat16, torch.float16]),
        norms={place: norm() for place in ("q", "k", "v", "out") if coin(0.6)},
        options={
            "activation": "softmax" if coin() else draw.choice(list(reference.ACTIVATIONS)),
            "softcap": draw.choice([0.0, 0.0, 4.0]),
            "inner_residual": coin(),
            "outer_residual": coin(),
        },
    )


def assert_passed(verdicts):
    assert all(verdict.passed for verdict in verdicts), "\n" + "\n".join(map(str, verdicts))


def assert_rule(problem, tensors=None):
    assert_passed(accuracy.check(problem, problem.tensors("cuda") if tensors is None else tensors))


def assert_identical(results, expected):
    assert results.keys() == expected.keys()
    for name, result in results.items():
        assert torch.equal(result, expected[name]), name
