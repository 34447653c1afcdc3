"""A block is a run of fusions that is one operator. Its `Layout` has the shapes, and what the backward reads."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flashnorm.attention import plan as attention
from flashnorm.attention.kernels.config import OUT
from flashnorm.fusion import nodes
from flashnorm.fusion.kept_in_fp8 import KeptInFp8
from flashnorm.fusion.nodes import BranchEnd, BranchStart, Fusion, is_name, nodes_of
from flashnorm.gemm import fp8
from flashnorm.gemm.call import Mask, has_adapters, total_rank, with_width
from flashnorm.gemm.conversions import is_transposed
from flashnorm.runtime.descriptions import leaves, mapped
from flashnorm.runtime.program import Builder
from flashnorm.runtime.views import Shape, View

_NO_BUFFER = -(2**30)  # so that a program that used it would fail


class Block(NamedTuple):
    inputs: tuple[Any, ...]  # named "%0", "%1" and so on
    fusions: tuple[Fusion, ...]
    clearances: tuple[str, ...]  # for each fusion, from `trust.clearance`
    outputs: tuple[str, ...]  # an input among them is carried: see `chooser.Chain`
    dtype: torch.dtype  # of the products
    for_backward: bool = False

    @property
    def is_layer(self) -> bool:
        """Of a model. No public function has so many fusions."""
        return len(self.fusions) > 2


class Input(NamedTuple):
    """All that a backward knows of an input that it does not read."""

    gradient: Shape
    strides: tuple[int, ...]  # if it has slices

    @property
    def shape(self) -> tuple[int, ...]:
        return self.gradient.sizes

    @property
    def dtype(self) -> torch.dtype:
        return self.gradient.dtype


def block_of(fusions: Sequence[Fusion], clearances: Sequence[str], outputs: Sequence[Any], dtype: torch.dtype) -> Block:
    """Gives each tensor among the fusions a name."""
    inputs: list[Tensor] = []

    def named(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        for i, known in enumerate(inputs):
            if known is x:
                return f"%{i}"
        inputs.append(x)
        return f"%{len(inputs) - 1}"

    fusions, outputs = mapped((tuple(fusions), tuple(outputs)), named)
    return Block(tuple(inputs), tuple(fusions), tuple(clearances), tuple(outputs), dtype)


def input_names(block: Block) -> list[str]:
    return [f"%{i}" for i in range(len(block.inputs))]


def results_of(node: Any) -> list[str]:
    return [node.result, node.lse] if isinstance(node, nodes.Attention) and node.lse else [node.result]


def operands_of(node: Any) -> list[str]:
    return [x for x in leaves(node.call if isinstance(node, nodes.Attention) else node[1:]) if is_name(x)]


def kept_by(activation: nodes.Activation) -> list[str]:
    return [f"{activation.result}.slope"] if activation.factor is None else [activation.x, activation.factor]


def sliced(x: View, node: nodes.Slice) -> View:
    return x.as_strided(node.sizes, node.strides, node.offset)


class NormSource(NamedTuple):
    """What a norm's backward reads in place of its input."""

    name: str
    is_standardised: bool  # less its mean and times rstd
    keeps_result: bool  # otherwise the backward computes that again, for the weights' gradients


