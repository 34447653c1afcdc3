"""A GEMM that rounds its own fp32 operands gives the bits that it would after a pass."""

from dataclasses import replace

import pytest
import torch

import flashnorm
from flashnorm.runtime import operator
from flashnorm.runtime.plan import recording
from flashnorm.verify import accuracy
from flashnorm.verify.block_problems import LayerProblem
from tests.linear_problems import RMS, routed
from tests.problems import assert_identical, assert_rule, each
from tests.rounding_problems import ODD_LAYOUTS, ROUNDED, rounding, with_odd_layout
from tests.stand_in import kernels_in

QWEN3 = LayerProblem(8192, 1024, 3072, RMS, autocast=True)


@pytest.fixture(autouse=True)
def fused():
    with routed(fused=True):
        yield


def run(problem, tensors, *, inside):
    """The results, and whether a pass has rounded anything."""
    operator.forget_plans()
    with rounding(inside=inside), recording() as plans, accuracy.poisoned_allocations():
        results = problem.run(flashnorm, tensors)
    return results, "Convert" in kernels_in(plans)


@each(ROUNDED)
def test_the_rule_holds(problem):
    assert_rule(problem)


@each({name: x for name, x in ROUNDED.items() if "projected" not in name} | {"qwen3": QWEN3})
def test_the_bits_are_the_same(problem):
    for rows in (1, 129, 20_001):
        tensors = replace(problem, rows=rows).tensors("cuda")
        (results, passes), (expected, needed) = (run(problem, tensors, inside=x) for x in (True, False))
        assert needed and not passes
        assert_identical(results, expected)


@pytest.mark.parametrize("layout", ODD_LAYOUTS)
def test_any_layout(layout):
    problem = ROUNDED["mlp"]
    tensors = with_odd_layout(problem, layout, "cuda")
    expected = run(problem, tensors, inside=False)[0]
    assert_identical(run(problem, tensors, inside=True)[0], expected)
    with torch.no_grad():
        assert torch.equal(problem.call(flashnorm, tensors)[0], expected["out0"])


def test_no_step_reads_what_the_last_one_rounded():
    """Two sets of values take turns in the same memory."""
    sets = [QWEN3.tensors("cuda", seed) for seed in (0, 1)]
    expected = [run(QWEN3, tensors, inside=False)[0] for tensors in sets]
    operator.forget_plans()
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
