"""An MMA's operand in shared memory. Both generations of tensor core use these layouts."""

import functools

import numpy as np

from tests.emulator.memory import RANK_SHIFT, swizzled
from tests.emulator.values import TYPES, to_float

DEPTH = 16  # K of one instruction, in 16-bit values


@functools.cache
def _vectors(leading, stride, span, rows, transposed):
    """The offsets of 16-byte vectors: [row, k // 8] if K is contiguous, and [k, row // 8] if the rows are."""
    if not transposed:
        row, half = np.array(rows)[:, None], np.arange(2)
        return row % 8 * span + row // 8 * stride + half * (leading if span == 16 else 16)
    k, first = np.arange(DEPTH)[:, None], 2 * np.array(rows[::8])
    along_rows, along_k = (stride, leading) if span == 16 else (leading, stride)
    return first % span + first // span * along_rows + k % 8 * span + k // 8 * along_k


def start_reading_matrix(cta, descriptor, span, rows, transposed, kind):
    """[rows, DEPTH], and the function to call when the MMA completes. `span` is the swizzle's.

    In fp64, so that a product and its transpose round alike, which attention's backward relies on.
    """
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    addresses = swizzled(start + _vectors(leading, stride, span, rows, transposed), span) + (cta.rank << RANK_SHIFT)
    vectors, finish = cta.shared.start_reading(addresses, TYPES["b64"], 2)
    matrix = to_float(vectors, kind).reshape(len(vectors), -1).astype(np.float64)
    return matrix.T if transposed else matrix, finish
