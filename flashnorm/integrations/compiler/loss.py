"""Finds a head whose logits only `F.cross_entropy` reads."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from flashnorm.integrations import notes, parts
from flashnorm.integrations.compiler import nodes
from flashnorm.integrations.compiler.graph import Graph, Replacement
from flashnorm.integrations.compiler.linears import linear_at
from flashnorm.integrations.compiler.nodes import match, shape, value
from flashnorm.integrations.graph_calls import in_graph


@in_graph
def head_and_loss(
    handle: notes.Handle,
    x: Tensor,
    linear: parts.Fields,
    rows: tuple[Any, ...],
    target: Tensor,
    scale: float,
    softcap: float,
    options: dict[str, Any],
    dtype: torch.dtype,
) -> Tensor:
    """`rows` indexes x's leading dimensions."""
    x = x[rows].reshape(-1, x.shape[-1])
    loss: Tensor = parts.cross_entropy(handle, x, linear, target, scale, softcap, **options)
    return loss.to(dtype)


class _Logits(NamedTuple):
    """`scale * node[rows]`, with any softcap, as a matrix."""

    node: Node
    rows: tuple[Any, ...] = ()
    scale: float = 1.0
    softcap: float = 0.0


def _picks_rows(index: tuple[Any, ...], rank: int) -> bool:
    """As when the last token's logits are dropped."""
    reaches_words = ... in index or len(index) == rank
    are_slices = all(x is ... or isinstance(x, slice) for x in index)
    return are_slices and (not reaches_words or index[-1] in (..., slice(None)))


def _step_back(logits: _Logits) -> _Logits | None:
    node = logits.node
    if (source := nodes.converted(node)) is not None:
        return logits._replace(node=source)
    if not logits.rows and (source := nodes.first_operand(node, "reshape")) is not None:
        return logits._replace(node=source) if nodes.same_sizes(shape(source)[-1:], shape(node)[-1:]) else None
    if not logits.rows and (item := match(node, "getitem")) and nodes.is_float(item[0]):
        index = item[1] if isinstance(item[1], tuple) else (item[1],)
        return logits._replace(node=item[0], rows=index) if _picks_rows(index, len(shape(node))) else None
    if not logits.softcap and (tanh := match(node, "tanh")):
        return logits._replace(node=tanh[0], softcap=logits.scale)
    scale, terms = nodes.coefficient(nodes.factors(node))
    is_scaled = len(terms) == 1 and terms[0][1] == 1 and terms[0][0] is not node and nodes.is_float(terms[0][0])
    return logits._replace(node=terms[0][0], scale=logits.scale * scale) if is_scaled else None


def _fused(graph: Graph, node: Node, found: tuple[Any, ...]) -> Node | str:
    """The new call, or why there is none."""
    logits, target, weight, size_average, ignore_index, reduce, reduction, smoothing = found
    if not nodes.is_float(logits) or not nodes.is_tensor(target):
        return "its logits or its targets are no plain tensors"
    if len(shape(logits)) != 2 or value(target).dtype != torch.int64:
        return "its logits are not [rows, classes], or its targets are not class numbers"
    if (weight, size_average, reduce) != (None,) * 3:
        return "it is given weight, size_average or reduce"
    formula = _Logits(logits)
    while (earlier := _step_back(formula)) is not None:
        formula = earlier
    source, rows, scale, softcap = formula
    if (head := linear_at(source)) is None or not math.isfinite(scale):
        if any(isinstance(value(x), torch.SymFloat) for x in source.all_input_nodes):
            return "a number that scales its logits is symbolic, as a module's floats are under dynamic=True"
        step = nodes.spelling(source) or "outside the graph"
        return f"its logits come from {step}, and not from a linear layer with at most a scale and a softcap by tanh"
    ignored = ignore_index if type(ignore_index) is int else int(value(ignore_index))
    options = {"ignore_index": ignored, "reduction": reduction, "label_smoothing": nodes.number(smoothing, fixes=True)}
    arguments = head.x, head.fields, rows, target, scale, softcap, options, value(node).dtype
    return graph.fuse(Replacement((notes.LOSS,), head_and_loss, arguments, [node], [source]))


def fuse_loss(graph: Graph, node: Node) -> None:
    if (found := match(node, "cross_entropy")) and isinstance(call := _fused(graph, node, found), str):
        graph.leave(node, notes.LOSS, call)
    elif nodes.spelling(node) == "nll_loss":
        graph.leave(node, notes.LOSS, "it is nll_loss, and only cross_entropy is fused")
