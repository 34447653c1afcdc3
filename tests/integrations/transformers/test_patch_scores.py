"""Attention with dropout, masks and biases, in models as their configs come."""

import copy

import pytest
import torch
import transformers as hf
from torch import nn

import flashnorm
from flashnorm.integrations.transformers import masks
from flashnorm.runtime.plan import recording
from tests.integrations.transformers.test_patch_changes import replacing
from tests.integrations.transformers.test_patch_settings import flash_attn_on_the_cpu
from tests.support import models
from tests.support.architectures import HEADS, TOKENS
from tests.support.attention_calls import Call, attention_calls
from tests.support.default_models import TARGETS, build, inputs_of, step
from tests.support.models import assert_same
from tests.support.stand_in import stand_in_gpu

sweep = pytest.mark.sweep


def kept(model):
    return {x.part: x.reason for x in flashnorm.explain(model) if x.reason}


def calls_when_equal(stock, inputs, prepare=id, **options):
    """Those of a step of the patched model, in which attention is fused and all results are the stock model's."""
    patched = flashnorm.patch(copy.deepcopy(stock), **options)
    torch.compiler.reset()
    prepare(patched)
    with attention_calls() as calls:
        results = step(patched, inputs)
    assert_same(results, step(stock, inputs), 1e-4)
    assert "attention" not in kept(patched)
    return set(calls)


def whole(model):
    model.compile(backend="aot_eager", fullgraph=True)


def by_blocks(model):
    for module in model.modules():
        if hasattr(module, "flashnorm_recipe"):
            module.compile(backend="aot_eager", fullgraph=True)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize(
    "model_type", ["bert", "gpt2", *[pytest.param(x, marks=sweep) for x in ("roberta", "bart", "t5")]]
)
def test_dropout_draws_the_stock_models_numbers(model_type, implementation):
    settings = {"attention_dropout": 0.1} if model_type == "bart" else {}
    stock = build(model_type, attn_implementation=implementation, **settings).train()
    assert {call.dropout for call in calls_when_equal(stock, inputs_of(stock))} == {0.1}


def test_eager_attention_drops_only_if_its_module_trains():
    stock = build("llama", attn_implementation="eager", attention_dropout=0.3).train()
    modeling = hf.models.llama.modeling_llama
    assert {call.dropout for call in calls_when_equal(stock, inputs_of(stock))} == {0.3}
    assert {call.dropout for call in calls_when_equal(stock.eval(), inputs_of(stock))} == {0.0}
    with replacing(modeling, "eager_attention_forward", lambda f, *args, **kwargs: f(*args, **kwargs | {"dropout": 1})):
        patched, inputs = flashnorm.patch(copy.deepcopy(stock.train())), inputs_of(stock.eval())
        assert "replaced" in models.own_code(patched, inputs)["attention"]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("model_type", ["bert", pytest.param("t5", marks=sweep)])
def test_a_checkpoint_drops_the_same_weights_again(model_type, reentrant):
    patched = flashnorm.patch(build(model_type).train())
    inputs = inputs_of(patched, "right") | {"use_cache": False}
    expected = step(patched, inputs)
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(step(patched, inputs), expected)


@pytest.mark.parametrize("version", [2, 3])
def test_only_flash_attn_2_has_dropout(version):
    patched = models.pair("Llama", attention_dropout=0.1)[1]
    patched.config._attn_implementation = f"flash_attention_{version}"
    with flash_attn_on_the_cpu():
        assert ("attention" in models.own_code(patched, models.batch("Llama"))) == (version == 3)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("shape", [(3, 1, 19, 19), (1, 4, 19, 19), (3, 1, 1, 19)])
def test_a_learned_mask_gets_its_gradient(shape, implementation):
    inputs, found = models.batch("Llama"), []
    for model in models.pair("Llama", attn_implementation=implementation):
        mask = torch.randn(shape, generator=torch.Generator().manual_seed(0), requires_grad=True)
        found.append(models.step(model, inputs | {"attention_mask": mask}) | {"mask": mask.grad})
    assert_same(found[1], found[0])
    assert kept(model) == {}


