"""The kernels for many short sequences."""

import random
from dataclasses import replace

import pytest
import torch

import flashnorm
from flashnorm.runtime.plan import recording
from flashnorm.verify import accuracy
from flashnorm.verify.checks import CHECKS
from flashnorm.verify.problems import Problem
from tests.support.problems import (
    assert_identical,
    assert_opcheck,
    assert_passed,
    assert_rule,
    each,
    with_score_changes,
)
from tests.support.score_problems import PACKED_SHORT, SHORT, understated


@each(SHORT)
@pytest.mark.parametrize("batch", [131, 5003])
def test_the_rule_holds(problem, batch):
    assert_rule(replace(problem, batch=batch))


@each(PACKED_SHORT)
@pytest.mark.parametrize("excess", [0, 5])
def test_the_rule_holds_for_packed_sequences_also_beyond_their_stated_length(problem, excess):
    problem, stated = understated(problem, excess) if excess else (problem, problem.packing("cpu")[2:])
    problem = replace(problem, queries=problem.queries * 99, keys=problem.keys * 99)
    tensors = problem.tensors("cuda")
    with accuracy.poisoned_allocations(), accuracy.same_masks(), recording() as plans:
        results = problem.run(flashnorm, tensors, (*problem.packing("cuda")[:2], *stated))
    assert {route.name for plan in plans for route in plan.routes} == {"short"}
    assert_passed(accuracy.judge(problem, tensors, results))


def test_what_verify_checks():
    assert_rule(CHECKS["windows"])
    assert_rule(CHECKS["phrases"])


@pytest.mark.parametrize("seed", range(8))
def test_random_options_and_shapes(seed):
    draw = random.Random(seed)
    sizes = 4, 8 * draw.randint(2, 12), draw.randint(2, 64), draw.randint(9, 64)
    assert_rule(with_score_changes(Problem(*sizes, batch=draw.randint(32, 900), group=draw.choice([1, 2, 4])), seed))


def test_nan_stays_in_its_sequence_and_the_bits_repeat():
    problem = replace(SHORT["t5"], batch=4000)
    tensors = problem.tensors("cuda")
    with accuracy.same_masks(), recording() as plans:
        expected = problem.run(flashnorm, tensors)
        assert_identical(problem.run(flashnorm, tensors), expected)
        for name in ("q", "k", "v", "upstream"):
            tensors[name][::2] = torch.nan
        results = problem.run(flashnorm, tensors)
    assert {route.name for plan in plans for route in plan.routes} == {"short"}
    assert all(torch.equal(results[name][1::2], expected[name][1::2]) for name in ("out", "dq", "dk", "dv"))


def test_opcheck():
    assert_opcheck(replace(SHORT["swin"], batch=99))
