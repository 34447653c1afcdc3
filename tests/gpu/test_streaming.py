"""The streaming kernels: every head size and route, and their agreement with the resident ones and flash-attn."""

import random
from dataclasses import replace
from unittest import mock

import pytest
import torch

import flashnorm
from flashnorm.attention import streaming_grid as plan
from flashnorm.attention.kernels.resident.config import MAX_KEYS
from flashnorm.runtime.plan import recording
from flashnorm.verify import accuracy, timing
from flashnorm.verify.problems import Problem, RandomNorm, RandomRope, everywhere, qk_norm
from tests.support.problems import (
    AFFINE_LAYER,
    RESIDUALS,
    assert_an_empty_rows_lse_gradient_reaches_nothing,
    assert_identical,
    assert_rule,
    random_problem,
    with_offset_keys_and_values,
    with_options,
)

RMS = RandomNorm("rms", weight=True)
QUERIES, KEYS = (700, 1, 0, 129, 1300), (900, 300, 50, 0, 1300)


def assert_as_close_as_the_plain_chain(problem, tensors, results, others):
    plain = {verdict.name: verdict.plain.whole for verdict in accuracy.judge(problem, tensors, results)}
    for name, result in results.items():
        assert accuracy.Error.of(result, others[name].double()).whole <= 2 * plain[name] + 1e-4, name


@pytest.mark.parametrize("head_dim", [64, 96, 128, 256])
@pytest.mark.parametrize("lengths", [(1000, 1100), (QUERIES, KEYS)], ids=["dense", "packed"])
def test_every_head_size_and_mask(head_dim, lengths):
    problem = qk_norm(4, *lengths, head_dim=head_dim, group=2, tail=3)
    for mask in ({}, {"causal": True}, {"window_size": (300, 0)}, {"window_size": (1, 0)}, {"window_size": (-1, 70)}):
        assert_rule(with_options(problem, **mask))


@pytest.mark.parametrize("head_dim", [64, 96, 128, 256])
@pytest.mark.parametrize("on_load", [False, True])
def test_keys_on_load_and_in_a_pass_of_their_own(head_dim, on_load, monkeypatch):
    monkeypatch.setattr(plan, "normalises_on_load", lambda *_: on_load)
    norms = everywhere(AFFINE_LAYER._replace(shape_with_heads=True))
    ropes = dict.fromkeys("qk", RandomRope())
    assert_rule(Problem(6, head_dim, QUERIES, KEYS, group=3, norms=norms, ropes=ropes, options=RESIDUALS))


@pytest.mark.parametrize(("batch", "group", "together"), [(1, 8, 1), (12, 8, 2), (25, 6, 3), (80, 4, 4)])
def test_every_way_to_share_out_a_group(batch, group, together, monkeypatch):
    monkeypatch.setattr(plan, "heads_per_cta", lambda *_, **__: together)
    assert_rule(qk_norm(group, 640, 640, batch=batch, group=group, options={"causal": True}))


@pytest.mark.parametrize("head_dim", [64, 96, 128, 256])
@pytest.mark.parametrize("heads", [2, 36])
def test_a_last_wave_whose_queries_are_split(head_dim, heads):
    assert_rule(qk_norm(heads, 3000, 500, batch=1, head_dim=head_dim))


@pytest.mark.parametrize("heads", [32, 40])
def test_norms_across_many_heads(heads):
    norms = dict.fromkeys("qk", RMS._replace(across_heads=True))
    assert_rule(
        Problem(heads, 128, 300, 300, norms=norms, ropes=dict.fromkeys("qk", RandomRope(interleaved=heads == 40)))
    )


@pytest.mark.parametrize("head_dim", MAX_KEYS)
def test_the_two_families_agree_where_the_route_changes(head_dim):
    limit = MAX_KEYS[head_dim]
    problem = qk_norm(4, (300, 500, 9), (limit, limit, 7), head_dim=head_dim, group=2, options={"causal": True})
    tensors, packing = problem.tensors("cuda"), problem.packing("cuda")
    runs = []
    for stated, family in ((limit, "resident"), (limit + 1, "streaming")):
        with recording() as plans:
            runs.append(problem.run(flashnorm, tensors, (*packing[:3], stated)))
        assert [plan.route.name for plan in plans] == [family] * 2
    assert_as_close_as_the_plain_chain(problem, tensors, *runs)


