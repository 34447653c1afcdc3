"""Dropout in the GEMMs' epilogues, in its pass and before adapters, and a post-norm under autocast."""

import copy
from dataclasses import replace

import pytest
import torch

import flashnorm
from flashnorm.fusion import nodes
from flashnorm.gemm.call import Layer, Mask
from flashnorm.verify import accuracy
from flashnorm.verify.adaptive_problems import AdaptiveProblem
from flashnorm.verify.linear_problems import run_chain
from tests.emulated.common import emulated_verdicts, run_emulated
from tests.emulator.launches import emulated_gpu
from tests.emulator.machine import Settings
from tests.support.dropout_problems import DROPOUTS, kept_by, seeded_step, with_dropout
from tests.support.linear_problems import RMS, routed
from tests.support.models import assert_accurate, batch
from tests.support.problems import assert_identical, assert_passed, each

pytestmark = pytest.mark.emulated

SMS = Settings(0, sms=6)
on_hopper = pytest.mark.parametrize("architecture", ["sm_90a"], indirect=True)


@pytest.mark.sweep
@each(DROPOUTS)
def test_the_rule_holds_in_the_epilogues(architecture, problem):
    with routed(fused=True):
        results, launched = run_emulated(problem, SMS)
    assert {"PostNorm", "Activation"} & {*launched}
    assert_passed(accuracy.judge(problem, problem.tensors("cpu"), results))


@pytest.mark.sweep
@on_hopper
@each(DROPOUTS)
def test_the_rule_holds_beside_cublas(architecture, problem):
    with routed(fused=False):
        assert_passed(emulated_verdicts(replace(problem, rows=77), SMS))


@on_hopper
def test_neither_direction_takes_a_pass_around_a_fused_norm(architecture):
    problem = replace(DROPOUTS["no-residual"], rows=40, widths=(72, 8))
    with routed(fused=True):
        results, launched = run_emulated(problem, SMS)
    assert launched == ["PostNorm", "NormGradient"]
    assert_passed(accuracy.judge(problem, problem.tensors("cpu"), results))


class OneAdapter(type(DROPOUTS["lora"])):
    def tensors(self, device, seed=0):
        names = ("x", "o_weight", "o_a", "o_b", "out0_upstream")
        return {name: x for name, x in super().tensors(device, seed).items() if name in names}

    def result(self, library, tensors):
        layer = Layer(tensors["o_weight"], None, tensors["o_a"], tensors["o_b"], 9.0, Mask.of(0.3, 1))
        return run_chain(library, [nodes.branch_end("%", tensors["x"], layer, mask=Mask.of(0.2))], ["%dropped"])[0]


@on_hopper
def test_an_adapter_and_the_pass_meet_the_rule(architecture):
    with routed(fused=False):
        assert_passed(emulated_verdicts(OneAdapter(77, 200, 8, None, rank=8), SMS))


class Gated(AdaptiveProblem):
    def call(self, library, tensors):
        norm, gate = flashnorm.Norm("rms"), tensors["residual_gate"]
        given = {"norm": norm, "residual": tensors["residual"], "residual_gate": gate, "dropout_p": 0.3}
        return (library.linear_norm(tensors["x"], tensors["weight0"], **given),)

    def tensors(self, device, seed=0):
        names = ("x", "weight0", "residual", "residual_gate", "out0_upstream")
        return {name: x for name, x in super().tensors(device, seed).items() if name in names}


@pytest.mark.sweep
@on_hopper
@pytest.mark.parametrize("fused", [False, True])
def test_a_gate_multiplies_what_dropout_leaves(architecture, fused):
    with routed(fused=fused):
        assert_passed(emulated_verdicts(Gated("linear_norm", 3, 50, 72, 136, RMS), SMS))


@pytest.mark.sweep
@on_hopper
@pytest.mark.parametrize(("rows", "rate", "rank"), [(1, 0.5, 0), (17, 0.5, 16), (129, 1.0, 16), (0, 0.5, 16)])
def test_few_rows_and_a_rate_of_1(architecture, rows, rate, rank):
    """With one row, each row of an adapter's gradient would have the error of one number, a matter of chance."""
    problem = replace(DROPOUTS["lora"], rows=rows, rank=rank, dropout=rate, lora_dropout=rate)
    with routed(fused=True):
        assert_passed(emulated_verdicts(problem, SMS))


@pytest.mark.sweep
@on_hopper
def test_both_routes_draw_a_mask_from_the_seed_alone(architecture):
    def masks(fused):
        torch.manual_seed(1)
        with emulated_gpu(SMS), routed(fused=fused):
            return torch.stack([kept_by(150, 72, 0.25, "cpu")[0] for _ in range(2)])

    first, second = drawn = masks(fused=True)
    assert torch.equal(drawn, masks(fused=False))
    assert abs(first.float().mean() - 0.75) < 0.02 and abs((first & second).float().mean() - 0.75**2) < 0.02


@pytest.mark.sweep
@on_hopper
@pytest.mark.parametrize(("family", "autocast"), [("BERT", False), ("BERT", True), ("GPT-2", False), ("LoRA", False)])
def test_a_patched_model_meets_the_rule(architecture, family, autocast):
    model, inputs = with_dropout(family, head_dim=64, layers=1), batch(family, tokens=40)
    model = model if autocast else model.bfloat16()

    def run(model):
        with accuracy.same_masks():
            return seeded_step(model, inputs, torch.autocast("cpu", enabled=autocast)(model.__call__))

    expected = run(model), run(copy.deepcopy(model).double())
    with emulated_gpu(SMS) as launched, routed(fused=True):
        assert_accurate(run(model), *expected)
    assert ("PostNorm" if family == "BERT" else "GemmSum") in launched


@pytest.mark.sweep
@on_hopper
@pytest.mark.parametrize("family", ["BERT", "LoRA"])
def test_checkpointing_changes_no_bit(architecture, family):
    model, inputs = with_dropout(family, head_dim=64, layers=1).bfloat16(), batch(family) | {"use_cache": False}
    model.enable_input_require_grads()
    with emulated_gpu(SMS), routed(fused=True):
        expected = seeded_step(model, inputs)
        for reentrant in (False, True):
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
            assert_identical(seeded_step(model, inputs), expected)
