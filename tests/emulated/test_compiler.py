"""Graphs that the compiler backend has rewritten and Inductor has compiled, on the kernels."""

import pytest
import torch
import torch.nn.functional as F

from flashnorm.verify.checking import InFloat64
from flashnorm.verify.invocation import Invocation
from tests.emulator.launches import emulated_gpu
from tests.emulator.machine import Settings
from tests.support.gdpa_blocks import Hstu, Pffn
from tests.support.graphs import compiled
from tests.support.joint_block import JointBlock, inputs
from tests.support.linear_problems import routed
from tests.support.models import assert_accurate
from tests.support.other_models import MODELS, built, in_bf16
from tests.support.stand_in import traced_as_on_a_gpu

pytestmark = pytest.mark.emulated


def launched_within_the_rule(model, given, **options):
    model, given = model.bfloat16(), in_bf16(given, "cpu")
    stock, wide = Invocation(model, **given), InFloat64()
    plain = stock.train()
    with emulated_gpu(Settings(sms=4)) as launched, traced_as_on_a_gpu(), routed(fused=True):
        results = Invocation(compiled(model, **options), **given).train()
    with wide:
        exact = stock.train(wide.widened)
    assert_accurate(dict(zip(plain, results.values(), strict=True)), plain, exact)
    return {*launched}


@pytest.mark.usefixtures("architecture")
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_joint_block(dynamic):
    torch.manual_seed(0)
    given = dict(zip(("text", "image", "tables"), inputs(2, 17, 40, 128), strict=True))
    launched = launched_within_the_rule(JointBlock(128, 64), given, dynamic=dynamic)
    assert {"GemmPlaced", "PostNorm", "ActivationGradient"} <= launched


@pytest.mark.parametrize("batch_first", [False, True])
def test_pytorchs_encoder_layer(batch_first):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(128, 2, 136, 0.0, "gelu", batch_first=batch_first, norm_first=True)
    launched = launched_within_the_rule(layer, {"src": torch.randn(5, 21, 128)})
    assert {"PreNorm", "ActivationGradient", "ResidentForward" if batch_first else "ShortForward"} <= launched


@pytest.mark.parametrize("shared", [False, True])
def test_a_pffn_block(shared):
    torch.manual_seed(0)
    given = {"x": torch.randn(3, 50, 128), "profile": torch.randn(3, 8)}
    launched = launched_within_the_rule(Pffn(2, 64, 16, shared), given)
    assert {"ResidentForward", "ResidentBackward"} <= launched and "NormForward" not in launched


def test_an_hstu_block():
    torch.manual_seed(0)
    assert "BiasGradient" in launched_within_the_rule(Hstu(2, 64), {"x": torch.randn(2, 40, 128)})


class Head(torch.nn.Linear):
    def forward(self, x, target, temperature):
        logits, counts = super().forward(x).float(), target % 3 > 0
        if temperature is None:
            return F.cross_entropy(23 * torch.sigmoid((logits[counts] + 5) / 7.5), target[counts])
        return (logits / temperature).log_softmax(-1).gather(-1, target[..., None])


@pytest.mark.parametrize("temperature", [None, 0.7])
def test_a_head_with_picked_rows_or_a_symbolic_temperature(temperature):
    torch.manual_seed(0)
    given = {"x": torch.randn(2, 75, 64), "target": torch.randint(300, (2, 75)), "temperature": temperature}
    assert "Exponential" in launched_within_the_rule(Head(64, 300), given, dynamic=temperature is not None)


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("name", MODELS)
def test_other_peoples_models(name):
    assert {"ActivationGradient", "NormGradient"} <= launched_within_the_rule(*built(name), fullgraph=False)