def test_without_a_norm_it_matches_flash_attn():
    from flash_attn.cute import flash_attn_func  # noqa: PLC0415

    problem = Problem(8, 128, 1000, 1000, group=4, options={"causal": True})
    tensors = problem.tensors("cuda")
    theirs = mock.Mock(flashnorm_attn_func=lambda *inputs, **options: flash_attn_func(*inputs, **options)[0])
    assert_as_close_as_the_plain_chain(problem, tensors, problem.run(flashnorm, tensors), problem.run(theirs, tensors))


@pytest.mark.parametrize("mask", [{}, {"causal": True}, {"window_size": (700, 200)}], ids=str)
def test_twenty_runs_agree_to_the_bit_on_a_full_gpu(mask):
    problem = qk_norm(8, 3000, 3000, batch=4, group=2, options={"deterministic": True, **mask})
    tensors = problem.tensors("cuda")
    first = problem.run(flashnorm, tensors)
    for _ in range(19):
        assert_identical(problem.run(flashnorm, tensors), first)


def test_the_rows_after_a_sequence_change_none_of_its_bits():
    problem = Problem(2, 64, (5,), (900,), tail=11, dtype=torch.float16, options={"deterministic": True})
    tensors = problem.tensors("cuda")
    expected = problem.run(flashnorm, tensors)
    tensors["q"][5:] *= 100
    assert_identical(problem.run(flashnorm, tensors), expected)


@pytest.mark.parametrize("sinks", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(3, 5001), (3, 20_001), (40, 3000), (600, 600)])
def test_keys_and_values_with_large_means(queries, keys, sinks):
    problem = Problem(12, 128, queries, keys, batch=1, group=3, sinks=sinks, options={"causal": True})
    for seed in range(4):
        assert_rule(problem, with_offset_keys_and_values(problem, "cuda", seed))


@pytest.mark.parametrize("keys", [20_001, 200_001])
def test_over_very_many_such_keys_dq_is_far_closer_than_flash_attns(keys):
    from flash_attn.cute import flash_attn_func  # noqa: PLC0415

    problem = Problem(12, 128, 3, keys, batch=1, group=3, sinks=True, options={"causal": True})
    tensors = with_offset_keys_and_values(problem, "cuda")
    q, k, v, sinks, upstream = (tensors[name] for name in ("q", "k", "v", "sinks", "upstream"))
    ours = problem.run(flashnorm, tensors)["dq"]
    exact = problem.run(flashnorm.reference, {name: x.double() for name, x in tensors.items()})["dq"]
    out = flash_attn_func(q.requires_grad_(), k, v, causal=True, learnable_sink=sinks.bfloat16())[0]
    errors = [accuracy.Error.of(dq, exact).whole for dq in (ours, *torch.autograd.grad(out, q, upstream))]
    assert 10 * errors[0] < errors[1]


def test_an_empty_rows_lse_gradient_reaches_nothing():
    assert_an_empty_rows_lse_gradient_reaches_nothing(lambda problem, tensors: problem.run(flashnorm, tensors), "cuda")


def test_memory_is_linear_in_the_length_up_to_64k():
    def peak(length):
        problem = qk_norm(4, length, length, batch=1, group=2, options={"causal": True})
        tensors, results = problem.tensors("cuda"), {}
        used = timing.peak_bytes(lambda: results.update(problem.run(flashnorm, tensors)))
        assert all(x.isfinite().all() for x in results.values())
        return used

    assert peak(65536) <= 8 * peak(8192)


@pytest.mark.parametrize("seed", range(24))
def test_random_options_and_shapes(seed):
    problem, draw = random_problem(seed, streaming=True), random.Random(seed)
    for most_queries in (100, 900):
        batch = draw.choice([2, 7, 30])
        if problem.queries == ():
            queries, keys = (tuple(draw.randint(0, most) for _ in range(batch)) for most in (most_queries, 900))
            queries, keys = (*queries, most_queries), (*keys, 300)
        else:
            queries, keys = draw.randint(20, most_queries), draw.randint(257, 900)
        shaped = replace(problem, batch=batch, queries=queries, keys=keys, tail=draw.choice([0, 70]))
        window = (draw.choice([None, None, 160]), draw.choice([None, None, 20]))
        assert_rule(with_options(shaped, causal=draw.random() < 0.3, window_size=window))
