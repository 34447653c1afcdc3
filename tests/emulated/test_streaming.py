"""The streaming kernels, forward and backward."""

import random
from dataclasses import replace

import pytest
import torch

import flashnorm
from flashnorm.attention import streaming_grid as plan
from flashnorm.attention import streaming_plan
from flashnorm.verify import accuracy
from flashnorm.verify.problems import Problem, RandomNorm, everywhere, qk_norm
from tests.emulated.common import emulated_verdicts, run_emulated
from tests.emulator.launches import emulated_gpu
from tests.emulator.machine import Settings
from tests.support.problems import (
    AFFINE_LAYER,
    OPTIONS,
    RESIDUALS,
    SPLIT_KEYS,
    assert_an_empty_rows_lse_gradient_reaches_nothing,
    assert_identical,
    assert_passed,
    each,
    random_problem,
    random_problem_of_any_size,
    with_offset_keys_and_values,
    with_options,
)
from tests.support.stand_in import without_extended_kernels

pytestmark = [pytest.mark.emulated, pytest.mark.usefixtures("architecture")]

RMS, BY_HEAD = RandomNorm("rms", weight=True), AFFINE_LAYER._replace(shape_with_heads=True)
LLM = qk_norm(2, 300, 300, batch=1, group=2, options={"causal": True})
POOLING = Problem(2, 96, (50, 0, 9), (140, 9, 0), tail=3, norms=everywhere(BY_HEAD), options=RESIDUALS)
PACKED = Problem(1, 64, (250, 30, 5), (260, 9, 140), tail=3, dtype=torch.float16, options={"window_size": (100, 20)})
GDPA = Problem(1, 256, 70, 100, batch=1, norms={"q": RMS, "out": RMS}, options={"activation": "gelu_tanh", **RESIDUALS})
BARE = Problem(1, 128, 140, 400, batch=1)


@pytest.fixture(autouse=True)
def streaming(architecture):
    with without_extended_kernels():
        yield


def fitted(problem, architecture):
    """To a head size and a length that Blackwell's streaming kernels take."""
    if architecture == "sm_90a" or problem.head_dim in (64, 128):
        return problem
    return replace(problem, head_dim=128, keys=problem.keys + 100 if isinstance(problem.keys, int) else problem.keys)


@each({"llm": LLM, "pooling": POOLING, "packed": PACKED, "gdpa": GDPA})
def test_the_rule_holds_and_the_deterministic_mode_gives_the_same_bits_in_any_order(problem, architecture):
    problem = fitted(problem, architecture)
    tensors = problem.tensors("cpu")
    results, launched = run_emulated(problem, Settings(0, sms=2))
    assert {"StreamingForward", "BackwardPreprocess", "StreamingBackward", "NormBackward"} <= set(launched)
    assert ("NormForward" in launched) == (problem is LLM)
    assert_identical(run_emulated(problem, Settings(1, sms=2))[0], results)
    with emulated_gpu(Settings(2, sms=3)):
        unordered = problem.run(flashnorm, tensors)
    assert_passed(accuracy.judge(problem, tensors, results, unordered))


@pytest.mark.parametrize("name", [*OPTIONS, *SPLIT_KEYS])
def test_head_sizes_and_options(name, architecture):
    problem = (OPTIONS | SPLIT_KEYS)[name]
    if architecture == "sm_100a" and max(problem.head_sizes) > 128:
        pytest.skip("Blackwell's streaming kernels end at head size 128")
    tensors = problem.tensors("cpu")
    results, launched = run_emulated(problem, Settings(1, sms=12 if name in SPLIT_KEYS else 2), tensors)
    assert ("CombineSplits" in launched) == (name in SPLIT_KEYS)
    assert_passed(accuracy.judge(problem, tensors, results))


def test_keys_and_values_with_large_means():
    problem = Problem(3, 64, 3, 2100, batch=1, group=3, sinks=True)
    tensors = with_offset_keys_and_values(problem, "cpu")
    assert_passed(accuracy.judge(problem, tensors, run_emulated(problem, Settings(0, sms=12), tensors)[0]))


@pytest.mark.sweep
@pytest.mark.parametrize(("keys", "sms", "dtype"), [(2100, 12, torch.bfloat16), (900, 2, torch.float16)])
def test_a_second_byte_of_remainders_takes_their_error_out_of_dq(keys, sms, dtype, monkeypatch):
    problem = Problem(1, 64, 3, keys, batch=1, sinks=True, dtype=dtype)
    tensors, errors = with_offset_keys_and_values(problem, "cpu"), []
    for count in (1, 2):
        monkeypatch.setattr(streaming_plan, "_levels", lambda call, count=count: streaming_plan.LEVELS[:count])
        dq = run_emulated(problem, Settings(0, sms=sms), tensors)[0]["dq"]
        errors.append(accuracy.judge(problem, tensors, {"dq": dq})[0].ours.whole)
    assert errors[1] < errors[0] / 2


