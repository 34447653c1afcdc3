"""Finds attention, with the norms and rotations before it and a norm after it."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from flashnorm.attention import op
from flashnorm.attention.families import keys_stay_on_chip
from flashnorm.attention.interface import attend
from flashnorm.integrations import gains, notes, parts
from flashnorm.integrations.compiler import nodes
from flashnorm.integrations.compiler.graph import Fusion, Graph, is_private, is_small, tensors_in
from flashnorm.integrations.compiler.nodes import match, same_sizes, shape, uncast, value
from flashnorm.integrations.compiler.norms import FoundNorm
from flashnorm.integrations.compiler.rotations import Order, rope_at, rope_for
from flashnorm.runtime.backend import autocast_dtype, cast_for_autocast, known
from flashnorm.runtime.plan import take_latest
from flashnorm.spec import AttentionOptions, Norm, Packing, Rope

_SDPA = "scaled_dot_product_attention"
_HEADS_FIRST = (0, 2, 1)


class Heads(NamedTuple):
    """q, k or v, whose norm and rotation are still to be done."""

    x: Any
    order: Order
    norm: parts.Fields | None = None
    head_dim: Any = None  # if the norm spans the heads, and so x has no dimension for them
    rope: tuple[Any, ...] | None = None  # the arguments of `rope_for`


def _unpacked(heads: Heads) -> tuple[Tensor, Norm | None, Rope | None]:
    x = heads.x if heads.head_dim is None else heads.x.unflatten(-1, (-1, heads.head_dim))
    x = cast_for_autocast(x.permute(*heads.order, -1), autocast_dtype(x))
    norm = None if heads.norm is None else replace(Norm(*heads.norm), across_heads=heads.head_dim is not None)
    return x, norm, None if heads.rope is None else rope_for(x, *heads.rope)


def attend_to_heads(
    handle: notes.Handle,
    site: int,
    group: tuple[tuple[Any, ...], ...],
    settings: dict[str, Any],
    packing: tuple[Any, ...] | None,
    out_norm: parts.Fields | None,
    order: Order,
) -> Tensor:
    """`order` is the result's."""
    (q, q_norm, q_rope), (k, k_norm, k_rope), (v, v_norm, _) = [_unpacked(Heads(*heads)) for heads in group]
    norms = {"q_norm": q_norm, "k_norm": k_norm, "v_norm": v_norm, "out_norm": out_norm and Norm(*out_norm)}
    take_latest()
    options = AttentionOptions(**settings, **norms, q_rope=q_rope, k_rope=k_rope)  # type: ignore[arg-type]
    out: Tensor = attend(q, k, v, options, None if packing is None else Packing(*packing))
    notes.note(handle, site, take_latest())
    return out.permute(*[order.index(dim) for dim in range(len(order))], -1)


def _before_moves(x: Node, order: Order) -> tuple[Node, Order]:
    """Through copies, and through permutations that leave the channels last."""
    while True:
        if (source := nodes.copied(x)) is not None:
            x = source
        elif (moved := nodes.permutation(x)) is not None and moved[1][-1] == len(order):
            x, order = moved[0], tuple([moved[1][dim] for dim in order])
        else:
            return x, order


def _before_repeats(heads: Heads) -> Heads:
    """Of each key head, for the query heads that share it."""
    x, order = _before_moves(*heads[:2])
    axis, sizes = order[-1], shape(x)
    if found := match(x, "repeat_interleave"):
        is_even = not isinstance(value(found[1]), Tensor) and nodes.axis(found[2], x) == axis
        return Heads(found[0], order) if is_even else heads
    expanded = nodes.first_operand(x, "reshape")
    single = None if expanded is None else nodes.first_operand(expanded := uncast(expanded, widening=True), "expand")
    if expanded is None or single is None or len(shape(single)) != len(sizes) + 1:
        return heads
    item, source = match(single, "getitem"), nodes.first_operand(single, "reshape")
    if item and isinstance(item[1], tuple) and all(part in (None, ..., slice(None)) for part in item[1]):
        source = item[0]
    key_heads, group = shape(expanded)[axis : axis + 2]

    def has(node: Node, *middle: Any) -> bool:
        return same_sizes(shape(node), (*sizes[:axis], *middle, *sizes[axis + 1 :]))

    if source is not None and has(source, key_heads) and has(single, key_heads, 1) and has(expanded, key_heads, group):
        return Heads(source, order)
    return heads


def _head_count(heads: Heads) -> Any:
    return shape(heads.x)[heads.order[-1]]


