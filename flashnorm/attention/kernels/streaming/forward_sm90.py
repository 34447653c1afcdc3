"""The streaming forward kernel on Hopper.

In one step a warpgroup starts the next block's `q @ k.T` and the last block's `p @ v`, and works out the next weights
while that runs. With more than one buffer for Q, the steps run on from one tile into the next, so the tensor cores do
not drain between tiles. The warpgroups take turns at starting their MMAs, which keeps them out of step.
"""

import functools
from enum import IntEnum

import cutlass
from cutlass import Float32, Int32, cute

from flashnorm.attention.kernels.changes import Changes
from flashnorm.attention.kernels.config import K, Q, V
from flashnorm.attention.kernels.scores import LazySoftmax, ScoreFunction, Visibility
from flashnorm.attention.kernels.streaming.config import ForwardConfig
from flashnorm.attention.kernels.streaming.forward import ForwardCta, ForwardKernel, Roles
from flashnorm.device import ptx, tiles
from flashnorm.device import wgmma as mma
from flashnorm.device.barriers import initialise_barriers
from flashnorm.device.control import Invariant
from flashnorm.device.fragments import elementwise, scale_rows
from flashnorm.device.tiles import FRAGMENT_COLUMNS, WARP_ROWS

Block = tuple[Visibility, Changes]


class NamedBarrier(IntEnum):
    """Each is the first of one for every warpgroup."""

    TURN = 1
    OWN_WARPGROUP = 4


