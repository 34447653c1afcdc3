"""A call's plan. Execution, `explain` and the tests all read the same one."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from flashnorm.runtime.placeholders import end_rehearsal


class Route(NamedTuple):
    """What a planner decides, besides the program that it writes."""

    name: str  # a family of kernels, or "cublas"; with no operator, "composed" or "reference"
    unfused: Mapping[str, str] = {}  # the norms and sums that take a pass of their own, and why
    precision: str = ""  # of its products, where FP8 is allowed: that, or why not


class Plan(NamedTuple):
    routes: tuple[Route, ...]  # one for each of a block's fusions
    program: Any = None  # a program.Program, unless PyTorch runs the whole call
    backward: Callable[[], "Plan | None"] = lambda: None  # for contiguous gradients of all results
    keeping: Any = None  # an autograd.Keeping, for a forward that has a backward
    request: Any = None  # the operator.Request that it answers

    @property
    def route(self) -> Route:
        return self.routes[0]

    def part(self, first: int, count: int = 1) -> "Plan":
        """With only these fusions' routes."""
        if self.program is None:
            return self
        routes = self.routes[first : first + count]
        return self._replace(routes=routes, backward=lambda: (whole := self.backward()) and whole.part(first, count))

    @property
    def kernels(self) -> list[str]:
        """By name, without the one that zeroes the workspace."""
        return [] if self.program is None else [x.name for x in self.program.kernels if x.name != "Zero"]


recorders: list[list[Plan]] = []


@contextlib.contextmanager
def recording() -> Iterator[list[Plan]]:
    """Collects the plans of the eager calls inside the block, from every thread."""
    plans: list[Plan] = []
    recorders.append(plans)
    try:
        yield plans
    finally:
        recorders[:] = [other for other in recorders if other is not plans]


class _Latest(threading.local):
    plan: Plan | Callable[[], Plan] | None = None  # a call on a tracer's tensors is planned only if someone asks


latest = _Latest()


def take_latest() -> Plan | Callable[[], Plan] | None:
    """The plan of this thread's last call, if it has not been taken."""
    if torch.compiler.is_dynamo_compiling():
        return None
    plan, latest.plan = latest.plan, None
    return plan


def note(plan: Plan) -> None:
    latest.plan = plan
    for plans in recorders:
        plans.append(plan)


def note_unfused(route: str, reason: str) -> None:
    """For a call whose route is decided before any operator."""
    if not torch.compiler.is_dynamo_compiling():
        end_rehearsal()
        note(Plan((Route(route, {"norm": reason}),)))
