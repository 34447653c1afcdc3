"""The state spaces. Each checks every access, and is indexed by the addresses that a kernel sees."""

import ctypes

import numpy as np

from tests.emulator.errors import Fault
from tests.emulator.values import POISON, filled

RANK_SHIFT = 24  # a shared address holds its CTA's rank from this bit up, as on the hardware
OFFSET_MASK = (1 << RANK_SHIFT) - 1
SHARED_START = 1024  # the system's own bytes come first
WINDOWS = {"global": 0, "param": 1 << 60, "shared": 2 << 60}  # where each space lies among generic addresses


def swizzled(addresses, span):
    """XORs the number of a 16-byte unit with that of its 128-byte row. `span` is 16 (none), 32, 64 or 128."""
    return addresses ^ (addresses >> 3 & span - 16)


class Space:
    """A subclass sets `data`, whose first byte has the address `origin`, and defines `check(low, end)`."""

    origin = 0

    def _units(self, addresses, size):
        """The memory as units of `size` bytes, and the indices of those at `addresses`."""
        if addresses.size:
            if np.count_nonzero(addresses & size - 1):
                raise Fault(f"a {size}-byte access is misaligned at {addresses[addresses % size != 0][0]:#x}")
            self.check_all(addresses, size)
        return self.data.view(f"V{size}"), (addresses - self.origin) // size

    def check_all(self, addresses, size):
        try:
            flat = addresses.ravel()
            self.check(flat.item(flat.argmin()), flat.item(flat.argmax()) + size)
        except Fault:
            # They may lie in several valid ranges.
            for address in np.unique(addresses).tolist():
                self.check(address, address + size)

    def read(self, addresses, dtype, count=1):
        """`count` consecutive values at each address, along a new last axis."""
        units, indices = self._units(addresses, dtype.itemsize * count)
        return units.take(indices).view(dtype).reshape(*addresses.shape, count)

    def write(self, addresses, values):
        units, indices = self._units(addresses, values.itemsize * values.shape[-1])
        units[indices] = np.ascontiguousarray(values).view(units.dtype)[..., 0]

    def store(self, addresses, values):
        """By the generic proxy. `write` is by the asynchronous one."""
        self.write(addresses, values)

    def fence_proxies(self):
        pass  # only shared memory keeps track


class Parameters(Space):
    def __init__(self, block):
        self.data = np.frombuffer(block + bytes(-len(block) % 64), np.uint8)

    def check(self, low, end):
        if low < 0 or end > self.data.size:
            raise Fault(f"parameter access out of bounds at {low:#x}")


class Global(Space):
    """This process's own memory, of which a kernel may touch the tensors that it was given."""

    origin = 4096
    data = np.frombuffer((ctypes.c_uint8 * 2**56).from_address(origin), np.uint8)

    def __init__(self, extents):
        self.extents = extents

    def check(self, low, end):
        if not any(start <= low and end <= stop for start, stop in self.extents):
            raise Fault(f"global access out of bounds: bytes {low:#x} to {end:#x} are in no tensor")


class Shared(Space):
    """A cluster's shared memory, as seen through the windows of the CTAs in `ctas`."""

    def __init__(self, ctas, data, unfenced):
        self.ctas, self.data = ctas, data
        self.unfenced = unfenced  # for each 16 bytes: written by a plain store, with no proxy fence since

    @classmethod
    def allocate(cls, ctas, count, size):
        data = np.zeros(count << RANK_SHIFT, np.uint8)  # the gaps are never touched, and so cost nothing
        data.view(np.uint16).reshape(count, -1)[:, : (SHARED_START + size + 1) // 2] = filled(POISON, np.uint16, 1)
        return cls(ctas, data, np.zeros(data.size // 16, bool))

    def window_of(self, cta):
        return Shared({cta.rank: cta}, self.data, self.unfenced)

    def check(self, low, end):
        cta = self.ctas.get(low >> RANK_SHIFT)
        if cta is None or low < cta.shared_start or end > cta.shared_end:
            raise Fault(f"shared access out of bounds: bytes {low:#x} to {end:#x}")
        if cta.running_warps == 0:
            raise Fault(f"access to the shared memory of {cta}, which has exited")

    def store(self, addresses, values):
        self.write(addresses, values)
        self.unfenced[addresses >> 4] = True

    def fence_proxies(self):
        for cta in self.ctas.values():
            self.unfenced[cta.shared_start >> 4 : (cta.shared_end >> 4) + 1] = False

    def start_reading(self, addresses, dtype, count=1):
        """For the asynchronous proxy: the values now, and a function that checks, at the end, that they stayed."""
        values = self.read(addresses, dtype, count)
        if (stale := self.unfenced[addresses >> 4]).any():
            raise Fault(f"shared byte {addresses[stale][0]:#x} was stored to with no fence.proxy.async since")

        def finish():
            if (changed := self.read(addresses, dtype, count) != values).any():
                raise Fault(
                    f"shared byte {addresses[changed.any(-1)][0]:#x} changed while asynchronous work was reading it"
                )

        return values, finish

    def start_writing(self, addresses, dtype, count=1):
        """The old values may go at any time from now on."""
        self.write(addresses, filled(POISON, dtype, (*addresses.shape, count)))
        self.unfenced[addresses >> 4] = False
