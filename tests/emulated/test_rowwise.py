"""The row-wise kernels, forward and backward."""

from dataclasses import replace

import pytest
import torch

import flashnorm
from flashnorm import Norm, norm_rope
from flashnorm.functional.norm_rope import joined_norm_rope
from flashnorm.runtime import trust
from flashnorm.verify import accuracy
from flashnorm.verify.linear_problems import LinearProblem
from flashnorm.verify.problems import RandomNorm
from tests.emulated.common import emulated_verdicts
from tests.emulator.launches import emulated_gpu
from tests.emulator.machine import Settings
from tests.support.problems import NORM_ROPE, OPTIONS, assert_passed, each

pytestmark = pytest.mark.emulated


@pytest.mark.sweep
@pytest.mark.parametrize("architecture", ["sm_80", "sm_86", "sm_89", "sm_100a", "sm_120"])
@each(NORM_ROPE)
def test_the_rule_holds_on_other_gpus(problem, architecture, monkeypatch):
    monkeypatch.setattr("tests.emulator.launches.ARCHITECTURE", architecture)
    assert_passed(emulated_verdicts(problem, Settings(1, sms=1)))


@each(NORM_ROPE)
def test_the_rule_holds(problem):
    assert_passed(emulated_verdicts(problem, Settings(1, sms=1)))


@pytest.mark.filterwarnings("ignore::flashnorm.FallbackWarning")
@each(
    {
        "attention": OPTIONS["sinks-lse-seqused"],
        "linear": LinearProblem("linear_norm_linear", 9, 16, (24, 8), RandomNorm("layer", True, True), residual=True),
    }
)
def test_an_a100_takes_them_for_its_norms(problem, monkeypatch):
    monkeypatch.setattr("tests.emulator.launches.ARCHITECTURE", "sm_80")
    tensors = problem.tensors("cpu")
    with emulated_gpu(Settings(1, sms=1)) as launched, flashnorm.backend("auto"):
        results = problem.run(flashnorm, tensors)
    assert set(launched) == {"NormForward", "NormBackward", "SumParameterGradients"}
    assert_passed(accuracy.judge(problem, tensors, results))


@pytest.mark.parametrize(("rows", "width"), [(3, 8), (70, 136), (1600, 12), (40, 10)])
def test_a_biass_gradient_sums_the_rows(rows, width):
    problem = LinearProblem("norm_linear", rows, 8, (width,), RandomNorm("rms"), bias=True)
    tensors = problem.tensors("cpu")
    with emulated_gpu(Settings(1, sms=1)) as launched, trust.withheld():
        results = problem.run(flashnorm, tensors)
    assert "SumParameterGradients" in launched
    assert_passed(accuracy.judge(problem, tensors, results))


def test_two_streams_are_joined_by_their_passes():
    problem = replace(NORM_ROPE["flux"], batch=2)
    tensors, results = problem.tensors("cpu"), []

    def run(join):
        x, first, second = [tensors[name].clone().requires_grad_() for name in ("q", "q_weight", "q_weight")]
        rope = problem.steps(tensors)["q_rope"]
        streams = (slice(4), Norm("rms", first)), (slice(4, None), Norm("layer", second))
        out = join([(x[:, own], norm, rope.with_tables(rope.cos[own], rope.sin[own])) for own, norm in streams])
        results.append((out, *torch.autograd.grad(out, (x, first, second), tensors["upstream"])))

    with emulated_gpu(Settings()):
        run(joined_norm_rope)
        run(lambda streams: torch.cat([norm_rope(*stream) for stream in streams], 1))
    torch.testing.assert_close(*results, rtol=0, atol=0)
