"""The one chooser: it groups a front end's nodes into fusions, and those into chains that each become one call."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from flashnorm.fusion.nodes import (
    Activation,
    Add,
    BranchEnd,
    BranchStart,
    Dropout,
    Gate,
    Join,
    Linear,
    Norm,
    Value,
    all_nodes,
)
from flashnorm.gemm.call import MOST_LAYERS

Group = tuple[Any, ...]  # fusions that only work together: a start, an end, an MLP's two, or two starts and their join

_LONGEST_CHAIN = 3  # in groups. A compiled graph frees nothing of a call's until all of its backward has run.


class Chain(NamedTuple):
    fusions: tuple[Any, ...]
    outputs: tuple[Value, ...]  # the results that something else reads
    # Inputs that a later sum takes as its residual. It should take them from this call, whose backward then adds that
    # gradient in an epilogue.
    carried: tuple[Value, ...] = ()


def activations_of(node: Any) -> list[Value]:
    """Its operands, other than parameters and tables."""
    if isinstance(node, Join):
        return [*node.parts]
    second = node.residual if isinstance(node, Add) else node.factor if isinstance(node, Activation) else None
    return [node.x] if second is None or (isinstance(node, Activation) and second is node.x) else [node.x, second]


def _simpler_ends(end: BranchEnd) -> list[BranchEnd]:
    """From the most that could be fused to the least. The last is the bare layer."""
    keeps_sum = end.add is not None and not end.residual_after_norm
    return [*dict.fromkeys([end, *[end._replace(norm=None)] * keeps_sum, BranchEnd(end.linear)])]


class Chooser:
    def __init__(self, nodes: Sequence[Any], is_shared: Callable[[Value], bool]) -> None:
        """`nodes` are in the graph's order. A value `is_shared` if anything but their activations reads it."""
        self.nodes, self.is_shared = nodes, is_shared
        self.producers = {node.result: node for node in nodes}
        self.places = {node.result: place for place, node in enumerate(nodes)}
        self.readers: dict[Value, list[Any]] = defaultdict(list)
        for node in nodes:
            for x in activations_of(node):
                self.readers[x].append(node)
        self.claimed: set[Value] = set()  # the results of the nodes that are in some fusion

    def claim(self, *fusions: Any) -> None:
        self.claimed |= {node.result for node in all_nodes(fusions)}

    def only_reader(self, x: Value, kind: type[Any]) -> Any:
        """If it is of that kind, and still free."""
        found = self.readers[x]
        is_private = len(found) == 1 and not self.is_shared(x)
        return found[0] if is_private and isinstance(found[0], kind) and found[0].result not in self.claimed else None

    def linears_on(self, x: Value) -> tuple[Linear, ...]:
        return tuple([y for y in self.readers[x] if isinstance(y, Linear) and y.result not in self.claimed])

    def feeds_only(self, norm: Any, linears: Sequence[Linear]) -> bool:
        """Whether it is a free norm that one GEMM can apply on its way."""
        if not isinstance(norm, Norm) or norm.result in self.claimed or self.is_shared(norm.result):
            return False
        return 0 < len(linears) == len(self.readers[norm.result]) <= MOST_LAYERS

    def start_of_mlp(self, activation: Activation) -> BranchStart | None:
        products = activations_of(activation)
        linears: tuple[Any, ...] = tuple(map(self.producers.get, products))
        if not all(isinstance(x, Linear) and self.only_reader(x.result, Activation) for x in linears):
            return None
        if len({x.x for x in linears}) > 1 or not self.only_reader(activation.result, Linear):
            return None
        siblings = self.linears_on(linears[0].x)  # attention may share the norm, which is worth more there
        shares_norm = len(siblings) > len(linears) and self.feeds_only(self.producers.get(linears[0].x), siblings)
        return None if shares_norm else BranchStart(None, linears, activation)

    def sum_with(self, branch: Value) -> Add | None:
        add = self.only_reader(branch, Add)
        return add and Add(add.result, branch, add.residual if add.x is branch else add.x)

    def end_of(self, linear: Linear) -> BranchEnd:
        """Up to its sum."""
        norm = self.only_reader(linear.result, Norm)
        dropout = self.only_reader((norm or linear).result, Dropout)
        gate = None if norm else self.only_reader((dropout or linear).result, Gate)
        add = self.sum_with((gate or dropout or norm or linear).result)
        return (
            BranchEnd(linear, gate, add, norm, dropout) if add and (not norm or norm.keeps_dtype) else BranchEnd(linear)
        )

    def with_norm(self, end: BranchEnd, mlps: dict[Value, BranchStart]) -> BranchEnd:
        """A pre-norm costs less in the GEMM after it, unless it is adaptive and that is an MLP's."""
        dropout = end.dropout if end.add else self.only_reader(end.linear.result, Dropout)
        x = (end.add or dropout or end.linear).result
        norms = [y for y in self.readers[x] if isinstance(y, Norm) and y.result not in self.claimed]
        if end.norm is not None or len(norms) != 1 or not (norm := norms[0]).keeps_dtype:
            return end
        is_private, mlp = self.only_reader(x, Norm) is not None, mlps.get(norm.result)
        is_pre_norm = self.feeds_only(norm, mlp.linears if mlp else self.linears_on(norm.result))
        if end.add is None:
            siblings = [y for y in self.readers[end.linear.x] if isinstance(y, Linear)]
            gains = is_private and (dropout is not None or not is_pre_norm) and len(siblings) == 1
        else:
            gains = is_private or not is_pre_norm or (norm.is_adaptive and mlp is not None)
        return end._replace(norm=norm, dropout=dropout) if gains else end

    def with_pre_norm(self, start: BranchStart) -> BranchStart:
        norm = self.producers.get(start.x)
        return start._replace(norm=norm) if self.feeds_only(norm, start.linears) else start

    def joined(self, starts: list[BranchStart]) -> Iterator[Group]:
        """Two streams with adaptive norms write their parts of a joined tensor."""
        free = {linear.result: start for start in starts for linear in start.linears}
        for join in [node for node in self.nodes if isinstance(node, Join)]:
            pair = [free.get(x) if self.only_reader(x, Join) else None for x in join.parts]
            if all(x in starts and x.norm and x.norm.is_adaptive for x in pair) and pair[0].x is not pair[1].x:  # type: ignore[union-attr]
                starts = [start for start in starts if start not in pair]
                yield (*pair, join)
        yield from [(start,) for start in starts]

    def groups(self) -> list[Group]:
        mlps: dict[Value, BranchStart] = {}  # by their input
        for node in self.nodes:
            if isinstance(node, Activation) and (start := self.start_of_mlp(node)) and start.x not in mlps:
                mlps[start.x] = start
                self.claim(start)
        hidden = {start.activation.result: x for x, start in mlps.items() if start.activation}
        linears = [node for node in self.nodes if isinstance(node, Linear) and node.result not in self.claimed]
        ends = {}
        for linear in sorted(linears, key=lambda linear: linear.x not in hidden):
            ends[linear.result] = end = self.end_of(linear)
            self.claim(*[end] * (end.add is not None or linear.x in hidden))
        groups: list[Group] = []
        for linear in linears:
            end = ends[linear.result] = self.with_norm(ends[linear.result], mlps)
            self.claim(*[end] * (end.norm is not None))
        for linear in [linear for linear in linears if linear.result in self.claimed]:
            start = mlps.get(hidden.get(linear.x))
            groups.append((self.with_pre_norm(start), ends[linear.result]) if start else (ends[linear.result],))
        siblings = dict.fromkeys([self.linears_on(linear.x) for linear in linears])
        starts = [self.with_pre_norm(BranchStart(None, x)) for x in siblings if 0 < len(x) <= MOST_LAYERS]
        return sorted([*groups, *self.joined(starts)], key=lambda x: min(self.places[y.result] for y in all_nodes(x)))

    def chain(self, fusions: Sequence[Any]) -> Chain:
        own = [node.result for node in all_nodes(fusions)]

        def outside(x: Value) -> list[Any]:
            return [reader for reader in self.readers[x] if reader.result not in own]

        def is_carried(x: Value) -> bool:
            if x in own or self.is_shared(x) or len(later := outside(x)) != 1 or not isinstance(later[0], Add):
                return False
            return self.places[later[0].result] > max(map(self.places.__getitem__, own))

        outputs = [x for x in own if self.is_shared(x) or outside(x)] or own[-1:]
        inputs = [fusion.x for fusion in fusions if isinstance(fusion, BranchStart)]
        return Chain(tuple(fusions), tuple(outputs), tuple(filter(is_carried, inputs)))

    def variants(self, group: Group) -> Iterator[Group]:
        first, last = group[0], group[-1]
        if len(group) == 2:
            yield from itertools.product(dict.fromkeys([first, first._replace(norm=None)]), _simpler_ends(last))
        elif isinstance(first, BranchEnd):
            yield from [(end,) for end in _simpler_ends(first)[:-1]]
        elif first.norm is not None or self.chain(group).carried:
            yield group

    def unlinked(self, groups: Sequence[Group]) -> list[Group]:
        """For calls of their own. A norm between two then goes to the second, which can fuse its backward too."""
        found = [[*group] for group in groups]
        for before, after in itertools.pairwise(found):
            norm, start = before[-1].norm, after[0]
            is_between = norm and norm.result is start.x and before[-1].add and not self.is_shared(norm.result)
            if is_between and len(self.readers[norm.result]) == len(start.linears):
                before[-1], after[0] = before[-1]._replace(norm=None), start._replace(norm=norm)
        return [tuple(group) for group in found]

    def offer(self, groups: Sequence[Group], take: Callable[[Chain], bool]) -> None:
        if len(groups) > 1 and take(self.chain([fusion for group in groups for fusion in group])):
            return
        for group in self.unlinked(groups):
            if not any(take(self.chain(x)) for x in self.variants(group)) and len(group) > 1:
                apart = [x._replace(activation=None) if isinstance(x, BranchStart) else x for x in group[:2]]
                for fusion in apart:
                    self.offer([(fusion,)], take)

    def run(self, take: Callable[[Chain], bool], *, across_sums: bool) -> None:
        """Offers each chain to `take`, in the graph's order. If that refuses, it offers smaller ones.

        A group joins the chain that computes its input, if that is a norm: the norm's backward is then an epilogue too.
        With `across_sums`, it also does so after a residual's sum, which saves the host a call.
        """
        chains: list[list[Group]] = []
        ends: dict[Value, list[Group]] = {}  # by a result through which it may go on
        for group in self.groups():
            chain = ends.pop(group[0].x, None) if isinstance(group[0], BranchStart) and len(group) < 3 else None
            if chain is None or len(chain) == _LONGEST_CHAIN:
                chains.append(chain := [])
            chain.append(group)
            if isinstance(end := group[-1], BranchEnd):
                links = (end.add if across_sums else None), (None if end.residual_after_norm else end.norm)
                ends |= {node.result: chain for node in links if node is not None}
        for chain in chains:
            self.offer(chain, take)
