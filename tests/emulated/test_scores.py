"""Dropout, biases and ALiBi, in the attention kernels of both families."""

import pytest

from flashnorm.verify import accuracy
from tests.emulated.common import run_emulated
from tests.emulator.machine import Settings
from tests.support.problems import assert_passed
from tests.support.score_problems import RESIDENT, STREAMING

pytestmark = [pytest.mark.emulated, pytest.mark.usefixtures("architecture")]


@pytest.mark.parametrize("name", RESIDENT)
def test_the_rule_holds_in_the_resident_kernels(name):
    problem = RESIDENT[name]
    results, launched = run_emulated(problem, Settings(1, sms=2), tensors := problem.tensors("cpu"))
    assert {"ResidentForward", "ResidentBackward"} <= set(launched)
    assert_passed(accuracy.judge(problem, tensors, results))


@pytest.mark.parametrize("name", STREAMING)
def test_the_rule_holds_in_the_streaming_kernels(name, architecture):
    problem = STREAMING[name]
    if architecture == "sm_100a" and problem.head_dim > 128:
        pytest.skip("Blackwell's streaming kernels end at head size 128")
    results, launched = run_emulated(
        problem, Settings(1, sms=12 if "split" in name else 2), tensors := problem.tensors("cpu")
    )
    assert {"StreamingForward", "StreamingBackward"} <= set(launched)
    assert ("CombineSplits" in launched, "BiasGradient" in launched) == ("split" in name, "attn_bias" in tensors)
    assert_passed(accuracy.judge(problem, tensors, results))
