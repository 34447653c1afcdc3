"""Attention with its output projection: the accuracy rule, hard inputs, and PyTorch's own machinery."""

from dataclasses import replace

import pytest
import torch

import flashnorm
from flashnorm.runtime import gpu
from flashnorm.runtime.plan import recording
from flashnorm.verify import accuracy
from flashnorm.verify.checks import HOPPER_CHECKS
from tests.gpu import test_linear_pytorch as under_pytorch
from tests.support.linear_problems import routed
from tests.support.problems import (
    assert_identical,
    assert_opcheck,
    assert_passed,
    assert_rule,
    each,
    leaves_of,
)
from tests.support.projected_problems import PROJECTED, WITH_EPILOGUE, random_projected_problem
from tests.support.stand_in import kernels_in

LLAMA = PROJECTED["llama"]


@pytest.fixture(autouse=True)
def fused(fused_on_gpu):
    if gpu.generation(0) != "sm90":
        pytest.skip("only Hopper takes this operator")
    with routed(fused=True):
        yield


def resized(problem, **sizes):
    return replace(problem, attention=replace(problem.attention, **sizes))


CHECKED = {"projected": HOPPER_CHECKS["projected"]}


@each(PROJECTED | CHECKED)
def test_the_rule_holds(problem):
    with recording() as plans:
        assert_rule(problem)
    assert ("SoftmaxDelta" in kernels_in(plans)) == (problem in (WITH_EPILOGUE | CHECKED).values())


@pytest.mark.parametrize("seed", range(10))
def test_random_options_and_shapes(seed):
    assert_rule(random_projected_problem(seed))


@pytest.mark.parametrize(("batch", "queries"), [(0, 9), (2, 0), (300, 1), (40, 15), (3, 4099)])
def test_any_batch(batch, queries):
    assert_rule(resized(LLAMA, batch=batch, queries=queries, keys=max(queries, 200)))


def test_queries_with_few_keys():
    """Their `dP - delta` is small, and shows a wrong remainder."""
    assert_rule(resized(LLAMA, batch=16, options={"window_size": (1, 0)}))


def test_nan_in_one_sample_reaches_no_other():
    problem = resized(LLAMA, batch=3, options={"deterministic": True})
    tensors = problem.tensors("cuda")
    expected = problem.run(flashnorm, tensors)
    tensors["v"][1] = tensors["out0_upstream"][1] = torch.nan
    results = problem.run(flashnorm, tensors)
    assert all(torch.equal(results[name][::2], expected[name][::2]) for name in ("out0", "dq", "dk", "dv"))


@each(WITH_EPILOGUE)
def test_inputs_are_unchanged_and_any_one_can_want_a_gradient(problem):
    problem = resized(problem, options={**problem.attention.options, "deterministic": True})
    tensors = problem.tensors("cuda")
    assert_identical(problem.run(flashnorm, tensors), problem.run(flashnorm, tensors))
    assert_identical(tensors, problem.tensors("cuda"))
    under_pytorch.test_any_one_input_alone_can_want_a_gradient(problem)


def test_one_graph_serves_the_resident_and_the_streaming_kernels():
    torch.compiler.reset()
    compiled = torch.compile(LLAMA.call, fullgraph=True, dynamic=True)
    for step, length in enumerate((300, 77, 1000)):
        tensors = resized(LLAMA, batch=3, queries=length, keys=length).tensors("cuda")
        leaves = leaves_of(tensors)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            outputs = compiled(flashnorm, tensors | leaves)
        assert_passed(accuracy.judge(LLAMA, tensors, under_pytorch.results_of(outputs, leaves, tensors)))


def test_opcheck():
    assert_opcheck(LLAMA)
