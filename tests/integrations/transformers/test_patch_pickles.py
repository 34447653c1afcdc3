"""Patched models that are copied, or saved whole and loaded by another process."""

import copy
import io

import pytest
import torch
from torch.utils.hooks import RemovableHandle

import flashnorm
from flashnorm.integrations import patching
from tests.support.models import assert_same, batch, build, own_code, pair, step


@pytest.fixture
def in_a_new_process(monkeypatch):
    """Each process numbers its hooks from 0, and a pickle keeps the numbers of the one that wrote it."""
    monkeypatch.setattr(RemovableHandle, "next_id", 0)

    def reloaded(model):
        torch.save(model, file := io.BytesIO())
        file.seek(0)
        RemovableHandle.next_id = 0
        return torch.load(file, weights_only=False)

    return reloaded


def reverse_tokens(module, args, kwargs):
    return args, kwargs | {"input_ids": kwargs["input_ids"].flip(1)}


def double_output(module, args, output):
    output.last_hidden_state = 2 * output.last_hidden_state


def with_hooks(model):
    model.model.register_forward_pre_hook(reverse_tokens, with_kwargs=True)
    model.model.register_forward_hook(double_output)
    return model


def test_a_copy_and_a_pickle_stay_patched(in_a_new_process):
    (stock, patched), inputs = pair("Gemma 3"), batch("Gemma 3", "both")
    for twin in (copy.deepcopy(patched), in_a_new_process(patched)):
        assert own_code(twin, inputs) == {}
        assert_same(step(twin, inputs), step(stock, inputs))


def test_patching_a_loaded_model_keeps_its_hooks(in_a_new_process):
    stock, inputs = with_hooks(build("Llama")), batch("Llama")
    assert_same(step(flashnorm.patch(in_a_new_process(stock)), inputs), step(stock, inputs))


def test_new_hooks_on_a_loaded_model_keep_ours(in_a_new_process):
    stock, patched = pair("Llama")
    loaded, inputs = with_hooks(in_a_new_process(patched)), batch("Llama")
    assert [*loaded.model._forward_pre_hooks.values()] == [patching.before_layers, reverse_tokens]
    assert [*loaded.model._forward_hooks.values()] == [patching.after_layers, double_output]
    assert_same(step(loaded, inputs), step(with_hooks(stock), inputs))


def in_format_1(model):
    """Layers without options, and a hook that has them in `flashnorm_masking`."""
    for index, layer in enumerate(model.model.layers):
        model.model.layers[index] = patching.new_layer(type(layer))
        model.model.layers[index].__setstate__(layer.__getstate__())
    model.model.flashnorm_masking = ("input_ids", "attention_mask"), True, True
    model.model.register_forward_pre_hook(patching.pass_sequences, with_kwargs=True)
    return model


@pytest.mark.parametrize("compiled", [False, True])
def test_a_format_1_pickle_keeps_its_promise(in_a_new_process, compiled):
    stock, inputs = build("Llama"), batch("Llama", "both")
    model, expected = in_a_new_process(in_format_1(copy.deepcopy(stock))), step(stock, inputs)
    torch.compiler.reset()
    call = torch.compile(model, fullgraph=True, backend="eager") if compiled else model
    for _ in range(2):  # the first call brings it up to date
        assert_same(step(model, inputs, call), expected)
    assert {finding.reason for finding in flashnorm.explain(model)} == {None}
    assert model.model.layers[1].flashnorm_options["padding_at_ends"]
