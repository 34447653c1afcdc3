"""The kernel. A cluster takes some rows of a weight, and its warps take turns along the depth.

The weight is the A of `mma.sync`, and x its B, which comes from global memory straight into registers. A lane holds
whole vectors of both at the same depth, so the MMA's columns need not be in their order.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, cute

from flashnorm.device import ptx, tma, vectors, warp_mma
from flashnorm.device.barriers import initialise_barriers, sync_cluster
from flashnorm.device.control import Invariant, for_each, when
from flashnorm.device.dependent_launch import WHOLE_CARVEOUT, prefetch, wait_for_previous_kernel
from flashnorm.device.dtypes import DSL_DTYPES
from flashnorm.device.fragments import add
from flashnorm.device.hidden import HiddenUnits
from flashnorm.device.tiles import lane_index
from flashnorm.device.vectors import Vector
from flashnorm.gemm.kernels.skinny import weights
from flashnorm.gemm.kernels.skinny.config import RUN, STRIP, TILE_ROWS, SkinnyConfig, SkinnyTensors, Upcoming
from flashnorm.gemm.kernels.skinny.matrices import Matrix, picked, rounded
from flashnorm.gemm.kernels.skinny.norm import InputNorm
from flashnorm.gemm.kernels.skinny.totals import Totals, row_bytes

_QUAD_DEPTH = 32


class SkinnyLinear:
    def __init__(self, config: SkinnyConfig) -> None:
        self.config = config

    @cute.jit
    def __call__(self, tensors: SkinnyTensors, upcoming: Sequence[Upcoming], ctas: Int32, stream: CUstream) -> None:
        sources = [weights.describe(self.config, layer.weight) for layer in tensors.layers]
        self.skinny_linear(tensors, sources, upcoming).launch(
            grid=(ctas, 1, 1),
            block=(32 * self.config.tiling.warps, 1, 1),
            cluster=(self.config.tiling.splits, 1, 1),
            min_blocks_per_mp=2,
            preferred_smem_carveout=WHOLE_CARVEOUT,
            stream=stream,
            use_pdl=True,
        )

    @cute.kernel
    def skinny_linear(
        self, tensors: SkinnyTensors, sources: Sequence[tma.Descriptor], upcoming: Sequence[Upcoming]
    ) -> None:
        Cta(self.config, tensors, sources).run(upcoming)


class Layer(NamedTuple):
    bias: Matrix | None
    low_rank: Matrix | None
    up: Matrix | None
    out: Matrix
    scale: Float32


class Item(NamedTuple):
    """A run of the result, with what is added to it."""

    own_row: Int32
    run: Int32
    biases: list[Vector | None]
    residual: Vector | None


class Cta(Invariant):
    def __init__(self, config: SkinnyConfig, tensors: SkinnyTensors, sources: Sequence[tma.Descriptor]) -> None:
        self.config, self.tiling, self.dtype = config, config.tiling, DSL_DTYPES[config.dtype]
        self.thread, self.threads = Int32(cute.arch.thread_idx()[0]), 32 * self.tiling.warps
        self.x, self.residual = Matrix.of([tensors.x]), Matrix.of([tensors.residual])
        cluster = ptx.divide(Int32(cute.arch.block_idx()[0]), self.tiling.splits)[0]
        block, part = ptx.divide(cluster, Int32(cute.ceil_div(self.x.rows, self.tiling.rows)))
        counts = [Int32(cute.ceil_div(layer.weight.shape[0], config.columns)) for layer in tensors.layers[:-1]]
        starts = [*itertools.accumulate(counts * (not config.gated), initial=Int32(0))]
        self.number = sum([Int32(block >= start) for start in starts[1:]])
        self.first_row = part * self.tiling.rows
        self.first_column = (block - picked(starts, self.number, Int32)) * config.columns
        _, *matrices, scales = zip(*tensors.layers, strict=True)
        self.layers = [
            Layer(*[Matrix.of(x, own) for x in matrices], picked(scales, own, Float32))  # type: ignore[call-arg]
            for own in ((0, 1) if config.gated else (self.number,))
        ]
        smem, dtype = cutlass.memory.SmemAllocator(), tensors.layers[0].weight.element_type
        self.slot = weights.WeightSlot(config, sources, dtype, smem, self.tiling.rows * row_bytes(config))
        self.totals = Totals(
            config, self.slot, smem, Int32(cutlass.min(self.x.rows - self.first_row, self.tiling.rows))
        )
        self.norm = None if config.norm is None else InputNorm(config, tensors, smem)
        self.sums = cute.make_rmem_tensor(4 * self.tiling.strips * self.tiling.tiles, Float32)
        self.sums.fill(0.0)
        self.place = self.slot.warp * self.tiling.splits + self.totals.rank  # among the cluster's warps
        self.places = self.tiling.warps * self.tiling.splits
        all_turns = cute.ceil_div(self.x.columns, self.tiling.depth)
        self.turns = ptx.divide(Int32(all_turns) + (self.places - 1) - self.place, self.places)[0]

    def depth_at(self, turn: Int32 | int) -> Int32:
        return (turn * self.places + self.place) * self.tiling.depth

    def start_loading(self, turn: Int32 | int) -> None:
        when(self.turns > turn, partial(self.slot.start_loading, self.number, self.first_column, self.depth_at(turn)))

    def prefetch(self, upcoming: Sequence[Upcoming]) -> None:
        for weight, size in upcoming:
            weights.prefetch_rows(weight, size, self.tiling.warps)
        for vector in filter(None, [self.norm.weight, self.norm.bias] if self.norm is not None else []):
            size = vector.columns * (vector.dtype.width // 8)
            when(self.first_column == 0, partial(prefetch, vector.start, size, self.thread, self.threads))
        for bias in filter(None, [layer.bias for layer in self.layers]):
            column = self.first_column + RUN * self.thread
            ptx.prefetch_to_l2(bias.address(0, column), bias.has(0, column) & (RUN * self.thread < self.config.columns))

    def load_rows(self, x: Matrix, depth: Int32) -> list[Vector]:
        rows = [self.first_row + TILE_ROWS * tile + (lane_index() >> 2) for tile in range(self.tiling.tiles)]
        return [x.load(row, depth) for row in rows]

    def multiply(self, rows: list[list[Int32]], weight: Callable[[int], Vector]) -> None:
        """32 deep. `weight` gives a lane's vector of the eight rows from a first one on."""
        for strip in range(self.tiling.strips):
            top, bottom = [rounded(weight(STRIP * strip + half), self.dtype) for half in (0, 8)]
            for i, tile in itertools.product((0, 2), range(len(rows))):
                a = top[i], bottom[i], top[i + 1], bottom[i + 1]
                warp_mma.accumulate(self.sums, strip * len(rows) + tile, a, rows[tile][i : i + 2], self.dtype)

    def take_turn(self, turn: Int32) -> None:
        norm, first, loaded = self.norm, self.depth_at(turn) + 8 * (lane_index() & 3), {}
        for at in range(0, self.tiling.depth, _QUAD_DEPTH):
            loaded[at] = self.load_rows(self.x, first + at), [] if norm is None else norm.load_parameters(first + at)
        ptx.stop_reordering()  # or ptxas saves registers, and loads each vector just before its use
        self.slot.wait(turn)
        for at, (of_x, parameters) in loaded.items():
            rows = [rounded(x, self.dtype) for x in of_x] if norm is None else norm.apply(of_x, parameters)
            if norm is not None and norm.centred:  # a zero past the depth may have become infinite
                rows = [[ptx.select(first + at < self.x.columns, word, 0, Int32) for word in row] for row in rows]
            self.multiply(rows, partial(self.slot.vector, first_column=at))
        cute.arch.sync_warp()
        self.start_loading(turn + 1)

    def add_adapter(self, number: int) -> None:
        """Its second weight comes straight from global memory. A gated MLP's other layer gets zeros."""
        _, low_rank, up, _, _ = self.layers[number]
        assert low_rank is not None and up is not None

        def step(first: Int32) -> None:
            def weight(row: int) -> Vector:
                layer, row = divmod(row, self.config.columns)
                if layer != number:
                    return Vector([Int32(0)] * 4, self.dtype, 8)
                return up.load(self.first_column + row + weights.row_of_quad(), depth)

            depth = first + 8 * (lane_index() & 3)
            self.multiply([vector.words for vector in self.load_rows(low_rank, depth)], weight)

        for_each(self.place * _QUAD_DEPTH, low_rank.columns, self.places * _QUAD_DEPTH, step)

    def load_item(self, number: Int32) -> Item:
        own_row, run = ptx.divide(number, self.config.columns // RUN)
        row, column = self.first_row + self.totals.row(own_row), self.first_column + RUN * run
        biases = [layer.bias and layer.bias.load(0, column, RUN) for layer in self.layers]
        return Item(own_row, run, biases, self.residual and self.residual.load(row, column, RUN))

    def finish(self, item: Item) -> None:
        row, column = self.first_row + self.totals.row(item.own_row), self.first_column + RUN * item.run
        rstd, products = Float32(1.0), []
        if self.norm is not None and self.norm.squares is not None:
            rstd = self.norm.lazy_rstd(self.totals.read(item.own_row, self.totals.run_of_squares))
        for i, (layer, bias) in enumerate(zip(self.layers, item.biases, strict=True)):
            total = self.totals.read(item.own_row, i * self.config.columns // RUN + item.run)
            addends = [Float32(0.0)] * RUN if bias is None else bias.values()
            products.append([ptx.fma(x, layer.scale * rstd, y) for x, y in zip(total, addends, strict=True)])
        out, values = self.layers[0].out, products[0]
        if self.config.activation is None:
            values = values if item.residual is None else add([values], [item.residual.values()])[0]
            vectors.store(out.address(row, column), values, out.dtype, out.has(row, column))
        else:
            units = HiddenUnits(self.config.activation, self.dtype)
            (words,) = units.forward([ptx.pack_all(x, self.dtype) for x in products], keeps=False)
            ptx.store("global", out.address(row, column), words, out.has(row, column))

    def run(self, upcoming: Sequence[Upcoming]) -> None:
        when(self.thread == 32, self.slot.prefetch_descriptors)
        initialise_barriers([self.slot.full, *self.totals.barriers])
        sync_cluster(self.tiling.splits)
        if self.config.settled:
            self.start_loading(0)
        else:
            when(self.turns > 0, partial(self.slot.prefetch, self.number, self.first_column, self.depth_at(0)))
        self.prefetch(upcoming)
        wait_for_previous_kernel()
        if not self.config.settled:
            self.start_loading(0)
        # A thread's only item is loaded before the products. More would take their registers.
        numbers = range(0, self.totals.most_own_rows * self.config.columns // RUN, self.threads)
        items = [self.load_item(self.thread)] if len(numbers) == 1 else []
        if self.norm is not None:
            self.norm.prepare(self.first_row, self.slot.warp)
        for_each(Int32(0), self.turns, 1, self.take_turn)
        for number in range(len(self.layers)) if self.layers[0].up is not None else ():
            self.add_adapter(number)
        items = items or [self.load_item(self.thread + first) for first in numbers]
        self.totals.put(self.sums, [] if self.norm is None else self.norm.own_squares())
        self.totals.exchange()
        for item in items:
            when(item.own_row < self.totals.own_rows, partial(self.finish, item))
