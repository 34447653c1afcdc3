"""Dropout, biases and ALiBi in the attention kernels."""

import contextlib
from dataclasses import replace

import pytest
import torch

import flashnorm
from flashnorm.attention import streaming_grid
from flashnorm.verify import accuracy, timing
from flashnorm.verify.problems import Problem, RandomBias
from tests.support.problems import (
    DROPOUT,
    KEYS,
    QUERIES,
    SAME_BITS,
    Compiled,
    assert_identical,
    assert_opcheck,
    assert_passed,
    assert_rule,
    each,
    random_problem,
    with_options,
    with_score_changes,
)
from tests.support.score_problems import (
    GROUPED,
    RESIDENT,
    STREAMING,
    assert_dropout_follows_the_default_generator,
    each_hard_input,
)

T5 = Problem(12, 64, 512, 512, batch=16, bias=RandomBias(), options=DROPOUT)
LARGE = {
    "large t5": T5,
    "large swin": replace(STREAMING["swin"], heads=1, batch=70_000),
    "documents": Problem(8, 128, 4096, 4096, batch=1, group=4, bias=RandomBias("bqk", torch.bool, 0.7, block=300)),
    "large alibi": replace(STREAMING["alibi"], heads=8, queries=4096, keys=4096),
}


@each({f"resident {name}": problem for name, problem in RESIDENT.items()} | STREAMING | LARGE)
def test_the_rule_holds(problem):
    assert_rule(problem)


@pytest.mark.parametrize("seed", range(24))
def test_random_options(seed):
    problem, keys = random_problem(seed, streaming=seed % 2 == 0), KEYS if seed % 2 else (700, 5, 0, 129, 300)
    queries, keys = (QUERIES, keys) if problem.queries == () else (QUERIES[0], keys[0])
    assert_rule(with_score_changes(replace(problem, queries=queries, keys=keys), seed))


@each_hard_input
def test_hard_inputs(hard_input):
    def run(problem, *given):
        with accuracy.poisoned_allocations(), accuracy.same_masks():
            return problem.run(flashnorm, *given)

    hard_input(run, "cuda")


def test_dropout_follows_the_default_generator():
    assert_dropout_follows_the_default_generator("cuda")


def test_each_replay_of_a_graph_draws_a_new_mask_and_its_backward_the_same():
    problem = Problem(1, 64, 64, 64, options={"dropout_p": 0.25})
    tensors = problem.tensors("cuda")
    tensors["v"] = tensors["upstream"] = torch.eye(64).repeat(2, 1).to(tensors["v"]).view_as(tensors["v"])
    side, graph, seen = torch.cuda.Stream(), torch.cuda.CUDAGraph(), []
    side.wait_stream(torch.cuda.current_stream())
    for context in (torch.cuda.stream(side), torch.cuda.graph(graph, stream=side)):
        with context:
            results = problem.run(flashnorm, tensors)
    for _ in range(50):
        graph.replay()
        seen.append(results["out"].view(2, 64, 64) == 0)
        assert torch.equal(results["dv"].view(2, 64, 64).mT == 0, seen[-1])
    dropped = torch.stack(seen).float()
    assert float(dropped.mean()) == pytest.approx(0.25, abs=3e-3)
    assert float((dropped[1:] * dropped[:-1]).mean()) == pytest.approx(0.25**2, abs=2e-3)


def test_the_deterministic_mode_covers_the_biases_gradient():
    problem, tensors = with_options(T5, **SAME_BITS), T5.tensors("cuda")
    with accuracy.same_masks():
        expected = problem.run(flashnorm, tensors)
        for _ in range(20):
            assert_identical(problem.run(flashnorm, tensors), expected)


@pytest.mark.parametrize("axes", ["qk", "bk"])
def test_nothing_has_a_value_for_each_score(axes):
    problem = Problem(16, 64, 2048, 2048, batch=8, bias=RandomBias(axes), options=DROPOUT)
    tensors = problem.tensors("cuda")
    assert timing.peak_bytes(lambda: problem.run(flashnorm, tensors)) < 12 * tensors["q"].nbytes


@pytest.mark.parametrize("same_masks", [accuracy.same_masks, contextlib.nullcontext])
def test_compiled(same_masks):
    torch.compiler.reset()
    problem, library = STREAMING["t5"], Compiled()
    tensors = problem.tensors("cuda")
    with same_masks():
        first, second = [problem.run(library, tensors) for _ in range(2)]
    if same_masks is accuracy.same_masks:
        assert_passed(accuracy.judge(problem, tensors, first))
    assert torch.equal(first["out"], second["out"]) == (same_masks is accuracy.same_masks)


def test_opcheck():
    assert_opcheck(with_options(STREAMING["t5"], **SAME_BITS))


@pytest.mark.parametrize("heads", [1, 2, 4])
@pytest.mark.parametrize("length", [400, 2000])
def test_a_cta_takes_heads_whose_biases_differ(heads, length, monkeypatch):
    monkeypatch.setattr(streaming_grid, "heads_per_cta", lambda *_, **__: heads)
    assert_rule(replace(GROUPED, heads=8, batch=3, queries=length, keys=length))
