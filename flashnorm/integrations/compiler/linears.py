"""Translates a graph's linear layers, norms, activations and sums to nodes, and the chooser's chains back to calls."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Node

from flashnorm import torch_private
from flashnorm.fusion import nodes as fusion
from flashnorm.fusion.chooser import Chain, Chooser, activations_of
from flashnorm.gemm.call import MOST_LAYERS
from flashnorm.integrations import notes, parts
from flashnorm.integrations.compiler import nodes
from flashnorm.integrations.compiler.activations import activation_at
from flashnorm.integrations.compiler.graph import READ_ELSEWHERE, Graph, Replacement, between, tensors_in
from flashnorm.integrations.compiler.layouts import Join, join_before
from flashnorm.integrations.compiler.nodes import match, shape, uncast, value
from flashnorm.integrations.compiler.norms import FoundNorm, is_table
from flashnorm.integrations.graph_calls import in_graph
from flashnorm.runtime.backend import known, product_dtype
from flashnorm.runtime.descriptions import mapped
from flashnorm.spec import Fp8


class Linear(NamedTuple):
    result: Node
    x: Node
    weight: Node
    bias: Node | None
    transposed: bool = False

    @property
    def fields(self) -> tuple[Any, ...]:
        """As `parts` takes a linear layer."""
        return self.weight, self.bias, self.transposed, ()


def linear_at(node: Any) -> Linear | None:
    if found := match(node, "linear"):
        linear = Linear(node, *found)
    elif found := match(node, "matmul"):
        linear = Linear(node, found[0], found[1], None, transposed=True)
    elif (found := match(nodes.reshaped(node), "addmm")) and (x := nodes.reshaped(found[1])):  # transformers' Conv1D
        if not nodes.same_sizes(shape(x), (*shape(node)[:-1], shape(found[1])[-1])):
            return None
        linear = Linear(node, x, found[2], found[0], transposed=True)
    else:
        return None
    if not all(map(nodes.is_float, linear[:3])) or len(shape(linear.weight)) != 2 or len(shape(linear.x)) < 2:
        return None
    fits = linear.bias is None or (
        nodes.is_float(linear.bias) and nodes.same_sizes(shape(linear.bias), shape(node)[-1:])
    )
    return linear if fits else None


def _widens(linear: Linear) -> bool:
    """As a language model's head does."""
    return known(shape(linear.result)[-1] > 2 * shape(linear.x)[-1])


def _half_of(node: Node) -> tuple[Node, int] | None:
    """A tensor, and which half of its channels this is."""
    item = match(node, "getitem")
    pieces = item and (match(item[0], "chunk") or match(item[0], "split"))
    if not item or not pieces or item[1] not in (0, 1) or nodes.axis(pieces[2], node) != len(shape(node)) - 1:
        return None
    is_half = len(value(item[0])) == 2 and nodes.same_sizes((2 * shape(node)[-1],), shape(pieces[0])[-1:])
    return (uncast(pieces[0]), item[1]) if is_half else None


def _activation_before(last: Linear) -> fusion.Activation | None:
    hidden, rate = nodes.dropped(uncast(last.x)) or (last.x, None)
    if (rate and nodes.only_reader(hidden) is None) or (found := activation_at(hidden)) is None:
        return None
    name, products = found
    halves = [_half_of(node) for node in products]
    if len(halves) == 2 and halves[0] and halves[1] and halves[0][0] is halves[1][0] and halves[0] != halves[1]:
        return fusion.Activation(last.x, halves[0][0], halves[0][0], name, halves[0][1], rate)
    are_alike = len({*products}) == len(products) and nodes.same_sizes(shape(products[0]), shape(products[-1]))
    return fusion.Activation(last.x, products[0], (*products, None)[1], name, None, rate) if are_alike else None


def _next_operation(node: Node, name: str) -> tuple[Node, Node] | None:
    """The only one that reads it, past any casts, and its other operand."""
    while (reader := nodes.only_reader(node)) is not None and nodes.converted(reader) is node:
        node = reader
    others = [other for own, other in nodes.either_order(reader, name) if own is node and other is not node]
    return (reader, others[0]) if reader is not None and others and nodes.is_float(others[0]) else None


def _after(branch: Node) -> list[Any]:
    """Any dropout, and any sum."""
    reader = nodes.only_reader(branch)
    if reader is None or (found := nodes.dropped(reader)) is None:
        return _sum_after(branch)
    return [fusion.Dropout(reader, *found), *_sum_after(reader)]


