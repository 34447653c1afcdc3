"""Whatever changes a stock model's result changes the patched one's alike, before or after it has run."""

import contextlib
import copy
import functools
from unittest import mock

import pytest
import torch
import transformers as hf
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from transformers.integrations import sdpa_attention
from transformers.models.qwen3 import modeling_qwen3 as qwen3

import flashnorm
from tests.support.models import assert_same, batch, build, compile_blocks, each_family, own_code, pair, step

pytestmark = pytest.mark.filterwarnings("ignore::flashnorm.FallbackWarning")


class Quantised(torch.nn.Linear):
    def forward(self, x):
        return torch.nn.functional.linear(x, (8 * self.weight).round() / 8, self.bias)


class Marked(torch.Tensor):
    pass


def _doubled_by_hook(module):
    module.register_forward_hook(lambda _, inputs, out: 2 * out if torch.is_tensor(out) else (2 * out[0], out[1]))


def _doubled_in_forward(module):
    forward = module.forward
    module.forward = lambda x: 2 * forward(x)


def _with_subclass_weight(module):
    module.weight = torch.nn.Parameter(module.weight.detach().as_subclass(Marked))


@pytest.mark.parametrize("family", ["Qwen3", "OLMo 2"])
@pytest.mark.parametrize(
    ("path", "change", "part"),
    [
        ("self_attn.k_norm", _doubled_by_hook, "qk norm and rope"),
        ("self_attn", _doubled_by_hook, "attention input, attention, attention output"),
        ("mlp", _doubled_in_forward, "mlp input, mlp output"),
        ("mlp.up_proj", _doubled_in_forward, "mlp input"),
        ("self_attn.o_proj", lambda linear: setattr(linear, "__class__", Quantised), "attention output"),
        ("self_attn.v_proj", torch.nn.utils.parametrizations.weight_norm, "attention input"),
        ("mlp.down_proj", _with_subclass_weight, "mlp output"),
    ],
)
def test_a_module_changed_after_patching_keeps_its_code(family, path, change, part):
    (stock, patched), inputs = pair(family), batch(family)
    patched(**inputs)
    for model in (stock, patched):
        change(model.model.layers[1].get_submodule(path))
    kept = [finding for finding in flashnorm.explain(patched, **inputs) if finding.reason]
    assert [(finding.layer, finding.part) for finding in kept] == [("model.layers.1", x) for x in part.split(", ")]
    assert all(path in finding.reason for finding in kept)
    torch.testing.assert_close(patched(**inputs).logits, stock(**inputs).logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize("replaced", ["layer", "attention", "norm", "registry", "sdpa"])
def test_what_another_library_replaces_for_all_models_still_runs(replaced, monkeypatch):
    (stock, patched), inputs = pair("Llama"), batch("Llama")
    layer, before = stock.model.layers[0], stock(**inputs).logits
    owner, name = {
        "layer": (type(layer), "forward"),
        "attention": (type(layer.self_attn), "forward"),
        "norm": (type(layer.input_layernorm), "forward"),
        "registry": (hf.AttentionInterface._global_mapping, "sdpa"),
        "sdpa": (torch.nn.functional, "scaled_dot_product_attention"),
    }[replaced]
    original = owner[name] if replaced == "registry" else getattr(owner, name)

    def shifted(*args, **kwargs):
        out = original(*args, **kwargs)
        return out + 1 if torch.is_tensor(out) else (out[0] + 1, out[1])

    (monkeypatch.setitem if replaced == "registry" else monkeypatch.setattr)(owner, name, shifted)
    assert not torch.allclose(stock(**inputs).logits, before)
    assert any("replaced" in reason for reason in own_code(patched, inputs).values())
    assert_same(step(patched, inputs), step(stock, inputs))


def test_a_subclass_with_its_own_forward_is_left_alone():
    model = build("Llama")

    class Skipped(type(model.model.layers[0])):
        def forward(self, hidden_states, *args, **kwargs):
            return hidden_states

    model.model.layers[0].__class__ = Skipped
    expected = step(model, batch("Llama"))
    assert own_code(flashnorm.patch(model), batch("Llama")) == {"whole layer": "its forward has been replaced"}
    assert_same(step(model, batch("Llama")), expected)


EVERYTHING = torch.ones(1, 1, 19, 19, dtype=torch.bool)


def before_layer(change):
    return lambda model: model.layers[1].register_forward_pre_hook(change, with_kwargs=True)


def _hide_a_key_in_place(_, args, kwargs):
    kwargs["attention_mask"][..., 8:, 4] = False


def _hide_a_key_through_data(_, args, kwargs):
    kwargs["attention_mask"].data[..., 8:, 4] = False


def _skew_the_tables(_, args, kwargs):
    cos, sin = kwargs["position_embeddings"]
    return args, kwargs | {"position_embeddings": (cos * torch.linspace(0.5, 1, cos.shape[-1]), sin)}


def _set_on_attention(**attributes):
    return lambda model: [vars(layer.self_attn).update(attributes) for layer in model.layers]


def _reverse_layers(model):
    model.layers = model.layers[::-1]


CHANGES_TO_THE_MODEL = {
    "a hook replaces the mask": before_layer(lambda _, args, kwargs: (args, kwargs | {"attention_mask": EVERYTHING})),
    "a hook drops the mask": before_layer(lambda _, args, kwargs: (args, kwargs | {"attention_mask": None})),
    "a hook edits the mask": before_layer(_hide_a_key_in_place),
    "a hook edits the mask's data": before_layer(_hide_a_key_through_data),
    "a hook edits RoPE's tables": before_layer(_skew_the_tables),
    "a hook scales a gradient": lambda m: m.layers[1].mlp.up_proj.register_full_backward_pre_hook(
        lambda _, g: (2 * g[0],)
    ),
    "a hook on the activation": lambda m: m.layers[0].mlp.act_fn.register_forward_hook(lambda *x: x[2] + 1),
    "another activation": lambda m: setattr(m.layers[0].mlp, "act_fn", torch.nn.GELU()),
    "an activation that we lack": lambda m: setattr(m.layers[0].mlp, "act_fn", torch.nn.Tanh()),
    "the config's window": lambda model: setattr(model.config, "sliding_window", 3),
    "the config's layer types": lambda model: model.config.layer_types.reverse(),
    "the config's causality": lambda model: setattr(model.config, "is_causal", False),
    "the scale": _set_on_attention(scaling=0.9),
    "a norm's eps": lambda model: setattr(model.layers[0].self_attn.q_norm, "variance_epsilon", 0.5),
    "a new bias": lambda m: setattr(m.layers[0].mlp.down_proj, "bias", torch.nn.Parameter(torch.ones(64))),
    "a norm is removed": lambda model: setattr(model.layers[0], "input_layernorm", torch.nn.Identity()),
    "another kind of norm": lambda model: setattr(model.layers[0], "input_layernorm", torch.nn.LayerNorm(64)),
    "a layer is removed": lambda model: model.layers.pop(0),
    "the layers are reversed": _reverse_layers,
}


def replacing(owner, name, change):
    """With the original's name and module, as libraries do it."""
    original = owner[name] if isinstance(owner, dict) else getattr(owner, name)
    names = ("__module__", "__name__", "__qualname__")
    new = functools.wraps(original, names, ())(lambda *args, **kwargs: change(original, *args, **kwargs))
    return mock.patch.dict(owner, {name: new}) if isinstance(owner, dict) else mock.patch.object(owner, name, new)


def _tilt(original, *args, **kwargs):
    out = original(*args, **kwargs)
    return out + 0.1 * out.square()


def _tilt_linears(module, args, out):
    return 0.9 * out if isinstance(module, torch.nn.Linear) else None


CHANGES_TO_THE_PROCESS = {
    "the mask's builder": lambda: replacing(qwen3, "create_causal_mask", lambda *_, **__: EVERYTHING),
    "a registered mask": lambda: replacing(
        hf.AttentionMaskInterface._global_mapping, "sdpa", lambda f, **kwargs: f(**kwargs) | EVERYTHING.triu(17)
    ),
    "RoPE": lambda: replacing(qwen3, "apply_rotary_pos_emb", lambda _, q, k, *tables: (q, k)),
    "a helper of RoPE": lambda: replacing(qwen3, "rotate_half", lambda f, x: -f(x)),
    "a helper of sdpa": lambda: replacing(sdpa_attention, "repeat_kv", _tilt),
    "the MLP's forward": lambda: replacing(qwen3.Qwen3MLP, "forward", _tilt),
    "Linear's forward": lambda: replacing(torch.nn.Linear, "forward", _tilt),
    "F.linear": lambda: replacing(torch.nn.functional, "linear", _tilt),
    "F.silu": lambda: replacing(torch.nn.functional, "silu", _tilt),
    "a hook on all modules": lambda: torch.nn.modules.module.register_module_forward_hook(_tilt_linears),
}


def _compile_whole(model):
    model.compile(backend="eager")


@pytest.mark.parametrize("run", ["eager", "inference mode", "blocks", "whole"])
@pytest.mark.parametrize("name", [*CHANGES_TO_THE_MODEL, *CHANGES_TO_THE_PROCESS])
def test_a_change_changes_both_alike(name, run):
    stock, patched = (model.model for model in pair("Qwen3"))
    inputs = batch("Qwen3", "plain" if run == "whole" else "right padding")
    if run == "whole" and name in (
        "a hook drops the mask",
        "a helper of sdpa",
        "a registered mask",
        "a hook edits the mask",
        "a hook edits the mask's data",
    ):
        inputs = batch("Qwen3", "right padding")  # without padding there may be no mask
    before = step(stock, inputs)
    step(patched, inputs)
    torch.compiler.reset()
    with CHANGES_TO_THE_PROCESS.get(name, contextlib.nullcontext)():
        for model in (stock, patched):
            CHANGES_TO_THE_MODEL.get(name, id)(model)
        expected = step(stock, inputs)
        with pytest.raises(AssertionError):
            assert_same(before, expected)
        if run == "inference mode":
            with torch.inference_mode():
                assert_same({"out": patched(**inputs)[0]}, {"out": expected["out"]})
        else:
            compile_model = {"blocks": compile_blocks, "whole": _compile_whole}.get(run, id)
            if name == "F.silu":  # PyTorch's graph calls the original by its name, and so applies the change twice
                compile_model(stock)
                expected = step(stock, inputs)
            compile_model(patched)
            assert_same(step(patched, inputs), expected)


def test_a_part_is_fused_again_when_its_hook_is_gone():
    patched, inputs = pair("Llama")[1], batch("Llama")
    with patched.model.layers[0].mlp.register_forward_hook(lambda *_: None):
        assert own_code(patched, inputs).keys() == {"mlp input", "mlp output"}
    assert own_code(patched, inputs) == {}


def test_a_keyword_that_attention_reads_counts():
    (stock, patched), inputs = pair("Llama"), batch("Llama")
    assert own_code(patched, inputs | {"a_keyword_that_nothing_reads": 3}) == {}
    inputs["position_bias"] = torch.randn(1, 4, 19, 19)
    assert own_code(patched, inputs) == {}
    assert_same(step(patched, inputs), step(stock, inputs))


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_a_users_mask_changed_between_calls(mode):
    (stock, patched), inputs = pair("Llama"), batch("Llama")
    with mode():
        inputs["attention_mask"] = EVERYTHING.tril().repeat(3, 1, 1, 1)
        patched(**inputs)
        inputs["attention_mask"].numpy()[..., 12:] = False
        assert_same({"out": patched(**inputs)[0]}, {"out": stock(**inputs)[0]})


@each_family
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_an_fp32_stream_past_fp16s_range_with_a_large_mean(family, dtype):
    (stock, patched), inputs = pair(family), batch(family)
    exact = copy.deepcopy(stock).double()

    def lift(_, args):
        x = args[0] + 300
        x[:, ::2, 3] = 7e4
        return x, *args[1:]

    results = []
    for model in (exact, stock, patched):
        first = next(x for x in model.modules() if isinstance(x, hf.modeling_layers.GradientCheckpointingLayer))
        first.register_forward_pre_hook(lift)
        with torch.no_grad(), torch.autocast("cpu", dtype, enabled=model is not exact):
            results.append(model(**inputs)[0].double())
    if results[1].isfinite().all():  # BERT and OLMo 2 multiply the stream with no norm before
        plain, ours = ((x - results[0]).norm() for x in results[1:])
        assert ours <= 2 * plain
    else:
        assert (family, dtype) in (("BERT", torch.float16), ("OLMo 2", torch.float16))


@pytest.mark.parametrize("family", ["Llama", "GPT-2"])
def test_pytorchs_checkpoint_wrapper_with_the_default_cache(family):
    (stock, patched), inputs = pair(family), batch(family, "cached")
    apply_activation_checkpointing(patched, check_fn=lambda module: hasattr(module, "flashnorm_recipe"))
    results = {name.replace("_checkpoint_wrapped_module.", ""): x for name, x in step(patched, inputs).items()}
    assert_same(results, step(stock, inputs))
    assert not any(finding.reason for finding in flashnorm.explain(patched))
