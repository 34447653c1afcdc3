"""cp.async: each thread's own copies from global to shared memory."""

import numpy as np

from tests.emulator.errors import Unsupported
from tests.emulator.instructions.access import CACHE_HINTS, locator
from tests.emulator.instructions.registry import decodes
from tests.emulator.values import TYPES, reader
from tests.emulator.warp import Groups

_WORD = TYPES["b32"]


class _ThreadCopies(Groups):
    """Kept for the warp: its lanes must commit and wait together."""


@decodes("cp.async")
def _thread_copy(instruction, _):
    instruction.ignore(*CACHE_HINTS)
    destination, source, size, *rest = instruction.operands
    locate_to = locator(instruction.need("shared", "shared::cta"), destination)
    locate_from = locator(instruction.need("global"), source)
    if rest and getattr(rest[0], "bits", 32) != 32:
        raise Unsupported("only a source size may follow the copy's size")
    read_size = reader(rest[0] if rest else size, "u32")

    def step(warp, lanes):
        (shared, to), (memory, sources) = locate_to(warp, lanes), locate_from(warp, lanes)
        sizes = read_size(warp.registers)[lanes]
        if ((sizes != 0) & (sizes != size)).any():
            raise Unsupported("a source size other than all or nothing")
        shared.start_writing(to, _WORD, size // 4)

        def complete():
            values = np.zeros((to.size, size // 4), _WORD)
            values[sizes > 0] = memory.read(sources[sizes > 0], _WORD, size // 4)
            shared.write(to, values)

        warp.state(_ThreadCopies).open.append(warp.later(complete))

    return step


@decodes("cp.async.commit_group", "cp.async.wait_group", "cp.async.wait_all")
def _thread_copy_groups(instruction, opcode):
    def step(warp, lanes):
        if lanes is not warp.alive and (lanes != warp.alive).any():
            raise Unsupported("cp.async groups of only some lanes")
        groups = warp.state(_ThreadCopies)
        if not opcode.endswith("wait_group"):
            groups.commit()
        return None if opcode.endswith("commit_group") else Groups.wait([groups], sum(instruction.operands))

    return step
