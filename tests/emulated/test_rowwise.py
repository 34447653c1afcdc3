"""The row-wise kernels, forward and backward."""

import pytest

from tests.emulated.common import emulated_verdicts
from tests.emulator.machine import Settings
from tests.problems import NORM_ROPE, assert_passed, each

pytestmark = pytest.mark.emulated


@pytest.mark.sweep
@each(NORM_ROPE)
def test_the_rule_holds_on_blackwell(problem, monkeypatch):
    monkeypatch.setattr("tests.emulator.launches.ARCHITECTURE", "sm_100a")
    assert_passed(emulated_verdicts(problem, Settings(1, sms=1)))


@each(NORM_ROPE)
def test_the_rule_holds(problem):
    assert_passed(emulated_verdicts(problem, Settings(1, sms=1)))
