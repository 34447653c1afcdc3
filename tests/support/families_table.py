"""Writes the docs' table of families from the sweep over all architectures: make families"""

import re
import sys
import textwrap
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers as hf

from flashnorm.integrations.notes import PARTS
from tests.support.architectures import MODEL_TYPES, compare

INTRODUCTION = """# Families

`make families` writes this page. It builds each of the {types} model types of transformers {version} small, with
uneven weights, and with windows and multipliers that change the result. On a CPU it then compares the patched model's
output and gradients with the stock model's, on plain, padded and packed batches where the model takes them.

{equal} types are equal to stock, and {fusing} of those fuse something. None differs. `patch` refuses {refused}.
The sweep cannot build or feed the other {unbuilt}: most are made of several models, or need inputs of their own.
`patch` reads those by the same rules, and [`explain`](patch.md#reading-explain) tells what it does with yours.

A part is listed if some layer fuses it in every kind of batch. [Patching](patch.md#the-parts) says what the parts are.
On a GPU the head size counts too.
"""


def _paragraph(types):
    return textwrap.fill(", ".join(types), 120, break_on_hyphens=False)


def _heading(parts):
    if len(parts) in (0, len(PARTS)):
        return "All six parts" if parts else "Nothing"
    missing = [part for part in PARTS if part not in parts]
    return f"All but {', '.join(missing)}" if len(missing) < len(parts) else f"Only {', '.join(parts)}"


def page(outcomes):
    by_parts, nothing = defaultdict(list), []
    for name, outcome in outcomes.items():
        if outcome.fused:
            by_parts[tuple(part for part in PARTS if part in outcome.fused)].append(name)
        elif not outcome.not_built and not outcome.refusal:
            reason = outcome.reasons[0][1] if outcome.reasons else "its layers did not run"
            nothing.append(f"| {name} | {re.sub(r'[|`]', '', reason)} |")
    refused = [name for name, outcome in outcomes.items() if outcome.refusal]
    unbuilt = [name for name, outcome in outcomes.items() if outcome.not_built]
    fusing = sum(map(len, by_parts.values()))
    counts = {"equal": fusing + len(nothing), "fusing": fusing, "refused": len(refused), "unbuilt": len(unbuilt)}
    rows = sorted(by_parts.items(), key=lambda item: (-len(item[0]), -len(item[1])))
    sections = [
        INTRODUCTION.format(types=len(outcomes), version=hf.__version__, **counts),
        "## What is fused\n\n| Parts | Model types |\n| --- | --- |",
        *[f"| {_heading(parts)} | {', '.join(types)} |" for parts, types in rows],
        "\n## Patched, with nothing fused\n\n| Model type | The first reason |\n| --- | --- |",
        *nothing,
        f"\n## Refused\n\nThese have no repeated layer with both a norm and a linear layer.\n\n{_paragraph(refused)}",
        f"\n## Not compared\n\n{_paragraph(unbuilt)}\n",
    ]
    return "\n".join(sections)


if __name__ == "__main__":
    with ProcessPoolExecutor(initializer=torch.set_num_threads, initargs=(1,)) as pool:
        found = dict(zip(MODEL_TYPES, pool.map(compare, MODEL_TYPES, chunksize=4), strict=True))
    Path(sys.argv[1]).write_text(page(found), encoding="utf-8")
