"""The gradients of a block's values while its backward is planned.

A gradient is a sum of addends and of linear layers' terms. Nothing computes it until a node's backward asks for it, so
that node can take the terms' GEMM for its own kernel, and an addend for that kernel's epilogue.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from flashnorm.fusion import kept_in_fp8, nodes
from flashnorm.fusion.block import Block, Layout, input_names, operands_of, results_of, sliced
from flashnorm.gemm import adapters, fp8, products
from flashnorm.gemm import backward as gemm
from flashnorm.gemm.call import Layer, Term, total_rank
from flashnorm.gemm.conversions import add_conversions, is_transposed, rounded
from flashnorm.gemm.kernels.config import Conversion
from flashnorm.gemm.products import Product, add_outer_sum
from flashnorm.runtime import trust
from flashnorm.runtime.fields import RopeFields
from flashnorm.runtime.program import Builder
from flashnorm.runtime.views import ALIGNMENT, Shape, View


def _differentiable_operands(node: Any) -> set[str]:
    """RoPE's tables and ALiBi's slopes get no gradient."""
    ropes = [x for x in getattr(node, "call", ()) if isinstance(x, RopeFields)]
    slopes = {node.call.scores.alibi_slopes} if isinstance(node, nodes.Attention) else set()
    return {*operands_of(node)} - {table for rope in ropes for table in (rope.cos, rope.sin)} - slopes


class GradientCall(NamedTuple):
    block: Block  # with an `Input` for each tensor
    names: tuple[str, ...]  # of what is kept. A graph that is traced for any length may keep more than a plan would.
    kept: tuple[Any, ...]
    upstreams: tuple[Any, ...]  # for each output, or None
    wanted: tuple[bool, ...]  # for each input
    owned: tuple[int, ...] = ()  # of `kept`, those that the backward may write over

    def active(self) -> set[str]:
        """The values that get a gradient and have a use for it."""
        every = nodes.all_nodes(self.block.fusions)
        wanted = {name for name, wants in zip(input_names(self.block), self.wanted, strict=True) if wants}
        reached = {name for name, x in zip(self.block.outputs, self.upstreams, strict=True) if x is not None}
        for node in every:
            wanted.update(() if wanted.isdisjoint(_differentiable_operands(node)) else results_of(node))
        for node in reversed(every):
            reached.update(() if reached.isdisjoint(results_of(node)) else _differentiable_operands(node))
        return wanted & reached

    def passed_through(self) -> dict[str, int]:
        """The residuals whose gradient is just that of an output, with that output's number."""
        every, outputs = nodes.all_nodes(self.block.fusions), self.block.outputs
        uses = [*outputs, *[x for node in every for x in operands_of(node)]]
        sums = [node for node in every if isinstance(node, nodes.Add) and node.result in outputs]
        return {
            x.residual: outputs.index(x.result) for x in sums if uses.count(x.residual) == uses.count(x.result) == 1
        }

    def computed(self) -> list[str]:
        """The inputs whose gradients are the operator's results."""
        names = self.active() - self.passed_through().keys()
        return [name for name in input_names(self.block) if name in names]


class _Pending(NamedTuple):
    linear: nodes.Linear
    term: Term
    low_rank: View | None  # what its adapter left in the forward
    clearance: str


class Terms(NamedTuple):
    """The linear layers that read a value, and the product that is their share in its gradient."""

    pending: Sequence[_Pending]
    product: Product
    of_adapters: Product | None  # see `products.backward_product`

    @property
    def layers(self) -> list[Layer]:
        return [x.term.layer for x in self.pending]

    @property
    def clearance(self) -> str:
        return trust.ALWAYS if self.product.fp8 else self.pending[0].clearance  # only our kernels multiply in FP8


