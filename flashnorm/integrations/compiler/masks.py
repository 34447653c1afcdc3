"""Tells whether a mask that the graph builds is the causal one at every length, or holds only 0 and 1.

It follows a square mask as three values: those below the diagonal, on it, and above it.
"""

import math
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from flashnorm.integrations.compiler import nodes
from flashnorm.integrations.compiler.nodes import match, same_sizes, shape, value

_OFFSETS = (-1, 0, 1)  # a key's position less its query's
_CONSTANTS = {"ones": 1, "new_ones": 1, "ones_like": 1, "zeros": 0, "new_zeros": 0, "zeros_like": 0}
_FILLED = {"full": 1, "new_full": 2, "full_like": 1}  # the argument that holds the value
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ELEMENTWISE = (*_COMPARISONS, "invert", "logical_not", "bitwise_not", "masked_fill", "where", "bool", "sub")
_KEEP_VALUES = ("cast", "copy", "expand", "getitem", "transpose", "permute", "tril", "triu")
_MOST_STEPS = 16


def _is_constant(x: Any) -> bool:
    return isinstance(x, (int, float))


def _counts_from_0(node: Node) -> bool:
    is_plain = nodes.name_of(node) == "arange" and node.kwargs.keys() <= {"dtype", "device"}
    return is_plain and node.args[:-1] in ((), (0,)) and value(node).dtype in (torch.int32, torch.int64)


class _Follower:
    def __init__(self, tokens: Any) -> None:
        self.tokens, self.steps = tokens, list[Node]()

    def enters(self, node: Any) -> bool:
        self.steps += [node] * isinstance(node, Node)
        return nodes.is_tensor(node) and len(self.steps) < _MOST_STEPS

    def positions(self, node: Any) -> Tensor | None:
        """Of the queries or of the keys, less the query's."""
        if not self.enters(node):
            return None
        source, sizes = nodes.reshaped(node) or node, (1, *shape(node))[-2:]
        if not self.enters(source) or not _counts_from_0(source) or not same_sizes(shape(source), (self.tokens,)):
            return None
        if same_sizes(sizes, (self.tokens, 1)):
            return torch.zeros(3, dtype=torch.int64)
        return torch.tensor(_OFFSETS) if same_sizes(sizes, (1, self.tokens)) else None

    def triangle(self, node: Node, name: str) -> Tensor | None:
        found = match(node, name)
        if not found or found[1] not in ((0, -1) if name == "tril" else (0, 1)) or (x := self.values(found[0])) is None:
            return None
        keeps = [offset <= found[1] if name == "tril" else offset >= found[1] for offset in _OFFSETS]
        return x.masked_fill(~torch.tensor(keeps), 0)

    def elementwise(self, node: Node, name: str) -> Tensor | None:
        if name in _COMPARISONS and len(node.args) == 2:
            first, second = map(self.positions, node.args)
            if first is not None and second is not None:
                return getattr(operator, name)(first, second)  # type: ignore[no-any-return]
        operands = [x if _is_constant(x) else self.values(x) for x in node.args]
        if node.kwargs or any(x is None for x in operands):
            return None
        function: Any = getattr(Tensor, name) if node.op == "call_method" else node.target
        return function(*operands)  # type: ignore[no-any-return]

    def values(self, node: Any) -> Tensor | None:
        if not self.enters(node) or not same_sizes(shape(node)[-2:], (self.tokens,) * 2):
            return None
        name, found = nodes.name_of(node), None
        if name in _CONSTANTS:
            found = torch.full((3,), _CONSTANTS[name])
        elif name in _FILLED:
            fill: Any = node.kwargs["fill_value"] if "fill_value" in node.kwargs else node.args[_FILLED[name]]
            found = torch.full((3,), fill, dtype=torch.float64) if _is_constant(fill) else None
        elif name in ("tril", "triu"):
            found = self.triangle(node, name)
        elif name in _ELEMENTWISE:
            found = self.elementwise(node, name)
        elif name in ("cast", "copy", "expand") or nodes.reshaped(node) is not None:
            found = self.values(node.args[0])
        return None if found is None else found.to(value(node).dtype)


def steps_that_give(mask: Any, tokens: Any, values: list[Any]) -> list[Node] | None:
    """Those that build it, if it has these values below the diagonal, on it, and above it."""
    follower = _Follower(tokens)
    found = follower.values(mask)
    if found is None or any(value(step).requires_grad for step in follower.steps if nodes.is_tensor(step)):
        return None
    return follower.steps if found.tolist() == values else None


def causal_steps(mask: Any, tokens: Any) -> list[Node] | None:
    """For `scaled_dot_product_attention`: if it lets each query see just the keys up to its own."""
    return steps_that_give(mask, tokens, [True, True, False] if value(mask).dtype == torch.bool else [0, 0, -math.inf])


def binary_steps(mask: Any, depth: int = 0) -> list[Node] | None:
    """Those that build it, if it can hold only 0 and 1."""
    if not nodes.is_tensor(mask) or value(mask).requires_grad or depth > _MOST_STEPS // 2:
        return None
    name, difference = nodes.name_of(mask), match(mask, "sub")
    if value(mask).dtype == torch.bool or name in _CONSTANTS:
        return [mask]
    if difference and nodes.number(difference[0]) == 1:
        operands = difference[1:]
    else:
        operands = match(mask, "mul") or (mask.args[:1] if name in _KEEP_VALUES or nodes.reshaped(mask) else ())
    found = [binary_steps(x, depth + 1) for x in operands]
    return [mask, *[step for steps in found for step in steps or ()]] if found and all(found) else None
