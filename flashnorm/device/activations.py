"""The activations of generalised dot-product attention. All of them map 0 to 0.

Each takes a raw score `s` and a scale, and returns f(scale * s) with a function for its derivative by `s`. Taking the
scale apart lets it fold into the constants.
"""

import math
from collections.abc import Callable

from cutlass import Float32

from flashnorm.device import ptx

Activated = tuple[Float32, Callable[[], Float32]]
Activation = Callable[[Float32], Activated]

LOG2_E = math.log2(math.e)


def _identity(scale: Float32) -> Activation:
    return lambda s: (s * scale, lambda: scale)


def _relu(scale: Float32) -> Activation:
    def relu(s: Float32) -> Activated:
        value = ptx.maximum(s * scale, 0.0)
        return value, lambda: ptx.select(value > 0.0, scale, 0.0)

    return relu


def _relu2(scale: Float32) -> Activation:
    twice = scale * 2.0

    def relu2(s: Float32) -> Activated:
        positive = ptx.maximum(s * scale, 0.0)
        return positive * positive, lambda: positive * twice

    return relu2


def _leaky_relu(scale: Float32) -> Activation:
    leak = scale * 0.01

    def leaky_relu(s: Float32) -> Activated:
        value = ptx.maximum(s * scale, s * leak)
        return value, lambda: ptx.select(value > 0.0, scale, leak)

    return leaky_relu


def _gelu(scale: Float32) -> Activation:
    """The normal distribution's tail is Abramowitz and Stegun's 26.2.17, good to 7.5e-8."""
    coefficients = (1.330274429, -1.821255978, 1.781477937, -0.356563782, 0.319381530)

    def gelu(s: Float32) -> Activated:
        x = s * scale
        density = ptx.exp2(ptx.fma(x * (-0.5 * LOG2_E), x, -0.5 * math.log2(2 * math.pi)))
        t = ptx.reciprocal(ptx.fma(ptx.absolute(x), 0.2316419, 1.0))
        series = coefficients[0]
        for coefficient in coefficients[1:]:
            series = ptx.fma(series, t, coefficient)
        tail = density * t * series
        below = ptx.select(x < 0.0, tail, 1.0 - tail)
        return x * below, lambda: ptx.fma(x, density, below) * scale

    return gelu


def _gelu_tanh(scale: Float32) -> Activation:
    half, linear = scale * 0.5, scale * math.sqrt(2 / math.pi)
    cubic = linear * scale * scale * 0.044715
    cubic_slope = cubic * 3.0

    def gelu_tanh(s: Float32) -> Activated:
        square = s * s
        t = ptx.tanh(s * ptx.fma(square, cubic, linear))
        gate = ptx.fma(t, half, half)
        value = s * gate
        return value, lambda: ptx.fma(ptx.fma(-t, value, value), ptx.fma(square, cubic_slope, linear), gate)

    return gelu_tanh


def _silu(scale: Float32) -> Activation:
    exponent = scale * -LOG2_E

    def silu(s: Float32) -> Activated:
        gate = ptx.reciprocal(ptx.exp2(s * exponent) + 1.0) * scale
        value = s * gate
        return value, lambda: ptx.fma(value, scale - gate, gate)

    return silu


def _hardswish(scale: Float32) -> Activation:
    sixth = scale * (1 / 6)

    def hardswish(s: Float32) -> Activated:
        ramp = ptx.fma(s, sixth, 0.5)
        gate = ptx.saturate(ramp)
        return s * scale * gate, lambda: ptx.select(gate == ramp, ptx.fma(s, sixth, gate), gate) * scale

    return hardswish


ACTIVATIONS: dict[str, Callable[[Float32], Activation]] = {
    "identity": _identity,
    "relu": _relu,
    "relu2": _relu2,
    "leaky_relu": _leaky_relu,
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "silu": _silu,
    "hardswish": _hardswish,
}


def soft_cap(scale_over_cap: Float32) -> Activation:
    """tanh(s * scale / cap). The cap itself is then the scale of whatever follows."""

    def capped(s: Float32) -> Activated:
        t = ptx.tanh(s * scale_over_cap)
        return t, lambda: ptx.fma(t * -scale_over_cap, t, scale_over_cap)

    return capped
