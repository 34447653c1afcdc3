"""The GEMMs in FP8."""

import copy
from dataclasses import replace

import pytest
import torch

import flashnorm
from flashnorm.verify import accuracy
from tests.emulated.common import run_emulated
from tests.emulator.launches import emulated_gpu
from tests.emulator.machine import Settings
from tests.support import fp8_problems
from tests.support.fp8_problems import FP8, TROUBLES, troubled
from tests.support.linear_problems import routed
from tests.support.models import batch, build
from tests.support.problems import assert_identical, assert_passed

pytestmark = pytest.mark.emulated


def run(problem, tensors=None, seed=1):
    with routed(fused=True):
        results, launched = run_emulated(problem, Settings(seed, sms=6), tensors)
    assert ("Quantise" in launched) == bool(problem.fp8)
    return results


@pytest.mark.parametrize("name", FP8)
def test_the_rule_holds(name):
    assert_passed(accuracy.judge(FP8[name], FP8[name].tensors("cpu"), run(FP8[name])))


@pytest.mark.parametrize("trouble", TROUBLES)
@pytest.mark.parametrize("name", ["swiglu", "swiglu-kept"])
def test_hard_values(trouble, name):
    problem, tensors = troubled(trouble, "cpu", name)
    assert_passed(accuracy.judge(problem, tensors, run(problem, tensors)))


@pytest.mark.parametrize("name", ["swiglu-kept", "gelu-kept"])
def test_each_gradient_alone_agrees(name):
    fp8_problems.assert_each_gradient_alone_agrees(run, "cpu", name)


def test_an_overflow_reaches_the_gradients():
    fp8_problems.assert_an_overflow_reaches_the_gradients(run, "cpu")


def test_blocks_may_differ_by_any_factor():
    fp8_problems.assert_blocks_may_differ_by_any_factor(run, "cpu")


def test_rare_words_keep_their_gradients():
    fp8_problems.assert_rare_words_keep_their_gradients(run, "cpu")


def test_the_backward_mode_leaves_the_forward_as_it_is():
    problem = FP8["swiglu-backward"]
    results, in_16_bits = run(problem), run(replace(problem, fp8=False))
    assert torch.equal(results["out0"], in_16_bits["out0"]) and not torch.equal(results["dx"], in_16_bits["dx"])


def test_the_same_bits_in_any_order():
    assert_identical(*[run(FP8["swiglu"], seed=seed) for seed in (2, 3)])


@pytest.mark.parametrize("fp8", ["backward", True])
def test_check_judges_a_patched_model_by_the_rule_for_fp8(fp8):
    patched = flashnorm.patch(copy.deepcopy(build("Llama", head_dim=64, layers=1)).bfloat16(), fp8=fp8)
    with emulated_gpu(Settings(sms=4)), routed(fused=True):
        report = flashnorm.check(patched, **batch("Llama", tokens=24))
    assert report and "in FP8" in str(report), str(report)
