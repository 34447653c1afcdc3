"""The mean of the rows' losses, by one CTA. PyTorch would take four launches."""

import operator

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, cute

from flashnorm.device import ptx
from flashnorm.device.dependent_launch import IS_SUPPORTED, wait_at_start
from flashnorm.device.fragments import across_lanes
from flashnorm.device.tiles import lane_index
from flashnorm.loss.kernels.config import Rows
from flashnorm.loss.kernels.rows import target_of

_THREADS = 1024


class MeanLoss:
    def __init__(self, config: None) -> None:
        pass

    @cute.jit
    def __call__(self, losses: cute.Tensor, rows: Rows, count: cute.Tensor, out: cute.Tensor, stream: CUstream) -> None:
        """With no row to count it is NaN, as in PyTorch."""
        self.mean_loss(losses, rows, count, out).launch(
            grid=(1, 1, 1), block=(_THREADS, 1, 1), use_pdl=IS_SUPPORTED.get(), stream=stream
        )

    @cute.kernel
    def mean_loss(self, mLosses: cute.Tensor, rows: Rows, mCount: cute.Tensor, mOut: cute.Tensor) -> None:
        wait_at_start()
        shared = Int32(cutlass.memory.SmemAllocator().allocate(8 * 32, byte_alignment=8).toint())
        thread, total, count = Int32(cute.arch.thread_idx()[0]), Float32(0.0), Float32(0.0)
        for row in cutlass.range(thread, mLosses.shape[0], _THREADS, unroll=8):
            total += mLosses[row]
            count += ptx.select(target_of(rows, row) < 0, 0.0, 1.0)
        of_warp = across_lanes([total, count], 32, operator.add)
        ptx.store("shared", shared + 8 * (thread >> 5), of_warp, lane_index() == 0)
        cute.arch.sync_threads()
        total, count = across_lanes(ptx.load("shared", shared + 8 * lane_index(), Float32, 2), 32, operator.add)
        if thread == 0:
            mCount[0], mOut[0] = count, total / count
