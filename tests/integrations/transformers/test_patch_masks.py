"""A mask is read as a layout only if attention with that layout is attention with that mask."""

import random

import pytest
import torch
import torch.nn.functional as F

from flashnorm.integrations.notes import Notes
from flashnorm.integrations.transformers import attending, masks


def random_mask(choose):
    """Of the kinds that transformers makes, and whether the kernels must be able to express it."""
    rows, width = choose.randint(1, 3), choose.randint(1, 14)
    query, key = torch.arange(width)[:, None], torch.arange(width)
    causal, window, kind = choose.random() < 0.6, choose.choice([99, 1, 2, 5]), choose.randrange(4)
    mask = (((query - key).abs() < window) & ((key <= query) | (not causal))).repeat(rows, 1, 1, 1)
    for row in mask:
        start, end = sorted(choose.randint(0, width) for _ in range(2))
        if kind == 1:
            row.logical_and_((key >= start) & (key < end))
        elif kind == 2:
            sequence = (key >= start).int() + (key >= end)
            row.logical_and_(sequence[:, None] == sequence)
        elif kind == 3:
            row[:, start:end, start:end] = True
    return mask, kind in (0, 2) or (kind == 1 and (causal or window == 99)) or (causal and window == 99)


@pytest.mark.parametrize("seed", range(6))
def test_random_masks_and_their_mutations(seed, monkeypatch):
    choose, read = random.Random(seed), 0
    torch.manual_seed(seed)
    monkeypatch.setattr(masks, "_ELEMENTS_AT_ONCE", 100)
    for _ in range(150):
        mask, expressible = random_mask(choose)
        if mutated := choose.random() < 0.4:
            mask.view(-1)[choose.randrange(mask.numel())] ^= True
        layout = masks.read_mask(mask, hint=choose.choice([None, 5]))
        assert not layout.needs_mask or mutated or not expressible, mask.int()
        if not layout.needs_mask:
            read += 1
            q, k, v = torch.randn(3, len(mask), mask.shape[-1], 2, 8)
            group = tuple((x, None, None, None) for x in (q, k, v))
            out = attending._fused(Notes((), False), 0, group, layout[1:6], None, attending.Scores(), False)
            expected = F.scaled_dot_product_attention(*[x.transpose(1, 2) for x in (q, k, v)], mask)
            torch.testing.assert_close(out, expected.transpose(1, 2), msg=str(mask.int()))
    assert read > 70


@pytest.mark.parametrize(
    ("hidden", "shown", "is_read"), [(-torch.inf, 0, True), (-1e4, 0, False), (-torch.inf, 0.5, False)]
)
def test_an_added_mask_must_hide_keys_and_do_nothing_more(hidden, shown, is_read):
    mask = torch.full((1, 1, 6, 6), hidden).triu(1)
    mask[..., 4, 2] = shown
    assert masks.read_mask(mask).needs_mask != is_read
