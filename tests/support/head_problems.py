"""Problems and properties of the head's per-token results, for the emulator and the GPU.

`running()` is a context in which flashnorm's calls take the kernels.
"""

import random
from dataclasses import dataclass, replace
from unittest import mock

import torch
import torch.nn.functional as F

import flashnorm
from flashnorm import reference
from flashnorm.functional import counted_rows
from flashnorm.integrations import parts
from flashnorm.integrations.notes import Notes
from flashnorm.loss import chunks
from flashnorm.runtime.plan import recording
from flashnorm.verify import accuracy
from flashnorm.verify.block_problems import LossProblem
from tests.support.block_problems import troubled_loss
from tests.support.linear_problems import FP16, RMS
from tests.support.problems import assert_passed

ALL, METRICS = ("logprobs", "entropy", "lse"), ("entropy", "lse", "is_top1")


def of(*outputs, **options):
    return {"options": {"outputs": outputs, **options}}


@dataclass(frozen=True)
class FrontEndProblem(LossProblem):
    """As `patch` calls the head: with a scale before the softcap, any adapter, and perhaps expecting a sum."""

    rank: int = 0
    scale: float = 1.0
    expects_sum: bool = False

    def tensors(self, device, seed=0):
        tensors, sampler = super().tensors(device, seed), self.start(device, seed + 1)[0]
        if self.rank:
            tensors["down"] = sampler.normal((self.rank, self.width), 0.0, self.width**-0.5, torch.float32)
            tensors["up"] = sampler.normal((self.inner, self.rank), 0.0, 0.3, torch.float32)
        return tensors

    def results(self, library, tensors):
        x, weight, target = tensors["x"], tensors["weight_frozen" if self.frozen else "weight"], tensors["target"]
        options, adapters = dict(self.options), ((tensors["down"], tensors["up"], 1.5, 0.0),) if self.rank else ()
        if library is not reference:
            given = x, (weight, tensors.get("bias"), False, adapters), target, self.scale, options.pop("softcap", 0.0)
            found = parts.logprobs(Notes((), on_gpu=False), *given, expects_sum=self.expects_sum, **options)
            return flashnorm.TokenResults(*found)
        logits = F.linear(x, weight, tensors.get("bias"))
        for down, up, factor, _ in adapters:
            logits = logits + F.linear(F.linear(x, down.to(x.dtype)) * factor, up.to(x.dtype))
        identity = torch.eye(self.inner, dtype=x.dtype, device=x.device)
        return reference.norm_linear_logprobs(logits * self.scale, identity, target, norm=None, **options)


HEADS = {
    "trained": LossProblem(300, 72, 520, RMS, metrics=METRICS, **of("logprobs", temperature=0.7)),
    "frozen": LossProblem(300, 72, 520, None, frozen=True, metrics=METRICS, **of("logprobs", temperature=0.7)),
    "mean": LossProblem(300, 72, 520, None, autocast=True, metrics=METRICS, **of("logprobs", reduction="mean")),
    "all": LossProblem(140, 64, 777, None, bias=True, **of(*ALL, softcap=5.0, temperature=1.3)),
    "z-loss": LossProblem(140, 64, 2051, None, frozen=True, **of("logprobs", "lse", reduction="sum")),
    "entropy-fp16": LossProblem(140, 72, 333, None, FP16, transposed=True, **of("entropy")),
    "cold-fp16": LossProblem(140, 72, 333, None, FP16, frozen=True, **of("logprobs", temperature=0.1)),
    "odd-width": LossProblem(40, 77, 520, RMS, bias=True, autocast=True, **of("logprobs", reduction="mean")),
    "padded-width": LossProblem(300, 77, 520, None, **of("logprobs")),
    "two-words": LossProblem(140, 64, 2, None, bias=True, **of(*ALL)),
    "adapter": FrontEndProblem(300, 72, 520, None, frozen=True, rank=4, **of("logprobs", reduction="sum")),
    "adapter-scaled": FrontEndProblem(
        140, 72, 523, None, bias=True, rank=16, scale=0.25, **of("logprobs", softcap=3.0)
    ),
}
THREADS_OF_A_ROW = 1, 8, 32, 256, 1024, 8192
_PLAIN = LossProblem(40, 72, 1000, None, **of(*ALL))
_HARD = replace(_PLAIN, rows=3)


def assert_rule_in(running, problem, tensors):
    with running(), accuracy.poisoned_allocations():
        results = problem.run(flashnorm, tensors)
    assert_passed(accuracy.judge(problem, tensors, results))


def assert_hard_logits(running, device, trouble, common_targets):
    problem = replace(_PLAIN, **of(*ALL, temperature=0.7))
    assert_rule_in(running, problem, troubled_loss(problem, trouble, device, common_targets))


