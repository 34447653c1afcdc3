"""The benchmark's tables, from its raw results."""

from typing import Any

from flashnorm.verify.chart import MODES, best

Results = dict[str, Any]


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] + ["---:"] * (len(header) - 1), *rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def of_family(results: Results, family: str) -> Results:
    return {name: workload for name, workload in results["workloads"].items() if workload["family"] == family}


def _time_row(name: str, times: dict[str, float], floor: float) -> dict[str, str]:
    ours, bare, unfused = (best(times, role) for role in ("fused", "bare", "unfused"))
    figures = {"flashnorm": ours, "Floor": floor, "Bare": bare, "Unfused": unfused}
    if any(contender.startswith("own") for contender in times):
        figures |= {"Own bare": best(times, "own bare"), "Own unfused": best(times, "own unfused")}
    return {
        "Workload": name,
        **{heading: f"{value:.0f}" for heading, value in figures.items()},
        "Over floor": f"{ours / floor:.2f}",
        "Hidden": f"{(unfused - ours) / (unfused - bare):.0%}" if unfused > 1.02 * bare else "",
        "Speed-up": f"{unfused / ours:.2f}",
    }


def tables(results: Results) -> str:
    workloads = results["workloads"]
    text = f"# Benchmark results\n\n{results['gpu']}, copy rate {results['copy_rate'] / 1e6:.2f} TB/s; "
    text += ", ".join(f"{name} {version}" for name, version in results["versions"].items()) + ".\n"
    for family in dict.fromkeys(workload["family"] for workload in workloads.values()):
        for mode, title in MODES.items():
            rate = results["copy_rate"] / (1 if mode == "forward" else 3)
            timed = [_time_row(n, w[mode], w["floor_bytes"] / rate) for n, w in of_family(results, family).items()]
            text += f"\n## {family}: {title.lower()}, µs\n\n{table([*timed[0]], [[*row.values()] for row in timed])}"
    rows = [
        [name, *(f"{best(w['peak_bytes'], role) / 2**20:.0f}" for role in ("fused", "unfused"))]
        for name, w in workloads.items()
    ]
    text += f"\n## Peak memory of a training step, MiB\n\n{table(['Workload', 'flashnorm', 'Unfused'], rows)}"
    rows = [
        [name, *(f"{w['tenfold'][key] / best(w[key], 'fused'):.1f}" for key in (*MODES, "peak_bytes"))]
        for name, w in workloads.items()
    ]
    text += f"\n## Growth with ten times the rows\n\n{table(['Workload', *MODES.values(), 'Memory'], rows)}"
    for study in results["studies"]:
        header = [study["heading"], *next(iter(study["rows"].values()))]
        rows = [[label, *(f"{value:.0f}" for value in row.values())] for label, row in study["rows"].items()]
        text += f"\n## {study['title']}, µs\n\n{table(header, rows)}"
    return text
