"""Rounding to e4m3 under a scale that is a power of two.

A *peak* bounds the magnitudes that share a scale. It is a float's bits as an integer, so infinity and NaN are
the largest.
"""

import math
from collections.abc import Sequence
from functools import partial, reduce

import cutlass
from cutlass import Boolean, Float32, Int32, Int64

from flashnorm.device import ptx
from flashnorm.device.fragments import across_lanes

_PEAK_EXPONENT = 7  # a scaled peak is from 128 to 256, and e4m3 reaches 448
_NOT_FINITE = 255  # as an exponent
_USUAL_BOUND, _BETWEEN_BOUNDS = 130, 8  # as exponents: the peaks from 1/16 to 16 share one


def scale_of(exponent: Int32, largest_exponent: Int32) -> Float32:
    """The rounding would turn infinity into 448. So a scale of NaN takes it to the product."""
    scale: Float32 = ptx.select(largest_exponent == _NOT_FINITE, math.nan, ptx.float_of(exponent << 23))
    return scale


def scale_and_inverse(peak: Int32) -> tuple[Float32, Float32]:
    exponent = Int32(cutlass.max((peak >> 23) - _PEAK_EXPONENT, 1))
    return scale_of(exponent, peak >> 23), ptx.float_of((254 - exponent) << 23)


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


def _rounded(values: Sequence[Float32]) -> list[Int32]:
    return [ptx.pack_fp8(values[first : first + 4]) for first in range(0, len(values), 4)]


def store(address: Int64, values: Sequence[Float32], inverse: Float32, wanted: Boolean) -> None:
    """Eight of them."""
    ptx.store("global", address, _rounded([x * inverse for x in values]), wanted)


def _peak_of_pairs(pairs: Sequence[Int32], dtype: ptx.DType) -> Int32:
    return peak_of(ptx.unpack(reduce(partial(ptx.larger_magnitudes, dtype=dtype), pairs), dtype))


def _rounded_pairs(pairs: Sequence[Int32], dtype: ptx.DType, peak: Int32) -> tuple[list[Int32], Int32]:
    """And the exponent of their scale."""
    scale, inverse = scale_and_inverse(peak)
    if dtype is cutlass.BFloat16:  # it holds any inverse, so pairs can be scaled
        twice = ptx.pack(inverse, inverse, dtype)
        values = [x for pair in pairs for x in ptx.unpack(ptx.on_pairs("mul", pair, twice, dtype), dtype)]
    else:
        values = [x * inverse for pair in pairs for x in ptx.unpack(pair, dtype)]
    return _rounded(values), ptx.bits_of(scale) >> 23


def rounded_block(pairs: Sequence[Int32], dtype: ptx.DType, lanes: int) -> tuple[list[Int32], Int32]:
    """Of which so many neighbouring lanes have a part each, and its scale's exponent. Its bound is one of few, since a
    product is faster where a row's blocks have the same."""
    (peak,) = across_lanes([ptx.float_of(_peak_of_pairs(pairs, dtype))], lanes, ptx.maximum)
    exponent = ptx.bits_of(peak) >> 23
    coarse = exponent + ((_USUAL_BOUND - exponent) & (_BETWEEN_BOUNDS - 1))
    return _rounded_pairs(pairs, dtype, ptx.select(coarse < _NOT_FINITE, coarse, exponent, Int32) << 23)


def compressed(vectors: Sequence[list[Int32]], dtype: ptx.DType) -> tuple[list[Int32], Int32]:
    """Two words for each vector of eight 16-bit values, and a word with a byte for each one's scale."""
    words, exponents = [], Int32(0)
    for i, vector in enumerate(vectors):
        rounded, exponent = _rounded_pairs(vector, dtype, _peak_of_pairs(vector, dtype))
        words += rounded
        exponents |= exponent << 8 * i
    return words, exponents


def expanded(words: Sequence[Int32], exponents: Int32, dtype: ptx.DType) -> list[list[Int32]]:
    """The other way. A scale that was NaN is infinite."""
    values = [x for word in words for x in ptx.unpack_fp8(word)]
    scales = [ptx.float_of((exponents >> 8 * i & 255) << 23) for i in range(len(words) // 2)]
    return [ptx.pack_all([x * scale for x in values[8 * i : 8 * i + 8]], dtype) for i, scale in enumerate(scales)]
