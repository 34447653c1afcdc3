"""The GEMM kernels, forward and backward."""

from dataclasses import replace

import pytest
import torch

import flashnorm
from flashnorm.gemm import heuristics as plan
from flashnorm.gemm.kernels.config import Tiling
from flashnorm.verify import accuracy
from flashnorm.verify.checks import LINEAR_CHECKS
from flashnorm.verify.linear_problems import LinearProblem
from flashnorm.verify.problems import Forward
from tests.emulated.common import emulated_verdicts, run_emulated
from tests.emulator.launches import emulated_gpu
from tests.emulator.machine import Settings
from tests.support.linear_problems import (
    LAYER,
    LINEAR_FAMILIES,
    RMS,
    TROUBLES,
    each_linear,
    random_linear_problem,
    routed,
    troubled,
)
from tests.support.problems import AFFINE_LAYER, assert_identical, assert_passed

pytestmark = [pytest.mark.emulated, pytest.mark.usefixtures("architecture")]

KERNELS = {
    "norm_linear": {"FoldWeight", "PreNorm", "NormGradient"},
    "linear_norm": {"PostNorm", "NormBackward"},
    "linear_norm_linear": {"PostNorm", "NormGradient"},
}


def on_few_sms(problem, seed):
    """So few that a CTA has several tiles."""
    return Settings(seed, sms=16 if problem.norm_width > 768 else 6)


@pytest.fixture(autouse=True)
def fused():
    with routed(fused=True):
        yield


@each_linear
def test_the_rule_holds_with_the_same_bits_in_any_order(problem):
    problem = replace(problem, rows=650)
    results, launched = run_emulated(problem, on_few_sms(problem, 0))
    sums_bias = {"Linear"} if problem.bias and problem.function != "norm_linear" else set()
    assert set(launched) - {"SumParameterGradients"} == KERNELS[problem.function] | sums_bias
    assert_passed(accuracy.judge(problem, problem.tensors("cpu"), results))
    assert_identical(run_emulated(problem, on_few_sms(problem, 1))[0], results)


@pytest.mark.parametrize("family", ["rms-shared", "regrouped-affine", "post"])
def test_the_same_bits_while_another_kernel_holds_most_sms(family):
    """One team runs at a time, beside part of the next."""
    problem = replace(LINEAR_FAMILIES[family], rows=650)
    settings = on_few_sms(problem, 0)
    held = settings._replace(held=settings.sms // 2 - 1)
    assert_identical(run_emulated(problem, held)[0], run_emulated(problem, settings)[0])


ORDERS = {
    "no team fits": Settings(0, sms=8, held=7, any_order=True),
    "one team fits": Settings(1, sms=8, held=3, any_order=True),
    **{f"hasty {seed}": Settings(seed, sms=8, held=seed % 4, any_order=True, haste=0.5) for seed in range(2, 8)},
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("width", [384, 1024])
def test_the_same_bits_although_a_team_never_runs_together(width, order):
    """The wider rows take clusters. The clock runs so fast in the hasty orders that any team may give up."""
    problem = LinearProblem("linear_norm_linear", 900 if width == 384 else 600, 64, (width, 64), AFFINE_LAYER)
    settings = ORDERS[order]._replace(sms=8 * (1 + 3 * (width > 384)))
    settings = settings._replace(held=settings.held * settings.sms // 8)
    usual = run_emulated(problem, Settings(0, settings.sms))[0]
    assert_identical(run_emulated(problem, settings)[0], usual)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(1, 6))])
def test_a_team_with_more_cells_than_its_rings_hold(seed):
    """With one step in a tile, a CTA can be several cells ahead of its team's leader."""
    problem = LinearProblem("linear_norm", 128 * 2 * 35, 64, (64,), RMS)
    tensors = problem.tensors("cpu")
    with emulated_gpu(Settings(seed, sms=2)):
        (out,) = problem.call(flashnorm, tensors)
    assert_passed(accuracy.judge(problem, tensors, {"out0": out}))


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(2, 10))])
def test_no_cell_is_lost_when_only_some_teams_get_a_second(seed):
    problem = Forward(LinearProblem("linear_norm", 650, 16, (1024,), RMS))
    assert_passed(emulated_verdicts(problem, Settings(seed, sms=16, any_order=seed % 2 == 0)))


