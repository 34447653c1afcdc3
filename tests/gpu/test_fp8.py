"""The GEMMs in FP8. Unlike the emulator, the tensor cores sum them with fewer bits than fp32 has."""

from dataclasses import replace

import pytest
import torch

import flashnorm
from flashnorm.runtime import gpu
from flashnorm.runtime.plan import recording
from flashnorm.verify import accuracy
from flashnorm.verify.block_problems import LossProblem, MlpProblem
from flashnorm.verify.checks import FP8_CHECKS
from tests.gpu import test_linear_pytorch as under_pytorch
from tests.support import fp8_problems
from tests.support.fp8_problems import FP8, RMS, TROUBLES, troubled
from tests.support.linear_problems import routed
from tests.support.models import batch, build, with_lora
from tests.support.problems import assert_identical, assert_passed, each
from tests.support.stand_in import kernels_in

LARGE = {
    "deep": MlpProblem(1000, 256, 28672, RMS, fp8=True),
    "chunks": LossProblem(9001, 512, 50257, RMS, fp8="backward"),
}


@pytest.fixture(autouse=True)
def forced(fused_on_gpu):
    if gpu.generation(0) != "sm90":
        pytest.skip("only Hopper has the FP8 kernels")
    with routed(fused=True):
        yield


@each(FP8 | FP8_CHECKS | LARGE)
def test_the_rule_holds(problem):
    with recording() as plans:
        assert_passed(accuracy.check(problem, problem.tensors("cuda")))
    assert "Quantise" in kernels_in(plans)


@pytest.mark.parametrize("trouble", TROUBLES)
@pytest.mark.parametrize("name", ["swiglu", "swiglu-kept"])
def test_hard_values(trouble, name):
    assert_passed(accuracy.check(*troubled(trouble, "cuda", name)))


def test_a_long_sum_of_terms_with_a_mean_does_not_shrink():
    problem = replace(FP8["qkv"], rows=65536)
    tensors = problem.tensors("cuda")
    assert_passed(accuracy.check(problem, {name: x + 3 * name.endswith("upstream") for name, x in tensors.items()}))


@pytest.mark.parametrize("name", ["swiglu-kept", "gelu-kept"])
def test_each_gradient_alone_agrees(name):
    fp8_problems.assert_each_gradient_alone_agrees(lambda problem, x: problem.run(flashnorm, x), "cuda", name)


def test_an_overflow_reaches_the_gradients():
    fp8_problems.assert_an_overflow_reaches_the_gradients(lambda problem, x: problem.run(flashnorm, x), "cuda")


def test_blocks_may_differ_by_any_factor():
    fp8_problems.assert_blocks_may_differ_by_any_factor(lambda problem, x: problem.run(flashnorm, x), "cuda")


def test_rare_words_keep_their_gradients():
    fp8_problems.assert_rare_words_keep_their_gradients(lambda problem, x: problem.run(flashnorm, x), "cuda")


def test_a_call_keeps_no_state_and_can_be_captured():
    problem = replace(FP8["swiglu"], rows=5000)
    first = problem.run(flashnorm, tensors := problem.tensors("cuda"))
    problem.run(flashnorm, {name: 1e3 * x for name, x in tensors.items()})
    assert_identical(problem.run(flashnorm, tensors), first)
    under_pytorch.test_cuda_graph_replay_with_new_values(problem)


def test_kept_operands_under_checkpointing_and_a_second_backward():
    under_pytorch.test_checkpointing(FP8["swiglu-kept"], reentrant=False)
    under_pytorch.test_retain_graph(FP8["swiglu-kept"])


@pytest.mark.parametrize(("fp8", "lora"), [("backward", False), (True, False), (True, True)])
def test_a_patched_model(fp8, lora):
    model = build("Qwen3", head_dim=64, window=70)
    model = flashnorm.patch((with_lora(model, r=8) if lora else model).to("cuda", torch.bfloat16), fp8=fp8)
    report = flashnorm.check(model, **batch("Qwen3", tokens=300, device="cuda"))
    assert report and "in FP8" in str(report), str(report)
