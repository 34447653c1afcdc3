"""Which kernels `"auto"` may use. On Blackwell, that is what `python -m flashnorm verify` has recorded for this model
of GPU and this version of the kernels.

The record says of each family of kernels whether it passed its checks. Under the family's name and that of a class of
shapes, it says whether the family won its race there.
"""

import contextlib
import functools
import hashlib
import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from flashnorm.runtime import cache, gpu
from flashnorm.runtime.backend import Switch, current_backend, warn_once
from flashnorm.torch_private import runs_while_tracing

PASSED, FAILED, FASTER, SLOWER = "passed", "failed", "faster", "slower"
COSTS = "costs"
ROWWISE = "row-wise"  # these use nothing that is new in Blackwell, so they run unless they have failed

NEVER, ALWAYS, OPEN = "never", "always", "open"
SWITCHED_OFF = "`python -m flashnorm verify` has not switched its kernel on for this GPU"

override = Switch("")


class Costs(NamedTuple):
    """For the GEMMs' cost model. The first two are in multiply-adds of the tensor cores."""

    move: int  # of a 16-bit value to or from memory
    launch: int
    slowdown_percent: int  # of a fused main loop, against cuBLAS


def race_name(kernels: str, shapes: str) -> str:
    return f"{kernels}, {shapes}"


def record_path(index: int) -> Path:
    card = gpu.describe(index)
    key = hashlib.sha256(f"{card.model} {card.architecture} {cache.fingerprint()}".encode()).hexdigest()
    return cache.cache_directory() / "verified" / f"{key}.json"


def _read(path: Path) -> dict[str, Any]:
    """A missing or damaged record verifies nothing."""
    try:
        outcomes = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return outcomes if isinstance(outcomes, dict) else {}


@functools.cache
def recorded(index: int) -> dict[str, Any]:
    return _read(record_path(index))


def record(index: int, outcomes: Mapping[str, Any]) -> Path:
    """Other kernels keep their outcomes."""
    path = record_path(index)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch) / path.name
        draft.write_text(json.dumps({**_read(path), **outcomes}, indent=1) + "\n")
        draft.replace(path)
    recorded.cache_clear()
    return path


def measured_costs(card: gpu.Gpu) -> Costs | None:
    found = recorded(card.number).get(COSTS) if card.generation == "sm100" else None
    is_whole = isinstance(found, dict) and [*found] == [*Costs._fields] and {*map(type, found.values())} == {int}
    return Costs(**found) if found and is_whole else None


@runs_while_tracing
def _is_verified(index: int, kernels: str, shapes: str | None) -> bool:
    outcome = recorded(index).get(kernels)
    if kernels == ROWWISE:
        return outcome != FAILED
    if outcome is None:
        warn_once(
            "flashnorm's fused Blackwell kernels are off until they have been checked on this GPU: run "
            "`python -m flashnorm verify`. Until then, the norms take passes of their own."
        )
    if outcome == FAILED and shapes is None:
        warn_once(f"flashnorm's {kernels} kernels failed `verify` on this GPU, so their calls take a slow route.")
    return bool(outcome == PASSED and (shapes is None or recorded(index).get(race_name(kernels, shapes)) == FASTER))


def withheld() -> contextlib.AbstractContextManager[None]:
    """On any GPU, takes the route of a Blackwell that has no record."""
    return override.set_to(NEVER)


def forced() -> contextlib.AbstractContextManager[None]:
    """Takes the fused GEMMs wherever they can run, whatever they cost. Tests reach them so with small problems."""
    return override.set_to(ALWAYS)


def clearance(index: int, kernels: str) -> str:
    """What stands between a call and a family of kernels: NEVER, ALWAYS, OPEN, or the name to look up in the record.

    It is part of an operator's description, so that its backward sees what its forward saw.
    """
    if override.value == NEVER:
        return OPEN if kernels == ROWWISE else NEVER
    if override.value == ALWAYS:
        return ALWAYS
    return kernels if gpu.generation(index) == "sm100" and current_backend() != "fused" else OPEN


def is_open(index: int, clearance: str, shapes: str | None) -> bool:
    """With no class of `shapes`, it is enough that the kernels passed."""
    return clearance in (OPEN, ALWAYS) or (clearance != NEVER and _is_verified(index, clearance, shapes))


def allows_all(index: int) -> bool:
    return clearance(index, "any") in (OPEN, ALWAYS)


def allows(index: int, kernels: str, shapes: str | None = None) -> bool:
    return is_open(index, clearance(index, kernels), shapes)


def fingerprint(index: int) -> str:
    """Of all that decides which kernels this GPU may use."""
    card = gpu.describe(index)
    return f"{card} {recorded(index) if card.generation == 'sm100' else ''}"
