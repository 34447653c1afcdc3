"""The GEMM kernels, forward and backward."""

from dataclasses import replace

import pytest

from flashnorm.verify import accuracy
from tests.emulated.common import run_on_hopper, verdicts_on_hopper
from tests.emulator.machine import Settings
from tests.linear_problems import LINEAR_FAMILIES, TROUBLES, each_linear, random_linear_problem, routed, troubled
from tests.problems import assert_identical, assert_passed

pytestmark = pytest.mark.emulated

KERNELS = {
    "norm_linear": {"FoldWeight", "PreNorm", "NormGradient"},
    "linear_norm": {"PostNorm", "NormBackward"},
    "linear_norm_linear": {"PostNorm", "NormGradient"},
}


def on_few_multiprocessors(problem, seed):
    """So few that a CTA has several tiles."""
    return Settings(seed, multiprocessors=16 if problem.norm_width > 768 else 6)


@pytest.fixture(autouse=True)
def fused():
    with routed(fused=True):
        yield


@each_linear
def test_the_rule_holds_with_the_same_bits_in_any_order(problem):
    problem = replace(problem, rows=650)
    results, launched = run_on_hopper(problem, on_few_multiprocessors(problem, 0))
    assert set(launched) - {"SumParameterGradients"} == KERNELS[problem.function]
    assert_passed(accuracy.judge(problem, problem.tensors("cpu"), results))
    assert_identical(run_on_hopper(problem, on_few_multiprocessors(problem, 1))[0], results)


@pytest.mark.parametrize("trouble", TROUBLES)
@pytest.mark.parametrize(
    "family", [name if name == "layer-pre" else pytest.param(name, marks=pytest.mark.sweep) for name in LINEAR_FAMILIES]
)
def test_hard_values(family, trouble):
    problem = replace(LINEAR_FAMILIES[family], rows=100)
    tensors = troubled(problem, trouble, "cpu")
    results, _ = run_on_hopper(problem, on_few_multiprocessors(problem, 2), tensors)
    assert_passed(accuracy.judge(problem, tensors, results))


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(16))
def test_random_options_and_shapes(seed):
    assert_passed(verdicts_on_hopper(random_linear_problem(seed, most=700), Settings(seed, multiprocessors=6)))