def test_a_mask_that_does_not_fit_is_the_models_error():
    patched = models.pair("Llama")[1]
    with pytest.raises(RuntimeError, match="must match"):
        patched(**models.batch("Llama"), attention_mask=torch.zeros(3, 3, 19, 19))


def test_the_lowest_number_hides_a_key_only_from_a_query_that_sees_another():
    lowest = torch.finfo(torch.bfloat16).min
    mask = torch.tensor([[lowest, lowest], [0.5, lowest]], dtype=torch.bfloat16)
    assert masks.with_keys_hidden(mask).tolist() == [[lowest, lowest], [0.5, -torch.inf]]


@pytest.mark.parametrize(("model_type", "is_packed"), [("gpt_oss", True), ("gemma2", False)])
def test_left_padding_in_an_added_mask(model_type, is_packed):
    """A sink gives a query that sees no key 0, as a layout does. Without one it gets the mean of all values."""
    stock = build(model_type)
    bias = None if is_packed else (3, 1, TOKENS, TOKENS)
    assert calls_when_equal(stock, inputs_of(stock, "left")) == {Call(is_packed, is_packed, bias, 0.0)}


def test_left_padding_in_a_layer_whose_sinks_are_none():
    stock = build("mimo_v2_flash")
    assert {call.is_packed for call in calls_when_equal(stock, inputs_of(stock, "left"))} == {False, True}


@sweep
@pytest.mark.parametrize("model_type", ["gpt_oss", "gemma2"])
def test_left_padding_after_right_padding_in_one_graph(model_type):
    stock = build(model_type)
    patched = flashnorm.patch(copy.deepcopy(stock), padding_at_ends=True)
    torch.compiler.reset()
    whole(patched)
    for side in ("right", "left"):
        inputs = inputs_of(stock, side) | {"use_cache": False}
        assert_same(step(patched, inputs), step(stock, inputs), 1e-4)
        assert "attention" not in kept(patched)


@pytest.mark.parametrize("implementation", ["sdpa", pytest.param("eager", marks=sweep)])
@pytest.mark.parametrize("side", ["right", "left", *[pytest.param(x, marks=sweep) for x in (None, "holes")]])
def test_t5s_bias_is_shared_by_the_batch_where_padding_allows(side, implementation):
    stock = build("t5", attn_implementation=implementation)
    calls = calls_when_equal(stock, inputs_of(stock, side))
    rows, is_packed = 1 if side in (None, "right") else 3, side == "right"
    sizes = (TOKENS, TOKENS), (TARGETS, TARGETS), (TARGETS, TOKENS)
    assert {(call.is_packed, call.bias) for call in calls} == {(is_packed, (rows, HEADS, *x)) for x in sizes}


@pytest.mark.parametrize("model_type", ["whisper", *[pytest.param(x, marks=sweep) for x in ("t5", "bart")]])
def test_every_part_is_fused_with_the_default_cache(model_type):
    stock = build(model_type)
    findings = flashnorm.explain(flashnorm.patch(stock), **inputs_of(stock))
    assert [x for x in findings if x.reason] == []
    last = [x.part for x in findings if x.layer == findings[-1].layer]
    assert [last.count(part) for part in ("attention", "attention output", "mlp output")] == [2, 2, 1]


@pytest.mark.parametrize("side", ["right", "left"])
def test_cross_attention_takes_padding_as_a_layout(side):
    stock = build("bart")
    assert {(call.is_packed, call.bias) for call in calls_when_equal(stock, inputs_of(stock, side))} == {(True, None)}


