"""Integer arithmetic, logic and bit fields."""

import numpy as np

from tests.emulator.instructions.moves import computation
from tests.emulator.instructions.registry import decodes
from tests.emulator.values import INTEGERS, TYPES


def _quotient(a, b):
    return (a - np.fmod(a, b)) // b  # towards zero


_PLAIN = {
    "add": np.add, "sub": np.subtract, "div": _quotient, "rem": np.fmod, "min": np.minimum, "max": np.maximum,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
    "not": np.invert, "neg": np.negative, "abs": np.absolute,
}  # fmt: skip
COMPARISONS = {
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
}  # fmt: skip


@decodes(*_PLAIN)
def _plain(instruction, opcode):
    if (kind := instruction.take(*INTEGERS, "pred")) is None:
        return None
    function, count = _PLAIN[opcode], 1 if opcode in ("not", "neg", "abs") else 2
    if opcode in ("min", "max") and instruction.take("relu"):
        return computation(instruction, [kind] * 2, lambda a, b: np.maximum(function(a, b), 0))
    return computation(instruction, [kind] * count, function)


@decodes("mul", "mad")
def _multiply(instruction, opcode):
    if (kind := instruction.take(*INTEGERS)) is None:
        return None
    half, bits = instruction.need("lo", "hi", "wide"), int(kind[1:])
    wide = f"{kind[0]}{2 * bits}"

    def product(a, b):
        if half == "lo":
            return a * b
        whole = a.astype(TYPES.get(wide, object) if bits < 64 else object) * b
        return whole if half == "wide" else (whole >> bits).astype(TYPES[kind])

    if opcode == "mul":
        return computation(instruction, [kind] * 2, product)
    return computation(instruction, [kind, kind, wide if half == "wide" else kind], lambda a, b, c: product(a, b) + c)


@decodes("shl", "shr")
def _shift(instruction, opcode):
    kind = instruction.need(*INTEGERS)
    shift, bits = np.left_shift if opcode == "shl" else np.right_shift, int(kind[1:])
    # NumPy, like PTX, shifts everything out at the width or beyond.
    return computation(instruction, [kind, "u32"], lambda x, count: shift(x, np.minimum(count, bits).astype(x.dtype)))


@decodes("setp")
def _compare(instruction, _):
    if (kind := instruction.take(*INTEGERS)) is None:
        return None
    return computation(instruction, [kind] * 2, COMPARISONS[instruction.need(*COMPARISONS)])


def _low_bits(count):
    return (np.uint32(1) << count) - np.uint32(1)


def _permute(a, b, selector):
    both = a.astype(np.uint64) | b.astype(np.uint64) << 32
    nibbles = selector[:, None] >> np.arange(0, 16, 4, dtype=np.uint32)
    chosen = (both[:, None] >> 8 * (nibbles & 7)).astype(np.uint8)
    return np.where(nibbles & 8, (chosen >> 7) * np.uint8(255), chosen).view(np.uint32)[:, 0]


def _funnel(left, clamp):
    def shift(low, high, count):
        both, count = (
            low.astype(np.uint64) | high.astype(np.uint64) << 32,
            np.minimum(count, 32) if clamp else count & 31,
        )
        return (both << count >> 32 if left else both >> count).astype(np.uint32)

    return shift


_ON_WORDS = {
    "popc.b32": (1, lambda x: np.bitwise_count(x).astype(np.uint32)),
    "clz.b32": (1, lambda x: (32 - np.frexp(x)[1]).astype(np.uint32)),
    "bmsk.clamp.b32": (2, lambda start, count: _low_bits(count) << start),
    "bfe.u32": (3, lambda x, start, count: x >> (start & 255) & _low_bits(count & 255)),
    "prmt.b32": (3, _permute),
} | {f"shf.{way}.{mode}.b32": (3, _funnel(way == "l", mode == "clamp")) for way in "lr" for mode in ("wrap", "clamp")}


@decodes(*_ON_WORDS)
def _on_words(instruction, opcode):
    count, function = _ON_WORDS[opcode]
    return computation(instruction, ["u32"] * count, function)
