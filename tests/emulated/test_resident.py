"""The resident kernels, forward and backward."""

import random
from dataclasses import replace

import pytest
import torch

from flashnorm.attention.kernels.resident.config import MAX_KEYS
from flashnorm.verify import accuracy
from flashnorm.verify.checks import CHECKS
from flashnorm.verify.problems import Problem, RandomRope, everywhere, pffn, qk_norm
from tests.emulated.common import emulated_verdicts, run_emulated
from tests.emulator.machine import Settings
from tests.support.problems import (
    AFFINE_LAYER,
    RESIDUALS,
    assert_identical,
    assert_passed,
    each,
    random_problem,
    with_options,
)

pytestmark = [pytest.mark.emulated, pytest.mark.usefixtures("architecture")]

RESIDENT = {"ResidentForward", "ResidentBackward", "SumParameterGradients"}
PFFN = pffn(2, (130, 0, 5, 20), (100, 9, 0, 128), affine=True, tail=3)
SOFTMAX = Problem(2, 64, 150, 200, batch=1, group=2, dtype=torch.float16, norms=everywhere(AFFINE_LAYER))
NARROW = replace(PFFN, head_dim=32, keys=(200, 9, 0, 128), norms=everywhere(AFFINE_LAYER) | {"q": PFFN.norms["q"]})
ROPE = replace(
    qk_norm(1, 70, 50, batch=1, options=RESIDUALS),
    ropes={"q": RandomRope(64, before_norm=True), "k": RandomRope(interleaved=True)},
)


@each({"pffn": PFFN, "softmax": with_options(SOFTMAX, window_size=(90, 10)), "rope": ROPE, "32": NARROW})
def test_the_rule_holds_with_the_same_bits_in_any_order(problem):
    results, launched = run_emulated(problem, Settings(0, sms=2))
    assert set(launched) == RESIDENT | ({"AddContinuations"} if problem in (PFFN, NARROW) else set())
    assert_passed(accuracy.judge(problem, problem.tensors("cpu"), results))
    for seed in (1, 2):
        assert_identical(run_emulated(problem, Settings(seed, sms=2))[0], results)


def test_a_long_sequence_is_cut_between_shares():
    problem = Problem(2, 64, (3, 700, 0, 140), (9, 200, 20, 128), group=2, tail=3, options={"window_size": (600, 9)})
    assert_passed(emulated_verdicts(problem, Settings(1, sms=5)))


def test_nan_in_one_sequence_and_in_the_tail_reaches_no_other():
    tensors = PFFN.tensors("cpu")
    for name in ("q", "upstream"):
        tensors[name][130:135] = tensors[name][-3:] = torch.nan
    for name in "kv":
        tensors[name][100:109] = tensors[name][-3:] = torch.nan
    results, _ = run_emulated(PFFN, Settings(3, sms=4), tensors)
    for name, own_rows in (("out", range(130, 135)), ("dq", range(130, 135)), ("dk", range(100, 109))):
        assert results[name].isnan().flatten(1).any(1).nonzero().flatten().tolist() == list(own_rows)


def test_nonsense_boundaries_stay_in_bounds():
    boundaries = torch.tensor([9, -5, 2**31 - 1, 100, 0], dtype=torch.int32)
    tensors = PFFN.tensors("cpu")
    run_emulated(PFFN, Settings(4, sms=2), tensors, (boundaries, boundaries, 130, 128))
    assert_identical(tensors, PFFN.tensors("cpu"))


@pytest.mark.sweep
@each(
    {name: replace(problem, batch=1) for name, problem in CHECKS.items() if name.startswith(("pffn-d", "vit", "layer"))}
)
def test_what_verify_checks(problem):
    assert_passed(emulated_verdicts(problem, Settings(1)))


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(12))
def test_random_options_and_shapes(seed):
    problem, draw = random_problem(seed), random.Random(seed)
    lengths = [tuple(draw.randint(0, most) for _ in range(2)) for most in (150, MAX_KEYS[problem.head_dim])]
    queries, keys = lengths if problem.queries == () else (max(*side, 8) for side in lengths)
    problem = replace(problem, batch=1, queries=queries, keys=keys, tail=draw.choice([0, 9]))
    assert_passed(emulated_verdicts(with_options(problem, causal=draw.random() < 0.3), Settings(seed)))


@pytest.mark.sweep
@pytest.mark.parametrize("heads", [1, 4, 8])
def test_other_cluster_sizes(heads):
    """With more tiles and sequences than there are buffers."""
    problem = pffn(heads, (300, 0, 5, 140, 1), (100, 9, 0, 128, 3), affine=False)
    for seed in (3, 4):
        assert_passed(emulated_verdicts(problem, Settings(seed, sms=heads)))
