"""From PTX text to kernels, with scoped names resolved."""

import re
import struct
from collections import ChainMap
from dataclasses import dataclass
from typing import NamedTuple

from tests.emulator.errors import Unsupported

DYNAMIC_SHARED = "%dynamic_shared"  # the array's address differs by CTA, so it is read like a special register

_ENTRY = re.compile(r"\.entry\s+(\w+)\s*\((.*?)\)([^{]*)\{", re.DOTALL)
_PARAMETER = re.compile(r"\.param\s+(?:\.align\s+(\d+)\s+)?\.[busf](\d+)[^,]*?(\w+)(?:\[(\d+)\])?\s*(?:,|$)")
_BOUND = re.compile(r"\.(reqntid|maxntid)\s+(\d+), (\d+), (\d+)")
_STATEMENT = re.compile(r"\s*(?:([{}])|([\w$]+):(?!:)|([^;]*);)")
_SPECIAL = re.compile(
    r"%(laneid|globaltimer_lo|cluster_n?ctarank|n?(tid|ctaid|clusterid)\.[xyz]|cluster_n?ctaid\.[xyz])"
)
_OPERAND_TOKEN = re.compile(r"[][{},|]|[^][{},|]+")


class Register(NamedTuple):
    key: str
    bits: int  # 1 for a predicate
    negated: bool = False


class Address(NamedTuple):
    base: Register | int
    offset: int
    coordinates: list | None = None


@dataclass
class Instruction:
    """An operand is a Register, an Address, a number, a list of those, or None for the sink `_`."""

    line: int
    text: str
    guard: Register | None
    parts: list[str]  # of the opcode. A decoder takes those it understands, and any left over are an error.
    operands: list
    is_for_hopper: bool = False

    def take(self, *choices):
        found = next((part for part in self.parts if part in choices), None)
        if found is not None:
            self.parts.remove(found)
        return found

    def need(self, *choices):
        found = self.take(*choices)
        if found is None:
            raise Unsupported(f"expected one of {', '.join(choices)}")
        return found

    def ignore(self, *parts):
        self.parts = [part for part in self.parts if part not in parts]

    def __str__(self):
        return f"line {self.line}: {self.text[:160]}"


class Kernel(NamedTuple):
    parameters: list[slice]  # of the parameter block
    instructions: list[Instruction]
    bounds: dict[str, tuple[int, ...]]  # on a CTA's threads, by directive


def parse(ptx):
    """Each kernel, by name."""
    ptx = re.sub(r"//.*|^[ \t]*\.(loc|file)\b.*", "", ptx, flags=re.MULTILINE)
    shared = dict.fromkeys(re.findall(r"\.extern \.shared [^;]*?(\w+)\[\]", ptx), Register(DYNAMIC_SHARED, 32))
    kernels, is_for_hopper = {}, ".target sm_90" in ptx
    for entry in _ENTRY.finditer(ptx):
        parameters, end = {}, 0
        for alignment, bits, name, count in _PARAMETER.findall(entry[2]):
            start = end + -end % int(alignment or int(bits) // 8)
            end = start + int(bits) // 8 * int(count or 1)
            parameters[name] = slice(start, end)
        symbols = shared | {name: place.start for name, place in parameters.items()}
        bounds = {directive: tuple(map(int, sizes)) for directive, *sizes in _BOUND.findall(entry[3])}
        kernels[entry[1]] = Kernel(list(parameters.values()), _body(ptx, entry.end(), ChainMap({}, symbols)), bounds)
        for instruction in kernels[entry[1]].instructions:
            instruction.is_for_hopper = is_for_hopper
    return kernels


def _body(ptx, position, scope):
    statements, line = [], ptx.count("\n", 0, position) + 1
    while len(scope.maps) > 1:
        match = _STATEMENT.match(ptx, position)
        line += ptx.count("\n", position, match.end())
        position = match.end()
        brace, label, text = match.groups()
        if brace:
            scope = scope.new_child() if brace == "{" else scope.parents
        elif label:
            scope[label] = len(statements)
        elif text.startswith(".reg"):
            scope.update(_declared(text, depth=len(scope.maps)))
        elif text and not text.startswith(".pragma"):
            statements.append((line, " ".join(text.split()), scope))
    # Only now, since a branch may name a label further on.
    return [_instruction(*statement) for statement in statements]


def _declared(text, depth):
    length, kind, names = re.match(r"\.reg\s*(?:\.v(\d)\s*)?\.(\w+)\s+(.*)", text, re.DOTALL).groups()
    bits = 1 if kind == "pred" else int(re.search(r"\d+", kind)[0]) * (2 if kind.endswith("x2") else 1)
    for stem, count in re.findall(r"([\w%$]+)(?:<(\d+)>)?", names):
        for name in [f"{stem}{i}" for i in range(int(count))] if count else [stem]:
            parts = [f"{name}.{axis}" for axis in "xyzw"[: int(length)]] if length else [name]
            registers = [Register(f"{part}/{depth}/{bits}", bits) for part in parts]
            yield from zip(parts, registers, strict=True)
            if length:
                yield name, registers


def _instruction(line, text, scope):
    guard, opcode, rest = re.match(r"(?:@(\S+) )?([\w.:]+) ?(.*)", text).groups()
    tokens = (token for token in map(str.strip, _OPERAND_TOKEN.findall(rest)) if token)
    try:
        return Instruction(line, text, guard and _atom(guard, scope), opcode.split("."), _operands(tokens, scope))
    except Unsupported as error:
        raise Unsupported(f"line {line}: {text}: {error}") from None


def _operands(tokens, scope):
    operands = []
    for token in tokens:
        if token in ("}", "]"):
            break
        if token == "{":
            operands.append(_operands(tokens, scope))
        elif token == "[":
            base, _, offset = next(tokens).replace(" ", "").partition("+")
            operands.append(Address(_atom(base, scope), int(offset or "0", 0), *_operands(tokens, scope)))
        elif token == "|":
            operands[-1] = [operands[-1], _atom(next(tokens), scope)]
        elif token != ",":
            operands.append(_atom(token, scope))
    return operands


def _atom(token, scope):
    if token == "_":
        return None
    if token.startswith("!"):
        return _atom(token[1:], scope)._replace(negated=True)
    if token in scope:
        return scope[token]
    if _SPECIAL.fullmatch(token):
        return Register(token, 32)
    if re.fullmatch(r"0[fF][0-9a-fA-F]{8}", token):
        return int(token[2:], 16)
    if re.fullmatch(r"0[dD][0-9a-fA-F]{16}", token):
        return struct.unpack(">d", bytes.fromhex(token[2:]))[0]
    if re.fullmatch(r"-?(0[xX][0-9a-fA-F]+|\d+)U?", token):
        return int(token.removesuffix("U"), 0)
    if re.fullmatch(r"-?\d+\.\d*(e[-+]?\d+)?", token):
        return float(token)
    raise Unsupported(f"unknown operand {token}")
