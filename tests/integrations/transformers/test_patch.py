"""`patch` on the CPU route, against the stock models."""

import copy
import json
import sys
from itertools import product

import pytest
import torch
import transformers as hf

import flashnorm
from flashnorm import reference
from tests.support.models import (
    DECODERS,
    FAMILIES,
    assert_accurate,
    assert_same,
    batch,
    build,
    each_decoder,
    each_family,
    own_code,
    pair,
    step,
)


@pytest.mark.parametrize(
    ("family", "kind"),
    [*product(FAMILIES, ["plain", "right padding", "left padding", "both"]), *product(DECODERS, ["cached", "packed"])],
)
def test_outputs_and_gradients_are_unchanged_even_at_padding(family, kind):
    (stock, patched), inputs = pair(family), batch(family, kind)
    assert own_code(patched, inputs) == {}
    assert_same(step(patched, inputs), step(stock, inputs))


@each_family
def test_a_fused_layer_calls_none_of_its_norms_or_linears(family):
    patched, called = pair(family)[1], []
    layers = [module for module in patched.modules() if hasattr(module, "flashnorm_recipe")]
    inside = {module for layer in layers for module in layer.modules() if hasattr(module, "weight")}
    patched(**batch(family))
    sys.setprofile(lambda frame, *_: frame.f_code.co_name == "forward" and called.append(frame.f_locals.get("self")))
    try:
        patched(**batch(family))
    finally:
        sys.setprofile(None)
    assert len(layers) == 2
    assert set(layers) <= set(called)
    assert not inside & set(called)


@each_family
@pytest.mark.parametrize("kind", ["holes", "4D mask"])
def test_a_mask_that_says_more_than_padding_is_fused(family, kind):
    (stock, patched), inputs = pair(family), batch(family, kind)
    assert own_code(patched, inputs) == {}
    assert_same(step(patched, inputs), step(stock, inputs))


@pytest.mark.parametrize(
    ("family", "settings", "kind", "extra"),
    [
        ("BERT", {}, "packed", {}),
        ("BERT", {"is_decoder": True}, "right padding", {}),
        ("BERT", {"chunk_size_feed_forward": 1}, "plain", {}),
        ("Gemma 3", {"use_bidirectional_attention": True}, "right padding", {}),
        ("Gemma 3", {"attn_implementation": "eager"}, "right padding", {}),
        ("Gemma 3", {}, "plain", {"attention_mask": {"full_attention": None, "sliding_attention": None}}),
        ("Qwen3", {"attn_implementation": "eager"}, "packed", {}),
        ("Qwen3", {}, "packed", {"use_cache": True}),
        ("Qwen3", {}, "plain", {"attention_mask": torch.ones(3, 11), "use_cache": True}),
        ("Llama", {}, "plain", {"is_causal": False}),
        ("Llama", {"is_causal": False}, "right padding", {}),
        ("Llama", {}, "plain", {"position_ids": torch.arange(19)[None] % 7}),
        ("ViT", {"attn_implementation": "eager", "qkv_bias": False}, "plain", {}),
        ("GPT-2", {"attn_implementation": "eager", "reorder_and_upcast_attn": True}, "plain", {}),
        ("GPT-2", {"add_cross_attention": True}, "plain", {"encoder_hidden_states": torch.ones(3, 4, 64)}),
    ],
)
def test_unusual_settings_change_nothing(family, settings, kind, extra):
    (stock, patched), inputs = pair(family, **settings), batch(family, kind) | extra
    assert_same(step(patched, inputs), step(stock, inputs))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Qwen3", {"attention_dropout": 0.2}),
        ("BERT", {"hidden_dropout_prob": 0.1}),
        ("GPT-2", {"resid_pdrop": 0.1, "attn_pdrop": 0.1}),
        ("ViT", {"hidden_dropout_prob": 0.1}),
    ],
)
def test_active_dropout_draws_the_same_numbers(family, settings):
    (stock, patched), inputs, results = pair(family, **settings), batch(family), []
    assert own_code(patched, inputs) == {}
    for model in (patched, stock):
        torch.manual_seed(3)
        results.append(step(model, inputs))
    assert_same(*results)
    assert own_code(patched.eval(), inputs) == {}


