"""The MMA of a single warp, on registers. It serves products with too few rows for a warpgroup's."""

from collections.abc import Sequence

import cutlass
from cutlass import Float32, Int32, cute

from flashnorm.device import ptx
from flashnorm.device.tiles import WarpRows, Words


def mma(sums: Sequence[Float32], a: Sequence[Int32], b: Sequence[Int32], dtype: ptx.DType) -> list[Float32]:
    """16 by 8, and 8 deep for each word of b. Lane 4g + t has rows g and g + 8 of a and of the sums, and column g of
    b, each at 2t and 2t + 1."""
    kind, slots = "bf16" if dtype is cutlass.BFloat16 else "f16", iter(range(14))
    operands = ", ".join("{" + ", ".join(f"${next(slots)}" for _ in x) + "}" for x in (sums, a, b, sums))
    text = f"mma.sync.aligned.m16n8k{8 * len(b)}.row.col.f32.{kind}.{kind}.f32 {operands};"
    return ptx.asm(text, [Float32] * 4, *a, *b, *sums)


def accumulate(sums: cute.Tensor, tile: int, a: Sequence[Int32], b: Sequence[Int32], dtype: ptx.DType) -> None:
    """Into four of the registers. Tiles 2j and 2j + 1 of an accumulator are its fragment j."""
    for i, value in enumerate(mma([sums[4 * tile + i] for i in range(4)], a, b, dtype), 4 * tile):
        sums[i] = value


def add_by_channels(sums: cute.Tensor, a: Words, strips: Sequence[WarpRows], j: int) -> None:
    """`a @ strips.T`, over the channels of fragment j."""
    for i, strip in enumerate(strips):
        words = strip.words(j)
        for half in (0, 1):
            accumulate(sums, 2 * i + half, a, words[half::2], strip.dtype)


def add_by_rows(sums: cute.Tensor, a: Words, strip: WarpRows) -> None:
    """`a @ strip`"""
    for j in range(strip.fragments):
        words = strip.words(j, transposed=True)
        for half in (0, 1):
            accumulate(sums, 2 * j + half, a, words[2 * half : 2 * half + 2], strip.dtype)
