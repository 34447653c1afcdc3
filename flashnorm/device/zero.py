"""Zeroes a workspace. `Tensor.zero_` takes the host more than twice as long as this launch."""

from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, cute

from flashnorm.device import ptx
from flashnorm.device.dependent_launch import IS_SUPPORTED, wait_at_start

_THREADS = 256


class Zero:
    def __init__(self, config: None) -> None:
        pass

    @cute.jit
    def __call__(self, vectors: cute.Tensor, stream: CUstream) -> None:
        """`vectors` is a contiguous int32 [count, 4]."""
        grid = cute.ceil_div(vectors.shape[0], _THREADS), 1, 1
        self.zero(vectors).launch(grid=grid, block=(_THREADS, 1, 1), use_pdl=IS_SUPPORTED.get(), stream=stream)

    @cute.kernel
    def zero(self, mVectors: cute.Tensor) -> None:
        wait_at_start()
        index = cute.arch.block_idx()[0] * _THREADS + cute.arch.thread_idx()[0]
        address = Int64(mVectors.iterator.toint()) + 16 * Int64(index)
        ptx.store("global", address, [Int32(0)] * 4, index < mVectors.shape[0])
