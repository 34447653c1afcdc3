"""The kernel for linear layers on a few rows."""

from dataclasses import replace

import pytest
import torch

import flashnorm
from flashnorm.verify import accuracy
from flashnorm.verify.problems import Forward
from tests.emulated.common import emulated_verdicts, run_emulated
from tests.emulator.launches import emulated_gpu
from tests.emulator.machine import Settings
from tests.support.linear_problems import TROUBLES, troubled
from tests.support.problems import assert_identical, assert_passed
from tests.support.skinny_problems import SKINNY, random_skinny_problem

pytestmark = pytest.mark.emulated

FEW_SMS = Settings(1, sms=4)  # so that a CTA takes several strips
LAUNCHES = {"qkv": 1, "layernorm": 1, "fp16-rms": 1, "swiglu": 2, "gelu": 2, "lora": 8}


@pytest.mark.usefixtures("architecture")
@pytest.mark.parametrize("name", SKINNY)
def test_the_rule_holds(name):
    results, launched = run_emulated(SKINNY[name], FEW_SMS)
    assert launched == ["SkinnyLinear"] * LAUNCHES[name] if name in LAUNCHES else "SkinnyLinear" in launched
    assert_passed(accuracy.judge(SKINNY[name], SKINNY[name].tensors("cpu"), results))


def test_the_same_bits_in_any_order():
    assert_identical(*[run_emulated(SKINNY["swiglu"], Settings(seed, sms=4))[0] for seed in (2, 3)])


@pytest.mark.parametrize("trouble", TROUBLES)
@pytest.mark.parametrize("name", ["qkv", "layernorm"])
def test_hard_values(name, trouble):
    problem = replace(SKINNY[name].problem, rows=8 if name == "qkv" else 30, depth=264 if name == "qkv" else 248)
    tensors = troubled(problem, trouble, "cpu")
    assert_passed(accuracy.judge(Forward(problem), tensors, run_emulated(Forward(problem), FEW_SMS, tensors)[0]))


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(12))
def test_random_options_and_shapes(seed):
    assert_passed(emulated_verdicts(random_skinny_problem(seed), Settings(seed, sms=2 + 3 * seed)))


def test_a_constant_row_is_zero_after_a_layernorm_in_fp16():
    x, weight = torch.randn(2, 72).half(), torch.randn(16, 72).half()
    x[1] = 300
    with torch.no_grad(), emulated_gpu(FEW_SMS) as launched:
        out = flashnorm.norm_linear(x, weight, norm=flashnorm.Norm("layer"))
    assert launched == ["SkinnyLinear"] and not out[1].any()
