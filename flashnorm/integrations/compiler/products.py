"""Finds two batched products of which the second reads the first's result, and names their axes as attention's:
b for the batch, h for the heads, q and k for the tokens, and d for the channels."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.fx import Node

from flashnorm.integrations.compiler import axes, nodes
from flashnorm.integrations.compiler.activations import activation_at
from flashnorm.integrations.compiler.axes import Layout, Sizes
from flashnorm.integrations.compiler.graph import Graph
from flashnorm.integrations.compiler.linears import linear_at
from flashnorm.integrations.compiler.nodes import match, same_sizes, shape

_MOST_STEPS = 24
_UNNAMED = "0123456789"  # labels for the dimensions that an equation does not name
_MIX_CHANNELS = ("linear", "matmul", "bmm", "einsum", "addmm", nodes.SDPA)


class Factor(NamedTuple):
    node: Node
    labels: str  # as in einsum

    def size(self, label: str) -> Any:
        return shape(self.node)[self.labels.index(label)]

    def layout(self, letters: dict[str, str]) -> Layout:
        return axes.broadcast(tuple([letters[label] for label in self.labels]), shape(self.node))


class Product(NamedTuple):
    result: Factor
    left: Factor
    right: Factor
    summed: str

    @property
    def swapped(self) -> "Product":
        return self._replace(left=self.right, right=self.left)

    def own(self, factor: Factor, other: Factor) -> list[str]:
        return [label for label in self.result.labels if label in factor.labels and label not in other.labels]


def _equation(node: Node) -> tuple[Any, ...] | None:
    if found := match(node, "matmul") or match(node, "bmm"):
        return None if linear_at(node) else ("...ij,...jk->...ik", *found)
    if nodes.name_of(node) != "einsum" or node.kwargs or not isinstance(node.args[0], str):
        return None
    operands = node.args[1] if isinstance(node.args[1], (tuple, list)) else node.args[1:]
    return (node.args[0], *operands) if len(operands) == 2 and "->" in node.args[0] else None


def product_at(node: Node) -> Product | None:
    """A sum over one dimension, which is no linear layer."""
    if (found := _equation(node)) is None or not all(map(nodes.is_float, tensors := [*found[1:], node])):
        return None
    factors = []
    for x, term in zip(tensors, found[0].replace(" ", "").replace("->", ",").split(","), strict=True):
        unnamed = _UNNAMED[: max(len(shape(x)) - len(term) + 3, 0)][::-1]
        factors.append(Factor(x, labels := term.replace("...", unnamed)))
        if len({*labels}) != len(labels) or len(labels) != len(shape(x)):
            return None
    left, right, result = factors
    summed = "".join({*left.labels, *right.labels} - {*result.labels})
    if len(summed) != 1 or summed not in left.labels or summed not in right.labels:
        return None
    is_sum = same_sizes((left.size(summed),), (right.size(summed),)) and not axes.is_1(left.size(summed))
    return Product(result, left, right, summed) if is_sum else None


class Step(NamedTuple):
    """From the scores towards the weights."""

    result: Node
    x: Node
    activation: str | None = None


def _steps_to(node: Node) -> list[Step]:
    """Those that could give it from a tensor of as many elements."""
    if (source := axes.moved(node) or nodes.converted(node)) is not None:
        return [Step(node, source)]
    if (found := activation_at(node)) is not None and len(found[1]) == 1:
        return [Step(node, found[1][0], found[0])]
    if not nodes.spelling(node) or nodes.spelling(node) in _MIX_CHANNELS:
        return []
    return [Step(node, x) for x in nodes.operands(node) if nodes.is_float(x) and same_sizes(shape(x), shape(node))]


def _paths(graph: Graph, node: Node, later: list[Step], seen: set[Node]) -> Iterator[tuple[Product, list[Step]]]:
    if node in seen or not graph.has(node) or not nodes.is_float(node) or len(later) > _MOST_STEPS:
        return
    seen.add(node)
    if (product := product_at(node)) is not None:
        yield product, later
    for step in _steps_to(node):
        yield from _paths(graph, step.x, [step, *later], seen)


class Pair(NamedTuple):
    first: Node
    second: Node
    steps: list[Step]
    sizes: Sizes  # with the head size of q and k
    value_dim: Any
    layouts: dict[Node, Layout]  # of the first product, the steps and the second product
    operands: list[tuple[Node, Layout]]  # q, k and v


def _batches(q: Factor, first: Product, labels: list[str]) -> Iterator[tuple[dict[str, str], dict[str, Any]]]:
    """The ways to take these labels as the batch and the heads, with their sizes. Each way computes the same."""
    sizes = [first.result.size(label) for label in labels]
    if len(labels) == 1 and q.labels[0] == labels[0]:
        node = q.node
        while (source := nodes.copied(node) or nodes.scaled(node)) is not None:
            node = source
        if (source := nodes.reshaped(node)) is not None and same_sizes(shape(source)[2:], shape(node)[1:]):
            batch, heads = shape(source)[:2]
            if same_sizes((batch * heads,), (sizes[0],)) and not nodes.is_marked_dynamic(heads):
                yield {labels[0]: "bh"}, {"b": batch, "h": heads}
    for letters in ("bh", "hb"):
        yield dict(zip(labels, letters, strict=False)), dict(zip(letters, sizes, strict=False))


def _named(first: Product) -> tuple[dict[str, str], Sizes] | None:
    """Each label's letters, and their sizes, if the left factor is q."""
    q, k = first.left, first.right
    queries, keys = first.own(q, k)[-1:], first.own(k, q)[-1:]
    others = [label for label in first.result.labels if label not in queries + keys]
    if not queries or not keys or len(others) > 2 or len(k.labels) < 3:  # two matrices of weights make an MLP
        return None
    ways = []
    for letters, sizes in _batches(q, first, others):
        letters.update({queries[0]: "q", keys[0]: "k", first.summed: "d"})
        sizes.update({"q": q.size(queries[0]), "k": k.size(keys[0]), "d": q.size(first.summed)})
        ways.append(
            ({label: "".join(x for x in dim if not axes.is_1(sizes[x])) for label, dim in letters.items()}, sizes)
        )

    def joins_heads(way: tuple[dict[str, str], Sizes]) -> bool:
        """As a norm across heads needs."""
        return any(layout[-1] == "hd" for _, layout in axes.sources(q.node, q.layout(way[0]), way[1]))

    return max(ways, key=joins_heads)


