"""Follows logits back to the linear layer that gave them, through all that the head's kernels can do in their place."""

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from flashnorm.integrations.compiler import nodes
from flashnorm.integrations.compiler.nodes import Factor, match, shape, value


class Logits(NamedTuple):
    """Up to a constant: `softcap(varying * (scale * node + offset))`, of some of the rows."""

    node: Node
    picks: tuple[Any, ...] = ()  # indexes of the leading dimensions, in their order. None flattens those.
    scale: float = 1.0
    offset: float = 0.0
    softcap: float = 0.0
    varying: tuple[Factor, ...] = ()  # symbolic floats
    masked: tuple[Node, ...] = ()  # the steps that index by a mask


def is_mask(index: Any) -> bool:
    return nodes.is_tensor(index) and value(index).dtype == torch.bool


def _picks_rows(index: tuple[Any, ...], rank: int) -> bool:
    """As when the last token's logits are dropped, or those of the tokens that are not masked."""
    taken = sum([len(shape(x)) if is_mask(x) else x is not ... for x in index])
    is_known = all(x is ... or isinstance(x, slice) for x in index[is_mask(index[0]) :])
    return is_known and ((... not in index and taken < rank) or index[-1] in (..., slice(None)))


def _before_rows(logits: Logits) -> Logits | None:
    node = logits.node
    if (source := nodes.first_operand(node, "reshape")) is not None:
        if not nodes.same_sizes(shape(source)[-1:], shape(node)[-1:]):
            return None
        if not logits.picks or logits.picks[0] is None:
            return logits._replace(node=source)
        return logits._replace(node=source, picks=(None, *logits.picks)) if len(shape(node)) == 2 else None
    if not (item := match(node, "getitem")) or not nodes.is_float(item[0]):
        return None
    index = item[1] if isinstance(item[1], tuple) else (item[1],)
    if not index or not _picks_rows(index, len(shape(item[0]))):
        return None
    masked = (*logits.masked, node) if is_mask(index[0]) else logits.masked
    return logits._replace(node=item[0], picks=(index, *logits.picks), masked=masked)


def _before_constant(logits: Logits, fixes: bool) -> Logits | None:
    """Softmax does not see one that is added after any softcap."""
    for name, sign in (("add", 1), ("sub", -1)):
        pairs = nodes.either_order(logits.node, name)
        for x, other in pairs if sign > 0 else pairs[:1]:
            if nodes.is_float(x) and (constant := nodes.number(other, fixes=fixes)) is not None and abs(constant) < 1e4:
                added = sign * constant * logits.scale if logits.softcap else 0.0
                return logits._replace(node=x, offset=logits.offset + added)
    return None


def _before_factor(logits: Logits, fixes: bool) -> Logits | None:
    scale, terms = nodes.coefficient(nodes.factors(logits.node), fixes=fixes)
    varying = [term for term in terms if isinstance(value(term[0]), torch.SymFloat) and abs(term[1]) == 1]
    tensors = [term for term in terms if term not in varying]
    if len(tensors) != 1 or tensors[0][1] != 1 or tensors[0][0] is logits.node or not nodes.is_float(tensors[0][0]):
        return None
    return logits._replace(node=tensors[0][0], scale=logits.scale * scale, varying=(*logits.varying, *varying))


def _step_back(logits: Logits, fixes: bool) -> Logits | None:
    node, scale = logits.node, logits.scale
    if (source := nodes.converted(node)) is not None:
        return logits._replace(node=source)
    if not logits.softcap and (found := match(node, "tanh")):
        return logits._replace(node=found[0], softcap=scale)
    if not logits.softcap and (found := match(node, "sigmoid")):  # which is (1 + tanh(x / 2)) / 2
        return logits._replace(node=found[0], softcap=scale / 2, scale=scale / 4)
    return _before_rows(logits) or _before_constant(logits, fixes) or _before_factor(logits, fixes)


def traced_back(node: Node, *, fixes: bool) -> Logits:
    """As far as it goes. With `fixes`, each symbolic float on the way becomes a constant, under a guard."""
    logits = Logits(node)
    while (earlier := _step_back(logits, fixes)) is not None:
        logits = earlier
    return logits
