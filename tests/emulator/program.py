"""A kernel's instructions, decoded once into functions."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

from tests.emulator.errors import Unsupported
from tests.emulator.instructions import decode
from tests.emulator.parser import Instruction
from tests.emulator.values import reader


class Step(NamedTuple):
    instruction: Instruction
    guard: Callable | None
    execute: Callable | None  # (warp, lanes) -> Wait | None
    target: int | None  # of a branch. Leaving the kernel is a branch to its end.


class Program:
    def __init__(self, kernel):
        self.parameters, self.bounds = kernel.parameters, kernel.bounds
        self.steps = [_step(instruction, kernel.instructions) for instruction in kernel.instructions]
        self.post_dominators = _post_dominators(self.steps)


def _leaves(instruction):
    return instruction.text in ("ret", "exit")


def _step(instruction, instructions):
    guard = instruction.guard and reader(instruction.guard, "pred")
    opcode = ".".join(instruction.parts)
    if opcode in ("ret", "exit"):
        return Step(instruction, guard, None, len(instructions))
    if opcode in ("bra", "bra.uni"):
        (target,) = instruction.operands
        leaves = target == len(instructions) or _leaves(instructions[target])
        return Step(instruction, guard, None, len(instructions) if leaves else target)
    try:
        return Step(instruction, guard, decode(instruction), None)
    except Unsupported as error:
        raise Unsupported(f"{instruction}: {error}") from None


def _post_dominators(steps):
    """For each conditional branch, the first instruction that every way on from it passes."""
    end = len(steps)
    branches = {i: step for i, step in enumerate(steps) if step.target is not None}
    nodes = sorted({*branches, *(i + 1 for i in branches), *(step.target for step in branches.values()), end})
    successors = {node: [following] for node, following in itertools.pairwise(nodes)}
    for node, step in branches.items():
        successors[node] = [step.target] + (successors[node] if step.guard else [])
    passes = dict.fromkeys(nodes, frozenset(nodes)) | {end: frozenset([end])}
    changed = True
    while changed:
        changed = False
        for node in reversed(successors):
            common = frozenset.intersection(*(passes[following] for following in successors[node])) | {node}
            changed |= common != passes[node]
            passes[node] = common
    return {node: max(passes[node] - {node}, key=lambda other: len(passes[other])) for node in branches}
