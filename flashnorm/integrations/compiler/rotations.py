"""Finds RoPE by what it computes.

It follows a head's channels through slices, reshapes, concatenations and complex products, and gets each channel of
the result as a sum of terms. In a rotation, each is a cosine times its own channel and a sine times its partner.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from flashnorm.integrations.compiler import nodes
from flashnorm.integrations.compiler.layouts import Order
from flashnorm.integrations.compiler.nodes import match, shape, uncast, value
from flashnorm.spec import Rope

# An array of lists of terms, shaped like the dimensions after an `Order`'s. A complex tensor has one more.
Channels = Any


_MOST_STEPS = 128  # that are followed, which is several times what a rotation takes


class Entry(NamedTuple):
    table: Node
    rank: int  # of its dimensions that stand for channels
    number: int  # among those, flattened


class Term(NamedTuple):
    sign: int
    source: Node
    channel: int
    entry: Entry | None = None


class FoundRope(NamedTuple):
    x: Node
    interleaved: bool
    # The cosines and the sines for the first of each pair and, if they differ, for the second. Each is a table, how
    # many of its dimensions stand for channels, a slice of those, and a sign.
    tables: tuple[tuple[Any, ...], ...]


def _each(function: Any, *arrays: Any) -> Channels:
    return np.frompyfunc(function, len(arrays), 1)(*arrays)


def _negated(channels: Channels) -> Channels:
    return _each(lambda terms: [term._replace(sign=-term.sign) for term in terms], channels)


class _Tracer:
    def __init__(self, result: Node, order: Order) -> None:
        self.order, self.leading, self.width = order, shape(result)[: len(order)], int(shape(result)[-1])
        self.steps_left = _MOST_STEPS

    def is_like(self, node: Any) -> bool:
        """Whether it has the result's tokens and heads, and no more channels."""
        if not nodes.is_tensor(node) or not nodes.same_sizes(shape(node)[: len(self.order)], self.leading):
            return False
        return len(shape(node)) > len(self.order) and math.prod(self.sizes(node)) <= self.width

    def sizes(self, node: Node) -> tuple[int, ...]:
        return (*map(int, shape(node)[len(self.order) :]), *[2] * value(node).is_complex())

    def axis(self, dim: Any, node: Node) -> int | None:
        found = nodes.axis(dim, node)
        return None if found is None or found < len(self.order) else found - len(self.order)

    def is_table(self, node: Any, like: Node) -> bool:
        if (
            not nodes.is_tensor(node)
            or value(node).requires_grad
            or value(node).is_complex() != value(like).is_complex()
        ):
            return False
        sizes = (1,) * (len(shape(like)) - len(shape(node))) + shape(node)
        *_, tokens, heads = self.order
        is_shared = nodes.same_sizes((sizes[tokens], sizes[heads]), (self.leading[tokens], 1))
        return is_shared and (nodes.is_float(node) or value(node).is_complex())

    def trace(self, node: Node, scaled: bool = False) -> Channels:
        """`scaled` says that a table multiplies it later. A node that cannot be followed is a source."""
        steps = self.moved, self.picked, self.joined, *(() if scaled else (self.computed, self.assigned))
        self.steps_left -= 1
        for step in steps if self.steps_left > 0 else ():
            if (channels := step(node, scaled)) is not None:
                return channels
        numbers = np.arange(math.prod(self.sizes(node))).reshape(self.sizes(node))
        return _each(lambda channel: [Term(1, node, channel)], numbers)

    def moved(self, node: Node, scaled: bool) -> Channels:
        named = match(node, "view_as_real") or match(node, "view_as_complex") or match(node, "neg")
        source = named[0] if named else nodes.first_operand(node, "reshape") or nodes.converted(node, widening=scaled)
        if source is None or not self.is_like(source):
            return None
        channels = self.trace(source, scaled).reshape(self.sizes(node))
        return _negated(channels) if nodes.name_of(node) == "neg" else channels

    def index(self, index: Any, x: Node) -> tuple[Any, ...] | None:
        """For the channels, if it takes all tokens and heads."""
        index, count = index if isinstance(index, tuple) else (index,), len(self.order)
        if ... in index:
            place, named = index.index(...), len([part for part in index if part is not None]) - 1
            index = (*index[:place], *[slice(None)] * (len(shape(x)) - named), *index[place + 1 :])
        parts = [
            y for part in index for y in ((part.start, part.stop, part.step) if isinstance(part, slice) else (part,))
        ]
        if index[:count] != (slice(None),) * count or not all(
            y is None or type(y) is int or isinstance(value(y), torch.SymInt) for y in parts
        ):
            return None
        fixed: tuple[Any, ...] = torch.fx.map_arg(index[count:], lambda size: int(value(size)))
        return fixed

    def picked(self, node: Node, scaled: bool) -> Channels:
        if not (item := match(node, "getitem")):
            return None
        if self.is_like(item[0]):
            index = self.index(item[1], item[0])
            return None if index is None else self.trace(item[0], scaled)[index]
        name = nodes.name_of(item[0])
        pieces = name in ("chunk", "split", "unbind") and type(item[1]) is int and match(item[0], name)
        if not pieces or not self.is_like(pieces[0]) or (axis := self.axis(pieces[-1], pieces[0])) is None:
            return None
        counts = [1 if name == "unbind" else int(x.shape[axis + len(self.order)]) for x in value(item[0])]
        return np.split(self.trace(pieces[0], scaled), np.cumsum(counts)[:-1], axis)[item[1]].reshape(self.sizes(node))

    def joined(self, node: Node, scaled: bool) -> Channels:
        found = match(node, "cat") or match(node, "stack")
        if not found or not isinstance(found[0], (tuple, list)) or (axis := self.axis(found[1], node)) is None:
            return None
        if not all(self.is_like(x) and value(x).is_complex() == value(node).is_complex() for x in found[0]):
            return None
        return (np.stack if nodes.name_of(node) == "stack" else np.concatenate)(
            [self.trace(x, scaled) for x in found[0]], axis
        )

    def computed(self, node: Node, scaled: bool) -> Channels:
        found = match(node, "add") or match(node, "sub")
        if found and all(self.is_like(x) and self.sizes(x) == self.sizes(node) for x in found):
            first, second = map(self.trace, found)
            return first + (second if nodes.name_of(node) == "add" else _negated(second))
        for x, table in nodes.either_order(node, "mul"):
            if self.is_like(x) and len(shape(x)) == len(shape(node)) and self.is_table(table, x):
                return self.product(self.trace(x, scaled=True), table, len(shape(x)) - len(self.order))
        return None

    def assigned(self, node: Node, scaled: bool) -> Channels:
        """An empty tensor that is filled slice by slice."""
        writes = nodes.writes_to(node)
        channels = np.full(self.sizes(node), None)
        for _, index, source in [write.args for write in writes]:
            if not self.is_like(source) or (fixed := self.index(index, node)) is None:
                return None
            if (part := self.trace(source)).shape != channels[fixed].shape:  # type: ignore[arg-type]
                return None
            channels[fixed] = part
        return None if any(terms is None for terms in channels.flat) else channels

    def product(self, channels: Channels, table: Node, rank: int) -> Channels:
        sizes = (*map(int, shape(table)[-rank:]), *[2] * value(table).is_complex())
        entries = np.arange(math.prod(sizes)).reshape(sizes)

        def times(x: Channels, numbers: Any) -> Channels:
            return _each(
                lambda terms, n: [term._replace(entry=Entry(table, len(sizes), n)) for term in terms], x, numbers
            )

        if not value(table).is_complex():
            return times(channels, entries)
        (a, b), (cos, sin) = np.moveaxis(channels, -1, 0), np.moveaxis(entries, -1, 0)
        return np.stack([times(a, cos) + _negated(times(b, sin)), times(b, cos) + times(a, sin)], -1)