class Layout:
    """While a graph is traced its sizes may be symbolic, so this compares none of them.

    What a node keeps besides values is named after its result, as in "%q.rounded". An fp32 value goes into
    products as its ".operand".
    """

    def __init__(self, block: Block) -> None:
        self.block, self.nodes = block, nodes.all_nodes(block.fusions)
        self.producers = {x: node for node in self.nodes for x in results_of(node)}
        self.readers: dict[str, list[Any]] = defaultdict(list)
        for node in self.nodes:
            for x in operands_of(node):
                self.readers[x].append(node)
        self.shapes: dict[str, Shape] = {}
        self.views: dict[str, View] = {}  # with no memory. Only those of inputs and slices have strides.
        self.norm_sources: dict[str, NormSource] = {}
        self.kept_in_fp8: dict[str, KeptInFp8] = {}  # by the result of a fusion's first linear layer
        self._kept: dict[str, None] = {}
        for name, x in zip(input_names(block), block.inputs, strict=True):
            self.define(name, x.shape, x.dtype)
            self.views[name].strides = x.strides
        for fusion, clearance in zip(block.fusions, block.clearances, strict=True):
            self._clearance = clearance
            getattr(self, f"_{type(fusion).__name__.lower()}")(fusion)
        for kept in self.kept_in_fp8.values():
            self.keep_new(kept.name, *kept.shape[:2])
        self.kept = [*self._kept] if block.for_backward else []
        self.results = [*block.outputs, *[x for x in self.kept if x not in block.outputs and not x[1:].isdigit()]]

    def define(self, name: str, sizes: Sequence[Any], dtype: torch.dtype, transposed: bool = False) -> None:
        self.shapes[name] = Shape(tuple(sizes), dtype, transposed=transposed)
        self.views[name] = View(_NO_BUFFER, dtype, tuple(sizes), ())

    def keep(self, *names: str | None) -> None:
        for name in filter(None, names):
            node = self.producers.get(name)
            self._kept[node.x if isinstance(node, nodes.Slice) else name] = None

    def keep_new(self, name: str, sizes: Sequence[Any], dtype: torch.dtype, transposed: bool = False) -> None:
        self.define(name, sizes, dtype, transposed)
        self.keep(name)

    def keep_seed(self, mask: Mask | None) -> None:
        self.keep(None if mask is None else mask.dropout.seed)

    def bound(self, tree: Any, views: dict[str, View] | None = None) -> Any:
        """With a view for each name: from `views`, or else one with no memory."""
        return mapped(tree, lambda x: ((views or {}).get(x) or self.views[x]) if is_name(x) else x)

    def rows(self, name: str) -> Any:
        return math.prod(self.views[name].shape[:-1])

    def is_rebuilt(self, name: str) -> bool:
        """Whether the backward computes this input of linear layers again."""
        node = self.producers.get(name)
        if isinstance(node, nodes.Norm):
            return not self.norm_sources[name].keeps_result
        return isinstance(node, nodes.Activation) and node.factor is not None

    def _linears(self, linears: Sequence[nodes.Linear]) -> None:
        x, dtype = linears[0].x, self.block.dtype
        for result, _, layer in linears:
            weight = self.views[layer.weight]
            self.define(result, with_width(self.views[x], weight.shape[0]), dtype)
            self.keep_seed(layer.lora_mask)
            self.keep(layer.lora_a, layer.lora_b, layer.weight if weight.dtype == dtype else None)
            if weight.dtype != dtype:  # as autocast does, so that the backward need not round it again
                self.keep_new(f"{result}.rounded", weight.shape, dtype, bool(weight.strides) and is_transposed(weight))
        if has_adapters([linear.layer for linear in linears]):
            rank = total_rank([self.bound(linear.layer) for linear in linears])
            self.keep_new(f"{linears[0].result}.low_rank", (self.rows(x), rank), dtype)
        if self.block.for_backward and linears[0].layer.fp8 is True:
            layers = [self.bound(linear.layer) for linear in linears]
            if kept := KeptInFp8.of([linear.result for linear in linears], self.rows(x), layers, self._clearance):
                self.kept_in_fp8[linears[0].result] = kept
        if self.views[x].dtype != dtype:
            self.keep_new(f"{x}.operand", self.views[x].shape, dtype)
        else:
            self.keep(None if self.is_rebuilt(x) else x)

    def _norm(self, node: nodes.Norm, dtype: torch.dtype) -> None:
        result, x, norm = node.result, self.views[node.x], node.norm
        self.define(result, x.shape, dtype)
        readers, has_parameters = self.readers[result], bool(norm.parameters)
        multiplied = [isinstance(reader, nodes.Linear) and dtype == self.block.dtype for reader in readers]
        is_private = bool(readers) and all(multiplied) and result not in self.block.outputs
        if any(multiplied):
            self.keep_new(f"{result}.statistics", (1 + norm.centred, self.rows(result)), torch.float32)
        if x.dtype != dtype and is_private:  # 16 bits take the place of an fp32 x
            source = NormSource(f"{result}.standardised" if has_parameters else result, True, True)
            self.define(source.name, x.shape, dtype)
        elif is_private and node.x in self.producers and not self._is_kept_anyway(node):
            source = NormSource(node.x if has_parameters else result, not has_parameters, True)
        else:
            source = NormSource(node.x, False, False)
        self.norm_sources[result] = source
        self.keep(source.name, norm.weight, norm.bias)

    def _is_kept_anyway(self, node: nodes.Norm) -> bool:
        """A pre-norm's result may never exist, and an adaptive norm's would double what a block keeps."""
        starts = [fusion for fusion in self.block.fusions if isinstance(fusion, BranchStart)]
        return any([start.norm is node or (start.x == node.result and start.activation) for start in starts])

    def _branchstart(self, start: BranchStart) -> None:
        if start.norm is not None:
            self._norm(start.norm, self.block.dtype)
        self._linears(start.linears)
        if (activation := start.activation) is not None:
            sizes = self.views[activation.x].shape
            self.define(activation.result, sizes, self.block.dtype)
            names, first = kept_by(activation), start.linears[0].result
            if activation.factor is None:
                self.define(names[0], sizes, self.block.dtype)
            if first in self.kept_in_fp8 and self._suits_pass_to_fp8(start, activation):
                shapes = {name: self.shapes[name] for name in names}
                self.kept_in_fp8[first] = self.kept_in_fp8[first].with_activation(self.rows(first), shapes)
            else:
                self.keep(*names)
                self.keep_seed(activation.factor and activation.mask)

    def _suits_pass_to_fp8(self, start: BranchStart, activation: nodes.Activation) -> bool:
        """In the backward, where that pass is what reads compressed operands fast."""
        after = [self.bound(linear.layer) for linear in self.readers[activation.result]]
        is_next_in_fp8 = bool(after) and fp8.fewest_rows_to_keep(self._clearance, after) is not None
        return is_next_in_fp8 and activation.mask is None and self.only_activates(start)

    def only_activates(self, start: BranchStart) -> bool:
        """Whether its layers' results are its activation's operands, in order, and serve nothing else."""
        assert start.activation is not None
        names = [linear.result for linear in start.linears]
        are_private = all([len(self.readers[x]) == 1 and x not in self.block.outputs for x in names])
        return are_private and names == [x for x in (start.activation.x, start.activation.factor) if x is not None]

    def views_in_buffers(self, build: Builder, views: dict[str, View]) -> dict[str, View]:
        return {
            name: x for kept in self.kept_in_fp8.values() for name, x in kept.views(build, views[kept.name]).items()
        }

    def _branchend(self, end: BranchEnd) -> None:
        self._linears([end.linear])
        sizes, dtype = self.shapes[end.linear.result][:2]
        for node in nodes_of(end)[1:]:
            if isinstance(node, nodes.Norm):
                self._norm(node, dtype)
                continue
            dtype = self.views[node.residual].dtype if isinstance(node, nodes.Add) else dtype
            self.define(node.result, sizes, dtype)
            self.keep(*(node.x, node.table) if isinstance(node, nodes.Gate) else ())
            self.keep_seed(nodes.mask_of(node))

    def _attention(self, node: nodes.Attention) -> None:
        call = self.bound(node.call)
        self.define(node.result, *call.shape(OUT)[:2])
        if node.lse is not None:
            self.define(node.lse, (*call.q.shape[:-3], call.q.shape[-2], call.q.shape[-3]), torch.float32)
        if self.block.for_backward:
            self.keep(*operands_of(node), node.lse, node.result if attention.may_read_output(call) else None)
            self.keep_new(f"{node.result}.saved", *attention.saved_shape(call)[:2])

    def _normrope(self, node: nodes.NormRope) -> None:
        x = self.views[node.call.x]
        self.define(node.result, x.shape, node.call.dtype or x.dtype)
        self.keep(*operands_of(node._replace(call=node.call._replace(residual=None))))

    def _join(self, node: nodes.Join) -> None:
        parts = [self.views[x] for x in node.parts]
        batch, _, *rest = parts[0].shape
        self.define(node.result, (batch, sum([x.shape[1] for x in parts]), *rest), parts[0].dtype)

    def _slice(self, node: nodes.Slice) -> None:
        self.define(node.result, node.sizes, self.views[node.x].dtype)
        self.views[node.result].strides = node.strides

    def parts_of(self, node: nodes.Join, whole: View) -> dict[str, View]:
        found, first = {}, 0
        for name in node.parts:
            found[name] = whole.narrow(1, first, self.views[name].shape[1])
            first += self.views[name].shape[1]
        return found
