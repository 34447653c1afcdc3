"""fp32 inputs under autocast, through the kernels."""

import pytest

import flashnorm
from flashnorm.verify import accuracy
from tests.emulated.common import run_emulated
from tests.emulator.launches import emulated_gpu
from tests.emulator.machine import Settings
from tests.support.autocast_problems import UNDER_AUTOCAST, with_large_means
from tests.support.linear_problems import routed
from tests.support.problems import assert_passed, each

pytestmark = [pytest.mark.emulated, pytest.mark.usefixtures("architecture")]


@each(UNDER_AUTOCAST)
def test_the_rule_holds(problem):
    tensors = with_large_means(problem, "cpu")
    with routed(fused=True):
        results, _ = run_emulated(problem, Settings(1, sms=6), tensors)
    assert_passed(accuracy.judge(problem, tensors, results))


@each({name: UNDER_AUTOCAST[name] for name in ("linear-norm", "gated", "late-residual")})
def test_the_rule_holds_beside_cublas(problem):
    tensors = with_large_means(problem, "cpu")
    with routed(fused=False):
        results, launched = run_emulated(problem, tensors=tensors)
    assert "PostNorm" not in launched
    assert_passed(accuracy.judge(problem, tensors, results))


def test_fp32_weights_leave_the_norm_of_a_16_bit_input_in_the_gemm():
    problem = UNDER_AUTOCAST["norm-linear"]
    tensors = problem.tensors("cpu")
    tensors["x"] = tensors["x"].bfloat16()
    with routed(fused=True), emulated_gpu() as launched:
        results = problem.run(flashnorm, tensors)
    assert "PreNorm" in launched
    assert_passed(accuracy.judge(problem, tensors, results))
