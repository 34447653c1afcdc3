"""Dropout around linear layers and before adapters, and a post-norm under autocast."""

import contextlib
import copy
from dataclasses import replace

import pytest
import torch

import flashnorm
from flashnorm.verify import accuracy
from tests.support.dropout_problems import DROPOUTS, kept_by, seeded_step, with_dropout
from tests.support.linear_problems import routed
from tests.support.models import assert_accurate, batch
from tests.support.problems import assert_identical, assert_passed, each

each_route = pytest.mark.parametrize("fused", [True, False])


@each(DROPOUTS)
@each_route
@pytest.mark.parametrize("rows", [300, 65537])
def test_the_rule_holds(problem, fused, rows):
    problem = replace(problem, rows=rows)
    with routed(fused=fused):
        assert_passed(accuracy.check(problem, problem.tensors("cuda")))


@pytest.mark.parametrize("name", ["bert", "bert-autocast", "t5", "lora"])
def test_the_rule_holds_at_a_models_size_and_repeats_its_bits(name):
    problem = replace(DROPOUTS[name], rows=16384, width=768, inner=3072)
    tensors = problem.tensors("cuda")
    assert_passed(accuracy.check(problem, tensors))
    with accuracy.same_masks():
        assert_identical(*[problem.run(flashnorm, tensors) for _ in range(2)])


@pytest.mark.parametrize("rate", [0.05, 0.1, 0.5])
def test_elements_are_dropped_independently_at_the_rate_asked_for(rate):
    torch.manual_seed(0)
    (kept, value), other = [kept_by(2**19, 1024, rate, "cuda") for _ in range(2)]
    assert abs(kept.sum() / kept.numel() - (1 - rate)) < 1e-4
    assert value == torch.tensor(1 / (1 - rate)).bfloat16()
    for second in (other[0], *[kept.roll(by, axis) for axis in (0, 1) for by in (1, 2, 8, 16)]):
        assert abs((kept & second).sum() / kept.numel() - (1 - rate) ** 2) < 2e-4


def test_manual_seed_fixes_the_mask_on_both_routes_and_when_compiled():
    def mask(function, fused=True):
        torch.manual_seed(1)
        with routed(fused=fused):
            return function(3000, 768, 0.1, "cuda")[0]

    assert torch.equal(mask(kept_by), mask(kept_by, fused=False))
    compiled = torch.compile(kept_by, fullgraph=True)
    assert torch.equal(first := mask(compiled), mask(compiled))
    assert abs(first.float().mean() - 0.9) < 2e-3 and not torch.equal(first, compiled(3000, 768, 0.1, "cuda")[0])


def test_each_replay_of_a_graph_draws_a_new_mask():
    kept_by(3000, 768, 0.5, "cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        kept = kept_by(3000, 768, 0.5, "cuda")[0]
    graph.replay()
    first = kept.clone()
    graph.replay()
    assert abs((first & kept).float().mean() - 0.25) < 2e-3


@each_route
@pytest.mark.parametrize(("family", "autocast"), [("BERT", False), ("BERT", True), ("GPT-2", False), ("LoRA", False)])
def test_a_patched_model_meets_the_rule(family, autocast, fused):
    model, inputs = with_dropout(family, head_dim=64).cuda(), batch(family, tokens=300, device="cuda")
    model = model if autocast else model.bfloat16()

    def run(model):
        with accuracy.same_masks():
            return seeded_step(model, inputs, torch.autocast("cuda", torch.bfloat16, autocast)(model.__call__))

    with flashnorm.backend("reference"):
        expected = run(model), run(copy.deepcopy(model).double())
    with routed(fused=True) if fused else contextlib.nullcontext():  # withheld, attention would be flash-attn's
        assert_accurate(run(model), *expected)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["BERT", "GPT-2", "LoRA"])
def test_checkpointing_changes_no_bit(family, reentrant):
    model = with_dropout(family, head_dim=64).cuda().bfloat16()
    inputs = batch(family, tokens=100, device="cuda") | {"use_cache": False}
    model.enable_input_require_grads()
    with routed(fused=True), accuracy.poisoned_allocations():
        expected = seeded_step(model, inputs)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        assert_identical(seeded_step(model, inputs), expected)
