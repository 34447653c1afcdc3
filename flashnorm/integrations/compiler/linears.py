"""Finds the norms, activations and sums beside the linear layers, and puts calls of `parts` in their place."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from torch.fx import Node

from flashnorm.gemm.call import LAYERS
from flashnorm.integrations import gains, notes, parts
from flashnorm.integrations.compiler import nodes
from flashnorm.integrations.compiler.activations import activation_at
from flashnorm.integrations.compiler.graph import READ_ELSEWHERE, Fusion, Graph, is_private, is_small, tensors_in
from flashnorm.integrations.compiler.layouts import Join, join_before
from flashnorm.integrations.compiler.nodes import match, shape, uncast, value
from flashnorm.integrations.compiler.norms import FoundNorm, is_table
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
    fits = linear.bias is None or (
        nodes.is_float(linear.bias) and nodes.same_sizes(shape(linear.bias), shape(node)[-1:])
    )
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
    gate: Node | None = None
    norm: FoundNorm | None = None
    norm_first: bool = False

    @property
    def fields(self) -> tuple[Any, ...]:
        return self.residual, self.norm and self.norm.fields, self.norm_first, self.gate


class _Stream(NamedTuple):
    """A norm, and the linear layers on it."""

    norm: FoundNorm
    layers: list[Linear]
    sums: list[Node]  # the one that adds the norm's input as a residual, if nothing else reads that later

    @property
    def fields(self) -> tuple[Any, ...]:
        return self.norm.x, tuple([layer.fields for layer in self.layers]), self.norm.fields, bool(self.sums)


def _next_operation(node: Node, name: str) -> tuple[Node, Node] | None:
    """The only one that reads it, past any casts, and its other operand."""
    while (reader := nodes.only_reader(node)) is not None and nodes.converted(reader) is node:
        node = reader
    others = [other for own, other in nodes.either_order(reader, name) if own is node and other is not node]
    return (reader, others[0]) if reader is not None and others and nodes.is_float(others[0]) else None


def _sum_with(branch: Node) -> _Closing | None:
    gated, gate = _next_operation(branch, "mul") or (branch, None)
    is_gate = gate is None or is_table(gate, branch) or nodes.same_sizes(shape(gate), shape(branch)[-1:])
    if not is_gate or (found := _next_operation(gated, "add")) is None:
        return None
    (total, residual), rounded = found, nodes.only_reader(found[0])
    is_rounded = nodes.converted(rounded) and not nodes.copied(rounded)  # after a sum in fp32
    if rounded and is_rounded and value(rounded).dtype == value(narrow := uncast(residual, widening=True)).dtype:
        total, residual = rounded, narrow
    is_alike = nodes.same_sizes(shape(residual), shape(branch))
    return _Closing(total, residual, gate and uncast(gate, widening=True)) if is_alike else None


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
        self.residuals: dict[Node, Node] = {}  # by a call of ours that adds it, and reads it for nothing else
        self.adaptive_mlps: dict[Node, tuple[Node, FoundNorm]] = {}  # each call and its norm, by its input
        self.refusals: dict[Node, tuple[str, str]] = {}  # the part and the reason, by the step that a call would take

    def run(self) -> None:
        for find in (self.mlp, self.close):
            for node in self.graph.steps:
                if self.graph.has(node) and (linear := linear_at(node)) is not None:
                    find(linear)
        for heads in [x for node in self.graph.steps if node in self.attention for x in node.all_input_nodes]:
            if self.graph.has(heads) and (join := join_before(heads)) is not None:
                self.open_jointly(join)
        for norm in self.norms.values():
            if self.graph.has(norm.result):
                self.open(norm)
        for node, refusal in self.refusals.items():
            if self.graph.has(node) and not node._erased:
                self.graph.leave(node, *refusal)

    def fuse(
        self,
        sites: tuple[str, ...],
        call: tuple[Any, ...],
        results: list[Node],
        layers: list[Linear],
        *norms: FoundNorm | None,
        later_readers: Sequence[Node] = (),
    ) -> Node | None:
        """`call` is a function of `parts` and its arguments."""
        stream = layers[0].x if sites[0].endswith("input") else layers[-1].result
        small = is_small(stream, self.has_rms_norm)
        products, present = [layer.result for layer in layers], [norm for norm in norms if norm is not None]
        node = self.graph.fuse(Fusion(sites, call[0], call[1:], results, products, small, present, later_readers))
        if isinstance(node, str):
            if not present:  # a norm's own line has the reason
                self.refusals[layers[-1].x if len(layers) > 1 else layers[0].result] = sites[0], node
            return None
        node.meta["linear"] = True
        return node

    def note_residual(self, call: Node, closing: _Closing | None) -> None:
        if closing is not None and tensors_in(call.args).count(closing.residual) == 1:
            self.residuals[call] = closing.residual

    def norm_of(self, x: Node) -> FoundNorm | None:
        """One that reads this."""
        x = uncast(x, widening=True)
        found = [norm for norm in self.norms.values() if norm.x is x and self.graph.has(norm.result)]
        return found[0] if len(found) == 1 else None

    def takes(self, norm: FoundNorm, linear: Linear) -> bool:
        """Whether the norm's input may meet the layer's weight."""
        with self.graph.modes[linear.result].entered():
            return bool(product_dtype(value(norm.x)) == value(linear.result).dtype)

    def closings(self, product: Node) -> list[_Closing]:
        """From the most that could be fused to the least."""
        if (plain := _sum_with(product)) is not None:
            norm = self.norm_of(plain.result)
            if norm is None or not is_private([norm.result], [*norm.x.all_input_nodes, *norm.inputs[1:]]):
                return [plain]
            return [plain._replace(result=norm.result, norm=norm), plain]
        norm = self.norm_of(product)
        closing = norm and _sum_with(norm.result)
        return [closing._replace(norm=norm, norm_first=True)] if closing and closing.gate is None else []

    def mlp(self, last: Linear) -> None:
        activation = activation_at(last.x)
        if activation is None or (opening := _opening(activation[1])) is None:
            return
        (first, half), norm = opening, self.norms.get(opening[0][0].x)
        has_norm, layers = norm and self.graph.has(norm.result) and self.takes(norm, first[0]), [*first, last]
        for before, closing in itertools.product(
            [norm, None] if has_norm else [None], [*self.closings(last.result), None]
        ):
            sites = (notes.MLP_INPUT, notes.MLP_OUTPUT) if closing else (notes.MLP_INPUT,)
            x = (before.x, before.fields) if before else (first[0].x, None)
            given = parts.mlp, (*range(len(sites)),), *x, tuple([layer.fields for layer in layers]), half, activation[0]
            given += closing.fields if closing else (None, None, False)
            result = closing.result if closing else last.result
            if (call := self.fuse(sites, given, [result], layers, before, closing and closing.norm)) is not None:
                self.note_residual(call, closing)
                if before is not None and before.is_adaptive:
                    self.adaptive_mlps[before.x] = call, before
                return

    def close_before_mlp(self, sites: tuple[str, ...], linear: Linear, closing: _Closing) -> Node | None:
        """An adaptive norm would be a pass in the MLP, so this layer's epilogue computes it."""
        if closing.norm is not None or closing.result not in self.adaptive_mlps:
            return None
        mlp, norm = self.adaptive_mlps[closing.result]
        given = parts.close_before_mlp, 0, linear.x, linear.fields, closing.residual, norm.fields, closing.gate
        if (call := self.fuse(sites, given, [closing.result], [linear], later_readers=[mlp])) is not None:
            mlp.update_kwarg("ready", self.graph.pick(call, 1))
        return call

    def close(self, linear: Linear) -> None:
        is_attentions = _reaches_attention([linear.result], nodes.operands, self.attention)
        sites, given = (notes.ATTENTION_OUTPUT if is_attentions else notes.LINEAR_OUTPUT,), (0, linear.x, linear.fields)
        closings, call = self.closings(linear.result), None
        for closing in closings:
            # A pre-norm costs less in the linear layers after it.
            if closing.norm is None and (norm := self.norm_of(closing.result)) and self.layers_on(norm) is None:
                both = parts.close_and_normalise, *given, (), closing.residual, norm.fields, closing.gate
                call = self.fuse(sites, both, [norm.result, closing.result], [linear], norm)
            call = call or self.close_before_mlp(sites, linear, closing)
            alone = parts.close, *given, (), *closing.fields
            if (call := call or self.fuse(sites, alone, [closing.result], [linear], closing.norm)) is not None:
                self.note_residual(call, closing)
                return
        if not closings and (norm := self.norm_of(linear.result)) and self.layers_on(norm) is None:
            self.fuse(sites, (parts.normalise_after, *given, norm.fields), [norm.result], [linear], norm)

    def layers_on(self, norm: FoundNorm) -> list[Linear] | None:
        """If nothing else reads its result."""
        found = [linear_at(reader) for reader in nodes.readers(norm.result)]
        layers = [x for x in found if x is not None and x.x is norm.result and norm.result not in (x.weight, x.bias)]
        return layers if layers and len(layers) == len(found) else None

    def adds_as_residual(self, reader: Node, x: Node) -> bool:
        is_sum = nodes.spelling(reader) == "add" and len(reader.all_input_nodes) == 2
        return is_sum or self.residuals.get(reader) is x

    def layers_to_open(self, norm: FoundNorm) -> list[Linear]:
        """All that read its result, or none if one call cannot take them."""
        if (layers := self.layers_on(norm)) is None:
            if any(map(linear_at, nodes.readers(norm.result))):
                self.graph.reasons[norm.result] = READ_ELSEWHERE
            return []
        if len(layers) > len(LAYERS) or not self.takes(norm, layers[0]):
            too_many = f"one kernel takes up to {len(LAYERS)} weights"
            self.graph.reasons[norm.result] = too_many if len(layers) > len(LAYERS) else "it changes the dtype"
            return []
        return layers

    def stream(self, norm: FoundNorm, layers: list[Linear], place: Node) -> _Stream:
        """For a call that goes before `place`."""
        later = [reader for reader in nodes.readers(norm.x) if reader > max(place, norm.result)]
        is_carried = len(later) == 1 and self.adds_as_residual(later[0], norm.x)
        if is_carried and self.graph.modes[later[0]].differentiates == self.graph.modes[place].differentiates:
            return _Stream(norm, layers, later)
        return _Stream(norm, layers, [])

    def carry(self, call: Node, streams: list[_Stream]) -> None:
        """The call's last results are the streams' inputs, for use as residuals."""
        for index, (norm, _, sums) in enumerate(streams, -len(streams)):
            for total in sums:
                total.replace_input_with(norm.x, self.graph.pick(call, index))

    def open(self, norm: FoundNorm) -> None:
        """A norm, and all the linear layers that read its result."""
        if not (layers := self.layers_to_open(norm)):
            return
        results = [layer.result for layer in layers]
        stream, is_attentions = (
            self.stream(norm, layers, min(results)),
            _reaches_attention(results, nodes.readers, self.attention),
        )
        sites, given = (
            (notes.ATTENTION_INPUT if is_attentions else notes.LINEAR_INPUT,),
            (parts.project, 0, *stream.fields),
        )
        if (call := self.fuse(sites, given, results, layers, norm, later_readers=stream.sums)) is not None:
            self.carry(call, [stream])

    def open_jointly(self, join: Join) -> None:
        """Two streams' adaptive norms, and their linear layers. Two of those write their parts of the joined tensor."""
        opened: list[tuple[FoundNorm, list[Linear]]] = []
        for joined in map(linear_at, join.streams):
            norm = joined and self.norms.get(joined.x)
            if not norm or not norm.is_adaptive or not self.graph.has(norm.result):
                return
            layers = self.layers_to_open(norm)
            if joined not in layers or any(norm.x is other.x for other, _ in opened):
                return
            opened.append((norm, sorted(layers, key=lambda layer: layer != joined)))
        results = [join.result, *[layer.result for _, layers in opened for layer in layers[1:]]]
        streams = [self.stream(*pair, min(results)) for pair in opened]
        given = parts.project_jointly, tuple([stream.fields for stream in streams]), join.heads, join.dims
        longer_first = sorted(streams, key=lambda stream: -gains.hint(shape(stream.norm.x)[1]))
        layers, norms = [x for stream in longer_first for x in stream.layers], [stream.norm for stream in streams]
        sites, sums = (notes.ATTENTION_INPUT,) * 2, [total for stream in streams for total in stream.sums]
        if (call := self.fuse(sites, given, results, layers, *norms, later_readers=sums)) is not None:
            self.carry(call, streams)
