"""Adds up the parts of dK and of dV, in a fixed order. Each has been through the norm's backward, which is linear."""

from collections.abc import Sequence

from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, cute

from flashnorm.device import ptx, vectors
from flashnorm.device.control import for_each, take_job
from flashnorm.device.dependent_launch import IS_SUPPORTED, wait_at_start
from flashnorm.device.vectors import Vector, address_of

_THREADS, _TERMS_IN_FLIGHT = 128, 8

# [split and batch, row, head, channel], and their total with fewer splits or heads. Neighbouring heads are summed.
Job = tuple[cute.Tensor, cute.Tensor]


class SumKeyParts:
    def __init__(self, config: None) -> None:
        pass

    @cute.jit
    def __call__(self, jobs: Sequence[Job], stream: CUstream) -> None:
        grid = cute.ceil_div(sum(map(_threads, jobs)), _THREADS), 1, 1
        self.sum_key_parts(jobs).launch(grid=grid, block=(_THREADS, 1, 1), use_pdl=IS_SUPPORTED.get(), stream=stream)

    @cute.kernel
    def sum_key_parts(self, jobs: Sequence[Job]) -> None:
        wait_at_start()
        take_job(jobs, _threads, cute.arch.block_idx()[0] * _THREADS + cute.arch.thread_idx()[0], _sum)


def _threads(job: Job) -> Int32:
    """One for each eight values."""
    batch, rows, heads, channels = job[1].shape
    return Int32(batch * rows * heads * (channels // 8))


def _sum(job: Job, thread: Int32) -> None:
    parts, total = job
    rest, vector = ptx.divide(thread, total.shape[3] // 8)
    rest, head = ptx.divide(rest, total.shape[2])
    batch, row = ptx.divide(rest, total.shape[1])
    splits, group = [ptx.divide(parts.shape[axis], total.shape[axis])[0] for axis in (0, 2)]
    sums = cute.make_rmem_tensor(8, Float32)
    sums.fill(0.0)

    def load(term: Int32) -> Vector:
        split, in_group = ptx.divide(term, group)
        address = address_of(parts, split * total.shape[0] + batch, row, head * group + in_group, 8 * vector)
        return Vector.load(address, parts.element_type, 8, split < splits)

    def add(first: Int32) -> None:
        for loaded in [load(first + i) for i in range(_TERMS_IN_FLIGHT)]:
            for i, x in enumerate(loaded.values()):
                sums[i] += x

    for_each(Int32(0), splits * group, _TERMS_IN_FLIGHT, add)
    address = address_of(total, batch, row, head, 8 * vector)
    vectors.store(address, [sums[i] for i in range(8)], total.element_type, True)
