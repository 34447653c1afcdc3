"""A checkpoint's recomputation repeats its forward, whatever has changed since."""

import contextlib

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import flashnorm
from flashnorm.runtime.plan import recording
from tests.support.models import assert_same, batch, pair
from tests.support.stand_in import stand_in_gpu


def gradients(model, during_forward=lambda model: contextlib.nullcontext(), **keywords):
    model.zero_grad()
    with during_forward(model):
        loss = model(**batch("Llama", "right padding"), **keywords).logits.square().mean()
    loss.backward()
    return {"out": loss.detach()} | {name: x.grad for name, x in model.named_parameters()}


def checkpointed(**settings):
    models = pair("Llama", **settings)
    for model in models:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return models


CHANGES = {
    "attention weights": {"output_attentions": True},
    "a hook on the MLP": {"during_forward": lambda model: model.model.layers[0].mlp.register_forward_hook(do_nothing)},
    "a hook on all": {"during_forward": lambda _: torch.nn.modules.module.register_module_forward_hook(do_nothing)},
}


def do_nothing(*_):
    pass


@pytest.mark.parametrize("change", CHANGES)
def test_what_held_only_during_the_forward(change):
    stock, patched = checkpointed(attn_implementation="eager")
    assert_same(gradients(patched, **CHANGES[change]), gradients(stock, **CHANGES[change]))


def test_two_forwards_with_different_programs_before_one_backward():
    results = []
    for model in checkpointed(attn_implementation="eager"):
        inputs = batch("Llama")
        first = model(**inputs, output_attentions=True).logits.square().mean()
        (loss := first + model(**inputs).logits.sin().mean()).backward(retain_graph=True)
        model.model.layers[1].self_attn.register_forward_hook(do_nothing)
        loss.backward()
        results.append({"out": loss.detach()} | {name: x.grad for name, x in model.named_parameters()})
    assert_same(*results[::-1])


def test_explain_tells_of_the_forward():
    _, patched = checkpointed()
    loss = patched(**batch("Llama")).logits.sum()
    before = flashnorm.explain(patched)
    loss.backward()
    assert str(flashnorm.explain(patched)) == str(before)
    assert {finding.route for finding in before} == {"reference"}


def test_a_backend_that_was_set_only_for_the_forward():
    x, weight = (torch.randn(8, 64, dtype=torch.bfloat16, requires_grad=True) for _ in range(2))
    with stand_in_gpu(), recording() as plans:
        with flashnorm.backend("reference"):
            out = checkpoint(flashnorm.norm_linear, x, weight, norm=flashnorm.Norm("rms"), use_reentrant=False)
        out.sum().backward()
    assert [plan.route.name for plan in plans] == ["reference"] * 2
