"""Finds the norms, activations and sums beside the linear layers, and puts calls of `parts` in their place."""

import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch.fx import Node

from flashnorm.gemm.call import LAYERS
from flashnorm.integrations import notes, parts
from flashnorm.integrations.compiler import nodes
from flashnorm.integrations.compiler.activations import activation_at
from flashnorm.integrations.compiler.graph import READ_ELSEWHERE, Fusion, Graph, is_private, is_small
from flashnorm.integrations.compiler.nodes import match, shape, uncast, value
from flashnorm.integrations.compiler.norms import FoundNorm
from flashnorm.runtime.backend import product_dtype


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
    else:
        return None
    if not all(map(nodes.is_float, linear[:3])) or len(shape(linear.weight)) != 2 or len(shape(linear.x)) < 2:
        return None
    fits = linear.bias is None or (nodes.is_float(linear.bias) and len(shape(linear.bias)) == 1)
    return linear if fits else None


def _half_of(node: Node) -> tuple[Node, int] | None:
    """A tensor, and which half of its channels this is."""
    item = match(node, "getitem")
    pieces = item and (match(item[0], "chunk") or match(item[0], "split"))
    if not item or not pieces or item[1] not in (0, 1) or nodes.axis(pieces[2], node) != len(shape(node)) - 1:
        return None
    is_half = len(value(item[0])) == 2 and nodes.same_sizes((2 * shape(node)[-1],), shape(pieces[0])[-1:])
    return (uncast(pieces[0]), item[1]) if is_half else None


def _opening(products: list[Node]) -> tuple[list[Linear], int | None] | None:
    """The layers that give them and, if one layer gives both, which half is activated."""
    halves, half = [_half_of(node) for node in products], None
    if len(halves) == 2 and halves[0] and halves[1] and halves[0][0] is halves[1][0] and halves[0] != halves[1]:
        products, half = [halves[0][0]], halves[0][1]
    layers = [layer for node in products if (layer := linear_at(node)) is not None]
    alike = all(x.x is layers[0].x and nodes.same_sizes(shape(x.result), shape(layers[0].result)) for x in layers)
    return (layers, half) if len({*products}) == len(layers) == len(products) and alike else None


class _Closing(NamedTuple):
    """What follows a branch's last linear layer."""

    result: Node
    residual: Node
    norm: FoundNorm | None = None
    norm_first: bool = False

    @property
    def fields(self) -> tuple[Any, ...]:
        return self.residual, self.norm and self.norm.fields, self.norm_first


