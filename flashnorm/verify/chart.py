"""A bar chart of times, for `compare` and the benchmark."""

import os
import textwrap
from collections.abc import Mapping

MODES = {"forward": "Forward", "train": "Training step"}
_SERIES = {
    "unfused": ("best peer + compiled norms", "#8c8c8c"),
    "bare": ("best peer, no norms at all", "#cfcfcf"),
    "fused": ("flashnorm, norms included", "#d9480f"),
}


def best(figures: Mapping[str, float], role: str) -> float:
    """The fastest of a role's contenders stands for it."""
    return min(value for name, value in figures.items() if name.startswith(f"{role}:"))


def draw(workloads: Mapping[str, Mapping[str, Mapping[str, float]]], title: str, path: str | os.PathLike[str]) -> None:
    """`workloads` has µs by mode and contender."""
    from matplotlib.figure import Figure  # noqa: PLC0415

    figure = Figure(figsize=(10, 1.3 + 0.5 * max(len(workloads), 3)), layout="constrained")
    for axes, (mode, heading) in zip(figure.subplots(1, 2, sharey=True), MODES.items(), strict=True):
        for slot, (role, (label, colour)) in enumerate(_SERIES.items()):
            positions = [row + 0.28 * (slot - 1) for row in range(len(workloads))]
            times = [best(workload[mode], role) for workload in workloads.values()]
            axes.bar_label(axes.barh(positions, times, 0.27, label=label, color=colour), fmt=" %.0f", fontsize=8)
        axes.set(title=heading, xlabel="µs (lower is better)", ylim=(len(workloads) - 0.5, -0.5))
        axes.set_yticks(range(len(workloads)), list(workloads))
        axes.margins(x=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle("\n".join(textwrap.fill(line, 120) for line in title.splitlines()), fontsize=10)
    figure.savefig(path, dpi=110)
