"""Compiles a call's other routes in the background, once its lengths are seen to change.

Otherwise training would stall whenever a length first takes another kernel, which can be many steps in.
"""

import contextlib
from collections.abc import Hashable
from typing import Any

import torch

from flashnorm.runtime import cache
from flashnorm.runtime.backend import HALF_DTYPES
from flashnorm.runtime.signature import Kernel

_MOST_KINDS = 4096

_plans_made: dict[Hashable, int] = {}  # by a kind of call


def other_kernels(request: Any) -> list[Kernel]:
    """Those of an `operator.Request` with each choice reversed, and then with each further one that this opens."""
    kernels: list[Kernel] = []
    pending: list[tuple[frozenset[Hashable], set[Hashable]]] = [(frozenset(), set())]
    for reversed_choices, known in pending:
        with contextlib.suppress(
            ArithmeticError, AssertionError, LookupError, ValueError
        ):  # no length gives that route
            build, _, results, _ = request.written(reversed_choices)
            kernels += build.finish(results).kernels
            opened = [choice for choice in build.choices if choice not in known]
            pending += [(reversed_choices | {choice}, known | {*opened}) for choice in opened]
    return [*dict.fromkeys(kernels)]


def note_new_plan(request: Any) -> None:
    # A backward's fp32 tensors may be statistics, whose last size is a length.
    dtypes = HALF_DTYPES if request.operator.derivative is None else (*HALF_DTYPES, torch.float32)
    widths = tuple([(dtype, shape[-1:]) for dtype, shape, *_ in request.layouts if dtype in dtypes])
    kind = request.operator, request.description.text, request.for_backward, request.card, widths
    if len(_plans_made) >= _MOST_KINDS:
        _plans_made.clear()
    _plans_made[kind] = _plans_made.get(kind, 0) + 1
    if _plans_made[kind] == 2:
        cache.compile_in_background(other_kernels(request))