def _pair(first: Product, steps: list[Step], second: Product) -> Pair | None:
    """With q and the weights on the left."""
    if (named := _named(first)) is None:
        return None
    (names, sizes), weights, v = named, second.left, second.right
    layouts = {first.result.node: first.result.layout(names)}
    for step in steps:
        if (layout := axes.after(step.result, layouts[step.x], sizes)) is None or not axes.can_split(layout):
            return None
        layouts[step.result] = layout
    letters, channels = dict(zip(weights.labels, layouts[weights.node], strict=True)), second.own(v, weights)
    if letters[second.summed] != "k" or len(channels) != 1 or axes.is_1(v.size(channels[0])):
        return None
    shared = [label for label in v.labels if label in letters and not axes.is_1(v.size(label))]
    if any("q" in letters[x] or not same_sizes((v.size(x),), (weights.size(x),)) for x in shared):
        return None
    letters[channels[0]] = "d"
    layouts[second.result.node] = second.result.layout(letters)
    operands = [(x.node, x.layout(names)) for x in (first.left, first.right)] + [(v.node, v.layout(letters))]
    return Pair(first.result.node, second.result.node, steps, sizes, v.size(channels[0]), layouts, operands)


def pairs_at(graph: Graph, node: Node) -> Iterator[Pair]:
    """Those whose second product this is."""
    product = product_at(node)
    for second in (product, product.swapped) if product else ():
        for first, steps in _paths(graph, second.left.node, [], set()):
            yield from filter(None, [_pair(first, steps, second) or _pair(first.swapped, steps, second)])
