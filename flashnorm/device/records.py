"""Small values in shared memory: a schedule's state, one that would spill from a register, or rows' factors."""

from typing import Self

import cutlass
from cutlass import Float32, Int32, cute

from flashnorm.device import ptx
from flashnorm.device.control import Invariant
from flashnorm.device.tiles import lane_index


class SharedInt(Invariant):
    def __init__(self, address: Int32) -> None:
        self.address = address

    def read(self) -> Int32:
        return cute.arch.make_warp_uniform(ptx.load("shared", self.address, Int32, 1)[0])

    def write(self, value: Int32) -> None:
        cute.arch.sync_warp()
        ptx.store("shared", self.address, [value], wanted=lane_index() == 0)
        cute.arch.sync_warp()


class RegisterInt(Invariant):
    """The same, for a kernel that has registers to spare."""

    def __init__(self) -> None:
        self.register = cute.make_rmem_tensor(1, Int32)
        self.write(Int32(0))

    def read(self) -> Int32:
        return self.register[0]

    def write(self, value: Int32) -> None:
        self.register[0] = value

    def add(self, amount: Int32 | int) -> Int32:
        """Returns what it held."""
        before = self.read()
        self.write(before + amount)
        return before


class Record(Invariant):
    """A subclass annotates its fields. Each use of a field reads it anew."""

    def __init__(self, address: Int32) -> None:
        self.address = address

    @classmethod
    def size(cls) -> int:
        return 4 * len(cls.__annotations__)

    @classmethod
    def allocate(cls, smem: cutlass.memory.SmemAllocator, count: int = 1) -> Self:
        """The first of `count` in a row."""
        return cls(Int32(smem.allocate(cls.size() * count, byte_alignment=4).toint()))

    def nth(self, index: Int32) -> Self:
        return type(self)(self.address + index * self.size())

    def __getattr__(self, name: str) -> Int32:
        fields = list(type(self).__annotations__)
        if name not in fields:
            raise AttributeError(name)
        return SharedInt(self.address + 4 * fields.index(name)).read()

    def write(self, **values: Int32) -> None:
        for name, value in values.items():
            offset = 4 * list(type(self).__annotations__).index(name)
            ptx.store("shared", self.address + offset, [Int32(value)], wanted=lane_index() == 0)
        cute.arch.sync_warp()


class RowValues(Invariant):
    """An fp32 value for each of a tile's 128 rows, on its way from one warp to another."""

    _SIZE = 4 * 128

    def __init__(self, address: Int32) -> None:
        self.address = address

    @classmethod
    def allocate(cls, smem: cutlass.memory.SmemAllocator, count: int) -> "RowValues":
        """The first of `count` in a row."""
        return cls(Int32(smem.allocate(cls._SIZE * count, byte_alignment=8).toint()))

    def nth(self, index: Int32) -> "RowValues":
        return RowValues(self.address + index * self._SIZE)

    def _own(self, strip: Int32) -> Int32:
        return self.address + (strip * 8 + (lane_index() >> 2)) * 8

    def write(self, strip: Int32, values: list[Float32]) -> None:
        """Of the two rows that a lane holds."""
        ptx.store("shared", self._own(strip), values, wanted=(lane_index() & 3) == 0)

    def read(self, strip: Int32) -> list[Float32]:
        return ptx.load("shared", self._own(strip), Float32, 2)
