"""The kernel. A CTA takes some rows of a weight for the whole depth, straight from global memory into `mma.sync`.

The weight is the MMA's A and x its B. A lane loads whole vectors of both at the same depth, so the MMA's columns need
not be in their order.
"""

import itertools
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, cute

from flashnorm.device import ptx, vectors, warp_mma
from flashnorm.device.control import Invariant, for_each
from flashnorm.device.dependent_launch import PREFETCHED_BYTES, wait_for_previous_kernel
from flashnorm.device.dtypes import DSL_DTYPES
from flashnorm.device.fragments import add
from flashnorm.device.hidden import HiddenUnits
from flashnorm.device.tiles import lane_index
from flashnorm.gemm.kernels.skinny.config import STRIP, TILE_ROWS, WARPS, SkinnyConfig, SkinnyTensors
from flashnorm.gemm.kernels.skinny.matrices import STREAMED, Matrix, as_pairs, picked, rounded
from flashnorm.gemm.kernels.skinny.norm import InputNorm

_THREADS, _QUAD_DEPTH, _RUN = 32 * WARPS, 32, 4  # the last is the columns that a thread finishes at a time


class SkinnyLinear:
    def __init__(self, config: SkinnyConfig) -> None:
        self.config = config

    @cute.jit
    def __call__(self, tensors: SkinnyTensors, ctas: Int32, prefetched_bytes: Int32, stream: CUstream) -> None:
        """`prefetched_bytes` are of each row of a weight."""
        self.skinny_linear(tensors, prefetched_bytes).launch(
            grid=(ctas, 1, 1), block=(_THREADS, 1, 1), stream=stream, use_pdl=True
        )

    @cute.kernel
    def skinny_linear(self, tensors: SkinnyTensors, prefetched_bytes: Int32) -> None:
        Cta(self.config, tensors).run(prefetched_bytes)


class Layer(NamedTuple):
    weight: Matrix
    bias: Matrix | None
    low_rank: Matrix | None
    up: Matrix | None
    out: Matrix
    scale: Float32
    strips: range  # among the CTA's


