"""Blocks that round fp32 weights and gradients, as under autocast."""

import pytest
import torch

import flashnorm
from flashnorm.verify import accuracy
from tests.emulated.common import emulated_verdicts, run_emulated
from tests.emulator.launches import emulated_gpu
from tests.emulator.machine import Settings
from tests.support.linear_problems import routed
from tests.support.problems import assert_passed, each
from tests.support.rounding_problems import ODD_LAYOUTS, ROUNDED, with_odd_layout

pytestmark = [pytest.mark.emulated, pytest.mark.usefixtures("architecture", "fused")]


@pytest.fixture
def fused():
    with routed(fused=True):
        yield


@each(ROUNDED)
def test_the_rule_holds(problem):
    assert_passed(emulated_verdicts(problem, Settings(1, sms=4)))


@pytest.mark.parametrize("architecture", ["sm_90a"], indirect=True)
@pytest.mark.parametrize("layout", ODD_LAYOUTS)
def test_any_layout(layout):
    problem = ROUNDED["mlp"]
    tensors = with_odd_layout(problem, layout, "cpu")
    results = run_emulated(problem, Settings(2, sms=4), tensors)[0]
    assert_passed(accuracy.judge(problem, tensors, results))
    with emulated_gpu(Settings(sms=4)), torch.no_grad():
        assert torch.equal(problem.call(flashnorm, tensors)[0], results["out0"])
