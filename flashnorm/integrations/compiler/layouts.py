"""Follows a tensor through permutations and joins, and gives a call's result the layout that the graph expects."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Node

from flashnorm import torch_private
from flashnorm.integrations import gains
from flashnorm.integrations.compiler import nodes
from flashnorm.integrations.compiler.nodes import same_sizes, shape, value
from flashnorm.integrations.graph_calls import in_graph
from flashnorm.runtime.views import contiguous_strides

Order = tuple[int, ...]  # the dimensions that hold any batch, the tokens and the heads


def before_moves(x: Node, order: Order) -> tuple[Node, Order]:
    """Through copies, and through permutations that leave the channels last."""
    while True:
        if (source := nodes.copied(x)) is not None:
            x = source
        elif (moved := nodes.permutation(x)) is not None and moved[1][-1] == len(order):
            x, order = moved[0], tuple([moved[1][dim] for dim in order])
        else:
            return x, order


class Join(NamedTuple):
    """`result = cat(streams, 1).unflatten(-1, heads).permute(dims)`, for two streams of [B, S, N]."""

    result: Node
    streams: list[Node]
    heads: tuple[int, ...]
    dims: tuple[int, ...]


def _before_cut(heads: Node) -> Node | None:
    """[B, S, N], if these are its heads."""
    flat = nodes.first_operand(heads, "reshape")
    return flat if flat is not None and same_sizes(shape(flat)[:-1], shape(heads)[:2]) else None


def _two_joined(node: Node) -> tuple[Sequence[Node], int | None] | None:
    """With the dimension that they are joined along."""
    found = nodes.match(node, "cat")
    if not found or not isinstance(found[0], (tuple, list)) or len(found[0]) != 2:
        return None
    are_alike = all(nodes.is_float(x) and len(shape(x)) == len(shape(node)) for x in found[0])
    return (found[0], nodes.axis(found[1], node)) if are_alike else None


def join_before(heads: Node) -> Join | None:
    """The streams may be cut into heads before they are joined, or after."""
    if not nodes.is_float(heads) or len(shape(heads)) != 4:
        return None
    result = before_moves(heads, (0, 1, 2))[0]
    if (flat := _before_cut(result)) is not None and (found := _two_joined(flat)) and found[1] == 1:
        return Join(result, [*found[0]], tuple(map(int, shape(result)[2:])), (0, 1, 2, 3))
    if (found := _two_joined(result)) is None:
        return None
    (first, order), (second, other) = [before_moves(x, (0, 1, 2)) for x in found[0]]
    streams = [flat for x in (first, second) if (flat := _before_cut(x)) is not None]
    if len(streams) != 2 or order != other or found[1] != order.index(1):
        return None
    return Join(result, streams, tuple(map(int, shape(first)[2:])), (*order, 3))


def _is_contiguous(x: Tensor, dims: Sequence[int]) -> bool:
    return same_sizes(tuple([x.stride(dim) for dim in dims]), contiguous_strides(tuple([x.shape[dim] for dim in dims])))


def storages(candidates: Iterable[Node]) -> set[object]:
    examples = [x for found in map(value, candidates) for x in (found if isinstance(found, (tuple, list)) else [found])]
    return {torch_private.storage_key(x) for x in examples if nodes.is_tensor(x)}


def _may_keep_layout(result: Node, ours: Tensor) -> bool:
    """Whether the graph only permutes it, for a kernel of ours or for a contiguous copy that `ours` makes needless."""
    dims: Sequence[int] = range(ours.dim())
    while len(result.users) == 1:
        (reader,) = result.users
        if (moved := nodes.permutation(reader)) is None:
            copies = nodes.name_of(reader) in ("copy", "reshape") and storages([reader]) != storages([result])
            if not copies:
                return "fusion" in reader.meta and ours.is_cuda
            return _is_contiguous(ours, dims) and _is_contiguous(value(reader), range(len(shape(reader))))
        result, dims = reader, [dims[dim] for dim in moved[1]]
    return False


@in_graph
def _same(x: Tensor) -> Tensor:
    return x


@in_graph
def _with_layout(x: Tensor, dims: tuple[int, ...]) -> Tensor:
    """Dense, with its dimensions in this order in memory."""
    return x.permute(dims).contiguous().permute([dims.index(dim) for dim in range(len(dims))])


def laid_out_as(result: Node, source: Node) -> tuple[Any, tuple[Any, ...]]:
    """A function and its arguments, which give `source` for `result`. A later `view` may depend on the layout."""
    ours, stock = value(source), value(result)
    if same_sizes(ours.stride(), stock.stride()) or _may_keep_layout(result, ours):
        return _same, (source,)
    return _with_layout, (source, tuple(sorted(range(stock.dim()), key=lambda dim: -gains.hint(stock.stride(dim)))))