class Consumer(Invariant):
    """`item` is the pipeline's number for the K whose scores come next."""

    def __init__(self, cta: ForwardCta) -> None:
        self.cta, self.config, self.warpgroup = cta, cta.config, cta.warp >> 2
        self.function = ScoreFunction(cta.config, cta.settings.scores)
        self.softmax = LazySoftmax(self.function, cta.config.sums_rounded) if cta.config.softmax else None
        self.output = tiles.accumulator(cta.config.value_dim)
        self.weights = tiles.operand_registers([[Int32(0)] * 4] * (cta.config.keys // FRAGMENT_COLUMNS), cta.dtype)

    @cute.jit
    def run(self) -> None:
        cta, runs_on = self.cta, self.config.query_stages > 1
        if self.warpgroup == self.config.warpgroups - 1:
            self.pass_turn()
        tile, item = Int32(0), Int32(0)
        blocks = cta.blocks_of(tile)
        while blocks > 0:
            if (tile == 0) | (not runs_on):
                self.step(tile, item, self.begin_tile(tile), starts_tile=True, has_values=False)
                item += 2
            self.output.fill(0.0)
            position, keys = self.extent(tile)
            for block in cutlass.range(1, blocks, unroll=1):
                self.step(tile, item, self.block(tile, position, keys, block), starts_tile=False, has_values=True)
                item += 2
            factors = self.close_softmax(tile)
            blocks = cta.blocks_of(tile + 1)
            if (blocks > 0) & runs_on:
                self.step(tile + 1, item, self.begin_tile(tile + 1), starts_tile=True, has_values=True)
                item += 2
            else:
                self.start_values(item - 1)
                mma.wait()
                cta.empty.arrive(item - 1)
            self.finish_tile(tile, factors)
            tile += 1

    def pass_turn(self) -> None:
        following = ptx.select(self.warpgroup == self.config.warpgroups - 1, 0, self.warpgroup + 1, Int32)
        cute.arch.barrier_arrive(barrier_id=following + int(NamedBarrier.TURN), number_of_threads=256)

    def extent(self, tile: Int32) -> tuple[Int32, Int32]:
        work = self.cta.work(tile)
        return work.position + self.cta.warp * WARP_ROWS, work.keys

    def block(self, tile: Int32, position: Int32, keys: Int32, block: Int32 | int) -> Block:
        cta, config, before = self.cta, self.config, self.cta.keys_before(tile, block)
        visibility = Visibility(position, keys, cta.settings.window, before, config.keys)
        corner = functools.partial(cta.corner, tile, cta.warp, before, visibility.position)
        spare = 32 if config.head_dim <= 128 and config.registers[0] > 208 else 16
        return visibility, Changes(config.scores, cta.settings.scores, corner, config.keys, spare_registers=spare)

    def begin_tile(self, tile: Int32) -> Block:
        block = self.block(tile, *self.extent(tile), 0)
        self.cta.query_ready.wait(tile)
        if self.config.transforms(Q) and not self.config.producers_take_queries:
            self.cta.transform_queries(tile, self.cta.warp)
            cute.arch.barrier(barrier_id=self.warpgroup + int(NamedBarrier.OWN_WARPGROUP), number_of_threads=128)
        return block

    def start_values(self, item: Int32) -> None:
        self.cta.ready.wait(item)
        mma.start(self.output, self.weights, self.cta.kv_stage(V, item).tensor(), accumulate=True)

    def step(self, tile: Int32, item: Int32, block: Block, *, starts_tile: bool, has_values: bool) -> None:
        cta, scores, (visibility, changes) = self.cta, tiles.accumulator(self.config.keys), block
        queries, keys = cta.query_tile(tile).row_block(self.warpgroup), cta.kv_stage(K, item).tensor()
        cta.ready.wait(item)
        cute.arch.barrier(barrier_id=self.warpgroup + int(NamedBarrier.TURN), number_of_threads=256)
        mma.start(scores, queries, keys, accumulate=False, transpose_b=True)
        if has_values:
            self.start_values(item - 1)
        self.pass_turn()
        changes.draw()
        mma.wait(still_running=int(has_values))
        cta.empty.arrive(item)

        self.function.prepare(scores, visibility, changes)
        if self.softmax is None:
            fragments = [self.function.activate(j, x, changes) for j, x in enumerate(tiles.read_accumulator(scores))]
        else:
            fragments = [changes.dropped(j, x) for j, x in enumerate(self.softmax.weights(scores, first=starts_tile))]
        if has_values:
            fragments = [elementwise(ptx.settled, fragment) for fragment in fragments]
            ptx.stop_reordering()
            mma.wait()
            cta.empty.arrive(item - 1)
        if self.softmax is None:
            tiles.write_operand(self.weights, [tiles.pack_fragment(fragment, cta.dtype) for fragment in fragments])
        else:
            tiles.write_operand(self.weights, self.softmax.rounded(fragments, cta.dtype, first=starts_tile))
            if not starts_tile:
                self.softmax.catch_up(self.output)

    def close_softmax(self, tile: Int32) -> list[Float32] | None:
        return None if self.softmax is None else self.cta.close_softmax(tile, self.cta.warp, self.softmax)

    def finish_tile(self, tile: Int32, factors: list[Float32] | None) -> None:
        attended = [x if factors is None else scale_rows(x, factors) for x in tiles.read_accumulator(self.output)]
        self.cta.finish_rows(tile, self.cta.warp, lambda: attended.__getitem__, lambda x: list(x).__getitem__)
        self.cta.query_empty.arrive(tile)


class Cta(ForwardCta):
    @staticmethod
    def roles_of(config: ForwardConfig) -> Roles:
        consumers = 4 * config.warpgroups
        return Roles(consumers + 4, consumers + 1, 3, key_readers=consumers, finishing=consumers, issuers=1)

    @cute.jit
    def run(self) -> None:
        initialise_barriers(self.barriers())
        cute.arch.sync_threads()
        if self.warp >= self.roles.finishing:
            cute.arch.setmaxregister_decrease(self.config.registers[1])
            if self.warp == self.roles.finishing:
                self.load_keys()
                self.zero_unowned_rows()
            elif (self.producer == 0) | (self.config.producers_take_queries or self.config.keys_on_load):
                self.prepare(draws=self.producer == 0)
        else:
            cute.arch.setmaxregister_increase(self.config.registers[0])
            Consumer(self).run()


class StreamingForward(ForwardKernel):
    cta = Cta
