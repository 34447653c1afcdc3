"""The pipeline of stages that one warp loads with tiles of A and B.

The CTAs of a cluster share one operand, and take turns at loading it for all. Each CTA of a pair loads its own half of
B instead. `use` counts a CTA's steps.
"""

from typing import NamedTuple

import cutlass
from cutlass import Int32, cute
from cutlass.cute.nvgpu import cpasync

from flashnorm.device import ptx, tma
from flashnorm.device.barriers import Barriers
from flashnorm.device.control import Invariant, when
from flashnorm.device.dtypes import DSL_DTYPES
from flashnorm.device.tiles import Tile
from flashnorm.gemm.kernels.config import TILE_K, TILE_M, Gemm

MOST_STAGES = 6


class Operands(NamedTuple):
    a: tma.Descriptor
    b: tma.Descriptor
    steps: Int32

    @classmethod
    def describe(cls, gemm: Gemm, mA: cute.Tensor, mB: cute.Tensor) -> "Operands":
        tiling = gemm.tiling
        own, shared = cpasync.CopyBulkTensorTileG2SOp(), cpasync.CopyBulkTensorTileG2SMulticastOp()
        shared = shared if tiling.cluster > 1 and not tiling.paired else own
        a = tma.describe(mA, TILE_M, TILE_K, shared if tiling.spans_row else own)
        b = tma.describe(mB, *_b_shape(gemm), own if tiling.spans_row else shared)
        return cls(a, b, Int32(cute.ceil_div(mA.shape[1], TILE_K)))


def _b_shape(gemm: Gemm) -> tuple[int, int]:
    columns = gemm.tiling.columns // (1 + gemm.tiling.paired)
    return (columns, TILE_K) if gemm.k_major else (TILE_K, columns)


class Pipeline(Invariant):
    def __init__(self, gemm: Gemm, smem: cutlass.memory.SmemAllocator, stages: int, readers: int) -> None:
        """`readers` is the number of arrivals that free a stage."""
        self.gemm, self.cluster, self.dtype = gemm, gemm.tiling.cluster, DSL_DTYPES[gemm.dtype]
        self.sA = Tile.allocate(smem, TILE_M, TILE_K, self.dtype, stages)
        self.sB = Tile.allocate(smem, *_b_shape(gemm), self.dtype, stages)
        self.full, self.empty = Barriers(smem, stages, 1), Barriers(smem, stages, readers)

    @cute.jit
    def load(self, operands: Operands, row: Int32, column: Int32, first_use: Int32, ahead: Int32 | None = None) -> None:
        """`ahead` is the first row of a tile of A to bring into L2, or negative."""
        if cutlass.const_expr(self.gemm.tiling.paired):
            column += cute.arch.block_idx_in_cluster() * (self.gemm.tiling.columns // 2)
        for step in cutlass.range(operands.steps, unroll=1):
            self._load_step(operands, row, column, step * TILE_K, first_use + step)
            if cutlass.const_expr(ahead is not None):
                if Int32(ahead) >= 0:
                    tma.prefetch_at(operands.a, self.sA, (ahead, step * TILE_K))

    def _load_step(self, operands: Operands, row: Int32, column: Int32, depth: Int32, use: Int32) -> None:
        index, landed = self.full.index(use), self.full.at(use)
        a = (operands.a, self.sA.nth(index), (row, depth))
        b = (operands.b, self.sB.nth(index), (column, depth) if self.gemm.k_major else (depth, column))
        shared, own = (a, b) if self.gemm.tiling.spans_row else (b, a)
        self.empty.wait_for_previous(use)
        self.full.expect(use, self.sA.size + self.sB.size)
        tma.load_at(*own, landed)
        if self.cluster == 1 or self.gemm.tiling.paired:
            tma.load_at(*shared, landed)
        else:
            has_turn = ptx.divide(use, self.cluster)[1] == cute.arch.block_idx_in_cluster()
            when(has_turn, lambda: tma.load_at(*shared, landed, self.cluster))
