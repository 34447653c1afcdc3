"""What identifies a compiled kernel. The types of its arguments come from the arguments that a plan gives it."""

from typing import Any, NamedTuple

import torch


class TensorType(NamedTuple):
    """A kernel gets its address, and then among the constants its sizes and all strides but the last, which is 1."""

    dtype: torch.dtype
    rank: int
    width: int | None  # the last size, if the kernel is compiled for it
    unit: int  # bytes, on whose multiples its rows start


class Kernel(NamedTuple):
    """Its repr identifies it."""

    module: str
    name: str  # of the class, which takes the config
    config: Any
    parameters: tuple[tuple[str, Any], ...]  # by keyword: a TensorType, int, float or None, or a tuple of such
    architecture: str


def rebuilt(like: tuple[Any, ...] | list[Any], items: list[Any]) -> tuple[Any, ...]:
    """A named tuple keeps its class."""
    return type(like)(*items) if hasattr(like, "_fields") else tuple(items)  # type: ignore[return-value]