def _sum_with(node: Node) -> _Closing | None:
    branch = nodes.after_copies(node)
    for own, other in nodes.either_order(total := nodes.only_reader(branch), "add"):
        if total and own is branch and other is not branch and nodes.is_float(other):
            return _Closing(total, other) if nodes.same_sizes(shape(other), shape(node)) else None
    return None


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
    def __init__(self, graph: Graph, norms: list[FoundNorm], attention: set[Node]) -> None:
        self.graph, self.attention = graph, attention
        self.norms = {norm.result: norm for norm in norms}
        self.has_rms_norm = any(norm.kind == "rms" for norm in norms)
        self.reasons: dict[Node, str] = {}  # why a norm is left, by its result
        self.residuals: dict[Node, Node] = {}  # by a call of ours that adds it, and reads it for nothing else

    def run(self) -> None:
        for find in (self.mlp, self.close):
            for node in self.graph.steps:
                if self.graph.has(node) and (linear := linear_at(node)) is not None:
                    find(linear)
        for norm in [*self.norms.values()]:
            if self.graph.has(norm.result):
                self.open(norm)

    def norm_of(self, x: Node) -> FoundNorm | None:
        """One that reads this."""
        found = [
            norm for norm in self.norms.values() if self.graph.has(norm.result) and norm.x is uncast(x, widening=True)
        ]
        return found[0] if len(found) == 1 else None

    def is_norms_alone(self, x: Node, norm: FoundNorm) -> bool:
        return is_private([norm.result], [*x.all_input_nodes, *filter(None, (norm.weight, norm.bias))])

    def takes(self, norm: FoundNorm, linear: Linear) -> bool:
        """Whether the norm's input may meet the layer's weight."""
        with self.graph.modes[linear.result].entered():
            return bool(product_dtype(value(norm.x)) == value(linear.result).dtype)

    def closings(self, product: Node) -> list[_Closing]:
        """From the most that could be fused to the least."""
        if (plain := _sum_with(product)) is not None:
            norm = self.norm_of(plain.result)
            is_post_norm = norm is not None and self.is_norms_alone(plain.result, norm)
            return [plain._replace(result=norm.result, norm=norm), plain] if norm and is_post_norm else [plain]
        norm = self.norm_of(product)
        closing = norm and _sum_with(norm.result)
        return [closing._replace(norm=norm, norm_first=True)] if closing else []

    def fuse(self, fusion: Fusion, *norms: FoundNorm | None) -> Node | None:
        call = self.graph.fuse(fusion)
        if isinstance(call, Node):
            call.meta["linear"] = True
            return call
        self.reasons |= {norm.result: call for norm in norms if norm is not None}
        return None

    def mlp(self, last: Linear) -> None:
        activation = activation_at(last.x)
        if activation is None or (opening := _opening(activation[1])) is None:
            return
        first, half = opening
        norm = self.norms.get(first[0].x)
        if norm is not None and not (self.graph.has(norm.result) and self.takes(norm, first[0])):
            norm = None
        layers, products = tuple([x.fields for x in (*first, last)]), [x.result for x in (*first, last)]
        for before in (norm, None) if norm else (None,):
            x = before.x if before else first[0].x
            for closing in (*self.closings(last.result), None):
                sites = (notes.MLP_INPUT, notes.MLP_OUTPUT) if closing else (notes.MLP_INPUT,)
                opened = (*range(len(sites)),), x, before and before.fields, layers, half, activation[0]
                arguments = *opened, *(closing.fields if closing else (None, None, False))
                result, after = closing.result if closing else last.result, closing and closing.norm
                fusion = Fusion(sites, parts.mlp, arguments, [result], products, is_small(x, self.has_rms_norm))
                if (call := self.fuse(fusion, before, after)) is not None:
                    self.residuals |= {call: closing.residual} if closing and closing.residual is not x else {}
                    return

    def close(self, linear: Linear) -> None:
        is_attentions = _reaches_attention([linear.result], nodes.operands, self.attention)
        sites, products = (notes.ATTENTION_OUTPUT if is_attentions else notes.LINEAR_OUTPUT,), [linear.result]
        given = 0, linear.x, linear.fields, ()
        for closing in self.closings(linear.result):
            norm = closing.norm or self.norm_of(closing.result)
            small = is_small(closing.residual, self.has_rms_norm)
            fusions = [Fusion(sites, parts.close, (*given, *closing.fields), [closing.result], products, small)]
            if norm is not None and closing.norm is None and self.layers_on(norm) is None:
                arguments, results = (*given, closing.residual, norm.fields), [norm.result, closing.result]
                fusions.insert(0, Fusion(sites, parts.close_and_normalise, arguments, results, products, small))
            for fusion in fusions:
                if (
                    call := self.fuse(fusion, norm if norm and norm.result in fusion.results else closing.norm)
                ) is not None:
                    self.residuals |= {} if closing.residual is linear.x else {call: closing.residual}
                    return
        if not self.closings(linear.result) and (norm := self.norm_of(linear.result)) and not self.layers_on(norm):
            small = is_small(linear.result, self.has_rms_norm)
            self.fuse(
                Fusion(sites, parts.normalise_after, (*given[:3], norm.fields), [norm.result], products, small), norm
            )

    def layers_on(self, norm: FoundNorm) -> list[Linear] | None:
        """If nothing else reads its result."""
        found = [linear_at(reader) for reader in nodes.readers(norm.result)]
        layers = [x for x in found if x is not None and x.x is norm.result and norm.result not in (x.weight, x.bias)]
        return layers if layers and len(layers) == len(found) else None

    def adds_as_residual(self, reader: Node, x: Node) -> bool:
        is_sum = nodes.spelling(reader) == "add" and len(reader.all_input_nodes) == 2
        return is_sum or self.residuals.get(reader) is x

    def open(self, norm: FoundNorm) -> None:
        """A norm, and all the linear layers that read its result."""
        if (layers := self.layers_on(norm)) is None:
            if any(map(linear_at, nodes.readers(norm.result))):
                self.reasons.setdefault(norm.result, READ_ELSEWHERE)
            return
        if len(layers) > len(LAYERS) or not self.takes(norm, layers[0]):
            too_many = f"one kernel takes up to {len(LAYERS)} weights"
            self.reasons[norm.result] = too_many if len(layers) > len(LAYERS) else "it changes the dtype"
            return
        x, results = norm.x, [layer.result for layer in layers]
        later = [reader for reader in nodes.readers(x) if reader > min(results)]
        carried = later[0] if len(later) == 1 and self.adds_as_residual(later[0], x) else None
        part = (
            notes.ATTENTION_INPUT if _reaches_attention(results, nodes.readers, self.attention) else notes.LINEAR_INPUT
        )
        arguments = 0, x, tuple([layer.fields for layer in layers]), norm.fields, carried is not None
        call = self.fuse(
            Fusion((part,), parts.project, arguments, results, results, is_small(x, self.has_rms_norm), carried), norm
        )
        if call is not None and carried is not None:
            same = self.graph.add(call.next, operator.getitem, (call, len(layers)), value(x))
            carried.replace_input_with(x, same)
