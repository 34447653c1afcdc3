"""What a rewritten graph calls in place of attention and the steps around it."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flashnorm.functional.attention.interface import attend
from flashnorm.functional.norm_rope import joined_norm_rope
from flashnorm.integrations import notes, parts
from flashnorm.integrations.compiler import axes
from flashnorm.integrations.compiler.layouts import Order
from flashnorm.integrations.compiler.rotations import rope_for
from flashnorm.integrations.graph_calls import in_graph
from flashnorm.runtime.backend import known, product_dtype
from flashnorm.runtime.plan import take_latest
from flashnorm.spec import AttentionOptions, Norm, Packing, Rope

Steps = tuple[Tensor, Norm | None, Rope | None]
Laid = tuple[Any, axes.Layout, dict[str, int]]  # the first arguments of `axes.split`
Scaling = tuple[Any, bool]  # a number or a `Laid`, and whether it divides


class Heads(NamedTuple):
    """q, k or v, whose norm and rotation are still to be done."""

    x: Any  # or two `Heads`, such as the text's and the image's, that follow each other along the tokens
    order: Order
    norm: parts.Fields | None = None
    head_dim: Any = None  # if the norm spans the heads, and so x has no dimension for them
    rope: tuple[Any, ...] | None = None  # the arguments of `rope_for`

    @property
    def streams(self) -> list["Heads"]:
        return [Heads(*stream) for stream in self.x] if isinstance(self.x, tuple) else [self]


def _joined(heads: Heads) -> Tensor:
    streams = [_unpacked(stream) for stream in heads.streams]
    if heads.rope is not None:
        rope, counts = rope_for(streams[0][0], *heads.rope), [x.shape[1] for x, _, _ in streams]
        tables = zip(streams, rope.cos.split(counts, -2), rope.sin.split(counts, -2), strict=True)
        streams = [(x, norm, rope.with_tables(cos, sin)) for (x, norm, _), cos, sin in tables]
    return joined_norm_rope(streams)


def _unpacked(heads: Heads) -> Steps:
    if isinstance(heads.x, tuple):
        return _joined(heads), None, None
    x = heads.x if heads.head_dim is None else heads.x.unflatten(-1, (-1, heads.head_dim))
    x = x.permute(*heads.order, -1).to(product_dtype(x))  # a norm's input has that dtype already
    norm = None if heads.norm is None else replace(Norm(*heads.norm), across_heads=heads.head_dim is not None)
    return x, norm, None if heads.rope is None else rope_for(x, *heads.rope)


def _attend(
    handle: notes.Handle,
    site: int,
    group: Sequence[Steps],
    settings: dict[str, Any],
    packing: Packing | None,
    out_norm: parts.Fields | None,
) -> Tensor:
    (q, q_norm, q_rope), (k, k_norm, k_rope), (v, v_norm, _) = group
    norms = {"q_norm": q_norm, "k_norm": k_norm, "v_norm": v_norm, "out_norm": out_norm and Norm(*out_norm)}
    options = AttentionOptions(**settings, **norms, q_rope=q_rope, k_rope=k_rope)  # type: ignore[arg-type]
    take_latest()
    out: Tensor = attend(q, k, v, options, packing)
    notes.note(handle, site, take_latest())
    return out


@in_graph
def attend_to_heads(
    handle: notes.Handle,
    site: int,
    group: tuple[tuple[Any, ...], ...],
    settings: dict[str, Any],
    packing: tuple[Any, ...] | None,
    out_norm: parts.Fields | None,
    order: Order,
) -> Tensor:
    """`order` is the result's. Any site before `site` is that of the steps."""
    take_latest()
    steps, passes = [_unpacked(Heads(*heads)) for heads in group], take_latest()
    out = _attend(handle, site, steps, settings, None if packing is None else Packing(*packing), out_norm)
    if passes is not None:
        notes.note(handle, 0, passes)
    return out.permute(*[order.index(dim) for dim in range(len(order))], -1)


def _scaled(x: Tensor, factors: Sequence[Scaling], letters: str) -> Tensor:
    for given, divides in factors:
        factor = axes.split(given[0], given[1], given[2], letters) if isinstance(given, tuple) else given
        x = x / factor if divides else x * factor
    return x


def _bias(
    biases: Sequence[tuple[Laid, float, Sequence[Scaling]]], masks: Sequence[tuple[Laid, bool]], activation: str
) -> Tensor | None:
    """All of them as one. It is a new tensor, since the graph may change its own before our backward."""
    shown = [axes.split(*laid, "bhqk") == is_shown for laid, is_shown in masks]
    visible = functools.reduce(torch.logical_and, shown) if shown else None
    if not biases:
        return visible
    terms = [_scaled(axes.split(*laid, "bhqk") * scale, factors, "bhqk") for laid, scale, factors in biases]
    bias = functools.reduce(torch.add, terms)
    if activation not in ("relu", "relu2"):  # the others have no finite value at -inf, where the kernels would give 0
        bias = bias.masked_fill(bias == -math.inf, math.nan)
    return bias if visible is None else torch.where(visible, bias, -math.inf)


@in_graph
def attend_with_activation(
    handle: notes.Handle,
    site: int,
    operands: Sequence[tuple[Laid, parts.Fields | None, tuple[Any, ...] | None, Sequence[Scaling]]],
    settings: dict[str, Any],
    biases: Sequence[tuple[Laid, float, Sequence[Scaling]]],
    masks: Sequence[tuple[Laid, bool]],
    implied: Sequence[Tensor],
    out_norm: parts.Fields | None,
    layout: axes.Layout,
) -> Tensor:
    """`layout` is the result's. The masks that `causal` implies are arguments only so that others may read them."""
    q, k, v = [
        _scaled(axes.split(*laid, letters), factors, letters).to(product_dtype(laid[0]))
        for (laid, _, _, factors), letters in zip(operands, ("bqhd", "bkhd", "bkhd"), strict=True)
    ]
    bias, (batch, _, heads) = _bias(biases, masks, settings["activation"]), _broadcast(q, k, v)
    rows = batch, q.shape[1]
    is_placed = bias is not None or settings["causal"] or operands[0][2] is not None
    if not is_placed and axes.is_1(_broadcast(k, v)[0]) and known(q.stride(0) == q.shape[1] * q.stride(1)):
        q, batch = q.flatten(0, 1)[None], 1  # as one sequence, which gives one gradient of k and v and not many
    counts = heads, *[_broadcast(k, v)[2]] * 2
    q, k, v = [x.expand(batch, -1, count, -1) for x, count in zip((q, k, v), counts, strict=True)]
    steps = [
        (x, None if norm is None else Norm(*norm), None if rope is None else rope_for(x, *rope))
        for x, (_, norm, rope, _) in zip((q, k, v), operands, strict=True)
    ]
    out = _attend(handle, site, steps, settings | {"attn_bias": bias}, None, out_norm)
    return axes.merged(out.view(*rows, *out.shape[2:]), "bqhd", layout)


def _broadcast(*tensors: Tensor) -> list[Any]:
    """The batch, the tokens and the heads of the first that has more than one."""
    return [next((x.shape[dim] for x in tensors if not axes.is_1(x.shape[dim])), 1) for dim in range(3)]
