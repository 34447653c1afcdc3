"""The row-wise kernels, forward and backward."""

import pytest

import flashnorm
from flashnorm.verify import accuracy
from flashnorm.verify.linear_problems import LinearProblem
from flashnorm.verify.problems import RandomNorm
from tests.emulated.common import emulated_verdicts
from tests.emulator.launches import emulated_gpu
from tests.emulator.machine import Settings
from tests.problems import NORM_ROPE, OPTIONS, assert_passed, each

pytestmark = pytest.mark.emulated


@pytest.mark.sweep
@pytest.mark.parametrize("architecture", ["sm_80", "sm_86", "sm_89", "sm_100a", "sm_120"])
@each(NORM_ROPE)
def test_the_rule_holds_on_other_gpus(problem, architecture, monkeypatch):
    monkeypatch.setattr("tests.emulator.launches.ARCHITECTURE", architecture)
    assert_passed(emulated_verdicts(problem, Settings(1, sms=1)))


@each(NORM_ROPE)
def test_the_rule_holds(problem):
    assert_passed(emulated_verdicts(problem, Settings(1, sms=1)))


@pytest.mark.filterwarnings("ignore::flashnorm.FallbackWarning")
@each(
    {
        "attention": OPTIONS["sinks-lse-seqused"],
        "linear": LinearProblem("linear_norm_linear", 9, 16, (24, 8), RandomNorm("layer", True, True), residual=True),
    }
)
def test_an_a100_takes_them_for_its_norms(problem, monkeypatch):
    monkeypatch.setattr("tests.emulator.launches.ARCHITECTURE", "sm_80")
    tensors = problem.tensors("cpu")
    with emulated_gpu(Settings(1, sms=1)) as launched, flashnorm.backend("auto"):
        results = problem.run(flashnorm, tensors)
    assert set(launched) == {"NormForward", "NormBackward", "SumParameterGradients"}
    assert_passed(accuracy.judge(problem, tensors, results))
