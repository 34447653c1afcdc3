"""The pipeline of stages that one warp loads with tiles of A and B.

The CTAs of a cluster share one operand, and take turns at loading it for all. Each CTA of a pair loads its own half of
B instead. `use` counts a CTA's steps.
"""

from collections.abc import Sequence
from functools import partial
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
    b: tuple[tma.Descriptor, ...]
    steps: Int32

    @classmethod
    def describe(cls, gemm: Gemm, mA: cute.Tensor, weights: Sequence[cute.Tensor]) -> "Operands":
        tiling = gemm.tiling
        own, shared = cpasync.CopyBulkTensorTileG2SOp(), cpasync.CopyBulkTensorTileG2SMulticastOp()
        shared = shared if tiling.cluster > 1 and not tiling.paired else own
        a, box = tma.describe(mA, TILE_M, TILE_K, shared if tiling.spans_row else own), _b_box(gemm)
        b = tuple([tma.describe(mB, *box, own if tiling.spans_row else shared) for mB in weights])
        return cls(a, b, Int32(cute.ceil_div(mA.shape[1], TILE_K)))


class Ahead(NamedTuple):
    """What to bring into L2: a tile of A by its first row, and one of B by its first column. Negative is none."""

    row: Int32 | None = None
    column: Int32 | None = None


def _b_shape(gemm: Gemm, halved: bool) -> tuple[int, int]:
    columns = gemm.tiling.columns // (1 + halved)
    return (columns, TILE_K) if gemm.k_major else (TILE_K, columns)


def _b_box(gemm: Gemm) -> tuple[int, int]:
    """Of one copy."""
    return _b_shape(gemm, gemm.tiling.paired or gemm.gated)


class Pipeline(Invariant):
    def __init__(self, gemm: Gemm, smem: cutlass.memory.SmemAllocator, stages: int, readers: int) -> None:
        """`readers` is the number of arrivals that free a stage."""
        self.gemm, self.cluster, self.dtype = gemm, gemm.tiling.cluster, DSL_DTYPES[gemm.dtype]
        self.sA = Tile.allocate(smem, TILE_M, TILE_K, self.dtype, stages)
        self.sB = Tile.allocate(smem, *_b_shape(gemm, gemm.tiling.paired), self.dtype, stages)
        self.full, self.empty = Barriers(smem, stages, 1), Barriers(smem, stages, readers)

    @cute.jit
    def load(
        self, operands: Operands, row: Int32, column: Int32, first_use: Int32, ahead: cutlass.Constexpr[Ahead]
    ) -> None:
        if cutlass.const_expr(self.gemm.tiling.paired and not self.gemm.gated):
            column += cute.arch.block_idx_in_cluster() * (self.gemm.tiling.columns // 2)
        for step in cutlass.range(operands.steps, unroll=1):
            self._load_step(operands, row, column, step * TILE_K, first_use + step)
            self._prefetch_step(operands, ahead, step * TILE_K)

    def _b_corner(self, column: Int32, depth: Int32) -> tuple[Int32, Int32]:
        return (column, depth) if self.gemm.k_major else (depth, column)

    def _b_copy(self, index: Int32 | int, part: int) -> Tile:
        return Tile(self.sB.nth(index).address, *_b_box(self.gemm), self.dtype).nth(part)

    def _prefetch_step(self, operands: Operands, ahead: Ahead, depth: Int32) -> None:
        if ahead.row is not None:
            when(ahead.row >= 0, partial(tma.prefetch_at, operands.a, self.sA, (ahead.row, depth)))
        if ahead.column is not None:
            for b in operands.b:
                corner = self._b_corner(ahead.column, depth)
                when(ahead.column >= 0, partial(tma.prefetch_at, b, self._b_copy(0, 0), corner))

    def _load_step(self, operands: Operands, row: Int32, column: Int32, depth: Int32, use: Int32) -> None:
        index, landed, tiling = self.full.index(use), self.full.at(use), self.gemm.tiling

        def load_a(ctas: int = 1) -> None:
            tma.load_at(operands.a, self.sA.nth(index), (row, depth), landed, ctas)

        def load_b(ctas: int = 1) -> None:
            corner = self._b_corner(column, depth)
            for part, b in enumerate(operands.b):
                if tiling.paired and self.gemm.gated:
                    own = partial(tma.load_at, b, self._b_copy(index, 0), corner, landed)
                    when(cute.arch.block_idx_in_cluster() == part, own)
                else:
                    tma.load_at(b, self._b_copy(index, part), corner, landed, ctas)

        load_shared, load_own = (load_a, load_b) if tiling.spans_row else (load_b, load_a)
        self.empty.wait_for_previous(use)
        self.full.expect(use, self.sA.size + self.sB.size)
        load_own()
        if self.cluster == 1 or tiling.paired:
            load_shared()
        else:
            has_turn = ptx.divide(use, self.cluster)[1] == cute.arch.block_idx_in_cluster()
            when(has_turn, lambda: load_shared(self.cluster))
