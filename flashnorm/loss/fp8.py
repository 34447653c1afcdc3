"""The two products with the logits' gradient, in FP8.

A rare word's gradient is many powers of two below a common one's, and an optimiser such as Adam gives it the same
weight. So each word has a scale of its own, which takes a pass that measures them.
"""

from functools import partial

import torch
from torch import Tensor

from flashnorm.gemm import fp8, heuristics, launches
from flashnorm.gemm.kernels.config import Fp8Job, Fp8Target
from flashnorm.gemm.products import Product
from flashnorm.loss.call import ROWS_OF_A_CLUSTER, Call, Head
from flashnorm.runtime.program import Builder
from flashnorm.runtime.views import View


def words_in_fp8(call: Call) -> int:
    """The few that remain stay in 16 bits."""
    return int(call.words // 16 * 16)


def chunk_rows(gradients: Head | None, usual: int) -> int:
    """Under a trained head, a chunk and its two copies take the memory of a usual one."""
    if gradients is None or not gradients.weights[0]:
        return usual
    return min(-(-usual // (2 * ROWS_OF_A_CLUSTER)) * ROWS_OF_A_CLUSTER, usual)


def precision(build: Builder, call: Call, gradients: Head | None, rows: int) -> str:
    """As in `Route`, for chunks of so many rows."""
    products = 0 if gradients is None else bool(gradients.inputs[0]) + bool(gradients.weights[0])
    if not call.fp8 or products == 0:
        return ""
    words, depth = words_in_fp8(call), call.head.inputs[0].shape[1]
    pays = heuristics.fp8_pays_in_head(rows, call.rows, words, depth, products, heuristics.H200_COSTS)
    reason = fp8.obstacle(build.gpu.generation, call.clearance, rows, [words, depth])
    return reason or fp8.if_faster(call.clearance, build.by_size(fp8.IN_FP8, pays))


def _add_to_input_gradient(
    adds: bool, a: Tensor, b: Tensor, of_rows: Tensor, of_all: Tensor, term: Tensor, out: Tensor
) -> None:
    fp8.multiply(a, b, torch.ones_like(of_all), of_all, term)
    out.addcmul_(term, of_rows[:, None]) if adds else torch.mul(term, of_rows[:, None], out=out)


class Fp8Products:
    def __init__(self, build: Builder, weight: View, chunk: int, has_input_gradient: bool) -> None:
        """`weight` has only the words that take FP8."""
        self.build, self.weight = build, None
        if has_input_gradient:
            self.term = build.scratch((chunk, weight.shape[1]), torch.float32)
            self.weight = (quantiser := fp8.Quantiser(build)).transposed(weight)
            quantiser.flush()

    def add(
        self, matrix: View, factors: View, x: View, dx: View | None, dweight: View | None, adds: tuple[bool, bool]
    ) -> None:
        """`dx (+)= matrix @ weight` and `dweight (+)= (factors * matrix).T @ x`"""
        build, quantiser = self.build, fp8.Quantiser(self.build)
        by_rows = None if dx is None else quantiser.targets([matrix])[0].by_rows
        transposed = None if dweight is None else quantiser.room_to_transpose(matrix, scales=matrix.shape[1])
        target = Fp8Target(by_rows, transposed, factors=transposed and factors)
        fp8.add_passes(build, [Fp8Job([build.matrix(matrix)], [target])], guesses=False)
        if dx is not None and self.weight is not None:
            rows, term = quantiser.joined([matrix], are_weights=False), self.term.narrow(0, 0, dx.shape[0])
            operands = rows.values, self.weight.values, rows.scales, self.weight.scales.narrow(0, 0, 1)
            build.call(partial(_add_to_input_gradient, adds[0]), *operands, term, dx)
        if dweight is not None:
            quantiser.transposed(x)
            if dweight.dtype != x.dtype and not adds[1]:  # without an addend, our GEMM writes only 16 bits
                build.zero([dweight])
            addend = dweight if adds[1] or dweight.dtype != x.dtype else None
            launches.add_sum(build, Product([matrix.T], [x.T], fp8=quantiser), addend, dweight)
