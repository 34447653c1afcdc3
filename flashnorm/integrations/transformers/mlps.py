"""Recognises the activation before an MLP's last linear layer, with any dropout after it, among a layer's steps."""

import torch

from flashnorm.fusion.nodes import Activation
from flashnorm.integrations import notes
from flashnorm.integrations.reading.graph import ITEM, Known, Step
from flashnorm.integrations.transformers.modules import is_linear_call, is_norm_call
from flashnorm.integrations.transformers.rewrite import Rewrite

PRODUCT = "{} * {}"

Found = tuple[Activation, list[Step]]  # with all the steps that compute it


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
    return layer if along_channels and is_linear_call(layer) and all(map(rewrite.only_user, halves)) else None


def _with_factor(rewrite: Rewrite, hidden: Step, activated: Step, factor: Step | None) -> Found | None:
    if not activated.args or not isinstance(x := activated.args[0], Step) or not rewrite.only_user(activated):
        return None
    steps, half = [*dict.fromkeys([activated, hidden])], None
    if factor is not None and (layer := _halved_layer(rewrite, [x, factor])) is not None:
        steps, half, x, factor = [x.operands[0], x, factor, *steps], x.operands[1], layer, layer
    elif not is_linear_call(x) or x is factor or not (factor is None or is_linear_call(factor)):
        return None
    name = rewrite.modules.activation(activated)
    if name is None and activated.callee is not None and not is_norm_call(activated):
        reason = f"{activated.callee.name} is no activation that the kernels have, or has hooks"
        rewrite.site(notes.MLP_INPUT, activated.located(reason))
    return None if name is None else (Activation(hidden, x, factor, name, half), steps)


def _activation_at(rewrite: Rewrite, hidden: Step) -> Found | None:
    if hidden.template != PRODUCT:
        return _with_factor(rewrite, hidden, hidden, None)
    if not all(isinstance(x, Step) for x in hidden.operands):
        return None
    a, b = hidden.operands
    return _with_factor(rewrite, hidden, a, b) or _with_factor(rewrite, hidden, b, a)


def _is_idle_cast(rewrite: Rewrite, step: Step) -> bool:
    """Before a linear layer, to the products' dtype or to one that autocast rounds to that, as in T5."""
    dtypes, given = rewrite.modules.dtypes, step.args[0] if step.calls_method("to") and step.args else None
    if not isinstance(given, Known) or not isinstance(given.value, torch.dtype) or step.args != (given,) or step.kwargs:
        return False
    dtype = rewrite.graph.assume_same(given.source)
    return isinstance(step.operands[0], Step) and dtype in (dtypes.compute, dtypes.autocast and torch.float32)


def activation_before(rewrite: Rewrite, last: Step) -> Found | None:
    steps = [input_of(last)]  # from the last to the first
    steps += [steps[0].operands[0]] if _is_idle_cast(rewrite, steps[0]) else []
    rate = rewrite.modules.dropout(steps[-1])
    steps += [] if rate is None else [input_of(steps[-1])]
    if not all(map(rewrite.only_user, steps[1:])) or (found := _activation_at(rewrite, steps[-1])) is None:
        return None
    return found[0]._replace(result=steps[0], mask=rate), found[1] + steps[:-1]
