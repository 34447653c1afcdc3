"""Blackwell's tensor memory: allocation, loads and stores."""

import functools

import numpy as np

from tests.emulator.errors import Fault, Unsupported
from tests.emulator.instructions.access import locator
from tests.emulator.instructions.registry import decodes
from tests.emulator.values import LANE, POISON, address_reader, as_list, filled, reader, uniform
from tests.emulator.warp import Groups

LANES, COLUMNS = 128, 512


class TensorMemory:
    """A place is a pair of index arrays, lanes and columns."""

    def __init__(self):
        self.allocations, self.may_allocate = {}, True  # first column -> count

    @functools.cached_property
    def cells(self):
        return filled(POISON, np.uint32, (LANES, COLUMNS))

    @functools.cached_property
    def unfinished(self):
        """How many MMAs that were issued have yet to write each cell."""
        return np.zeros((LANES, COLUMNS), np.int16)

    def room_for(self, count):
        taken = {column for first, size in self.allocations.items() for column in range(first, first + size)}
        return next(
            (first for first in range(0, COLUMNS, count) if taken.isdisjoint(range(first, first + count))), None
        )

    def place(self, address, lanes, columns):
        lanes, columns = lanes + (address >> 16), columns + (address & 0xFFFF)
        low, high = columns.min(), columns.max()
        if lanes.max() >= LANES or not any(at <= low and high < at + size for at, size in self.allocations.items()):
            raise Fault(f"tensor memory access out of bounds: to lane {lanes.max()}, columns {low} to {high}")
        return lanes, columns

    def require_settled(self, place):
        if self.unfinished[place].any():
            raise Fault(f"an unfinished MMA writes tensor memory among columns {place[1].min()} to {place[1].max()}")

    def require_freed(self, cta):
        if self.allocations:
            raise Fault(f"{cta} exits with tensor memory still allocated")


def cta_group(instruction):
    return int(instruction.need("cta_group::1", "cta_group::2")[-1])


@decodes("tcgen05.alloc")
def _allocate(instruction, _):
    """The CTAs of a pair each allocate for themselves, and get the same columns by asking for the same."""
    cta_group(instruction)
    instruction.ignore("sync", "aligned", "b32")
    locate, read = (
        locator(instruction.take("shared::cta"), instruction.operands[0]),
        reader(instruction.operands[1], "u32"),
    )

    def step(warp, lanes):
        warp.require_converged(lanes)
        memory, count = warp.cta.tensor_memory, uniform(read(warp.registers), "the number of columns")
        if count not in (32, 64, 128, 256, 512) or not memory.may_allocate:
            raise Fault(f"cannot allocate {count} columns" + ("" if memory.may_allocate else " without the permit"))
        if (first := memory.room_for(count)) is None:
            raise Unsupported("an allocation that must wait for columns to be freed")
        memory.allocations[first] = count
        memory.cells[:, first : first + count] = filled(POISON, np.uint32, 1)
        space, addresses = locate(warp, lanes)
        space.store(addresses[:1], np.array([[first]], np.uint32))

    return step


@decodes("tcgen05.dealloc", "tcgen05.relinquish_alloc_permit")
def _give_up(instruction, _):
    cta_group(instruction)
    instruction.ignore("sync", "aligned", "b32")
    reads = [reader(x, "u32") for x in instruction.operands]

    def step(warp, lanes):
        warp.require_converged(lanes)
        memory = warp.cta.tensor_memory
        if not reads:
            memory.may_allocate = False
            return
        first, count = (uniform(read(warp.registers), "what to free") for read in reads)
        if memory.allocations.pop(first, None) != count:
            raise Fault(f"{count} columns at {first:#x} are no allocation")
        memory.require_settled((np.arange(LANES)[:, None], np.arange(first, first + count)))

    return step


# For one repeat of each shape: its width in columns, and each register's lane and column in each thread.
_SHAPES = {
    "32x32b": (1, [(LANE, 0 * LANE)]),
    "16x128b": (4, [(LANE // 4 + 8 * half, LANE % 4) for half in (0, 1)]),
    "16x256b": (8, [(LANE // 4 + 8 * half, LANE % 4 * 2 + i) for half in (0, 1) for i in (0, 1)]),
}


def _placer(instruction, address):
    """A function from a warp to its place, as [register, thread]."""
    width, fragment = _SHAPES[instruction.need(*_SHAPES)]
    repeats = int(instruction.need(*(f"x{1 << power}" for power in range(8)))[1:])
    instruction.need("b32")
    rows = np.array([lane for _ in range(repeats) for lane, _ in fragment])
    columns = np.array([column + width * repeat for repeat in range(repeats) for _, column in fragment])
    read = address_reader(address)

    def place_of(warp, lanes):
        warp.require_converged(lanes)
        place = warp.cta.tensor_memory.place(uniform(read(warp.registers), "the address"), rows, columns)
        if (place[0] // 32 != warp.index % 4).any():
            raise Fault(f"this warp cannot reach lanes {place[0].min()} to {place[0].max()} of tensor memory")
        warp.cta.tensor_memory.require_settled(place)
        return place

    return place_of


class _Loads(list):
    """A load reads memory as late as it may: when one of its registers is first used, or at a wait."""


class _Stores(Groups):
    pass


@decodes("tcgen05.ld.sync.aligned")
def _load(instruction, _):
    results, address = instruction.operands
    place_of, keys = _placer(instruction, address), [x.key for x in as_list(results)]

    def step(warp, lanes):
        memory, place = warp.cta.tensor_memory, place_of(warp, lanes)
        loads = warp.state(_Loads)

        @functools.cache
        def values():
            loads.remove(values)
            memory.require_settled(place)
            return memory.cells[place]

        loads.append(values)
        for index, key in enumerate(keys):
            warp.registers.pop(key, None)
            warp.registers.late[key] = lambda index=index: values()[index]

    return step


@decodes("tcgen05.st.sync.aligned")
def _store(instruction, _):
    address, sources = instruction.operands
    place_of, reads = _placer(instruction, address), [reader(x, "b32") for x in as_list(sources)]

    def step(warp, lanes):
        values = np.array([read(warp.registers) for read in reads])
        memory, place = warp.cta.tensor_memory, place_of(warp, lanes)
        memory.cells[place] = filled(POISON, np.uint32, 1)

        def complete():
            memory.require_settled(place)
            memory.cells[place] = values

        warp.state(_Stores).open.append(warp.later(complete))

    return step


@decodes("tcgen05.wait::ld.sync.aligned", "tcgen05.wait::st.sync.aligned")
def _wait(instruction, opcode):
    def step(warp, lanes):
        warp.require_converged(lanes)
        if "::st" in opcode:
            warp.state(_Stores).commit()
            return Groups.wait([warp.state(_Stores)], 0)
        for load in list(warp.state(_Loads)):
            load()
        return None

    return step
