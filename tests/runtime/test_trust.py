"""What "auto" does on a Blackwell, before and after `verify`. The GPU and the checks' processes are stand-ins."""

import importlib.metadata
import json
import subprocess
import sys
import warnings
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch._dynamo.testing import CompileCounter

import flashnorm
from flashnorm.__main__ import main
from flashnorm.attention import flash_attn_4
from flashnorm.functional.attention import composed, pytorch_packed
from flashnorm.gemm import heuristics
from flashnorm.runtime import backend as routes
from flashnorm.runtime import cache, gpu, plan, trust
from flashnorm.runtime.operator import forget_plans
from flashnorm.verify import runner
from flashnorm.verify.checks import ALL_CHECKS, checks_for, race_of
from flashnorm.verify.problems import Problem
from flashnorm.verify.races import costs_from, races
from tests.support.problems import with_options
from tests.support.stand_in import B200, H100, kernels_in, on_meta, plans_of, stand_in_gpu, traced_as_on_a_gpu

ROWWISE = {"NormForward", "NormBackward", "SumParameterGradients"}
ROWWISE |= {"ActivationPass", "ActivationGradientPass", "SoftmaxLoss", "MeanLoss", "Convert", "Resize"}
RACES, CHECKS = races(), [ALL_CHECKS[name] for name in checks_for("sm100")]
FAMILIES = {race_of(problem).kernels for problem in RACES.values()}
GDPA = ALL_CHECKS["long-pffn"]


