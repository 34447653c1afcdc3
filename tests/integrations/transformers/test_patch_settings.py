"""LoRA, flash-attn, other libraries' kernels, images among the tokens, and what a patched model tells its user."""

import contextlib
import copy
import types
import warnings
from unittest import mock

import peft
import pytest
import torch
from transformers import modeling_flash_attention_utils as flash_utils

import flashnorm
from flashnorm import reference
from flashnorm.spec import AttentionOptions, Packing
from tests.support import architectures
from tests.support.models import (
    assert_accurate,
    assert_same,
    batch,
    build,
    compile_blocks,
    own_code,
    pair,
    step,
    with_lora,
)

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


def _add_another(model):
    torch.manual_seed(5)
    model.add_adapter("other", peft.LoraConfig(r=3, target_modules=["k_proj", "down_proj"], init_lora_weights=False))


ADAPTER_STATES = {
    "enabled": id,
    "merged": lambda model: model.merge_adapter(),
    "switched": lambda model: (_add_another(model), model.set_adapter("other")),
    "two at once": lambda model: (_add_another(model), model.base_model.set_adapter(["default", "other"])),
    "rescaled": lambda model: [x.scale_layer(0.3) for x in model.modules() if hasattr(x, "scale_layer")],
}


@pytest.mark.parametrize("family", ["Qwen3", "Gemma 3", "OLMo 2"])
@pytest.mark.parametrize("change", ADAPTER_STATES.values(), ids=ADAPTER_STATES)
def test_lora_is_fused_in_every_state(family, change):
    stock, patched = with_lora(build(family)), with_lora(flashnorm.patch(build(family)))
    inputs = batch(family, "left padding")
    patched(**inputs)
    for model in (stock, patched):
        change(model)
        model.enable_input_require_grads()
    assert_same(step(patched, inputs), step(stock, inputs))
    assert own_code(patched, inputs) == {}
    with stock.disable_adapter(), patched.disable_adapter():
        assert_same(step(patched, inputs), step(stock, inputs))
        assert own_code(patched, inputs) == {}


@pytest.mark.parametrize("family", ["GPT-2", "BERT"])
def test_lora_on_transposed_weights_and_before_a_post_norm(family):
    stock, patched, inputs = with_lora(build(family)), flashnorm.patch(with_lora(build(family))), batch(family)
    assert_same(step(patched, inputs), step(stock, inputs))
    assert own_code(patched, inputs) == {}


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"lora_dropout": 0.2}, set()),
        ({"use_dora": True}, {"attention input", "attention output", "mlp input", "mlp output"}),
        ({"use_rslora": True}, set()),
    ],
)
def test_other_kinds_of_lora(settings, kept):
    stock, patched = with_lora(build("Llama"), **settings), flashnorm.patch(with_lora(build("Llama"), **settings))
    results, inputs = [], batch("Llama")
    for model in (patched, stock):
        torch.manual_seed(3)
        results.append(step(model.train(), inputs))
    assert_same(*results)
    assert own_code(patched, inputs).keys() == kept


def test_fp32_adapters_on_a_bf16_model_meet_the_rule():
    stock, inputs = with_lora(build("Qwen3").bfloat16()), batch("Qwen3", tokens=60)
    assert {x.dtype for x in stock.parameters() if x.requires_grad} == {torch.float32}
    patched, exact = flashnorm.patch(copy.deepcopy(stock)), copy.deepcopy(stock).double()
    assert_accurate(*[step(model, inputs) for model in (patched, stock, exact)])
    assert own_code(patched, inputs) == {}


@contextlib.contextmanager
def flash_attn_on_the_cpu():
    """transformers' own code runs, down to the two functions of the library."""

    def options(softmax_scale, causal, window_size, softcap):
        return AttentionOptions(softmax_scale, causal, window_size, softcap)

    def dense(q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, **_):
        return reference.attention(q, k, v, options(softmax_scale, causal, window_size, softcap), None)

    def packed(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
        softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, **_,
    ):  # fmt: skip
        packing = Packing(cu_seqlens_q, cu_seqlens_k, int(max_seqlen_q), int(max_seqlen_k))
        return reference.attention(q, k, v, options(softmax_scale, causal, window_size, softcap), packing)

    functions = dense, packed, dense, flash_utils._pad_input, flash_utils._unpad_input
    with mock.patch.multiple(flash_utils, _lazy_imports=lambda *_, **__: functions, _loaded_implementation=None):
        yield


