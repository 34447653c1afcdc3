"""A patched model frees its memory when the stock one does, with no help from Python's collector."""

import gc
import linecache
import weakref

import peft
import pytest
import torch

import flashnorm
from flashnorm.integrations.transformers import layer, rotations
from tests.support.models import assert_same, batch, build, pair, step, with_lora

INPUTS = batch("Qwen3") | {"labels": batch("Qwen3")["input_ids"]}


@pytest.fixture(autouse=True)
def without_the_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("checkpoints", [False, True])
def test_a_forward_with_no_backward_leaves_nothing(checkpoints):
    model, saved = flashnorm.patch(build("Qwen3"), loss=True), []
    if checkpoints:
        model.gradient_checkpointing_enable()
    step(model, INPUTS)

    def pack(x):
        saved.append(weakref.ref(x := x.detach()))
        return x

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        model(**INPUTS)
    assert saved and not any(x() is not None for x in saved)


def test_the_vocabulary_may_grow_after_a_step():
    results = []
    for model in (flashnorm.patch(build("Qwen3"), loss=True), build("Qwen3")):
        step(model, INPUTS)
        torch.manual_seed(0)
        model.resize_token_embeddings(101, mean_resizing=False)
        results.append(step(model, INPUTS))
    assert_same(*results)


@pytest.mark.parametrize("family", ["Qwen3", "BERT", "ViT"])
def test_deleting_the_model_frees_its_parameters(family):
    flashnorm.patch(build(family))(**batch(family))  # the first use imports modules, whose frames may linger
    model = flashnorm.patch(build(family, layers=1, hidden_act="relu"), loss=family == "Qwen3")
    step(model, INPUTS if family == "Qwen3" else batch(family))
    parameters = {name: weakref.ref(x) for name, x in model.named_parameters()}
    del model
    assert [name for name, x in parameters.items() if x() is not None] == []


def test_a_lora_scale_may_follow_a_schedule(monkeypatch):
    stock, patched = (with_lora(model) for model in pair("Llama", layers=1))
    for number in range(3):
        for module in (*stock.modules(), *patched.modules()):
            if isinstance(module, peft.tuners.lora.LoraLayer):
                module.set_scale("default", 1 + number / 3)
        assert_same(step(patched, batch("Llama")), step(stock, batch("Llama")))
        monkeypatch.setattr(layer, "make_program", None)  # the first reading serves them all


def test_any_other_setting_that_keeps_changing_levels_off(monkeypatch):
    monkeypatch.setattr(layer, "_MOST_PROGRAMS", 3)
    model, sizes = flashnorm.patch(build("Llama", layers=1)), []
    model.model.layers[0].flashnorm_recipe.programs.clear()
    for number in range(8):
        model.model.layers[0].self_attn.scaling = 0.1 + number / 100
        model(**batch("Llama"))
        sizes.append((sum(name.startswith("<flashnorm") for name in linecache.cache), len(rotations._rotations)))
    assert sizes[4] == sizes[-1]
