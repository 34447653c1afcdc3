"""Attention with its output projection, whose backward computes softmax's delta in the GEMM."""

import pytest

from flashnorm.verify import accuracy
from tests.emulated.common import emulated_verdicts, run_emulated
from tests.emulator.machine import Settings
from tests.support.linear_problems import routed
from tests.support.problems import assert_identical, assert_passed, each
from tests.support.projected_problems import PROJECTED, WITH_EPILOGUE, random_projected_problem

pytestmark = [pytest.mark.emulated, pytest.mark.parametrize("architecture", ["sm_90a"], indirect=True)]


@each(PROJECTED)
def test_the_rule_holds(architecture, problem):
    with routed(fused=True):
        results, launched = run_emulated(problem, Settings(0, sms=2))
    assert ("SoftmaxDelta" in launched) == (problem in WITH_EPILOGUE.values())
    assert not {"SoftmaxDelta", "BackwardPreprocess"} <= {*launched}
    assert_passed(accuracy.judge(problem, problem.tensors("cpu"), results))


@pytest.mark.sweep
@each(WITH_EPILOGUE)
def test_the_same_bits_in_any_order(architecture, problem):
    with routed(fused=True):
        assert_identical(*[run_emulated(problem, Settings(seed, sms=6))[0] for seed in (1, 2)])


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(6))
def test_random_options_and_shapes(architecture, seed):
    with routed(fused=True):
        assert_passed(emulated_verdicts(random_projected_problem(seed, most=300), Settings(seed, sms=4)))
