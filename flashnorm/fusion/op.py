"""A block as an operator, and its derivative."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from flashnorm.fusion import nodes
from flashnorm.fusion.backward import plan_backward
from flashnorm.fusion.block import Block, Input, Layout, input_names, kept_by
from flashnorm.fusion.forward import plan_forward
from flashnorm.fusion.gradients import GradientCall
from flashnorm.gemm.conversions import is_transposed
from flashnorm.reference import lengths_of
from flashnorm.runtime.autograd import Derivative, Keeping, Kept
from flashnorm.runtime.descriptions import Description, pack
from flashnorm.runtime.operator import Operator, take_over
from flashnorm.runtime.views import Shape, View


def _attention_flops(call: Any, tensors: Sequence[Tensor], with_keys: int, with_values: int) -> int:
    """Of so many products of each head size. As in PyTorch's count, masks save nothing, and sequences of unknown
    length are the longest."""
    (*_, heads, head_dim), sides = call.q.shape, (call.cu_seqlens_q, call.seqused_q, call.cu_seqlens_k, call.seqused_k)
    if not call.packed:
        pairs = call.q.shape[0] * call.q.shape[1] * call.k.shape[1]
    elif type(tensors[call.cu_seqlens_q.buffer]) is Tensor:
        lengths = [x and tensors[x.buffer] for x in sides]
        pairs = (lengths_of(*lengths[:2]).long() * lengths_of(*lengths[2:])).sum()
    else:
        pairs = call.max_seqlen_q * call.k.shape[0]
    return int(2 * pairs * heads * (with_keys * head_dim + with_values * call.v.shape[-1]))


def _flops(call: Block | GradientCall, tensors: Sequence[Tensor]) -> int:
    layout, active = (Layout(call), None) if isinstance(call, Block) else (Layout(call.block), call.active())
    given = (input_names(call), call.inputs) if isinstance(call, Block) else (call.names, call.kept)
    views, total = dict(zip(*given, strict=True)), 0
    for node in layout.nodes:
        if active is not None and node.result not in active:
            continue
        if isinstance(node, nodes.Attention):
            total += _attention_flops(layout.bound(node.call, views), tensors, *(1, 1) if active is None else (3, 2))
        elif isinstance(node, nodes.Linear):
            for name in filter(None, (node.layer.weight, node.layer.lora_a, node.layer.lora_b)):
                products = 1 if active is None else (name in active) + (node.x in active or name is node.layer.lora_b)
                total += int(2 * products * layout.rows(node.x) * layout.views[name].numel())
    return total


def _gradient_shapes(call: GradientCall) -> list[Shape]:
    return [call.block.inputs[int(name[1:])].gradient for name in call.computed()]


backward = Operator("block_backward", shapes=_gradient_shapes, planner=plan_backward, flops=_flops)


def _shapes(block: Block) -> list[Shape]:
    """A carried input takes no memory."""
    layout, inputs = Layout(block), input_names(block)
    return [layout.shapes[name]._replace(broadcast=name in inputs) for name in layout.results]


def _kept(block: Block) -> Kept:
    layout, names = Layout(block), input_names(block)
    return Kept([*map([*names, *layout.results].index, layout.kept)], len(block.outputs))


def _gradient_call(block: Block, kept: Sequence[Any], upstreams: Sequence[Any], wanted: Sequence[bool]) -> GradientCall:
    """A weight's gradient has the weight's layout."""
    layers = [node.layer for node in nodes.all_nodes(block.fusions) if isinstance(node, nodes.Linear)]
    weights = {name for layer in layers for name in (layer.weight, layer.lora_b)}
    roots = {node.x for node in block.fusions if isinstance(node, nodes.Slice)}
    inputs = [
        Input(
            Shape(x.shape, x.dtype, transposed=name in weights and is_transposed(x)), x.strides if name in roots else ()
        )
        for name, x in zip(input_names(block), block.inputs, strict=True)
    ]
    return GradientCall(
        block._replace(inputs=tuple(inputs)), tuple(Layout(block).kept), tuple(kept), tuple(upstreams), tuple(wanted)
    )


def _expected(block: Block, results: Sequence[View]) -> GradientCall:
    values = [*block.inputs, *results]
    kept, wanted = [values[i] for i in _kept(block).positions], [x.dtype.is_floating_point for x in block.inputs]
    return _gradient_call(block, kept, results[: len(block.outputs)], wanted)


def _kept_by_activations(block: Block) -> tuple[int, ...]:
    """Their places among what is kept."""
    layout = Layout(block)
    names = {name for node in layout.nodes if isinstance(node, nodes.Activation) for name in kept_by(node)}
    return tuple([i for i, name in enumerate(layout.kept) if name in names and name not in block.outputs])


def _arranged(
    keeping: Keeping, kept: int, given: tuple[bool, ...], wanted: tuple[bool, ...], owned: tuple[int, ...]
) -> tuple[Description, Any]:
    """The backward's description. And where each input's gradient is, among the upstream gradients followed by the
    backward's results, or None."""
    call = _gradient_call(keeping.call, [object()] * kept, [object() if x else None for x in given], wanted)
    places = call.passed_through() | {name: len(given) + i for i, name in enumerate(call.computed())}
    names = zip(input_names(keeping.call), wanted, strict=True)
    return pack(call._replace(owned=owned))[1], [places.get(name) if wants else None for name, wants in names]


def _gradients(keeping: Keeping, kept: list[Tensor], upstreams: Sequence[Any], wanted: tuple[bool, ...]) -> list[Any]:
    if "activations" not in keeping.memo:
        keeping.memo["activations"] = _kept_by_activations(keeping.call)
    owned = keeping.memo["activations"] if take_over(kept, keeping.memo["activations"]) else ()
    if (key := (tuple([x is not None for x in upstreams]), wanted, owned)) not in keeping.memo:
        description, places = _arranged(keeping, len(kept), *key)
        keeping.memo[key] = description, places, any([i is not None and i >= len(upstreams) for i in places])
    description, places, computes = keeping.memo[key]
    kept += [x for x in upstreams if x is not None]
    found = [*upstreams, *(backward.run(kept, description) if computes else ())]
    return [None if i is None else found[i] for i in places]


forward = Operator(
    "block",
    shapes=_shapes,
    planner=plan_forward,
    derivative=Derivative(_kept, _gradients, backward, _expected),
    flops=_flops,
)
