"""DTensors. A call that is independent along a sharded dimension runs on each rank's shard, by any route.

Placements, their changes and their gradients are DTensor's own. A plain tensor among DTensors counts as replicated.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from flashnorm.runtime.operator import PLAIN_TYPES
from flashnorm.runtime.views import contiguous_strides
from flashnorm.spec import Norm, Rope

Axis = int | str  # of the call: a dimension of its first tensor, or a name for one that only the weights have
Dimensions = Mapping[Axis, int]  # where a tensor has each axis


def mesh_of(tensors: Iterable[Tensor | None], *steps: Norm | Rope | None) -> Any:
    """None unless there is a DTensor among the tensors, or in the norms and rotations."""
    found = list(tensors)
    for step in steps:
        if step is not None:
            found += (
                (step.weight, step.bias, step.scale, step.shift) if isinstance(step, Norm) else (step.cos, step.sin)
            )
    for x in found:
        if x is not None and type(x) not in PLAIN_TYPES and hasattr(x, "device_mesh"):
            return x.device_mesh
    return None


def with_whole_tensors(rope: Rope) -> Rope:
    """A position may pick any row of the tables."""
    fields: list[Any] = [rope.cos, rope.sin, rope.positions]
    cos, sin, positions = [x.full_tensor() if hasattr(x, "device_mesh") else x for x in fields]
    return rope.with_tables(cos, sin, positions)


def distributed(x: Any, mesh: Any) -> Any:
    from torch.distributed.tensor import DTensor, Replicate  # noqa: PLC0415

    if x is None or isinstance(x, DTensor):
        return x
    return DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim, run_check=False)


def sharded_dimensions(x: Tensor, mesh: Any) -> list[int | None]:
    """For each dimension of the mesh."""
    from torch.distributed.tensor import Shard  # noqa: PLC0415

    return [place.dim if type(place) is Shard else None for place in distributed(x, mesh).placements]


class Shards:
    """`axes` has, for each dimension of the mesh, the axis that it divides, or None if all ranks do the same work."""

    def __init__(self, mesh: Any, axes: Sequence[Axis | None]) -> None:
        self.mesh, self.axes = mesh, axes

    def ranks_along(self, axis: Axis) -> int:
        count = 1
        for index, own in enumerate(self.axes):
            count *= self.mesh.size(index) if own == axis else 1
        return count

    def _placements(self, dimensions: Dimensions, *, of_gradient: bool = False) -> tuple[Any, ...]:
        from torch.distributed.tensor import Partial, Replicate, Shard  # noqa: PLC0415

        def placement(axis: Axis | None) -> Any:
            if axis is not None and axis in dimensions:
                return Shard(dimensions[axis])
            return Partial() if of_gradient and axis is not None else Replicate()

        return tuple([placement(axis) for axis in self.axes])

    def arranged(self, x: Tensor, dimensions: Dimensions) -> Any:
        whole, placements = distributed(x, self.mesh), self._placements(dimensions)
        return whole if whole.placements == placements else whole.redistribute(self.mesh, placements)

    def local(self, x: Tensor | None, dimensions: Dimensions) -> Any:
        if x is None:
            return None
        return self.arranged(x, dimensions).to_local(grad_placements=self._placements(dimensions, of_gradient=True))

    def norm(self, norm: Norm | None, heads: Axis | None = None) -> Norm | None:
        """Parameters of [H, D] follow the axis `heads`."""
        if norm is None:
            return None
        weight, bias = [
            self.local(x, {heads: 0} if x is not None and x.dim() == 2 and heads is not None else {})
            for x in (norm.weight, norm.bias)
        ]
        return norm.with_tensors(weight, bias, self.table(norm.scale), self.table(norm.shift))

    def table(self, x: Tensor | None) -> Any:
        """A scale, a shift or a gate follows the activations' leading dimensions."""
        return None if x is None else self.local(x, {dim: dim for dim in range(x.dim() - 1) if x.shape[dim] != 1})

    def rope(self, rope: Rope | None, rank: int) -> Rope | None:
        """For activations with `rank` dimensions."""
        if rope is None:
            return None
        dimensions: Dimensions = {0: 0, 1: 1} if rope.cos.dim() == 3 else {rank - 3: 0}
        cos, sin = [self.local(table, dimensions) for table in rope.tables()]
        return replace(rope, cos=cos, sin=sin)

    def whole(self, local: Tensor, dimensions: Dimensions, shape: Sequence[int]) -> Tensor:
        from torch.distributed.tensor import DTensor  # noqa: PLC0415

        sizes, placements = torch.Size(shape), self._placements(dimensions)
        return DTensor.from_local(
            local.contiguous(), self.mesh, placements, run_check=False, shape=sizes, stride=contiguous_strides(sizes)
        )


def own_dimensions(x: Tensor) -> Dimensions:
    """Of a tensor that is laid out as the call's first."""
    return {dimension: dimension for dimension in range(x.dim())}
