"""Finds attention with another activation than softmax, written as two products, with its norms and residuals."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.fx import Node

from flashnorm.attention.kernels.streaming.config import LARGEST_HEAD
from flashnorm.integrations import notes
from flashnorm.integrations.compiler import axes, nodes
from flashnorm.integrations.compiler.attending import Heads, attend_with_activation
from flashnorm.integrations.compiler.attention import DYNAMIC_HEAD_SIZE, FP32_INPUT, Attention
from flashnorm.integrations.compiler.axes import Layout, Sizes
from flashnorm.integrations.compiler.graph import READ_ELSEWHERE, Replacement, is_private, tensors_in
from flashnorm.integrations.compiler.nodes import uncast, value
from flashnorm.integrations.compiler.norms import FoundNorm
from flashnorm.integrations.compiler.products import Pair, pairs_at
from flashnorm.integrations.compiler.scores import Scores, Unserved

Chain = list[tuple[Node, Layout]]  # as `axes.sources` gives it
_SPANS = ("d", "hd")  # of a norm


class _Operand(NamedTuple):
    """q, k or v."""

    chain: Chain  # of what the call reads, which is the first of them
    sizes: Sizes
    prepared: Chain  # of its value after the steps
    norm: FoundNorm | None = None
    rope: tuple[Any, ...] | None = None
    scale: float = 1.0  # after the steps

    @property
    def has_steps(self) -> bool:
        return self.norm is not None or self.rope is not None


class _Ending(NamedTuple):
    result: Node
    layout: Layout
    depth: int = 0  # in q's chain, of the tensor that the residuals need
    inner_residual: bool = False
    norm: FoundNorm | None = None
    span: str = "d"
    outer_residual: bool = False


def _unshared(chain: Chain) -> int:
    """The last place in it that only the attention's own moves lead away from."""
    return next((i for i, (node, _) in enumerate(chain) if len(nodes.readers(node)) > 1), len(chain) - 1)


def _fields(norm: FoundNorm | None, span: str) -> tuple[Any, ...] | None:
    return None if norm is None else (*norm.fields[:5], span == "hd")


