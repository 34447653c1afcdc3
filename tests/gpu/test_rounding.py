"""Blocks that round fp32 weights and gradients, as under autocast."""

import pytest
import torch

import flashnorm
from flashnorm.verify.block_problems import LayerProblem
from tests.support.linear_problems import RMS, routed
from tests.support.problems import assert_identical, assert_rule, each
from tests.support.rounding_problems import ODD_LAYOUTS, ROUNDED, with_odd_layout

QWEN3 = LayerProblem(8192, 1024, 3072, RMS, autocast=True)


@pytest.fixture(autouse=True)
def fused():
    with routed(fused=True):
        yield


@each(ROUNDED)
def test_the_rule_holds(problem):
    assert_rule(problem)


@pytest.mark.parametrize("layout", ODD_LAYOUTS)
def test_any_layout(layout):
    problem = ROUNDED["mlp"]
    tensors = with_odd_layout(problem, layout, "cuda")
    assert_rule(problem, tensors)


def test_no_step_reads_what_the_last_one_rounded():
    """Two sets of values take turns in the same memory."""
    sets = [QWEN3.tensors("cuda", seed) for seed in (0, 1)]
    expected = [QWEN3.run(flashnorm, tensors) for tensors in sets]
    for number in range(100):
        assert_identical(QWEN3.run(flashnorm, sets[number % 2]), expected[number % 2])


def test_two_streams_at_once():
    tensors, streams, found = QWEN3.tensors("cuda"), [torch.cuda.Stream() for _ in range(2)], []
    expected = QWEN3.run(flashnorm, tensors)
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(100_000_000)  # so that both queues fill
    for stream in streams * 4:
        with torch.cuda.stream(stream):
            found.append(QWEN3.run(flashnorm, tensors))
    torch.cuda.synchronize()
    for results in found:
        assert_identical(results, expected)
