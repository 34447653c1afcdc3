"""The compiler backend on PyTorch's own attention and transformer modules."""

import pytest
import torch
from torch import nn

import flashnorm
from tests.support.graphs import agrees, compiled, fused, left

pytestmark = pytest.mark.usefixtures("seeded_without_inductor")

WIDTH, HEADS, SAMPLES, TOKENS = 32, 4, 3, 7
CAUSAL = nn.Transformer.generate_square_subsequent_mask(TOKENS)
PADDING = torch.arange(TOKENS) >= torch.tensor([[7], [2], [5]])


def tokens(batch_first=True, count=TOKENS):
    return torch.randn((SAMPLES, count, WIDTH) if batch_first else (count, SAMPLES, WIDTH))


def uneven(model):
    for x in model.parameters():
        nn.init.normal_(x, 0, 0.3)
    return model


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
def test_an_encoder_layer_is_fused_whole(batch_first, dynamic):
    layer = uneven(nn.TransformerEncoderLayer(WIDTH, HEADS, 48, 0.0, batch_first=batch_first, norm_first=True))
    findings = agrees(layer, tokens(batch_first), options={"dynamic": dynamic})
    assert [*fused(findings)] == ["attention input", "attention", "attention output", "mlp input", "mlp output"]
    assert not left(findings)


@pytest.mark.parametrize("norm_first", [False, True])
def test_a_decoder_layer(norm_first):
    layer = uneven(nn.TransformerDecoderLayer(WIDTH, HEADS, 48, 0.0, batch_first=True, norm_first=norm_first))
    findings = agrees(layer, tokens(), tokens(count=5), tgt_mask=CAUSAL, tgt_is_causal=True)
    assert (fused(findings)["attention"], left(findings)) == (2, [])


class Attends(nn.Module):
    def __init__(self, call, **options):
        super().__init__()
        self.call, self.norm = call, nn.LayerNorm(WIDTH)
        self.attention = uneven(nn.MultiheadAttention(WIDTH, HEADS, **{"batch_first": True} | options))

    def forward(self, x):
        return self.call(self.attention, self.norm(x))


def on_itself(**options):
    return lambda attend, x: attend(x, x, x, **{"need_weights": False} | options)[0]


WRITTEN_OUT = {
    "weights that nothing reads": (on_itself(need_weights=True), {}),
    "no bias": (on_itself(), {"bias": False}),
    "a mask": (on_itself(attn_mask=CAUSAL.flip(0)), {}),
    "a mask of bools": (on_itself(attn_mask=torch.eye(TOKENS) == 1), {}),
    "a mask for each head": (on_itself(attn_mask=torch.randn(SAMPLES * HEADS, TOKENS, TOKENS)), {}),
    "padding": (on_itself(key_padding_mask=PADDING), {}),
    "padding and a causal mask": (on_itself(key_padding_mask=PADDING, attn_mask=CAUSAL < 0, is_causal=True), {}),
    "a view of the result": (lambda attend, x: on_itself()(attend, x).transpose(0, 1).view(-1, WIDTH), {}),
}
OTHER_SOURCES = {
    "other values": (lambda attend, x: attend(x, x, x.tanh())[0], {}),
    "other keys": (lambda attend, x: attend(x, x.tanh(), x)[0], {"bias": False}),
    "transposed by hand": (lambda attend, x: attend(*[x.transpose(0, 1)] * 3)[0], {"batch_first": False}),
}
KEPT = {
    "the weights": (lambda attend, x: attend(x, x, x), {}),
    "a mask with the weights": (on_itself(need_weights=True, attn_mask=CAUSAL), {}),
    "a learned key": (on_itself(), {"add_bias_kv": True}),
    "a key of zeros": (on_itself(), {"add_zero_attn": True}),
    "narrow keys": (lambda attend, x: attend(x, x[..., :8], x[..., :8])[0], {"kdim": 8, "vdim": 8}),
    "no batch": (lambda attend, x: on_itself()(attend, x[0]), {}),
}


@pytest.mark.parametrize("name", WRITTEN_OUT | OTHER_SOURCES | KEPT)
def test_each_option_equals_eager(name):
    call, options = (WRITTEN_OUT | OTHER_SOURCES | KEPT)[name]
    found = fused(agrees(Attends(call, **options), tokens()))
    assert ("attention input" in found, "attention" in found) == (name in WRITTEN_OUT, name not in KEPT)
    assert bool(found) == (name not in KEPT)


@pytest.mark.parametrize("batch_first", [False, True])
def test_the_result_has_the_stock_layout(batch_first):
    model, x = Attends(on_itself(), batch_first=batch_first), tokens(batch_first)
    assert compiled(model)(x).stride() == model(x).stride()


def test_dropout_stays_on_in_training_alone():
    model, x = Attends(on_itself(), dropout=0.5), tokens()
    ours = compiled(model)
    assert not torch.equal(ours(x), ours(x))
    assert "attention" in fused(flashnorm.explain(ours, x))
    assert "attention" in fused(agrees(model.eval(), x))
