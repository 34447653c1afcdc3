"""`python -m flashnorm verify`. Each check has a process of its own, so that a hang or a fault stays contained."""

import os
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import torch

import flashnorm
from flashnorm.runtime import gpu, trust
from flashnorm.verify import accuracy
from flashnorm.verify.checks import ALL_CHECKS, RACES, checks_for, kernels_of
from flashnorm.verify.problems import Tensors

_RUNS, _SPIN_CYCLES = 15, 8_000_000  # the spin lets the host queue a whole step


def check_here(name: str) -> bool:
    problem = ALL_CHECKS[name]
    with flashnorm.backend("fused"):
        verdicts = accuracy.check(problem, problem.tensors("cuda"))
    print(*verdicts, sep="\n")
    return all(verdict.passed for verdict in verdicts)


def race_here(kernels: str) -> bool:
    """Prints the µs of a training step, fused and not. False if their results differ."""
    problem, times = RACES[kernels], []
    results: list[Tensors] = []
    tensors = problem.tensors("cuda")
    for run in range(2 * (_RUNS + 1)):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        with trust.withheld() if run % 2 else flashnorm.backend("fused"):
            torch.cuda._sleep(_SPIN_CYCLES)
            start.record()
            results = [*results[-1:], problem.run(flashnorm, tensors)]
            end.record()
        torch.cuda.synchronize()
        times.append(1e3 * start.elapsed_time(end))
    print(*(statistics.median(times[first::2]) for first in (2, 3)))
    fused, unfused = results
    return all(accuracy.Error.of(fused[name], x.double()).whole < 0.05 for name, x in unfused.items())


def _apart(function: str, name: str, time_limit: float) -> tuple[bool, str]:
    program = f"from flashnorm.verify import runner; raise SystemExit(not runner.{function}({name!r}))"
    try:
        child = subprocess.run(
            [sys.executable, "-c", program], capture_output=True, text=True, timeout=time_limit, check=False
        )
    except subprocess.TimeoutExpired:
        return False, f"no result after {time_limit:g} s\n"
    return child.returncode == 0, child.stdout + (child.stderr[-2000:] if child.returncode else "")


def _print_indented(report: str) -> None:
    print("".join(f"       {line}\n" for line in report.splitlines()), end="")


def _check(names: list[str], time_limit: float, verbose: bool) -> dict[str, bool]:
    outcomes = {}
    with ThreadPoolExecutor(max_workers=min(max((os.cpu_count() or 1) // 2, 1), 8)) as pool:
        reports = pool.map(lambda name: _apart("check_here", name, time_limit), names)
        for name, (outcomes[name], report) in zip(names, reports, strict=True):
            print(f"{'ok    ' if outcomes[name] else 'FAILED'} {name}", flush=True)
            if verbose or not outcomes[name]:
                _print_indented(report)
    return outcomes


def _race(kernels: str, time_limit: float) -> str:
    agreed, report = _apart("race_here", kernels, time_limit)
    if not agreed:
        print(f"FAILED {kernels}, when timed", flush=True)
        _print_indented(report)
        return trust.FAILED
    fused, unfused = map(float, report.split()[-2:])
    outcome = trust.FASTER if fused < unfused else trust.SLOWER
    print(f"{outcome} {kernels}: a training step takes {fused:.0f} µs fused, and {unfused:.0f} µs unfused", flush=True)
    return outcome


def _judge_kernels(passed: dict[str, bool], every_check: list[str], time_limit: float) -> dict[str, str]:
    """One failure condemns a family. It is timed, alone on the GPU, only if all of its checks ran and passed."""
    outcomes = {}
    for kernels in dict.fromkeys(kernels_of(ALL_CHECKS[name]) for name in passed):
        results = [passed.get(name) for name in every_check if kernels_of(ALL_CHECKS[name]) == kernels]
        if False in results:
            outcomes[kernels] = trust.FAILED
        elif all(results):
            outcomes[kernels] = trust.FASTER if kernels == trust.ROWWISE else _race(kernels, time_limit)
    return outcomes


def verify(names: list[str] | None, time_limit: float, verbose: bool) -> int:
    """The exit status: 0 if all went well, 1 if something failed, 2 if there is nothing to check on this machine."""
    if (obstacle := gpu.missing(fused=False)) is not None:
        print(f"Nothing to verify: {obstacle}. Calls still work here, without the kernels.", file=sys.stderr)
        return 2
    every_check = checks_for(gpu.generation(0))
    if unserved := [name for name in names or () if name not in every_check]:
        print(f"This GPU has no kernel for {', '.join(unserved)}.", file=sys.stderr)
        return 2
    names = list(dict.fromkeys(names or every_check))
    print(f"Checking {len(names)} configurations, forward and backward, on {gpu.describe(0).model}", flush=True)
    passed = _check(names, time_limit, verbose)
    print(f"{sum(passed.values())} passed, {len(names) - sum(passed.values())} failed")
    if gpu.generation(0) != "sm100":
        return int(not all(passed.values()))
    outcomes = _judge_kernels(passed, every_check, time_limit)
    try:
        print(f'Recorded in {trust.record(0, outcomes)}. In new processes, "auto" uses what passed and was faster.')
    except OSError as error:
        print(f"Cannot record the result ({error}); set FLASHNORM_CACHE_DIR.", file=sys.stderr)
        return 1
    return int(trust.FAILED in outcomes.values())
