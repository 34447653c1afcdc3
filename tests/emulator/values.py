"""Registers and their types. A value is an array of 32 lanes, never changed in place once a register holds it."""

import numpy as np
import torch

from tests.emulator.errors import Fault, Unsupported
from tests.emulator.parser import Register

LANE = np.arange(32)
ALL_LANES = np.ones(32, bool)  # a full mask is always this very object
POISON = 0x7FFF_7FFF_7FFF_7FFF  # NaN in every floating-point type, at every alignment

UNSIGNED = {1: np.dtype(bool)} | {8 * size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)} | {128: np.dtype("V16")}
INTEGERS = {
    f"{kind}{8 * size}": np.dtype(f"{'i' if kind == 's' else 'u'}{size}") for kind in "bus" for size in (1, 2, 4, 8)
}
FLOATS = ("f16", "bf16", "f32")
FLOAT_PAIRS = ("f16x2", "bf16x2", "f32x2")
# Floats are held as their bits. `to_float` and `from_float` give them meaning.
TYPES = INTEGERS | {"pred": UNSIGNED[1], "b128": UNSIGNED[128]}
TYPES |= {name: UNSIGNED[bits] for name, bits in zip(FLOATS + FLOAT_PAIRS, (16, 16, 32, 32, 32, 64), strict=True)}
_E4M3 = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().numpy()


def filled(value, dtype, shape=32):
    return np.full(shape, value % 2**64, np.uint64).astype(dtype)


def to_float(bits, kind):
    """As fp32. A pair doubles the last axis."""
    if kind == "e4m3":
        return _E4M3[bits.view(np.uint8)]
    if kind.startswith("f32"):
        return bits.view(np.float32)
    if kind.startswith("f16"):
        return bits.view(np.float16).astype(np.float32)
    return (bits.view(np.uint16).astype(np.uint32) << 16).view(np.float32)


def from_float(x, kind):
    """Rounds to nearest, ties to even."""
    x = x.astype(np.float16 if kind.startswith("f16") else np.float32, copy=False)
    if kind.startswith("bf16"):
        bits = x.view(np.uint32)
        x = np.where(x != x, 0x7FFF, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)  # noqa: PLR0124
    return x.view(TYPES[kind])


def to_e4m3(x):
    """Bytes. It rounds to nearest, and saturates."""
    return torch.from_numpy(x.clip(-448, 448)).to(torch.float8_e4m3fn).view(torch.uint8).numpy()


class Registers(dict):
    """A register that was never written is poison. One in `late` is fetched when first read."""

    def __init__(self, special):
        super().__init__({key: np.broadcast_to(x, 32).astype(np.uint32) for key, x in special.items()})
        self.late = {}

    def __missing__(self, key):
        fetch = self.late.pop(key, None)
        self[key] = filled(POISON, UNSIGNED[int(key.rpartition("/")[2])]) if fetch is None else fetch()
        return self[key]


def reader(operand, kind):
    """A function from a warp's registers to the operand's value. `kind` is PTX's type, or `float` for fp32 as such."""
    dtype, kind = (np.dtype(np.float32), "f32") if kind is float else (TYPES[kind], kind)
    if isinstance(operand, (int, float)):
        bits = filled(operand, TYPES[kind]) if isinstance(operand, int) else from_float(np.full(32, operand), kind)
        constant = bits.view(dtype)
        return lambda registers: constant
    if not isinstance(operand, Register):
        raise Unsupported(f"expected a register or a number, got {operand}")
    key, held = operand.key, UNSIGNED[operand.bits]
    if operand.negated:
        return lambda registers: ~registers[key]
    if dtype == held:
        return lambda registers: registers[key]
    if dtype.itemsize == held.itemsize:
        return lambda registers: registers[key].view(dtype)
    return lambda registers: registers[key].astype(dtype)


def writer(operand):
    """A function that sets the register in some lanes. A narrower value extends by its own signedness."""
    if operand is None:
        return lambda registers, lanes, value: None
    key, held = operand.key, UNSIGNED[operand.bits]

    def write(registers, lanes, value):
        if value.dtype is not held:
            value = value.view(held) if value.itemsize == held.itemsize else value.astype(held)
        registers[key] = value if lanes is ALL_LANES else np.where(lanes, value, registers[key])

    return write


def address_reader(address):
    """Addresses are int64. One from a 32-bit register wraps as that does."""
    narrow = isinstance(address.base, Register) and address.base.bits == 32
    base, offset = reader(address.base, "u32" if narrow else "s64"), address.offset
    if narrow:
        offset = np.uint32(offset % 2**32)
    return lambda registers: (base(registers) + offset).astype(np.int64)


def active(lanes):
    return np.flatnonzero(lanes).tolist()


def uniform(value, what):
    """For an operand in which all lanes must agree."""
    if (value != value[0]).any():
        raise Fault(f"the lanes disagree on {what}")
    return int(value[0])


def as_list(operand):
    return operand if isinstance(operand, list) else [operand]
