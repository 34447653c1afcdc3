"""One tile of queries in the streaming backward kernel.

Everything is transposed, with keys along the rows, so that P and dS are MMA operands straight from registers. Each of
the two warpgroups has 64 of the keys. At head size 256, dK and dV together would not fit in its registers, so both
have the same keys: one computes P and dV, and hands the slopes to the other, which computes dS and dK. Either way they
meet over dS in shared memory, and each computes half of dQ. That comes a step late, so that neither waits for the
other.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from cutlass import Boolean, Float32, Int32, Int64, cute

from flashnorm.attention.features import UPSTREAM, K, Q, V
from flashnorm.attention.scores import ScoreFunction, Visibility, hide
from flashnorm.attention.streaming import shifts_sm90 as shifts
from flashnorm.device import mma_sm90 as mma
from flashnorm.device import ptx, tiles
from flashnorm.device.control import Invariant, either, when
from flashnorm.device.pieces import Piece, elementwise, multiply, scale_rows
from flashnorm.device.tiles import PIECE_COLUMNS, WARP_ROWS, Words

if TYPE_CHECKING:
    from flashnorm.attention.streaming.backward_sm90 import BackwardCta

WARPS = 8
_BOTH_WARPGROUPS, _SLOPES_WRITTEN = 1, 2  # named barriers


def sync_both() -> None:
    """Hands what the warps wrote to each other and to the tensor cores."""
    ptx.fence_for_async_proxy()
    cute.arch.barrier(barrier_id=_BOTH_WARPGROUPS, number_of_threads=32 * WARPS)


class KeySums(Invariant):
    """The accumulators that a warpgroup has, of dK and dV."""

    def __init__(self, places: tuple[int, ...], columns: int) -> None:
        self.of = {place: mma.accumulator(columns) for place in places}
        for accumulator in self.of.values():
            accumulator.fill(0.0)

    def _vectors(self, buffer: Int64) -> Iterator[tuple[cute.Tensor, int, Int64]]:
        """Each four of the thread's values, and their place in a buffer that holds those of both warpgroups."""
        firsts = [(x, first) for x in self.of.values() for first in range(0, cute.size(x), 4)]
        own = buffer + 16 * Int32(cute.arch.thread_idx()[0])
        return ((x, first, own + index * (16 * 32 * WARPS)) for index, (x, first) in enumerate(firsts))

    def store_to(self, buffer: Int64) -> None:
        for accumulator, first, address in self._vectors(buffer):
            ptx.store("global", address, [accumulator[first + i] for i in range(4)])

    def add_from(self, buffer: Int64) -> None:
        for accumulator, first, address in ptx.paced(self._vectors(buffer), every=16, total=32):
            for i, x in enumerate(ptx.load("global", address, Float32, 4)):
                accumulator[first + i] += x


class Held:
    """Pieces in a register tensor, of fp32 or of 16-bit values, which can carry them out of a branch."""

    def __init__(self, registers: cute.Tensor, dtype: ptx.DType) -> None:
        self.registers, self.dtype, self.rounded = registers, dtype, registers.element_type is dtype

    def put(self, j: int, piece: Piece) -> None:
        if self.rounded:
            tiles.write_operand(self.registers, [tiles.pack_piece(piece, self.dtype)], first=j)
        else:
            tiles.write_accumulator(self.registers, [piece], first=j)

    def words(self, j: int) -> Words:
        return tiles.read_operand(self.registers)[j] if self.rounded else tiles.pack_piece(self.piece(j), self.dtype)

    def piece(self, j: int) -> Piece:
        if self.rounded:
            return tiles.unpack_piece(self.words(j), self.dtype)
        return tiles.read_accumulator(self.registers)[j]


