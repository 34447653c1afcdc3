"""Models with their configs' own dropout learn as the stock models do. The text is a file of Python's own source."""

import argparse
from pathlib import Path

import pytest
import torch
import transformers as hf

import flashnorm

MASK, LENGTH = 256, 256


def new_model(family):
    torch.manual_seed(0)
    if family == "GPT-2":
        sizes = {"n_embd": 256, "n_layer": 4, "n_head": 4, "bos_token_id": None, "eos_token_id": None}
        return hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=MASK + 8, **sizes))
    sizes = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 1024}
    return hf.BertForMaskedLM(hf.BertConfig(vocab_size=MASK + 8, **sizes))


def curve(model, seed, steps=400, rows=64, device="cuda"):
    """The mean loss of each quarter. `seed` is dropout's."""
    windows = torch.tensor([*Path(argparse.__file__).read_bytes()]).unfold(0, LENGTH, 1)
    optimiser, data = torch.optim.AdamW(model.to(device).train().parameters(), 3e-4), torch.Generator().manual_seed(0)
    torch.manual_seed(seed)
    losses = []
    for _ in range(steps):
        ids = labels = windows[torch.randint(len(windows), (rows,), generator=data)]
        if isinstance(model, hf.BertForMaskedLM):
            hidden = torch.rand(ids.shape, generator=data) < 0.15
            ids, labels = ids.masked_fill(hidden, MASK), labels.masked_fill(~hidden, -100)
        with torch.autocast(device, torch.bfloat16):
            loss = model(ids.to(device), labels=labels.to(device), use_cache=False).loss
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.detach())
    return torch.stack(losses).view(4, -1).mean(1)


@pytest.mark.parametrize("family", ["GPT-2", "BERT"])
def test_the_curve_is_as_near_the_stock_one_as_another_seeds(family):
    first, second = [curve(new_model(family), seed) for seed in (1, 2)]
    ours = curve(patched := flashnorm.patch(new_model(family)), 1)
    assert all(finding.route != "own code" for finding in flashnorm.explain(patched))
    assert ours[-1] < ours[0]
    assert ((ours - first).abs() <= 3 * (second - first).abs().max() + 0.01 * first).all(), (ours, first, second)
