"""A checkpoint's recomputation must save the same tensors as its forward, so it repeats that forward's decisions.

They are kept on PyTorch's record of the checkpoint, and go when that does. The reentrant kind has no such record, and
needs none: its forward saves nothing.
"""

import inspect
from collections import defaultdict
from collections.abc import Hashable
from typing import Any, TypeVar

from flashnorm.torch_private import saved_tensor_hooks

_Decision = TypeVar("_Decision")


class Region:
    """One run of a checkpointed function."""

    def __init__(self, frame: Any, is_recomputation: bool) -> None:
        self.decisions: dict[Hashable, list[Any]] = vars(frame).setdefault("flashnorm_decisions", {})
        self.is_recomputation, self._repeated = is_recomputation, defaultdict[Hashable, int](int)

    def decide(self, subject: Hashable, decision: _Decision) -> _Decision:
        """`decision`, or in a recomputation the forward's next one on this subject."""
        made = self.decisions.setdefault(subject, [])
        if not (self.is_recomputation and made):
            made.append(decision)
            return decision
        self._repeated[subject] += 1
        earlier: _Decision = made[min(self._repeated[subject], len(made)) - 1]
        return earlier


def _region_of(pack: Any) -> Region | None:
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__ or (), strict=True))
    if "frame" in cells:
        return Region(cells["frame"].cell_contents, is_recomputation=False)
    reference = cells.get("target_frame_ref")
    return None if reference is None else Region(reference.cell_contents(), is_recomputation=True)


def current_region() -> Region | None:
    """For eager code. Each run pushes a hook of its own, which packs what is saved."""
    if (hooks := saved_tensor_hooks(True)) is None or getattr(hooks[0], "__module__", None) != "torch.utils.checkpoint":
        return None
    if "flashnorm_region" not in (fields := vars(hooks[0])):
        fields["flashnorm_region"] = _region_of(inspect.unwrap(hooks[0]))
    region: Region | None = fields["flashnorm_region"]
    return region


def decided(subject: Hashable, decision: _Decision) -> _Decision:
    return decision if (region := current_region()) is None else region.decide(subject, decision)
