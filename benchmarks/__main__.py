"""Times flashnorm beside its peers, and writes results.json, results.md and chart.png."""

import argparse
import importlib.metadata
import json
from functools import partial
from pathlib import Path
from typing import Any

import torch

import flashnorm
from benchmarks import attention, linear, report, timing
from benchmarks.studies import STUDIES
from benchmarks.workload import OURS, Workload, require_gpu

WORKLOADS = attention.WORKLOADS | linear.WORKLOADS


def measure(workload: Workload, names: list[str], runs: int = 30) -> dict[str, dict[str, float]]:
    steps = {mode: {name: partial(getattr(workload, mode), name) for name in names} for mode in report.MODES}
    times = {mode: timing.side_by_side(steps[mode], runs) for mode in steps}
    return times | {"peak_bytes": {name: timing.peak_bytes(step) for name, step in steps["train"].items()}}


def measure_workload(name: str) -> dict[str, Any]:
    torch.compiler.reset()
    workload = WORKLOADS[name](1)
    figures = measure(workload, [*workload.contenders])
    for contender in workload.contenders:
        forward, train = (figures[mode][contender] for mode in report.MODES)
        print(f"  {contender:<26}forward {forward:6.0f} µs, training step {train:6.0f} µs", flush=True)
    return {"family": workload.family, "floor_bytes": workload.floor_bytes, **figures}


def measure_tenfold(name: str) -> dict[str, float]:
    torch.cuda.empty_cache()
    return {key: figures[OURS] for key, figures in measure(WORKLOADS[name](10), [OURS], runs=7).items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", action="append", choices=[*WORKLOADS, *STUDIES], help="may be repeated")
    parser.add_argument("--out", type=Path, default=Path("build/benchmark"), help="default: %(default)s")
    arguments = parser.parse_args()
    require_gpu()
    arguments.out.mkdir(parents=True, exist_ok=True)

    torch.manual_seed(0)
    names = arguments.only or [*WORKLOADS, *STUDIES]
    results: dict[str, Any] = {
        "gpu": torch.cuda.get_device_name(),
        "versions": {name: importlib.metadata.version(name) for name in ("torch", "flash-attn-4")},
        "copy_rate": timing.copy_bytes_per_microsecond(),
        "workloads": {},
        "studies": [],
    }

    def save() -> None:
        (arguments.out / "results.json").write_text(json.dumps(results, indent=1) + "\n")

    with flashnorm.backend("fused"):
        for number, name in enumerate(names, 1):
            print(f"[{number}/{len(names)}] {name}", flush=True)
            if name in WORKLOADS:
                results["workloads"][name] = measure_workload(name)
            else:
                title, heading, study = STUDIES[name]
                results["studies"].append({"title": title, "heading": heading, "rows": study()})
            save()
        # Last, since these leave the GPU hot.
        for name, workload in results["workloads"].items():
            print(f"{name}, ten times the size", flush=True)
            workload["tenfold"] = measure_tenfold(name)
            save()

    tables = report.tables(results)
    (arguments.out / "results.md").write_text(tables, encoding="utf-8")
    if report.of_family(results, "Attention"):
        report.draw_chart(results, arguments.out / "chart.png")
    print(f"\n{tables}\nWritten to {arguments.out}")


if __name__ == "__main__":
    main()