class Cta(Invariant):
    def __init__(self, config: SkinnyConfig, tensors: SkinnyTensors) -> None:
        self.config, self.dtype, self.thread = config, DSL_DTYPES[config.dtype], Int32(cute.arch.thread_idx()[0])
        self.x, self.residual, self.warp = Matrix.of([tensors.x]), Matrix.of([tensors.residual]), self.thread >> 5
        block, part = ptx.divide(Int32(cute.arch.block_idx()[0]), Int32(cute.ceil_div(self.x.rows, config.rows)))
        counts = [Int32(cute.ceil_div(layer.weight.shape[0], config.columns)) for layer in tensors.layers[:-1]]
        starts = [*itertools.accumulate(counts * (not config.gated), initial=Int32(0))]
        number = sum([Int32(block >= start) for start in starts[1:]])
        self.first_row, self.first_column = part * config.rows, (block - picked(starts, number, Int32)) * config.columns
        *matrices, scales = zip(*tensors.layers, strict=True)
        each = config.columns // STRIP
        self.layers = [
            Layer(*[Matrix.of(x, own) for x in matrices], picked(scales, own, Float32), range(i * each, (i + 1) * each))  # type: ignore[call-arg]
            for i, own in enumerate((0, 1) if config.gated else (number,))
        ]
        smem, self.row_words = cutlass.memory.SmemAllocator(), STRIP * config.strips + 4  # padded, against conflicts
        self.room = Int32(smem.allocate(4 * WARPS * config.rows * self.row_words, byte_alignment=16).toint())
        self.norm = None if config.centred is None else InputNorm(config, tensors, smem)
        self.sums = cute.make_rmem_tensor(4 * config.strips * config.tiles, Float32)
        self.sums.fill(0.0)

    def prefetch(self, size: Int32) -> None:
        lanes = _THREADS // self.config.columns
        row, lane = ptx.divide(self.thread, lanes)

        def step(offset: Int32) -> None:
            for weight, *_ in self.layers:
                own, column = self.first_column + row, offset // (weight.dtype.width // 8)
                ptx.prefetch_to_l2(weight.address(own, column), weight.has(own, column))

        for_each(lane * PREFETCHED_BYTES, size, lanes * PREFETCHED_BYTES, step)

    def multiply(self, x: Matrix, weights: Sequence[tuple[Matrix, range]], norm: InputNorm | None, count: int) -> None:
        """Each weight comes with its strips. A lane has `count` vectors of each of its rows in flight."""
        quad, tiles = lane_index() >> 2, range(self.config.tiles)
        strips = {
            i: (weight, self.first_column + STRIP * n + quad) for weight, own in weights for n, i in enumerate(own)
        }

        def step(first: Int32) -> None:
            loaded = [
                (
                    {
                        i: [matrix.load(row + 8 * half, column, path=STREAMED) for half in (0, 1)]
                        for i, (matrix, row) in strips.items()
                    },
                    [x.load(self.first_row + TILE_ROWS * tile + quad, column) for tile in tiles],
                    None if norm is None else norm.load_parameters(column),
                )
                for column in [first + _QUAD_DEPTH * i + 8 * (lane_index() & 3) for i in range(count)]
            ]
            ptx.stop_reordering()  # or ptxas saves registers, and loads each vector just before its use
            for of_weights, of_x, parameters in loaded:
                if norm is not None and parameters is not None:
                    rows = [as_pairs(row, self.dtype) for row in norm.apply([y.values() for y in of_x], parameters)]
                else:
                    rows = [rounded(vector, self.dtype) for vector in of_x]
                for strip, halves in of_weights.items():
                    top, bottom = [rounded(vector, self.dtype) for vector in halves]
                    for i, tile in itertools.product((0, 2), tiles):
                        a = top[i], bottom[i], top[i + 1], bottom[i + 1]
                        warp_mma.accumulate(self.sums, strip * len(tiles) + tile, a, rows[tile][i : i + 2], self.dtype)

        for_each(self.warp * (_QUAD_DEPTH * count), x.columns, WARPS * _QUAD_DEPTH * count, step)

    def shared(self, warp: Int32 | int, row: Int32, column: Int32) -> Int32:
        return self.room + 4 * ((warp * self.config.rows + row) * self.row_words + column)

    def share_sums(self) -> None:
        places = itertools.product(range(self.config.strips), range(self.config.tiles), (0, 8), (0, 1))
        for i, (strip, tile, half, odd) in enumerate(places):
            row, column = TILE_ROWS * tile + odd + 2 * (lane_index() & 3), STRIP * strip + half + (lane_index() >> 2)
            ptx.store("shared", self.shared(self.warp, row, column), [self.sums[i]])
        cute.arch.sync_threads()

    def finish(self, item: Int32) -> None:
        own_row, run = ptx.divide(item, self.config.columns // _RUN)
        row, column, products = self.first_row + own_row, self.first_column + _RUN * run, []
        residual = self.residual and self.residual.load(row, column, _RUN)
        for layer in self.layers:
            bias = [Float32(0.0)] * _RUN if layer.bias is None else layer.bias.load(0, column, _RUN).values()
            addresses = [self.shared(warp, own_row, STRIP * layer.strips[0] + _RUN * run) for warp in range(WARPS)]
            (total,) = reduce(add, [[ptx.load("shared", address, Float32, _RUN)] for address in addresses])
            products.append([ptx.fma(x, layer.scale, y) for x, y in zip(total, bias, strict=True)])
        out, values = self.layers[0].out, products[0]
        if self.config.activation is None:
            values = values if residual is None else add([values], [residual.values()])[0]
            vectors.store(out.address(row, column), values, out.dtype, out.has(row, column))
        else:
            units = HiddenUnits(self.config.activation, self.dtype)
            (words,) = units.forward([as_pairs(x, self.dtype) for x in products], keeps=False)
            ptx.store("global", out.address(row, column), words, out.has(row, column))

    def run(self, prefetched_bytes: Int32) -> None:
        config = self.config
        self.prefetch(prefetched_bytes)
        wait_for_previous_kernel()
        if self.norm is not None:
            self.norm.prepare(self.first_row, self.warp)
        widest = max(self.x.dtype.width, self.layers[0].weight.dtype.width) // 16
        count = max(4 // (widest * max(config.strips, config.tiles // 2)), 1)
        self.multiply(self.x, [(layer.weight, layer.strips) for layer in self.layers], self.norm, count)
        for layer in self.layers:
            if layer.low_rank is not None and layer.up is not None:
                self.multiply(layer.low_rank, [(layer.up, layer.strips)], None, 1)
        self.share_sums()
        rows = Int32(cutlass.min(self.x.rows - self.first_row, config.rows))
        for_each(self.thread, rows * (config.columns // _RUN), _THREADS, self.finish)
