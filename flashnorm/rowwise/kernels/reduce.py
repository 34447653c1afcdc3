"""Adds up the partial sums of every weight's and bias's gradient, in a fixed order."""

from collections.abc import Sequence

import cutlass
import torch
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute

from flashnorm.device import ptx
from flashnorm.device.dependent_launch import IS_SUPPORTED, wait_at_start
from flashnorm.device.vectors import Vector, address_of
from flashnorm.rowwise.kernels.config import MOST_SUMMING_WARPS, TERMS_IN_FLIGHT

_CHANNELS = 32  # that a CTA sums, one for each lane


class SumParameterGradients:
    def __init__(self, dtypes: tuple[torch.dtype, ...]) -> None:
        self.dtypes = dtypes

    @cute.jit
    def __call__(
        self, parts: cute.Tensor, gradients: Sequence[cute.Tensor], largest: Int32, warps: Int32, stream: CUstream
    ) -> None:
        """`parts` is [parameter, part, head, channel]. A gradient with fewer heads sums runs of neighbouring ones.
        One with room for n parts sums every n-th. A CTA's `warps` take the terms in turn."""
        self.sum_parameter_gradients(parts, gradients, warps).launch(
            grid=(cute.ceil_div(largest, _CHANNELS), len(self.dtypes), 1),
            block=(_CHANNELS, warps, 1),
            max_number_threads=(_CHANNELS, MOST_SUMMING_WARPS, 1),
            use_pdl=IS_SUPPORTED.get(),
            stream=stream,
        )

    @cute.kernel
    def sum_parameter_gradients(self, mParts: cute.Tensor, gradients: Sequence[cute.Tensor], warps: Int32) -> None:
        wait_at_start()
        block, parameter, _ = cute.arch.block_idx()
        layout = cute.make_layout((MOST_SUMMING_WARPS, _CHANNELS), stride=(_CHANNELS, 1))
        sSums, first = cutlass.memory.SmemAllocator().allocate_tensor(Float32, layout), block * _CHANNELS
        for index in cutlass.range_constexpr(len(self.dtypes)):
            if (parameter == index) & (first < cute.size(gradients[index])):
                self.sum_channels(mParts[index, None, None, None], gradients[index], first, warps, sSums)

    @cute.jit
    def sum_channels(
        self, mParts: cute.Tensor, mGradient: cute.Tensor, first: Int32, warps: Int32, sSums: cute.Tensor
    ) -> None:
        lane, warp, _ = cute.arch.thread_idx()
        parts, heads, channels = mParts.shape
        size, width = cute.size(mGradient), heads * channels
        run, stride = cutlass.max(width // size, 1), cutlass.max(size // width, 1)
        element = cutlass.min(first + lane, size - 1)
        first_part, first_head, channel = element // width, element % width // channels * run, element % channels
        total, terms = Float32(0.0), (parts - first_part + stride - 1) // stride * run
        # A warp steps through the parts and the run, since dividing would cost the most.
        dtype, unit = mParts.element_type, mParts.element_type.width // 8
        part_bytes, head_bytes = Int64(mParts.stride[0]) * (unit * stride), Int64(mParts.stride[1]) * unit
        step, carry = warps // run * part_bytes + warps % run * head_bytes, part_bytes - run * head_bytes
        head, head_step = warp % run, warps % run
        address = address_of(mParts, first_part + warp // run * stride, first_head + head, channel)
        for done in cutlass.range(warp, terms, warps * TERMS_IN_FLIGHT, unroll=1):
            values = []
            for i in cutlass.range_constexpr(TERMS_IN_FLIGHT):
                values += Vector.load(address, dtype, 1, done + i * warps < terms).values()
                head += head_step
                address += ptx.select(head < run, step, step + carry, Int64)
                head = ptx.select(head < run, head, head - run, Int32)
            total += sum(values[1:], values[0])
        sSums[warp, lane] = total
        cute.arch.sync_threads()
        if (warp == 0) & (first + lane < size):
            for other in cutlass.range(1, warps, unroll=8):
                total += sSums[other, lane]
            mGradient[first + lane] = total.to(mGradient.element_type)
