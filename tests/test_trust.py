"""What "auto" does on a Blackwell, before and after `verify`. The GPU and the checks' processes are stand-ins."""

import subprocess
import warnings
from types import SimpleNamespace

import pytest
import torch

import flashnorm
from flashnorm.runtime import cache, gpu, routes, trust
from flashnorm.verify import runner
from flashnorm.verify.checks import ALL_CHECKS, RACES, checks_for, kernels_of
from tests.problems import OurOperators

ROWWISE = {"norm_rope", "norm_rope_backward"}


@pytest.fixture(autouse=True)
def blackwell(monkeypatch, tmp_path):
    properties = SimpleNamespace(name="NVIDIA B200", major=10, minor=0, multi_processor_count=148)
    monkeypatch.setenv("FLASHNORM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(gpu, "_properties", lambda index: properties)
    monkeypatch.setattr(gpu, "missing", lambda: None)
    monkeypatch.setattr(routes, "_warned", set())
    for module in ("attention.interface", "gemm.interface", "gemm.branches", "rowwise.interface"):
        monkeypatch.setattr(f"flashnorm.{module}.choose_route", lambda x, why: "composed" if why() else "fused")
    trust._recorded.cache_clear()
    yield properties
    trust._recorded.cache_clear()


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


def operators_of(problem):
    tensors = {name: x.to("meta") for name, x in problem.tensors("meta" if hasattr(problem, "rows") else "cpu").items()}
    with OurOperators() as recorded:
        problem.run(flashnorm, tensors)
    return {operator.name().partition("::")[2] for operator, _ in recorded.calls}


EXAMPLES = {kernels_of(ALL_CHECKS[name]): ALL_CHECKS[name] for name in checks_for("sm100")}


def fused_by_default():
    with warnings.catch_warnings(action="ignore"):
        return {kernels for kernels, problem in EXAMPLES.items() if operators_of(problem) - ROWWISE}


def test_every_family_has_checks_and_a_race():
    assert set(EXAMPLES) == {*RACES, trust.ROWWISE}
    assert [kernels_of(problem) for problem in RACES.values()] == list(RACES)


def test_without_a_record_auto_takes_the_row_wise_kernels_and_says_so_once():
    with pytest.warns(flashnorm.FallbackWarning, match="python -m flashnorm verify") as caught:
        taken = [operators_of(problem) for problem in EXAMPLES.values()]
    assert taken == [ROWWISE] * len(EXAMPLES)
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
        operators_of(ALL_CHECKS["vit"])


def test_a_partial_run_can_switch_a_family_off_but_not_on(monkeypatch):
    assert run_verify(monkeypatch, ["vit"]) == (0, ["vit"])
    assert fused_by_default() == set()
    assert run_verify(monkeypatch)[0] == 0
    assert run_verify(monkeypatch, ["pffn"], failing=["pffn"])[0] == 1
    assert fused_by_default() == set(RACES) - {"resident-128"}
    assert run_verify(monkeypatch, ["long-d256"]) == (2, [])


def test_failed_row_wise_kernels_switch_everything_off(monkeypatch):
    run_verify(monkeypatch, failing=["norm-rope"])
    assert not any(operators_of(problem) for problem in EXAMPLES.values())


@pytest.mark.parametrize("change", ["model", "kernels", b"", b"[1]", b'{"vit', b"\xff"])
def test_a_record_holds_only_whole_and_for_its_gpu_and_kernels(change, blackwell, monkeypatch):
    run_verify(monkeypatch)
    assert trust.allows(0, "norm_linear")
    if change == "model":
        blackwell.name = "NVIDIA GB200"
    elif change == "kernels":
        monkeypatch.setattr(cache, "fingerprint", lambda: "another")
    else:
        trust.record_path(0).write_bytes(change)
    trust._recorded.cache_clear()
    with pytest.warns(flashnorm.FallbackWarning):
        assert not trust.allows(0, "norm_linear")


def test_a_record_that_cannot_be_written_is_reported(monkeypatch, tmp_path, capsys):
    (tmp_path / "verified").touch()
    assert run_verify(monkeypatch)[0] == 1
    assert "FLASHNORM_CACHE_DIR" in capsys.readouterr().err


def test_hopper_needs_no_record_and_gets_none(blackwell, monkeypatch, tmp_path):
    blackwell.major = 9
    assert fused_by_default() == set(RACES)
    assert run_verify(monkeypatch)[1].count("long-d256") == 1
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("capability", "architecture"), [((10, 0), "sm_100a"), ((10, 3), "sm_103a"), ((12, 0), ""), ((8, 0), "")]
)
def test_which_gpus_have_kernels(capability, architecture, blackwell):
    blackwell.major, blackwell.minor = capability
    assert (gpu.architecture(0), gpu.unsupported(0) is None) == (architecture, bool(architecture))


def test_the_decision_is_traced_without_a_graph_break(monkeypatch):
    run_verify(monkeypatch)
    torch.compiler.reset()
    problem = ALL_CHECKS["rms-linear"]
    compiled = torch.compile(problem.call, fullgraph=True, backend="eager")
    assert compiled(flashnorm, problem.tensors("meta"))[0].shape == (problem.rows, problem.widths[0])
