"""A call as its tensors and one packed description, which is what every operator takes.

A call is a tree of tuples and named tuples. Its numbers stay outside the text, since a traced graph may have made them
symbolic. The text is a Python expression, so it means the same in another process.
"""

import functools
import sys
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any, NamedTuple

import torch

SIGNATURE = "SymInt[] sizes, float[] reals, str text"


class Description(NamedTuple):
    sizes: tuple[Any, ...]
    reals: tuple[Any, ...]
    text: str


def _text(x: Any, operands: list[Any], sizes: list[Any], reals: list[Any]) -> str:
    if isinstance(x, tuple):
        items = "".join([_text(item, operands, sizes, reals) + "," for item in x])
        return f"{type(x).__module__}.{type(x).__name__}({items})" if hasattr(x, "_fields") else f"({items})"
    if x is None or isinstance(x, (bool, torch.dtype)):
        return str(x)
    if isinstance(x, str):
        return repr(x)
    if isinstance(x, (int, torch.SymInt)):
        sizes.append(x)
        return "size()"
    if isinstance(x, (float, torch.SymFloat)):
        reals.append(x)
        return "real()"
    operands.append(x)
    return "operand()"


def pack(call: tuple[Any, ...]) -> tuple[list[Any], Description]:
    """Returns the operands, which are all leaves but the literals, and the description. torch.compile follows this."""
    operands: list[Any] = []
    sizes: list[Any] = []
    reals: list[Any] = []
    text = _text(call, operands, sizes, reals)
    return operands, Description(tuple(sizes), tuple(reals), text)


@functools.lru_cache(maxsize=1024)
def _compiled(text: str) -> CodeType:
    return compile(text, "<flashnorm: a description>", "eval")


def unpack(operands: Iterable[Any], sizes: Iterable[Any], reals: Iterable[Any], text: str) -> Any:
    takers = {"operand": iter(operands).__next__, "size": iter(sizes).__next__, "real": iter(reals).__next__}
    return eval(_compiled(text), {"__builtins__": {}, "flashnorm": sys.modules["flashnorm"], "torch": torch}, takers)


def mapped(tree: Any, function: Callable[[Any], Any]) -> Any:
    """The same tree of tuples, with `function` applied to each leaf."""
    if not isinstance(tree, tuple):
        return function(tree)
    items = [mapped(item, function) for item in tree]
    return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)


def leaves(tree: Any) -> list[Any]:
    return [leaf for item in tree for leaf in leaves(item)] if isinstance(tree, tuple) else [tree]
