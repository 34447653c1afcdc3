"""Loads, stores and atomics. They take effect at once, in program order."""

import numpy as np

from tests.emulator.errors import Fault, Unsupported
from tests.emulator.instructions.hints import ORDERS, SCOPES
from tests.emulator.instructions.registry import decodes
from tests.emulator.memory import WINDOWS
from tests.emulator.values import (
    ALL_LANES,
    INTEGERS,
    TYPES,
    address_reader,
    as_list,
    from_float,
    reader,
    to_float,
    writer,
)
from tests.emulator.warp import PAUSE, Wait

SPACES = {
    "global": lambda warp: warp.gpu.memory,
    "param": lambda warp: warp.gpu.parameters,
    "shared": lambda warp: warp.cta.shared,
    "shared::cta": lambda warp: warp.cta.shared,
    "shared::cluster": lambda warp: warp.cluster.shared,
}
CACHE_HINTS = ("nc", "ca", "cg", "cs", "wb", "L1::no_allocate", "L1::evict_first", "L1::evict_last", "L2::128B")


def locator(space, operand):
    """A function from a warp and its lanes to a space and their addresses in it. No space means generic."""
    read = address_reader(operand)

    def locate(warp, lanes):
        addresses = read(warp.registers)
        addresses = addresses if lanes is ALL_LANES else addresses[lanes]
        if space is not None:
            return SPACES[space](warp), addresses
        for name, start in WINDOWS.items():
            if (addresses >> 60 == start >> 60).all():
                return SPACES["shared::cluster" if name == "shared" else name](warp), addresses - start
        raise Fault(f"{addresses[0]:#x} is no generic address")

    return locate


def _common(instruction, address):
    locate, strong = locator(instruction.take(*SPACES), address), instruction.take(*ORDERS) not in (None, "weak")
    instruction.ignore(*SCOPES, *CACHE_HINTS, "v2", "v4", "v8")
    return locate, strong, instruction.need(*TYPES)


def _spread(values, lanes):
    """From a row for each active lane to a column of all 32 for each register."""
    if lanes is ALL_LANES:
        return values.T.copy()
    columns = np.zeros((values.shape[1], 32), values.dtype)
    columns[:, lanes] = values.T
    return columns


@decodes("ld")
def _load(instruction, _):
    results, address = instruction.operands
    (locate, strong, kind), writes = _common(instruction, address), [writer(x) for x in as_list(results)]

    def step(warp, lanes):
        space, addresses = locate(warp, lanes)
        values = space.read(addresses, TYPES[kind], len(writes))
        for write, value in zip(writes, _spread(values, lanes), strict=True):
            write(warp.registers, lanes, value)
        if strong and warp.polls_again((addresses.tobytes(), values.tobytes())):
            return Wait(
                lambda: f"a change of the value {values[0, 0]} at {addresses[0]:#x}",
                lambda: not np.array_equal(space.read(addresses, TYPES[kind], len(writes)), values),
            )
        return None

    return step


@decodes("st")
def _store(instruction, _):
    address, sources = instruction.operands[:2]
    locate, strong, kind = _common(instruction, address)
    reads = [reader(x, kind) for x in as_list(sources)]

    def step(warp, lanes):
        space, addresses = locate(warp, lanes)
        space.store(addresses, np.array([read(warp.registers) for read in reads]).T[lanes])
        return PAUSE if strong else None

    return step


def reduction(instruction, kind):
    """The function that combines old and new bits."""
    instruction.ignore("noftz")
    if kind not in INTEGERS:
        instruction.need("add")
        return lambda old, new: from_float(to_float(old, kind) + to_float(new, kind), kind)
    functions = {"add": np.add, "min": np.minimum, "max": np.maximum, "and": np.bitwise_and, "or": np.bitwise_or}
    functions |= {"exch": lambda old, new: new, "inc": lambda old, limit: (old + 1) * (old < limit)}
    return functions[instruction.need(*functions)]


@decodes("atom", "red")
def _atomic(instruction, opcode):
    results, address, sources = instruction.operands[:3] if opcode == "atom" else [None, *instruction.operands[:2]]
    locate, _, kind = _common(instruction, address)
    combine, reads = reduction(instruction, kind), [reader(x, kind) for x in as_list(sources)]
    writes = [writer(x) for x in as_list(results)]
    deferred = opcode == "red" and instruction.take("async")

    def update(space, addresses, new):
        old = np.empty_like(new)
        # Lanes that share an address must take turns.
        alone = len(set(addresses.tolist())) == len(addresses)
        for turn in [slice(None)] if alone else [slice(i, i + 1) for i in range(len(addresses))]:
            old[turn] = space.read(addresses[turn], TYPES[kind], len(reads))
            space.store(addresses[turn], combine(old[turn], new[turn]))
        return old

    def step(warp, lanes):
        operands = *locate(warp, lanes), np.array([read(warp.registers) for read in reads]).T[lanes]
        if deferred:
            warp.later(lambda: update(*operands))
            return None
        old = update(*operands)
        for write, value in zip(writes, _spread(old, lanes), strict=False):
            write(warp.registers, lanes, value)
        return PAUSE

    return step


@decodes("atom.relaxed.gpu.global.cas.b32")
def _compare_and_swap(instruction, _):
    result, address, *sources = instruction.operands
    locate, write, reads = locator("global", address), writer(result), [reader(x, "b32") for x in sources]

    def step(warp, lanes):
        (space, addresses), (expected, new) = locate(warp, lanes), [x(warp.registers)[lanes, None] for x in reads]
        if len(addresses) > 1:
            raise Unsupported("only one lane may swap")
        old = space.read(addresses, TYPES["b32"], 1)
        space.store(addresses, np.where(old == expected, new, old))
        write(warp.registers, lanes, _spread(old, lanes)[0])
        return PAUSE

    return step


@decodes("ldmatrix.sync.aligned", "stmatrix.sync.aligned")
def _move_matrices(instruction, opcode):
    """Lane 8m + r gives the address of matrix m's row r. Lane l holds elements 2(l % 4) and the next of row l // 4."""
    loading = opcode.startswith("ld")
    operands, address = instruction.operands if loading else instruction.operands[::-1]
    count, transposed = int(instruction.need("x1", "x2", "x4")[1]), instruction.take("trans")
    if not (instruction.take("m8n8") and instruction.take("b16")):
        raise Unsupported("only .m8n8.b16 is known")
    locate = locator(instruction.take("shared", "shared::cta"), address)
    accessors = [writer(x) if loading else reader(x, "b32") for x in as_list(operands)]

    def oriented(halves):
        matrices = halves.reshape(count, 8, 8)
        return matrices.transpose(0, 2, 1).copy() if transposed else matrices

    def step(warp, lanes):
        warp.require_converged(lanes)
        space, rows = locate(warp, lanes)
        if loading:
            words = oriented(space.read(rows[: 8 * count], TYPES["b16"], 8)).view(np.uint32).reshape(count, 32)
            for write, value in zip(accessors, words, strict=True):
                write(warp.registers, lanes, value)
        else:
            halves = np.array([read(warp.registers) for read in accessors]).view(np.uint16)
            space.store(rows[: 8 * count], oriented(halves).reshape(-1, 8))

    return step


@decodes("fence.proxy.async")
def _fence_proxies(instruction, _):
    space = SPACES[instruction.take("global", "shared::cta", "shared::cluster") or "shared::cluster"]
    return lambda warp, lanes: space(warp).fence_proxies()
