"""The loss from logits that cuBLAS has written. A CTA takes a row, and puts its gradient in its place."""

import math
import operator
from collections.abc import Callable

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, cute

from flashnorm.device import logits, ptx, vectors
from flashnorm.device.control import Invariant
from flashnorm.device.fragments import across_lanes
from flashnorm.device.tiles import lane_index
from flashnorm.device.vectors import Vector, address_of
from flashnorm.loss.kernels.config import Rows

_WARPS = 32
_STEP = 8 * 32 * _WARPS
_LOWEST = -3.0e38  # finite, so that a stretch of -inf gives no NaN


class _Row(Invariant):
    def __init__(self, matrix: cute.Tensor, width: Int32, rows: Rows, smoothing: Float32, boost: Float32) -> None:
        self.matrix, self.rows, self.smoothing, self.boost = matrix, rows, smoothing, boost
        self.number, self.width = Int32(cute.arch.block_idx()[0]), width
        self.first, self.target = 8 * Int32(cute.arch.thread_idx()[0]), rows.targets[self.number]
        self.shared = Int32(cutlass.memory.SmemAllocator().allocate(3 * 4 * _WARPS, byte_alignment=4).toint())

    def read(self, column: Int32, count: int = 8) -> list[tuple[Float32, Float32 | None]]:
        """With their slopes."""
        vector = Vector.load(
            address_of(self.matrix, self.number, column), self.matrix.element_type, count, Boolean(True)
        )
        return [logits.capped(x, self.rows.softcap) for x in vector.values()]

    def gather(self, column: Int32, peak: Float32, total: Float32, plain: Float32) -> tuple[Float32, ...]:
        """The largest logit, the sum of `exp(logit - peak)`, and that of the logits."""
        values, new_peak = [], peak
        for i, (x, _) in enumerate(self.read(column)):
            values.append(ptx.select(column + i < self.width, x, -math.inf))
            new_peak, plain = ptx.maximum(new_peak, values[-1]), plain + ptx.select(column + i < self.width, x, 0.0)
        return new_peak, sum((logits.exp(x - new_peak) for x in values), total * logits.exp(peak - new_peak)), plain

    def across_cta(self, slot: int, x: Float32, combine: Callable[[Float32, Float32], Float32]) -> Float32:
        start = self.shared + 4 * _WARPS * slot
        ptx.store("shared", start + 4 * cute.arch.warp_idx(), across_lanes([x], 32, combine), lane_index() == 0)
        cute.arch.sync_threads()
        return across_lanes(ptx.load("shared", start + 4 * lane_index(), Float32, 1), 32, combine)[0]

    def finish(self, own_peak: Float32, own_total: Float32, own_plain: Float32) -> tuple[Float32, Float32]:
        """Writes the loss. Returns the peak, and the reciprocal of the sum."""
        word = Int32(cutlass.max(cutlass.min(self.target, self.width - 1), 0))
        logit = ptx.select(word == self.target, self.read(word, 1)[0][0], math.nan)
        peak = self.across_cta(0, own_peak, ptx.maximum)
        total = self.across_cta(1, own_total * logits.exp(own_peak - peak), operator.add)
        mean = self.across_cta(2, own_plain, operator.add) * ptx.reciprocal(Float32(self.width))
        smoothed = ptx.select(self.smoothing > 0.0, self.smoothing * (logit - mean), 0.0)
        loss = ptx.select(self.target < 0, 0.0, (peak - logit) + logits.log(total) + smoothed)
        ptx.store("global", address_of(self.rows.losses, self.number), [loss], self.first == 0)
        return peak, ptx.select(self.target < self.width, ptx.reciprocal(total), math.nan)

    def weight(self) -> Float32:
        ptx.store("global", address_of(self.rows.factors, self.number), [Float32(1.0)], self.first == 0)
        weight = self.boost if self.rows.weights is None else self.boost * self.rows.weights[self.number]
        return ptx.select(self.target < 0, 0.0, weight)

    def differentiate(self, column: Int32, peak: Float32, inverse: Float32, weight: Float32) -> None:
        share, gradients = self.smoothing * ptx.reciprocal(Float32(self.width)), []
        for i, (x, slope) in enumerate(self.read(column)):
            wanted = ptx.select(column + i == self.target, 1.0 - self.smoothing + share, share)
            gradient = ptx.fma(logits.exp(x - peak), inverse, -wanted) * weight
            gradients.append(gradient if slope is None else gradient * slope)
        address = address_of(self.matrix, self.number, column)
        vectors.store(address, gradients, self.matrix.element_type, Boolean(True))


class SoftmaxLoss:
    def __init__(self, config: None) -> None:
        pass

    @cute.jit
    def __call__(
        self, matrix: cute.Tensor, width: Int32, rows: Rows, smoothing: Float32, boost: Float32, stream: CUstream
    ) -> None:
        """The matrix is `width` padded to a multiple of 8. The gradient is written only if `rows` has factors, and is
        `boost` times too large."""
        launcher = self.softmax_loss(matrix, width, rows, smoothing, boost)
        launcher.launch(grid=(matrix.shape[0], 1, 1), block=(32 * _WARPS, 1, 1), stream=stream)

    @cute.kernel
    def softmax_loss(self, matrix: cute.Tensor, width: Int32, rows: Rows, smoothing: Float32, boost: Float32) -> None:
        row = _Row(matrix, width, rows, smoothing, boost)
        peak, total, plain = Float32(_LOWEST), Float32(0.0), Float32(0.0)
        for column in cutlass.range(row.first, row.width, _STEP, unroll=2):
            peak, total, plain = row.gather(column, peak, total, plain)
        peak, inverse = row.finish(peak, total, plain)
        if cutlass.const_expr(rows.factors is not None):
            weight = row.weight()
            for column in cutlass.range(row.first, row.width, _STEP, unroll=2):
                row.differentiate(column, peak, inverse, weight)
