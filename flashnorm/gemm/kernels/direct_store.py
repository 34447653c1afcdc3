"""With no epilogue, each warp stores its 16 rows of a tile by TMA, through blocks of shared memory of its own."""

from collections.abc import Callable
from functools import partial

import cutlass
from cutlass import Int32, cute

from flashnorm.device import ptx, tiles, tma
from flashnorm.device.control import Invariant
from flashnorm.device.dtypes import DSL_DTYPES
from flashnorm.device.fragments import Source
from flashnorm.device.tiles import FRAGMENT_COLUMNS, WARP_ROWS, WIDEST_BLOCK, Tile
from flashnorm.gemm.kernels.config import STRIPS, Gemm
from flashnorm.gemm.kernels.cta import Layer

InLayer = Callable[[Callable[[Layer, Int32], None]], None]  # gives its action the tile's layer and first column there


class DirectStore(Invariant):
    def __init__(self, gemm: Gemm, smem: cutlass.memory.SmemAllocator, buffers: int) -> None:
        self.blocks, self.buffers = gemm.tiling.columns // WIDEST_BLOCK, buffers
        self.sOut = Tile.allocate(smem, WARP_ROWS, WIDEST_BLOCK, DSL_DTYPES[gemm.dtype], STRIPS * buffers)

    def store(self, warp: Int32, result: Source, row: Int32, in_layer: InLayer) -> None:
        """Half of the buffers fill while TMA empties the others."""
        per_block = WIDEST_BLOCK // FRAGMENT_COLUMNS
        at_once = self.blocks if self.buffers == self.blocks else 1

        def buffer(block: int) -> Tile:
            return self.sOut.nth(warp * self.buffers + block % self.buffers)

        def start_storing(blocks: range, layer: Layer, column: Int32) -> None:
            assert layer.out is not None
            for block in blocks:
                tma.store_at(layer.out, buffer(block), (row, column + block * WIDEST_BLOCK))

        for first in range(0, self.blocks, at_once):
            blocks, words = range(first, first + at_once), {}
            for j in ptx.paced(range(first * per_block, blocks.stop * per_block), 2, per_block * at_once):
                words[j] = tiles.pack_fragment(result(j), self.sOut.dtype)
            cute.arch.cp_async_bulk_wait_group(self.buffers // at_once - 1, read=True)
            cute.arch.sync_warp()
            for j, fragment in words.items():
                buffer(j // per_block).warp_rows(Int32(0)).put(j % per_block, fragment)
            ptx.fence_for_async_proxy()
            cute.arch.sync_warp()
            in_layer(partial(start_storing, blocks))
            cute.arch.cp_async_bulk_commit_group()

    def finish(self) -> None:
        cute.arch.cp_async_bulk_wait_group(0, read=True)