class Gradients:
    def __init__(self, build: Builder, call: GradientCall) -> None:
        self.build, self.layout, self.active = build, Layout(call.block), call.active()
        self.views: dict[str, View] = dict(zip(call.names, call.kept, strict=True))
        build.memory.owned.update([call.kept[i].buffer for i in call.owned])
        self.views |= self.layout.views_in_buffers(build, self.views)
        for node in self.layout.nodes:
            if isinstance(node, nodes.Slice) and node.x in self.views:
                self.views[node.result] = sliced(self.root(node.x), node)
        self.roundings: dict[View, View] = {}  # of fp32 gradients, that an epilogue has made on its way
        self.precisions: dict[str, str] = {}  # by a linear layer's result, as in `Route`
        self._addends: dict[str, list[View]] = defaultdict(list)
        self._pending: dict[str, list[_Pending]] = defaultdict(list)
        self._assembled: dict[str, View] = {}  # the gradients of values that are cut into slices
        self._quantisers: dict[object, fp8.Quantiser] = {}
        self._placed: set[str] = set()
        self._finished: set[str] = set()
        for name, upstream in zip(call.block.outputs, call.upstreams, strict=True):
            self.add(name, upstream)

    def root(self, name: str) -> View:
        """Slices count in the strides that it had in the forward, which a hook on saved tensors may have changed."""
        x, like = self.views[name], self.layout.views[name]
        strides = like.strides or self.layout.shapes[name].strides
        if x.has_strides(strides):
            return x
        size = 1 + sum([(size - 1) * stride for size, stride in zip(x.shape, strides, strict=True)])
        copy = self.build.scratch((size,), x.dtype).as_strided(x.shape, strides)
        self.build.call(Tensor.copy_, copy, x)
        return copy

    def bound(self, tree: Any) -> Any:
        return self.layout.bound(tree, self.views)

    def add(self, name: str, gradient: View | None) -> None:
        if gradient is not None and name in self.active:
            self._addends[name].append(gradient)

    def place_of(self, node: nodes.Slice) -> View | None:
        """In the gradient of the value that it is a part of. None if it is all of that."""
        if self.layout.views[node.result].numel() == self.layout.views[node.x].numel():
            return None
        if node.x not in self._assembled:
            self._assembled[node.x] = self.build.tensor(self.layout.shapes[node.x]._replace(transposed=False))
        return sliced(self._assembled[node.x], node)

    def finish_slice(self, node: nodes.Slice) -> None:
        """What the parts assemble becomes an addend with the last of them, since any node may then read it."""
        self._finished.add(node.result)
        slices = [x for x in self.layout.readers[node.x] if isinstance(x, nodes.Slice)]
        if all([x.result in self._finished or self.place_of(x) is None for x in slices]):
            self.add(node.x, self._assembled.pop(node.x, None))

    def new(self, name: str | None, *, transposed: bool = False, strided: bool = False) -> Any:
        """Room for a kernel to write one more addend. It is contiguous, unless `transposed` or `strided`."""
        if name is None:
            return None
        shape, node = self.layout.shapes[name]._replace(transposed=transposed), self.layout.producers.get(name)
        if name not in self.active:
            return self.build.allocate(shape)
        place = self.place_of(node) if isinstance(node, nodes.Slice) and name not in self._placed else None
        fits = place is not None and place.has_aligned_rows(ALIGNMENT) and (strided or place.has_strides(shape.strides))
        room = place if place is not None and fits else self.build.tensor(shape)
        self._placed.add(name)
        self.add(name, room)
        return room

    def has_only_one_term(self, name: str) -> bool:
        layers = [x.term.layer for x in self._pending[name]]
        return len(layers) == 1 and not self._addends[name] and not adapters.has_dropout(layers)

    def take_addend(self, name: str) -> View | None:
        def add(a: View, b: View) -> View:
            self.build.call(products.add, a, b, total := self.build.tensor(Shape.like(a)))
            return total

        addends = self._addends.pop(name, None)
        return functools.reduce(add, addends) if addends else None

    def add_term(self, linear: nodes.Linear, upstream: View, low_rank: View | None, clearance: str) -> None:
        matrix = self.build.flattened(self.roundings.get(upstream, upstream))
        layer, bias = self.bound(linear.layer._replace(bias=None)), linear.layer.bias
        layer = layer._replace(weight=self.views.get(f"{linear.result}.rounded", layer.weight))
        term = Term(
            rounded(self.build, matrix, layer.weight.dtype), layer, self.new(bias) if bias in self.active else None
        )
        self._pending[linear.x].insert(0, _Pending(linear, term, low_rank, clearance))

    def quantiser(
        self, linears: Sequence[nodes.Linear], upstreams: Sequence[View], clearance: str
    ) -> fp8.Quantiser | None:
        """If the layers' gradients take FP8. It is the same for the same upstream gradients."""
        layers, key = [self.bound(linear.layer) for linear in linears], tuple(upstreams)
        trained, biased = [[y for x, y in zip(linears, key, strict=True) if x.layer[i] in self.active] for i in (0, 1)]
        count = (linears[0].x in self.active) + bool(trained)
        if not all([layer.fp8 for layer in layers]) or count == 0:
            return None
        found = fp8.precision(self.build, clearance, key[0].shape[0], layers, count, is_forward=False)
        self.precisions |= {x.result: found for x in linears}
        if found != fp8.IN_FP8:
            return None
        return self._quantisers.setdefault((linears[0].result, key), fp8.Quantiser(self.build, trained, biased))

    def take_terms(self, name: str) -> Terms | None:
        """Adapters with dropout leave an addend. Once the product is computed, `finish` must follow."""
        if not (pending := self._pending.pop(name, None)):
            return None
        product, of_adapters = products.backward_product(self.build, [x.term for x in pending])
        quantiser = self.quantiser(
            [x.linear for x in pending], [x.term.upstream for x in pending], pending[0].clearance
        )
        first, *_ = names = [x.linear.result for x in pending]  # a layer that got no gradient is not among them
        weights = kept_in_fp8.weights(self.views, first)
        if quantiser is not None and weights is not None and self.layout.kept_in_fp8[first].layers == names:
            quantiser.take_from_forward([x.term.layer.weight for x in pending], weights)
        terms = Terms(pending, product._replace(fp8=quantiser), of_adapters)
        if terms.of_adapters is not None and adapters.has_dropout(terms.layers) and name in self.active:
            ((low_rank,), (down,), *_), shape = terms.of_adapters, self.layout.shapes[name]
            addend = self.take_addend(name) if shape.dtype == low_rank.dtype else None
            total = self.build.scratch(shape.sizes, low_rank.dtype)
            adapters.add_input_gradient(self.build, terms.layers, down.T, low_rank, addend, total)
            if shape.dtype != total.dtype and not self._addends[name]:
                self.build.call(Tensor.copy_, self.new(name), total)
            else:
                self.add(name, total)
        return terms

    def reads_input(self, terms: Terms | None) -> bool:
        layers = [x.linear.layer for x in terms.pending] if terms else []
        return any([layer.weight in self.active or layer.lora_a in self.active for layer in layers])

    def finish(self, terms: Terms | None, x: View | None) -> None:
        """The gradients of the layers' weights and adapters. x is their input, if `reads_input`."""
        for linear, (upstream, layer, _), low_rank, _ in terms.pending if terms else ():
            for name, like, columns in zip(linear.layer[0:4:3], layer[0:4:3], (x, low_rank), strict=True):
                if name in self.active and terms is not None:
                    assert columns is not None
                    quantiser = terms.product.fp8 if columns is x else None  # an adapter's are bound by memory
                    add = quantiser.add_outer_sum if quantiser else functools.partial(add_outer_sum, self.build)
                    add(upstream, columns, self.new(name, transposed=is_transposed(like)))
        if terms is not None and x is not None:
            self._finish_adapters(terms, x)

    def _finish_adapters(self, terms: Terms, x: View) -> None:
        """One product serves the `lora_a` of all layers, so x is read once."""
        layers, names = terms.layers, [y.linear.layer.lora_a for y in terms.pending]
        wanted = [(i, first) for i, first in products.adapters_in(layers) if names[i] in self.active and layers[i].rank]
        if not wanted or terms.of_adapters is None:
            return
        outs, sizes = [self.new(names[i]) for i, _ in wanted], (total_rank(layers), x.shape[-1])
        stacked = outs[0] if outs[0].shape == sizes else self.build.scratch(sizes, outs[0].dtype)
        if adapters.has_dropout(layers):
            adapters.add_weight_gradient(self.build, x, layers, terms.of_adapters.inputs[0], stacked)
        else:
            add_outer_sum(self.build, terms.of_adapters.inputs[0], x, stacked)
        parts = [stacked.narrow(0, first, layers[i].rank) for i, first in wanted]
        conversions = [Conversion(part, out, 1.0, None) for part, out in zip(parts, outs, strict=True) if part != out]
        add_conversions(self.build, conversions)

    def take(self, name: str) -> View | None:
        """The whole gradient, in memory. For a value that has no use for one, this only finishes its terms."""
        terms, addend = self.take_terms(name), self.take_addend(name)
        if terms is None:
            return addend
        if name in self.active:
            gemm.add_sum(self.build, terms.clearance, terms.product, addend, self.new(name))
        else:
            products.add_input_sums(self.build, terms.product)
        self.finish(terms, self.views.get(f"{name}.operand") or self.views.get(name))
        return self.take_addend(name)
