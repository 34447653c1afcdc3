"""Patched models on the kernels: a residual's gradient, sums with no norm, and padding."""

import copy
import itertools

import pytest

from tests.emulator.launches import emulated_gpu
from tests.emulator.machine import Settings
from tests.linear_problems import routed
from tests.models import FAMILIES, assert_accurate, batch, pair, step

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
