"""Calls beyond the kernels' limits: "fused" refuses them, and "auto" composes them and warns once."""

import json
import warnings
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import flashnorm
from flashnorm.runtime import backend as routes
from flashnorm.runtime import gpu, trust
from flashnorm.runtime.plan import recording
from flashnorm.verify import accuracy, races, timing
from flashnorm.verify.checks import CHECKS
from flashnorm.verify.problems import Problem, RandomBias, RandomNorm, everywhere
from tests.support.problems import CAUSAL, LSE, Compiled, assert_passed, each
from tests.support.score_problems import STREAMING

NORMS = everywhere(RandomNorm("rms", weight=True))
JAGGED = (300, 0, 70, 9), (129, 50, 0, 400)
each_layout = pytest.mark.parametrize("lengths", [(64, 64), ((64, 64), (64, 64))], ids=["dense", "packed"])


@pytest.fixture(autouse=True)
def nothing_warned_yet(monkeypatch):
    monkeypatch.setattr(routes, "_warned", set())


@each(
    {
        "by PyTorch": Problem(4, 20, 300, 300, group=2, norms=NORMS, options=CAUSAL),
        "packed": Problem(4, 20, *JAGGED, tail=5, group=2, norms=NORMS, options=CAUSAL),
        "GDPA": Problem(2, 20, 100, 257, norms=NORMS, options={"activation": "silu"}),
        "head size 264": Problem(4, 264, (90, 30), (20, 70), group=2, norms=NORMS, options=CAUSAL),
    }
)
def test_auto_composes_what_fused_refuses(problem):
    tensors = problem.tensors("cuda")
    with pytest.raises(NotImplementedError, match="head size"):
        problem.call(flashnorm, tensors)
    with flashnorm.backend("auto"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        problem.call(flashnorm, tensors)
        results = problem.run(flashnorm, tensors)
    assert [w.category for w in caught].count(flashnorm.FallbackWarning) == 1
    assert_passed(accuracy.judge(problem, tensors, results))


def test_fp32_is_refused():
    problem = Problem(2, 64, 50, 50)
    with pytest.raises(NotImplementedError, match="float32"):
        problem.call(flashnorm, replace(problem, dtype=torch.float32).tensors("cuda"))


@pytest.mark.filterwarnings("ignore::flashnorm.FallbackWarning")
@pytest.mark.parametrize("compiled", [False, True])
@each(
    {
        "dense": Problem(2, 20, 200, 200, norms=NORMS),
        "window": Problem(2, 20, 200, 90, options={"window_size": (150, 120)}),
        "one query": Problem(4, 20, (1, 0, 1), (50, 9, 300), group=4, options=CAUSAL),
        "every option": Problem(
            4, 20, *JAGGED, tail=5, group=2, value_dim=44, sinks=True, unused=(7, 9), options=CAUSAL | LSE
        ),
        "softcap": Problem(2, 20, *JAGGED, options={"softcap": 3.0}),
    }
)
def test_options_on_the_composed_route(problem, compiled):
    torch.compiler.reset()
    tensors = problem.tensors("cuda")
    with flashnorm.backend("auto"):
        results = problem.run(Compiled() if compiled else flashnorm, tensors)
    assert_passed(accuracy.judge(problem, tensors, results))


@pytest.mark.filterwarnings("ignore::flashnorm.FallbackWarning")
@pytest.mark.parametrize("compiled", [False, True])
@each_layout
def test_with_composed_dropout_the_backward_drops_the_same_weights(lengths, compiled):
    torch.compiler.reset()
    torch.manual_seed(0)
    problem = Problem(1, 64, *lengths, options={"dropout_p": 0.25})
    tensors = problem.tensors("cuda")
    identity = torch.eye(64).repeat(2, 1).to(tensors["v"]).view_as(tensors["v"])
    with flashnorm.backend("auto"), trust.withheld():
        results = problem.run(Compiled() if compiled else flashnorm, tensors | {"v": identity, "upstream": identity})
    weights = results["out"].view(2, 64, 64)
    assert float((weights == 0).float().mean()) == pytest.approx(0.25, abs=0.03)
    torch.testing.assert_close(results["dv"].view(2, 64, 64), weights.mT, rtol=2e-2, atol=1e-5)


@pytest.mark.filterwarnings("ignore::flashnorm.FallbackWarning")
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", ["blocks", "padding", "swin", "own-bias", "alibi", "blocks-packed", "by PyTorch"])
def test_a_composed_bias(name, compiled):
    torch.compiler.reset()
    problem = STREAMING.get(name) or Problem(4, 64, 99, 131, group=2, bias=RandomBias(hidden=0.2), options=CAUSAL)
    tensors = problem.tensors("cuda")
    with flashnorm.backend("auto"), trust.withheld():
        results = problem.run(Compiled() if compiled else flashnorm, tensors)
    assert_passed(accuracy.judge(problem, tensors, results))


@pytest.mark.filterwarnings("ignore::flashnorm.FallbackWarning")
@pytest.mark.parametrize("options", [{}, LSE], ids=["flash", "chunks"])
@pytest.mark.parametrize("chance", [0.02, 0.1, 0.25])
@each_layout
def test_composed_dropout_drops_each_weight_on_its_own_at_the_given_rate(lengths, chance, options):
    torch.manual_seed(0)
    problem = Problem(1, 64, *lengths, options={"dropout_p": chance} | options)
    tensors = problem.tensors("cuda")
    tensors["v"] = torch.eye(64).repeat(2, 1).to(tensors["v"]).view_as(tensors["v"])
    with flashnorm.backend("auto"), trust.withheld():
        shares = torch.stack([(problem.run(flashnorm, tensors)["out"] == 0).float().mean() for _ in range(200)])
    assert float(shares.mean()) == pytest.approx(chance, abs=1 / 256)  # flash-attn draws a byte for each weight
    assert float(shares.std()) == pytest.approx((chance * (1 - chance) / (2 * 64 * 64)) ** 0.5, rel=0.25)


@pytest.mark.filterwarnings("ignore::flashnorm.FallbackWarning")
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("activation", ["softmax", "gelu_tanh"])
def test_memory_is_linear_with_one_long_sequence_among_short_ones(activation, compiled):
    torch.compiler.reset()
    function = flashnorm.flashnorm_attn_varlen_func
    library = SimpleNamespace(flashnorm_attn_varlen_func=torch.compile(function, disable=not compiled, fullgraph=True))

    def peak(length):
        lengths = (length,) + (64,) * (length // 64)
        problem = Problem(16, 20, lengths, lengths, options={"activation": activation})
        tensors = problem.tensors("cuda")
        with flashnorm.backend("auto"):
            problem.run(library, tensors)
            return timing.peak_bytes(lambda: problem.run(library, tensors))

    peak(1024)  # so that the others share a graph for any length
    assert peak(8192) <= 4 * peak(2048) * 1.1 < 2**31


@each(
    {name: CHECKS[name] for name in ("pffn", "layernorm-window-softcap", "long-qk-norm-rope", "long-packed-d64-window")}
)
def test_the_route_of_an_unverified_blackwell(problem):
    tensors = problem.tensors("cuda")
    with trust.withheld(), recording() as plans:
        results = problem.run(flashnorm, tensors)
    assert {plan.route.name for plan in plans} == {"row-wise"}
    assert_passed(accuracy.judge(problem, tensors, results))


@pytest.mark.filterwarnings("ignore::flashnorm.FallbackWarning")
@each({name: CHECKS[name] for name in ("pffn", "long-qk-norm-rope", "long-packed-d64-window")})
def test_the_route_of_a_gpu_with_only_row_wise_kernels(problem, monkeypatch):
    monkeypatch.setattr(gpu, "fuses", lambda index: False)
    tensors = problem.tensors("cuda")
    with flashnorm.backend("auto"), recording() as plans:
        results = problem.run(flashnorm, tensors)
    assert {plan.route.name for plan in plans if plan.program is not None} == {"row-wise"}
    assert_passed(accuracy.judge(problem, tensors, results))


@pytest.mark.parametrize("name", [name for name in races.races() if not name.endswith((", medium", ", unmasked"))])
def test_verifys_races_agree_and_report_two_times(name, capsys):
    assert races.race_here(name)
    times = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert times["fused"] > 0 and times["unfused"] > 0


def test_verify_measures_the_costs(capsys):
    assert races.costs_here(trust.COSTS)
    costs = trust.Costs(**json.loads(capsys.readouterr().out.splitlines()[-1]))
    assert costs.move > 0 and costs.launch > 0
