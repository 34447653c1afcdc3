"""Whether a call of ours is worth making in a model. How to run one is the plan's decision."""

from typing import Any

import torch

from flashnorm.integrations.notes import Notes, plan_in
from flashnorm.runtime.plan import Plan
from flashnorm.runtime.seeds import DropoutFields

NOTHING_TO_FUSE = "it has no norm, RoPE or padding, and PyTorch's kernel is as fast in less memory"
_UNFUSED_ROUTES = ("cublas", "row-wise", "composed", "reference", "pytorch")


def hint(size: Any) -> int:
    """The size that a graph is traced with. This puts no guard on it."""
    return int(size.node.hint or 0) if isinstance(size, torch.SymInt) else int(size)


def _has_dropout(plan: Plan) -> bool:
    return plan.request is not None and DropoutFields.__name__ in plan.request.description.text


def why_no_gain(taken: Notes) -> str | None:
    """Over Inductor, whose passes are as fast as ours: some kernel of the call must be a fused one."""
    if not taken.on_gpu:
        return None
    plans = [plan for outcome in taken.outcomes.values() if (plan := plan_in(outcome, whole=True)) is not None]
    if not plans:
        return "no kernel takes its shapes or dtypes"
    # A reentrant checkpoint's forward has no backward, and must draw the masks that its recomputation does.
    backwards = [backward for plan in plans if not _has_dropout(plan) and (backward := plan.backward())]
    if any(route.name not in _UNFUSED_ROUTES for plan in plans + backwards for route in plan.routes):
        return None
    reason = next(
        (why for plan in plans for route in plan.routes for why in route.unfused.values()), "it has nothing to fuse"
    )
    return f"our plan for it is unfused too, since {reason}" if plans[0].program else str(reason)
