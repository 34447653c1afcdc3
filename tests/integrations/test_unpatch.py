"""`unpatch`, and `compare` of a patched model with the stock one."""

import copy
import importlib.metadata
import json
import pickle

import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module

import flashnorm
from flashnorm.integrations.unpatching import as_stock
from tests.support.models import assert_same, batch, build, compile_blocks, each_family, step


def outline(model):
    """All that `patch` could have left behind."""
    return [
        (
            type(x),
            sorted(vars(x)),
            dict(x._forward_pre_hooks),
            dict(x._forward_hooks),
            dict(x._forward_hooks_always_called),
        )
        for x in model.modules()
    ]


def patched_and_run(model, family):
    flashnorm.patch(model, loss=hasattr(model, "lm_head"))
    step(model, batch(family))
    return model


@each_family
def test_the_model_is_stock_again(family):
    stock = build(family)
    expected = step(stock, batch(family))
    model = flashnorm.unpatch(patched_and_run(copy.deepcopy(stock), family))
    assert outline(model) == outline(stock)
    assert b"flashnorm" not in pickle.dumps(model)
    assert all(map(torch.equal, step(model, batch(family)).values(), expected.values()))
    assert_same(step(flashnorm.patch(model), batch(family)), expected)


def test_a_stock_model_stays_as_it_is_and_anything_else_is_refused():
    before = outline(model := build("Llama"))
    assert flashnorm.unpatch(model) is model and outline(model) == before
    with pytest.raises(TypeError, match="model must be"):
        flashnorm.unpatch("gpt2")


@pytest.mark.parametrize("wrapped", [False, True])
def test_compiled_layers_run_their_own_code(wrapped):
    expected = step(model := build("Llama"), batch("Llama"))
    compile_blocks(flashnorm.patch(model), wrapped)
    step(model, batch("Llama"))
    found = step(flashnorm.unpatch(model), batch("Llama"))
    assert all(map(torch.equal, found.values(), expected.values()))


def test_accelerates_hooks_and_a_later_subclass_stay():
    expected = step(model := build("Llama"), batch("Llama"))
    first, second = flashnorm.patch(model).model.layers
    add_hook_to_module(first, AlignDevicesHook("cpu"))
    second.__class__ = type("Sharded", (type(second),), {"mark": 1})
    found = step(flashnorm.unpatch(model), batch("Llama"))
    assert all(map(torch.equal, found.values(), expected.values()))
    assert first._hf_hook and second.mark and not hasattr(second, "flashnorm_recipe")


def test_compare_times_the_stock_model_and_leaves_the_patched_one(tmp_path):
    model = patched_and_run(build("Llama"), "Llama")
    before, classes = outline(model), set()
    with as_stock(model):
        assert not any(hasattr(x, "flashnorm_base") for x in model.modules())
    hook = model.model.norm.register_forward_pre_hook(lambda norm, args: classes.add(type(norm)))
    report = flashnorm.compare(model, **batch("Llama"))
    hook.remove()
    assert len(classes) == 2 and outline(model) == before
    assert report.model.speedup("train") > 0 and "stock model" in str(report) and "stock one's" in report.model.verdict
    report.write_json(tmp_path / "figures.json")
    assert json.loads((tmp_path / "figures.json").read_text())["model"]["milliseconds"] == report.model.milliseconds
    assert flashnorm.compare(flashnorm.norm_rope, torch.randn(2, 3, 8), flashnorm.Norm("rms")).model is None


def test_the_version_is_that_of_the_distribution():
    assert flashnorm.__version__ == importlib.metadata.version("flashnorm")
