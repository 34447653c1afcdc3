"""Makes a packed batch safe for flash-attn's kernels, which trust its boundaries and write only rows within them."""

from collections.abc import Callable

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, cute

from flashnorm.attention.kernels.extended.config import Side
from flashnorm.device import ptx
from flashnorm.device.jagged import Sequences, clamp, rows_first
from flashnorm.device.tiles import lane_index

_WARPS, _ZEROING_CTAS = 4, 4  # for each head


def _running(x: Int32, combine: Callable[[Int32, Int32], Int32]) -> Int32:
    """Over the lanes up to this one."""
    for distance in (1, 2, 4, 8, 16):
        earlier = cute.arch.shuffle_sync(x, cutlass.max(lane_index() - distance, 0))
        x = ptx.select(lane_index() >= distance, combine(x, earlier), x, Int32)
    return x


@cute.jit
def _check(given: Side, safe: Side, rows: Int32, heads_in_rows: Int32, tile_rows: Int32) -> None:
    """For one warp. The safe boundaries never fall, and stay within the rows."""
    count = Int32(cute.size(given.cu_seqlens) - 1)
    highest, tiles = clamp(given.cu_seqlens[0], 0, rows), Int32(0)
    safe.cu_seqlens[0] = highest
    if cutlass.const_expr(safe.cu_tiles is not None):
        safe.cu_tiles[0] = tiles
    for first in cutlass.range(0, count, 32, unroll=1):
        sequence = Int32(cutlass.min(first + lane_index(), count - 1))
        end = _running(clamp(given.cu_seqlens[sequence + 1], highest, rows), cutlass.max)
        before = cute.arch.shuffle_sync(end, cutlass.max(lane_index() - 1, 0))
        length = end - ptx.select(lane_index() == 0, highest, before, Int32)
        if cutlass.const_expr(given.seqused is not None):
            length = clamp(given.seqused[sequence], 0, length)
        own_tiles = tiles + _running((length * heads_in_rows + tile_rows - 1) // tile_rows, Int32.__add__)
        if first + lane_index() < count:
            safe.cu_seqlens[sequence + 1] = end
            if cutlass.const_expr(given.seqused is not None):
                safe.seqused[sequence] = length
            if cutlass.const_expr(safe.cu_tiles is not None):
                safe.cu_tiles[sequence + 1] = own_tiles
        highest, tiles = cute.arch.shuffle_sync(end, 31), cute.arch.shuffle_sync(own_tiles, 31)


class CheckBoundaries:
    def __init__(self, zeroed_side: int) -> None:
        """The side whose results flash-attn writes: 0 for the queries', and 1 for the keys'."""
        self.zeroed_side = zeroed_side

    @cute.jit
    def __call__(
        self,
        given: tuple[Side, Side],
        safe: tuple[Side, Side],
        rows: tuple[Int32, Int32],
        tiling: tuple[Int32, Int32],
        results: tuple[cute.Tensor, ...],
        heads: Int32,
        stream: CUstream,
    ) -> None:
        """`tiling` has the heads in a tile's rows, and those rows. `results` get 0 outside all sequences."""
        self.check_boundaries(given, safe, rows, tiling, tuple(map(rows_first, results))).launch(
            grid=(_ZEROING_CTAS, heads, 1), block=(32 * _WARPS, 1, 1), stream=stream
        )

    @cute.kernel
    def check_boundaries(
        self,
        given: tuple[Side, Side],
        safe: tuple[Side, Side],
        rows: tuple[Int32, Int32],
        tiling: tuple[Int32, Int32],
        results: tuple[cute.Tensor, ...],
    ) -> None:
        block, head, _ = cute.arch.block_idx()
        warp = block * _WARPS + cute.arch.make_warp_uniform(cute.arch.warp_idx())
        for side in cutlass.range_constexpr(2):
            if (head == 0) & (warp == side):
                _check(given[side], safe[side], rows[side], *tiling)
        boundaries = given[self.zeroed_side].cu_seqlens
        sequences = Sequences(boundaries, Int32(cute.size(boundaries) - 1), rows[self.zeroed_side])
        for index in cutlass.range_constexpr(len(results)):
            sequences.zero_unowned_rows(results[index], Int32(0), head, warp, Int32(_ZEROING_CTAS * _WARPS))
