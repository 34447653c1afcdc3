"""Floating-point arithmetic. The approximate instructions give the nearest value, which the hardware may not."""

import functools

import numpy as np

from tests.emulator.errors import Unsupported
from tests.emulator.instructions.integer import COMPARISONS
from tests.emulator.instructions.moves import computation
from tests.emulator.instructions.registry import decodes
from tests.emulator.values import FLOAT_PAIRS, FLOATS, from_float, to_float

_SMALLEST_NORMAL = np.float32(2.0**-126)

# name: (operands, function)
_OPERATIONS = {
    "add": (2, np.add), "sub": (2, np.subtract), "mul": (2, np.multiply), "div": (2, np.divide),
    "fma": (3, lambda a, b, c: (a.astype(np.float64) * b + c).astype(a.dtype)),
    "min": (2, np.fmin), "max": (2, np.fmax), "neg": (1, np.negative), "abs": (1, np.absolute),
    "ex2": (1, np.exp2), "lg2": (1, np.log2), "tanh": (1, np.tanh), "rcp": (1, np.reciprocal),
    "sqrt": (1, np.sqrt), "rsqrt": (1, lambda x: 1 / np.sqrt(x)),
}  # fmt: skip


def _flushed(x):
    return x * (np.abs(x) >= _SMALLEST_NORMAL)


def _rounding_down(function):
    def rounded(*operands):
        exact = function(*(x.astype(np.float64) for x in operands))
        nearest = exact.astype(np.float32)
        return np.where(nearest > exact, np.nextafter(nearest, np.float32(-np.inf)), nearest)

    return rounded


def _flushing(function):
    return lambda *operands: _flushed(function(*map(_flushed, operands)))


@decodes(*_OPERATIONS)
def _arithmetic(instruction, opcode):
    if (kind := instruction.take(*FLOATS, *FLOAT_PAIRS)) is None:
        return None
    count, function = _OPERATIONS[opcode]
    if opcode in ("min", "max"):
        ufunc = getattr(np, f"{opcode}imum") if instruction.take("NaN") else function
        count, function = len(instruction.operands) - 1, lambda *operands: functools.reduce(ufunc, operands)
        if instruction.take("xorsign") and instruction.need("abs"):
            function = lambda a, b: ufunc(np.abs(a), np.abs(b)) * np.copysign(1, a) * np.copysign(1, b)  # noqa: E731
    if instruction.take("rn", "rm", "approx", "full") == "rm":
        if not kind.startswith("f32"):
            raise Unsupported(".rm is for fp32")
        function = _rounding_down(function)
    if kind.startswith("f32") and instruction.take("ftz"):
        function = _flushing(function)
    # In the mixed forms, all operands but the last are 16 bits wide.
    narrow = (instruction.take("f16", "bf16") if kind == "f32" and opcode in ("add", "sub", "fma") else None) or kind
    if narrow == "f32":
        return computation(instruction, [float] * count, function)
    kinds = [narrow] * (count - 1) + [kind]
    return computation(instruction, kinds, lambda *bits: from_float(function(*map(to_float, bits, kinds)), kind))


@decodes("setp")
def _compare(instruction, _):
    if (kind := instruction.take(*FLOATS)) is None:
        return None
    name = instruction.need(*COMPARISONS, *(f"{name}u" for name in COMPARISONS), "num", "nan")
    if_unordered = name.endswith("u") or name == "nan"
    compare = COMPARISONS.get(name.removesuffix("u"), lambda a, b: name == "num")

    def function(a, b):
        a, b = to_float(a, kind), to_float(b, kind)
        return np.where(np.isnan(a) | np.isnan(b), if_unordered, compare(a, b))

    return computation(instruction, [kind] * 2, function)
