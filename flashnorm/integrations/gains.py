"""Whether a call of ours is worth making in a model. How to run one is the plan's decision."""

from typing import Any

import torch
from torch import Tensor

from flashnorm.integrations.notes import Notes
from flashnorm.runtime.backend import HALF_DTYPES, current_backend
from flashnorm.runtime.plan import Plan, Route

# A layer's work, as tokens times width squared. With less, the host's time for our calls outweighs what the GPU saves.
LEAST_WORK, LEAST_WORK_WITH_RMS_NORM = 2**34, 2**32
TOO_SMALL = "the batch is too small to gain"
NOTHING_TO_FUSE = "it has no norm, RoPE or padding, and PyTorch's kernel is as fast in less memory"
_UNFUSED_ROUTES = ("cublas", "row-wise", "composed", "reference", "pytorch")


def least_work(has_rms_norm: bool, compiled: bool, dtype: torch.dtype) -> int:
    if not has_rms_norm:
        return LEAST_WORK
    if not compiled:
        return 0  # eager RMSNorm is many small launches, which cost the host more than ours
    return LEAST_WORK_WITH_RMS_NORM if dtype in HALF_DTYPES else LEAST_WORK


def hint(size: Any) -> int:
    """The size that a graph is traced with. This puts no guard on it."""
    return int(size.node.hint or 0) if isinstance(size, torch.SymInt) else int(size)


def is_too_small(tokens: int, width: int, least: int, x: Tensor) -> bool:
    return x.is_cuda and current_backend() == "auto" and tokens * width**2 < least


def _routes(plan: Plan) -> list[Route]:
    backward = plan.backward() if plan.keeping else None
    return [route for route in (plan.route, plan.route.closing, backward and backward.route) if route]


def why_no_gain(taken: Notes) -> str | None:
    """Over Inductor, whose passes are as fast as ours: some kernel of the call must be a fused one."""
    outcome = next(iter(taken.outcomes.values()), None)
    if not taken.on_gpu:
        return None
    if (plan := outcome() if callable(outcome) else outcome) is None:
        return "no kernel takes its shapes or dtypes"
    if any(route.name not in _UNFUSED_ROUTES for route in _routes(plan)):
        return None
    reason = next(iter(plan.route.unfused.values()), "it has nothing to fuse")
    return f"our plan for it is unfused too, since {reason}" if plan.program else str(reason)
