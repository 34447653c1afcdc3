"""Dropout, biases and ALiBi, in the attention kernels of both families."""

from dataclasses import replace

import pytest
import torch

import flashnorm
from flashnorm.attention import streaming_grid
from flashnorm.verify import accuracy
from tests.emulated.common import emulated_verdicts, run_emulated
from tests.emulator.launches import emulated_gpu
from tests.emulator.machine import Settings
from tests.support.problems import assert_identical, assert_passed, random_problem, with_options, with_score_changes
from tests.support.score_problems import (
    GROUPED,
    RESIDENT,
    STREAMING,
    assert_dropout_follows_the_default_generator,
    each_hard_input,
)

pytestmark = [pytest.mark.emulated, pytest.mark.usefixtures("architecture")]


@pytest.mark.parametrize("name", RESIDENT)
def test_the_rule_holds_in_the_resident_kernels(name):
    problem = RESIDENT[name]
    results, launched = run_emulated(problem, Settings(1, sms=2), tensors := problem.tensors("cpu"))
    assert {"ResidentForward", "ResidentBackward"} <= set(launched)
    assert_passed(accuracy.judge(problem, tensors, results))


@pytest.mark.parametrize("name", STREAMING)
def test_the_rule_holds_in_the_streaming_kernels(name, architecture):
    problem = STREAMING[name]
    if architecture == "sm_100a" and problem.head_dim > 128:
        pytest.skip("Blackwell's streaming kernels end at head size 128")
    results, launched = run_emulated(
        problem, Settings(1, sms=12 if "split" in name else 2), tensors := problem.tensors("cpu")
    )
    assert {"StreamingForward", "StreamingBackward"} <= set(launched)
    assert ("CombineSplits" in launched, "BiasGradient" in launched) == ("split" in name, "attn_bias" in tensors)
    assert_passed(accuracy.judge(problem, tensors, results))


@each_hard_input
def test_hard_inputs(hard_input):
    hard_input(lambda problem, *given: run_emulated(problem, Settings(2, sms=2), *given)[0], "cpu")


def test_dropout_follows_the_default_generator():
    with emulated_gpu():
        assert_dropout_follows_the_default_generator("cpu")


@pytest.mark.parametrize("name", ["blocks", "blocks-packed", "padding", "queries", "swin"])
def test_the_deterministic_mode_gives_the_same_bits_in_any_order(name):
    problem = with_options(STREAMING[name], window_size=(200, None))
    first, second = [run_emulated(problem, Settings(seed, sms=6, held=seed, any_order=True))[0] for seed in (0, 4)]
    assert_identical(first, second)
    with emulated_gpu(Settings(3, sms=3)):
        unordered = problem.run(flashnorm, tensors := problem.tensors("cpu"))
    assert_passed(accuracy.judge(problem, tensors, first, unordered))


@pytest.mark.parametrize("boundaries", [[-5, 2**31 - 1, 100], [0, 430, 10], [0, 9, 700]], ids=str)
def test_nonsense_boundaries_neither_hang_nor_leave_the_tensors(boundaries):
    problem, cu_seqlens = STREAMING["blocks-packed"], torch.tensor(boundaries, dtype=torch.int32)
    tensors = problem.tensors("cpu")
    run_emulated(problem, Settings(5, sms=2), tensors, (cu_seqlens, cu_seqlens, *problem.packing("cpu")[2:]))
    assert_identical(tensors, problem.tensors("cpu"))


@pytest.mark.parametrize("seed", range(16))
def test_random_options(seed, architecture):
    problem = random_problem(seed, streaming=seed % 2 == 0)
    problem = replace(problem, head_dim=min(problem.head_dim, 256 if architecture == "sm_90a" else 128), batch=2)
    queries, keys = (
        ((70, 30), (90 if seed % 2 else 270, 25)) if problem.queries == () else (70, 90 if seed % 2 else 270)
    )
    problem = replace(problem, heads=min(problem.heads, max(problem.group, 2)), queries=queries, keys=keys)
    if problem.options["activation"] in ("relu", "leaky_relu", "hardswish"):
        # At this size, one score that rounds across a kink would decide the rule.
        problem = with_options(problem, activation="silu")
    assert_passed(emulated_verdicts(with_score_changes(problem, seed), Settings(seed, sms=3)))


@pytest.mark.parametrize("heads", [1, 2, 4])
def test_a_cta_takes_heads_whose_biases_differ(heads, monkeypatch):
    monkeypatch.setattr(streaming_grid, "heads_per_cta", lambda *_, **__: heads)
    results, launched = run_emulated(GROUPED, Settings(heads, sms=3, any_order=True), tensors := GROUPED.tensors("cpu"))
    assert ("SumKeyParts" in launched) == (heads < 4)
    assert_passed(accuracy.judge(GROUPED, tensors, results))