def _as_slice(terms: Sequence[Term], sign: int = 1) -> tuple[Any, ...] | None:
    entries = [term.entry for term in terms if term.entry is not None]
    if (
        len(entries) < max(len(terms), 2)
        or len({(entry[:2], term.sign) for entry, term in zip(entries, terms, strict=True)}) > 1
    ):
        return None
    start, step = entries[0].number, entries[1].number - entries[0].number
    if step < 1 or any(entry.number != start + i * step for i, entry in enumerate(entries)):
        return None
    return *entries[0][:2], slice(start, start + step * len(entries), step), sign * terms[0].sign


def rope_at(node: Node, order: Order) -> FoundRope | None:
    """The rotation whose result this is."""
    tracer = _Tracer(node, order)
    channels = [*tracer.trace(node)]
    half = sum(len(terms) == 2 for terms in channels) // 2
    if half == 0 or len({uncast(term.source) for terms in channels for term in terms}) > 1:
        return None
    x = channels[0][0].source
    passes = all(
        len(terms) == 1 and terms[0] == Term(1, terms[0].source, j) for j, terms in enumerate(channels) if j >= 2 * half
    )
    if not passes or not nodes.is_float(x) or tracer.sizes(x) != (tracer.width,):
        return None
    by_channel = [{term.channel: term for term in terms} for terms in channels]
    interleaved = 1 in by_channel[0]
    pairs = [(2 * i, 2 * i + 1) if interleaved else (i, i + half) for i in range(half)]
    if any(by_channel[j].keys() != {*pair} for pair in pairs for j in pair):
        return None
    tables = [
        _as_slice([by_channel[pair[own]][pair[read]] for pair in pairs], sign)
        for own, read, sign in ((0, 0, 1), (0, 1, -1), (1, 1, 1), (1, 0, 1))
    ]
    found = tuple([table for table in tables if table is not None])
    return FoundRope(x, interleaved, found[:2] if found[:2] == found[2:] else found) if len(found) == 4 else None


def _rows(table: Tensor, rank: int, x: Tensor, order: Order) -> Tensor:
    """[tokens, channels], or with a batch before those. `x` is in that order already."""
    table = (torch.view_as_real(table.resolve_conj()) if table.is_complex() else table).flatten(-rank)
    table = table[(None,) * (x.dim() - table.dim())].permute(*order, -1).squeeze(-2)
    is_served = table.dtype in (x.dtype, torch.float32) and x.dtype != torch.float64
    return table if is_served else table.to(torch.promote_types(x.dtype, torch.float32))


def rope_for(x: Tensor, order: Order, interleaved: bool, before_norm: bool, tables: tuple[Any, ...]) -> Rope:
    """In the graph."""
    found = [_rows(table, rank, x, order)[..., columns] for table, rank, columns, _ in tables]
    found = torch.broadcast_tensors(*[y if table[-1] == 1 else -y for y, table in zip(found, tables, strict=True)])
    if len(found) == 4:
        halves = found[::2], found[1::2]
        found = [torch.stack(pair, -1).flatten(-2) if interleaved else torch.cat(pair, -1) for pair in halves]
    dtype = torch.promote_types(found[0].dtype, found[1].dtype)
    cos, sin = [table.to(dtype).contiguous() for table in found]
    return Rope(cos, sin, interleaved, before_norm, per_channel=len(tables) == 4)
