"""Which function decodes which opcode."""

from dataclasses import replace

from tests.emulator.errors import Unsupported

_DECODERS = {}


def decodes(*opcodes):
    """Registers `decoder(instruction, opcode)`, which returns `step(warp, lanes)`, or None if it is another's."""

    def register(decoder):
        for opcode in opcodes:
            _DECODERS.setdefault(opcode, []).append(decoder)
        return decoder

    return register


def decode(instruction):
    for length in range(len(instruction.parts), 0, -1):
        opcode = ".".join(instruction.parts[:length])
        for decoder in _DECODERS.get(opcode, ()):
            rest = replace(instruction, parts=instruction.parts[length:])
            if (step := decoder(rest, opcode)) is not None:
                if rest.parts:
                    raise Unsupported(f"unknown modifier .{rest.parts[0]}")
                return step
    raise Unsupported("unknown instruction")