def assert_any_threads_may_share_a_row(running, device, threads):
    """In the largest cluster, the last CTAs have no words, and the best word ties across the first ones."""
    words = 2 * threads + 43
    problem = LossProblem(3, 16, words, None, bias=True, **of(*ALL, temperature=0.7))
    tensors = problem.tensors(device)
    x, weight = tensors["x"], torch.zeros_like(tensors["weight"])
    weight[[1, words - 2]] = x[0]
    target = torch.tensor([1, words - 2, 0], device=device)
    with mock.patch.object(chunks, "_threads_of_a_row", lambda build, call: threads):
        assert_rule_in(running, problem, tensors | {"target": target})
        for trouble in ("huge logits", "masked words"):
            assert_rule_in(running, _HARD, troubled_loss(_HARD, trouble, device, common_targets=False))
        with running():
            found = flashnorm.norm_linear_logprobs(x[[0, 0, 0]], weight, target, norm=None, outputs=["is_top1"])
    assert found.is_top1.tolist() == [True, False, False]


def assert_top1_is_an_argmax(running, device, softcap):
    """The logits are small whole numbers, and many tie: before the target, after it, and far away."""
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randint(-1, 2, (rows, 8), generator=generator) for rows in (48, 1000))
    logits = x @ weight.T
    first, last = logits.argmax(-1), 999 - logits.flip(-1).argmax(-1)
    target = torch.stack([first, last, last % 100], -1)[torch.arange(48), torch.arange(48) // 16]
    target[5] = -100
    given = [tensor.to(device) for tensor in (x.bfloat16(), weight.bfloat16(), target)]
    with running():
        found = flashnorm.norm_linear_logprobs(*given, norm=None, softcap=softcap, outputs=["is_top1"])
    assert found[:3] == (None, None, None)
    assert torch.equal(found.is_top1.cpu(), first == target)
    assert found.is_top1[:16].sum() == 15 and (first != last)[16:32].sum() > 8


def assert_ignored_rows_are_zero_and_mute(running, device):
    """Whatever gradient arrives at them. The index is one that 32 bits do not hold, beside a word with its low half."""
    problem = replace(_PLAIN, **of(*ALL, ignore_index=2**32 + 999))
    tensors = problem.tensors(device)
    ignored = tensors["target"] > 999
    spoiled = {name: x.masked_fill(ignored, torch.nan) for name, x in tensors.items() if name.endswith("upstream")}
    with running():
        results = problem.run(flashnorm, tensors | spoiled)
    assert_passed(accuracy.judge(problem, tensors, results))
    assert not any(results[name][ignored].any() for name in ("out0", "out1", "out2", "dx"))


def syncing():
    return mock.patch.object(counted_rows, "FEWEST_MULTIPLY_ADDS", 0)


def rows_computed(plans):
    return {plan.request.layouts[0][1][0] for plan in plans if plan.request.operator.registered.name().count("entropy")}


def assert_ignored_rows_are_left_out(running, device, family, counted):
    problem = replace(HEADS[family], rows=700)
    tensors = problem.tensors(device)
    tensors["target"][random.Random(0).sample(range(700), 700 - counted)] = -100
    with running(), syncing(), recording() as plans:
        results = problem.run(flashnorm, tensors)
    assert rows_computed(plans) == {256}
    assert_passed(accuracy.judge(problem, tensors, results))


def assert_an_expected_sum_is_only_a_guess(running, device):
    problem = FrontEndProblem(140, 72, 520, None, expects_sum=True, **of("logprobs", temperature=0.7))
    tensors = problem.tensors(device)
    uniform = torch.where(tensors["target"] < 0, 7.0, -0.25)
    for upstream, recomputes in ((uniform, False), (tensors["out0_upstream"], True)):
        with syncing(), recording() as plans:
            assert_rule_in(running, problem, tensors | {"out0_upstream": upstream})
        assert (plans[-1].route.name != "row-wise") == recomputes


def assert_gradients_change_no_bit(running, device):
    """So that a policy's ratio to itself is exactly 1."""
    problem = HEADS["trained"]
    tensors = problem.tensors(device)
    with running():
        evaluated = problem.results(flashnorm, tensors)
        for name in ("x", "weight"):
            trained = problem.results(flashnorm, tensors | {name: tensors[name].detach().requires_grad_()})
            assert all(map(torch.equal, evaluated, trained))


def assert_most_rows_may_have_one_target(running, device, rows):
    problem = LossProblem(rows, 24, 200, None, bias=True)
    tensors = problem.tensors(device)
    tensors["target"][rows // 8 :] = 77
    with running(), accuracy.poisoned_allocations():
        results = problem.run(flashnorm, tensors)
    assert_passed(accuracy.judge(problem, tensors, results))
