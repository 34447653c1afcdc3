"""Patched models on the kernels: a residual's gradient, sums with no norm, padding, and the final norm."""

import copy
import itertools

import pytest
import torch

from tests.emulator.launches import emulated_gpu
from tests.emulator.machine import Settings
from tests.linear_problems import routed
from tests.models import FAMILIES, assert_accurate, batch, compile_blocks, pair, step
from tests.stand_in import traced_as_on_a_gpu

pytestmark = pytest.mark.emulated


@pytest.mark.parametrize(
    ("architecture", "family"),
    [
        pytest.param(*case, marks=() if case == ("sm_90a", "BERT") else pytest.mark.sweep)
        for case in itertools.product(("sm_90a", "sm_100a"), FAMILIES)
    ],
    indirect=["architecture"],
)
def test_the_rule_holds_with_padding(architecture, family):
    stock, patched = (model.bfloat16() for model in pair(family, head_dim=64, window=20, layers=1))
    inputs = batch(family, "both", tokens=140 if family in ("Qwen3", "Gemma 3") else 40)
    with emulated_gpu(Settings(sms=4)) as launched, routed(fused=True):
        results = step(patched, inputs)
    assert ("GemmSum" in launched) == (family != "Gemma 3")
    assert_accurate(results, step(stock, inputs), step(copy.deepcopy(stock).double(), inputs))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("architecture", ["sm_90a"], indirect=True)
def test_the_rule_holds_under_autocast(architecture, compiled, request):
    # The stand-in gives the CPU's autocast as the GPU's too, and the tracer restores what it reads.
    request.addfinalizer(lambda: torch.set_autocast_enabled("cuda", False))
    request.addfinalizer(lambda: torch.set_autocast_dtype("cuda", torch.float16))
    torch.set_autocast_enabled("cuda", True)
    torch.set_autocast_dtype("cuda", torch.bfloat16)
    (stock, patched), inputs = pair("Qwen3", head_dim=64, window=20, layers=1), batch("Qwen3", tokens=140)
    expected = [
        step(model, inputs, torch.autocast("cpu")(model.__call__)) for model in (stock, copy.deepcopy(stock).double())
    ]
    if compiled:
        compile_blocks(patched, backend="aot_eager", fullgraph=True)
    with emulated_gpu(Settings(sms=4)) as launched, routed(fused=True), traced_as_on_a_gpu():
        results = step(patched, inputs, torch.autocast("cpu")(patched.__call__))
    assert "SoftmaxDelta" in launched
    assert_accurate(results, *expected)
