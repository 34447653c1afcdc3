"""The MMA of a single warp, on registers."""

import numpy as np

from tests.emulator.instructions.registry import decodes
from tests.emulator.values import as_list, reader, to_float, writer


@decodes("mma.sync.aligned.m16n8k8.row.col.f32", "mma.sync.aligned.m16n8k16.row.col.f32")
def _multiply(instruction, _):
    """For each 8 of the depth, register h of lane 4g + t holds row 8h + g of A, or column g of B, at 2t and 2t + 1.
    The sums are laid out as A is, with a register for each value."""
    kind = instruction.need("f16", "bf16")
    instruction.need(kind)
    instruction.need("f32")
    writes = [writer(x) for x in instruction.operands[0]]
    operands = [[reader(x, "b32") for x in as_list(own)] for own in instruction.operands[1:]]

    def step(warp, lanes):
        warp.require_converged(lanes)
        a, b, sums = (np.array([read(warp.registers) for read in own]) for own in operands)
        a, b = to_float(a, kind).reshape(-1, 16, 8).astype(np.float64), to_float(b, kind).reshape(-1, 8, 8)
        product = np.einsum("pik,pjk->ij", a, b)
        result = product.reshape(2, 32, 2).transpose(0, 2, 1).reshape(4, 32) + sums.view(np.float32)
        for write, value in zip(writes, result.astype(np.float32).view(np.uint32), strict=True):
            write(warp.registers, lanes, value)

    return step
