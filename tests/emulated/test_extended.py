"""The kernels that extend flash-attn-4's, forward and backward."""

import random
from dataclasses import replace

import pytest
import torch

import flashnorm
from flashnorm.verify import accuracy
from flashnorm.verify.problems import Problem, RandomNorm, RandomRope, everywhere, qk_norm
from tests.emulated.common import WRONG_RESULT, dropped, emulated_verdicts, first_symptom, run_emulated
from tests.emulator.launches import emulated_gpu
from tests.emulator.machine import Settings
from tests.support.problems import (
    AFFINE_LAYER,
    CAUSAL,
    LSE,
    RESIDUALS,
    assert_identical,
    assert_passed,
    random_problem_of_any_size,
    with_options,
)

pytestmark = [
    pytest.mark.emulated,
    pytest.mark.usefixtures("architecture"),
    pytest.mark.parametrize("architecture", ["sm_100a"], indirect=True),
]

RMS, BY_HEAD = RandomNorm("rms", weight=True), AFFINE_LAYER._replace(shape_with_heads=True)
QUERY_SIDE = {"q": BY_HEAD, "out": BY_HEAD}
PACKED = qk_norm(4, (150, 0, 40), (270, 30, 0), head_dim=64, group=2, tail=3, options=CAUSAL)
BARE = Problem(1, 64, 100, 400, batch=1)
PROBLEMS = {
    "packed": replace(PACKED, sinks=True, options=CAUSAL | LSE | RESIDUALS, norms=PACKED.norms | {"out": RMS}),
    "pairs": qk_norm(1, 270, 150, batch=1),
    "causal": qk_norm(2, 300, 300, batch=1, group=2, options=CAUSAL),
    "bare": BARE,
    "short-queries": Problem(2, 128, 60, 400, batch=2, norms=QUERY_SIDE, options={"inner_residual": True}),
    "group-of-3": Problem(3, 96, 110, 140, batch=1, group=3, norms=QUERY_SIDE, ropes={"q": RandomRope(32, True, True)}),
    "group-of-3-few": Problem(3, 48, 20, 140, batch=1, group=3, norms={"q": RMS}),
    "window-softcap": Problem(
        1, 64, 300, 280, batch=1, dtype=torch.float16, options={"window_size": (100, 20), "softcap": 3.0}
    ),
    "seqused": replace(PACKED, unused=(7, 9), sinks=True, options=LSE),
    "72": Problem(2, 72, (100, 20), (140, 30), tail=2, norms=QUERY_SIDE, options=RESIDUALS),
    "40-104": Problem(1, 40, 100, 140, batch=1, value_dim=104, ropes={"q": RandomRope(32, picked=True)}),
    "keys-unseen-48": Problem(2, 48, (20, 0), (30, 140)),
    "keys-unseen-window-40": Problem(2, 40, 20, 400, batch=1, options={"window_size": (9, 0)}),
    "8": Problem(1, 8, 100, 140, batch=1, norms=QUERY_SIDE),
    "192-128": Problem(1, 192, (140, 9), (140, 30), value_dim=128, norms=everywhere(AFFINE_LAYER), options=CAUSAL),
    "192-128-pairs": Problem(1, 192, 300, 140, batch=2, value_dim=128, norms=QUERY_SIDE),
    "256": qk_norm(2, 200, 140, batch=1, head_dim=256, group=2, options=CAUSAL),
    "256-packed": Problem(1, 256, (140, 9), (140, 30), tail=2, norms=QUERY_SIDE, options=RESIDUALS),
    "short-sequences": Problem(1, 48, (300,) + (2, 0, 1) * 3, (9,) * 10, norms={"q": RMS}),
    "many-sequences": Problem(1, 48, (2,) + (0,) * 280 + (3, 1), (3,) + (0,) * 280 + (140, 2), norms={"q": RMS}),
    "no-keys": Problem(1, 32, 20, 0, batch=1, norms=QUERY_SIDE, options=LSE | RESIDUALS),
    "no-keys-packed": Problem(1, 32, (20, 3), (0, 0), norms=QUERY_SIDE, options=LSE),
}
IN_EVERY_RUN = ("packed",)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in IN_EVERY_RUN else pytest.mark.sweep) for x in PROBLEMS]
)
def test_extended_kernels_meet_the_rule_in_any_order(name):
    problem = PROBLEMS[name]
    tensors = problem.tensors("cpu")
    results, launched = run_emulated(problem, Settings(0, sms=2), tensors)
    assert {"ExtendedForward", "FinishGradient"} <= set(launched)
    assert_passed(accuracy.judge(problem, tensors, results))
    assert_identical(run_emulated(problem, Settings(1, sms=2), tensors)[0], results)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["packed", "pairs", "causal", "bare", "256"])
