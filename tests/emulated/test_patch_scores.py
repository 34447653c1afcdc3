"""Patched models on the kernels, with masks and biases, and replayed."""

import copy

import pytest
import torch

import flashnorm
from tests.emulator.launches import emulated_gpu
from tests.emulator.machine import Settings
from tests.support.default_models import build, inputs_of, step
from tests.support.models import assert_accurate

pytestmark = [
    pytest.mark.emulated,
    pytest.mark.sweep,
    pytest.mark.parametrize("architecture", ["sm_90a"], indirect=True),
]


def attention_routes(model):
    return {x.route for x in flashnorm.explain(model) if x.part == "attention"}


@pytest.mark.parametrize(
    ("model_type", "side"),
    [
        ("t5", "right"),
        ("gemma2", "left"),
        ("gpt_oss", "left"),
        ("falcon", "right"),
        ("bert", "holes"),
        ("swin", None),
        ("qwen2_5_vl_vision", None),
    ],
)
def test_the_rule_holds(architecture, model_type, side):
    stock = build(model_type, head_dim=64).bfloat16()
    inputs = inputs_of(copy.deepcopy(stock).float(), side)
    plain, exact = step(stock, inputs, torch.bfloat16), step(copy.deepcopy(stock), inputs, torch.float64)
    patched = flashnorm.patch(copy.deepcopy(stock))
    with emulated_gpu(Settings(sms=4)):
        results = step(patched, inputs, torch.bfloat16)
        assert attention_routes(patched) == {"fused"}
    assert_accurate(results, plain, exact)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_drops_the_same_weights_again(architecture, reentrant):
    patched = flashnorm.patch(build("bert", head_dim=64, hidden_dropout_prob=0.0))
    inputs = inputs_of(patched, "right")
    with emulated_gpu(Settings(sms=4)):
        steady, expected = (step(patched.train(mode), inputs, torch.bfloat16) for mode in (False, True))
        patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
        results = step(patched, inputs, torch.bfloat16)
        assert attention_routes(patched) == {"fused"}
    assert not torch.equal(steady["out"], expected["out"])
    torch.testing.assert_close(results, expected)
