"""Finds the loops of a compiled kernel, in its machine code."""

import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import networkx
import triton

_LINE = re.compile(r"^(\.L_x_\d+):|^\s+/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;", re.MULTILINE)
_NO_WAY_ON = re.compile(r"BRA(\.U)? `|BRX|EXIT|RET")  # with no predicate before it, and no condition


class Loop(NamedTuple):
    own: list[str]  # the instructions that lie in no inner loop

    def count(self, opcode: str) -> int:
        return sum(opcode in instruction for instruction in self.own)


def _flow(cubin: Path) -> tuple[list[str], networkx.DiGraph]:
    """The instructions, and which of them may follow which."""
    command = [triton.knobs.nvidia.nvdisasm.path, "--print-code", cubin]
    instructions: list[str] = []
    labels, graph = {}, networkx.DiGraph()
    for label, instruction in _LINE.findall(subprocess.run(command, capture_output=True, text=True, check=True).stdout):
        if label:
            labels[label] = len(instructions)
        else:
            instructions.append(instruction)
    for index, instruction in enumerate(instructions):
        if re.search(r"\bBR[AX]", instruction):
            graph.add_edges_from((index, labels[label]) for label in re.findall(r"\.L_x_\d+", instruction))
        if index + 1 < len(instructions) and not _NO_WAY_ON.match(instruction):
            graph.add_edge(index, index + 1)
    return instructions, graph.subgraph({0, *networkx.descendants(graph, 0)})


def instructions_in(cubin: Path) -> list[str]:
    return _flow(cubin)[0]


def stack_bytes(cubin: Path) -> int:
    """What a thread keeps in local memory, which here is only its spilled registers."""
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin]
    return int(re.search(r"STACK:(\d+)", subprocess.run(command, capture_output=True, text=True, check=True).stdout)[1])


def loops_in(cubin: Path) -> list[Loop]:
    """A loop is a strongly connected part of the flow. Without its entries, what is still connected is inner loops."""
    instructions, whole = _flow(cubin)
    found = []

    def descend(graph: networkx.DiGraph) -> set[int]:
        looping: set[int] = set()
        for body in networkx.strongly_connected_components(graph):
            if len(body) > 1:
                entries = {node for node in body if not set(whole.predecessors(node)) <= body}
                inner = descend(networkx.DiGraph(graph.subgraph(body - entries)))
                found.append(Loop([instructions[index] for index in sorted(body - inner)]))
                looping |= body
        return looping

    descend(networkx.DiGraph(whole))
    return found
