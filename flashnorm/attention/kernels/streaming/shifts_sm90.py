"""Adds a value to each column of an accumulator, as one more step of the MMA that computes it.

That spares every warp a load and an addition for each column. The value is split into three bf16 terms, which hold
all of an fp32's digits.
"""

from cutlass import BFloat16, Boolean, Float32, Int32, cute

from flashnorm.device import ptx
from flashnorm.device import wgmma as mma
from flashnorm.device.tiles import Tile

TERMS = 16  # the columns of a tile of shifts, which has a row for each column of the accumulator
_HALVES = 0x3F003F00  # 0.5 twice, in bf16


def _leading_term(x: Float32) -> Float32:
    return ptx.float_of(ptx.bits_of(x) & -65536)


def put(shifts: Tile, column: Int32, value: Float32, wanted: Boolean) -> None:
    """Both 16-byte vectors of a row get the terms, so the swizzle does not matter."""
    high = _leading_term(value)
    middle = _leading_term(value - high)
    words = [ptx.pack(high, middle, BFloat16), ptx.pack(value - high - middle, 0.0, BFloat16), Int32(0), Int32(0)]
    for vector in (0, 1):
        ptx.store("shared", shifts.address + column * 32 + ((vector ^ (column >> 2)) & 1) * 16, words, wanted)


def fill_with_halves(halves: Tile) -> None:
    """For two warpgroups, and a tile of 64 rows. ptxas may set a constant in registers after its MMA."""
    ptx.store("shared", halves.address + 8 * Int32(cute.arch.thread_idx()[0]), [Int32(_HALVES)] * 2)


def start_adding(accumulator: cute.Tensor, halves: Tile, shifts: Tile) -> None:
    mma.start(accumulator, halves.tensor(), shifts.tensor(), accumulate=True, transpose_b=True)
