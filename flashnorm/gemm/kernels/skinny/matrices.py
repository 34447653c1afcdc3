"""Matrices in global memory, of which a CTA picks one at run time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass import Boolean, Int32, Int64, cute

from flashnorm.device import ptx
from flashnorm.device.vectors import Vector


def picked(values: Sequence[Any], number: Int32 | int, dtype: ptx.DType) -> Any:
    if isinstance(number, int):
        return dtype(values[number])
    found = dtype(values[0])
    for i, value in enumerate(values[1:], 1):
        found = ptx.select(number == i, value, found, dtype)
    return found


class Matrix(NamedTuple):
    start: Int64
    stride: Int64
    rows: Int32
    columns: Int32
    dtype: ptx.DType

    @staticmethod
    def of(tensors: Sequence[cute.Tensor | None], number: Int32 | int = 0) -> Any:
        """None if they are."""
        if tensors[0] is None:
            return None
        fields = zip(*[(x.iterator.toint(), x.stride[0], *x.shape) for x in tensors if x is not None], strict=True)
        kinds = Int64, Int64, Int32, Int32
        return Matrix(
            *[picked(x, number, kind) for x, kind in zip(fields, kinds, strict=True)], tensors[0].element_type
        )  # type: ignore[call-arg]

    def address(self, row: Int32 | int, column: Int32) -> Int64:
        return self.start + (Int64(row) * self.stride + Int64(column)) * (self.dtype.width // 8)

    def has(self, row: Int32 | int, column: Int32) -> Boolean:
        return (self.rows > row) & (column < self.columns)

    def load(self, row: Int32 | int, column: Int32, count: int = 8) -> Vector:
        """Zeros outside it. The kernel before may have written it, so it is not loaded as a constant."""
        return Vector.load(self.address(row, column), self.dtype, count, self.has(row, column), path="")


def rounded(vector: Vector, dtype: ptx.DType) -> list[Int32]:
    return vector.words if vector.dtype is dtype else ptx.pack_all(vector.values(), dtype)
