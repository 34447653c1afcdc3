"""Finds attention, with the norms and rotations before it and a norm after it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from flashnorm.attention.families import keys_stay_on_chip
from flashnorm.fusion import nodes as fusion_nodes
from flashnorm.fusion import op
from flashnorm.fusion.block import input_names
from flashnorm.integrations import gains, notes
from flashnorm.integrations.compiler import nodes
from flashnorm.integrations.compiler.attending import Heads, attend_to_heads
from flashnorm.integrations.compiler.graph import READ_ELSEWHERE, Graph, Replacement, is_private, tensors_in
from flashnorm.integrations.compiler.layouts import Order, before_moves
from flashnorm.integrations.compiler.nodes import match, same_sizes, shape, uncast, value
from flashnorm.integrations.compiler.norms import FoundNorm
from flashnorm.integrations.compiler.rotations import rope_at
from flashnorm.runtime.backend import autocast_dtype
from flashnorm.runtime.descriptions import mapped, unpack
from flashnorm.torch_private import version

_HEADS_FIRST = (0, 2, 1)
DYNAMIC_HEAD_SIZE = "its head size is marked as dynamic, and a kernel serves only one"
FP32_INPUT = "its input is fp32"
_RARE_MULTIHEAD = (
    "nn.MultiheadAttention has no batch, kdim, add_bias_kv or add_zero_attn, or its weights are read, or it has a mask "
    "without need_weights=False"
)


def _before_repeats(heads: Heads) -> Heads:
    """Of each key head, for the query heads that share it."""
    x, order = before_moves(*heads[:2])
    axis, sizes = order[-1], shape(x)
    if found := match(x, "repeat_interleave"):
        is_even = not isinstance(value(found[1]), Tensor) and nodes.axis(found[2], x) == axis
        return Heads(found[0], order) if is_even else heads
    expanded = nodes.first_operand(x, "reshape")
    single = None if expanded is None else nodes.first_operand(expanded := uncast(expanded, widening=True), "expand")
    if expanded is None or single is None or len(shape(single)) != len(sizes) + 1:
        return heads
    source, (key_heads, group) = nodes.reshaped(single), shape(expanded)[axis : axis + 2]

    def has(node: Node, *middle: Any) -> bool:
        return same_sizes(shape(node), (*sizes[:axis], *middle, *sizes[axis + 1 :]))

    if source is not None and has(source, key_heads) and has(single, key_heads, 1) and has(expanded, key_heads, group):
        return Heads(source, order)
    return heads


def _call_of_ours(node: Node) -> Any:
    """If the graph calls `flashnorm_attn_func` there: that call, with nodes for its tensors."""
    if node.target is not op.forward.registered:
        return None
    block = unpack(*node.args[:-1])  # type: ignore[arg-type]
    inputs, (first, *others) = dict(zip(input_names(block), block.inputs, strict=True)), block.fusions
    is_attention = isinstance(first, fusion_nodes.Attention) and not others
    return mapped(first.call, lambda x: inputs.get(x, x) if isinstance(x, str) else x) if is_attention else None


def _head_count(heads: Heads) -> Any:
    return shape(heads.x)[heads.order[-1]]


class Attention:
    def __init__(self, graph: Graph, norms: list[FoundNorm]) -> None:
        self.graph = graph
        self.norms = {uncast(norm.result): norm for norm in norms if not norm.is_adaptive}
        self.calls: set[Node] = set()  # of attention, fused or not

    def run(self) -> None:
        for node in self.graph.steps:
            if nodes.name_of(node) == nodes.SDPA:
                self.calls.add(node)
                self.pytorchs(node)
            elif (call := _call_of_ours(node)) is not None:
                self.calls.add(node)
                self.ours(node, call)
            elif node.target is F.multi_head_attention_forward:  # `respell` has written out the others
                self.graph.leave(node, notes.ATTENTION, _RARE_MULTIHEAD)

    def with_rope(self, heads: Heads, *, before_norm: bool) -> Heads:
        x, order = before_moves(*heads[:2])
        if heads.rope is not None or heads.head_dim is not None or (found := rope_at(x, order)) is None:
            return heads
        return heads._replace(x=found.x, order=order, rope=(order, found.interleaved, before_norm, found.tables))

    def with_norm(self, heads: Heads) -> tuple[Heads, list[FoundNorm]]:
        x, order = before_moves(*heads[:2])
        flat, head_dim = nodes.first_operand(x, "reshape"), None
        if flat is not None and order == tuple(sorted(order)) and same_sizes(shape(flat)[:-1], shape(x)[:-2]):
            x, head_dim = flat, int(shape(x)[-1])
        if (norm := self.norms.get(uncast(x))) is None or not self.graph.has(norm.result):
            return heads, []
        return self.with_rope(Heads(norm.x, order, norm.fields, head_dim, heads.rope), before_norm=True), [norm]

    def with_streams(self, heads: Heads) -> tuple[Heads, list[FoundNorm]]:
        """If it is a concatenation of two, each with a norm."""
        x, order = before_moves(*heads[:2])
        found = match(x, "cat")
        if (
            not found
            or len(order) != 3
            or nodes.axis(found[1], x) != order[1]
            or not isinstance(found[0], (tuple, list))
        ):
            return heads, []
        given = [Heads(part, order) for part in found[0] if nodes.is_float(part) and len(shape(part)) == 4]
        streams = [self.with_norm(self.with_rope(part, before_norm=False)) for part in given]
        is_served = all(norms and not (heads.rope and stream.rope) for stream, norms in streams)
        if len(streams) != 2 or len(found[0]) != 2 or not is_served:
            return heads, []
        return heads._replace(x=tuple([tuple(stream) for stream, _ in streams])), streams[0][1] + streams[1][1]

    def with_steps(self, heads: Heads, like: Node, *, rotates: bool) -> tuple[Heads, list[FoundNorm]]:
        """As many of the steps before it as nothing else reads."""
        rotated = self.with_rope(heads, before_norm=False) if rotates else heads
        with self.graph.modes[like].entered():
            dtypes = value(like).dtype, *[torch.float32] * (autocast_dtype(value(like)) is not None)
        for found, norms in (self.with_norm(rotated), self.with_streams(rotated), (rotated, None)):
            if norms == [] or (found.rope is not None and not rotates):
                continue
            # The kernel reads 16 bits, and a norm's input is not rounded for it.
            fits = all(value(stream.x).dtype in (dtypes[:1] if norms else dtypes) for stream in found.streams)
            if fits and len(nodes.readers(heads.x)) == 1 and is_private([heads.x], tensors_in(tuple(found))):
                return found, norms or []
            self.graph.reasons |= {norm.result: READ_ELSEWHERE if fits else FP32_INPUT for norm in norms or ()}
        return heads, []

    def norm_after(self, out: Node, order: Order) -> tuple[FoundNorm, Order] | None:
        for norm in self.norms.values():
            moved, dims = before_moves(norm.x, tuple(range(len(order))))
            if moved is out and self.graph.has(norm.result):
                return norm, tuple([dims.index(dim) for dim in order])
        return None

    def fuse(self, out: Node, group: list[Heads], settings: dict[str, Any], packing: Any, *, is_ours: bool) -> None:
        order, keys, norms = group[0].order, shape(group[1].x)[group[1].order[-2]], list[FoundNorm]()
        is_short = keys_stay_on_chip(gains.hint(keys), int(shape(group[1].x)[-1]))
        if len({heads.x for heads in group}) == len(group):
            found = [self.with_steps(heads, out, rotates=index < 2) for index, heads in enumerate(group)]
            group, norms = [heads for heads, _ in found], [norm for _, own in found for norm in own]
        has_steps = bool(norms) or any(heads.rope for heads in group)
        sites = (notes.QK, notes.ATTENTION) if has_steps else (notes.ATTENTION,)
        given = len(sites) - 1, tuple(map(tuple, group)), settings, packing
        choices: list[tuple[FoundNorm | None, Order]] = [*filter(None, [self.norm_after(out, order)])]
        is_plain = settings.get("attn_bias") is None and not settings.get("dropout_p")
        if has_steps or (not is_ours and (is_short or not is_plain or not value(out).is_cuda)):
            choices.append((None, order))
        outcome: Node | str = gains.NOTHING_TO_FUSE
        for last, layout in choices:
            arguments, result = (*given, last and last.fields, layout), last.result if last else out
            call = Replacement(sites, attend_to_heads, arguments, [result], [out], [*norms, *filter(None, [last])])
            if isinstance(outcome := self.graph.fuse(call), Node):
                self.calls.add(outcome)
                return
        if not is_ours:
            self.graph.leave(out, notes.ATTENTION, str(outcome))

    def pytorchs(self, node: Node) -> None:
        found = match(node, nodes.SDPA)
        if not found or not all(nodes.is_float(x) and len(shape(x)) == 4 for x in found[:3]):
            self.graph.leave(node, notes.ATTENTION, "q, k and v are not plain tensors of [batch, heads, tokens, size]")
            return
        q, k, v, mask, dropout, causal, scale, _ = found
        if (obstacle := _obstacle(q, k, v, mask, dropout, causal, scale)) is not None:
            self.graph.leave(node, notes.ATTENTION, obstacle)
            return
        group = [Heads(x, _HEADS_FIRST) for x in (q, k, v)]
        shared = [_before_repeats(heads) for heads in group[1:]]
        if same_sizes(*[(_head_count(heads),) for heads in shared]) and all(
            len(nodes.readers(own.x)) == 1 and is_private([own.x], [few.x])
            for own, few in zip(group[1:], shared, strict=True)
        ):
            group[1:] = shared
        settings = {"softmax_scale": nodes.number(scale, fixes=True), "dropout_p": nodes.number(dropout, fixes=True)}
        self.fuse(node, group, settings | {"causal": causal, "attn_bias": self.bias(node, mask)}, None, is_ours=False)

    def bias(self, node: Node, mask: Any) -> Any:
        """The mask as that call reads it."""
        with self.graph.modes[node].entered():
            is_rounded = autocast_dtype(value(node)) is not None and nodes.is_float(mask)
        if is_rounded and value(mask).dtype != value(node).dtype:  # which turns fp32's lowest number into -inf
            bias = self.graph.write_out(node, lambda x: x.to(value(node).dtype), mask)
        elif mask is not None and version(value(mask)):  # it is changed in place, perhaps before our backward reads it
            bias = self.graph.write_out(node, lambda x: x.clone(), mask)
        else:
            return mask
        node.replace_input_with(mask, bias)
        return bias

    def ours(self, node: Node, call: Any) -> None:
        """A call that has no steps of its own yet, and no residual, which would see those."""
        out = nodes.only_reader(node)
        steps = call.q_norm, call.k_norm, call.v_norm, call.out_norm, call.q_rope, call.k_rope
        if any(step.present for step in steps) or call.inner_residual or call.outer_residual or call.return_lse:
            return
        if out is None or not all(nodes.is_float(x) for x in (out, call.q, call.k, call.v)):
            return
        scale, softcap, dropout, bias, slopes = call.scores
        settings = {"softmax_scale": scale, "softcap": softcap, "attn_bias": bias, "alibi_slopes": slopes}
        settings |= {
            "dropout_p": dropout.rate if dropout else 0.0,
            "window_size": (call.window_left, call.window_right),
        }
        settings |= {name: getattr(call, name) for name in ("deterministic", "activation", "top_left")}
        lengths = call.max_seqlen_q, call.max_seqlen_k, call.seqused_q, call.seqused_k
        packing = None if call.cu_seqlens_q is None else (call.cu_seqlens_q, call.cu_seqlens_k, *lengths)
        group = [Heads(x, tuple(range(len(shape(x)) - 1))) for x in (call.q, call.k, call.v)]
        self.fuse(out, group, settings | {"learnable_sink": call.sinks}, packing, is_ours=True)


def _obstacle(q: Node, k: Node, v: Node, mask: Any, dropout: Any, causal: Any, scale: Any) -> str | None:
    if mask is not None and (causal or not nodes.is_tensor(mask)):
        return "it has both a mask and is_causal" if causal else "its mask is no plain tensor"
    numbers = [nodes.number(x, fixes=True) for x in (dropout, 1.0 if scale is None else scale)]
    if not isinstance(causal, bool) or None in numbers:
        return "its options are not constant"
    if any(nodes.is_marked_dynamic(shape(x)[-1]) for x in (q, k, v)):
        return DYNAMIC_HEAD_SIZE
    if causal and not same_sizes(shape(q)[2:3], shape(k)[2:3]):
        return "it is causal, with other keys than queries"
    is_alike = same_sizes(shape(k)[:3], shape(v)[:3]) and same_sizes(shape(q)[:1], shape(k)[:1])
    return None if is_alike else "it broadcasts q, k or v"
