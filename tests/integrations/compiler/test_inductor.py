"""The PyTorch routes and the rewritten graphs with Inductor's own passes and code, which the other tests leave out."""

import random
from dataclasses import replace

import pytest
import torch

import flashnorm
from flashnorm.verify.problems import Problem
from tests.support.adaptive_problems import random_adaptive_problem
from tests.support.block_problems import random_block_problem
from tests.support.graphs import agrees, assert_close, fused
from tests.support.linear_problems import random_linear_problem
from tests.support.other_models import MODELS, built
from tests.support.problems import Compiled, random_problem_of_any_size


def assert_equals_eager(problem):
    torch.compiler.reset()
    tensors = {name: x.float() if x.is_floating_point() else x for name, x in problem.tensors("cpu").items()}
    results, expected = (problem.run(library, tensors) for library in (Compiled(), flashnorm))
    assert_close(*({name: x.nan_to_num(neginf=0) for name, x in found.items()} for found in (results, expected)))


@pytest.mark.parametrize("heads", [4, pytest.param(3, marks=pytest.mark.sweep)])
def test_inductor_does_not_take_heads_for_keys(heads):
    """It replaces plain attention by its own. With as many heads as keys, the shapes would hide a mix-up."""
    assert_equals_eager(Problem(heads, 8, 4, 4, batch=1))


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(12))
def test_random_attention(seed):
    problem, draw = random_problem_of_any_size(seed, largest=32), random.Random(seed)
    sizes = [1, problem.heads, problem.head_dim]
    lengths = [tuple(draw.choices(sizes, k=3)) if problem.queries == () else draw.choice(sizes) for _ in "qk"]
    assert_equals_eager(replace(problem, queries=lengths[0], keys=lengths[1], batch=draw.randint(1, 2)))


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("draw", [random_linear_problem, random_block_problem, random_adaptive_problem])
def test_random_linear_functions(draw, seed):
    problem = draw(seed, most=64)
    assert_equals_eager(replace(problem, autocast=False) if hasattr(problem, "autocast") else problem)


@pytest.mark.sweep
@pytest.mark.parametrize("name", MODELS)
def test_other_peoples_models_at_one_sample(name):
    model, inputs = built(name, rows=1)
    assert "attention" in fused(agrees(model, **inputs, options={"fullgraph": False}))
