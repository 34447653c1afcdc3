"""Every architecture of the installed transformers equals stock when patched, or is refused with the reason."""

import pytest

from flashnorm.integrations.notes import ATTENTION, ATTENTION_INPUT, ATTENTION_OUTPUT, MLP_INPUT, PARTS, QK
from tests.support.architectures import MODEL_TYPES, compare

ALL, ATTENTION_HALF = {*PARTS}, {ATTENTION_INPUT, QK, ATTENTION, ATTENTION_OUTPUT}
# What must be fused, at least
EXPECTED = {
    **dict.fromkeys(("qwen2", "mistral", "phi3", "olmo3", "smollm3", "glm4", "ernie4_5", "cohere"), ALL),
    **dict.fromkeys(("gemma", "gemma3_text", "gemma4_text", "qwen2_5_vl", "qwen3_vl"), ALL),
    **dict.fromkeys(("mixtral", "qwen3_moe", "qwen3_5_text", "modernbert"), ATTENTION_HALF),
    **dict.fromkeys(("roberta", "clip", "siglip", "whisper"), ALL - {QK}),
    **dict.fromkeys(("granite", "dinov2", "dinov3_vit"), ATTENTION_HALF - {QK, ATTENTION_OUTPUT}),
    "gemma2": ALL,
    "gpt_oss": ATTENTION_HALF,
    "phi": {ATTENTION_INPUT, ATTENTION, MLP_INPUT},  # its MLP stands beside attention, on the same norm
    "deepseek_v3": {ATTENTION, ATTENTION_OUTPUT},
}


@pytest.mark.parametrize("model_type", EXPECTED)
def test_a_common_family_is_fused_and_equals_stock(model_type):
    outcome = compare(model_type)
    assert EXPECTED[model_type] <= outcome.fused, outcome


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", [name for name in MODEL_TYPES if name not in EXPECTED])
def test_any_other_equals_stock_or_is_refused(model_type):
    outcome = compare(model_type)
    if outcome.not_built:
        pytest.skip("the sweep cannot build or feed it")
    assert outcome.fused or outcome.reasons or outcome.refusal