def _sum_after(branch: Node) -> list[Any]:
    """With any gate before it."""
    gated, gate = _next_operation(branch, "mul") or (branch, None)
    is_gate = gate is None or is_table(gate, branch) or nodes.same_sizes(shape(gate), shape(branch)[-1:])
    if not is_gate or (found := _next_operation(gated, "add")) is None:
        return []
    (total, residual), rounded = found, nodes.only_reader(found[0])
    is_rounded = nodes.converted(rounded) and not nodes.copied(rounded)  # after a sum in fp32
    if rounded and is_rounded and value(rounded).dtype == value(narrow := uncast(residual, widening=True)).dtype:
        total, residual = rounded, narrow
    if not nodes.same_sizes(shape(residual), shape(branch)):
        return []
    gates = [] if gate is None else [fusion.Gate(gated, branch, uncast(gate, widening=True))]
    return [*gates, fusion.Add(total, gated, residual)]


def _any_sum(node: Node) -> fusion.Add | None:
    """It may stay, and still take its residual from a call of ours."""
    operands = node.all_input_nodes
    is_sum = nodes.spelling(node) == "add" and len(operands) == 2 and all(map(nodes.is_float, operands))
    return fusion.Add(node, *operands) if is_sum else None


@in_graph
def _run_and_cut(notes: Any, heads: tuple[int, ...], dims: tuple[int, ...], *arguments: Any) -> tuple[Tensor, ...]:
    """`parts.run` for a chain whose first output is a join."""
    joined, *others = parts.run(notes, *arguments)
    return joined.unflatten(-1, heads).permute(dims), *others


def _reaches_attention(starts: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]], goals: set[Node]) -> bool:
    """Without passing a linear layer."""
    seen, pending = set(), [x for start in starts for x in neighbours(start)]
    while pending:
        if (node := pending.pop()) in goals:
            return True
        if node not in seen and linear_at(node) is None and "linear" not in node.meta:
            seen.add(node)
            pending += neighbours(node)
    return False


