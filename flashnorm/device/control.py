"""Run-time control flow for code that is otherwise plain Python."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Self, TypeVar

import cutlass
from cutlass import Boolean, Int32, cute

from flashnorm.device import ptx

Action = Callable[[], None]
_Job = TypeVar("_Job")


class Invariant:
    """An object that run-time branches and loops use but never change.

    The DSL assumes that a method call changes its object, and tries to carry the object out of the branch or loop.
    """

    def __extract_mlir_values__(self) -> list[object]:
        return []

    def __new_from_mlir_values__(self, values: list[object]) -> Self:
        return self


@cute.jit
def when(condition: Boolean, action: cutlass.Constexpr[Callable[[], None]]) -> None:
    """Only register tensors and memory carry results out of the branch."""
    if condition:
        action()


@cute.jit
def rarely(condition: Boolean, action: cutlass.Constexpr[Callable[[], None]]) -> None:
    """`when`, as a loop of 0 or 1 turns. ptxas may predicate a branch, whose instructions are then always issued."""
    for _ in cutlass.range(ptx.opaque(Int32(condition)), unroll=1):
        action()


@cute.jit
def either(condition: Boolean, action: cutlass.Constexpr[Callable[[bool], None]]) -> None:
    """Traces `action` for both values of the condition."""
    if condition:
        action(True)
    else:
        action(False)


@cute.jit
def for_each(first: Int32, end: Int32, step: Int32 | int, action: cutlass.Constexpr[Callable[[Int32], None]]) -> None:
    for index in cutlass.range(first, end, step, unroll=1):
        action(index)


def take_job(
    jobs: Sequence[_Job], workers: Callable[[_Job], Int32], worker: Int32, action: Callable[[_Job, Int32], None]
) -> None:
    """The jobs' workers are numbered on. `action` takes this one's job, and its number there."""
    for job in jobs:
        when((worker >= 0) & (worker < workers(job)), partial(action, job, worker))
        worker -= workers(job)
