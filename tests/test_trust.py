"""What "auto" does on a Blackwell, before and after `verify`. The GPU and the checks' processes are stand-ins."""

import subprocess
import warnings

import pytest
import torch

import flashnorm
from flashnorm.attention import composed
from flashnorm.runtime import backend as routes
from flashnorm.runtime import cache, gpu, trust
from flashnorm.runtime.operator import forget_plans
from flashnorm.verify import runner
from flashnorm.verify.checks import ALL_CHECKS, RACES, checks_for, kernels_of
from tests.stand_in import B200, H100, kernels_in, on_meta, plans_of, stand_in_gpu, traced_as_on_a_gpu

ROWWISE = {"NormForward", "NormBackward", "SumParameterGradients"}


@pytest.fixture(autouse=True)
def blackwell(monkeypatch, tmp_path):
    monkeypatch.setenv("FLASHNORM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(gpu, "missing", lambda **_: None)
    monkeypatch.setattr(routes, "_warned", set())
    monkeypatch.setattr(composed, "_flash_attn_serves", lambda q: False)
    with stand_in_gpu(B200):
        yield


def run_verify(monkeypatch, names=None, failing=(), hanging=(), slower=()):
    """The exit status, and the names that got a process."""
    started = []

    def process(command, timeout, **_):
        name = command[-1].split("'")[1]
        started.append(name if "check_here" in command[-1] else f"race {name}")
        if started[-1] in hanging:
            raise subprocess.TimeoutExpired(command, timeout)
        return subprocess.CompletedProcess(
            command, int(started[-1] in failing), f"{300 if name in slower else 100} 200\n", ""
        )

    monkeypatch.setattr(runner.subprocess, "run", process)
    return runner.verify(names, 5, verbose=False), started


def kernels_taken(problem):
    forget_plans()  # as a new process would
    return set(kernels_in(plans_of(problem)))


EXAMPLES = {kernels_of(ALL_CHECKS[name]): ALL_CHECKS[name] for name in checks_for("sm100")}


def fused_by_default():
    with warnings.catch_warnings(action="ignore"):
        return {kernels for kernels, problem in EXAMPLES.items() if kernels_taken(problem) - ROWWISE}


def test_every_family_has_checks_and_a_race():
    assert set(EXAMPLES) == {*RACES, trust.ROWWISE}
    assert [kernels_of(problem) for problem in RACES.values()] == list(RACES)


def test_without_a_record_auto_takes_the_row_wise_kernels_and_says_so_once():
    with pytest.warns(flashnorm.FallbackWarning, match="python -m flashnorm verify") as caught:
        taken = [kernels_taken(problem) for problem in EXAMPLES.values()]
    assert all(taken) and set().union(*taken) == ROWWISE
    assert len(caught) == 1


def test_fused_needs_no_record_and_heeds_none():
    trust.record(0, dict.fromkeys(EXAMPLES, trust.FAILED))
    with flashnorm.backend("fused"):
        assert fused_by_default() == set(RACES)


def test_auto_takes_what_passed_and_won(monkeypatch):
    troubles = {"failing": ["vit", "race branches"], "hanging": ["pooling"], "slower": ["linear_norm"]}
    status, started = run_verify(monkeypatch, **troubles)
    assert status == 1
    assert not {"race resident-64", "race streaming-128", "long-d256"} & set(started)
    assert fused_by_default() == {"resident-128", "streaming-64", "norm_linear", "linear_norm_linear"}
    with warnings.catch_warnings(action="error"):
        kernels_taken(ALL_CHECKS["vit"])


def test_a_partial_run_can_switch_a_family_off_but_not_on(monkeypatch):
    assert run_verify(monkeypatch, ["vit"]) == (0, ["vit"])
    assert fused_by_default() == set()
    assert run_verify(monkeypatch)[0] == 0
    assert run_verify(monkeypatch, ["pffn"], failing=["pffn"])[0] == 1
    assert fused_by_default() == set(RACES) - {"resident-128"}
    assert run_verify(monkeypatch, ["long-d256"]) == (2, [])


def test_failed_row_wise_kernels_switch_everything_off(monkeypatch):
    run_verify(monkeypatch, failing=["norm-rope"])
    assert not any(kernels_taken(problem) for problem in EXAMPLES.values())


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
        assert fused_by_default() == set(RACES)
        assert run_verify(monkeypatch)[1].count("long-d256") == 1
    assert not any(tmp_path.iterdir())


def test_the_decision_is_traced_without_a_graph_break(monkeypatch):
    run_verify(monkeypatch)
    problem = ALL_CHECKS["vit"]
    with traced_as_on_a_gpu():
        compiled = torch.compile(problem.call, fullgraph=True, backend="eager")
        assert compiled(flashnorm, on_meta(problem)).shape == (problem.batch, problem.queries, 6, 64)
