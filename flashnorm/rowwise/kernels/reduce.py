"""Adds up the partial sums of every weight's and bias's gradient, in a fixed order."""

import operator
from collections.abc import Sequence

import cutlass
import torch
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute

from flashnorm.device import ptx
from flashnorm.device.fragments import across_lanes

SIDE = 32  # a CTA sums this many channels, with this many warps
_IN_FLIGHT = 16  # loads of one thread


class SumParameterGradients:
    def __init__(self, dtypes: tuple[torch.dtype, ...]) -> None:
        self.dtypes = dtypes

    @cute.jit
    def __call__(self, parts: cute.Tensor, gradients: Sequence[cute.Tensor], largest: Int32, stream: CUstream) -> None:
        """`parts` is [parameter, part, head, channel]. A gradient with fewer heads sums runs of neighbouring ones.
        One with room for n parts sums every n-th."""
        self.sum_parameter_gradients(parts, gradients).launch(
            grid=(cute.ceil_div(largest, SIDE), len(self.dtypes), 1),
            block=(SIDE, SIDE, 1),
            stream=stream,
        )

    @cute.kernel
    def sum_parameter_gradients(self, mParts: cute.Tensor, gradients: Sequence[cute.Tensor]) -> None:
        block, parameter, _ = cute.arch.block_idx()
        padded = cute.make_layout((SIDE, SIDE), stride=(SIDE + 1, 1))
        sSums = cutlass.memory.SmemAllocator().allocate_tensor(Float32, padded)
        for index in cutlass.range_constexpr(len(self.dtypes)):
            if (parameter == index) & (block * SIDE < cute.size(gradients[index])):
                self.sum_channels(mParts[index, None, None, None], gradients[index], block * SIDE, sSums)

    @cute.jit
    def sum_channels(self, mParts: cute.Tensor, mGradient: cute.Tensor, first: Int32, sSums: cute.Tensor) -> None:
        lane, warp, _ = cute.arch.thread_idx()
        parts, heads, channels = mParts.shape
        size, width = cute.size(mGradient), heads * channels
        run, stride = cutlass.max(width // size, 1), cutlass.max(size // width, 1)
        element = cutlass.min(first + lane, size - 1)
        first_part, first_head, channel = element // width, element % width // channels * run, element % channels
        total, terms = Float32(0.0), (parts - first_part + stride - 1) // stride * run
        # A warp takes every 32nd term. It steps through the parts and the run, since dividing would cost the most.
        part_bytes, head_bytes = Int64(mParts.stride[0]) * (4 * stride), Int64(mParts.stride[1]) * 4
        step, carry = SIDE // run * part_bytes + SIDE % run * head_bytes, part_bytes - run * head_bytes
        head = warp % run
        start = mParts.iterator + mParts.layout((first_part + warp // run * stride, first_head + head, channel))
        address = Int64(start.toint())
        for done in cutlass.range(warp, terms, SIDE * _IN_FLIGHT, unroll=1):
            values = []
            for i in cutlass.range_constexpr(_IN_FLIGHT):
                values += ptx.load_or(0.0, address, done + i * SIDE < terms)
                head += SIDE % run
                address += ptx.select(head < run, step, step + carry, Int64)
                head = ptx.select(head < run, head, head - run, Int32)
            total += sum(values[1:], values[0])
        sSums[warp, lane] = total
        cute.arch.sync_threads()
        total = across_lanes([sSums[lane, warp]], SIDE, operator.add)[0]
        if (lane == 0) & (first + warp < size):
            mGradient[first + warp] = total.to(mGradient.element_type)