@pytest.mark.parametrize("architecture", ["sm_90a"], indirect=True)
def test_an_empty_rows_lse_gradient_reaches_nothing():
    assert_an_empty_rows_lse_gradient_reaches_nothing(lambda *given: run_emulated(given[0], tensors=given[1])[0], "cpu")


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.sweep) for seed in (1, 2))])
def test_the_deterministic_backward_ends_in_whatever_order_its_ctas_start(seed):
    problem = Problem(1, 64, 130, 400, batch=1)
    usual = run_emulated(problem, Settings(0, sms=2))[0]
    assert_identical(run_emulated(problem, Settings(seed, sms=2, held=1, any_order=True))[0], usual)


def test_the_last_wave_splits_its_queries(monkeypatch, architecture):
    if architecture != "sm_90a":
        pytest.skip("only Hopper's backward splits")
    monkeypatch.setattr(plan, "_HANDOVER", 0)
    assert plan.split_last_wave(4, 1, 3, sms=3) == (3, 3)
    assert_passed(emulated_verdicts(qk_norm(1, 240, 400, batch=1), Settings(2, sms=3)))


@pytest.mark.parametrize("trouble", ["rising scores", "huge scores", "a negative scale"])
def test_softmax_moves_its_peak_when_it_must(trouble):
    problem = with_options(BARE, softmax_scale=-0.1) if trouble == "a negative scale" else BARE
    tensors = problem.tensors("cpu")
    if trouble == "rising scores":
        tensors["q"][..., 0], tensors["k"][..., 0] = 11, 0.03 * torch.arange(400)[:, None]
    elif trouble == "huge scores":
        tensors["q"][:, ::5, :, 0], tensors["k"][:, 150::7, :, 0] = 1e4, 1e4
    assert_passed(accuracy.judge(problem, tensors, run_emulated(problem, Settings(3), tensors)[0]))


def test_nan_in_one_sequence_and_in_the_tail_reaches_no_other():
    tensors = PACKED.tensors("cpu")
    own_rows = {"q": range(250, 280), "k": range(260, 269)}
    for name, side in (("q", "q"), ("upstream", "q"), ("k", "k"), ("v", "k")):
        tensors[name][own_rows[side]] = tensors[name][-3:] = torch.nan
    results, _ = run_emulated(PACKED, Settings(4, sms=2), tensors)
    for name, side in (("out", "q"), ("dq", "q"), ("dk", "k"), ("dv", "k")):
        assert results[name].isnan().flatten(1).any(1).nonzero().flatten().tolist() == list(own_rows[side])


def test_the_rows_after_a_sequence_change_none_of_its_bits():
    problem = replace(PACKED, queries=(5,), keys=(400,), tail=11, options={})
    tensors = problem.tensors("cpu")
    expected, _ = run_emulated(problem, Settings(0), tensors)
    tensors["q"][5:] *= 100
    assert_identical(run_emulated(problem, Settings(0), tensors)[0], expected)


@pytest.mark.parametrize("boundaries", [[9, -5, 2**31 - 1, 100], [0, 280, 10, 270]], ids=str)
def test_nonsense_boundaries_neither_hang_nor_leave_the_tensors(boundaries):
    tensors, cu_seqlens = PACKED.tensors("cpu"), torch.tensor(boundaries, dtype=torch.int32)
    run_emulated(PACKED, Settings(5, sms=2), tensors, (cu_seqlens, cu_seqlens, 1, 999))
    assert_identical(tensors, PACKED.tensors("cpu"))


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(24))
def test_random_options_and_shapes(seed, architecture):
    problem, draw = random_problem(seed, streaming=True), random.Random(seed)
    queries, keys = (draw.randint(1, 300), draw.randint(0, 40)), (draw.randint(257, 330), draw.randint(0, 40))
    queries, keys = (queries, keys) if problem.queries == () else (queries[0] + 8, keys[0])
    heads = min(problem.heads, max(problem.group, 2))
    problem = replace(problem, heads=heads, batch=1, queries=queries, keys=keys, tail=draw.choice([0, 9]))
    problem = fitted(problem, architecture)
    if problem.ropes and problem.options["activation"] in ("relu", "leaky_relu", "hardswish"):
        # At this size, one score that rounds across a kink would decide the rule.
        problem = with_options(problem, activation="silu")
    window = (draw.choice([None, None, 60]), draw.choice([None, None, 0, 20]))
    assert_passed(emulated_verdicts(with_options(problem, window_size=window), Settings(seed, sms=3)))


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(12))
def test_random_head_sizes(seed, architecture):
    problem = random_problem_of_any_size(seed, 256 if architecture == "sm_90a" else 128)
    queries, keys = ((150, 30), (270, 25)) if problem.queries == () else (150, 270)
    if problem.options["activation"] in ("relu", "leaky_relu", "hardswish"):
        problem = with_options(problem, activation="silu")
    # With few sinks, chance would decide the rule for their gradient.
    heads = 16 if problem.sinks else min(problem.heads, max(problem.group, 2))
    problem = replace(problem, heads=heads, batch=1, queries=queries, keys=keys)
    assert_passed(emulated_verdicts(problem, Settings(seed, sms=3)))
