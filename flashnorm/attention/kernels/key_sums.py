"""Adds up the parts of dK and of dV, in a fixed order. Each has been through the norm's backward, which is linear."""

from collections.abc import Sequence

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute

from flashnorm.device import ptx, vectors
from flashnorm.device.control import take_job
from flashnorm.device.dependent_launch import IS_SUPPORTED, wait_at_start
from flashnorm.device.vectors import Vector, address_of

_THREADS, _TERMS_IN_FLIGHT = 128, 4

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


@cute.jit
def _sum(job: cutlass.Constexpr[Job], thread: Int32) -> None:
    parts, total = job
    rest, vector = ptx.divide(thread, total.shape[3] // 8)
    rest, head = ptx.divide(rest, total.shape[2])
    batch, row = ptx.divide(rest, total.shape[1])
    splits, group = ptx.divide(parts.shape[0], total.shape[0])[0], ptx.divide(parts.shape[2], total.shape[2])[0]
    sums = cute.make_rmem_tensor(8, Float32)
    sums.fill(0.0)
    # It steps through the terms, since dividing would take longer than loading them.
    address, left_in_group = address_of(parts, batch, row, head * group, 8 * vector), group
    next_head = 2 * Int64(parts.stride[2])
    next_split = 2 * Int64(parts.stride[0]) * total.shape[0] - next_head * (group - 1)
    for first in cutlass.range(0, splits * group, _TERMS_IN_FLIGHT, unroll=1):
        loaded = []
        for i in cutlass.range_constexpr(_TERMS_IN_FLIGHT):
            loaded += [Vector.load(address, parts.element_type, 8, first + i < splits * group)]
            address += ptx.select(left_in_group == 1, next_split, next_head, Int64)
            left_in_group = ptx.select(left_in_group == 1, group, left_in_group - 1, Int32)
        _add(sums, loaded)
    vectors.store(
        address_of(total, batch, row, head, 8 * vector), [sums[i] for i in range(8)], total.element_type, True
    )


def _add(sums: cute.Tensor, terms: Sequence[Vector]) -> None:
    for term in terms:
        for i, x in enumerate(term.values()):
            sums[i] += x
