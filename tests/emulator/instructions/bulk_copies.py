"""Bulk copies of plain runs of bytes, stores to a peer, and how they and TMA's copies complete."""

import numpy as np

from tests.emulator.errors import Fault
from tests.emulator.instructions.access import reduction
from tests.emulator.instructions.mbarriers import mbarrier_at
from tests.emulator.instructions.registry import decodes
from tests.emulator.memory import RANK_SHIFT
from tests.emulator.values import TYPES, active, address_reader, as_list, reader
from tests.emulator.warp import PAUSE, Groups

_WORD = TYPES["b32"]
COMPLETES_BYTES = "mbarrier::complete_tx::bytes"


class _BulkReads(dict):
    """The groups of each lane, complete once their sources have been read."""


class _BulkWrites(dict):
    """The same groups, complete once their destinations have been written."""


def _bulk_groups(warp, lane):
    return [warp.state(kind).setdefault(lane, Groups()) for kind in (_BulkReads, _BulkWrites)]


def for_each_lane(readers, issue):
    """Each active lane issues a copy of its own. `issue` gets the operands as Python numbers."""

    def step(warp, lanes):
        values = [read(warp.registers) for read in readers]
        for lane in active(lanes):
            issue(warp, lane, *(int(value[lane]) for value in values))
        return PAUSE

    return step


def deliver(warp, addresses, dtype, fetch, barrier):
    """Writes `fetch()` to shared memory later, and counts its bytes at the mbarrier."""
    shared = warp.cluster.shared
    shared.start_writing(addresses, dtype)

    def complete():
        shared.write(addresses, fetch().reshape(-1, 1))
        mbarrier_at(warp.cluster, barrier).update(expected_bytes=-addresses.size * dtype.itemsize)

    warp.later(complete)


def store_in_group(warp, lane, sources, destinations, dtype, combine):
    """From the CTA's shared memory to global memory, as part of a bulk group."""
    values, finish_reading = warp.cta.shared.start_reading(sources, dtype)
    memory = warp.gpu.memory

    def write():
        memory.write(destinations, combine(memory.read(destinations, dtype), values) if combine else values)

    reads, writes = _bulk_groups(warp, lane)
    reads.open.append(warp.later(finish_reading))
    writes.open.append(warp.later(write, after=reads.open[-1]))


def direction(instruction):
    instruction.ignore("L2::cache_hint")
    spaces = ("global", "shared::cta", "shared::cluster")
    destination, source = instruction.need(*spaces), instruction.need(*spaces)
    instruction.need("bulk_group" if destination == "global" else COMPLETES_BYTES)
    return destination, source


def run_of(start, size, dtype):
    if start % 16 or size % 16:
        raise Fault(f"a bulk copy of {size} bytes at {start:#x} is not in units of 16")
    return np.arange(start, start + size, dtype.itemsize)


@decodes("cp.async.bulk", "cp.reduce.async.bulk")
def _bulk_copy(instruction, opcode):
    destination, source = direction(instruction)
    operands = instruction.operands
    readers = [address_reader(operands[0]), address_reader(operands[1]), reader(operands[2], "u32")]
    if destination == "global":
        kind = instruction.need(*TYPES) if "reduce" in opcode else "b32"
        combine, dtype = reduction(instruction, kind) if "reduce" in opcode else None, TYPES[kind]

        def store(warp, lane, to, start, size):
            store_in_group(warp, lane, run_of(start, size, dtype), run_of(to, size, dtype), dtype, combine)

        return for_each_lane(readers, store)

    def load(warp, lane, to, start, size, barrier):
        sources = run_of(start, size, _WORD)
        if to >> RANK_SHIFT != barrier >> RANK_SHIFT:
            raise Fault("the mbarrier must be in the destination's CTA")
        values, finish = warp.cta.shared.start_reading(sources, _WORD) if source != "global" else (None, None)

        def fetch():
            if finish is None:
                return warp.gpu.memory.read(sources, _WORD)
            finish()
            return values

        deliver(warp, run_of(to, size, _WORD), _WORD, fetch, barrier)

    return for_each_lane([*readers, address_reader(operands[3])], load)


@decodes("cp.async.bulk.commit_group")
def _commit_bulk(instruction, _):
    def step(warp, lanes):
        for lane in active(lanes):
            for groups in _bulk_groups(warp, lane):
                groups.commit()

    return step


@decodes("cp.async.bulk.wait_group")
def _wait_for_bulk(instruction, _):
    which, (newest,) = 0 if instruction.take("read") else 1, instruction.operands
    return lambda warp, lanes: Groups.wait([_bulk_groups(warp, lane)[which] for lane in active(lanes)], newest)


@decodes("st.async")
def _store_to_peer(instruction, _):
    instruction.need(COMPLETES_BYTES)
    instruction.ignore("weak", "shared::cluster", "v2", "v4")
    kind, (destination, sources, barrier) = instruction.need(*TYPES), instruction.operands

    def issue(warp, lane, to, barrier, *values):
        dtype = TYPES[kind]
        if to % (len(values) * dtype.itemsize) or to >> RANK_SHIFT != barrier >> RANK_SHIFT:
            raise Fault("the destination must be aligned, and in the mbarrier's CTA")
        deliver(warp, to + dtype.itemsize * np.arange(len(values)), dtype, lambda: np.array(values, dtype), barrier)

    values = [reader(x, kind) for x in as_list(sources)]
    return for_each_lane([address_reader(destination), address_reader(barrier), *values], issue)
