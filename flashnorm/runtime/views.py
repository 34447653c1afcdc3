"""Tensors as a plan sees them: everything but their values and their addresses."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch

ALIGNMENT = 16  # bytes; the most that any kernel asks for
PADDING = 256  # bytes, on whose multiples the tensors that share a buffer start
LAZY = -1  # the misalignment of a tensor whose memory does not hold its values, such as a lazily negated view


def misalignment_of(x: torch.Tensor) -> int:
    """A lazy zero has no address."""
    address = x.data_ptr()
    return address % ALIGNMENT if address and not x.is_neg() else LAZY


class Shape(NamedTuple):
    """A tensor to be allocated. While a graph is traced, its sizes may be symbolic."""

    sizes: tuple[int, ...]
    dtype: torch.dtype
    broadcast: bool = False  # its strides are 0, so it takes no memory
    transposed: bool = False  # a matrix that is stored column by column

    @classmethod
    def like(cls, x: Any) -> Self:
        """`x` is a tensor or a view."""
        return cls(tuple(x.shape), x.dtype)

    @property
    def strides(self) -> tuple[int, ...]:
        if self.transposed:
            return contiguous_strides(self.sizes[::-1])[::-1]
        return (0,) * len(self.sizes) if self.broadcast else contiguous_strides(self.sizes)

    @property
    def nbytes(self) -> int:
        return math.prod(self.sizes) * self.dtype.itemsize


def contiguous_strides(sizes: tuple[int, ...]) -> tuple[int, ...]:
    strides = [1] * len(sizes)
    for axis in range(len(sizes) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * max(sizes[axis], 1)
    return tuple(strides)


@dataclass(slots=True, unsafe_hash=True)
class View:
    """Part of a program's buffer. Its methods mean what a tensor's do."""

    buffer: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    misalignment: int = 0  # of the buffer's address, or LAZY
    offset: int = 0  # bytes

    def dim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return math.prod(self.shape)

    def stride(self, axis: int) -> int:
        return self.strides[axis]

    def as_strided(self, shape: tuple[int, ...], strides: tuple[int, ...], skipped: int = 0) -> "View":
        offset = self.offset + skipped * self.dtype.itemsize
        return View(self.buffer, self.dtype, shape, strides, self.misalignment, offset)

    def permute(self, *axes: int) -> "View":
        return self.as_strided(tuple([self.shape[i] for i in axes]), tuple([self.strides[i] for i in axes]))

    @property
    def T(self) -> "View":
        return self.permute(1, 0)

    def narrow(self, axis: int, start: int, length: int) -> "View":
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        return self.as_strided(shape, self.strides, start * self.strides[axis])

    def unbind(self) -> list["View"]:
        return [self.as_strided(self.shape[1:], self.strides[1:], i * self.strides[0]) for i in range(self.shape[0])]

    def unsqueeze(self, axis: int) -> "View":
        shape, strides = self.shape, self.strides
        return self.as_strided(
            (*shape[:axis], 1, *shape[axis:]), (*strides[:axis], shape[axis] * strides[axis], *strides[axis:])
        )

    def has_strides(self, strides: tuple[int, ...]) -> bool:
        """Where they count."""
        steps = zip(self.shape, self.strides, strides, strict=True)
        return self.numel() == 0 or all([size == 1 or own == expected for size, own, expected in steps])

    def is_contiguous(self) -> bool:
        return self.strides == (strides := contiguous_strides(self.shape)) or self.has_strides(strides)

    def view(self, *shape: int) -> "View":
        assert self.is_contiguous() and math.prod(shape) == self.numel()
        return self.as_strided(shape, contiguous_strides(shape))

    def as_matrix(self) -> "View | None":
        """With all dimensions but the last merged, or None if their strides do not allow that."""
        if self.numel() == 0:
            return self.view(math.prod(self.shape[:-1]), self.shape[-1])
        rows, stride = 1, self.shape[-1]
        for size, step in zip(self.shape[-2::-1], self.strides[-2::-1], strict=True):
            if size > 1 and rows == 1:
                stride = step
            elif size > 1 and step != rows * stride:
                return None
            rows *= size
        return self.as_strided((rows, self.shape[-1]), (stride, self.strides[-1]))

    def has_aligned_rows(self, unit: int) -> bool:
        """Whether its rows are unbroken, and start on multiples of `unit` bytes."""
        if self.misalignment == LAZY or (self.strides[-1] != 1 and self.shape[-1] != 1):
            return False
        steps = [stride * self.dtype.itemsize for stride in self.strides[:-1]]
        return math.gcd(unit, self.misalignment + self.offset, *steps) == unit

    def carved(self, offset: int, shape: Shape) -> "View":
        """A tensor that starts `offset` bytes into this one's memory."""
        return View(self.buffer, shape.dtype, shape.sizes, shape.strides, self.misalignment, self.offset + offset)


class Aligned(NamedTuple):
    """A view as a kernel's argument, with what the kernel may assume about it."""

    view: View
    unit: int  # bytes, on whose multiples its rows start
    fixed_width: bool  # whether the kernel is compiled for the last size


def packed_offsets(shapes: Mapping[str, Shape]) -> tuple[dict[str, int], int]:
    """Where each tensor starts if they share a buffer, and that buffer's size, in bytes."""
    offsets, size = {}, 0
    for name, shape in shapes.items():
        offsets[name], size = size, size + padded(shape.nbytes)
    return offsets, size


def padded(size: int) -> int:
    return (size + (PADDING - 1)) // PADDING * PADDING


def size_by_sign(excess: Any, unless_positive: Any, if_positive: Any) -> Any:
    """As a formula, so that a traced graph serves both cases with no guard."""
    is_positive = torch.sym_min(torch.sym_max(excess, 0), 1)
    return unless_positive * (1 - is_positive) + if_positive * is_positive
