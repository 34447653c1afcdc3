"""Reads what happens to attention's scores between its two products, in the terms that the kernels have."""

from typing import Any

import torch
from torch.fx import Node

from flashnorm import reference
from flashnorm.integrations.compiler import axes, nodes
from flashnorm.integrations.compiler.attending import Laid, Scaling
from flashnorm.integrations.compiler.graph import Graph
from flashnorm.integrations.compiler.masks import binary_steps, steps_that_give
from flashnorm.integrations.compiler.nodes import match, same_sizes, shape, value
from flashnorm.integrations.compiler.products import Pair, Step


class Unserved(Exception):
    """The argument is the reason."""


def _fill(x: Any) -> float | None:
    is_zeros = nodes.name_of(x) in ("zeros", "zeros_like", "new_zeros") and len(x.users) == 1
    return 0.0 if is_zeros else nodes.number(x, fixes=True)


def _selection(step: Step) -> tuple[Any, bool, Any] | None:
    """A mask, its value where the scores stay, and what stands in the others' place."""
    if found := match(step.result, "masked_fill"):
        return (found[1], False, found[2]) if found[0] is step.x else None
    if not (found := match(step.result, "where")):
        return None
    mask, chosen, other = (found[1], found[0], found[2]) if step.result.op == "call_method" else found
    return (mask, True, other) if chosen is step.x else (mask, False, chosen)


class Scores:
    """`dropout(activation(scale * q @ (k * k_factors).T + biases)) @ (v * v_factors)`, with 0 where a mask hides."""

    def __init__(self, graph: Graph, pair: Pair) -> None:
        """It may raise Unserved."""
        self.graph, self.pair = graph, pair
        self.activation: str | None = None
        self.scale, self.dropout_p, self.causal = 1.0, 0.0, False
        self.k_factors, self.v_factors = list[Scaling](), list[Scaling]()
        self.biases: list[tuple[Laid, float, list[Scaling]]] = []  # each with the factors that came after it
        self.masks: list[tuple[Laid, bool]] = []  # each with its value at a visible key
        self.implied: list[Node] = []  # the masks that `causal` stands for
        self.fills: list[float] = []  # what hidden scores hold, before the activation
        for step in pair.steps:
            self.read(step)
        self.activate(self.activation or "identity")
        if value(pair.second).dtype == torch.float16 and (self.k_factors or self.v_factors):
            raise Unserved("a factor of its scores would have to scale k or v, which in fp16 could leave their range")

    def read(self, step: Step) -> None:
        node, name = step.result, nodes.spelling(step.result)
        others = [
            y for x, y in nodes.either_order(node, "mul") + nodes.either_order(node, "add") if x is step.x is not y
        ]
        if axes.moved(node) or nodes.converted(node):
            return
        if step.activation is not None:
            if self.activation is not None:
                raise Unserved("its activation follows a dropout or another activation")
            self.activate(step.activation)
        elif (dropped := nodes.dropped(node)) and not self.dropout_p:
            self.activate(self.activation or "identity")
            self.dropout_p = dropped[1]
        elif (selection := _selection(step)) is not None:
            self.hide(step, *selection[:2], _fill(selection[2]))
        elif (quotient := match(node, "div")) and quotient[0] is step.x is not quotient[1]:
            self.multiply(step, quotient[1], divides=True)
        elif others and nodes.name_of(node) == "mul":
            self.multiply(step, others[0], divides=False)
        elif others:
            self.add(step, others[0], 1.0)
        elif (difference := match(node, "sub")) and difference[0] is step.x is not difference[1]:
            self.add(step, difference[1], -1.0)
        elif name == "softmax":
            raise Unserved("attention by softmax is found only as F.scaled_dot_product_attention")
        else:
            raise Unserved(f"its scores pass through {name}, where the kernels have no such step")

    def laid(self, step: Step, x: Any) -> Laid:
        if not nodes.is_tensor(x) or value(x).device != value(step.x).device:
            raise Unserved("a mask, bias or factor of its scores is no plain tensor on their device")
        layout = axes.broadcast(self.pair.layouts[step.result], shape(x))
        return x, layout, axes.fixed_sizes(layout, self.pair.sizes)

    def activate(self, name: str) -> None:
        self.activation = name
        if reference.ACTIVATIONS[name](torch.tensor(self.fills, dtype=torch.float32, device="cpu")).any():
            raise Unserved(f"its mask comes before {name}, which does not turn the masked scores into 0")

    def is_built_before(self, step: Step, building: list[Node] | None) -> bool:
        return bool(building) and not self.graph.may_change(building or (), {*(building or ())}, step.result)

    def hide(self, step: Step, mask: Any, shown: bool, fill: float | None) -> None:
        if fill is None or (fill != 0 and self.activation is not None):
            raise Unserved("its mask puts something other than 0 in place of the weights")
        if self.activation is None:
            self.fills.append(torch.tensor(fill, dtype=torch.float64, device="cpu").to(value(step.x).dtype).item())
        laid, sizes = self.laid(step, mask), self.pair.sizes
        is_square = laid[1][-2:] == ("q", "k") and same_sizes((sizes["q"],), (sizes["k"],))
        if is_square and self.is_built_before(step, steps_that_give(mask, sizes["q"], [shown, shown, not shown])):
            self.causal = True
            self.implied.append(mask)
        else:
            self.masks.append((laid, shown))

    def add(self, step: Step, bias: Any, sign: float) -> None:
        if self.activation is not None or not nodes.is_float(bias):
            raise Unserved("what is added to its scores is no tensor of floats, or comes after the activation")
        if self.fills:
            raise Unserved("a bias is added after its mask, so that the masked scores still count")
        self.biases.append((self.laid(step, bias), sign, []))

    def multiply(self, step: Step, factor: Any, *, divides: bool) -> None:
        constant = nodes.number(factor, fixes=self.activation is None)
        if constant and self.activation is None:
            constant = 1 / constant if divides else constant
            self.scale, self.fills = self.scale * constant, [fill * constant for fill in self.fills]
            self.biases = [(bias, scale * constant, factors) for bias, scale, factors in self.biases]
            return
        if not divides and self.is_built_before(step, binary_steps(factor)):
            self.hide(step, factor, True, 0.0)
            return
        laid = self.laid(step, factor) if isinstance(value(factor), torch.Tensor) else None
        if laid is not None and "q" in "".join(laid[1]):
            raise Unserved("a factor of its scores varies by query, and is not known to be a mask: pass a mask as bool")
        if self.activation is None and any(self.fills):
            raise Unserved("its masked scores are scaled by what is not a constant")
        (self.v_factors if self.activation else self.k_factors).append(scaling := (laid or factor, divides))
        for _, _, factors in () if self.activation else self.biases:
            factors.append(scaling)
