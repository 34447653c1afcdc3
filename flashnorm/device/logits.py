"""What the loss's kernels share."""

from cutlass import Float32, Int32

from flashnorm.device import ptx
from flashnorm.device.activations import LOG2_E

_SIGN = -(2**31)


def exp(x: Float32) -> Float32:
    return ptx.exp2(x * LOG2_E)


def log(x: Float32) -> Float32:
    return ptx.log2(x) * (1 / LOG2_E)


def finite(exponent: Float32) -> Float32:
    """With the same exponential, to either base. A word that -inf rules out then adds no NaN to the entropy."""
    return ptx.maximum(exponent, -256.0)


def capped(logit: Float32, softcap: Float32 | None) -> tuple[Float32, Float32 | None]:
    """And any slope. The hardware's tanh is too coarse for fp16."""
    if softcap is None:
        return logit, None
    tanh = ptx.fma(ptx.reciprocal(ptx.exp2(logit * (2 * LOG2_E * ptx.reciprocal(softcap))) + 1.0), -2.0, 1.0)
    return tanh * softcap, ptx.fma(-tanh, tanh, 1.0)


def as_peak(logit: Float32) -> Int32:
    """Above 0 as an unsigned number, and in the floats' order."""
    bits = ptx.bits_of(logit)
    return bits ^ ((bits >> 31) | _SIGN)


def shift_of(target_logit: Float32, peak: Int32) -> Float32:
    """What a row's logits are measured from. A peak of 0 is none."""
    return ptx.select(peak == 0, target_logit, ptx.float_of(peak ^ ((~peak >> 31) | _SIGN)))
