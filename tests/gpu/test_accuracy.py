"""The accuracy rule, across the options."""

import random
from dataclasses import replace

import pytest
import torch

from flashnorm import reference
from flashnorm.attention.kernels.resident.config import MAX_KEYS
from flashnorm.verify.checks import CHECKS
from flashnorm.verify.problems import Problem, everywhere, pffn
from tests.support.problems import (
    AFFINE_LAYER,
    KEYS,
    QUERIES,
    RESIDUALS,
    assert_rule,
    each,
    each_dense,
    each_family,
    each_packed,
    random_problem,
    with_options,
)


@each(CHECKS)
def test_what_verify_checks(problem):
    assert_rule(problem)


@pytest.mark.parametrize("activation", reference.ACTIVATIONS)
@pytest.mark.parametrize("keys", [128, 300])
def test_activations_in_fp16_where_a_poor_approximation_would_show(activation, keys):
    problem = Problem(2, 128, 300, keys, dtype=torch.float16, options={"activation": activation})
    assert_rule(problem)
    assert_rule(with_options(problem, softmax_scale=-0.05, window_size=(30, 50)))


@pytest.mark.parametrize("heads", range(1, 10))
def test_every_cluster_size_and_the_first_beyond(heads):
    assert_rule(pffn(heads, QUERIES * 20, KEYS * 20, affine=False))


@each_family
@pytest.mark.parametrize(
    "mask",
    [{"causal": True}, {"window_size": (0, 0)}, {"window_size": (17, -1)}, {"window_size": (None, 3)}],
    ids=str,
)
def test_masks(problem, mask):
    assert_rule(with_options(problem, **mask))


@each_dense
@pytest.mark.parametrize(("batch", "queries"), [(1, 9000), (3, 2000), (700, 70)])
def test_every_way_to_share_out_a_dense_batch(problem, batch, queries):
    assert_rule(replace(problem, batch=batch, queries=queries))


@each_packed
def test_one_long_sequence_among_short_ones(problem):
    assert_rule(replace(problem, queries=(3,) * 9 + (12000,) + (50,) * 9, keys=(100,) * 19))


@pytest.mark.parametrize(("head_dim", "activation"), [(64, "gelu"), (128, "softmax")])
def test_every_option_at_once_fits_in_shared_memory(head_dim, activation):
    norms = everywhere(AFFINE_LAYER) | dict.fromkeys(("q", "out"), AFFINE_LAYER._replace(across_heads=True))
    keys = tuple(length * MAX_KEYS[head_dim] // 128 for length in KEYS)
    options = {"activation": activation, "softcap": 5.0, **RESIDUALS}
    assert_rule(Problem(8, head_dim, QUERIES * 9, keys * 9, group=2, norms=norms, options=options))


@pytest.mark.parametrize("seed", range(24))
def test_random_options_and_shapes(seed):
    problem, draw = random_problem(seed), random.Random(seed)
    most_keys = MAX_KEYS[problem.head_dim]
    for _ in range(3):
        batch = draw.choice([2, 7, 150])
        if problem.queries == ():
            queries, keys = (tuple(draw.randint(0, most) for _ in range(batch)) for most in (400, most_keys))
        else:
            queries, keys = draw.randint(20, 400), draw.randint(8, most_keys)
        shaped = replace(problem, batch=batch, queries=queries, keys=keys, tail=draw.choice([0, 70]))
        window = (draw.choice([None, None, 60]), draw.choice([None, None, 20]))
        assert_rule(with_options(shaped, causal=draw.random() < 0.3, window_size=window))
