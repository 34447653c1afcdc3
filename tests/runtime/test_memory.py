"""The peak memory of a training step at real sizes, as an H100 would plan it."""

import pytest
import torch

from flashnorm.runtime.operator import take_over
from flashnorm.verify.block_problems import LossProblem, MlpProblem
from flashnorm.verify.linear_problems import LinearProblem
from flashnorm.verify.problems import Problem, RandomBias
from tests.support.linear_problems import RMS
from tests.support.stand_in import peak_bytes, stand_in_gpu

# With the 16-bit values that a step needs at once, and the factor that it may take
NEEDS = {
    "both products, the hidden layer and its gradient": (MlpProblem(24000, 262, 2688, RMS), 4 * 24000 * 2688, 1.1),
    "both products and the hidden layer": (MlpProblem(16384, 128, 8192, RMS), 3 * 16384 * 8192, 1.05),
    "the slope and the hidden layer": (
        MlpProblem(16384, 128, 8192, RMS, activation="gelu", gated=False),
        2 * 16384 * 8192,
        1.05,
    ),
    "the logits": (LossProblem(60000, 64, 6144, None, options={"reduction": "none"}), 60000 * 6144, 1.05),
    "the logits and an odd weight's gradient": (LossProblem(195, 1073, 131243, None), (195 + 1073) * 131243, 1.1),
    "the norm's result, two gradients and the output": (
        LinearProblem("norm_linear", 459, 5248, (832,), RMS),
        2 * 459 * 5248 + (5248 + 459) * 832,
        1.02,
    ),
    "dK and dV once for a biased group": (
        Problem(49, 80, 21, 8192, batch=4, group=7, bias=RandomBias("hk")),
        2 * 4 * 8192 * 7 * 80,
        1.9,
    ),
}


@pytest.fixture(autouse=True)
def hopper():
    with stand_in_gpu():
        yield


@pytest.mark.parametrize(("problem", "values", "factor"), NEEDS.values(), ids=NEEDS)
def test_a_step_holds_little_more_than(problem, values, factor):
    assert 1 <= peak_bytes(problem) / (2 * values) < factor


def test_only_memory_that_would_be_freed_is_taken_over():
    held, borrowed = torch.zeros(8), bytearray(32)
    assert take_over([torch.zeros(8)], [0]) is False  # as under `create_graph`
    with torch.no_grad():
        assert take_over([held, torch.zeros(8)], [1])
        assert not take_over([held], [0])
        assert not take_over([held[:4]], [0])
        assert not take_over([torch.frombuffer(borrowed, dtype=torch.float32)], [0])
