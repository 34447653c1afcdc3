"""The resident backward kernel's products on Blackwell. Every result is in tensor memory.

The eight warps meet before each `multiply`, and the first starts it. All wait for it and for the `add_transposed` that
may follow before they meet again, so two barriers suffice and no warp can miss a phase.

The first warp starts half of a product as soon as half of its operand is written. The others only arrive for that, and
write on. That half has no commit of its own: the next one covers it. A meeting of all lies between any two such starts.
"""

from collections.abc import Iterable
from typing import Any

import cutlass
from cutlass import Int32, cute

from flashnorm.attention.kernels.resident.backward import BackwardKernel
from flashnorm.attention.kernels.resident.config import BACKWARD_WARPS, KEY_CHUNK
from flashnorm.device import ptx, tiles
from flashnorm.device import tcgen05 as mma
from flashnorm.device.barriers import Barriers
from flashnorm.device.control import Invariant, when
from flashnorm.device.fragments import Fragment
from flashnorm.device.records import RegisterInt
from flashnorm.device.tiles import Tile

_BOTH_WARPGROUPS, _HALF_WRITTEN = 1, 2  # named barriers
_THREADS = 32 * BACKWARD_WARPS


def _release_writes() -> None:
    mma.wait_for_writes()
    ptx.fence_for_async_proxy()
    mma.fence_before_sync()


def _at_half(action: str) -> None:
    """Not `aligned`: warps with and without a mask come here by different instructions."""
    ptx.asm(f"barrier.{action} {_HALF_WRITTEN}, {_THREADS};", [])


class Cores(Invariant):
    registers = 232, 40
    counts_in_memory = False

    def __init__(self, smem: cutlass.memory.SmemAllocator, warp: Int32, head_dim: int) -> None:
        self.warp, self.memory = warp, mma.TensorMemory(smem)
        # Not from `warp`: what derives from that takes uniform registers, which the descriptors need.
        self.strip = mma.strip_of(Int32(cute.arch.thread_idx()[0]) >> 5)
        self.for_scores, self.for_channels = self.memory.allocate(KEY_CHUNK), self.memory.allocate(head_dim)
        self.sums = self.memory.allocate(head_dim, 256 // head_dim)
        self.done, self.started = mma.Handover(smem, 2, 1), RegisterInt()

    def begin(self, barriers: list[Barriers], cluster: int) -> None:
        self.memory.begin([*barriers, self.done], cluster)

    def end(self, cluster: int) -> None:
        self.memory.end(cluster)

    def zero(self) -> Int32:
        return self.memory.zero()

    def sync_rows(self) -> None:
        """`multiply` does that."""

    def sync_both(self) -> None:
        _release_writes()
        cute.arch.barrier(barrier_id=_BOTH_WARPGROUPS, number_of_threads=_THREADS)
        mma.fence_after_sync()

    def zero_sums(self, index: int) -> mma.Region:
        self.sums.nth(index).rows(self.strip).clear()
        return self.sums.nth(index)

    def scores(self) -> mma.Region:
        return self.for_scores

    def channels(self, seed: Iterable[Fragment] | None) -> mma.Region:
        self.for_channels.rows(self.strip).write(seed or ())
        return self.for_channels

    def _start(self, result: mma.Region, a: Tile, b: Tile, **options: Any) -> None:
        use = self.started.add(1)

        def start() -> None:
            mma.start(result, a, b, **options)
            mma.commit(self.done, use)
            cute.arch.sync_warp()

        when(self.warp == 0, start)

    def start_half(self, result: mma.Region, a: Tile, b: Tile, *, accumulate: bool, transpose_b: bool = False) -> None:
        def start() -> None:
            _at_half("sync")
            mma.fence_after_sync()
            mma.start(result, a, b, accumulate=accumulate, transpose_b=transpose_b, terms=slice(a.columns // 2))

        cute.arch.sync_warp()
        _release_writes()
        when(self.warp == 0, start)
        when(self.warp != 0, lambda: _at_half("arrive"))
        cute.arch.sync_warp()

    def multiply(
        self, result: mma.Region, a: Tile, b: Tile, *, accumulate: bool, transpose_b: bool = False, begun: bool = False
    ) -> None:
        self.sync_both()
        terms = slice(a.columns // 2 * begun, None)
        self._start(result, a, b, accumulate=accumulate or begun, transpose_b=transpose_b, terms=terms)

    def add_transposed(self, sums: mma.Region, a: Tile, b: Tile) -> None:
        self._start(sums, a, b, accumulate=True, transpose_a=True)

    def wait(self, still_running: int = 0) -> None:
        for later in range(2 - still_running):
            self.done.wait_for_previous(self.started.read() + later)

    def read(self, result: mma.Region) -> list[Fragment]:
        return tiles.read_accumulator(result.rows(self.strip).load())


class ResidentBackward(BackwardKernel):
    cores = Cores
