"""Writes out `nn.MultiheadAttention`, which Dynamo keeps as one node, so that the finders see its layers."""

import inspect
import itertools
from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from flashnorm.integrations.compiler import nodes
from flashnorm.integrations.compiler.graph import Graph
from flashnorm.integrations.compiler.nodes import shape, value

_RARE = ("bias_k", "bias_v", "add_zero_attn", "use_separate_proj_weight", "static_k", "static_v")


def _projected(sources: Sequence[tuple[Tensor, int]], weight: Tensor, bias: Tensor | None) -> list[Tensor]:
    """q, k and v. Each source gives as many of them as its count says."""
    if len(sources) == 1:
        pieces = [F.linear(sources[0][0], weight, bias).chunk(3, -1)]
    else:
        rows = [count * weight.size(1) for _, count in sources]
        weights, biases = weight.split(rows), [None] * 3 if bias is None else bias.split(rows)
        pieces = [F.linear(x, weights[i], biases[i]).chunk(count, -1) for i, (x, count) in enumerate(sources)]
    return [own[i] for own, (_, count) in zip(pieces, sources, strict=True) for i in range(count)]


def _written_out(
    sources: Sequence[tuple[Tensor, int]], given: dict[str, Any], batch_first: bool, has_heads: bool
) -> Tensor:
    mask, padding, causal = given["attn_mask"], given["key_padding_mask"], given["is_causal"]
    if mask is not None and has_heads:
        mask = mask.unflatten(0, (-1, given["num_heads"]))
    if padding is not None:
        mask, causal = padding[:, None, None] if mask is None else mask + padding[:, None, None], False
    order = (0, 2, 1, 3) if batch_first else (1, 2, 0, 3)
    projected = _projected(sources, given["in_proj_weight"], given["in_proj_bias"])
    q, k, v = [x.unflatten(-1, (given["num_heads"], -1)).permute(order) for x in projected]
    dropout = given["dropout_p"] if given["training"] else 0.0
    out = F.scaled_dot_product_attention(q, k, v, None if causal else mask, dropout, causal)
    out = out.permute([order.index(dim) for dim in range(4)]).flatten(2)
    return F.linear(out, given["out_proj_weight"], given["out_proj_bias"])


def _is_served(given: dict[str, Any]) -> bool:
    masks = [x for x in (given["attn_mask"], given["key_padding_mask"]) if x is not None]
    if any(given[name] not in (None, False) for name in _RARE) or len(shape(given["query"])) != 3:
        return False
    # With `need_weights`, a query that sees no key gives NaN and not 0.
    if masks and given["need_weights"]:
        return False
    return all(nodes.is_float(x) for x in given.values() if isinstance(value(x), Tensor))


def _swapped(node: Node | None) -> Node | None:
    """Its operand, if it exchanges the batch and the tokens."""
    moved = nodes.permutation(node)
    return moved[0] if moved is not None and moved[1] == [1, 0, 2] else None


def write_out_multihead(graph: Graph, node: Node) -> None:
    if node.target is not F.multi_head_attention_forward or len(node.users) != 1:
        return
    bound = inspect.signature(F.multi_head_attention_forward).bind(*node.args, **node.kwargs)
    bound.apply_defaults()
    (out,), given = node.users, dict(bound.arguments)
    if nodes.match(out, "getitem") != (node, 0) or not _is_served(given):
        return
    inputs = [given.pop(name) for name in ("query", "key", "value")]
    last = next(iter(out.users)) if len(out.users) == 1 else None
    batch_first = all(map(_swapped, [*inputs, last]))
    sources = map(_swapped, inputs) if batch_first else inputs
    counted = [(x, len([*same])) for x, same in itertools.groupby(sources)]
    has_heads = given["attn_mask"] is not None and len(shape(given["attn_mask"])) == 3
    result = graph.write_out(node, _written_out, counted, given, batch_first, has_heads)
    if batch_first and last is not None:
        last.op, last.target, last.args, last.kwargs = "call_function", nodes.with_tokens_outermost, (result,), {}
    else:
        out.replace_all_uses_with(result)
    graph.prune({out, node, *inputs})
