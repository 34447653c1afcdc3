"""Checkpoints from the Hugging Face hub, on the CPU route. The first run downloads 1.6 GB."""

import pytest
import torch
import transformers as hf

import flashnorm
from tests.support.models import own_code

TEXTS = ["The capital of France is", "A norm costs little arithmetic, but a whole trip through memory, and so"]


def load(auto_class, name):
    try:
        return auto_class.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")


def assert_unchanged_by_patch(model, inputs):
    with torch.no_grad():
        expected = model(**inputs).logits
        assert own_code(flashnorm.patch(model), inputs) == {}
        torch.testing.assert_close(model(**inputs).logits, expected, rtol=0, atol=2e-5 * float(expected.abs().max()))


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_language_models(name):
    model, tokenizer = load(hf.AutoModelForCausalLM, name).float(), load(hf.AutoTokenizer, name)
    tokenizer.pad_token = tokenizer.eos_token
    inputs = tokenizer(TEXTS, padding=True, padding_side="left", return_tensors="pt")
    options = {"max_new_tokens": 8, "do_sample": False, "pad_token_id": tokenizer.pad_token_id}
    expected = model.generate(**inputs, **options)
    assert_unchanged_by_patch(model, inputs)
    assert torch.equal(model.generate(**inputs, **options), expected)


def test_bert():
    model, tokenizer = (load(x, "google-bert/bert-base-uncased") for x in (hf.AutoModelForMaskedLM, hf.AutoTokenizer))
    inputs = tokenizer([f"{text} [MASK]." for text in TEXTS], padding=True, return_tensors="pt")
    assert_unchanged_by_patch(model, inputs)
    assert tokenizer.decode(model(**inputs).logits[0, 6].argmax()) == "paris"


def test_vit():
    images = torch.rand(2, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    assert_unchanged_by_patch(
        load(hf.ViTForImageClassification, "google/vit-base-patch16-224"), {"pixel_values": images}
    )
