"""Plans a block's forward: one program with the launches of all its fusions."""

from collections.abc import Sequence
from typing import Any

from flashnorm.attention import plan as attention
from flashnorm.attention.call import Results
from flashnorm.fusion import kept_in_fp8, nodes
from flashnorm.fusion.block import Block, Layout, input_names, kept_by, sliced
from flashnorm.fusion.nodes import BranchEnd, BranchStart, nodes_of
from flashnorm.gemm import forward as gemm
from flashnorm.gemm import fp8, heuristics, skinny
from flashnorm.gemm.call import Layer, PostNormCall, PreNormCall
from flashnorm.gemm.conversions import add_conversions, add_rounding
from flashnorm.gemm.kernels.config import Conversion
from flashnorm.rowwise import plan as rowwise
from flashnorm.runtime import trust
from flashnorm.runtime.fields import NO_NORM
from flashnorm.runtime.plan import Route
from flashnorm.runtime.program import Builder
from flashnorm.runtime.views import ALIGNMENT, View

_JOINED = {"q_norm": "each stream has its own norms, whose passes also join the streams"}


def _linears_of(fusion: Any) -> list[nodes.Linear]:
    return [node for node in nodes_of(fusion) if isinstance(node, nodes.Linear)]


class _Forward:
    """`views` has the values that are in memory so far, or that must be."""

    def __init__(self, build: Builder, block: Block) -> None:
        self.build, self.block, self.layout = build, block, (layout := Layout(block))
        self.views: dict[str, View] = dict(zip(input_names(block), block.inputs, strict=True))
        self.views |= {name: build.tensor(layout.shapes[name]) for name in layout.results if name not in self.views}
        self.views |= layout.views_in_buffers(build, self.views)
        self.operands: set[str] = set()  # the fp32 values that have been rounded
        self.skinny: set[str] = set()  # the first linear layer of each fusion that takes that kernel
        self.in_fp8: dict[str, fp8.Quantised] = {}  # the values that an epilogue has rounded
        for node in layout.nodes:
            if isinstance(node, nodes.Join):
                self.views |= layout.parts_of(node, self.room(node.result))

    def room(self, name: str) -> View:
        if name not in self.views:
            self.views[name] = self.build.allocate(self.layout.shapes[name])
        return self.views[name]

    def room_if_exists(self, name: str) -> View | None:
        return self.room(name) if name in self.layout.shapes else None

    def bound(self, tree: Any) -> Any:
        return self.layout.bound(tree, self.views)

    def is_skinny(self, fusion: BranchStart | BranchEnd, clearance: str) -> bool:
        every, is_start = nodes_of(fusion), isinstance(fusion, BranchStart)
        if self.block.for_backward or any([nodes.mask_of(x) is not None or isinstance(x, nodes.Gate) for x in every]):
            return False
        layers = [self.bound(node.layer) for node in _linears_of(fusion)]
        norm = self.bound(fusion.norm.norm) if is_start and fusion.norm else NO_NORM
        rooms = [self.views[node.result] for node in every if node.result in self.views]
        has_matrices = all([room.as_matrix() and room.has_aligned_rows(ALIGNMENT) for room in rooms])
        return has_matrices and skinny.takes(self.build, clearance, self.layout.rows(every[0].x), layers, norm)

    def prepare_weights(self) -> None:
        """Those that no skinny kernel reads are rounded, in one launch for the whole block."""
        conversions, block = [], self.block
        for node in self.layout.nodes:
            if isinstance(node, nodes.Slice) and node.x in input_names(block):
                self.views[node.result] = sliced(self.views[node.x], node)
        for fusion, clearance in zip(block.fusions, block.clearances, strict=True):
            linears = _linears_of(fusion)
            if linears and self.is_skinny(fusion, clearance):  # type: ignore[arg-type]
                self.skinny.add(linears[0].result)
                continue
            for node in linears:
                if rounded := self.room_if_exists(f"{node.result}.rounded"):
                    conversions.append(Conversion(self.views[node.layer.weight], rounded, 1.0, None))
        add_conversions(self.build, conversions)

    def new_operand(self, name: str) -> View | None:
        """Room for the caller to round the value into, if products need that."""
        is_new = name not in self.operands
        self.operands.add(name)
        return self.room_if_exists(f"{name}.operand") if is_new else None

    def operand(self, name: str) -> View:
        if (room := self.new_operand(name)) is not None:
            add_rounding(self.build, self.views[name], room)
        return self.views.get(f"{name}.operand", self.views[name])

    def layer(self, linear: nodes.Linear, in_fp8: bool) -> Layer:
        layer: Layer = self.bound(linear.layer)
        return layer._replace(weight=self.views.get(f"{linear.result}.rounded", layer.weight), fp8=in_fp8)

    def room_in_fp8(self, name: str, layers: Sequence[Layer]) -> fp8.Quantised | None:
        """For the layers' epilogue to round the value into, if a branch's last layer multiplies it in FP8."""
        for end, clearance in zip(self.block.fusions, self.block.clearances, strict=True):
            if not isinstance(end, BranchEnd) or end.linear.x != name or end.linear.result in self.skinny:
                continue
            (outs, ins), k = self.views[end.linear.layer.weight].shape, layers[0].weight.shape[1]
            pays = clearance == trust.ALWAYS or heuristics.epilogue_rounds_faster(k, len(layers) == 2, outs)
            if pays and self.precision(end, clearance) == fp8.IN_FP8:
                return self.in_fp8.setdefault(
                    name, fp8.Quantised.allocate_blocks(self.build, self.layout.rows(name), ins)
                )
        return None

    def start(self, start: BranchStart, clearance: str, in_fp8: bool) -> Route:
        (norm, linears, activation), views = start, self.views
        low_rank = self.room_if_exists(f"{linears[0].result}.low_rank")
        x = self.operand(start.x) if norm is None else views[norm.x]
        call = PreNormCall(x, [self.layer(linear, in_fp8) for linear in linears], clearance, low_rank)
        if norm is not None:
            kept = [views.get(f"{norm.result}{ending}") for ending in (".statistics", "", ".standardised")]
            call = PreNormCall(*call[:4], self.bound(norm.norm), *kept)
        call = call._replace(kept_weights=kept_in_fp8.weights(views, linears[0].result))
        if linears[0].result in self.skinny:
            outs = [self.room((activation or linear).result) for linear in linears]
            return skinny.add_start(self.build, call, outs, activation and activation.name)
        if activation is None:
            return gemm.add_pre_norm(self.build, call, [self.room(linear.result) for linear in linears])
        products = [views[name] for name in kept_by(activation) if name in views]
        readers = self.layout.readers[activation.result]
        is_read = activation.result in views or len(readers) != 1 or readers[0].layer.lora_a is not None
        hidden, mask = self.room(activation.result), self.bound(activation.mask)
        compressed = kept_in_fp8.activation(views, linears[0].result)
        blocks = self.room_in_fp8(activation.result, call.layers) if in_fp8 else None
        return gemm.add_activation(
            self.build, call, activation.name, hidden, products, mask, compressed, blocks, is_read
        )

    def weights_after_attention(self, end: BranchEnd) -> list[View]:
        """Those of the next fusion, if attention comes just before `end`: memory idles during a short one."""
        fusions, place = self.block.fusions, self.block.fusions.index(end)
        if not 0 < place < len(fusions) - 1 or not isinstance(fusions[place - 1], nodes.Attention):
            return []
        return [self.views[x.layer.weight] for x in _linears_of(fusions[place + 1]) if x.layer.weight in self.views]

    def end(self, end: BranchEnd, clearance: str, in_fp8: bool) -> Route:
        (linear, gate, add, norm, dropout), views = end, self.views
        low_rank, out = self.room_if_exists(f"{linear.result}.low_rank"), self.room(nodes_of(end)[-1].result)
        call = PostNormCall(self.operand(linear.x), self.layer(linear, in_fp8), clearance, low_rank, out)
        call = call._replace(residual=add and views[add.residual], mask=dropout and self.bound(dropout.mask))
        call = call._replace(kept_weights=kept_in_fp8.weights(views, linear.result), x_in_fp8=self.in_fp8.get(linear.x))
        if gate is not None:
            call = call._replace(residual_gate=views[gate.table], branch=views.get(gate.x))
        if norm is not None:
            call = call._replace(
                norm=self.bound(norm.norm),
                residual_after_norm=end.residual_after_norm,
                prenorm=self.room(norm.x) if len(self.layout.readers[norm.x]) > 1 else views.get(norm.x),
                statistics=views.get(f"{norm.result}.statistics"),
                rounded_out=self.new_operand(norm.result),
            )
        if linear.result in self.skinny:
            return skinny.add_end(self.build, call, self.block.dtype, self.weights_after_attention(end))
        return gemm.add_post_norm(self.build, call)

    def precision(self, fusion: BranchStart | BranchEnd, clearance: str) -> str:
        """As in `Route`."""
        linears = _linears_of(fusion)
        if kept_in_fp8.weights(self.views, linears[0].result) is not None:
            return fp8.IN_FP8
        if linears[0].layer.fp8 is not True:
            return ""
        rows, layers = self.layout.rows(linears[0].result), [self.bound(linear.layer) for linear in linears]
        return fp8.precision(self.build, clearance, rows, layers, 1, is_forward=True)

    def branch(self, fusion: BranchStart | BranchEnd, clearance: str) -> Route:
        """Only our kernels multiply in FP8, so with that no cost model may prefer cuBLAS."""
        in_fp8 = (precision := self.precision(fusion, clearance)) == fp8.IN_FP8
        given = trust.ALWAYS if in_fp8 else clearance, in_fp8
        route = self.start(fusion, *given) if isinstance(fusion, BranchStart) else self.end(fusion, *given)
        return route._replace(precision=precision)

    def add(self, fusion: Any, clearance: str) -> Route | None:
        if isinstance(fusion, (BranchStart, BranchEnd)):
            return self.branch(fusion, clearance)
        if isinstance(fusion, nodes.Attention):
            saved, lse = self.views.get(f"{fusion.result}.saved"), fusion.lse and self.room(fusion.lse)
            results = Results(self.room(fusion.result), saved, lse)
            return attention.plan_forward(self.build, self.bound(fusion.call), results)
        if isinstance(fusion, nodes.NormRope):
            call, out = rowwise.with_heads(self.build, self.bound(fusion.call), self.room(fusion.result))
            rowwise.add_forward(self.build, call, out)
            is_joined = any([isinstance(reader, nodes.Join) for reader in self.layout.readers[fusion.result]])
            return Route("row-wise", _JOINED if is_joined else {})
        if isinstance(fusion, nodes.Join):
            rowwise.count_tokens(self.views[fusion.result], 1 if self.views[fusion.result].dim() == 3 else 2)
        else:
            self.views[fusion.result] = sliced(self.views[fusion.x], fusion)
        return None


def plan_forward(build: Builder, block: Block) -> tuple[list[View], list[Route]]:
    forward = _Forward(build, block)
    build.memory.is_for_a_layer = block.is_layer
    forward.prepare_weights()
    routes = [*map(forward.add, block.fusions, block.clearances)]
    return [forward.views[name] for name in forward.layout.results], [route for route in routes if route is not None]
