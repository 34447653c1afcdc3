"""Calls beyond the kernels' limits: "fused" refuses them, and "auto" composes them and warns once."""

import warnings
from dataclasses import replace

import pytest
import torch

import flashnorm
from flashnorm.runtime import backend as routes
from flashnorm.runtime import trust
from flashnorm.runtime.plan import recording
from flashnorm.verify import accuracy, runner
from flashnorm.verify.checks import CHECKS, RACES
from flashnorm.verify.problems import Problem, RandomNorm, everywhere
from tests.problems import assert_passed, each

NORMS = everywhere(RandomNorm("rms", weight=True))


@pytest.fixture(autouse=True)
def nothing_warned_yet(monkeypatch):
    monkeypatch.setattr(routes, "_warned", set())


@each(
    {
        "by PyTorch": Problem(4, 32, 300, 300, group=2, norms=NORMS, options={"causal": True}),
        "by flash-attn": Problem(4, 32, (300, 0, 70, 9), (129, 50, 0, 400), tail=5, norms=NORMS),
        "GDPA": Problem(2, 32, 100, 257, norms=NORMS, options={"activation": "silu"}),
        "head size 40": Problem(4, 40, (90, 30), (20, 70), group=2, norms=NORMS, options={"causal": True}),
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


def test_the_composed_route_compiles_without_a_graph_break():
    problem = Problem(2, 32, 200, 200, norms=NORMS)
    tensors = problem.tensors("cuda")
    with flashnorm.backend("auto"), pytest.warns(flashnorm.FallbackWarning, match="head size"):
        out = torch.compile(problem.call, fullgraph=True, backend="aot_eager")(flashnorm, tensors, ())
    assert_passed(accuracy.judge(problem, tensors, {"out": out}))


@each(
    {name: CHECKS[name] for name in ("pffn", "layernorm-window-softcap", "long-qk-norm-rope", "long-packed-d64-window")}
)
def test_the_route_of_an_unverified_blackwell(problem):
    tensors = problem.tensors("cuda")
    with trust.withheld(), recording() as plans:
        results = problem.run(flashnorm, tensors)
    assert {plan.route.name for plan in plans} == {"row-wise"}
    assert_passed(accuracy.judge(problem, tensors, results))


@pytest.mark.parametrize("kernels", RACES)
def test_verifys_races_agree_and_report_two_times(kernels, capsys):
    assert runner.race_here(kernels)
    assert [float(time) > 0 for time in capsys.readouterr().out.split()[-2:]] == [True, True]
