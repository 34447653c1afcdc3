"""Adds up the partial sums of every weight's and bias's gradient, in a fixed order."""

from collections.abc import Sequence

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute

from flashnorm.device import ptx
from flashnorm.device.dependent_launch import IS_SUPPORTED, wait_at_start
from flashnorm.device.vectors import Vector, address_of
from flashnorm.rowwise.kernels.config import MOST_SUMMING_WARPS, TERMS_IN_FLIGHT, SumConfig


class SumParameterGradients:
    def __init__(self, config: SumConfig) -> None:
        self.dtypes, self.vector = config

    @cute.jit
    def __call__(
        self, parts: cute.Tensor, gradients: Sequence[cute.Tensor], largest: Int32, warps: Int32, stream: CUstream
    ) -> None:
        """`parts` is [parameter, part, head, channel]. A gradient with fewer heads sums runs of neighbouring ones.
        One with room for n parts sums every n-th. A CTA's `warps` take the terms in turn."""
        self.sum_parameter_gradients(parts, gradients, warps).launch(
            grid=(cute.ceil_div(largest, 32 * self.vector), len(self.dtypes), 1),
            block=(32, warps, 1),
            max_number_threads=(32, MOST_SUMMING_WARPS, 1),
            use_pdl=IS_SUPPORTED.get(),
            stream=stream,
        )

    @cute.kernel
    def sum_parameter_gradients(self, mParts: cute.Tensor, gradients: Sequence[cute.Tensor], warps: Int32) -> None:
        wait_at_start()
        block, parameter, _ = cute.arch.block_idx()
        layout = cute.make_layout((32, self.vector, MOST_SUMMING_WARPS))
        sSums, first = cutlass.memory.SmemAllocator().allocate_tensor(Float32, layout), block * 32 * self.vector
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
        element = cutlass.min(first + lane * self.vector, size - self.vector)
        first_part, first_head, channel = element // width, element % width // channels * run, element % channels
        totals, terms = cute.make_rmem_tensor(self.vector, Float32), (parts - first_part + stride - 1) // stride * run
        totals.fill(0.0)
        # A warp steps through the parts and the run, since dividing would cost the most.
        dtype, unit = mParts.element_type, mParts.element_type.width // 8
        part_bytes, head_bytes = Int64(mParts.stride[0]) * (unit * stride), Int64(mParts.stride[1]) * unit
        step, carry = warps // run * part_bytes + warps % run * head_bytes, part_bytes - run * head_bytes
        head, head_step = warp % run, warps % run
        address = address_of(mParts, first_part + warp // run * stride, first_head + head, channel)
        for done in cutlass.range(warp, terms, warps * TERMS_IN_FLIGHT, unroll=1):
            values = []
            for i in cutlass.range_constexpr(TERMS_IN_FLIGHT):
                values.append(Vector.load(address, dtype, self.vector, done + i * warps < terms).values())
                head += head_step
                address += ptx.select(head < run, step, step + carry, Int64)
                head = ptx.select(head < run, head, head - run, Int32)
            for i in cutlass.range_constexpr(self.vector):
                totals[i] += sum([x[i] for x in values[1:]], values[0][i])
        for i in cutlass.range_constexpr(self.vector):
            sSums[lane, i, warp] = totals[i]
        cute.arch.sync_threads()
        for own in cutlass.range(warp, self.vector, warps, unroll=1):
            total = sSums[lane, own, 0]
            for other in cutlass.range(1, warps, unroll=8):
                total += sSums[lane, own, other]
            if first + lane * self.vector < size:
                mGradient[element + own] = total.to(mGradient.element_type)
