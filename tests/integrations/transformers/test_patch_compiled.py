"""Patched models under torch.compile, on the CPU route."""

import copy

import pytest
import torch
import transformers as hf
from torch._dynamo.testing import CompileCounterWithBackend

import flashnorm
from tests.support import architectures
from tests.support.models import VOCABULARY, assert_same, batch, compile_blocks, each_family, pair, step


def kept(model):
    return {finding.part: finding.reason for finding in flashnorm.explain(model) if finding.reason}


def compiled(model):
    torch.compiler.reset()
    return torch.compile(model, fullgraph=True, backend="aot_eager")


@each_family
def test_compiles_whole_with_padding(family):
    (stock, patched), inputs = pair(family, layers=1), batch(family, "both")
    flashnorm.patch(patched, padding_at_ends=True)
    assert_same(step(patched, inputs, compiled(patched)), step(stock, inputs))
    assert kept(patched) == {}


def test_a_compiled_model_never_guesses_at_a_mask():
    (stock, patched), inputs = pair("Qwen3", layers=1), batch("Qwen3", "holes")
    assert_same(step(patched, inputs, compiled(patched)), step(stock, inputs))
    assert kept(patched) == {}
    with pytest.raises(RuntimeError, match="a row has padding between real tokens"):
        compiled(flashnorm.patch(patched, padding_at_ends=True))(**inputs)


def test_compiles_with_packed_sequences_and_checkpointing():
    stock, patched = pair("Llama", layers=1)
    patched.gradient_checkpointing_enable({"use_reentrant": False})
    inputs = {
        "input_ids": batch("Llama")["input_ids"][:1],
        "position_ids": torch.arange(19)[None] % 7,
        "use_cache": False,
    }
    call = compiled(patched)
    assert_same(step(patched, inputs | {"cu_seq_lens_q": torch.tensor([0, 7, 14, 19])}, call), step(stock, inputs))
    with pytest.raises(RuntimeError, match="does not agree with position_ids"):
        call(**inputs, cu_seq_lens_q=torch.tensor([0, 7, 15, 19]))


@each_family
def test_a_base_model_compiles_whole_and_fuses_without_a_promise(family):
    (stock, patched), inputs = (model.base_model for model in pair(family)), batch(family)
    assert_same(step(patched, inputs, compiled(patched)), step(stock, inputs))
    assert kept(patched) == {}


def test_a_window_longer_than_the_first_batch():
    stock, patched = pair("Qwen3", window=12)
    torch.compiler.reset()
    call = torch.compile(patched, fullgraph=True, backend="aot_eager", dynamic=True)
    for tokens in (7, 19):
        inputs = batch("Qwen3", tokens=tokens)
        assert_same(step(patched, inputs, call), step(stock, inputs))
        assert kept(patched) == {}


def with_a_limit_that_attention_is_not_told(model_type):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    sizes |= {"vocab_size": VOCABULARY, "num_key_value_heads": 2, "num_local_experts": 2, "num_experts_per_tok": 2}
    chunked = {"head_dim": 16, "intermediate_size_mlp": 64, "attention_chunk_size": 12, "moe_layers": []}
    config = hf.AutoConfig.for_model(
        model_type, **sizes | ({"sliding_window": 12} if model_type == "phimoe" else chunked)
    )
    torch.manual_seed(0)
    return hf.AutoModel.from_config(config, experts_implementation="batched_mm").eval()


@pytest.mark.parametrize("kind", ["plain", "left padding"])
@pytest.mark.parametrize("model_type", ["phimoe", "llama4_text"])
def test_batches_that_grow_past_a_window_or_a_chunk(model_type, kind):
    stock = with_a_limit_that_attention_is_not_told(model_type)
    patched = flashnorm.patch(copy.deepcopy(stock), padding_at_ends=True)
    torch.compiler.reset()
    call = torch.compile(patched, backend="eager")
    for tokens in (7, 9, 12, 13, 30):
        inputs = batch("Llama", kind, tokens)
        torch.testing.assert_close(call(**inputs)[0], stock(**inputs)[0], rtol=0, atol=1e-4)
        assert "attention" not in kept(patched)


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("wrapped", [False, True])
def test_compiled_blocks_follow_each_batchs_mask_and_explain_the_last(wrapped, checkpoints):
    stock, patched = pair("Qwen3")
    torch.compiler.reset()
    if checkpoints:
        patched.gradient_checkpointing_enable({"use_reentrant": False})
    compile_blocks(patched, wrapped=wrapped, backend="aot_eager", fullgraph=True)
    for kind in ("both", "holes", "packed", "both", "holes"):
        inputs = batch("Qwen3", kind)
        results = {name.replace("_orig_mod.", ""): x for name, x in step(patched, inputs).items()}
        assert_same(results, step(stock, inputs))
        assert kept(patched) == {}


def test_new_padding_compiles_nothing():
    patched, counter = pair("Llama")[1], CompileCounterWithBackend("eager")
    torch.compiler.reset()
    compile_blocks(patched, backend=counter, fullgraph=True)
    for kind in ("both", "left padding", "right padding"):
        patched(**batch("Llama", kind))
    assert counter.frame_count == 1


@pytest.mark.parametrize("whole", [False, True])
def test_a_graph_break_in_the_experts(whole):
    stock = architectures.build("mixtral")
    for layer in stock.layers:
        layer.mlp.forward = torch.compiler.disable(layer.mlp.forward)
    inputs = {"input_ids": batch("Llama")["input_ids"], "use_cache": False}
    expected = architectures.step(stock, inputs)
    torch.compiler.reset()
    patched = flashnorm.patch(stock)
    patched.compile(backend="eager") if whole else compile_blocks(patched, backend="eager")
    for _ in range(2):
        assert_same(architectures.step(patched, inputs), expected)
    assert kept(patched).keys() == {"mlp input", "mlp output"}


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    (stock, patched), inputs = pair("ViT"), batch("ViT")
    exported = torch.export.export(patched, (), inputs, strict=strict).module()
    torch.testing.assert_close(exported(**inputs)[0], stock(**inputs)[0], rtol=0, atol=1e-4)
