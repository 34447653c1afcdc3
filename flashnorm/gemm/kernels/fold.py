"""Folds a norm's weight and bias into the layers that follow it. A warp takes a row of W.

    W' = W * weight        row sums = W' @ 1, of the rounded W'        bias' = W @ bias + the layer's own

In fp16, W' could leave the format's range, so each row is also scaled by a power of two.
"""

import operator
from collections.abc import Callable, Sequence

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, cute

from flashnorm.device import ptx
from flashnorm.device.control import Invariant
from flashnorm.device.dependent_launch import IS_SUPPORTED, wait_at_start
from flashnorm.device.fragments import across_lanes
from flashnorm.device.tiles import lane_index
from flashnorm.device.vectors import Vector, address_of
from flashnorm.gemm.kernels.config import FoldConfig, FoldLayer

WARPS = 4
_IN_FLIGHT = 4  # vectors of one lane
_EXPONENT, _ONE = 0x7F800000, 1 << 23  # the field of an fp32, and its unit
_PEAK, _ROW_SUM, _BIAS = range(3)


class FoldWeight:
    def __init__(self, config: FoldConfig) -> None:
        self.config = config

    @cute.jit
    def __call__(
        self,
        layers: Sequence[FoldLayer],
        norm_weight: cute.Tensor | None,
        norm_bias: cute.Tensor | None,
        weight_offset: Float32,
        rows: Int32,
        stream: CUstream,
    ) -> None:
        """The norm's weight and bias are one row each. `rows` are those of all the weights together."""
        self.fold_weight(layers, norm_weight, norm_bias, weight_offset).launch(
            grid=(cute.ceil_div(rows, WARPS), 1, 1), block=(32 * WARPS, 1, 1), use_pdl=IS_SUPPORTED.get(), stream=stream
        )

    @cute.kernel
    def fold_weight(
        self,
        layers: Sequence[FoldLayer],
        mWeight: cute.Tensor | None,
        mBias: cute.Tensor | None,
        weight_offset: Float32,
    ) -> None:
        wait_at_start()
        row = cute.arch.block_idx()[0] * WARPS + cute.arch.make_warp_uniform(cute.arch.warp_idx())
        for index in cutlass.range_constexpr(len(layers)):
            layer = layers[index]
            if (row >= 0) & (row < layer.terms.shape[1]):
                matrices = layer.weight, mWeight, mBias, layer.folded
                RowFold(self.config, matrices, weight_offset, row).run(layer.bias, layer.terms)
            row -= layer.terms.shape[1]


class RowFold(Invariant):
    def __init__(self, config: FoldConfig, matrices: Sequence[cute.Tensor], weight_offset: Float32, row: Int32) -> None:
        self.config, self.weight_offset, self.row = config, weight_offset, row
        self.mW, self.mWeight, self.mBias, self.mFolded = matrices
        self.totals = cute.make_rmem_tensor(3, Float32)
        self.totals.fill(0.0)

    def run(self, mBias: cute.Tensor | None, mTerms: cute.Tensor) -> None:
        factor = inverse = Float32(1.0)
        if self.config.scaled:
            self.walk(self.find_peak)
            peak = across_lanes([self.totals[_PEAK]], 32, ptx.maximum)[0]
            exponent = Int32(cutlass.max(ptx.bits_of(peak) & _EXPONENT, 40 * _ONE)) - 13 * _ONE  # the peak goes to 2¹³
            factor, inverse = ptx.float_of(254 * _ONE - exponent), ptx.float_of(exponent)
        self.walk(lambda *vectors: self.fold(factor, *vectors))
        row_sum, bias = across_lanes([self.totals[_ROW_SUM], self.totals[_BIAS]], 32, operator.add)
        for index, term in enumerate((inverse, row_sum, bias if mBias is None else bias + Float32(mBias[self.row]))):
            ptx.store("global", address_of(mTerms, index, self.row), [term], lane_index() == 0)

    @cute.jit
    def walk(self, action: cutlass.Constexpr[Callable[..., None]]) -> None:
        for first in cutlass.range(0, self.mW.shape[1], 256 * _IN_FLIGHT, unroll=1):
            self.visit(first + 8 * lane_index(), action)

    def visit(self, first: Int32, action: Callable[..., None]) -> None:
        def load(matrix: cute.Tensor, row: Int32 | int, column: Int32) -> Vector:
            return Vector.load(address_of(matrix, row, column), matrix.element_type, 8, column < matrix.shape[1])

        loaded = []
        for column in (first + 256 * i for i in range(_IN_FLIGHT)):
            weight, bias = (None if x is None else load(x, 0, column) for x in (self.mWeight, self.mBias))
            loaded.append((column, load(self.mW, self.row, column), weight, bias))
        for column, w, weight, bias in loaded:
            values = w.values()
            if weight is not None:
                values = [x * (gamma + self.weight_offset) for x, gamma in zip(values, weight.values(), strict=True)]
            action(column, values, [] if bias is None else list(zip(w.values(), bias.values(), strict=True)))

    def find_peak(self, column: Int32, weighted: list[Float32], _: object) -> None:
        for x in weighted:
            self.totals[_PEAK] = ptx.maximum(self.totals[_PEAK], ptx.absolute(x))

    def fold(
        self, factor: Float32, column: Int32, values: list[Float32], biased: list[tuple[Float32, Float32]]
    ) -> None:
        if self.mFolded is not None:
            dtype, exists = self.mW.element_type, Boolean(column < self.mW.shape[1])
            values = [x * factor for x in values] if self.config.scaled else values
            words = [ptx.pack(values[i], values[i + 1], dtype) for i in range(0, 8, 2)]
            ptx.store("global", address_of(self.mFolded, self.row, column), words, exists)
            values = Vector(words, dtype, 8).values()
        if self.config.norm.centred:
            self.totals[_ROW_SUM] += sum(values[1:], values[0])
        for w, beta in biased:
            self.totals[_BIAS] = ptx.fma(w, beta, self.totals[_BIAS])
