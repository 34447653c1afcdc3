"""Finds a head whose logits are read only for a cross-entropy, or for their targets' log-probabilities."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from flashnorm import torch_private
from flashnorm.integrations import notes, parts
from flashnorm.integrations.compiler import nodes
from flashnorm.integrations.compiler.graph import Graph, Replacement, between
from flashnorm.integrations.compiler.linears import Linear, linear_at
from flashnorm.integrations.compiler.logits import Logits, traced_back
from flashnorm.integrations.compiler.nodes import match, same_sizes, shape, uncast, value
from flashnorm.integrations.graph_calls import in_graph
from flashnorm.spec import Fp8

_NO_TARGET = -(2**63)  # a gather ignores no row


@in_graph
def head_and_loss(
    handle: notes.Handle,
    x: Tensor,
    linear: parts.Fields,
    formula: tuple[Any, ...],
    target: Tensor,
    options: dict[str, Any] | None,
    dtype: torch.dtype,
    rank: int,
) -> Tensor:
    """`formula` has the fields of `Logits` after the first. With no `options`, it gives log-probabilities."""
    (picks, scale, offset, softcap, varying), (weight, bias, transposed, *others) = formula, linear
    for index in picks:
        x = x.reshape(-1, x.shape[-1]) if index is None else x[index]
    for factor, exponent in varying:
        x, bias = [None if y is None else y * factor if exponent > 0 else y / factor for y in (x, bias)]  # type: ignore[assignment]
    if offset:
        added = weight.new_full((weight.shape[transposed],), offset / scale, dtype=torch.float32)
        bias = added if bias is None else bias + added
    linear = weight, bias, transposed, *others
    given = handle, x.reshape(-1, x.shape[-1]), linear, target.flatten(), scale, softcap
    if options is None:
        return parts.logprobs(*given, ignore_index=_NO_TARGET)[0].view(target.shape[:rank]).to(dtype)  # type: ignore[union-attr]
    return parts.cross_entropy(*given, **options).to(dtype)


class _Reading(NamedTuple):
    """Of logits, by a loss with these options, or with none by a gather."""

    logits: Node
    target: Node
    options: dict[str, Any] | None


def _is_over_words(dim: Any, logits: Any) -> bool:
    return nodes.is_float(logits) and nodes.axis(dim, logits) == len(shape(logits)) - 1


def _before_log_softmax(node: Any) -> Node | None:
    """Rows may be reshaped after it."""
    while True:
        source = nodes.converted(node) or nodes.first_operand(node, "reshape")
        if source is None or not same_sizes(shape(source)[-1:], shape(node)[-1:]):
            break
        node = source
    found = match(node, "log_softmax")
    return found[0] if found and _is_over_words(found[1], found[0]) else None


def _loss(logits: Any, found: tuple[Any, ...], smoothing: Any = 0.0) -> _Reading | str:
    given, target, weight, size_average, ignore_index, reduce, reduction = found[:7]
    if not nodes.is_float(given) or not nodes.is_tensor(target):
        return "its logits or its targets are no plain tensors"
    if len(shape(given)) != 2 or value(target).dtype != torch.int64:
        return "its logits are not [rows, classes], or its targets are not class numbers"
    if (weight, size_average, reduce) != (None,) * 3:
        return "it is given weight, size_average or reduce"
    ignored = ignore_index if type(ignore_index) is int else int(value(ignore_index))
    options = {"ignore_index": ignored, "reduction": reduction, "label_smoothing": nodes.number(smoothing, fixes=True)}
    return _Reading(logits, target, options)


def _gather(logits: Node, found: tuple[Any, ...]) -> _Reading | str:
    source, dim, index = found[:3]
    is_one_each = nodes.is_tensor(index) and same_sizes(shape(index), (*shape(source)[:-1], 1))
    if not is_one_each or not _is_over_words(dim, source) or found[3]:
        return "it does not gather one word for each row, with a dense gradient"
    return _Reading(logits, index, None)


def _less_lse(node: Node) -> _Reading | str | None:
    """`logits.gather(...) - logits.logsumexp(-1)`"""
    if not (terms := match(node, "sub")) or not (total := match(uncast(terms[1]), "logsumexp")):
        return None
    first = uncast(terms[0])
    found = match(uncast(nodes.first_operand(first, "reshape") or first), "gather")
    if not found or uncast(found[0]) is not uncast(total[0]) or not _is_over_words(total[1], total[0]):
        return None
    return _gather(uncast(total[0]), found) if same_sizes(shape(terms[0]), shape(terms[1])) else None


def _reading(node: Node) -> _Reading | str | None:
    """Or why we have no call for it, or None if it is no loss."""
    if found := match(node, "cross_entropy"):
        return _loss(found[0], found, found[7])
    if found := match(node, "nll_loss"):
        logits = _before_log_softmax(found[0])
        return "it is an nll_loss of no log_softmax over the words" if logits is None else _loss(logits, found)
    if (found := match(node, "gather")) and (logits := _before_log_softmax(found[0])) is not None:
        return _gather(logits, found)
    return _less_lse(node)


def _head(logits: Node) -> tuple[Linear, Logits] | str:
    """A symbolic float scales the head's input, so that it may change in each call. Around a softcap it cannot."""
    formula = traced_back(logits, fixes=False)
    has_symbols = any(isinstance(value(x), torch.SymFloat) for x in formula.node.all_input_nodes)
    if has_symbols or (formula.varying and formula.softcap):
        if not torch_private.is_all_dynamic():
            return "a number around its softcap has changed, and each new value would need a new graph"
        formula = traced_back(logits, fixes=True)
    is_served = 0 < formula.scale < math.inf and not (formula.varying and formula.softcap)
    if (head := linear_at(formula.node)) is not None and is_served:
        return head, formula
    if formula.node.op == "placeholder":
        return "its logits come from outside the graph; a boolean mask breaks the graph, unless fullgraph=True"
    step = nodes.spelling(formula.node) or "a step that we do not know"
    return f"its logits come from {step}, and not from a linear layer with at most a scale and a softcap"


def _count_without_logits(graph: Graph, pick: Node, inputs: list[Node]) -> None:
    """The graph asserts how many rows a mask picks, and would compute all logits for that."""
    source, index = pick.args
    if pick.users and all(nodes.is_sym_size(user) and user.args[1] == 0 for user in pick.users):
        mask: Any = index[0] if isinstance(index, tuple) else index
        with graph.on_examples(pick, value(pick)):
            pick.meta["example_value"] = value(mask).new_empty(shape(pick)[:1])
        pick.args = mask, mask
        graph.prune(between([source], inputs))  # type: ignore[list-item]


def _fused(graph: Graph, node: Node, reading: _Reading, fp8: Fp8) -> Node | str:
    """The new call, or why there is none."""
    if isinstance(found := _head(reading.logits), str):
        return found
    head, formula = found
    arguments = head.x, (*head.fields, fp8), formula[1:-1], *reading[1:], value(node).dtype, len(shape(node))
    call = graph.fuse(Replacement((notes.LOSS,), head_and_loss, arguments, [node], [formula.node]))
    for pick in formula.masked if isinstance(call, Node) else ():
        _count_without_logits(graph, pick, call.all_input_nodes)  # type: ignore[union-attr]
    return call


def fuse_losses(graph: Graph, fp8: Fp8) -> None:
    with nodes.with_picked_rows(graph.steps):
        for node in graph.steps:
            found = _reading(node) if graph.has(node) else None
            if isinstance(outcome := _fused(graph, node, found, fp8) if isinstance(found, _Reading) else found, str):
                graph.leave(node, notes.LOSS, outcome)
