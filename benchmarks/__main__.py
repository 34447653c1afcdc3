"""Times flashnorm beside its peers, and writes results.json, results.md and chart.png."""

import argparse
import importlib.metadata
import json
from pathlib import Path
from typing import Any

import torch

import flashnorm
from benchmarks import attention, linear, report
from benchmarks.studies import STUDIES
from benchmarks.workload import require_gpu
from flashnorm.verify import chart, timing
from flashnorm.verify.comparing import compare_invocation, measure
from flashnorm.verify.contenders import OURS

WORKLOADS = attention.WORKLOADS | linear.WORKLOADS


def measure_workload(name: str) -> dict[str, Any]:
    torch.compiler.reset()
    workload = WORKLOADS[name](1)
    print(found := compare_invocation(workload.invocation, with_own_attention=True), end="\n\n", flush=True)
    if not found:
        raise SystemExit(f"The peers' values for {name} differ from ours.")
    sizes = {"family": workload.family, "floor_bytes": workload.floor_bytes}
    return sizes | found.microseconds | {"peak_bytes": found.peak_bytes}


def measure_tenfold(name: str) -> dict[str, float]:
    torch.cuda.empty_cache()
    (workload := WORKLOADS[name](10)).train(OURS)
    times, peaks = measure(workload, [OURS], runs=7)
    return {mode: figures[OURS] for mode, figures in times.items()} | {"peak_bytes": peaks[OURS]}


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
    if drawn := report.of_family(results, "Attention"):
        chart.draw(drawn, f"{results['gpu']}, bf16", arguments.out / "chart.png")
    print(f"\n{tables}\nWritten to {arguments.out}")


if __name__ == "__main__":
    main()
