"""The compiler backend on a head with its loss or its log-probabilities. Everything must equal eager."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import flashnorm
from tests.support.graphs import agrees, compiled, fused, left

pytestmark = pytest.mark.usefixtures("seeded_without_inductor")

TOKENS, WIDTH, WORDS = 6, 16, 10


def head():
    x, weight, bias = torch.randn(2, TOKENS, WIDTH), torch.randn(WORDS, WIDTH), torch.randn(WORDS)
    return x, weight, bias, torch.randint(WORDS - 1, (2, TOKENS))


def plain(z, y, **options):
    return F.cross_entropy(z.view(-1, z.size(-1)), y.view(-1), **options)


def gathered(z, y):
    return z.log_softmax(-1).gather(-1, y[..., None])


LOSSES = {
    "plain": lambda z, y: plain(z, y, ignore_index=3),
    "shifted": lambda z, y: F.cross_entropy(z[:, :-1, :].float().flatten(0, 1), y[:, 1:].flatten()),
    "capped": lambda z, y: plain(3 * torch.tanh(z / 4), y, reduction="none"),
    "smoothed": lambda z, y: plain(z * 0.5, y, label_smoothing=0.1),
    "capped by a sigmoid": lambda z, y: plain(30 * torch.sigmoid(z / 7.5), y),
    "capped off centre": lambda z, y: plain((23 * torch.sigmoid((z * 2 + 5) / 7.5 - 1) - 4) / 0.8, y),
    "by nll_loss": lambda z, y: F.nll_loss(F.log_softmax(z, dim=2).view(-1, WORDS), y.flatten(), reduction="sum"),
    "gathered": gathered,
    "gathered by keywords": lambda z, y: torch.gather(
        F.log_softmax(z[:, :-1] / 0.7, dim=-1, dtype=torch.float32), dim=2, index=y[:, 1:].unsqueeze(2)
    ),
    "less the LSE": lambda z, y: z.gather(-1, y[..., None]).squeeze(-1) - z.logsumexp(-1),
    "rows by a mask": lambda z, y: F.cross_entropy(z[y > 2].float() / 2, y[y > 2]),
    "flat rows by a mask": lambda z, y: gathered(
        z[:, 1:].flatten(0, 1)[m := y[:, 1:].flatten() > 2, :], y[:, 1:].flatten()[m]
    ),
    "samples by a mask": lambda z, y: plain(z[m := y[:, 0] >= 0], y[m]),
    "no row by a mask": lambda z, y: F.cross_entropy(z[m := y < 0], y[m], reduction="sum") + 1,
}
NEAR_LOSSES = {
    "the logits too": lambda z, y: (plain(z, y), z),
    "fewer words": lambda z, y: F.cross_entropy(z[..., :9].flatten(0, 1), y.flatten()),
    "words by a mask": lambda z, y: F.cross_entropy(z.flatten(0, 1)[:, torch.arange(WORDS) < 9], y.flatten()),
    "regrouped": lambda z, y: F.cross_entropy(z.view(-1, 20), y.flatten()[:TOKENS]),
    "weights": lambda z, y: plain(z, y, weight=torch.arange(10.0)),
    "negated": lambda z, y: plain(z * -1, y),
    "subtracted from a number": lambda z, y: plain(torch.tanh(1 - z), y),
    "two caps": lambda z, y: plain(torch.tanh(2 * torch.sigmoid(z)), y),
    "nll_loss of the logits": lambda z, y: F.nll_loss(z.flatten(0, 1), y.flatten()),
    "a softmax over the tokens": lambda z, y: F.nll_loss(z.log_softmax(1).flatten(0, 1), y.flatten()),
    "two words of each row": lambda z, y: z.log_softmax(-1).gather(-1, torch.stack([y, y + 1], -1)),
    "a gather of fewer rows": lambda z, y: gathered(z, y[:, 1:]),
    "the entropy too": lambda z, y: ((p := z.log_softmax(-1)).gather(-1, y[..., None]), (p * p.exp()).sum(-1)),
}


@pytest.mark.parametrize("name", LOSSES | NEAR_LOSSES)
def test_the_head_and_the_loss(name):
    loss, (*floats, target) = (LOSSES | NEAR_LOSSES)[name], head()
    if name == "no row by a mask":
        model = compiled(lambda x, weight, bias: loss(F.linear(x, weight, bias), target))
        assert model(*floats) == 1
        findings = flashnorm.explain(model, *floats)
    else:
        findings = agrees(lambda x, weight, bias: loss(F.linear(x, weight, bias), target), *floats)
    assert fused(findings) == ({"loss": 1} if name in LOSSES else {})
    assert len(left(findings, "loss")) == (name in NEAR_LOSSES)


def test_rows_that_are_picked_before_the_head():
    findings = agrees(lambda x, weight, bias, y: F.cross_entropy(x[m := y > 2] @ weight.T, y[m]), *head())
    assert fused(findings) == {"loss": 1}


def test_no_logits_are_computed_to_count_a_masks_rows():
    model, (x, weight, bias, y) = (
        compiled(lambda *given: LOSSES["rows by a mask"](F.linear(*given[:3]), given[3])),
        head(),
    )
    model(x, weight, bias, y)
    with torch.profiler.profile(record_shapes=True) as profile:
        model(x, weight, bias, y)
    rows = {event.input_shapes[1][0] for event in profile.events() if event.name == "aten::addmm"}
    assert rows == {int((y > 2).sum())}


def test_a_mask_that_breaks_the_graph_is_explained():
    def model(x, weight, bias, y):
        return LOSSES["rows by a mask"](F.linear(x, weight, bias), y)

    assert "fullgraph=True" in left(agrees(model, *head(), options={"fullgraph": False}), "loss")[0]


class Capped(nn.Linear):
    def forward(self, x, y):
        return plain(self.cap * torch.tanh(F.linear(x, self.weight) / self.cap), y)


def test_a_symbolic_softcap_is_fused():
    model, (x, *_, y) = Capped(WIDTH, WORDS, bias=False), head()
    model.cap = 0.5
    assert fused(agrees(model, x, y, options={"dynamic": True})) == {"loss": 1}


def test_a_softcap_that_keeps_changing_makes_no_more_graphs():
    model, (x, *_, y) = Capped(WIDTH, WORDS, bias=False), head()
    ours = compiled(model)
    for step in range(4):
        model.cap = 0.5 + step
        with torch.compiler.set_stance("fail_on_recompile" if step > 1 else "default"):
            torch.testing.assert_close(ours(x, y), model(x, y))
    assert "has changed" in left(flashnorm.explain(ours, x, y), "loss")[0]


def test_a_temperature_may_change_in_each_call():
    def model(x, weight, bias, y, temperature):
        return gathered(F.linear(x, weight, bias) / temperature, y)

    ours, given = compiled(model), head()
    for step, temperature in enumerate([0.5, 0.6, 0.7, -2.0]):
        with torch.compiler.set_stance("fail_on_recompile" if step > 1 else "default"):
            torch.testing.assert_close(ours(*given, temperature), model(*given, temperature))
    assert fused(flashnorm.explain(ours, *given, 0.9)) == {"loss": 1}