class TileStep:
    """One warp's part in one tile of queries."""

    def __init__(self, cta: "BackwardCta", use: Int32, sums: KeySums) -> None:
        self.cta, self.variant, self.use, self.sums = cta, cta.variant, use, sums.of
        self.record, (self.peaks, self.offsets, self.deltas) = cta.step(use)
        self.sQ, self.sDo = cta.stage(use, Q), cta.stage(use, UPSTREAM)
        self.own_rows = cta.sS.nth(use & 1).warp_rows(cta.key_warp)
        self.pieces = range(self.variant.rows // PIECE_COLUMNS)

    def run(self) -> None:
        cta, has_values, has_keys = self.cta, V in self.sums, K in self.sums
        cta.loaded.wait(self.use)
        if self.variant.packed:
            when(self.record.queries < self.variant.rows, self.clear_other_sequences)
        careful = self.record.careful != 0
        scores = self.start_product(K, self.sQ) if has_values else None
        dP = self.start_product(V, self.sDo) if has_keys else None
        if scores is not None:
            mma.wait(still_running=has_keys * (1 + self.variant.shifts_by_mma))
            weights, slopes = self.weights_and_slopes(scores, careful)
        rounded: list[Words] = []  # P, piece by piece as dS frees the registers
        if dP is None:
            rounded = [weights.words(j) for j in self.pieces]
            self.share([slopes.words(j) for j in self.pieces])
            cute.arch.barrier_arrive(barrier_id=_SLOPES_WRITTEN, number_of_threads=32 * WARPS)
        else:
            mma.wait()
            if scores is None:
                cute.arch.barrier(barrier_id=_SLOPES_WRITTEN, number_of_threads=32 * WARPS)
            dS, at_once = [], 1 if self.variant.packed else 2  # for want of registers
            for j, piece in enumerate(ptx.paced(tiles.read_accumulator(dP), every=at_once, total=len(self.pieces))):
                dS.append(self.score_gradient(j, piece, self.own_rows if scores is None else slopes))
                if scores is not None:
                    rounded.append(weights.words(j))
        previous = QueryGradient(cta, self.use)
        previous.start()
        if has_values:
            mma.start(self.sums[V], tiles.operand_registers(rounded, cta.dtype), self.sDo.tensor(), accumulate=True)
        if has_keys:
            mma.start(self.sums[K], tiles.operand_registers(dS, cta.dtype), self.sQ.tensor(), accumulate=True)
            self.share(dS)
        if self.variant.shifts_by_mma:
            # The fence that follows dQ serves dS too.
            previous.finish(still_running=len(self.sums))
            when(self.use == 0, ptx.fence_for_async_proxy)
            cta.ds_written.arrive(self.use)
        else:
            ptx.fence_for_async_proxy()
            cta.ds_written.arrive(self.use)
            previous.finish(still_running=len(self.sums))
        mma.wait()
        cta.free.arrive(self.use)

    def clear_other_sequences(self) -> None:
        for tile in (self.sQ, self.sDo):
            inside = self.cta.warp < len(self.pieces)
            left = ptx.select(inside, self.record.queries - self.cta.warp * WARP_ROWS, WARP_ROWS, Int32)
            tiles.clear_rows_from(tile.warp_rows(self.cta.warp), left)
        # Not a named barrier, which warpgroups must reach from the same code. Partial tiles are the first steps.
        self.cta.cleared.arrive(self.use)
        self.cta.cleared.wait(self.use)

    def start_product(self, place: int, queries: tiles.Tile) -> cute.Tensor:
        result, own_keys = mma.accumulator(self.variant.rows), self.cta.sKV[place].row_block(self.cta.key_warp >> 2)
        mma.start(result, own_keys, queries.tensor(), accumulate=False, transpose_b=True)
        if self.variant.shifts_by_mma:
            shifts.start_adding(result, self.cta.sHalves, self.cta.shifts(self.use, place))
        return result

    def visible_bits(self) -> list[Int32]:
        """The mask seen from the keys: a key stands at a query, and looks left as far as the queries look right."""
        cta, (left, right) = self.cta, self.cta.settings.window
        first_key, rows = cta.key_warp * WARP_ROWS, self.variant.rows
        bits = Visibility(first_key - self.record.position, Int32(rows), (right, left), 0, rows).bits()
        keys = cta.work.keys - first_key
        return [ptx.select(row < keys, word, 0, Int32) for row, word in zip(tiles.thread_rows(), bits, strict=True)]

    def weights_and_slopes(self, scores: cute.Tensor, needs_care: Boolean) -> tuple[Held, Held]:
        """P and G. For a plain softmax they are one, which stays in fp32 if there are the registers."""
        cta, variant = self.cta, self.variant
        count = 2 if variant.softcap or not variant.softmax else 1
        results = [Held(scores, cta.dtype)]
        if count == 2 or variant.rows == 80:
            blank = [[Int32(0)] * 4] * len(self.pieces)
            results = [Held(tiles.operand_registers(blank, cta.dtype), cta.dtype) for _ in range(count)]

        def compute(careful: bool) -> None:
            function = ScoreFunction(variant, cta.settings.scale, cta.settings.softcap)
            bits = self.visible_bits() if careful else None
            for j, piece in enumerate(ptx.paced(tiles.read_accumulator(scores), every=2, total=len(self.pieces))):
                peaks = self.peaks(j) if variant.softmax and careful else None
                offsets = self.offsets(j) if variant.softmax and (careful or not variant.shifts_by_mma) else None
                computed = function.transposed_weights_and_slopes(piece, peaks, offsets)
                for result, values in zip(results, computed, strict=False):
                    result.put(j, values if bits is None else hide(j, values, bits, 0.0))

        either(needs_care, compute)
        return results[0], results[-1]

    def score_gradient(self, j: int, dP: Piece, slopes: Held | tiles.WarpRows) -> Words:
        dtype, scale = self.cta.dtype, self.cta.settings.scale
        if not self.variant.softmax:
            pairs = zip(tiles.pack_piece(dP, dtype), slopes.words(j), strict=True)
            return [ptx.on_pairs("mul", a, b, dtype) for a, b in pairs]
        # In fp32: a query's dS sums to 0, and a second rounding would spoil that.
        if self.variant.shifts_by_mma:
            centred = scale_rows(dP, [scale] * 2)
        else:
            centred = elementwise(lambda x, shift: ptx.fma(x, scale, shift), dP, [self.deltas(j)] * 2)
        return tiles.pack_piece(multiply(centred, slopes.piece(j)), dtype)

    def share(self, pieces: list[Words]) -> None:
        when(self.use > 0, lambda: self.cta.ds_free.wait(self.use - 1))
        for j, words in enumerate(pieces):
            self.own_rows.put(j, words)


class QueryGradient:
    """A warpgroup's share of the transposed dQ, for the step before `use`.

    The first step computes one too, and drops it: a branch around an MMA would serialise them all.
    """

    def __init__(self, cta: "BackwardCta", use: Int32) -> None:
        self.cta, self.variant, self.use = cta, cta.variant, use
        self.accumulators = [mma.accumulator(cta.variant.share[0]) for _ in range(cta.variant.share[1] // 64)]

    def start(self) -> None:
        cta, size = self.cta, self.variant.head_dim
        keys, sS = cta.sKV[K], cta.sS.nth((self.use + 1) & 1)
        cta.ds_written.wait_for_previous(self.use + 1)
        for index, result in enumerate(self.accumulators):
            # At 96, the two overlap by 32 channels.
            block = (cta.warpgroup * min(size // 2, size - 64) + 64 * index) >> (keys.block_columns.bit_length() - 1)
            dS = sS.columns_from(cta.warpgroup) if size == 64 else sS.tensor()
            mma.start(result, keys.columns_from(block), dS, accumulate=False, transpose_a=True)

    def finish(self, still_running: int) -> None:
        mma.wait(still_running)
        self.cta.ds_free.arrive(self.use)
        when(self.use > 0, self.stage)

    def stage(self) -> None:
        cta, size, number = self.cta, self.variant.head_dim, 2 * (self.use - 1) + self.cta.warpgroup
        tile, first = cta.sDq.nth(cta.warpgroup), (cta.warp & 3) * WARP_ROWS - (32 * cta.warpgroup if size == 96 else 0)
        channels, own = [first + 64 * index for index in range(len(self.accumulators))], size != 96 or first >= 0
        cta.dq_free.wait_for_previous(number)
        for channel, accumulator in zip(channels, self.accumulators, strict=True):
            tile.put_transposed(channel, tiles.read_accumulator(accumulator), own)
        if self.variant.packed:
            # The rows beyond go to the next sequence, and are 0 only if no key is NaN. The first steps have that tile.
            queries = cta.work.queries - (cta.work.end_tile - 1) * self.variant.rows
            queries -= cta.warpgroup * (self.variant.rows - tile.rows)
            when((self.use <= cta.heads) & (queries < tile.rows) & own, lambda: tile.clear_rows_from(queries, channels))
        ptx.fence_for_async_proxy()
        cta.dq_staged.arrive(number)
