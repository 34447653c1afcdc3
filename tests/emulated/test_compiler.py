"""A graph that the compiler backend has rewritten, on the kernels."""

import copy

import pytest
import torch

from flashnorm.verify.invocation import Invocation
from tests.emulator.launches import emulated_gpu
from tests.emulator.machine import Settings
from tests.graphs import compiled, without_inductor
from tests.joint_block import JointBlock, inputs
from tests.linear_problems import routed
from tests.models import assert_accurate
from tests.stand_in import traced_as_on_a_gpu

pytestmark = [pytest.mark.emulated, pytest.mark.sweep, pytest.mark.usefixtures("architecture")]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_joint_block(dynamic):
    torch.manual_seed(0)
    model, given = JointBlock(128, 64).bfloat16(), [x.bfloat16() for x in inputs(2, 17, 40, 128)]
    plain = Invocation(model, *given)
    expected = plain.train()
    with emulated_gpu(Settings(sms=4)) as launched, traced_as_on_a_gpu(), routed(fused=True), without_inductor():
        results = Invocation(compiled(model, dynamic=dynamic), *given).train()
    exact = Invocation(copy.deepcopy(model).double(), *[x.double() for x in given])
    exact.train()
    exact.upstreams = {name: x.double() for name, x in plain.upstreams.items()}
    assert {"GemmPlaced", "PostNorm", "ActivationGradient"} <= {*launched}
    assert_accurate(dict(zip(expected, results.values(), strict=True)), expected, exact.train())
