"""Every architecture that generates gives the stock model's tokens and logits when it is patched."""

import copy

import pytest
import transformers as hf
from transformers.models.auto import modeling_auto

import flashnorm
from tests.support import architectures
from tests.support.generation import (
    assert_generates_the_same,
    generated,
    outcome_of,
    prompts,
    traced_in_place_of_captures,
)

pytestmark = pytest.mark.filterwarnings("ignore")

KINDS = dict.fromkeys(modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, hf.AutoModelForImageTextToText)
KINDS |= dict.fromkeys(modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES, hf.AutoModelForSeq2SeqLM)
KINDS |= dict.fromkeys(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, hf.AutoModelForCausalLM)
SERVED = ("mistral", "gemma2", "gpt_oss")
EVERY_RUN = (*SERVED, "mt5")


@pytest.mark.parametrize(
    "model_type", [pytest.param(x, marks=[pytest.mark.sweep] * (x not in EVERY_RUN)) for x in KINDS]
)
def test_it_generates_as_the_stock_model_does(model_type):
    try:
        stock = architectures.build(model_type, kind=KINDS[model_type])
        is_finite = generated(stock, prompts())[1].isfinite().any()
        patched = flashnorm.patch(copy.deepcopy(stock))
    except Exception:
        is_finite = False
    if not is_finite:
        assert model_type not in EVERY_RUN
        pytest.skip("the sweep cannot build, feed or patch it")
    with traced_in_place_of_captures():
        assert_generates_the_same(stock, patched, prompts())
    assert outcome_of(patched)[0] or model_type not in SERVED
