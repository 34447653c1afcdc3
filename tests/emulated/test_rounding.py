"""A GEMM that rounds its own fp32 operands gives the bits that it would after a pass."""

import pytest
import torch

import flashnorm
from tests.emulated.common import WRONG_RESULT, Plant, emulated_verdicts, first_symptom, run_emulated
from tests.emulator.launches import emulated_gpu
from tests.emulator.machine import Settings
from tests.linear_problems import routed
from tests.problems import assert_identical, each
from tests.rounding_problems import ODD_LAYOUTS, ROUNDED, rounding, with_odd_layout

pytestmark = [pytest.mark.emulated, pytest.mark.usefixtures("architecture", "fused")]

on_hopper = pytest.mark.parametrize("architecture", ["sm_90a"], indirect=True)


@pytest.fixture
def fused():
    with routed(fused=True):
        yield


def after_a_pass(problem, tensors=None):
    with rounding(inside=False):
        results, launched = run_emulated(problem, Settings(sms=4), tensors)
    assert "Convert" in launched
    return results


@each(ROUNDED)
def test_the_bits_are_the_same_while_half_of_the_sms_are_held(problem):
    results, launched = run_emulated(problem, Settings(1, sms=4, held=2))
    assert "Convert" not in launched
    assert_identical(results, after_a_pass(problem))


@on_hopper
@pytest.mark.parametrize("layout", ODD_LAYOUTS)
def test_any_layout(layout):
    problem = ROUNDED["mlp"]
    tensors = with_odd_layout(problem, layout, "cpu")
    expected = after_a_pass(problem, tensors)
    assert_identical(run_emulated(problem, Settings(2, sms=4), tensors)[0], expected)
    with emulated_gpu(Settings(sms=4)), torch.no_grad():  # each rounded weight then has its source's layout
        assert torch.equal(problem.call(flashnorm, tensors)[0], expected["out0"])


@on_hopper
@pytest.mark.sweep
def test_a_dropped_wait_for_a_slab_is_caught():
    def plant(ptx):
        return Plant("gemm", r"ld\.acquire\.gpu[^;]*;", "mov.b32 now, 99999;")(ptx) if "ld.acquire.gpu" in ptx else ptx

    assert first_symptom(lambda settings: emulated_verdicts(ROUNDED["mlp"], settings, plant)) == WRONG_RESULT