class Linears:
    def __init__(self, graph: Graph, norms: list[FoundNorm], attention: set[Node], fp8: Fp8) -> None:
        self.graph, self.attention, self.fp8 = graph, attention, fp8
        self.norms = {norm.result: norm for norm in norms if graph.has(norm.result)}
        self.joins: dict[Node, Join] = {}
        self.carried: dict[Node, Node] = {}  # what a later sum takes in place of each
        self.refusals: dict[Node, tuple[str, str]] = {}  # the part and the reason, by the step that a call would take

    def run(self) -> None:
        found = self.translate()
        members = defaultdict[Node, set[Node]](set)  # the steps of the nodes that read each value
        for node in found:
            steps = between([node.result], tensors_in(tuple(node[1:])))
            for x in activations_of(node):
                members[x] |= steps
        values = {x for node in found for x in (node.result, *activations_of(node))}
        shared = {x for x in values if not members[x].issuperset(nodes.readers(x))}
        Chooser(found, shared.__contains__).run(self.take, across_sums=False)
        for norm in self.norms.values():
            if self.graph.has(norm.result) and (reason := self.why_no_pre_norm(norm)) is not None:
                self.graph.reasons.setdefault(norm.result, reason)
        for node, refusal in self.refusals.items():
            if self.graph.has(node) and not torch_private.is_erased(node):
                self.graph.leave(node, *refusal)

    def why_no_pre_norm(self, norm: FoundNorm) -> str | None:
        layers = [linear_at(reader) for reader in nodes.readers(norm.result)]
        if not any(layers):
            return None
        return READ_ELSEWHERE if len(layers) <= MOST_LAYERS else f"one kernel takes up to {MOST_LAYERS} weights"

    def norm_node(self, norm: FoundNorm) -> fusion.Norm:
        with self.graph.modes[norm.result].entered():
            is_rounded = product_dtype(value(norm.x)) != value(norm.x).dtype
        is_private = between([norm.result], norm.inputs).issuperset(nodes.readers(norm.x))
        is_post_norm = is_private and not all(map(linear_at, nodes.readers(norm.result)))
        keeps_dtype = not is_rounded or (is_post_norm and value(norm.result).dtype == value(norm.x).dtype)
        return fusion.Norm(norm.result, norm.x, norm.fields, keeps_dtype, norm.is_adaptive)

    def translate(self) -> list[Any]:
        """In the graph's order."""
        linears = [x for node in self.graph.steps if self.graph.has(node) and (x := linear_at(node)) is not None]
        head = linears[-1] if self.fp8 and linears and _widens(linears[-1]) else None  # its forward's errors count most
        found: list[Any] = [
            fusion.Linear(x.result, x.x, (*x.fields, "backward" if x is head else self.fp8)) for x in linears
        ]
        found += map(self.norm_node, self.norms.values())
        products = {linear.result for linear in linears}
        branches = [*[x.result for x in linears], *[x.result for x in self.norms.values() if x.x in products]]
        found += [*filter(None, map(_activation_before, linears)), *[x for y in branches for x in _after(y)]]
        for heads in [x for node in self.graph.steps if node in self.attention for x in node.all_input_nodes]:
            if self.graph.has(heads) and (join := join_before(heads)) is not None:
                self.joins[join.result] = join
                found.append(fusion.Join(join.result, tuple(join.streams)))
        by_result = {node.result: node for node in reversed(found)}
        inner = {x for node in by_result.values() for x in between([node.result], tensors_in(tuple(node[1:])))}
        sums = filter(None, [_any_sum(node) for node in self.graph.steps if node not in inner])
        return sorted([*by_result.values(), *sums], key=lambda node: node.result)

    def part_of(self, found: Any, before: Any) -> str | None:
        """`before` is the fusion before it in its chain."""
        if isinstance(found, fusion.BranchStart):
            is_attentions = _reaches_attention([x.result for x in found.linears], nodes.readers, self.attention)
            return (
                notes.MLP_INPUT if found.activation else notes.ATTENTION_INPUT if is_attentions else notes.LINEAR_INPUT
            )
        if not isinstance(found, fusion.BranchEnd) or (found.add is None and found.norm is None):
            return None
        if isinstance(before, fusion.BranchStart) and before.activation is not None:
            return notes.MLP_OUTPUT
        is_attentions = _reaches_attention([found.linear.result], nodes.operands, self.attention)
        return notes.ATTENTION_OUTPUT if is_attentions else notes.LINEAR_OUTPUT

    def take(self, offered: Chain) -> bool:
        chain: Chain = mapped(offered, lambda x: self.carried.get(x, x) if isinstance(x, Node) else x)
        own, join = (
            fusion.all_nodes(chain.fusions),
            self.joins.get(chain.fusions[-1][0]) if isinstance(chain.fusions[-1], fusion.Join) else None,
        )
        named = [
            (self.part_of(*pair), i) for i, pair in enumerate(zip(chain.fusions, (None, *chain.fusions), strict=False))
        ]
        names, sites = [part for part, _ in named if part], tuple(enumerate([i for part, i in named if part]))
        chain = chain._replace(outputs=tuple(sorted(chain.outputs, key=lambda x: x not in self.joins)))
        call = (parts.run, sites) if join is None else (_run_and_cut, join.heads, join.dims, sites)
        products = [node.result for node in own if isinstance(node, fusion.Linear)]
        norms = [self.norms[node.result] for node in own if isinstance(node, fusion.Norm)]
        steps = between(chain.outputs, tensors_in(arguments := parts.arguments_of(chain)))
        sums = {x: [y for y in nodes.readers(x) if y not in steps] for x in chain.carried}
        later = [y for readers in sums.values() for y in readers]
        if any(self.graph.modes[y].differentiates != self.graph.modes[products[0]].differentiates for y in later):
            return self.take(offered._replace(carried=()))
        made = self.graph.fuse(
            Replacement(tuple(names), call[0], (*call[1:], *arguments), chain.outputs, products, norms, later)
        )
        if isinstance(made, str):
            if later and self.take(offered._replace(carried=())):
                return True
            if not norms and not isinstance(chain.fusions[-1], fusion.BranchStart):  # a norm's own line has the reason
                last = chain.fusions[-1].linear
                self.refusals[last.x if len(products) > 1 else last.result] = names[0], made
            return False
        made.meta["linear"] = True
        for index, (x, readers) in enumerate(sums.items(), len(chain.outputs)):
            self.carried[x] = self.graph.pick(made, index)
            for reader in readers:
                reader.replace_input_with(x, self.carried[x])
        return True
