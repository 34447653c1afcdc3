"""Plans a block's backward: one program, from the backward of each node. Each of those is written here, once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flashnorm.attention import call as attention_call
from flashnorm.attention import plan as attention
from flashnorm.fusion import kept_in_fp8, nodes, softmax_delta
from flashnorm.fusion.block import input_names, kept_by, results_of
from flashnorm.fusion.gradients import GradientCall, Gradients, Terms
from flashnorm.gemm import backward as gemm
from flashnorm.gemm import fp8, products
from flashnorm.gemm.call import Mask, NormGradientCall, has_adapters, total_rank
from flashnorm.gemm.dropout import add_dropout
from flashnorm.gemm.forward import CUBLAS, add_activation_pass
from flashnorm.rowwise import call as rowwise_call
from flashnorm.rowwise import plan as rowwise
from flashnorm.runtime.plan import Route
from flashnorm.runtime.program import Builder
from flashnorm.runtime.views import Shape, View


def _without_empty_rows(dlse: Tensor, lse: Tensor, out: Tensor) -> None:
    """Merging partial results can give NaN for the gradient of an LSE of -inf. As in the reference, it stops here."""
    out.copy_(dlse.masked_fill(lse == -torch.inf, 0.0))


class _Backward:
    """Each method takes its node's gradient from `gradients`, adds its operands' there, and may return a route."""

    fusion: Any  # that the node is in
    clearance: str

    def __init__(self, build: Builder, call: GradientCall) -> None:
        self.build, self.gradients = build, Gradients(build, call)
        self.layout, self.views = self.gradients.layout, self.gradients.views
        self.dropped: dict[tuple[str, View], View] = {}  # by a norm's backward, for a dropout's result and its gradient

    def linear(self, node: nodes.Linear) -> None:
        if (upstream := self.gradients.take(node.result)) is None:
            return
        linears, low_rank = self.fusion.linears if isinstance(self.fusion, nodes.BranchStart) else (node,), None
        if node.layer.lora_a is not None:
            layers = [self.gradients.bound(linear.layer) for linear in linears[: linears.index(node) + 1]]
            low_rank = self.views[f"{linears[0].result}.low_rank"].narrow(1, total_rank(layers[:-1]), layers[-1].rank)
        self.gradients.add_term(node, upstream, low_rank, self.clearance)

    def for_branch(self, name: str, dx: View) -> tuple[View | None, Mask | None]:
        """Room for what a linear layer before this value needs in place of its gradient, and the mask on the way."""
        node, gradients = self.layout.producers.get(name), self.gradients
        branch = self.layout.producers[node.x] if isinstance(node, nodes.Add) else node
        room, mask = Shape(dx.shape, self.layout.block.dtype), nodes.mask_of(branch)
        if isinstance(branch, nodes.Dropout) and branch.x in gradients.active:
            return self.dropped.setdefault((branch.result, dx), self.build.allocate(room)), gradients.bound(mask)
        if isinstance(branch, nodes.Linear) and dx.dtype != room.dtype and name in gradients.active:
            return gradients.roundings.setdefault(dx, self.build.allocate(room)), None
        return None, None

    def only_reader_of_norm(self, terms: Terms | None, x: View) -> fp8.Quantiser | None:
        """If only products in FP8 read the norm's result. Their pass can then compute it from x."""
        if terms is None or has_adapters(terms.layers) or x.dtype != self.layout.block.dtype:
            return None
        return terms.product.fp8

    def norm(self, node: nodes.Norm) -> Route | None:
        build, gradients, (result, name, fields, *_) = self.build, self.gradients, node
        if self.layout.shapes[result].dtype != self.layout.block.dtype:  # no epilogue holds its gradient in fp32
            gradients.add(result, gradients.take(result))
        source, terms = self.layout.norm_sources[result], gradients.take_terms(result)
        x, norm = self.views[source.name], gradients.bound(fields)
        rebuilt = build.scratch_like(x) if gradients.reads_input(terms) and not source.keeps_result else None
        in_16_bits = rebuilt
        if rebuilt is not None and (quantiser := self.only_reader_of_norm(terms, x)) is not None:
            quantiser.transpose_normalised(rebuilt, x, norm, self.views[f"{result}.statistics"])
            in_16_bits = None
        route, upstream = None, gradients.take_addend(result)
        if result in gradients.active:
            residual, dx = gradients.take_addend(name), gradients.new(name)
            read = x, norm, self.views.get(f"{result}.statistics"), source.is_standardised, upstream, residual
            written = (
                dx,
                gradients.new(fields.weight),
                gradients.new(fields.bias),
                in_16_bits,
                *self.for_branch(name, dx),
            )
            product, clearance = (terms.product, terms.clearance) if terms else (None, self.clearance)
            route = gemm.add_norm_gradient(build, clearance, product, NormGradientCall(*read, *written))
        elif terms is not None:
            products.add_input_sums(build, terms.product)
            if in_16_bits is not None:
                rowwise.add_norm(build, x, norm, in_16_bits)
        gradients.finish(terms, rebuilt or self.views.get(result))
        return route

    def only_reader_of(self, outs: list[View], after: Terms) -> fp8.Quantiser | None:
        """If only products in FP8 and adapters read the hidden layer, and these gradients of the fusion's layers."""
        linears = self.fusion.linears
        is_adapted = has_adapters([*after.layers, *[linear.layer for linear in linears]])
        if is_adapted and kept_in_fp8.activation(self.views, linears[0].result) is None:
            return None  # they need 16 bits too, which an epilogue writes faster
        are_active = self.gradients.active.issuperset([linear.result for linear in linears])
        if after.product.fp8 is None or not (are_active and self.layout.only_activates(self.fusion)):
            return None
        return self.gradients.quantiser(linears, [*map(self.build.flattened, outs)], self.clearance)

    def kept_in_16_bits(self, node: nodes.Activation) -> list[View]:
        if (compressed := kept_in_fp8.activation(self.views, self.fusion.linears[0].result)) is None:
            return [self.views[name] for name in kept_by(node)]
        kept = [self.build.allocate(self.layout.shapes[name]) for name in kept_by(node)]
        self.build.call(fp8.expand, *compressed, *kept)
        return kept

    def activation(self, node: nodes.Activation) -> Route | None:
        """Only one linear layer reads its result."""
        build, gradients, route = self.build, self.gradients, None
        if (terms := gradients.take_terms(node.result)) is None:
            return None
        rebuilds = node.factor is not None and gradients.reads_input(terms)
        rebuilt = build.allocate(self.layout.shapes[node.result]) if rebuilds else None
        mask = None if node.factor is None else gradients.bound(node.mask)  # a slope has been through it
        if node.result in gradients.active:
            outs = [*map(gradients.new, [node.x] if node.factor is None else [node.x, node.factor])]
            views = outs, rebuilt, gradients.take_addend(node.result)
            if mask is None and (quantiser := self.only_reader_of(outs, terms)) is not None:
                compressed = kept_in_fp8.activation(self.views, self.fusion.linears[0].result)
                given = node.name, [] if compressed else self.kept_in_16_bits(node), *views, quantiser, compressed
                layers = [*[linear.layer for linear in self.fusion.linears], terms.layers[0]]
                adapted = [x for x, layer in zip([*outs, rebuilt], layers, strict=True) if layer.lora_a is not None]
                route = gemm.add_activation_gradient_in_fp8(build, terms.product, *given, adapted)
            else:
                kept = self.kept_in_16_bits(node)
                route = gemm.add_activation_gradient(
                    build, terms.clearance, terms.product, node.name, kept, *views, mask
                )
        else:
            products.add_input_sums(build, terms.product)
            if rebuilt is not None:
                add_activation_pass(build, node.name, self.kept_in_16_bits(node), [rebuilt], mask)
        gradients.finish(terms, rebuilt or self.views.get(node.result))
        return route

    def dropout(self, node: nodes.Dropout) -> None:
        gradients = self.gradients
        if (upstream := gradients.take(node.result)) is None:
            return
        if (dropped := self.dropped.get((node.result, upstream))) is None:
            add_dropout(self.build, [(upstream, gradients.bound(node.mask))], [gradients.new(node.x)])
        gradients.add(node.x, dropped)

    def gate(self, node: nodes.Gate) -> None:
        if (upstream := self.gradients.take(node.result)) is not None:
            read, written = map(self.views.__getitem__, node[1:]), map(self.gradients.new, node[1:])
            rowwise.add_gate_gradients(self.build, upstream, *read, *written)

    def add(self, node: nodes.Add) -> None:
        upstream = self.gradients.take(node.result)
        self.gradients.add(node.x, upstream)
        self.gradients.add(node.residual, upstream)

    def projection_of(self, node: Any) -> nodes.Slice | None:
        """Attention's merged heads, if only one linear layer's term waits for them."""
        if not isinstance(node, nodes.Attention) or node.result not in self.gradients.active:
            return None
        heads, readers = self.layout.views[node.result], self.layout.readers[node.result]
        if len(readers) != 1 or not isinstance(readers[0], nodes.Slice) or node.result in self.layout.block.outputs:
            return None
        merged = self.layout.views[readers[0].result]
        is_merged = merged.numel() == heads.numel() and merged.shape[-1] == heads.shape[-2] * heads.shape[-1]
        is_alone = self.gradients.has_only_one_term(readers[0].result)
        return readers[0] if is_merged and merged.is_contiguous() and is_alone else None

    def attention(self, node: nodes.Attention) -> Route | None:
        build, gradients, call, prepared = self.build, self.gradients, self.gradients.bound(node.call), None
        merged, upstream = self.projection_of(node), gradients.take(node.result)
        if gradients.active.isdisjoint(results_of(node)):
            return None
        upstream = upstream or build.scratch(*self.layout.shapes[node.result][:2], zeroed=merged is None)
        if (dlse := node.lse and gradients.take(node.lse)) is not None and node.lse is not None:
            build.call(_without_empty_rows, dlse, self.views[node.lse], dlse := build.scratch_like(dlse))
        saved = self.views[f"{node.result}.saved"]  # and the output is kept wherever a kernel reads it
        backward = attention_call.BackwardCall(upstream, dlse, self.views.get(node.result, upstream), saved, call)
        if merged is not None and (terms := gradients.take_terms(merged.result)) is not None:
            attended = self.views[merged.result]
            prepared = softmax_delta.add_product(build, terms.clearance, terms.product, attended, backward)
            gradients.finish(terms, attended)
        own, strided = node.call, build.gpu.generation == "sm90"
        of_inputs = [gradients.new(name, strided=strided) for name in (own.q, own.k, own.v)]
        bias = own.scores.bias if own.scores.bias in gradients.active else None
        outs = attention_call.Gradients._make([*of_inputs, *map(gradients.new, (*own.parameters, own.sinks, bias))])
        return attention.plan_backward(build, backward, outs, prepared)

    def normrope(self, node: nodes.NormRope) -> Route | None:
        build, gradients, own = self.build, self.gradients, node.call
        if (upstream := gradients.take(node.result)) is None:
            return None
        call = gradients.bound(own._replace(residual=None))
        rows, dout, dx = rowwise.with_heads(build, call, upstream, gradients.new(own.x))
        outs = rowwise_call.Gradients(dx, gradients.new(own.norm.weight), gradients.new(own.norm.bias))
        rowwise.add_backward(build, rows, dout, outs)
        if own.residual in gradients.active and own.cu_seqlens is not None:
            owned_rows = rowwise_call.Call(upstream, cu_seqlens=call.cu_seqlens, seqused=call.seqused)
            rowwise.add_forward(build, owned_rows, gradients.new(own.residual))
        else:
            gradients.add(own.residual, upstream)
        return Route("row-wise")

    def join(self, node: nodes.Join) -> None:
        if (upstream := self.gradients.take(node.result)) is not None:
            for name, part in self.layout.parts_of(node, upstream).items():
                self.gradients.add(name, part)

    def slice(self, node: nodes.Slice) -> None:
        """The slices of a value are all of it, or parts that tile it."""
        build, gradients = self.build, self.gradients
        if self.projection_of(self.layout.producers.get(node.x)) is not None:
            return
        upstream, shape = gradients.take(node.result), self.layout.shapes[node.x]
        if node.x not in gradients.active:
            return
        if (place := gradients.place_of(node)) is None and upstream is not None:
            is_alike = upstream.has_strides(node.strides)
            whole = upstream if is_alike else build.tensor(Shape(shape.sizes, upstream.dtype))
            gradients.add(node.x, whole.as_strided(shape.sizes, shape.strides))
            place = upstream if is_alike else whole.as_strided(node.sizes, node.strides)
        if upstream is None:
            build.zero([place])
        elif place is not None and upstream != place:
            build.call(Tensor.copy_, place, upstream)
        gradients.finish_slice(node)

    def of_fusion(self, fusion: Any, clearance: str) -> Route:
        """The route is that of its first node that has one."""
        self.fusion, self.clearance, route = fusion, clearance, Route(CUBLAS)
        for node in reversed(nodes.nodes_of(fusion)):
            rule: Callable[[Any], Route | None] = getattr(self, type(node).__name__.lower())
            route = rule(node) or route
        return route

    def precision_of(self, fusion: Any) -> str:
        return next(filter(None, [self.gradients.precisions.get(x.result) for x in nodes.nodes_of(fusion)]), "")

    def result(self, gradient: View | None, shape: Shape, taken: set[int]) -> View:
        """An operator's result has a buffer to itself, and the strides that its shape says."""
        build = self.build
        fits = gradient is not None and gradient.dtype == shape.dtype and gradient.has_strides(shape.strides)
        if gradient is not None and fits and build.can_return(gradient) and gradient.buffer not in taken:
            taken.add(gradient.buffer)
            return gradient.as_strided(shape.sizes, shape.strides)
        out = build.tensor(shape)
        if gradient is not None:
            build.call(Tensor.copy_, out, gradient)
        assert gradient is not None or out.numel() == 0
        return out


def plan_backward(build: Builder, call: GradientCall) -> tuple[list[View], list[Route]]:
    backward, block, routes = _Backward(build, call), call.block, []
    build.memory.is_for_a_layer = block.is_layer
    inputs = dict(zip(input_names(block), block.inputs, strict=True))
    of_inputs = [x for x in block.fusions if isinstance(x, nodes.Slice) and x.x in inputs]
    for fusion, clearance in zip(block.fusions[::-1], block.clearances[::-1], strict=True):
        if fusion not in of_inputs:
            route = backward.of_fusion(fusion, clearance)
            routes += [] if isinstance(fusion, (nodes.Slice, nodes.Join)) else [(fusion, route)]
    # A parameter has its whole gradient only once all terms are finished, and it may be a slice too.
    for node in backward.layout.nodes:
        if isinstance(node, nodes.Linear):
            backward.gradients.add(node.x, backward.gradients.take(node.x))
    for node in of_inputs:
        backward.slice(node)
    taken: set[int] = set()
    results = [backward.result(backward.gradients.take(x), inputs[x].gradient, taken) for x in call.computed()]
    return results, [route._replace(precision=backward.precision_of(fusion)) for fusion, route in routes[::-1]]
