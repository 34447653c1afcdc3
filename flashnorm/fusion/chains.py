"""Runs a model's chain of fusions, on tensors that nothing has checked. What no kernel takes goes to PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flashnorm import reference, spec
from flashnorm.fusion import calls, hidden_width, nodes
from flashnorm.fusion.nodes import BranchEnd, BranchStart, all_nodes, is_name
from flashnorm.gemm.call import Layer, Mask
from flashnorm.rowwise.limits import obstacle_for_rows
from flashnorm.runtime.backend import autocast_dtype, choose_route, product_dtype, substitute
from flashnorm.runtime.descriptions import mapped
from flashnorm.runtime.groups import is_table_for
from flashnorm.runtime.plan import note_unfused, take_latest
from flashnorm.runtime.views import Shape

Outcome = tuple[Any, int]  # as `plan.take_latest` gives it, and the fusion's number in that plan

NO_UNITS = "the hidden layer has no units"
_ADAPTER_WIDTH = "the kernels take an adapter's dropout over a multiple of 8 channels"
_MISFIT = "its tensors have shapes or dtypes that no kernel takes, such as a residual that broadcasts"


def _is_like(y: Tensor | None, sizes: Sequence[Any], dtypes: Sequence[torch.dtype] | None, x: Tensor) -> bool:
    if y is None:
        return True
    return (dtypes is None or y.dtype in dtypes) and y.device == x.device and y.shape == tuple(sizes)


def _layer_fits(layer: Layer, width: Any, x: Tensor) -> bool:
    (weight, bias, down, up), dtypes = layer[:4], (product_dtype(x), torch.float32)
    own = dtypes[:1] if autocast_dtype(x) is None else dtypes
    if weight.dim() != 2 or not (
        _is_like(weight, (len(weight), width), own, x) and _is_like(bias, (len(weight),), own, x)
    ):
        return False
    return down is None or (
        _is_like(down, (len(down), width), dtypes, x) and _is_like(up, (len(weight), len(down)), dtypes, x)
    )


def _tables_fit(sizes: Sequence[Any], x: Tensor, *tables: Tensor | None) -> bool:
    return all([y is None or (is_table_for(y.shape, sizes) and y.device == x.device) for y in tables])


def norm_fits(norm: spec.Norm, sizes: Sequence[Any], x: Tensor) -> bool:
    """For an input of these sizes, on x's device."""
    are_vectors = _is_like(norm.weight, sizes[-1:], None, x) and _is_like(norm.bias, sizes[-1:], None, x)
    return are_vectors and _tables_fit(sizes, x, norm.scale, norm.shift)


def _shapes_if_fit(fusions: Sequence[Any], x: Tensor) -> dict[str, Shape] | None:
    shapes: dict[str, Shape] = {}
    dtype = product_dtype(x)
    pre_norms = [fusion.norm for fusion in fusions if isinstance(fusion, BranchStart)]

    def shape(y: Any) -> Shape:
        return shapes[y] if is_name(y) else Shape.like(y)

    for node in all_nodes(fusions):
        sizes, own = shape(node.parts[0] if isinstance(node, nodes.Join) else node.x)[:2]
        if not sizes or own not in (dtype, torch.float32):
            return None
        if isinstance(node, nodes.Linear):
            fits = _layer_fits(node.layer, sizes[-1], x)
            sizes, own = (*sizes[:-1], *node.layer.weight.shape[:1]), dtype
        elif isinstance(node, nodes.Norm):
            fits, own = norm_fits(node.norm, sizes, x), dtype if any([node is y for y in pre_norms]) else own
        elif isinstance(node, nodes.Add):
            if not isinstance(node.residual, (str, Tensor)):
                return None
            residual = shape(node.residual)
            fits, own = residual.sizes == sizes and residual.dtype in (dtype, torch.float32), residual.dtype
            fits = fits and (isinstance(node.residual, str) or node.residual.device == x.device)
        elif isinstance(node, nodes.Gate):
            fits = _tables_fit(sizes, x, node.table)
        else:
            fits = not isinstance(node, nodes.Activation) or node.factor is None or shape(node.factor).sizes == sizes
        if not fits:
            return None
        shapes[node.result] = Shape(sizes, own)
    return shapes


def _obstacle(fusions: Sequence[Any], shapes: dict[str, Shape], x: Tensor) -> str | None:
    hidden = [node.result for node in all_nodes(fusions) if isinstance(node, nodes.Activation)]
    for node in all_nodes(fusions):
        width = shapes[node.result].sizes[-1]
        if isinstance(node, nodes.Activation) and width == 0:
            return NO_UNITS
        if isinstance(node, nodes.Linear) and node.layer.lora_mask is not None:
            depth = node.layer.weight.shape[1]
            is_hidden = is_name(node.x) and node.x in hidden
            if (depth + (hidden_width.spare_units(x, depth) if is_hidden else 0)) % 8 != 0:
                return _ADAPTER_WIDTH
        if isinstance(node, (nodes.Norm, nodes.Gate)):
            norm, table = (node.norm, None) if isinstance(node, nodes.Norm) else (None, node.table)
            if (reason := obstacle_for_rows(x, width, norm, table)) is not None:
                return reason
    return obstacle_for_rows(x, 8)


