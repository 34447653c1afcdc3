"""The linear functions on DTensors.

Sharded rows, and column-parallel weights after a norm, run on each rank as they would on one. Otherwise a collective
comes between the norm and the layer. The layer is then PyTorch's, by its own sharding rules. So it is before
dropout, for which PyTorch gives shards different masks and replicas the same, whatever the ranks' seeds.
"""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch.nn.functional as F
from torch import Tensor

from flashnorm import reference
from flashnorm.functional.sharding import Axis, Shards, distributed, own_dimensions, sharded_dimensions
from flashnorm.fusion.chains import normalise
from flashnorm.gemm.call import Layer, with_width
from flashnorm.spec import Norm

_COLUMNS = "columns"


def row_axes(x: Tensor, mesh: Any) -> list[Axis | None]:
    return [None if axis == x.dim() - 1 else axis for axis in sharded_dimensions(x, mesh)]


def are_replicated(layers: Sequence[Layer], mesh: Any) -> bool:
    return all([split is None for layer in layers for split in sharded_dimensions(layer.weight, mesh)])


def _normalise(x: Tensor, norm: Norm, mesh: Any) -> Tensor:
    shards = Shards(mesh, row_axes(x, mesh))
    local = shards.local(x, own_dimensions(x))
    normalised = normalise(local, cast(Norm, shards.norm(norm)))
    return shards.whole(normalised, own_dimensions(x), x.shape)


def linear(x: Tensor, layer: Layer, mesh: Any) -> Tensor:
    """x is placed as PyTorch's ColwiseParallel and RowwiseParallel place it."""
    splits = sharded_dimensions(layer.weight, mesh)
    axes = [{None: own, 0: None, 1: x.dim() - 1}[split] for own, split in zip(row_axes(x, mesh), splits, strict=True)]
    x = Shards(mesh, axes).arranged(x, own_dimensions(x))
    return F.linear(x, distributed(layer.weight, mesh), distributed(layer.bias, mesh))


def dropout(x: Tensor, rate: float) -> Tensor:
    return F.dropout(x, rate) if rate else x


def local_layer(shards: Shards, layer: Layer) -> Layer:
    return Layer(shards.local(layer.weight, {_COLUMNS: 0}), shards.local(layer.bias, {_COLUMNS: 0}), fp8=layer.fp8)


def norm_linear(
    local: Callable[..., Sequence[Tensor]], mesh: Any, x: Tensor, layers: Sequence[Layer], norm: Norm
) -> Sequence[Tensor]:
    splits, rows = [sharded_dimensions(layer.weight, mesh) for layer in layers], row_axes(x, mesh)
    pairs = list(zip(rows, splits[0], strict=True))
    if any([other != splits[0] for other in splits]) or any(
        [split == 1 or (split == 0 and row is not None) for row, split in pairs]
    ):
        # One gather serves all the layers.
        kept = [row if all([own[i] is None for own in splits]) else None for i, row in enumerate(rows)]
        normalised = Shards(mesh, kept).arranged(_normalise(x, norm, mesh), own_dimensions(x))
        return [linear(normalised, layer, mesh) for layer in layers]
    shards = Shards(mesh, [row if split is None else _COLUMNS for row, split in pairs])
    outs = local(
        shards.local(x, own_dimensions(x)), [local_layer(shards, layer) for layer in layers], shards.norm(norm)
    )
    dimensions = {**own_dimensions(x), _COLUMNS: x.dim() - 1}
    return [
        shards.whole(out, dimensions, with_width(x, layer.weight.shape[0]))
        for out, layer in zip(outs, layers, strict=True)
    ]


def linear_norm(
    local: Callable[..., tuple[Tensor, Tensor | None]],
    mesh: Any,
    x: Tensor,
    layers: Sequence[Layer],
    residual: Tensor | None,
    norm: Norm,
    late: bool,
    return_prenorm: bool,
    gate: Tensor | None,
    rate: float,
) -> tuple[Tensor, Tensor | None]:
    """With one layer or two, as `linear._linear_norm`."""
    dimensions = own_dimensions(x)
    if are_replicated(layers, mesh) and rate == 0:
        shards = Shards(mesh, row_axes(x, mesh))
        arguments = [local_layer(shards, layer) for layer in layers], shards.local(residual, dimensions)
        out, h = local(
            shards.local(x, dimensions), *arguments, shards.norm(norm), late, return_prenorm, shards.table(gate), rate
        )
        out = shards.whole(out, dimensions, with_width(x, layers[-1].weight.shape[0]))
        return out, None if h is None else shards.whole(h, dimensions, with_width(x, layers[0].weight.shape[0]))
    h = linear(x, layers[0], mesh)
    # A residual that is sharded over tokens makes the collective a reduce-scatter, as in sequence parallelism.
    shards = Shards(mesh, row_axes(h if residual is None else residual, mesh))
    h, residual = shards.arranged(h, dimensions), None if residual is None else shards.arranged(residual, dimensions)
    h = h if late else reference.plus_residual(dropout(h, rate), residual, distributed(gate, mesh))
    out = _normalise(h, norm, mesh)
    out = dropout(out, rate) + residual if late and residual is not None else out
    return linear(out, layers[1], mesh) if len(layers) == 2 else out, h
