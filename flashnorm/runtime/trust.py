"""Which kernels `"auto"` may use. On Blackwell, that is what `python -m flashnorm verify` has recorded for this model
of GPU and this version of the kernels."""

import contextlib
import functools
import hashlib
import json
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from flashnorm.runtime import cache, gpu
from flashnorm.runtime.routes import current_backend, runs_while_tracing, warn_once

FASTER, SLOWER, FAILED = "faster", "slower", "failed"
ROWWISE = "row-wise"  # these use nothing that is new in Blackwell, so they run unless they have failed

_withheld = False


def attention_kernels(resident: bool, head_dim: int) -> str:
    return f"{'resident' if resident else 'streaming'}-{head_dim}"


def record_path(index: int) -> Path:
    key = hashlib.sha256(f"{gpu.model(index)} {gpu.architecture(index)} {cache.fingerprint()}".encode()).hexdigest()
    return cache.cache_directory() / "verified" / f"{key}.json"


def _read(path: Path) -> dict[str, str]:
    """A missing or damaged record verifies nothing."""
    try:
        outcomes = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return outcomes if isinstance(outcomes, dict) else {}


@functools.cache
def _recorded(index: int) -> dict[str, str]:
    return _read(record_path(index))


def record(index: int, outcomes: Mapping[str, str]) -> Path:
    """Other kernels keep their outcomes."""
    path = record_path(index)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch) / path.name
        draft.write_text(json.dumps({**_read(path), **outcomes}, indent=1) + "\n")
        draft.replace(path)
    _recorded.cache_clear()
    return path


@runs_while_tracing
def _is_verified(index: int, kernels: str) -> bool:
    outcome = _recorded(index).get(kernels)
    if kernels == ROWWISE:
        return outcome != FAILED
    if outcome is None:
        warn_once(
            "flashnorm's fused Blackwell kernels are off until they have been checked on this GPU: run "
            "`python -m flashnorm verify`. Until then, the norms take passes of their own."
        )
    return outcome == FASTER


@contextlib.contextmanager
def withheld() -> Iterator[None]:
    """On any GPU, takes the route of a Blackwell that has no record."""
    global _withheld  # noqa: PLW0603
    previous, _withheld = _withheld, True
    try:
        yield
    finally:
        _withheld = previous


def allows(index: int, kernels: str) -> bool:
    if _withheld:
        return kernels == ROWWISE
    return not gpu.is_blackwell(index) or current_backend() == "fused" or _is_verified(index, kernels)