@pytest.mark.parametrize("trouble", TROUBLES)
@pytest.mark.parametrize(
    "family", [name if name == "layer-pre" else pytest.param(name, marks=pytest.mark.sweep) for name in LINEAR_FAMILIES]
)
def test_hard_values(family, trouble):
    problem = replace(LINEAR_FAMILIES[family], rows=100)
    tensors = troubled(problem, trouble, "cpu")
    results, _ = run_emulated(problem, on_few_sms(problem, 2), tensors)
    assert_passed(accuracy.judge(problem, tensors, results))


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(16))
def test_random_options_and_shapes(seed):
    assert_passed(emulated_verdicts(random_linear_problem(seed, most=700), Settings(seed, sms=6)))


def test_views_as_inputs_and_a_result_changed_in_place():
    def results(library, dtype):
        torch.manual_seed(0)
        leaves = [torch.randn(shape).bfloat16().to(dtype).requires_grad_() for shape in ((1, 64), (72, 64), (64, 8))]
        x, first, second = leaves
        outputs = library.norm_linear(x.expand(2, 5, 64), [first, second.T], norm=flashnorm.Norm("rms"))
        out = torch.cat([output.mul_(2) for output in outputs], -1)
        return out.detach(), *torch.autograd.grad(out, leaves, torch.randn(out.shape).bfloat16().to(dtype))

    with emulated_gpu():
        ours = results(flashnorm, torch.bfloat16)
    plain, exact = (results(flashnorm.reference, dtype) for dtype in (torch.bfloat16, torch.float64))
    errors = ([accuracy.Error.of(x, truth) for x in pair] for *pair, truth in zip(ours, plain, exact, strict=True))
    assert_passed([accuracy.Verdict(name, *pair) for name, pair in zip(("out", "dx", "dw", "dv"), errors, strict=True)])


@pytest.mark.sweep
@pytest.mark.parametrize("spans_row", [False, True])
@pytest.mark.parametrize("cluster", [1, 2, 4])
def test_every_kind_of_cluster(cluster, spans_row, monkeypatch):
    tiling = Tiling(64, cluster, spans_row, prefetches=False, paired=False)
    monkeypatch.setattr(plan, "post_norm_tiling", lambda *_: tiling)
    monkeypatch.setattr(plan, "table_tiling", lambda *_: tiling._replace(spans_row=False))
    problem = LinearProblem("norm_linear", 1300, 64 * cluster if spans_row else 128, (448,), RMS)
    for seed in range(3):
        assert_passed(emulated_verdicts(problem, Settings(seed, sms=16)))


@pytest.mark.sweep
@pytest.mark.parametrize("architecture", ["sm_100a"], indirect=True)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("columns", [128, 192, 256])
def test_every_width_of_a_pair(columns, transposed, monkeypatch):
    """With an odd number of tiles, so that one CTA of the last pair has no rows."""
    tiling = Tiling(columns, 2, spans_row=False, prefetches=False, paired=True)
    monkeypatch.setattr(plan, "post_norm_tiling", lambda *_: tiling)
    monkeypatch.setattr(plan, "table_tiling", lambda *_: tiling)
    problem = LinearProblem("norm_linear", 600, 328, (456,), RMS if transposed else LAYER, transposed=transposed)
    for seed in range(3):
        assert_passed(emulated_verdicts(problem, Settings(seed, sms=8)))


@pytest.mark.sweep
def test_the_ends_of_residual_branches():
    assert_passed(emulated_verdicts(replace(LINEAR_CHECKS["branches"], rows=300), Settings(1, sms=6)))