class Attention:
    def __init__(self, graph: Graph, norms: list[FoundNorm]) -> None:
        self.graph, self.norms = graph, {norm.result: norm for norm in norms}
        self.calls: set[Node] = set()  # of attention, fused or not
        self.reasons: dict[Node, str] = {}  # why a norm is left, by its result

    def run(self) -> None:
        for node in self.graph.steps:
            if nodes.name_of(node) == _SDPA:
                self.calls.add(node)
                self.pytorchs(node)
            elif node.target is op.forward.registered:
                self.calls.add(node)
                self.ours(node)

    def with_rope(self, heads: Heads, *, before_norm: bool) -> Heads:
        x, order = _before_moves(*heads[:2])
        if heads.rope is not None or heads.head_dim is not None or (found := rope_at(x, order)) is None:
            return heads
        return heads._replace(x=found.x, order=order, rope=(order, found.interleaved, before_norm, found.tables))

    def with_norm(self, heads: Heads, taken: list[FoundNorm]) -> Heads:
        x, order = _before_moves(*heads[:2])
        flat, head_dim = nodes.first_operand(x, "reshape"), None
        if flat is not None and order == tuple(sorted(order)) and same_sizes(shape(flat)[:-1], shape(x)[:-2]):
            x, head_dim = uncast(flat), int(shape(x)[-1])
        norm = next((norm for norm in self.norms.values() if uncast(norm.result) is uncast(x)), None)
        if norm is None or not self.graph.has(norm.result):
            return heads
        taken.append(norm)
        return self.with_rope(Heads(norm.x, order, norm.fields, head_dim, heads.rope), before_norm=True)

    def with_steps(self, heads: Heads, like: Node, taken: list[FoundNorm], *, rotates: bool) -> Heads:
        """As many of the steps before it as nothing else reads."""
        rotated = self.with_rope(heads, before_norm=False) if rotates else heads
        normalised = self.with_norm(rotated, taken)
        with self.graph.modes[like].entered():
            dtypes = value(like).dtype, *[torch.float32] * (autocast_dtype(value(like)) is not None)
        for found in (normalised if rotates or normalised.rope is None else heads, rotated):
            # The kernel reads 16 bits, and a norm's input is not rounded for it.
            fits = value(found.x).dtype in (dtypes if found.norm is None else dtypes[:1])
            is_alone = len(nodes.readers(heads.x)) == 1 and is_private([heads.x], tensors_in(tuple(found)))
            if fits and is_alone:
                return found
        return heads

    def norm_after(self, out: Node, order: Order) -> tuple[FoundNorm, Order] | None:
        for norm in self.norms.values():
            moved, dims = _before_moves(norm.x, tuple(range(len(order))))
            if moved is out and self.graph.has(norm.result):
                return norm, tuple([dims.index(dim) for dim in order])
        return None

    def fuse(self, out: Node, group: list[Heads], settings: dict[str, Any], packing: Any, *, is_ours: bool) -> None:
        taken: list[FoundNorm] = []
        order, (*_, keys, _) = group[0].order, [shape(group[1].x)[dim] for dim in group[1].order]
        small = is_small(group[0].x, any(norm.kind == "rms" for norm in self.norms.values()), order[-1])
        group = [self.with_steps(heads, out, taken, rotates=index < 2) for index, heads in enumerate(group)]
        has_steps = any(heads.norm or heads.rope for heads in group)
        sites = (notes.QK, notes.ATTENTION) if has_steps else (notes.ATTENTION,)
        given = len(sites) - 1, tuple(map(tuple, group)), settings, packing
        choices: list[tuple[Any, ...]] = (
            [] if (after := self.norm_after(out, order)) is None else [(after[0].result, after[0].fields, after[1])]
        )
        is_short = known(keys_stay_on_chip(gains.hint(keys), int(shape(group[1].x)[-1])))
        if has_steps or (not is_ours and (is_short or not value(out).is_cuda)):
            choices.append((out, None, order))
        outcome: Node | str = gains.NOTHING_TO_FUSE
        for result, *rest in choices:
            fusion = Fusion(sites, attend_to_heads, (*given, *rest), [result], [out], small and not is_ours)
            if isinstance(outcome := self.graph.fuse(fusion), Node):
                self.calls.add(outcome)
                return
        self.reasons |= dict.fromkeys([norm.result for norm in taken], str(outcome))
        if not is_ours:
            self.graph.leave(out, notes.ATTENTION, str(outcome))

    def pytorchs(self, node: Node) -> None:
        found = match(node, _SDPA)
        if not found or not all(nodes.is_float(x) and len(shape(x)) == 4 for x in found[:3]):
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
        self.fuse(node, group, {"softmax_scale": nodes.number(scale), "causal": causal}, None, is_ours=False)

    def ours(self, node: Node) -> None:
        """A call that has no steps of its own yet, and no residual, which would see those."""
        call, out = op.forward.arguments.unflatten(node.args), nodes.only_reader(node)
        steps = call.q_norm, call.k_norm, call.v_norm, call.out_norm, call.q_rope, call.k_rope
        if any(step.present for step in steps) or call.inner_residual or call.outer_residual or call.return_lse:
            return
        if out is None or not all(nodes.is_float(x) for x in (out, call.q, call.k, call.v)):
            return
        settings = {"softmax_scale": call.scale, "window_size": (call.window_left, call.window_right)}
        settings |= {name: getattr(call, name) for name in ("softcap", "deterministic", "activation", "top_left")}
        lengths = call.max_seqlen_q, call.max_seqlen_k, call.seqused_q, call.seqused_k
        packing = None if call.cu_seqlens_q is None else (call.cu_seqlens_q, call.cu_seqlens_k, *lengths)
        group = [Heads(x, tuple(range(len(shape(x)) - 1))) for x in (call.q, call.k, call.v)]
        self.fuse(out, group, settings | {"learnable_sink": call.sinks}, packing, is_ours=True)


def _obstacle(q: Node, k: Node, v: Node, mask: Any, dropout: Any, causal: Any, scale: Any) -> str | None:
    if mask is not None:
        return "it has a mask"
    if nodes.number(dropout) != 0:
        return "its dropout is active"
    if not isinstance(causal, bool) or (scale is not None and nodes.number(scale) is None):
        return "its options are not constant"
    if causal and not same_sizes(shape(q)[2:3], shape(k)[2:3]):
        return "it is causal, with other keys than queries"
    is_alike = same_sizes(shape(k)[:3], shape(v)[:3]) and same_sizes(shape(q)[:1], shape(k)[:1])
    return None if is_alike else "it broadcasts q, k or v"
