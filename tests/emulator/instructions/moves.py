"""Moving, choosing and converting values."""

import numpy as np

from tests.emulator.errors import Fault, Unsupported
from tests.emulator.instructions.registry import decodes
from tests.emulator.memory import OFFSET_MASK, RANK_SHIFT, WINDOWS
from tests.emulator.values import (
    FLOAT_PAIRS,
    FLOATS,
    INTEGERS,
    TYPES,
    filled,
    from_float,
    reader,
    to_e4m3,
    to_float,
    writer,
)


def computation(instruction, kinds, function):
    """The step of an instruction whose first operand is `function` of the others, read as `kinds`."""
    result, *operands = instruction.operands
    if isinstance(result, list) or len(operands) != len(kinds):
        raise Unsupported("unknown form of operands")
    write, reads = writer(result), list(map(reader, operands, kinds))
    first, second, third = (*reads, None, None)[:3]
    # Spelt out for each count of operands, because most of the emulator's time goes here.
    steps = {
        1: lambda warp, lanes: write(r := warp.registers, lanes, function(first(r))),
        2: lambda warp, lanes: write(r := warp.registers, lanes, function(first(r), second(r))),
        3: lambda warp, lanes: write(r := warp.registers, lanes, function(first(r), second(r), third(r))),
    }
    return steps.get(len(reads)) or (
        lambda warp, lanes: write(r := warp.registers, lanes, function(*[f(r) for f in reads]))
    )


@decodes("mov")
def _move(instruction, _):
    kind = instruction.need(*TYPES)
    destination, source = instruction.operands
    if getattr(source, "key", "").startswith("%globaltimer_lo"):
        write = writer(destination)
        return lambda warp, lanes: write(warp.registers, lanes, filled(warp.gpu.nanoseconds % 2**32, TYPES[kind]))
    if not isinstance(destination, list) and not isinstance(source, list):
        return computation(instruction, [kind], lambda x: x)
    parts = destination if isinstance(destination, list) else source
    part = f"b{8 * TYPES[kind].itemsize // len(parts)}"
    if parts is source:
        instruction.operands = [destination, *parts]
        return computation(instruction, [part] * len(parts), lambda *x: np.array(x).T.ravel().view(TYPES[kind]))
    read, writes = reader(source, kind), [writer(x) for x in parts]

    def split(warp, lanes):
        values = read(warp.registers).view(TYPES[part]).reshape(32, -1).T.copy()
        for write, value in zip(writes, values, strict=True):
            write(warp.registers, lanes, value)

    return split


@decodes("selp")
def _select(instruction, _):
    kind = instruction.need(*TYPES)
    return computation(instruction, [kind, kind, "pred"], lambda a, b, condition: np.where(condition, a, b))


_TO_WHOLE = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


@decodes("cvt")
def _convert(instruction, _):
    if instruction.take("e4m3x2"):
        if instruction.take("f16x2"):
            instruction.need("rn")
            return computation(instruction, ["b16"], lambda x: from_float(to_float(x, "e4m3"), "f16x2"))
        for modifier in ("rn", "satfinite", "f32"):
            instruction.need(modifier)
        return computation(
            instruction, [float] * 2, lambda high, low: to_e4m3(np.array([low, high]).T.ravel()).view(np.uint16)
        )
    target, source = instruction.need(*TYPES), instruction.need(*TYPES)
    if target in INTEGERS and source in INTEGERS:
        return computation(instruction, [source], lambda x: x.astype(TYPES[target]))
    if source in INTEGERS and target == "f32" and instruction.take("rn"):
        return computation(instruction, [source], lambda x: x.astype(np.float32))
    if source == "f32" and target in FLOAT_PAIRS[:2] and instruction.take("rn"):
        clamped = (lambda x: np.maximum(x, 0)) if instruction.take("relu") else lambda x: x
        return computation(
            instruction,
            [source] * 2,
            lambda high, low: from_float(clamped(to_float(np.array([low, high]).T.ravel(), source)), target),
        )
    if source in FLOATS and target in ("s32", "u32"):
        whole, limits = _TO_WHOLE[instruction.need(*_TO_WHOLE)], np.iinfo(TYPES[target])

        def to_integer(x):
            rounded = np.nan_to_num(whole(to_float(x, source).astype(np.float64)))
            return rounded.clip(limits.min, limits.max).astype(TYPES[target])

        return computation(instruction, [source], to_integer)
    if source in FLOATS and target in FLOATS:
        finish = _TO_WHOLE.get(instruction.take("rn", *_TO_WHOLE), lambda x: x)
        if finish not in _TO_WHOLE.values() and instruction.take("sat"):
            finish = lambda x: np.fmin(np.fmax(x, 0), 1)  # noqa: E731
        return computation(instruction, [source], lambda x: from_float(finish(to_float(x, source)), target))
    raise Unsupported("unknown conversion")


@decodes("cvta")
def _convert_address(instruction, _):
    sign = -1 if instruction.take("to") else 1
    window = WINDOWS[instruction.need(*WINDOWS, "shared::cta", "shared::cluster").partition(":")[0]]
    instruction.need("u64")
    return computation(instruction, ["s64"], lambda x: x + sign * window)


@decodes("mapa.shared::cluster.u32")
def _address_in_peer(instruction, _):
    return computation(instruction, ["u32"] * 2, lambda address, rank: address & OFFSET_MASK | rank << RANK_SHIFT)


@decodes("trap")
def _trap(instruction, _):
    def step(warp, lanes):
        raise Fault("the kernel trapped")

    return step
