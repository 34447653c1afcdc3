"""A thread's run of up to eight neighbouring values in global memory, aligned to its size or to 16 bytes."""

from collections.abc import Sequence
from typing import NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, cute

from flashnorm.device import ptx


def address_of(tensor: cute.Tensor, *index: Int32 | int) -> Int64:
    offset = sum(Int64(i) * stride for i, stride in zip(index, tensor.stride, strict=True))
    return Int64(tensor.iterator.toint()) + offset * (tensor.element_type.width // 8)


class Vector(NamedTuple):
    """Kept as loaded, so that 16-bit values take half the registers until they are used."""

    words: list[Int32]
    dtype: ptx.DType
    length: int

    @classmethod
    def load(cls, address: Int64, dtype: ptx.DType, count: int, wanted: Boolean, path: str = ".nc") -> "Vector":
        """Zeros where not `wanted`."""
        size = count * dtype.width // 32
        if size == 0:
            return cls([ptx.load_half_or_zero(address, wanted)], dtype, count)
        loads = (ptx.load_or(0, address + 4 * first, wanted, Int32, min(size, 4), path) for first in range(0, size, 4))
        return cls([word for words in loads for word in words], dtype, count)

    @classmethod
    def rounded(cls, values: list[Float32], dtype: ptx.DType) -> "Vector":
        even = values + [Float32(0.0)] * (len(values) % 2)
        return cls([*map(ptx.bits_of, values)] if dtype is Float32 else ptx.pack_all(even, dtype), dtype, len(values))

    def values(self) -> list[Float32]:
        if self.dtype is Float32:
            return [ptx.float_of(word) for word in self.words]
        return [x for word in self.words for x in ptx.unpack(word, self.dtype)][: self.length]


def store(address: Int64, values: Sequence[Float32], dtype: ptx.DType, wanted: Boolean) -> None:
    if dtype is Float32:
        for first in range(0, len(values), 4):
            ptx.store("global", address + 4 * first, values[first : first + 4], wanted)
    elif len(values) == 1:
        ptx.store_half(address, ptx.pack(values[0], 0.0, dtype), wanted)
    else:
        ptx.store("global", address, ptx.pack_all(values, dtype), wanted)


def _pieces(tensor: cute.Tensor, count: int) -> tuple[int, range]:
    length = min(8 * tensor.iterator.alignment // tensor.element_type.width, count)
    return length, range(0, count, length)


def load_pieces(
    tensor: cute.Tensor, *index: Int32 | int, count: int = 8, wanted: Boolean | bool = True
) -> list[Float32]:
    """From `index` on, in a tensor from `Builder.in_pieces`. Past the row's end they are 0."""
    (length, firsts), start, dtype = _pieces(tensor, count), address_of(tensor, *index), tensor.element_type
    exist = [(index[-1] + first < tensor.shape[-1]) & wanted for first in firsts]
    loaded = [Vector.load(start + at * dtype.width // 8, dtype, length, x) for at, x in zip(firsts, exist, strict=True)]
    return [x for vector in loaded for x in vector.values()]


def store_pieces(tensor: cute.Tensor, *index: Int32, values: Sequence[Float32], wanted: Boolean | bool = True) -> None:
    (length, firsts), start, dtype = _pieces(tensor, len(values)), address_of(tensor, *index), tensor.element_type
    for first in firsts:
        exists = (index[-1] + first < tensor.shape[-1]) & wanted
        store(start + first * dtype.width // 8, values[first : first + length], dtype, exists)
