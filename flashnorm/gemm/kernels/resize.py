"""Copies several matrices into larger or smaller ones in one launch. Their rows may start anywhere."""

from collections.abc import Sequence

from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64, cute

from flashnorm.device import ptx, vectors
from flashnorm.device.control import take_job
from flashnorm.device.dependent_launch import IS_SUPPORTED, wait_at_start
from flashnorm.device.tiles import lane_index
from flashnorm.device.vectors import Vector, address_of
from flashnorm.gemm.kernels.config import Resizing

_WARPS, _STRETCH = 8, 512  # a warp takes so many values of one row, and its lanes take neighbours


class Resize:
    def __init__(self, config: None) -> None:
        pass

    @cute.jit
    def __call__(self, jobs: Sequence[Resizing], stream: CUstream) -> None:
        grid = cute.ceil_div(sum(map(_warps, jobs)), _WARPS), 1, 1
        self.resize(jobs).launch(grid=grid, block=(32 * _WARPS, 1, 1), use_pdl=IS_SUPPORTED.get(), stream=stream)

    @cute.kernel
    def resize(self, jobs: Sequence[Resizing]) -> None:
        wait_at_start()
        take_job(jobs, _warps, cute.arch.block_idx()[0] * _WARPS + (cute.arch.thread_idx()[0] >> 5), _copy)


def _stretches(job: Resizing) -> Int32:
    return Int32(cute.ceil_div(job.destination.shape[1], _STRETCH))


def _warps(job: Resizing) -> Int32:
    return Int32(job.destination.shape[0]) * _stretches(job)


def _copy(job: Resizing, warp: Int32) -> None:
    row, stretch = ptx.divide(warp, _stretches(job))
    first = stretch * _STRETCH + lane_index()

    def places(x: cute.Tensor) -> list[tuple[Int64, Boolean]]:
        start, left = address_of(x, row, first), ptx.select(row < x.shape[0], x.shape[1] - first, 0, Int32)
        return [(start + step * x.element_type.width // 8, step < left) for step in range(0, _STRETCH, 32)]

    def read(x: cute.Tensor) -> list[Float32]:
        return [Vector.load(address, x.element_type, 1, exists).values()[0] for address, exists in places(x)]

    terms = [read(x) for x in (job.source, job.addend) if x is not None]
    for (address, exists), (value, *rest) in zip(places(job.destination), zip(*terms, strict=True), strict=True):
        vectors.store(address, [sum(rest, value)], job.destination.element_type, exists)
