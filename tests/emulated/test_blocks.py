"""The epilogues of `norm_mlp` and of the loss, adapters and fp32 streams, and the passes beside cuBLAS."""

from dataclasses import replace

import pytest
import torch

from flashnorm import reference
from flashnorm.verify import accuracy
from flashnorm.verify.block_problems import LossProblem
from tests.emulated.common import emulated_verdicts, run_emulated
from tests.emulator.launches import emulated_gpu
from tests.emulator.machine import Settings
from tests.support.block_problems import (
    BLOCK_FAMILIES,
    GATE_TROUBLES,
    LOSS_TROUBLES,
    LOSSES,
    MLPS,
    ODD_WIDTHS,
    OVERWRITTEN,
    assert_ignored_rows_have_no_say,
    assert_kept_tensors_survive_while_others_hold_them,
    assert_rows_are_independent,
    each_padding,
    early_in_training,
    random_block_problem,
    small_chunks,
    troubled_loss,
    with_scaled_gate,
)
from tests.support.linear_problems import TROUBLES, routed, troubled
from tests.support.problems import assert_identical, assert_passed, each

pytestmark = [pytest.mark.emulated, pytest.mark.usefixtures("architecture")]

FEW_SMS = Settings(0, sms=4)  # so that a CTA has several tiles
PASSES = {"ActivationPass", "ActivationGradientPass"}


@pytest.fixture(autouse=True)
def chunks():
    with small_chunks():
        yield


@each(BLOCK_FAMILIES)
def test_the_rule_holds_in_the_epilogues(problem):
    with routed(fused=True):
        results, launched = run_emulated(problem, FEW_SMS)
    assert not PASSES & {*launched}
    assert_passed(accuracy.judge(problem, problem.tensors("cpu"), results))


@each(BLOCK_FAMILIES)
@pytest.mark.parametrize("architecture", ["sm_90a"], indirect=True)
def test_the_rule_holds_beside_cublas(problem):
    problem = replace(problem, rows=min(problem.rows, 40))
    with routed(fused=False):
        results, launched = run_emulated(problem, FEW_SMS)
    assert {*launched} >= PASSES or "SoftmaxLoss" in launched
    assert_passed(accuracy.judge(problem, problem.tensors("cpu"), results))


@each(ODD_WIDTHS)
@pytest.mark.parametrize("architecture", ["sm_90a"], indirect=True)
@each_padding
def test_widths_that_are_no_multiple_of_8(problem, padding):
    with routed(fused=True), padding():
        assert_passed(emulated_verdicts(problem, FEW_SMS))


@pytest.mark.sweep
@each(BLOCK_FAMILIES)
def test_the_same_bits_in_any_order(problem):
    with routed(fused=True):
        assert_identical(*[run_emulated(problem, Settings(seed, sms=6))[0] for seed in (1, 2)])


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("common_targets", [False, True])
@pytest.mark.parametrize("trouble", LOSS_TROUBLES)
def test_hard_logits(trouble, common_targets, fused):
    problem = replace(LOSSES["mean"], rows=40, options={"reduction": "none"})
    tensors = troubled_loss(problem, trouble, "cpu", common_targets)
    with routed(fused=fused):
        assert_passed(accuracy.judge(problem, tensors, run_emulated(problem, FEW_SMS, tensors)[0]))


def test_a_rows_loss_does_not_depend_on_other_targets():
    with routed(fused=True):
        assert_rows_are_independent(lambda problem, tensors: run_emulated(problem, FEW_SMS, tensors)[0], "cpu")


@pytest.mark.parametrize(("fused", "upstream"), [(True, torch.nan), (False, torch.inf)])
@pytest.mark.parametrize("architecture", ["sm_90a"], indirect=True)
def test_an_ignored_rows_upstream_gradient_reaches_nothing(fused, upstream):
    with routed(fused=fused):
        assert_ignored_rows_have_no_say(lambda *given: run_emulated(given[0], FEW_SMS, given[1])[0], "cpu", upstream)


@pytest.mark.parametrize("architecture", ["sm_90a"], indirect=True)
def test_the_rule_holds_early_in_training():
    problem = LossProblem(128, 256, 1201, None)
    tensors = early_in_training(problem, "cpu")
    with routed(fused=True):
        assert_passed(accuracy.judge(problem, tensors, run_emulated(problem, FEW_SMS, tensors)[0]))


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("architecture", ["sm_90a"], indirect=True)
def test_targets_that_are_all_ignored_or_out_of_range(fused):
    problem = replace(LOSSES["mean"], rows=9)
    tensors = problem.tensors("cpu")
    with routed(fused=fused):
        ignored = run_emulated(problem, FEW_SMS, tensors | {"target": torch.full((9,), -100)})[0]
        assert ignored.pop("out0").isnan() and not any(x.any() for x in ignored.values())
        problem = replace(problem, options={"reduction": "none"})
        tensors = problem.tensors("cpu")
        tensors["target"][:3] = torch.tensor([-1, problem.inner, 2**32 + 5])
        losses = run_emulated(problem, FEW_SMS, tensors)[0]["out0"]
    assert losses.isnan().tolist() == [True] * 3 + [False] * 6


@pytest.mark.sweep
@pytest.mark.parametrize("trouble", TROUBLES)
@each(MLPS)
def test_hard_values(problem, trouble):
    problem = replace(problem, rows=100)
    tensors = troubled(problem, trouble, "cpu")
    with routed(fused=True):
        assert_passed(accuracy.judge(problem, tensors, run_emulated(problem, FEW_SMS, tensors)[0]))


@pytest.mark.parametrize("architecture", ["sm_90a"], indirect=True)
@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
@pytest.mark.parametrize("trouble", GATE_TROUBLES)
def test_hard_gates(trouble, activation):
    problem = replace(MLPS["swiglu"], rows=40, activation=activation, residual=None)
    tensors = with_scaled_gate(problem, trouble, "cpu")
    with routed(fused=False):
        assert_passed(accuracy.judge(problem, tensors, run_emulated(problem, FEW_SMS, tensors)[0]))


@pytest.mark.sweep
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", reference.ACTIVATIONS)
def test_every_activation(activation, gated):
    with routed(fused=True):
        assert_passed(emulated_verdicts(replace(MLPS["bare"], rows=70, activation=activation, gated=gated), FEW_SMS))


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(12))
def test_random_options_and_shapes(seed):
    with routed(fused=True):
        assert_passed(emulated_verdicts(random_block_problem(seed, most=500), Settings(seed, sms=6)))


@each(OVERWRITTEN)
@pytest.mark.parametrize("architecture", ["sm_90a"], indirect=True)
@pytest.mark.parametrize("fused", [False, True])
def test_kept_tensors_survive_while_others_hold_them(problem, fused):
    with routed(fused=fused), emulated_gpu(FEW_SMS):
        assert_kept_tensors_survive_while_others_hold_them(replace(problem, rows=20), "cpu")
