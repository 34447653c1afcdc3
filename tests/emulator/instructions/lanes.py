"""Exchanges between the lanes of a warp."""

import numpy as np

from tests.emulator.errors import Fault
from tests.emulator.instructions.registry import decodes
from tests.emulator.values import ALL_LANES, LANE, as_list, reader, writer


def _members(operand):
    """A check that just the lanes that the member mask names are here."""
    read = reader(operand, "u32")

    def check(warp, lanes):
        if lanes is ALL_LANES and operand in (-1, 0xFFFFFFFF):
            return
        named = (read(warp.registers)[lanes][0] >> LANE & 1).astype(bool) & warp.alive
        if (named != lanes).any():
            raise Fault(f"lanes {np.flatnonzero(named != lanes).tolist()} differ from the member mask")

    return check


@decodes("bar.warp.sync")
def _sync_warp(instruction, _):
    return _members(instruction.operands[0])


@decodes("shfl.sync")
def _shuffle(instruction, _):
    mode = instruction.need("up", "down", "bfly", "idx")
    instruction.need("b32")
    results, *operands, mask = instruction.operands
    write, write_valid = map(writer, (*as_list(results), None)[:2])
    (read, read_step, read_limits), check = (reader(x, "s32") for x in operands), _members(mask)

    def choose(registers):
        step, limits = read_step(registers) & 31, read_limits(registers)
        segment = limits >> 8 & 31
        first = LANE & segment
        bound = first | limits & 31 & ~segment
        source = {"up": LANE - step, "down": LANE + step, "bfly": LANE ^ step, "idx": first | step & ~segment}[mode]
        valid = source >= bound if mode == "up" else source <= bound
        return np.where(valid, source, LANE), valid

    fixed = choose(None) if all(isinstance(x, int) for x in operands[1:]) else None

    def step(warp, lanes):
        check(warp, lanes)
        source, valid = fixed or choose(warp.registers)
        write(warp.registers, lanes, read(warp.registers)[source])
        write_valid(warp.registers, lanes, valid)

    return step


@decodes("vote.sync.any.pred", "vote.sync.all.pred", "vote.sync.ballot.b32")
def _vote(instruction, opcode):
    result, predicate, mask = instruction.operands
    write, read, check, mode = writer(result), reader(predicate, "pred"), _members(mask), opcode.split(".")[2]

    def step(warp, lanes):
        check(warp, lanes)
        votes = read(warp.registers)
        outcome = np.uint32(((votes & lanes) << LANE).sum()) if mode == "ballot" else getattr(votes[lanes], mode)()
        write(warp.registers, lanes, np.full(32, outcome))

    return step


@decodes("elect.sync")
def _elect(instruction, _):
    results, mask = instruction.operands
    (write_lane, write_elected), check = map(writer, results), _members(mask)

    def step(warp, lanes):
        check(warp, lanes)
        leader = lanes.argmax()
        write_lane(warp.registers, lanes, np.full(32, leader, np.uint32))
        write_elected(warp.registers, lanes, leader == LANE)

    return step
