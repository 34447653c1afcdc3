"""Finds RMSNorm and LayerNorm over the last dimension: as PyTorch's functions, or written out in any order."""

import math
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from flashnorm.integrations.compiler import nodes
from flashnorm.integrations.compiler.nodes import match, shape, uncast, value
from flashnorm.runtime.groups import table_shapes


class NearMiss(Exception):
    """It looks like a norm, and is none of ours. The arguments are the reason and the node of its statistic."""


class FoundNorm(NamedTuple):
    result: Node
    x: Node
    statistic: Node  # the same for all the nodes that lead up to one norm's result
    kind: str
    eps: float
    weight: Node | None = None
    bias: Node | None = None
    weight_offset: float = 0.0
    scale: Node | None = None
    shift: Node | None = None

    @property
    def is_adaptive(self) -> bool:
        return self.scale is not None or self.shift is not None

    @property
    def inputs(self) -> list[Node]:
        return [node for node in (self.x, self.weight, self.bias, self.scale, self.shift) if node is not None]

    @property
    def fields(self) -> tuple[Any, ...]:
        """As `parts` takes a norm."""
        return self.kind, self.weight, self.bias, self.eps, self.weight_offset, False, self.scale, self.shift


def _require_last(dim: Any, keepdim: Any, x: Node, statistic: Node) -> None:
    if keepdim is not True or nodes.axis(dim, x) != len(shape(x)) - 1:
        raise NearMiss("it is not over the last dimension alone", statistic)


def _moment(node: Any, index: int) -> tuple[Any, ...] | None:
    """The arguments of `var_mean`, if this is that one of its results."""
    item = match(node, "getitem")
    return match(item[0], "var_mean") if item and item[1] == index else None


def _averaged(node: Any) -> tuple[Any, ...] | None:
    """The arguments of a mean. It may be written as a sum over the count."""
    node = uncast(node)
    if found := match(node, "mean"):
        return found
    if found := _moment(node, 1):
        return found[0], found[1], found[3]
    scale, terms = nodes.coefficient(nodes.factors(node))
    total = match(uncast(terms[0][0]), "sum") if terms and terms[0][1] == 1 else None
    if not total or not nodes.is_float(total[0]) or not (count := shape(total[0])[-1:]):
        return None
    if len(terms) == 2 and isinstance(value(terms[1][0]), torch.SymInt):
        return total if (scale, terms[1][1]) == (1, -1) and nodes.same_sizes((value(terms[1][0]),), count) else None
    return total if len(terms) == 1 and math.isclose(scale * (nodes.number(count[0]) or 0), 1, rel_tol=1e-12) else None


def _centred(node: Node, statistic: Node) -> Node | None:
    """x, if this is x less its mean."""
    difference = match(uncast(node), "sub")
    mean = difference and _averaged(difference[1])
    if not difference or not mean or uncast(mean[0], widening=True) is not uncast(difference[0], widening=True):
        return None
    _require_last(mean[1], mean[2], mean[0], statistic)
    x: Node = uncast(mean[0], widening=True)
    return x


def _squared(node: Any) -> Node | None:
    node = uncast(node)
    if (base := nodes.power(node)) is not None:
        return base[0] if base[1] == 2 else None
    product = match(node, "mul")
    is_square = product and uncast(product[0], widening=True) is uncast(product[1], widening=True)
    return product[0] if product and is_square else None


def _spread(statistic: Node) -> tuple[Node, str] | None:
    """x and the kind of norm, if this is x's variance or mean square."""
    if (variance := match(statistic, "var") or _moment(statistic, 0)) and nodes.is_float(variance[0]):
        x, dim, unbiased, keepdim, correction = variance
        if (unbiased is not False) if correction is None else correction != 0:
            raise NearMiss("its variance is the unbiased one", statistic)
        _require_last(dim, keepdim, x, statistic)
        return uncast(x, widening=True), "layer"
    mean = _averaged(statistic)
    if not mean or not nodes.is_float(values := _squared(mean[0])):
        return None
    assert values is not None
    _require_last(mean[1], mean[2], values, statistic)
    x = _centred(values, statistic)
    return (uncast(values, widening=True), "rms") if x is None else (x, "layer")


def _refuse_other_divisor(divisor: Any) -> None:
    root = uncast((nodes.plus_number(divisor) or (divisor,))[0])
    base = nodes.power(root)
    if match(root, "std") or (base and base[1] == 0.5 and _spread(uncast(base[0]))):
        raise NearMiss("its eps is outside the root", root)


def _is_vector(node: Any, x: Node) -> bool:
    return nodes.is_float(node) and nodes.same_sizes(shape(node), shape(x)[-1:])


def is_table(node: Any, x: Node) -> bool:
    """Whether it has a row for each sample of x, or for each token."""
    return nodes.is_float(node) and any(nodes.same_sizes(shape(node), sizes) for sizes in table_shapes(shape(x)))


def _with_weight(norm: FoundNorm, factor: Any) -> FoundNorm | None:
    weight, offset = nodes.plus_number(factor) or (factor, 0.0)
    if norm.is_adaptive:
        return None
    if offset == 1 and is_table(weight, norm.x):
        return norm._replace(scale=uncast(weight, widening=True))
    is_weight = norm.weight is None and norm.bias is None and _is_vector(factor, norm.x)
    return norm._replace(weight=uncast(weight, widening=True), weight_offset=offset) if is_weight else None


