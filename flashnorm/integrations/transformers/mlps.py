"""Recognises an MLP among a layer's steps: one or two linear layers, an activation, and a last linear layer."""

from typing import NamedTuple

from flashnorm.integrations import notes
from flashnorm.integrations.reading.graph import ITEM, Step
from flashnorm.integrations.transformers.modules import is_linear_call, is_norm_call
from flashnorm.integrations.transformers.rewrite import Rewrite

_PRODUCT = "{} * {}"


class Mlp(NamedTuple):
    opening: list[Step]  # the activated layer, and any that multiplies it
    activated_half: int | None  # if one layer is both
    activation: str
    steps: list[Step]  # all of them, with the last layer


def input_of(step: Step) -> Step:
    assert step.args is not None
    found: Step = step.args[0]
    return found


def _halved_layer(rewrite: Rewrite, halves: list[Step]) -> Step | None:
    """The linear layer whose result is chunked into just these two."""
    if any(half.template != ITEM for half in halves) or [half.operands[1] for half in halves] not in ([0, 1], [1, 0]):
        return None
    chunks = halves[0].operands[0]
    if not (isinstance(chunks, Step) and chunks.calls_method("chunk") and {*rewrite.graph.users(chunks)} == {*halves}):
        return None
    layer, along_channels = chunks.operands[0], (chunks.args, chunks.kwargs) in (((2, -1), {}), ((2,), {"dim": -1}))
    return layer if along_channels and is_linear_call(layer) and rewrite.only_user(layer) else None


def _with_factors(rewrite: Rewrite, activated: Step, factors: list[Step], rest: list[Step]) -> Mlp | None:
    if not activated.args or not isinstance(activated.args[0], Step):
        return None
    products = [input_of(activated), *factors]
    if not all(map(rewrite.only_user, [*products, activated, *rest[:-1]])):
        return None
    if all(map(is_linear_call, products)) and len({*map(input_of, products)}) == 1:
        opening, half, steps = products, None, products
    elif factors and (layer := _halved_layer(rewrite, products)) is not None:
        opening, half, steps = [layer], products[0].operands[1], [layer, products[0].operands[0], *products]
    else:
        return None
    name = rewrite.modules.activation(activated)
    if name is None and activated.callee is not None and not is_norm_call(activated):
        rewrite.site(notes.MLP_INPUT, f"{activated.callee.name} is no activation that the kernels have, or has hooks")
    return None if name is None else Mlp(opening, half, name, [*steps, activated, *rest])


def mlp_before(rewrite: Rewrite, last: Step) -> Mlp | None:
    hidden = input_of(last)
    if hidden.template != _PRODUCT:
        return _with_factors(rewrite, hidden, [], [last])
    if not all(isinstance(x, Step) for x in hidden.operands):
        return None
    a, b = hidden.operands
    return _with_factors(rewrite, a, [b], [hidden, last]) or _with_factors(rewrite, b, [a], [hidden, last])
