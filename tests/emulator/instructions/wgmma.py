"""Hopper's MMA. Each warp computes its own 16 rows, and waits for no other."""

import re

import numpy as np

from tests.emulator.errors import Unsupported
from tests.emulator.instructions.registry import decodes
from tests.emulator.matrices import DEPTH, start_reading_matrix
from tests.emulator.values import POISON, filled, reader, to_float, uniform, writer
from tests.emulator.warp import Groups

_SPANS = (16, 128, 64, 32)
_UNKNOWN_BITS = ~(0x3FFF | 0x3FFF << 16 | 0x3FFF << 32 | 3 << 62)


class _Mmas(Groups):
    """An accumulator's registers hold poison until its MMA completes, and are then filled in place.

    So a `mov` passes the future value on, as it does once the assembler has merged the two registers. Meanwhile
    `coming` has that value, for the next MMA on the same accumulator.
    """

    def __init__(self):
        super().__init__()
        self.coming, self.last = {}, None


def _to_registers(matrix):
    """Registers 4j + 2h + i of lane 4r + t hold row 8h + r, column 8j + 2t + i."""
    return matrix.reshape(2, 8, -1, 4, 2).transpose(2, 0, 4, 1, 3).reshape(-1, 32)


def _operand(warp, descriptor, rows, transposed, kind):
    descriptor = uniform(descriptor, "the matrix descriptor")
    if descriptor & _UNKNOWN_BITS:
        raise Unsupported(f"the matrix descriptor {descriptor:#x}")
    return start_reading_matrix(warp.cta, descriptor, _SPANS[descriptor >> 62], rows, transposed, kind)


@decodes("wgmma.mma_async.sync.aligned")
def _multiply(instruction, _):
    _, kind = instruction.need("f32"), instruction.need("f16", "bf16", "e4m3")
    instruction.need(kind)
    shapes = [f"m64n{n}k{2 * DEPTH if kind == 'e4m3' else DEPTH}" for n in range(8, 257, 8)]
    columns = int(re.match(r"m64n(\d+)", instruction.need(*shapes))[1])
    accumulator, a, b, accumulate, sign_a, sign_b, *transposed = instruction.operands
    if kind == "e4m3" and (transposed or isinstance(a, list)):
        raise Unsupported("an FP8 operand that is transposed, or in registers")
    transposed = transposed or [0]
    reads, writes = [reader(x, "b32") for x in accumulator], [writer(x) for x in accumulator]
    in_registers = isinstance(a, list)
    read_a = [reader(x, "b32") for x in a] if in_registers else reader(a, "u64")
    read_b, read_accumulate = reader(b, "u64"), reader(accumulate, "pred")

    def step(warp, lanes):
        warp.require_converged(lanes)
        registers, mmas = warp.registers, warp.state(_Mmas)
        if in_registers:
            pairs = to_float(np.array([read(registers) for read in read_a]), kind)
            left, finish_a = pairs.reshape(2, 2, 8, 8).transpose(1, 2, 0, 3).reshape(16, DEPTH), lambda: None
        else:
            first = 16 * (warp.index % 4)
            left, finish_a = _operand(warp, read_a(registers), range(first, first + 16), transposed[0], kind)
        right, finish_b = _operand(warp, read_b(registers), range(columns), transposed[-1], kind)
        result = _to_registers(left @ right.T * np.float32(sign_a * sign_b))
        if uniform(read_accumulate(registers), "whether to accumulate"):
            held = (read(registers) for read in reads)
            result += np.array([mmas.coming.get(id(x), x) for x in held]).view(np.float32)
        result, block = result.astype(np.float32).view(np.uint32), filled(POISON, np.uint32, result.shape)
        rows = list(block)
        mmas.coming.update(zip(map(id, rows), result, strict=True))
        for write, row in zip(writes, rows, strict=True):
            write(registers, lanes, row)

        def complete():
            finish_a()
            finish_b()
            block[:] = result
            for row in rows:
                del mmas.coming[id(row)]

        mmas.last = warp.later(complete, after=mmas.last)
        mmas.open.append(mmas.last)

    return step


@decodes("wgmma.commit_group.sync.aligned", "wgmma.wait_group.sync.aligned")
def _groups(instruction, opcode):
    def step(warp, lanes):
        warp.require_converged(lanes)
        mmas = warp.state(_Mmas)
        return mmas.commit() if "commit" in opcode else Groups.wait([mmas], *instruction.operands)

    return step
