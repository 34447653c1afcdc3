"""`python -m flashnorm verify`. Each check has a process of its own, so that a hang or a fault stays contained."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import flashnorm
from flashnorm.runtime import gpu, trust
from flashnorm.verify import accuracy
from flashnorm.verify.checks import ALL_CHECKS, CHECKS, DECODING_CHECKS, checks_for, race_of
from flashnorm.verify.info import facts
from flashnorm.verify.races import costs_here, race_here, races


def check_here(name: str) -> bool:
    problem = ALL_CHECKS[name]
    # A Blackwell's measured costs must not send a family's check to cuBLAS.
    is_gemm = name not in CHECKS | DECODING_CHECKS and race_of(problem).kernels != trust.ROWWISE
    with flashnorm.backend("fused"), trust.forced() if is_gemm else contextlib.nullcontext():
        verdicts = accuracy.check(problem, problem.tensors("cuda"))
    print(*verdicts, sep="\n")
    return all(verdict.passed for verdict in verdicts)


def _apart(function: Callable[[str], bool], name: str, time_limit: float) -> tuple[bool, str]:
    program = f"from {function.__module__} import {function.__name__} as run; raise SystemExit(not run({name!r}))"
    try:
        child = subprocess.run(
            [sys.executable, "-c", program], capture_output=True, text=True, timeout=time_limit, check=False
        )
    except subprocess.TimeoutExpired:
        return False, f"no result after {time_limit:g} s\n"
    return child.returncode == 0, child.stdout + (child.stderr[-2000:] if child.returncode else "")


def _print_indented(report: str) -> None:
    print("".join(f"       {line}\n" for line in report.splitlines()), end="")


class _Run:
    """What has been found so far: `outcomes` for the record, and `report` for a person."""

    def __init__(self, time_limit: float) -> None:
        self.time_limit = time_limit
        self.outcomes: dict[str, Any] = {}
        self.report: dict[str, Any] = {"checks": {}, "timings": {}, "record": self.outcomes}

    def check(self, names: list[str], verbose: bool) -> dict[str, bool]:
        passed = {}
        with ThreadPoolExecutor(max_workers=min(max((os.cpu_count() or 1) // 2, 1), 8)) as pool:
            results = pool.map(lambda name: _apart(check_here, name, self.time_limit), names)
            for name, (passed[name], output) in zip(names, results, strict=True):
                self.report["checks"][name] = {"passed": passed[name], "output": output.splitlines()}
                print(f"{'ok    ' if passed[name] else 'FAILED'} {name}", flush=True)
                if verbose or not passed[name]:
                    _print_indented(output)
        return passed

    def _time(self, function: Callable[[str], bool], name: str) -> dict[str, Any] | None:
        """Alone on the GPU."""
        succeeded, output = _apart(function, name, self.time_limit)
        figures: dict[str, Any] | None = json.loads(output.splitlines()[-1]) if succeeded else None
        self.report["timings"][name] = figures or {"output": output.splitlines()}
        if not succeeded:
            print(f"FAILED {name}, when timed", flush=True)
            _print_indented(output)
        return figures

    def _race(self, name: str) -> bool:
        """Whether it ran to its end."""
        if (times := self._time(race_here, name)) is None:
            return False
        fused, unfused = times["fused"], times["unfused"]
        self.outcomes[name] = outcome = trust.FASTER if fused < unfused else trust.SLOWER
        print(f"{outcome} {name}: a training step takes {fused:.0f} µs fused, and {unfused:.0f} µs unfused", flush=True)
        return True

    def judge(self, passed: dict[str, bool], every_check: list[str]) -> None:
        """One failure condemns a family. It is timed only if all of its checks ran and passed."""
        every_race = races()
        family = {name: race_of(problem).kernels for name, problem in (ALL_CHECKS | every_race).items()}
        for kernels in dict.fromkeys(family[name] for name in passed):
            results = [passed.get(name) for name in every_check if family[name] == kernels]
            if False in results:
                self.outcomes[kernels] = trust.FAILED
            elif all(results):
                finished = all(self._race(name) for name in every_race if family[name] == kernels)
                self.outcomes[kernels] = trust.PASSED if finished else trust.FAILED
        if self.outcomes.get("linear_norm") == trust.PASSED:
            self.outcomes[trust.COSTS] = self._time(costs_here, trust.COSTS)

    def record(self) -> bool:
        try:
            path = trust.record(0, self.outcomes)
        except OSError as error:
            print(f"Cannot record the result ({error}); set FLASHNORM_CACHE_DIR.", file=sys.stderr)
            return False
        print(f'Recorded in {path}. In new processes, "auto" uses what passed, unless a peer was faster.')
        return True


def verify(names: list[str] | None, time_limit: float, verbose: bool, report: Path | None = None) -> int:
    """The exit status: 0 if all went well, 1 if something failed, 2 if there is nothing to check on this machine."""
    if (obstacle := gpu.missing(fused=False)) is not None:
        print(f"Nothing to verify: {obstacle}. Calls still work here, without the kernels.", file=sys.stderr)
        return 2
    every_check = checks_for(gpu.generation(0))
    if unserved := [name for name in names or () if name not in every_check]:
        print(f"This GPU has no kernel for {', '.join(unserved)}.", file=sys.stderr)
        return 2
    names, run = list(dict.fromkeys(names or every_check)), _Run(time_limit)
    print(f"Checking {len(names)} configurations, forward and backward, on {gpu.describe(0).model}", flush=True)
    passed = run.check(names, verbose)
    print(f"{sum(passed.values())} passed, {len(names) - sum(passed.values())} failed")
    went_well = all(passed.values())
    if gpu.generation(0) == "sm100":
        run.judge(passed, every_check)
        went_well = run.record() and not any(x in (trust.FAILED, None) for x in run.outcomes.values())
    if report is not None:
        report.write_text(json.dumps({"machine": facts(), **run.report}, indent=2) + "\n")
    return int(not went_well)
