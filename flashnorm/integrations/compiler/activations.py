"""Finds an MLP's activation, and any gate, between its linear layers."""

import math
from typing import Any

from torch.fx import Node

from flashnorm.integrations.compiler import nodes
from flashnorm.integrations.compiler.nodes import Factor, match, uncast

_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}


def _is_product(node: Any, scale: float, x: Node, exponent: int) -> bool:
    found, terms = nodes.coefficient(nodes.factors(node), fixes=True)
    is_power = all(uncast(base) is x for base, _ in terms) and sum(power for _, power in terms) == exponent
    return is_power and math.isclose(found, scale, rel_tol=1e-7)


def _is_gelu_gate(node: Any, x: Node) -> bool:
    """`1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x³))`"""
    inside = nodes.plus_number(node)
    tanh = inside and inside[1] == 1 and match(uncast(inside[0]), "tanh")
    scale, terms = nodes.coefficient(nodes.factors(tanh[0]), fixes=True) if tanh else (0, [])
    if len(terms) != 1 or terms[0][1] != 1 or not math.isclose(scale, math.sqrt(2 / math.pi), rel_tol=1e-7):
        return False
    sums = nodes.either_order(uncast(terms[0][0]), "add")
    return any(uncast(linear) is x and _is_product(cubic, 0.044715, x, 3) for linear, cubic in sums)


def _by_function(node: Node) -> tuple[str | None, Any]:
    if found := match(node, "gelu"):
        return _GELUS.get(found[1]), found[0]
    if found := match(node, "leaky_relu"):
        return "leaky_relu" if nodes.number(found[1], fixes=True) == 0.01 else None, found[0]
    name = nodes.name_of(node)
    return (name, found[0]) if name in ("relu", "silu", "hardswish") and (found := match(node, name)) else (None, None)


def _activation(scale: float, terms: list[Factor]) -> tuple[str | None, Any]:
    """Its name and its input, if the product of these is one."""
    if scale == 1 and len({base for base, _ in terms}) == 1:
        (name, x), exponent = _by_function(terms[0][0]), sum(exponent for _, exponent in terms)
        return name if exponent == 1 else "relu2" if (name, exponent) == ("relu", 2) else None, uncast(x)
    for (x, first), (gate, second) in (terms, terms[::-1]) if len(terms) == 2 else ():
        if first == second == 1 and scale == 1 and (found := match(gate, "sigmoid")) and uncast(found[0]) is x:
            return "silu", x
        if first == second == 1 and scale == 0.5 and _is_gelu_gate(gate, x):
            return "gelu_tanh", x
    return None, None


def activation_at(node: Node) -> tuple[str, list[Node]] | None:
    """Its name, and its input followed by any factor that it gates."""
    scale, terms = nodes.coefficient(nodes.factors(node))
    if not all(nodes.is_float(base) for base, _ in terms):
        return None
    terms = [(uncast(base), exponent) for base, exponent in terms]
    for gated in (None, *[i for i, (_, exponent) in enumerate(terms) if exponent == 1]):
        name, x = _activation(scale, [term for i, term in enumerate(terms) if i != gated])
        if name is not None:
            return name, [x] if gated is None else [x, terms[gated][0]]
    return None