def _with_bias(norm: FoundNorm, term: Any) -> FoundNorm | None:
    """A term for each token is a residual, unless it follows a scale for each token."""
    if _is_vector(term, norm.x):
        return norm._replace(bias=uncast(term, widening=True)) if norm.bias is None and not norm.is_adaptive else None
    if norm.shift is not None or not is_table(term, norm.x):
        return None
    is_residual = nodes.same_sizes(shape(term), shape(norm.x)) and not (
        norm.scale and nodes.same_sizes(shape(norm.scale), shape(term))
    )
    return None if is_residual else norm._replace(shift=uncast(term, widening=True))


def _pytorchs(node: Node) -> FoundNorm | None:
    if nodes.name_of(node) == "normalize":
        raise NearMiss("F.normalize clamps the length at its eps, where F.rms_norm adds it", node)
    if layer := match(node, "layer_norm"):
        x, spanned, weight, bias, eps = layer
    elif rms := match(node, "rms_norm"):
        (x, spanned, weight, eps), bias = rms, None
    else:
        return None
    if not isinstance(value(spanned), (tuple, list)) or len(value(spanned)) != 1:
        raise NearMiss("it is not over the last dimension alone", node)
    if eps is None:  # PyTorch's default: the epsilon of the type that it computes in
        eps = torch.finfo(torch.promote_types(value(x).dtype, torch.float32)).eps
    if (
        not all(nodes.is_float(y) for y in (x, weight, bias) if y is not None)
        or (eps := nodes.number(eps, fixes=True)) is None
    ):
        return None
    norm: Any = FoundNorm(node, uncast(x, widening=True), node, "layer" if layer else "rms", eps)
    norm = norm if weight is None else _with_weight(norm, weight)
    return norm if bias is None or norm is None else _with_bias(norm, bias)


def _written_out(node: Node, terms: list[nodes.Factor]) -> tuple[FoundNorm, list[nodes.Factor]] | None:
    """The norm among a product's factors, and those that are left."""
    for root, exponent in terms:
        if exponent == -1:
            _refuse_other_divisor(root)
        inside = match(uncast(root), "add") if exponent == -0.5 else None
        statistic = next((uncast(term) for term in inside or () if nodes.is_float(term)), None)
        if (
            statistic is None
            or (spread := _spread(statistic)) is None
            or not (inside := nodes.plus_number(root, fixes=True))
        ):
            continue
        for term in terms:
            x = _centred(term[0], statistic) if spread[1] == "layer" else uncast(term[0], widening=True)
            if term[1] == 1 and x is spread[0]:
                others = [other for other in terms if other is not term and other[0] is not root]
                is_once = len(others) == len(terms) - 2
                return (FoundNorm(node, spread[0], statistic, spread[1], inside[1]), others) if is_once else None
    return None


def _product(node: Node, earlier: dict[Node, FoundNorm]) -> FoundNorm | None:
    scale, terms = nodes.coefficient(nodes.factors(node))
    if scale != 1 or len(terms) < 2:
        return None
    if (found := _written_out(node, terms)) is None:
        inner = [
            (earlier.get(base), terms[:i] + terms[i + 1 :]) for i, (base, exponent) in enumerate(terms) if exponent == 1
        ]
        found = next(((norm, others) for norm, others in inner if norm is not None), None)
    norm: FoundNorm | None = None if found is None else found[0]
    for factor, exponent in sorted(found[1] if found else (), key=lambda term: not _is_vector(term[0], node)):
        norm = _with_weight(norm, factor) if norm is not None and exponent == 1 else None
    return norm


def _norm_at(node: Node, earlier: dict[Node, FoundNorm]) -> FoundNorm | None:
    """The norm whose result this is. It may raise NearMiss."""
    if not nodes.is_float(node) or not shape(node):
        return None
    inner = uncast(node)
    norm = _pytorchs(inner) or _product(inner, earlier)
    for term, bias in nodes.either_order(inner, "add"):
        if norm is None and (before := earlier.get(term)) is not None:
            norm = _with_bias(before, bias)
    is_norm = norm is not None and norm.eps >= 0 and nodes.same_sizes(shape(norm.x), shape(node))
    return norm._replace(result=node) if norm is not None and is_norm else None


def find_norms(steps: list[Node]) -> tuple[list[FoundNorm], dict[Node, str]]:
    """Each norm as far as it reaches, and the reason for each near miss."""
    by_result: dict[Node, FoundNorm] = {}
    misses: dict[Node, str] = {}
    for node in steps:
        try:
            if (norm := _norm_at(node, by_result)) is not None:
                by_result[node] = norm
        except NearMiss as miss:
            misses[miss.args[1]] = miss.args[0]
    whole = {norm.statistic: norm for norm in by_result.values()}

    def after_any_norm(norm: FoundNorm) -> FoundNorm:
        """A norm's result reaches past the copies and casts that the next one's input looks through."""
        last = whole[by_result[norm.x].statistic].result if norm.x in by_result else norm.x
        return norm._replace(x=last) if last < norm.statistic and uncast(last, widening=True) is norm.x else norm

    return list(map(after_any_norm, whole.values())), misses
