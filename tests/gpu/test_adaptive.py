"""Adaptive norms and gates: the accuracy rule and hard inputs."""

from dataclasses import replace

import pytest
import torch

import flashnorm
from flashnorm.verify import accuracy
from tests.gpu import test_linear_pytorch as under_pytorch
from tests.support.adaptive_problems import ADAPTIVE, JOINT, random_adaptive_problem
from tests.support.linear_problems import routed
from tests.support.problems import assert_identical, assert_passed, assert_rule, each, leaves_of

pytestmark = pytest.mark.usefixtures("either_route")


@pytest.fixture(params=[True, False], ids=["fused", "unfused"])
def either_route(request):
    with routed(fused=request.param):
        yield


@each(ADAPTIVE)
def test_any_samples_and_tokens(problem):
    for samples, tokens in ((1, 300), (300, 1), (40, 15), (40, 16), (33, 17), (3, 128), (5, 4099)):
        assert_rule(replace(problem, samples=samples, tokens=tokens))


@each(ADAPTIVE)
@pytest.mark.parametrize(("samples", "tokens"), [(0, 9), (2, 0)])
def test_no_rows(problem, samples, tokens):
    problem = replace(problem, samples=samples, tokens=tokens)
    tensors = problem.tensors("cuda")
    torch.testing.assert_close(problem.run(flashnorm, tensors), problem.run(flashnorm.reference, tensors))


@each(JOINT)
def test_two_streams_of_any_lengths(problem):
    for samples, tokens in ((1, (9, 300)), (300, (1, 1)), (40, (15, 17)), (3, (128, 77)), (5, (4099, 154))):
        assert_rule(replace(problem, samples=samples, tokens=tokens))


@each(JOINT)
@pytest.mark.parametrize(("samples", "tokens"), [(0, (9, 9)), (2, (0, 9)), (2, (9, 0))])
def test_a_stream_with_no_rows(problem, samples, tokens):
    assert_rule(replace(problem, samples=samples, tokens=tokens))


@pytest.mark.parametrize("seed", range(10))
def test_random_options_and_shapes(seed):
    assert_rule(random_adaptive_problem(seed))


@each(ADAPTIVE)
def test_a_gate_of_0_and_a_scale_of_minus_1_in_a_whole_sample(problem):
    tensors = problem.tensors("cuda")
    for name, constant in (("scale", -1), ("residual_gate", 0)):
        if name in tensors:
            tensors[name][0] = constant
    assert_rule(problem, tensors)


@each(ADAPTIVE)
def test_nan_in_one_sample_reaches_no_other(problem):
    tensors = problem.tensors("cuda")
    own = [name for name in ("x", *problem.tables) if name in tensors]
    expected = problem.run(flashnorm, tensors)
    for name in own:
        tensors[name][1] = torch.nan
    results = problem.run(flashnorm, tensors)
    assert all(torch.equal(results[name][::2], expected[name][::2]) for name in ("out0", *[f"d{x}" for x in own]))


@each(ADAPTIVE)
def test_tables_that_are_slices_and_runs_that_agree_to_the_bit(problem):
    """A model cuts its tables out of one projection."""
    tensors = problem.tensors("cuda")
    sliced = {x: tensors[x].repeat(1, 1, 3).chunk(3, -1)[1] for x in problem.tables if x in tensors}
    assert_identical(problem.run(flashnorm, tensors | sliced), problem.run(flashnorm, tensors))
    assert_identical(tensors, problem.tensors("cuda"))


@each(ADAPTIVE | JOINT)
def test_any_one_input_alone_can_want_a_gradient(problem):
    under_pytorch.test_any_one_input_alone_can_want_a_gradient(problem)


@pytest.mark.parametrize("family", ["dit-mlp", "per-token"])
def test_torch_compile(family):
    problem = ADAPTIVE[family]
    torch.compiler.reset()
    leaves = leaves_of(tensors := problem.tensors("cuda"))
    outputs = torch.compile(problem.call, fullgraph=True)(flashnorm, tensors | leaves)
    assert_passed(accuracy.judge(problem, tensors, under_pytorch.results_of(outputs, leaves, tensors)))
