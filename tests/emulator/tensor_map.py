"""TMA's descriptor of a tensor and a box.

CUDA calls the format opaque, but the DSL's host code writes it itself. The fields here were found by comparing the
launch parameters of known tensors, and any other bit that is set is an error.
"""

import numpy as np

from tests.emulator.errors import Fault, Unsupported
from tests.emulator.memory import swizzled
from tests.emulator.values import TYPES, from_float, to_float

_ELEMENTS = {0: "b8", 2: "u32", 6: "f16", 7: "f32", 10: "bf16"}
_ALWAYS_SET = 1 << 65
_CACHE_HINTS = 0b11 << 81 | 1 << 85  # L2 promotion, and whether the tensor is large
SIZE = 64  # bytes that hold anything

# For each field and axis: its parts as (first bit, width, the value's first bit), and what the value exceeds them by
_FIELDS = {
    ("global_address", 0): ([(0, 64, 0)], 0),
    ("rank", 0): ([(68, 3, 0)], 1),
    ("elemtype", 0): ([(71, 4, 0)], 0),
    ("swizzle_mode", 0): ([(77, 2, 0)], 0),
    **{("global_stride", i): ([(96 + 32 * i, 32, 4), (224 + 4 * i, 4, 36)], 0) for i in range(4)},
    **{("global_dim", i): ([(256 + 32 * i, 32, 0)], 1) for i in range(5)},
    **{("box_dim", i): ([(440 + 8 * i, 8, 0)], 1) for i in range(5)},
}
_KNOWN = sum((1 << width) - 1 << start for parts, _ in _FIELDS.values() for start, width, _ in parts) | _CACHE_HINTS


def with_field(descriptor, field, axis, value):
    bits, (parts, excess) = int.from_bytes(descriptor, "little"), _FIELDS[field, axis]
    for start, width, shift in parts:
        bits ^= ((bits >> start ^ value - excess >> shift) & (1 << width) - 1) << start
    return bits.to_bytes(SIZE, "little")


class TensorMap:
    def __init__(self, descriptor):
        bits = int.from_bytes(descriptor, "little")

        def field(name, axis=0):
            parts, excess = _FIELDS[name, axis]
            return excess + sum((bits >> start & (1 << width) - 1) << shift for start, width, shift in parts)

        element, swizzle, axes = field("elemtype"), field("swizzle_mode"), range(field("rank"))
        if bits & ~_KNOWN != _ALWAYS_SET or element not in _ELEMENTS:
            raise Unsupported(f"a tensor map with element type {element} and the other bits {bits & ~_KNOWN:#x}")
        self.address, self.kind, self.span = field("global_address"), _ELEMENTS[element], 16 << swizzle
        self.dtype = TYPES[self.kind]
        self.sizes, self.box = ([field(name, axis) for axis in axes] for name in ("global_dim", "box_dim"))
        self.strides = [self.dtype.itemsize, *(field("global_stride", axis) for axis in axes[:-1])]
        row_bytes = self.box[0] * self.dtype.itemsize
        if self.address % 16 or row_bytes % 16:
            raise Fault("a tensor map's address and its box's rows must be multiples of 16 bytes")
        if swizzle and row_bytes != self.span:
            raise Unsupported(f"rows of {row_bytes} bytes under a swizzle of {self.span}")

    def add(self, old, new):
        if self.kind == "u32":
            return old + new
        if "f" not in self.kind:
            raise Unsupported(f"a reduction of .{self.kind}")
        return from_float(to_float(old, self.kind) + to_float(new, self.kind), self.kind)

    def in_global(self, corner):
        """The address of each of the box's elements, first axis fastest, and whether it is inside the tensor."""
        if len(corner) != len(self.box):
            raise Fault(f"{len(corner)} coordinates for a tensor map of rank {len(self.box)}")
        addresses, inside = np.array([self.address]), np.array([True])
        for first, count, size, stride in zip(corner, self.box, self.sizes, self.strides, strict=True):
            index = np.arange(first, first + count)[:, None]
            addresses, inside = (index * stride + addresses).ravel(), ((index >= 0) & (index < size) & inside).ravel()
        return addresses, inside

    def in_shared(self, start):
        if start % 128:
            raise Fault(f"a box at {start:#x} is not on a 128-byte boundary")
        return swizzled(start + np.arange(np.prod(self.box)) * self.dtype.itemsize, self.span)
