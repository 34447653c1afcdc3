"""The resident backward kernel's products on Hopper. Each warpgroup has 64 rows of a result, in registers."""

from collections.abc import Iterable

import cutlass
from cutlass import Int32, cute

from flashnorm.attention.kernels.resident.backward import BackwardKernel
from flashnorm.attention.kernels.resident.config import BACKWARD_WARPS, KEY_CHUNK
from flashnorm.device import ptx, tiles
from flashnorm.device import wgmma as mma
from flashnorm.device.barriers import Barriers, initialise_barriers, sync_cluster
from flashnorm.device.control import Invariant
from flashnorm.device.fragments import Fragment
from flashnorm.device.tiles import Tile

_BOTH_WARPGROUPS, _OWN_WARPGROUP = 1, 2  # named barriers; the second is one of two


class Cores(Invariant):
    registers = 240, 24
    counts_in_memory = True
    start_half = None  # there are no registers for a second result

    def __init__(self, smem: cutlass.memory.SmemAllocator, warp: Int32, head_dim: int) -> None:
        self.strip, self.warpgroup, self.head_dim = warp, warp >> 2, head_dim

    def begin(self, barriers: list[Barriers], cluster: int) -> None:
        initialise_barriers(barriers)
        sync_cluster(cluster)

    def end(self, cluster: int) -> None:
        if cluster > 1:
            sync_cluster(cluster)

    def zero(self) -> int:
        return 0

    def sync_rows(self) -> None:
        ptx.fence_for_async_proxy()
        cute.arch.barrier(barrier_id=self.warpgroup + _OWN_WARPGROUP, number_of_threads=128)

    def sync_both(self) -> None:
        ptx.fence_for_async_proxy()
        cute.arch.barrier(barrier_id=_BOTH_WARPGROUPS, number_of_threads=32 * BACKWARD_WARPS)

    def zero_sums(self, index: int) -> cute.Tensor:
        sums = tiles.accumulator(self.head_dim)
        sums.fill(0.0)
        return sums

    def scores(self) -> cute.Tensor:
        return tiles.accumulator(KEY_CHUNK)

    def channels(self, seed: Iterable[Fragment] | None) -> cute.Tensor:
        result = tiles.accumulator(self.head_dim)
        tiles.write_accumulator(result, seed or ())
        return result

    def multiply(
        self, result: cute.Tensor, a: Tile, b: Tile, *, accumulate: bool, transpose_b: bool = False, begun: bool = False
    ) -> None:
        mma.start(result, a.row_block(self.warpgroup), b.tensor(), accumulate=accumulate, transpose_b=transpose_b)

    def add_transposed(self, sums: cute.Tensor, a: Tile, b: Tile) -> None:
        mma.start(sums, a.columns_from(self.warpgroup), b.tensor(), accumulate=True, transpose_a=True)

    def wait(self, still_running: int = 0) -> None:
        mma.wait(still_running)

    def read(self, result: cute.Tensor) -> list[Fragment]:
        return tiles.read_accumulator(result)


class ResidentBackward(BackwardKernel):
    cores = Cores
