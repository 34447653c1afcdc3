"""Turns a few spellings into others that compute the same, so that the finders need to know only one."""

import operator

from torch.fx import Node

from flashnorm.integrations.compiler import nodes
from flashnorm.integrations.compiler.graph import Graph
from flashnorm.integrations.compiler.masks import causal_steps
from flashnorm.integrations.compiler.multihead import write_out_multihead
from flashnorm.integrations.compiler.nodes import match, same_sizes, shape, value


def _add_after_indexing(graph: Graph, node: Node) -> None:
    """`(1 + scale)[:, None]` becomes `1 + scale[:, None]`."""
    total = nodes.reshaped(node)
    if total is None or node.all_input_nodes != [total] or len(total.users) > 1 or nodes.is_in_place(total):
        return
    only_adds = nodes.spelling(node) in ("getitem", "unsqueeze")  # any other reshape depends on the layout
    if not only_adds or nodes.name_of(total) != "add" or not (found := nodes.plus_number(total)):
        return
    scale = found[0]
    if value(scale).dtype != value(total).dtype:
        return
    total.prepend(node)
    node.replace_all_uses_with(total)
    node.replace_input_with(total, scale)
    total.replace_input_with(scale, node)
    total.meta["example_value"], graph.modes[node] = value(node), graph.modes[total]
    with graph.on_examples(node, value(scale)):
        node.meta["example_value"] = value(scale).view(shape(total))


def _product_and_sum(graph: Graph, node: Node) -> None:
    """`addcmul(x, a, b)` becomes `x + a * b`, which Inductor compiles alike."""
    found = match(node, "addcmul")
    if not found or nodes.is_in_place(node) or not all(map(nodes.is_float, found)):
        return
    x, a, b = map(value, found)
    with graph.on_examples(node, x):
        if (a * b).dtype != value(node).dtype or not same_sizes((x + a * b).stride(), value(node).stride()):
            return
    product = graph.write_out(node, operator.mul, *found[1:])
    node.op, node.target, node.args, node.kwargs = "call_function", operator.add, (found[0], product), {}


def _flag_for_causal_mask(graph: Graph, node: Node) -> None:
    if not (found := match(node, nodes.SDPA)) or not all(map(nodes.is_tensor, found[:4])):
        return
    q, k, v, mask, dropout, causal, scale, enable_gqa = found
    is_square = same_sizes(shape(q)[:-1], shape(node)[:-1]) and same_sizes(shape(q)[-2:-1], shape(k)[-2:-1])
    if causal is not False or not is_square:
        return
    if (steps := causal_steps(mask, shape(q)[-2])) and not graph.may_change(steps, {*steps}, node):
        node.args = q, k, v
        node.kwargs = {"dropout_p": dropout, "is_causal": True, "scale": scale, "enable_gqa": enable_gqa}


def respell(graph: Graph) -> None:
    for node in graph.steps:
        write_out_multihead(graph, node)
    for node in graph.steps:
        _add_after_indexing(graph, node)
        _product_and_sum(graph, node)
        _flag_for_causal_mask(graph, node)
