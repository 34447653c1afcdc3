"""Attention over a cache, and linear layers on a few rows."""

import contextlib
from dataclasses import replace

import pytest
import torch

import flashnorm
from flashnorm.runtime.plan import recording
from flashnorm.verify import accuracy
from flashnorm.verify.checks import DECODING_CHECKS
from flashnorm.verify.problems import Forward
from tests.support import cached_problems as cached
from tests.support.cached_problems import CACHED, FEW_QUERIES
from tests.support.linear_problems import TROUBLES, troubled
from tests.support.problems import assert_identical, assert_passed, each
from tests.support.skinny_problems import SKINNY, random_skinny_problem
from tests.support.stand_in import kernels_in

PROBLEMS = CACHED | {name: Forward(x) for name, x in FEW_QUERIES.items()} | SKINNY | DECODING_CHECKS


@pytest.mark.parametrize("name", PROBLEMS)
def test_the_rule_holds(name):
    with recording() as plans:
        assert_passed(accuracy.check(PROBLEMS[name], PROBLEMS[name].tensors("cuda")))
    is_taken = not {"DecodingForward", "SkinnyLinear"}.isdisjoint(kernels_in(plans))
    assert is_taken == (name not in cached.BY_OTHER_KERNELS)


@pytest.mark.parametrize("seed", range(20))
def test_random_problems(seed):
    for problem in (cached.random_cached_problem(seed, 9000), random_skinny_problem(seed, 9000)):
        assert_passed(accuracy.check(problem, problem.tensors("cuda")))


@pytest.mark.parametrize("trouble", TROUBLES)
def test_hard_values_in_a_few_rows(trouble):
    problem = SKINNY["layernorm"].problem
    assert_passed(accuracy.check(Forward(problem), troubled(problem, trouble, "cuda")))


@pytest.mark.parametrize("trouble", cached.TROUBLES)
def test_trouble_stays_in_its_sequence(trouble):
    cached.assert_trouble_stays_in_its_sequence(contextlib.nullcontext, "cuda", trouble)


def test_pages_before_the_window_may_be_gone():
    cached.assert_pages_before_the_window_may_be_gone(contextlib.nullcontext, "cuda")


@each({name: CACHED[name] for name in ("qwen", "paged-speculative", "long-chunk")})
def test_it_never_syncs_and_compiles_whole(problem):
    tensors = problem.tensors("cuda")
    expected, caches = problem.run(flashnorm, tensors), [tensors[name].clone() for name in ("k_cache", "v_cache")]
    torch.cuda.set_sync_debug_mode("error")
    try:
        problem.call(flashnorm, tensors | dict(zip(("k_cache", "v_cache"), caches, strict=True)))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    found = torch.compile(problem.call, fullgraph=True)(flashnorm, tensors)
    out = found[0] if isinstance(found, tuple) else found
    assert accuracy.Error.of(out, expected["out"].double()).whole < 2**-8  # Inductor may round a key the other way
    torch.testing.assert_close(tensors["v_cache"], caches[1], equal_nan=True)


def test_a_graph_reads_the_lengths_when_it_is_replayed():
    problem = replace(CACHED["qwen"], lengths=(3000, 0, 64))
    tensors = problem.tensors("cuda")
    problem.call(flashnorm, tensors)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = problem.call(flashnorm, tensors)
    for _ in range(3):
        tensors["cache_seqlens"] += 1
        expected = problem.run(flashnorm, tensors)["out"]
        graph.replay()
        assert_identical({"out": out}, {"out": expected})


@torch.no_grad()
@pytest.mark.parametrize("rows", [1, 32])
def test_kernels_that_start_early_never_see_stale_memory(rows):
    """Each reads what the one before it wrote, in memory that the one before that read. The input changes each time."""
    width, heads, norm = 1024, 8, flashnorm.Norm("rms")
    options = {"device": "cuda", "dtype": torch.bfloat16}
    *qkv, up, down = torch.randn(5, width, width, **options) / width**0.5
    inputs, caches = torch.randn(2, rows, 1, width, **options), torch.randn(2, rows, 512, heads, 128, **options)
    x, lengths = inputs[0].clone(), torch.full((rows,), 400, dtype=torch.int32, device="cuda")

    def layers(wait):
        y = x
        for _ in range(8):
            q, k, v = [wait(z).unflatten(-1, (heads, -1)) for z in flashnorm.norm_linear(y, qkv, norm=norm)]
            out = wait(flashnorm.flashnorm_attn_with_kvcache(q, *caches, k, v, cache_seqlens=lengths, k_norm=norm))
            y = wait(flashnorm.norm_mlp(out.flatten(2), up, down, norm=norm, activation="gelu", residual=y))
        return y

    expected = []
    for given in inputs:
        x.copy_(given)
        expected.append(layers(lambda y: torch.cuda.synchronize() or y))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = layers(lambda y: y)
    load, side, wrong = torch.randn(2048, 2048, **options), torch.cuda.Stream(), lengths.new_zeros(())
    side.wait_stream(torch.cuda.current_stream())
    for repeat in range(4000):
        with torch.cuda.stream(side):
            for _ in range(repeat % 5):
                load @ load
        x.copy_(inputs[repeat % 2])
        graph.replay()
        wrong += (result != expected[repeat % 2]).any()
    assert wrong == 0