def test_extended_kernels_outside_the_deterministic_mode(name):
    problem = PROBLEMS[name]
    tensors = problem.tensors("cpu")
    for seed in (2, 3, 4):
        with emulated_gpu(Settings(seed, sms=4)):
            assert_passed(accuracy.judge(problem, tensors, problem.run(flashnorm, tensors)))


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["packed", "bare", "72"])
def test_extended_forward_gives_the_same_bits_without_gradients(name):
    problem = PROBLEMS[name]
    tensors = problem.tensors("cpu")
    with emulated_gpu(Settings(5, sms=2)), torch.no_grad():
        found = problem.call(flashnorm, tensors)
    assert torch.equal(found[0] if isinstance(found, tuple) else found, run_emulated(problem)[0]["out"])


@pytest.mark.sweep
@pytest.mark.parametrize("trouble", ["rising scores", "large scores", "a weight of zeros", "extreme sinks"])
def test_extended_kernels_on_hard_values(trouble):
    problem = PROBLEMS["packed"] if trouble in ("a weight of zeros", "extreme sinks") else BARE
    tensors = problem.tensors("cpu")
    if trouble == "rising scores":
        tensors["q"][..., 0], tensors["k"][..., 0] = 11, 0.03 * torch.arange(400)[:, None]
    elif trouble == "large scores":
        tensors["q"][:, ::5, :, 0], tensors["k"][:, 150::7, :, 0] = 100, 100
    elif trouble == "a weight of zeros":
        tensors["q_weight"][::2] = tensors["out_weight"][::2] = 0
    else:
        tensors["sinks"] = torch.tensor([-torch.inf, -1e4, 60, 0])
    assert_passed(accuracy.judge(problem, tensors, run_emulated(problem, Settings(3), tensors)[0]))


@pytest.mark.sweep
def test_extended_kernels_keep_nan_in_its_sequence():
    problem = replace(PACKED, queries=(150, 30, 40, 9), keys=(270, 30, 0, 20))
    tensors, own_rows = problem.tensors("cpu"), {"q": range(150, 180), "k": range(270, 300)}
    for name, side in (("q", "q"), ("upstream", "q"), ("k", "k"), ("v", "k")):
        tensors[name][own_rows[side]] = tensors[name][-3:] = torch.nan
    results, _ = run_emulated(problem, Settings(4, sms=2), tensors)
    for name, side in (("out", "q"), ("dq", "q"), ("dk", "k"), ("dv", "k")):
        assert results[name].isnan().flatten(1).any(1).nonzero().flatten().tolist() == list(own_rows[side])


@pytest.mark.sweep
@pytest.mark.parametrize("boundaries", [[9, -5, 2**31 - 1, 100], [0, 280, 10, 270]], ids=str)
def test_extended_kernels_neither_hang_nor_leave_the_tensors_on_nonsense_boundaries(boundaries):
    tensors, cu_seqlens = PACKED.tensors("cpu"), torch.tensor(boundaries, dtype=torch.int32)
    _, launched = run_emulated(PACKED, Settings(5, sms=2), tensors, (cu_seqlens, cu_seqlens, 999, 999))
    assert "ExtendedBackward" in launched
    assert_identical(tensors, PACKED.tensors("cpu"))


@pytest.mark.sweep
def test_extended_kernels_do_not_rely_on_the_maxima():
    problem = Problem(1, 48, (300, 20), (280, 30), norms={"q": RMS})
    tensors = problem.tensors("cpu")
    results, launched = run_emulated(problem, Settings(1), tensors, (*problem.packing("cpu")[:2], 1, 1))
    assert "ExtendedBackward" in launched
    assert_passed(accuracy.judge(problem, tensors, results))


@pytest.mark.sweep
def test_a_dropped_fence_after_the_extended_kernels_queries_is_caught():
    plant = dropped("extended", "fence.proxy.async.shared::cta")
    symptom = first_symptom(lambda settings: emulated_verdicts(PROBLEMS["pairs"], settings, plant))
    assert symptom == WRONG_RESULT or "Fault" in symptom


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(12))
def test_extended_kernels_on_random_options_and_shapes(seed):
    problem, draw = random_problem_of_any_size(seed, 128), random.Random(seed)
    queries, keys = ((390, 0, draw.randint(1, 40)), (270, 9, draw.randint(0, 40)))
    queries, keys = (queries, keys) if problem.queries == () else (queries[0], keys[0])
    problem = replace(problem, heads=max(problem.group, min(problem.heads, 2)), batch=1, queries=queries, keys=keys)
    problem = replace(problem, sinks=False)  # the rounding of two sinks' gradients is a matter of luck
    window = draw.choice([None, None, 160]), draw.choice([None, None, 0, 20])
    problem = with_options(problem, activation="softmax", window_size=window)
    tensors = problem.tensors("cpu")
    results, launched = run_emulated(problem, Settings(seed, sms=4), tensors)
    assert "ExtendedForward" in launched
    assert_passed(accuracy.judge(problem, tensors, results))
