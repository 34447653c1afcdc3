"""Adds up the partial sums of every weight's and bias's gradient, in one launch and in a fixed order."""

import operator
from collections.abc import Sequence

import cutlass
import torch
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, cute

from flashnorm.device.dtypes import stand_in
from flashnorm.device.pieces import across_lanes

SIDE = 32  # a CTA sums this many channels, with this many warps


class SumParameterGradients:
    def __init__(self, dtypes: tuple[torch.dtype, ...]) -> None:
        self.dtypes = dtypes

    def stand_ins(self) -> tuple[object, ...]:
        return stand_in(torch.float32, 4), tuple(stand_in(dtype, 1) for dtype in self.dtypes)

    @cute.jit
    def __call__(self, parts: cute.Tensor, gradients: Sequence[cute.Tensor], stream: CUstream) -> None:
        """`parts` is [parameter, part, head, channel]. A gradient with fewer heads sums runs of neighbouring ones."""
        self.sum_parameter_gradients(parts, gradients).launch(
            grid=(cute.ceil_div(parts.shape[2] * parts.shape[3], SIDE), len(self.dtypes), 1),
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
        run = heads * channels // cute.size(mGradient)
        element = cutlass.min(first + lane, cute.size(mGradient) - 1)
        first_head, channel = element // channels * run, element % channels
        total = Float32(0.0)
        for term in cutlass.range(warp, parts * run, SIDE, unroll=8):
            total += mParts[term // run, first_head + term % run, channel]
        sSums[warp, lane] = total
        cute.arch.sync_threads()
        total = across_lanes([sSums[lane, warp]], SIDE, operator.add)[0]
        if (lane == 0) & (first + warp < cute.size(mGradient)):
            mGradient[first + warp] = total.to(mGradient.element_type)
