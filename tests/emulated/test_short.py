"""The kernels for many short sequences."""

import pytest

from flashnorm.verify import accuracy
from flashnorm.verify.problems import Problem
from tests.emulated.common import run_emulated
from tests.emulator.machine import Settings
from tests.support.problems import assert_identical, assert_passed, each
from tests.support.score_problems import PACKED_SHORT, SHORT, understated, with_few_sequences

pytestmark = pytest.mark.emulated


@pytest.fixture(autouse=True)
def few_sequences():
    with with_few_sequences():
        yield


@each(SHORT | PACKED_SHORT)
def test_the_rule_holds(problem):
    results, launched = run_emulated(problem, Settings(1, sms=1))
    assert {"ShortForward", "ShortBackward"} <= {*launched} and "BiasGradient" not in launched
    assert_passed(accuracy.judge(problem, problem.tensors("cpu"), results))


@each(PACKED_SHORT)
def test_a_sequence_may_be_longer_than_its_caller_says(problem):
    problem, stated = understated(problem, tiles=2)
    results, launched = run_emulated(problem, Settings(1, sms=1), packing=(*problem.packing("cpu")[:2], *stated))
    assert {"ShortForward", "ShortBackward"} <= {*launched}
    assert_passed(accuracy.judge(problem, problem.tensors("cpu"), results))


def test_a_long_stretch_of_unused_rows_is_only_zeroed():
    """The emulator would take many minutes for all pairs of its 40 tiles."""
    problem = Problem(1, 16, *[(9, 640, *[0] * 40)] * 2, unused=(630, 620))
    results, launched = run_emulated(problem, Settings(1, sms=1), packing=(*problem.packing("cpu")[:2], 16, 16))
    assert "ShortBackward" in launched
    assert_passed(accuracy.judge(problem, problem.tensors("cpu"), results))


def test_the_same_bits_in_any_order():
    assert_identical(*[run_emulated(SHORT["t5"], Settings(seed, sms=1, any_order=True))[0] for seed in (2, 3)])
