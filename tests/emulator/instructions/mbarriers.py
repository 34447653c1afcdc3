"""Barriers in shared memory, which count arrivals and bytes."""

import numpy as np

from tests.emulator.errors import Fault, Unsupported
from tests.emulator.instructions.access import locator
from tests.emulator.instructions.hints import ORDERS, SCOPES
from tests.emulator.instructions.registry import decodes
from tests.emulator.memory import OFFSET_MASK, RANK_SHIFT
from tests.emulator.values import POISON, TYPES, filled, reader, writer
from tests.emulator.warp import PAUSE, Wait

_LARGEST_COUNT = 2**20 - 1


class Mbarrier:
    def __init__(self, address, expected):
        if not 0 < expected <= _LARGEST_COUNT:
            raise Fault(f"an mbarrier cannot count {expected} arrivals")
        self.address, self.expected, self.pending, self.bytes, self.phase = address, expected, expected, 0, 0

    def __str__(self):
        place = f"mbarrier {self.address & OFFSET_MASK:#x} of rank {self.address >> RANK_SHIFT}"
        return (
            f"{place}, whose phase {self.phase} lacks {self.pending} of {self.expected} arrivals and {self.bytes} bytes"
        )

    def update(self, arrivals=0, expected_bytes=0):
        if arrivals > self.pending:
            raise Fault(f"{arrivals} arrivals are too many for {self}")
        self.pending -= arrivals
        self.bytes += expected_bytes
        if self.pending == 0 and self.bytes == 0:
            self.phase, self.pending = self.phase + 1, self.expected


def mbarrier_at(cluster, address):
    cluster.shared.check(address, address + 8)
    if address not in cluster.mbarriers:
        raise Fault(f"there is no initialised mbarrier at {address:#x}")
    return cluster.mbarriers[address]


def in_ranks(address, mask):
    """The same place in each CTA that a multicast mask names."""
    return [rank << RANK_SHIFT | address & OFFSET_MASK for rank in range(16) if mask >> rank & 1]


def _uses(instruction, address, number=1):
    """A function that lists (address, number) for each active lane."""
    instruction.ignore(*ORDERS, *SCOPES, "b64")
    locate = locator(instruction.take("shared", "shared::cta", "shared::cluster"), address)
    read = reader(number, "u32")

    def uses(warp, lanes):
        space, addresses = locate(warp, lanes)
        space.read(addresses, TYPES["b64"])  # for its checks
        return list(zip(addresses.tolist(), read(warp.registers)[lanes].tolist(), strict=True))

    return uses


@decodes("mbarrier.init")
def _initialise(instruction, _):
    uses = _uses(instruction, *instruction.operands)

    def step(warp, lanes):
        for address, count in uses(warp, lanes):
            warp.cluster.mbarriers[address] = Mbarrier(address, count)

    return step


@decodes("mbarrier.arrive", "mbarrier.expect_tx")
def _arrive(instruction, opcode):
    arrives = opcode.endswith("arrive")
    state, *operands = instruction.operands if arrives else [None, *instruction.operands]
    expects, write = not arrives or instruction.take("expect_tx"), writer(state)
    uses = _uses(instruction, *operands)

    def step(warp, lanes):
        for address, number in uses(warp, lanes):
            mbarrier_at(warp.cluster, address).update(*((int(arrives), number) if expects else (number, 0)))
        write(warp.registers, lanes, filled(POISON, np.uint64))  # only waits by parity are known
        return PAUSE

    return step


@decodes("mbarrier.try_wait", "mbarrier.test_wait")
def _wait(instruction, _):
    if not instruction.take("parity"):
        raise Unsupported("only waits by parity are known")
    result, address, parity = instruction.operands[:3]
    write, uses = writer(result), _uses(instruction, address, parity)

    def step(warp, lanes):
        wanted = uses(warp, lanes)
        if any(address >> RANK_SHIFT != warp.cta.rank or parity > 1 for address, parity in wanted):
            raise Fault("a wait takes an mbarrier of the same CTA, and a parity of 0 or 1")
        barriers = {use: mbarrier_at(warp.cluster, use[0]) for use in set(wanted)}
        unfinished = {use: barrier for use, barrier in barriers.items() if barrier.phase & 1 == use[1]}
        done = np.ones(32, bool)
        if unfinished and not warp.polls_again(wanted):
            done[lanes] = [use not in unfinished for use in wanted]
        write(warp.registers, lanes, done)
        if not unfinished or not done.all():
            return None
        waiting = [(barrier, parity) for (_, parity), barrier in unfinished.items()]

        def over():
            while waiting and waiting[-1][0].phase & 1 != waiting[-1][1]:
                waiting.pop()
            return not waiting

        return Wait(lambda: str(waiting[-1][0]), over)

    return step
