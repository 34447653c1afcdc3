"""What a capture can know of a mask without reading it."""

import pytest
import torch
import transformers as hf
from transformers import masking_utils

from flashnorm.integrations.transformers import captured_masks


def built(monkeypatch, make=masking_utils.create_causal_mask, implementation="sdpa", **given):
    """As in a capture, where transformers cannot look at values."""
    monkeypatch.setattr(masking_utils, "is_tracing", lambda *_: True)
    config, embeddings = hf.MistralConfig(sliding_window=4, attn_implementation=implementation), torch.zeros(2, 9, 8)
    with captured_masks._Repeating():
        positions = given.get("position_ids", (torch.arange(9, device="cpu") + 0).unsqueeze(0))
        return make(config, embeddings, given.get("attention_mask"), None, position_ids=positions)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("make", [masking_utils.create_causal_mask, masking_utils.create_sliding_window_causal_mask])
def test_a_plain_batchs_mask_has_a_twin(make, implementation, monkeypatch):
    mask = built(monkeypatch, make, implementation)
    assert torch.equal(twin := captured_masks.twin_of(mask), mask) and twin is not mask


@pytest.mark.parametrize("name", ["attention_mask", "position_ids"])
def test_one_that_depends_on_an_input_has_none(name, monkeypatch):
    assert captured_masks.twin_of(built(monkeypatch, **{name: torch.ones(2, 9, dtype=torch.long)})) is None


def test_nor_has_one_that_was_changed_in_place():
    given = torch.arange(3)
    with captured_masks._Repeating():
        during = torch.arange(9).view(3, 3)
        during[0].add_(given)
        later = torch.arange(9)
    assert captured_masks.twin_of(during) is None and captured_masks.twin_of(later) is not None
    later[0] = 5
    assert captured_masks.twin_of(later) is None
