"""`patch(model, layers=...)`, and forwards that are written in other ways than transformers' are."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import flashnorm
from tests.support.models import assert_same

WIDTH, HEADS = 32, 4


def apply_rope(x, cos, sin):
    even, odd = x[..., ::2], x[..., 1::2]
    return torch.stack((even * cos - odd * sin, odd * cos + even * sin), -1).flatten(-2)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln_1, self.ln_2, self.q_norm = nn.LayerNorm(WIDTH), nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH // HEADS)
        self.qkv, self.proj = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 48), nn.GELU(), nn.Linear(48, WIDTH), nn.Dropout(0.0))
        self.calls = 0

    def attend(self, x, cos, sin):
        rows, tokens, _ = x.size()
        q, k, v = self.qkv(x).view(rows, tokens, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        q, k = apply_rope(self.q_norm(q), cos, sin), apply_rope(k, cos, sin)
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.proj(out.transpose(1, 2).reshape(rows, tokens, WIDTH))

    def forward(self, x, cos, sin):
        x = x + self.attend(self.ln_1(x), cos, sin)
        return x + self.mlp(self.ln_2(x))


class ScalesAfterTheNorm(Block):
    def forward(self, x, cos, sin):
        x = x + self.attend(1.5 * self.ln_1(x), cos, sin)
        return x + self.mlp(self.ln_2(x))


class Counts(Block):
    def forward(self, x, cos, sin):
        self.mlp.calls += 1
        return x + self.mlp(self.ln_2(x))


class ChangesItsResidualInPlace(Block):
    def forward(self, x, cos, sin):
        x = x.clone()
        hidden = self.mlp(self.ln_2(x * 1))
        x *= 2
        return x + hidden


class ChangesTheSumBeforeItsNorm(Block):
    def forward(self, x, cos, sin):
        x = x + self.attend(self.ln_1(x), cos, sin)
        x.mul_(cos[:, :1])
        return self.mlp(self.ln_2(x)) * x


class BranchesOnValues(Block):
    def forward(self, x, cos, sin):
        x = x + self.mlp(self.ln_2(x))
        if x.shape[1] > 6:
            x = x.clamp(-1, 1)
        for _ in (0, 1):
            x = x * 1.1
        found = [x]
        found.append(x.flip(1))
        return torch.stack(found).sum(0)


class UsesTheNormTwice(Block):
    def forward(self, x, cos, sin):
        x = x + self.attend(self.ln_1(x), cos, sin)
        normalised = self.ln_2(x)
        return x + self.mlp(normalised) * normalised


class BroadcastsItsResidual(Block):
    def forward(self, x, cos, sin):
        return self.ln_1(x[:1] + self.mlp(self.ln_2(x)))


class AddsANumber(Block):
    def forward(self, x, cos, sin):
        return self.ln_1(self.ln_1.weight * self.mlp(self.ln_2(x)) + x.size(1))


class ClampsAWeightOnItsWay(Block):
    def forward(self, x, cos, sin):
        x = self.ln_1(x + self.mlp(self.ln_2(x)))
        self.proj.weight.data.clamp_(-0.05, 0.05)
        return self.proj(x)


def clamp(linear):
    linear.weight.data.clamp_(-0.05, 0.05)


class ClampsAWeightInAFunction(Block):
    def forward(self, x, cos, sin):
        x = self.ln_1(x + self.mlp(self.ln_2(x)))
        clamp(self.proj)
        return self.proj(x)


class AddsAnEarlierBranch(Block):
    def forward(self, x, cos, sin):
        other = x.flip(1)
        earlier = self.proj(x)
        later = self.qkv(self.ln_2(other))
        return (other + earlier) * later[..., :WIDTH]


class Stack(nn.Module):
    def __init__(self, block):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList([block(), block()])
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.3)

    def forward(self, x):
        angles = torch.arange(x.shape[1])[:, None] * torch.linspace(0.1, 1, WIDTH // HEADS // 2)
        for block in self.blocks:
            x = block(x, angles.cos(), angles.sin())
        return x


def results(model, tokens):
    x = torch.randn(2, tokens, WIDTH, generator=torch.Generator().manual_seed(1))
    parameters = dict(model.named_parameters())
    out = model(x)
    gradients = torch.autograd.grad(out.square().sum(), [*parameters.values()], materialize_grads=True)
    return {"out": out.detach()} | dict(zip(parameters, gradients, strict=True))


def test_a_described_layer_is_fused_and_survives_a_pickle():
    stock = Stack(Block)
    patched = flashnorm.patch(copy.deepcopy(stock), layers={Block: ["ln_1", "ln_2", "q_norm"]})
    for model in (patched, pickle.loads(pickle.dumps(patched))):
        assert_same(results(model, 9), results(stock, 9))
        assert [finding.route for finding in flashnorm.explain(model)] == ["reference"] * 12


@pytest.mark.parametrize(
    "block",
    [
        ScalesAfterTheNorm,
        ChangesItsResidualInPlace,
        ChangesTheSumBeforeItsNorm,
        BranchesOnValues,
        UsesTheNormTwice,
        BroadcastsItsResidual,
        AddsANumber,
        ClampsAWeightOnItsWay,
        ClampsAWeightInAFunction,
        AddsAnEarlierBranch,
    ],
)
def test_what_is_not_fused_runs_as_it_is_written(block):
    stock = Stack(block)
    patched = flashnorm.patch(copy.deepcopy(stock), layers={block: ["ln_2"]})
    for tokens in (5, 9):
        assert_same(results(patched, tokens), results(stock, tokens))


@pytest.mark.parametrize(
    ("block", "layers", "error", "words"),
    [
        (ScalesAfterTheNorm, {ScalesAfterTheNorm: ["ln_1", "ln_2"]}, ValueError, "fuse ln_1 .*no norm feeds"),
        (Counts, {Counts: ["ln_2"]}, ValueError, "does not follow: `self.mlp.calls \\+= 1`"),
        (Block, {Block: ["norm1"]}, ValueError, "fuse norm1"),
        (Block, {Counts: []}, ValueError, "classes that the model holds"),
        (Block, {Block: "ln_1"}, TypeError, "a list of paths"),
        (Block, {"Block": []}, TypeError, "classes of modules"),
        (Block, [Block], TypeError, "layers must be a dict"),
        (Block, None, ValueError, "patch\\(model, layers="),
    ],
)
def test_a_mismatch_is_refused_and_changes_nothing(block, layers, error, words):
    model = Stack(block)
    with pytest.raises(error, match=words):
        flashnorm.patch(model, layers=layers)
    assert type(model.blocks[0]) is block


def test_a_source_file_that_changed_after_its_import_is_not_trusted(tmp_path, monkeypatch):
    text = "from tests.integrations.transformers.test_patch_own_layers import Block\nclass Edited(Block):\n"
    text += "    def forward(self, x, cos, sin):\n        return x {} self.mlp(self.ln_2(x))\n"
    (tmp_path / "edited_block.py").write_text(text.format("-"))
    monkeypatch.syspath_prepend(tmp_path)
    block = __import__("edited_block").Edited
    (tmp_path / "edited_block.py").write_text(text.format("+"))
    with pytest.raises(ValueError, match="has changed since it was imported"):
        flashnorm.patch(Stack(block), layers={block: ["ln_2"]})