@pytest.fixture(autouse=True)
def blackwell(monkeypatch, tmp_path):
    monkeypatch.setenv("FLASHNORM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(gpu, "missing", lambda **_: None)
    monkeypatch.setattr(routes, "_warned", set())
    monkeypatch.setattr(composed, "_flash_attn_serves", lambda q: False)
    monkeypatch.setattr(pytorch_packed, "is_available", routes.runs_while_tracing(lambda index: True))
    with stand_in_gpu(B200):
        yield


def fake_processes(monkeypatch, failing=(), hanging=(), slower=(), costs=heuristics.H200_COSTS):
    """Returns the names that will get a process."""
    started = []

    def process(command, timeout, **_):
        started.append(name := command[-1].split("'")[1])
        if name in hanging:
            raise subprocess.TimeoutExpired(command, timeout)
        figures = costs._asdict() if name == trust.COSTS else {"fused": 300 if name in slower else 100, "unfused": 200}
        return subprocess.CompletedProcess(command, int(name in failing), f"{json.dumps(figures)}\n", "")

    monkeypatch.setattr(runner, "subprocess", SimpleNamespace(run=process, TimeoutExpired=subprocess.TimeoutExpired))
    return started


def run_verify(monkeypatch, names=None, **troubles):
    """The exit status, and the names that got a process."""
    started = fake_processes(monkeypatch, **troubles)
    return runner.verify(names, 5, verbose=False), started


def kernels_taken(problem):
    forget_plans()  # as a new process would
    return set(kernels_in(plans_of(problem)))


def fused_by_default():
    with warnings.catch_warnings(action="ignore"):
        return {name for name, problem in RACES.items() if kernels_taken(problem) - ROWWISE}


def races_of(*families):
    return {name for name, problem in RACES.items() if race_of(problem).kernels in families}


def test_every_family_has_checks_and_every_class_a_race():
    assert {race_of(problem).kernels for problem in CHECKS} == {*FAMILIES, trust.ROWWISE, "decoding", "skinny"}
    for family in FAMILIES:
        classes = heuristics.SIZE_CLASSES if "-" not in family else ["masked", "unmasked"]
        classes = ["few queries"] if family.startswith("streaming") else ["any"] if family == "short" else classes
        assert races_of(family) == {trust.race_name(family, shapes) for shapes in classes}


def test_the_record_names_the_kernels_that_run():
    for problem in [*CHECKS, *RACES.values()]:
        if type(problem) is Problem:
            with flashnorm.backend("fused"):
                assert {plan.route.name for plan in plans_of(problem)} == {race_of(problem).kernels.split("-")[0]}


def test_without_a_record_auto_takes_the_row_wise_kernels_and_says_so_once():
    with pytest.warns(flashnorm.FallbackWarning, match="python -m flashnorm verify") as caught:
        taken = [kernels_taken(problem) for problem in (*RACES.values(), GDPA)]
    assert all(taken) and set().union(*taken) <= ROWWISE
    assert len(caught) == 1


def test_fused_needs_no_record_and_heeds_none():
    trust.record(0, dict.fromkeys([*FAMILIES, trust.ROWWISE], trust.FAILED))
    with flashnorm.backend("fused"):
        assert fused_by_default() == set(RACES)


def test_auto_takes_what_passed_and_won(monkeypatch):
    slower = {"linear_norm, wide", "extended-128, masked"}
    troubles = {"failing": ["vit", "branches, medium"], "hanging": ["pooling"], "slower": slower}
    status, started = run_verify(monkeypatch, **troubles)
    assert status == 1
    assert not races_of("resident-64", "streaming-128") & set(started)
    assert fused_by_default() == set(RACES) - slower - races_of("resident-64", "streaming-128", "branches")
    with warnings.catch_warnings(action="error"):
        kernels_taken(ALL_CHECKS["vit"])


def test_kernels_that_passed_take_every_call_that_no_peer_serves(monkeypatch):
    run_verify(monkeypatch, slower=RACES)
    assert fused_by_default() == set()
    assert "StreamingForward" in kernels_taken(GDPA)
    assert "ResidentForward" in kernels_taken(ALL_CHECKS["pffn"])
    assert "ExtendedForward" in kernels_taken(with_options(RACES["extended-64, masked"], softcap=9.0))


def test_a_call_with_no_peer_is_told_that_its_kernels_failed(monkeypatch):
    run_verify(monkeypatch, failing=["pooling"])
    with pytest.warns(flashnorm.FallbackWarning, match="streaming-128 kernels failed"):
        assert kernels_taken(GDPA) <= ROWWISE


@pytest.mark.parametrize(("name", "kernel"), [("cached", "DecodingForward"), ("skinny-swiglu", "SkinnyLinear")])
def test_decoding_kernels_need_only_to_have_passed(name, kernel, monkeypatch):
    def is_taken():
        forget_plans()
        with warnings.catch_warnings(action="ignore"), plan.recording() as plans, torch.no_grad():
            problem = getattr(ALL_CHECKS[name], "problem", ALL_CHECKS[name])
            problem.call(flashnorm, on_meta(problem))
        return kernel in kernels_in(plans)

    assert not is_taken()
    run_verify(monkeypatch, slower=RACES)
    assert is_taken()
    run_verify(monkeypatch, failing=[name])
    assert not is_taken()


def test_the_cost_model_takes_the_cards_own_costs(monkeypatch):
    run_verify(monkeypatch, costs=heuristics.H200_COSTS._replace(slowdown_percent=60))
    assert "norm_linear, wide" not in fused_by_default()
    assert trust.measured_costs(H100) is None
    for damaged in ({"move": 1}, {"move": "1", "launch": 1, "slowdown_percent": 1}, None):
        trust.record(0, {trust.COSTS: damaged})
        assert "norm_linear, wide" in fused_by_default()


def test_costs_are_in_multiply_adds():
    times = {"cublas": 1000.0, "fused": 1210.0, "launches": 100.0}
    assert costs_from(times, 8e6, work=8 * 10**11, wave_work=88 * 10**10) == (200, 16 * 10**8, 10)


def test_the_report_has_the_machine_every_check_and_every_timing(monkeypatch, tmp_path):
    fake_processes(monkeypatch, hanging=["vit"])
    assert main(["verify", "--report", str(tmp_path / "report.json")]) == 1
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["machine"]["flash-attn-4"] == flash_attn_4.VERSION
    assert [*report["checks"]] == checks_for("sm100")
    assert report["checks"]["vit"] == {"passed": False, "output": ["no result after 300 s"]}
    assert set(report["timings"]) == {trust.COSTS, *RACES} - races_of("resident-64")
    assert report["record"] == trust.recorded(0)


@pytest.mark.parametrize("trouble", ["not installed", "version 4.1", "does not import"])
def test_without_our_flash_attn_calls_take_another_route_and_say_why(trouble, monkeypatch):
    def version(name):
        if trouble == "not installed":
            raise importlib.metadata.PackageNotFoundError(name)
        return "4.1" if trouble == "version 4.1" else flash_attn_4.VERSION

    run_verify(monkeypatch)
    monkeypatch.setattr(flash_attn_4, "_obstacle", flash_attn_4._obstacle.__wrapped__)
    monkeypatch.setattr(importlib.metadata, "version", version)
    monkeypatch.setitem(sys.modules, "flash_attn.cute.config", None)
    long = RACES["extended-128, masked"]
    with pytest.warns(flashnorm.FallbackWarning, match=trouble):
        assert kernels_taken(long) <= ROWWISE
    with flashnorm.backend("fused"):
        assert "StreamingForward" in kernels_taken(long)
        with pytest.raises(NotImplementedError, match=trouble):
            kernels_taken(RACES["extended-large, masked"])
    status, started = run_verify(monkeypatch)
    assert status == 0 and not [name for name in started if name.startswith(("extended", "long-d256"))]
    assert "StreamingForward" in kernels_taken(long)


def test_a_partial_run_can_switch_a_family_off_but_not_on(monkeypatch):
    assert run_verify(monkeypatch, ["vit"]) == (0, ["vit"])
    assert fused_by_default() == set()
    assert run_verify(monkeypatch)[0] == 0
    assert run_verify(monkeypatch, ["pffn"], failing=["pffn"])[0] == 1
    assert fused_by_default() == set(RACES) - races_of("resident-128")


def test_failed_row_wise_kernels_switch_everything_off(monkeypatch):
    run_verify(monkeypatch, failing=["norm-rope"])
    with warnings.catch_warnings(action="ignore"):
        assert not any(kernels_taken(problem) for problem in RACES.values())


@pytest.mark.parametrize("change", ["model", "kernels", b"", b"[1]", b'{"vit', b"\xff"])
def test_a_record_holds_only_whole_and_for_its_gpu_and_kernels(change, monkeypatch):
    run_verify(monkeypatch)
    assert trust.allows(0, "norm_linear")
    if change == "kernels":
        monkeypatch.setattr(cache, "fingerprint", lambda: "another")
    elif change != "model":
        trust.record_path(0).write_bytes(change)
    card = B200._replace(name="NVIDIA GB200") if change == "model" else B200
    with stand_in_gpu(card), pytest.warns(flashnorm.FallbackWarning):
        assert not trust.allows(0, "norm_linear")


def test_a_record_that_cannot_be_written_is_reported(monkeypatch, tmp_path, capsys):
    (tmp_path / "verified").touch()
    assert run_verify(monkeypatch)[0] == 1
    assert "FLASHNORM_CACHE_DIR" in capsys.readouterr().err


def test_hopper_needs_no_record_and_gets_none(monkeypatch, tmp_path):
    with stand_in_gpu(H100):
        assert all(kernels_taken(ALL_CHECKS[name]) - ROWWISE for name in ("vit", "long-d256", "rms-linear"))
        assert sorted(run_verify(monkeypatch)[1]) == sorted(ALL_CHECKS)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(("slower", "graphs"), [((), 1), (["resident-64, unmasked"], 2)])
def test_the_decision_is_traced_and_makes_a_graph_only_for_each_answer(slower, graphs, monkeypatch):
    run_verify(monkeypatch, slower=slower)
    problem, counter = ALL_CHECKS["vit"], CompileCounter()
    with traced_as_on_a_gpu():
        compiled = torch.compile(problem.call, fullgraph=True, backend=counter, dynamic=True)
        for length in (197, 230, 900, 1100):
            tensors = on_meta(replace(problem, queries=length, keys=length))
            assert compiled(flashnorm, tensors).shape == (problem.batch, length, 6, 64)
    assert counter.frame_count == graphs