def flattened(family, stated):
    inputs = {"input_ids": batch(family)["input_ids"][:1], "position_ids": torch.arange(19)[None] % 8}
    boundaries = torch.tensor([0, 8, 16, 19], dtype=torch.int32)
    lengths = {"cu_seq_lens_q": boundaries, "cu_seq_lens_k": boundaries, "max_length_q": 8, "max_length_k": 8}
    return inputs | {"use_cache": False} | (lengths if stated else {})


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("family", "version"), [("Qwen3", 2), ("Gemma 3", 3), ("Llama", 4), ("BERT", 2)])
def test_flash_attention_is_fused_as_sdpa_is(family, version, compiled):
    stock, patched = pair(family)
    for model in (stock, patched):
        model.config._attn_implementation = f"flash_attention_{version}"
    cases = [batch(family, kind) for kind in ("plain", "both", "packed", "holes")]
    cases += [flattened(family, stated) for stated in (False, True)] * (family != "BERT")
    if compiled:
        torch.compiler.reset()
        compile_blocks(patched)
        del cases[2:4]
    with flash_attn_on_the_cpu():
        for index, inputs in enumerate(cases):
            assert_same(step(patched, inputs), step(stock, inputs))
            kept = {finding.part for finding in flashnorm.explain(patched) if finding.reason}
            has_holes_in_a_window = index == 3 and not compiled and family in ("Qwen3", "Gemma 3")
            assert kept == ({"attention"} if has_holes_in_a_window else set())


def test_beside_another_librarys_mlp_the_rest_is_fused():
    """Liger-Kernel binds its forward to each module. Its kernels need a GPU, so `tests/gpu` has the real ones."""
    (stock, patched), inputs = pair("Qwen3"), batch("Qwen3")
    for layer in (*stock.model.layers, *patched.model.layers):
        layer.mlp.forward = types.MethodType(lambda mlp, x: mlp.down_proj(mlp.up_proj(x).mul_(2)), layer.mlp)
    assert_same(step(patched, inputs), step(stock, inputs))
    assert own_code(patched, inputs).keys() == {"mlp input", "mlp output"}


@pytest.mark.parametrize("window", [6, 100])
def test_gemma_3s_images_see_ahead_in_fused_attention(window):
    stock = architectures.build("gemma3")
    stock.config.text_config.sliding_window = window
    inputs = architectures.with_images(stock)
    expected = architectures.step(stock, inputs)
    assert_same(architectures.step(flashnorm.patch(stock), inputs), expected)
    assert {finding.reason for finding in flashnorm.explain(stock)} == {None}


@pytest.mark.parametrize("compiled", [False, True])
def test_a_model_that_fuses_nothing_warns_once(compiled):
    patched, inputs = pair("Llama")[1], batch("Llama")
    if compiled:
        torch.compiler.reset()
        compile_blocks(patched)
    with (
        torch.nn.modules.module.register_module_forward_hook(lambda *_: None),
        pytest.warns(flashnorm.FallbackWarning, match="fused nothing.*registered for all modules") as caught,
    ):
        for _ in range(3):
            patched(**inputs)
    assert sum(warning.category is flashnorm.FallbackWarning for warning in caught) == 1


def test_a_model_that_fuses_something_does_not_warn():
    patched, inputs = pair("Llama")[1], batch("Llama")
    for module in patched.model.layers[0].modules():
        module.register_forward_hook(lambda *_: None)
    with warnings.catch_warnings(action="error", category=flashnorm.FallbackWarning):
        for _ in range(3):
            patched(**inputs)
    assert {finding.layer for finding in flashnorm.explain(patched) if finding.reason} == {"model.layers.0"}


def test_explain_with_inputs_leaves_the_last_real_step_alone():
    patched = pair("Qwen3", attn_implementation="eager")[1]
    step(patched, batch("Qwen3", "4D mask"))
    assert own_code(patched, batch("Qwen3")) == {}
    reasons = {finding.reason for finding in flashnorm.explain(patched)}
    assert reasons == {None, "eager attention adds a bool mask to its scores"}
