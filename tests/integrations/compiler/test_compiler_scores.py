"""The compiler backend on attention with dropout or a mask."""

import pytest
import torch
import torch.nn.functional as F

import flashnorm
from tests.support import default_models
from tests.support.attention_calls import Call, attention_calls
from tests.support.graphs import agrees, compiled, fused, left
from tests.support.models import assert_same

pytestmark = pytest.mark.usefixtures("seeded_without_inductor")

SAMPLES, HEADS, QUERIES, KEYS = 2, 4, 5, 7


def heads(keys=KEYS):
    return [torch.randn(SAMPLES, HEADS, tokens, 16) for tokens in (QUERIES, keys, keys)]


def attend(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, mask)


@pytest.mark.parametrize("shape", [(QUERIES, KEYS), (HEADS, QUERIES, KEYS), (SAMPLES, 1, 1, KEYS)])
def test_a_bias_gets_its_gradient(shape):
    assert fused(agrees(attend, *heads(), torch.randn(shape))) == {"attention": 1}


def test_a_query_that_sees_no_key():
    mask = torch.ones(QUERIES, KEYS, dtype=torch.bool).tril(-1)
    assert fused(agrees(attend, *heads(), mask, options={"dynamic": True})) == {"attention": 1}


def test_autocast_rounds_the_mask_as_it_does_for_pytorch():
    mask = torch.zeros(QUERIES, KEYS).index_fill(0, torch.tensor(1), torch.finfo(torch.float32).min)
    ours, inputs = compiled(attend), [*[x.bfloat16() for x in heads()], mask]
    with torch.autocast("cpu"):
        assert not attend(*inputs)[:, :, 1].any() and not ours(*inputs)[:, :, 1].any()
        assert fused(flashnorm.explain(ours, *inputs)) == {"attention": 1}


def test_a_mask_that_changes_in_place_counts_as_it_was():
    def model(q, k, v):
        mask = torch.ones(QUERIES, KEYS, dtype=torch.bool)
        first = F.rms_norm(attend(q, k, v, mask), (16,))
        mask[:, 0] = False
        return first + attend(q, k, v, mask)

    assert fused(agrees(model, *heads()))["attention"] == 2


def test_dropout_beside_a_causal_mask():
    def model(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, torch.ones(QUERIES, QUERIES, dtype=torch.bool).tril(), 0.25)

    ours, inputs, results = compiled(model), heads(QUERIES), []
    with attention_calls() as calls:
        ours(*inputs)
    assert set(calls) == {Call(True, False, None, 0.25)}
    for call in (ours, model):
        torch.manual_seed(1)
        results.append(call(*inputs))
    torch.testing.assert_close(*results)


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", ["t5", "bert", "falcon"])
def test_a_transformers_model_in_training(model_type):
    model = default_models.build(model_type, num_hidden_layers=1).train()
    inputs = default_models.inputs_of(model, "right") | {"use_cache": False}
    expected = default_models.step(model, inputs)
    ours = compiled(model)
    results = {name.removeprefix("_orig_mod."): x for name, x in default_models.step(ours, inputs).items()}
    assert_same({name: results[name] for name in expected}, expected, 1e-4)  # a graph gives unused weights 0
    findings = flashnorm.explain(ours, **inputs)
    assert fused(findings)["attention"] and not left(findings, "attention")
