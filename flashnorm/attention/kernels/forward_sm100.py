"""What the forward kernels of both families share on Blackwell: five warpgroups, and the way through tensor memory.

    warps 0-7    weighing: scores to weights, 16 rows each        warp 16  loads K and V
    warps 8-11   finishing: the output's norm and its store       warp 17  starts q @ k.T
    warps 12-15  preparing: the norms and rotations of q, k, v    warp 18  starts p @ v

No buffer serves two purposes, so nothing depends on the order in which MMAs with different results complete. `step`
counts a CTA's blocks of keys, and `tile` its tiles of queries.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, cute

from flashnorm.attention.kernels.changes import Changes, Corner
from flashnorm.attention.kernels.config import AttentionConfig, Settings
from flashnorm.attention.kernels.scores import LazySoftmax, ScoreFunction, Visibility
from flashnorm.device import ptx, tiles
from flashnorm.device import tcgen05 as mma
from flashnorm.device.barriers import Barriers
from flashnorm.device.control import Invariant, rarely, when
from flashnorm.device.dtypes import DSL_DTYPES
from flashnorm.device.fragments import Source, scale_rows
from flashnorm.device.records import RowValues
from flashnorm.device.tiles import WARP_ROWS, Tile, WarpRows

KEYS = 128  # in a block
FINISHING, PREPARING, LOADING, SCORING, SUMMING, WARPS = 8, 12, 16, 17, 18, 20  # the first warp of each role


class Products(Invariant):
    def __init__(self, config: AttentionConfig, smem: cutlass.memory.SmemAllocator) -> None:
        self.config, self.memory = config, mma.TensorMemory(smem)
        self.scores, self.weights = self.memory.allocate(KEYS), self.memory.allocate(KEYS // 2, 2)
        self.outputs, self.factors = self.memory.allocate(config.head_dim, 2), RowValues.allocate(smem, 2)
        self.scores_ready, self.scores_empty = mma.Handover(smem, 1, 1), mma.Handover(smem, 1, mma.STRIPS)
        self.weights_ready, self.weights_empty = mma.Handover(smem, 2, mma.STRIPS), mma.Handover(smem, 2, 1)
        self.output_ready, self.output_empty = mma.Handover(smem, 2, 1), mma.Handover(smem, 2, 4, every_lane=True)
        self.weighed = Barriers(smem, 2, mma.STRIPS, every_lane=True)

    def barriers(self) -> list[Barriers]:
        handovers = self.scores_ready, self.scores_empty, self.weights_ready, self.weights_empty
        return [*handovers, self.output_ready, self.output_empty, self.weighed]

    def start_scores(self, step: Int32, queries: Tile, keys: Tile) -> None:
        self.scores_empty.wait_for_previous(step)
        mma.start(self.scores, queries, keys, accumulate=False, transpose_b=True)
        mma.commit(self.scores_ready, step)

    def start_values(self, step: Int32, tile: Int32, values: Tile, accumulate: Boolean | bool) -> None:
        """The weighing warps have waited for the output's buffer."""
        self.weights_ready.wait(step)
        mma.start(self.outputs.nth(tile & 1), self.weights.nth(step & 1), values, accumulate=accumulate)
        mma.commit(self.weights_empty, step)

    def output(self, tile: Int32, strip: Int32) -> mma.TensorRows:
        return self.outputs.nth(tile & 1).rows(strip)

    def wait_for_output(self, tile: Int32) -> None:
        """Arrive on `output_empty` afterwards."""
        self.weighed.wait(tile)
        self.output_ready.wait(tile)

    def attended(self, tile: Int32, strip: Int32) -> Source:
        """`p @ v`, with softmax's division."""
        source = self.output(tile, strip).source()
        if not self.config.softmax:
            return source
        factors = self.factors.nth(tile & 1).read(strip)
        return lambda j: scale_rows(source(j), factors)


class Job(NamedTuple):
    """A tile of queries, for the weighing warps."""

    tile: Int32
    first_step: Int32
    blocks: Int32 | int
    position: Int32  # the key at which the tile's first query stands
    keys: Int32
    close: Callable[[LazySoftmax], list[Float32]]  # saves the statistics, and gives the factors for the output
    corner: Callable[[Int32 | int, Int32], Corner]  # from the keys before a block, and the warp's position in it
    keys_before: Callable[[Int32], Int32 | int] = lambda block: block * KEYS
    seed: WarpRows | None = None  # what the output starts from


class Weighing(Invariant):
    """A row's maximum moves so rarely that these warps also rescale the output, and need no others for it."""

    def __init__(self, products: Products, settings: Settings, warp: Int32, sums_rounded: bool = False) -> None:
        self.products, self.config, self.settings = products, products.config, settings
        self.strip, self.function = mma.strip_of(warp), ScoreFunction(self.config, settings.scores)
        self.softmax = LazySoftmax(self.function, sums_rounded) if self.config.softmax else None

    @cute.jit
    def run(self, job: cutlass.Constexpr[Job]) -> None:
        self.weigh(job, Int32(0), first=True)
        for block in cutlass.range(1, Int32(job.blocks), unroll=1):
            self.weigh(job, block, first=False)
        self.close(job)

    def weigh(self, job: Job, block: Int32, *, first: bool) -> None:
        products, step = self.products, job.first_step + block
        before, settings = job.keys_before(block), self.settings

        def corner() -> Corner:
            return job.corner(before, job.position + self.strip * WARP_ROWS - before)

        changes = Changes(self.config.scores, settings.scores, corner, KEYS)
        changes.draw()
        products.scores_ready.wait(step)
        scores = products.scores.rows(self.strip).load()
        products.scores_empty.arrive(step)
        zero, dtype = products.memory.zero(), DSL_DTYPES[self.config.dtype]
        position = job.position + self.strip * WARP_ROWS + zero
        self.function.prepare(
            scores, Visibility(position, job.keys + zero, settings.window, before, KEYS), changes, rarely
        )
        if self.softmax is None:
            paced = enumerate(ptx.paced(tiles.read_accumulator(scores), every=2))
            fragments = [self.function.activate(j, fragment, changes) for j, fragment in paced]
            words = [tiles.pack_fragment(fragment, dtype) for fragment in fragments]
        else:
            weights = self.softmax.weights(scores, first=first)
            spaced = ptx.paced(weights, every=2) if self.config.scores.dropout else weights
            words = self.softmax.rounded(map(changes.dropped, itertools.count(), spaced), dtype, first=first)
        products.weights_empty.wait_for_previous(step)
        products.weights.nth(step & 1).rows(self.strip).write_operand(words)
        output = products.output(job.tile, self.strip)
        if first:
            products.output_empty.wait_for_previous(job.tile)
            if job.seed is not None:
                output.write(map(job.seed.fragment, range(output.fragments)))
        elif (softmax := self.softmax) is not None:

            def rescale() -> None:
                products.weights_empty.wait(step - 1)
                source, factors = output.source(), [softmax.factor[row] for row in (0, 1)]
                output.write(scale_rows(source(j), factors) for j in range(output.fragments))

            when(softmax.moved[0] != 0, rescale)
        mma.wait_for_writes()
        products.weights_ready.arrive(step)

    def close(self, job: Job) -> None:
        if self.softmax is not None:
            self.products.factors.nth(job.tile & 1).write(self.strip, job.close(self.softmax))
        self.products.weighed.arrive(job.tile)