def run_fused(fusions: Sequence[Any], outputs: Sequence[Any]) -> list[Tensor] | None:
    """None if the kernels do not serve it. The backend has then decided that the call may go on."""
    x = all_nodes(fusions[:1])[0].x
    if (shapes := _shapes_if_fit(fusions, x)) is None:
        note_unfused("pytorch" if x.is_cuda else "reference", _MISFIT)
        return None
    if choose_route(x, lambda: _obstacle(fusions, shapes, x), dtype := product_dtype(x)) != "fused":
        return None
    read = [node.x for node in all_nodes(fusions) if not isinstance(node, nodes.Join)]
    own = [y for y in outputs if is_name(y) or any([y is other for other in read])]
    results = calls.execute(fusions, own, x, dtype)
    return [results.pop(0) if any([y is other for other in own]) else y for y in outputs]


def _dropped(x: Tensor, mask: Mask | None, known: dict[int, Tensor]) -> Tensor:
    """`known` has what the fusion's masks have left so far."""
    if mask is not None and mask.head not in known:
        known[mask.head] = reference.dropout(x, mask.dropout.rate, head=mask.head)
    return x if mask is None else known[mask.head]


def _linear(x: Tensor, layer: Layer, dropped: dict[int, Tensor]) -> Tensor:
    out = F.linear(x, layer.weight, layer.bias)
    if layer.lora_a is None:
        return out
    low_rank = F.linear(_dropped(x, layer.lora_mask, dropped), layer.lora_a.to(out.dtype)) * layer.lora_scale
    return out + F.linear(low_rank, layer.lora_b.to(out.dtype))


def _plain_norm(x: Tensor, norm: spec.Norm) -> Tensor:
    normalised: Tensor = (substitute.value or reference).normalise(x, norm)
    return normalised


def normalise(x: Tensor, norm: spec.Norm, dtype: torch.dtype | None = None) -> Tensor:
    """A kernel gives its result in `dtype`, if there is one."""
    fits = norm_fits(norm, x.shape, x)
    if not fits or choose_route(x, lambda: obstacle_for_rows(x, x.shape[-1], norm), product_dtype(x)) != "fused":
        return _plain_norm(x, norm)
    return calls.normalise_rows(x, norm, dtype)


def _by_pytorch(fusion: Any, node: Any, value: Callable[[Any], Tensor], dropped: dict[int, Tensor]) -> Tensor:
    if isinstance(node, nodes.Join):
        return torch.cat([*map(value, node.parts)], 1)
    x = value(node.x)
    if isinstance(node, nodes.Linear):
        return _linear(x, node.layer, dropped)
    if isinstance(node, nodes.Dropout):
        return _dropped(x, node.mask, dropped)
    if isinstance(node, nodes.Norm):
        if isinstance(fusion, BranchEnd) and fusion.add and isinstance(residual := value(fusion.add.residual), Tensor):
            x = x.to(torch.promote_types(x.dtype, residual.dtype))
        return _plain_norm(x, node.norm)
    if isinstance(node, nodes.Add):
        residual, table = value(node.residual), fusion.gate and fusion.gate.table
        if isinstance(residual, Tensor):
            return reference.plus_residual(x, residual, table)
        return (x if table is None else table * x) + residual
    if isinstance(node, nodes.Gate):
        return x  # the sum applies it
    activated = reference.ACTIVATIONS[node.name](x)
    return _dropped(activated if node.factor is None else activated * value(node.factor), node.mask, dropped)


def run_plain(fusions: Sequence[Any], outputs: Sequence[Any], values: dict[str, Tensor] | None = None) -> list[Tensor]:
    """`values` has what is known already, and gets the rest."""
    known = {} if values is None else values

    def value(x: Any) -> Tensor:
        return known[x] if is_name(x) else x

    for fusion in fusions:
        dropped: dict[int, Tensor] = {}
        for node in nodes.nodes_of(fusion):
            if node.result not in known:
                known[node.result] = _by_pytorch(fusion, node, value, dropped)
    return [*map(value, outputs)]


def _run_apart(fusion: Any, values: dict[str, Any]) -> Outcome | None:
    """Its GEMM may still be fused, without an activation. `values` has what it reads, and gets its results."""
    gemm, outcome = mapped(fusion, lambda x: values.get(x, x) if is_name(x) else x), None
    if not isinstance(gemm, nodes.Join):
        if isinstance(gemm, BranchStart):
            gemm = gemm._replace(activation=None)
            last = [*gemm.linears]
        else:
            last = nodes.nodes_of(gemm)[-1:] + [gemm.add] * bool(
                gemm.add and gemm.norm and not gemm.residual_after_norm
            )
        names = [node.result for node in last]
        found, (outcome,) = run([gemm], names)
        values |= dict.fromkeys([node.result for node in nodes.nodes_of(gemm)]) | dict(zip(names, found, strict=True))
    run_plain([fusion], [], values)
    return outcome


def run(fusions: Sequence[Any], outputs: Sequence[Any]) -> tuple[list[Tensor], list[Any]]:
    """`outputs` are as `calls.execute` takes them. Also returns each fusion's `Outcome`."""
    take_latest()
    results, plan = run_fused(fusions, outputs), take_latest()
    outcomes: list[Any] = [(plan, i) for i in range(len(fusions))]
    if results is not None:
        return results, outcomes
    values: dict[str, Tensor] = {}
    if len(fusions) > 1 and plan is not None and plan.route.name != "reference":  # type: ignore[union-attr]
        outcomes = [_run_apart(fusion, values) for fusion in fusions]
    return run_plain(fusions, outputs, values), outcomes