@pytest.mark.parametrize(
    "options", [{}, *[pytest.param(x, marks=sweep) for x in ({"num_beams": 2}, {"cache_implementation": "static"})]]
)
@pytest.mark.parametrize("model_type", ["t5", pytest.param("bart", marks=sweep)])
def test_generate_reuses_the_encoders_keys(model_type, options):
    base = build(model_type)
    inputs = {name: x for name, x in inputs_of(base, "right").items() if not name.startswith("decoder")}
    base.config.decoder_start_token_id = 1
    stock = hf.AutoModelForSeq2SeqLM.from_config(base.config).eval()
    options = options | {
        "min_new_tokens": 4,
        "max_new_tokens": 4,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    ours, theirs = (model.generate(**inputs, **options) for model in (flashnorm.patch(copy.deepcopy(stock)), stock))
    torch.testing.assert_close(ours.logits, theirs.logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize("side", [None, "right", "left"])
def test_falcons_alibi_is_one_row_for_each_head(side):
    stock = build("falcon")
    expected = Call(side != "left", False, (3, HEADS, TOKENS if side == "left" else 1, TOKENS), 0.0)
    assert calls_when_equal(stock, inputs_of(stock, side)) == {expected}


def test_swin_learns_its_table():
    stock = build("swin").train()
    assert {call.bias for call in calls_when_equal(stock, inputs_of(stock))} >= {(1, 2, 9, 9), (27, 2, 9, 9)}


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("model_type", ["qwen2_5_vl_vision", "qwen3_vl_vision"])
def test_a_vision_towers_loop_is_one_packed_call(model_type, implementation):
    stock = build(model_type, attn_implementation=implementation)
    assert calls_when_equal(stock, inputs := inputs_of(stock)) == {Call(False, True, None, 0.0)}
    assert models.own_code(flashnorm.patch(stock), inputs) == {}


def test_a_vision_towers_loop_still_runs_if_attention_is_replaced():
    stock = build("qwen3_vl_vision")
    patched, inputs = flashnorm.patch(copy.deepcopy(stock)), inputs_of(stock)
    with replacing(nn.functional, "scaled_dot_product_attention", lambda f, *args, **kwargs: f(*args, **kwargs).tanh()):
        assert_same(step(patched, inputs), step(stock, inputs))
    assert kept(patched).keys() == {"attention"}


@sweep
@pytest.mark.parametrize(
    ("model_type", "side", "prepare"),
    [
        *[(name, side, how) for name in ("t5", "falcon") for side in (None, "right") for how in (whole, by_blocks)],
        *[(name, None, how) for name in ("whisper", "swin") for how in (whole, by_blocks)],
        ("gemma2", "left", by_blocks),
        ("qwen2_5_vl_vision", None, by_blocks),
    ],
)
def test_compiled(model_type, side, prepare):
    stock = build(model_type)
    calls = calls_when_equal(stock, inputs_of(stock, side), prepare)
    if prepare is by_blocks and model_type in ("t5", "falcon"):
        assert (3, HEADS, TOKENS, TOKENS) not in {call.bias for call in calls}


@pytest.mark.parametrize("kind", ["plain", "right padding", "holes"])
def test_on_a_gpu_a_layer_with_dropout_and_a_mask_is_one_operator(kind):
    patched = models.pair("Llama", head_dim=64, attention_dropout=0.1)[1].bfloat16()
    with stand_in_gpu():
        for _ in range(2):
            with recording() as plans:
                patched(**models.batch("Llama", kind))
            assert len(plans) == 2 + 1  # with the final norm
        assert {x.route for x in flashnorm.explain(patched) if x.part == "attention"} == {"fused"}


class SetsItsFactor(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear, self.factor = nn.LayerNorm(16), nn.Linear(16, 16), 1

    def count(self, x):
        if len(x) > 1:
            self.factor += 1

    def forward(self, x):
        self.count(x)
        return self.linear(self.norm(x)) * self.factor


class ReadsItsFactorFirst(SetsItsFactor):
    def forward(self, x):
        factor = self.factor
        self.count(x)
        return self.linear(self.norm(x)) * factor


def test_a_layer_may_set_an_attribute_that_it_has_not_read():
    stock = nn.Sequential(SetsItsFactor())
    patched = flashnorm.patch(copy.deepcopy(stock), layers={SetsItsFactor: ["norm"]})
    for rows in (2, 1, 2):
        x = torch.randn(rows, 3, 16)
        torch.testing.assert_close(patched(x), stock(x))
    assert patched[0].factor == 3
    with pytest.raises(ValueError, match="has an `if` on a tensor or on a size"):
        flashnorm.patch(nn.Sequential(ReadsItsFactorFirst()), layers={ReadsItsFactorFirst: ["norm"]})