@each_family
def test_attention_weights_and_hidden_states_are_still_returned(family):
    (stock, patched), inputs = pair(family, attn_implementation="eager"), batch(family)
    for flag, kept in (("attentions", {"whole layer": "attention weights were asked for"}), ("hidden_states", {})):
        asked = inputs | {f"output_{flag}": True}
        assert own_code(patched, asked) == kept
        assert len(stock(**asked)[flag]) >= 2
        torch.testing.assert_close(patched(**asked)[flag], stock(**asked)[flag], rtol=0, atol=1e-4)


@each_decoder
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"cache_implementation": "static"}, {"use_cache": False}])
def test_generate_gives_the_same_tokens_and_cache(family, options):
    inputs = batch(family, "left padding") | {"use_cache": True} | options
    settings = {"max_new_tokens": 7, "pad_token_id": 0, "return_dict_in_generate": True, "output_logits": True}
    stock, patched = (model.eval().generate(**inputs, **settings) for model in pair(family))
    assert torch.equal(patched.sequences, stock.sequences)
    torch.testing.assert_close(patched.logits, stock.logits, rtol=0, atol=1e-4)
    if inputs["use_cache"]:
        ours, theirs = ([(x.keys, x.values) for x in [*out.values()][-1].layers] for out in (patched, stock))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)


@each_family
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_recomputes(family, reentrant, monkeypatch):
    (stock, patched), inputs, calls = pair(family), batch(family, "both"), []
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    attention = reference.attention
    monkeypatch.setattr(reference, "attention", lambda *arguments: calls.append(1) or attention(*arguments))
    assert_same(step(patched, inputs), step(stock, inputs))
    assert len(calls) == 4


@each_family
def test_autocast_keeps_the_residual_stream_in_fp32(family):
    (stock, patched), inputs = pair(family), batch(family, "right padding")
    exact = step(copy.deepcopy(stock).double(), inputs)
    results = [step(model, inputs, torch.autocast("cpu", torch.bfloat16)(model.__call__)) for model in (patched, stock)]
    assert_accurate(*results, exact)
    with torch.autocast("cpu", torch.bfloat16):
        assert {x.dtype for x in patched(**inputs, output_hidden_states=True).hidden_states[1:]} == {torch.float32}


@each_family
def test_what_is_saved_is_the_stock_model(family, tmp_path):
    stock, patched = pair(family)
    assert list(patched.state_dict()) == list(stock.state_dict())
    assert repr(patched) == repr(stock)
    for name, model in (("stock", stock), ("patched", patched)):
        model.save_pretrained(tmp_path / name)
    for file in (tmp_path / "stock").iterdir():
        assert (tmp_path / "patched" / file.name).read_bytes() == file.read_bytes()
    assert json.loads((tmp_path / "patched" / "config.json").read_text())["architectures"] == [type(stock).__name__]


def test_patching_twice_is_harmless_and_touches_no_other_model():
    stock, patched = pair("Llama")
    classes = [type(module) for module in patched.modules()]
    assert flashnorm.patch(patched) is patched
    assert [type(module) for module in patched.modules()] == classes
    assert len(patched.model._forward_pre_hooks) == 1
    assert own_code(stock, batch("Llama")) == {"whole layer": "it is not patched"}


def test_a_model_without_such_layers_is_refused():
    with pytest.raises(ValueError, match=r"layers of transformers with a norm and a linear layer.*got ResNetModel"):
        flashnorm.patch(hf.ResNetModel(hf.ResNetConfig(hidden_sizes=[8], depths=[1])))
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got str"):
        flashnorm.patch("gpt2")
    with pytest.raises(ValueError, match="needs the model's inputs"):
        flashnorm.explain(build("Llama"))


def test_the_report_prints_a_line_for_each_finding():
    patched = pair("BERT", attn_implementation="eager")[1]
    report = flashnorm.explain(patched, **batch("BERT", "4D mask"))
    assert str(report).splitlines()[:2] == [
        "attention input   2 layers: fused on a GPU; here the reference runs",
        "attention         2 layers: own code, since eager attention adds a bool mask to its scores",
    ]
