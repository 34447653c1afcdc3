"""Adds up the sums of a CTA's warps, and then those of its cluster's CTAs, in a fixed order.

In shared memory, a row of x has a run of sums for every four rows of the weights, and then one of its own squares.
Each row belongs to one CTA, to which the others send their part.
"""

import itertools
from functools import reduce

import cutlass
from cutlass import Boolean, Float32, Int32, cute

from flashnorm.device import ptx
from flashnorm.device.barriers import Barriers
from flashnorm.device.control import Invariant, for_each, when
from flashnorm.device.fragments import add
from flashnorm.device.tiles import lane_index
from flashnorm.gemm.kernels.skinny.config import RUN, STRIP, TILE_ROWS, SkinnyConfig
from flashnorm.gemm.kernels.skinny.weights import WeightSlot, row_of_quad

_RUN_BYTES = 4 * RUN


def row_bytes(config: SkinnyConfig) -> int:
    return 4 * STRIP * config.tiling.strips + _RUN_BYTES


def _total(addresses: list[Int32]) -> list[Float32]:
    return reduce(add, [[ptx.load("shared", address, Float32, RUN)] for address in addresses])[0]


class Totals(Invariant):
    def __init__(self, config: SkinnyConfig, slot: WeightSlot, smem: cutlass.memory.SmemAllocator, rows: Int32) -> None:
        """`rows` of the CTA's exist. A warp's sums go into its slot."""
        self.tiling, self.slot, self.rows, self.row_bytes = config.tiling, slot, rows, row_bytes(config)
        self.splits, self.run_of_squares = config.tiling.splits, STRIP * config.tiling.strips // RUN
        self.runs = self.run_of_squares + (config.norm == "lazy")
        self.most_own_rows = -(-self.tiling.rows // self.splits)
        self.rank, self.barriers = Int32(0), []
        if self.splits > 1:
            size = self.splits * self.most_own_rows * self.row_bytes
            self.inbox = Int32(smem.allocate(size, byte_alignment=16).toint())
            self.rank, self.barriers = Int32(cute.arch.block_idx_in_cluster()), [Barriers(smem, 1, warps=1)]
        self.own_rows = ptx.divide(rows + (self.splits - 1) - self.rank, self.splits)[0]

    def row(self, own_row: Int32) -> Int32:
        return own_row * self.splits + self.rank

    def put(self, sums: cute.Tensor, squares: list[Float32]) -> None:
        cute.arch.sync_warp()
        start, quad, in_quad = self.slot.tiles[0].address, lane_index() >> 2, lane_index() & 3
        places = itertools.product(range(self.tiling.strips), range(self.tiling.tiles), (0, 8), (0, 1))
        for i, (strip, tile, half, odd) in enumerate(places):
            row, column = TILE_ROWS * tile + odd + 2 * in_quad, STRIP * strip + half + row_of_quad()
            ptx.store("shared", start + row * self.row_bytes + 4 * column, [sums[i]])
        for tile, own in enumerate(squares):
            address = start + (TILE_ROWS * tile + quad) * self.row_bytes + _RUN_BYTES * self.run_of_squares
            ptx.store("shared", address + 4 * in_quad, [own])
        cute.arch.sync_threads()

    def _of_warps(self, row: Int32, run: Int32 | int) -> list[Float32]:
        start = self.slot.first + row * self.row_bytes + run * _RUN_BYTES
        return _total([start + warp * self.slot.size for warp in range(self.tiling.warps)])

    def _in_inbox(self, sender: Int32 | int, own_row: Int32, run: Int32 | int) -> Int32:
        return self.inbox + (sender * self.most_own_rows + own_row) * self.row_bytes + run * _RUN_BYTES

    def exchange(self) -> None:
        """A CTA outlives all that is sent to it."""
        if self.splits == 1:
            return
        (arrived,), thread = self.barriers, Int32(cute.arch.thread_idx()[0])

        def send(item: Int32) -> None:
            row, run = ptx.divide(item, self.runs)
            own_row, owner = ptx.divide(row, self.splits)
            place, barrier = self._in_inbox(self.rank, own_row, run), Int32(arrived.first.toint())
            ptx.send(ptx.in_peer(place, owner), self._of_warps(row, run), ptx.in_peer(barrier, owner), Boolean(True))

        when(self.slot.warp == 0, lambda: arrived.expect(0, self.own_rows * (self.splits * self.runs * _RUN_BYTES)))
        for_each(thread, self.rows * self.runs, 32 * self.tiling.warps, send)
        arrived.wait(0)

    def read(self, own_row: Int32, run: Int32 | int) -> list[Float32]:
        if self.splits == 1:
            return self._of_warps(own_row, run)
        return _total([self._in_inbox(sender, own_row, run) for sender in range(self.splits)])
