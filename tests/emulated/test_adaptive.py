"""Adaptive norms and gates, in the epilogues and in the passes beside cuBLAS."""

import pytest

from tests.emulated.common import emulated_verdicts, run_emulated
from tests.emulator.machine import Settings
from tests.support.adaptive_problems import ADAPTIVE, JOINT, random_adaptive_problem
from tests.support.linear_problems import routed
from tests.support.problems import assert_passed, each

pytestmark = [pytest.mark.emulated, pytest.mark.usefixtures("architecture")]

FEW_SMS = Settings(0, sms=6)


@each(ADAPTIVE | JOINT)
def test_the_rule_holds_in_the_epilogues(problem):
    with routed(fused=True):
        assert_passed(emulated_verdicts(problem, FEW_SMS))


@each(ADAPTIVE | JOINT)
@pytest.mark.parametrize("architecture", ["sm_90a"], indirect=True)
def test_the_rule_holds_beside_cublas(problem):
    with routed(fused=False):
        assert_passed(emulated_verdicts(problem, FEW_SMS))


@pytest.mark.sweep
def test_nan_in_one_sample_reaches_no_other():
    problem = ADAPTIVE["dit-mlp"]
    tensors = problem.tensors("cpu")
    tensors["x"][1] = tensors["scale"][1] = tensors["residual_gate"][1] = float("nan")
    with routed(fused=True):
        results, launched = run_emulated(problem, FEW_SMS, tensors)
    assert {"NormGradient", "GemmSum", "GateBackward"} <= {*launched}
    assert all(results[name][::2].isfinite().all() for name in ("out0", "dx", "dscale", "dshift", "dresidual_gate"))


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(10))
def test_random_options_and_shapes(seed):
    with routed(fused=True):
        assert_passed(emulated_verdicts(random_adaptive_problem(seed, most=300), Settings(seed, sms=6)))
