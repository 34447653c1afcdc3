"""The windows and chunks in the code that builds a graph's mask.

The batch that a graph is traced with may be too short to show them, and a later one long enough.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

_ORDERINGS, _DIVISIONS = ("lt", "le", "gt", "ge"), ("floordiv", "floor_divide", "div", "mod", "remainder")


class Limit(NamedTuple):
    size: int  # it hides nothing in a batch of up to so many tokens
    reach: int | None  # how far a query sees, if it is a window as transformers writes one


def _name(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).strip("_")


def _size(operand: Any) -> int:
    value: Any = operand.meta.get("example_value") if isinstance(operand, fx.Node) else operand
    return int(value) if type(value) in (int, torch.SymInt) else 0  # the graph is then for this size alone


def _limit(node: fx.Node) -> Limit | None:
    name, comparisons = _name(node), [_name(user) for user in node.users if _name(user) in _ORDERINGS]
    counts = name in (*_ORDERINGS, *_DIVISIONS) or (name in ("add", "sub") and comparisons)
    if not counts or len(node.args) < 2 or not isinstance(node.meta.get("example_value"), Tensor):
        return None
    if (size := max(map(_size, node.args[:2]))) < 2:
        return None
    if name == "sub" and set(comparisons) == {"gt"}:
        return Limit(size, size - 1)
    is_distance = isinstance(node.args[0], fx.Node) and _name(node.args[0]) == "abs"
    return Limit(size, {"le": size, "lt": size - 1}.get(name) if is_distance else None)


def limits_in(nodes: list[fx.Node]) -> tuple[Limit, ...]:
    return tuple(dict.fromkeys(filter(None, map(_limit, nodes))))
