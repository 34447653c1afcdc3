"""Models whose forwards accelerate, or the user, has wrapped before or after `patch`."""

import copy
import functools

import accelerate
import pytest
import torch
from accelerate.hooks import AlignDevicesHook, ModelHook, add_hook_to_module, remove_hook_from_module
from accelerate.state import AcceleratorState

import flashnorm
from tests.support.models import assert_same, batch, build, step

pytestmark = pytest.mark.usefixtures("fresh_warnings")
INPUTS = batch("Qwen3", "both") | {"labels": batch("Qwen3")["input_ids"]}


def dispatched(model):
    """With the hooks that `device_map="auto"` gives on several GPUs."""
    places = ["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head", "model.layers.0", "model.layers.1"]
    return accelerate.dispatch_model(model, dict.fromkeys(places, "cpu"), force_hooks=True)


def prepared(model):
    AcceleratorState._reset_state(reset_partial_state=True)
    return accelerate.Accelerator(mixed_precision="bf16", cpu=True).prepare(model)


def undone(model):
    return remove_hook_from_module(dispatched(model), recurse=True)


def saved_bytes(model):
    sizes = []
    model.gradient_checkpointing_enable()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes) or x, lambda x: x):
        model(**INPUTS)
    return sum(sizes)


def reasons(model):
    return {finding.part: finding.reason for finding in flashnorm.explain(model) if finding.reason}


@pytest.mark.parametrize("patches_first", [False, True])
@pytest.mark.parametrize(
    "wrappers",
    [[dispatched], [prepared], [dispatched, prepared], [undone]],
    ids=lambda steps: "-".join(step.__name__ for step in steps),
)
def test_it_is_fused_and_still_checkpoints(wrappers, patches_first):
    def wrapped(model):
        return functools.reduce(lambda inner, wrap: wrap(inner), wrappers, model)

    stock, patch = wrapped(build("Qwen3")), functools.partial(flashnorm.patch, loss=True)
    patched = wrapped(patch(build("Qwen3"))) if patches_first else patch(wrapped(build("Qwen3")))
    assert saved_bytes(patched) <= saved_bytes(stock)
    assert_same(step(patched, INPUTS), step(stock, INPUTS), tolerance=0.05 if prepared in wrappers else 2e-5)
    assert reasons(patched) == {} and patched(**INPUTS).logits is None


class Doubling(ModelHook):
    def post_forward(self, module, output):
        return 2 * output


@pytest.mark.parametrize("hook", [Doubling, functools.partial(AlignDevicesHook, "cpu", offload=True)])
def test_a_hook_that_does_more_than_move_the_inputs_still_runs(hook):
    stock, patched = dispatched(build("Qwen3")), flashnorm.patch(dispatched(build("Qwen3")))
    patched(**INPUTS)
    for model in (stock, patched):
        add_hook_to_module(model.model.layers[0].mlp.up_proj, hook())
    torch.testing.assert_close(patched(**INPUTS).logits, stock(**INPUTS).logits, rtol=0, atol=1e-4)
    assert "up_proj has a forward that is wrapped" in reasons(patched)["mlp input"]


def test_an_unknown_wrapper_keeps_checkpointing_and_is_reported():
    stock = build("Qwen3")
    patched = copy.deepcopy(stock)
    for module in (patched, *patched.model.layers):
        module.forward = functools.wraps(module.forward)(functools.partial(module.forward))
    with pytest.warns(flashnorm.FallbackWarning) as caught:
        flashnorm.patch(patched, loss=True)
    assert all("forward has been replaced" in str(x.message) for x in caught) and len(caught) == 2
    assert saved_bytes(patched) == saved_bytes(stock)
    assert flashnorm.explain(patched, **INPUTS)[0].reason == "its forward has been replaced"


def test_a_forward_that_is_replaced_later_is_reported():
    model = flashnorm.patch(build("Qwen3"), loss=True)
    model.forward = model.model.forward  # as a trainer with a head of its own does
    model(INPUTS["input_ids"])
    assert reasons(model) == {"loss": "its forward has been replaced"}