class _Finder:
    def __init__(self, attention: Attention, pair: Pair) -> None:
        self.attention, self.graph, self.pair = attention, attention.graph, pair
        self.dtype, self.value_sizes = value(pair.second).dtype, {**pair.sizes, "d": pair.value_dim}

    def plain(self, index: int) -> _Operand:
        sizes, scale = self.value_sizes if index == 2 else self.pair.sizes, 1.0
        chain = axes.sources(*self.pair.operands[index], sizes)
        while index < 2 and all(len(nodes.readers(node)) == 1 for node, _ in chain):
            if (source := nodes.scaled(chain[-1][0])) is None or not (factor := nodes.scale_of(chain[-1][0])):
                break
            chain, scale = axes.sources(source, chain[-1][1], sizes), scale * factor
        return _Operand(chain[_unshared(chain) :], sizes, chain, scale=scale)

    def with_rope(self, operand: _Operand, tokens: str, *, before_norm: bool) -> _Operand:
        node, layout = operand.chain[-1]
        absent = iter([letter for letter in f"b{tokens}h" if letter not in layout])
        dims = [dim or next(absent, "") for dim in layout]
        if operand.rope is not None or sorted(dims[:-1]) != sorted(f"b{tokens}h") or dims[-1] != "d":
            return operand
        order = tuple(map(dims.index, f"b{tokens}h"))
        found = self.attention.with_rope(Heads(node, order), before_norm=before_norm)
        if found.rope is None or found.order != order or value(found.x).dtype != self.dtype:
            return operand
        return operand._replace(chain=axes.sources(found.x, layout, operand.sizes), rope=found.rope)

    def with_steps(self, operand: _Operand, tokens: str | None) -> tuple[_Operand, str]:
        """And what its norm spans. `tokens` is their letter, if it may have a rotation."""
        operand = operand if tokens is None else self.with_rope(operand, tokens, before_norm=False)
        node, layout = operand.chain[-1]
        norm = self.attention.norms.get(uncast(node))
        if norm is None or not self.graph.has(norm.result) or layout[-1] not in _SPANS:
            return operand, "d"
        if value(norm.x).dtype != self.dtype:
            self.graph.reasons[norm.result] = FP32_INPUT
            return operand, "d"
        operand = operand._replace(chain=axes.sources(norm.x, layout, operand.sizes), norm=norm)
        return operand if tokens is None else self.with_rope(operand, tokens, before_norm=True), layout[-1]

    def key_or_value(self, index: int, is_scaled: bool) -> tuple[_Operand, str]:
        """With its steps, if nothing else reads them."""
        plain = self.plain(index)
        found, span = (plain, "d") if is_scaled else self.with_steps(plain, "k" if index == 1 else None)
        inputs = [found.chain[0][0], *tensors_in((found.rope, found.norm and found.norm.fields))]
        if len(nodes.readers(node := self.pair.operands[index][0])) == 1 and is_private([node], inputs):
            return found, span
        self.graph.reasons |= {found.norm.result: READ_ELSEWHERE} if found.norm else {}
        return plain, "d"

    def views(self, node: Node, layout: Layout) -> dict[Node, Layout]:
        return axes.views(node, layout, self.value_sizes)

    def sum_with(self, ending: _Ending, chain: Chain) -> tuple[Node, Layout, int] | None:
        """The sum of its result and one of these tensors, with the place of the first that the residual comes from."""
        for depth, source in enumerate(chain):
            residuals = axes.views(*source, self.pair.sizes) if value(source[0]).dtype == self.dtype else {}
            for node, layout in self.views(ending.result, ending.layout).items():
                for total in nodes.readers(node):
                    others = [other for own, other in nodes.either_order(total, "add") if own is node]
                    if others and isinstance(others[0], Node) and residuals.get(others[0]) == layout:
                        return total, layout, depth
        return None

    def endings(self, q: _Operand) -> list[_Ending]:
        """From the second product alone to the most that one call could take."""
        found = [_Ending(self.pair.second, self.pair.layouts[self.pair.second])]
        if total := self.sum_with(found[-1], q.prepared if q.has_steps else q.chain):
            found.append(_Ending(*total[:2], 0 if q.has_steps else total[2], inner_residual=True))
        views = self.views(*found[-1][:2])
        for norm in self.attention.norms.values():
            if norm.x in views and views[norm.x][-1] in _SPANS and self.graph.has(norm.result):
                found.append(
                    found[-1]._replace(result=norm.result, layout=views[norm.x], norm=norm, span=views[norm.x][-1])
                )
                break
        if total := self.sum_with(last := found[-1], q.chain):
            found.append(
                last._replace(result=total[0], layout=total[1], depth=max(total[2], last.depth), outer_residual=True)
            )
        return found

    def rounded(self, result: Node) -> Node:
        """After a sum in fp32."""
        reader = nodes.only_reader(result)
        return reader if reader and value(result).dtype != self.dtype and nodes.converted(reader) else result

    def replacement(self, scores: Scores, group: list[tuple[_Operand, str]], ending: _Ending) -> Replacement:
        operands = []
        for (operand, span), depth, factors in zip(
            group, (ending.depth, 0, 0), ([], scores.k_factors, scores.v_factors), strict=True
        ):
            x, layout = operand.chain[depth]
            laid = x, layout, axes.fixed_sizes(layout, operand.sizes)
            operands.append((laid, _fields(operand.norm, span), operand.rope, factors))
        settings = {name: getattr(scores, name) for name in ("activation", "causal", "dropout_p")}
        settings["softmax_scale"] = scores.scale * group[0][0].scale * group[1][0].scale
        settings |= {"inner_residual": ending.inner_residual, "outer_residual": ending.outer_residual}
        sites = (notes.QK, notes.ATTENTION) if any(x.has_steps for x, _ in group) else (notes.ATTENTION,)
        changes = scores.biases, scores.masks, scores.implied
        arguments = len(sites) - 1, operands, settings, *changes, _fields(ending.norm, ending.span), ending.layout
        norms = [*filter(None, [*[x.norm for x, _ in group], ending.norm])]
        products = [self.pair.second, self.pair.first]
        return Replacement(sites, attend_with_activation, arguments, [self.rounded(ending.result)], products, norms)

    def replacements(self) -> Iterator[Replacement]:
        """From the largest to the smallest. It may raise Unserved."""
        head_sizes, largest = (self.pair.sizes["d"], self.pair.value_dim), max(LARGEST_HEAD.values())
        if any(map(nodes.is_marked_dynamic, head_sizes)):
            raise Unserved(DYNAMIC_HEAD_SIZE)
        if max(map(int, head_sizes)) > largest:  # this also makes a scale by the head size a constant
            raise Unserved(f"the attention kernels take head sizes up to {largest}")
        scores, plain = Scores(self.graph, self.pair), [(self.plain(index), "d") for index in range(3)]
        others = self.key_or_value(1, bool(scores.k_factors)), self.key_or_value(2, bool(scores.v_factors))
        groups = [[self.with_steps(plain[0][0], "q"), *others], [plain[0], *others], plain]
        for index, group in enumerate(groups):
            for ending in () if group in groups[:index] else reversed(self.endings(group[0][0])):
                yield self.replacement(scores, group, ending)

    def run(self) -> None:
        outcome: Node | str = ""
        try:
            for replacement in self.replacements():
                if isinstance(outcome := self.graph.fuse(replacement), Node):
                    self.attention.calls.add(outcome)
                    return
        except Unserved as refusal:
            outcome = str(refusal)
        self.attention.calls.add(self.pair.second)
        self.graph.leave(self.pair.second, notes.ATTENTION, str(outcome))


def _doubt(pair: Pair) -> int:
    """One attention's second product and the next one's first look like a pair too, but have no activation between."""
    names = [nodes.name_of(step.result) for step in pair.steps if not axes.moved(step.result)]
    if "softmax" in names or any(step.activation for step in pair.steps):
        return 0
    return 1 if {*names} <= {"mul", "div", "add", "sub", "cast", "masked_fill", "where", "dropout"} else 2


def fuse_written_out(attention: Attention) -> None:
    graph, taken = attention.graph, set[Node]()
    for pair in sorted([pair for node in graph.steps for pair in pairs_at(graph, node)], key=_doubt):
        if taken.isdisjoint(pair[:2]) and all(map(graph.has, pair.layouts)):
            taken.update(pair[:2])
            _Finder(attention, pair).run()
