"""Rounding to e4m3 under a scale that is a power of two.

A *peak* bounds the magnitudes that share a scale. It is a float's bits as an integer, so infinity and NaN are
the largest.
"""

import math
from collections.abc import Sequence
from functools import reduce

import cutlass
from cutlass import Boolean, Float32, Int32, Int64

from flashnorm.device import ptx

_PEAK_EXPONENT = 7  # a scaled peak is from 128 to 256, and e4m3 reaches 448
_NOT_FINITE = 255  # as an exponent


def scale_and_inverse(peak: Int32) -> tuple[Float32, Float32]:
    """The rounding would turn infinity into 448. So a scale of NaN takes it to the product."""
    exponent = Int32(cutlass.max((peak >> 23) - _PEAK_EXPONENT, 1))
    scale = ptx.select(peak >> 23 == _NOT_FINITE, math.nan, ptx.float_of(exponent << 23))
    return scale, ptx.float_of((254 - exponent) << 23)


def peak_of(values: Sequence[Float32]) -> Int32:
    return ptx.bits_of(reduce(ptx.maximum, map(ptx.absolute, values)))


def peak_of_length(squared: Float32) -> Int32:
    """The square root's exponent. A length beyond 2⁶⁴ counts as infinite."""
    exponent = ptx.bits_of(ptx.absolute(squared)) >> 23
    return ptx.select(exponent == _NOT_FINITE, exponent, (exponent + 127) >> 1, Int32) << 23


def fits(peak: Int32, bound: Int32) -> Boolean:
    """Whether the scale for `bound` serves."""
    return peak >> 23 <= bound >> 23


def raised(peak: Int32, doublings: int) -> Int32:
    """It stays finite, and 0 stays 0."""
    exponent = Int32(cutlass.min((peak >> 23) + doublings, _NOT_FINITE - 1))
    return ptx.select(peak == 0, 0, exponent << 23, Int32)


def _rounded(values: Sequence[Float32], inverse: Float32) -> list[Int32]:
    return [ptx.pack_fp8([x * inverse for x in values[first : first + 4]]) for first in (0, 4)]


def store(address: Int64, values: Sequence[Float32], inverse: Float32, wanted: Boolean) -> None:
    """Eight of them."""
    ptx.store("global", address, _rounded(values, inverse), wanted)


def compressed(vectors: Sequence[list[Int32]], dtype: ptx.DType) -> tuple[list[Int32], Int32]:
    """Two words for each vector of eight 16-bit values, and a word with a byte for each one's scale."""
    words, exponents = [], Int32(0)
    for i, vector in enumerate(vectors):
        values = [x for word in vector for x in ptx.unpack(word, dtype)]
        scale, inverse = scale_and_inverse(peak_of(values))
        words += _rounded(values, inverse)
        exponents |= ptx.bits_of(scale) >> 23 << 8 * i
    return words, exponents


def expanded(words: Sequence[Int32], exponents: Int32, dtype: ptx.DType) -> list[list[Int32]]:
    """The other way. A scale that was NaN is infinite."""
    values = [x for word in words for x in ptx.unpack_fp8(word)]
    scales = [ptx.float_of((exponents >> 8 * i & 255) << 23) for i in range(len(words) // 2)]
    return [ptx.pack_all([x * scale for x in values[8 * i : 8 * i + 8]], dtype) for i, scale in enumerate(scales)]
