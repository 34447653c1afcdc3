"""A patched model's decoding steps, on the kernels."""

import pytest

from tests.emulator.launches import emulated_gpu
from tests.emulator.machine import Settings
from tests.support.generation import assert_steps_are_accurate, generated, outcome_of, prompts
from tests.support.models import pair, with_lora

pytestmark = [pytest.mark.emulated, pytest.mark.parametrize("architecture", ["sm_90a"], indirect=True)]

LAYER = ["SkinnyLinear", "DecodingForward", "SkinnyLinear", "SkinnyLinear", "SkinnyLinear"]


@pytest.mark.parametrize("family", ["Qwen3", "Llama", "Gemma 3", "OLMo 2", "GPT-2", "LoRA"])
def test_the_rule_holds_and_a_layer_is_five_kernels(architecture, family):
    both = pair("Qwen3" if family == "LoRA" else family, head_dim=32, layers=1)
    stock, patched = [(with_lora(x, r=8) if family == "LoRA" else x).bfloat16().eval() for x in both]
    patched.enable_input_require_grads()  # as checkpointing does
    with emulated_gpu(Settings(sms=4)) as launched:
        ids, logits, _ = generated(patched, given := prompts(), tokens=4)
    assert outcome_of(patched) == (True, None) and launched.count("DecodingForward") >= 3
    if family in ("Qwen3", "Llama"):
        assert launched[-12:] == [*LAYER, "NormForward"] * 2
    assert_steps_are_accurate(stock, given, ids, logits)
