"""One tile of queries in the resident backward kernel.

Each of the two warpgroups owns 64 of the tile's rows for everything that runs along a row, and half of the keys for dK
and dV. Those two leave registers for one more accumulator, so the rest lives in four buffers:

    sQ   q, normalised in place                     sP   P, then q again, then dq on its way out
    sY   the upstream gradient, then dO, then the   sS   the activation's slope, then dS
         upstream gradient again

What is needed "again" comes from L2, since there is no shared memory left to keep it in.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

from cutlass import Float32, Int32, cute

from flashnorm.attention.features import OUT, UPSTREAM, K, Q, V
from flashnorm.attention.parts import SavedStatistics
from flashnorm.attention.resident import parts
from flashnorm.attention.resident.parts import Progress
from flashnorm.attention.resident.variant import KEY_CHUNK
from flashnorm.attention.scores import ScoreFunction, Visibility, hide
from flashnorm.device import mma_sm90 as mma
from flashnorm.device import ptx, tiles
from flashnorm.device.control import either, when
from flashnorm.device.pieces import Piece, RowSums, elementwise, multiply, multiply_add_rows, quad_total
from flashnorm.device.tiles import WARP_ROWS, GlobalRows, Tile, WarpRows, Words
from flashnorm.device.transform import Transform

if TYPE_CHECKING:
    from flashnorm.attention.resident.backward_sm90 import BackwardCta, Work


class TileStep:
    """One warp's part in one tile of queries."""

    def __init__(
        self,
        cta: "BackwardCta",
        work: "Work",
        done: Progress,
        tile: Int32,
        dK: list[cute.Tensor],
        dV: list[cute.Tensor],
    ) -> None:
        self.cta, self.variant, self.keys, self.dK, self.dV = cta, cta.variant, work.keys, dK, dV
        self.use, self.sequences_done = done.tiles + tile - work.first_tile, done.sequences
        self.ends_sequence = tile + 1 == work.end_tile
        self.place = cta.place_of(work, tile, cta.warp * WARP_ROWS)
        self.rows_left = self.place[3]
        self.end_position = (work.queries if cta.variant.top_left else work.keys).length  # of the queries
        self.saved = SavedStatistics(cta.variant.statistics, cta.tensors.statistics, *self.place)
        self.query_rows, self.upstream_rows = cta.sQ.warp_rows(cta.warp), cta.sY.warp_rows(cta.warp)
        self.stores_slopes = self.variant.softcap or not self.variant.softmax

    def run(self) -> None:
        self.normalise_query()
        self.recompute_weights()
        delta = self.output_gradient()
        self.score_gradient(delta)
        self.query_gradient()

    def for_each_chunk(self, action: Callable[[int], None]) -> None:
        parts.for_each_chunk(self.variant, self.keys, action)

    def own_rows(self, buffer: Tile) -> cute.Tensor:
        return buffer.row_block(self.cta.warpgroup)

    def query_transform(self, rows: WarpRows) -> Transform:
        return self.cta.norms.transform(Q, rows, self.place[0], *self.place[2:])

    def normalise_query(self) -> None:
        cta, rows, transform = self.cta, self.query_rows, self.query_transform(self.query_rows)
        saved = self.saved.read(tiles.thread_rows(), "q_")
        cta.loaded[Q].wait(self.use)
        tiles.clear_rows_from(rows, self.rows_left)
        if transform.changes_anything:
            transform.turn_early()
            statistics = None if transform.norm is None else parts.unnamed("q", saved)
            rows.write_numbered(transform.result(rows.cached(), statistics))
        cta.sync_warpgroup()

    def recompute_weights(self) -> None:
        cta, saved = self.cta, self.saved.read(tiles.thread_rows(), ("peak", "log_sum"))

        def recompute(chunk: int) -> None:
            scores = mma.accumulator(KEY_CHUNK)
            keys = cta.sKV[K].nth(chunk).tensor()
            mma.start(scores, self.own_rows(cta.sQ), keys, accumulate=False, transpose_b=True)
            visibility = Visibility(
                self.end_position - self.rows_left, self.keys.length, cta.settings.window, chunk * KEY_CHUNK, KEY_CHUNK
            )
            mma.wait()

            def write(masked: bool) -> None:
                function = ScoreFunction(self.variant, cta.settings.scale, cta.settings.softcap)
                bits = visibility.bits() if masked else None
                buffers = (cta.sP, cta.sS) if self.stores_slopes else (cta.sP,)
                for j, piece in enumerate(ptx.paced(tiles.read_accumulator(scores), every=2)):
                    for buffer, values in zip(buffers, function.weights_and_slopes(piece, saved), strict=False):
                        visible = values if bits is None else hide(j, values, bits, 0.0)
                        buffer.nth(chunk).warp_rows(cta.warp).put(j, tiles.pack_piece(visible, cta.dtype))

            either(visibility.hides_any(), write)

        self.for_each_chunk(recompute)

    def recompute_output(self, with_residual: bool) -> list[Piece]:
        cta, output = self.cta, mma.accumulator(self.variant.head_dim)
        if with_residual:
            tiles.write_accumulator(output, map(self.query_rows.piece, range(self.query_rows.pieces)))
        cta.sync_warpgroup()

        def weigh(chunk: int) -> None:
            values = cta.sKV[V].nth(chunk).tensor()
            mma.start(output, self.own_rows(cta.sP.nth(chunk)), values, accumulate=with_residual or chunk > 0)
            mma.wait()

        self.for_each_chunk(weigh)
        return tiles.read_accumulator(output)

    def output_gradient(self) -> list[Float32] | None:
        """Leaves dO in sY. For softmax, returns each row's delta: the sum of dO * (P @ v)."""
        cta, rows, softmax = self.cta, self.upstream_rows, self.variant.softmax
        normed = self.variant.norms[OUT] is not None
        with_residual = normed and self.variant.inner_residual
        saved = self.saved.read(tiles.thread_rows(), "out_")
        output = self.recompute_output(with_residual) if normed or softmax else []
        cta.loaded[UPSTREAM].wait(self.use)
        tiles.clear_rows_from(rows, self.rows_left)
        delta = RowSums()
        if normed:
            statistics = parts.unnamed("out", saved)

            def rounded(j: int, gradient: Piece) -> Words:
                words = tiles.pack_piece(gradient, cta.dtype)
                if softmax:
                    attended = output[j]
                    if with_residual:
                        attended = elementwise(lambda x, y: x - y, attended, self.query_rows.piece(j))
                    # dP comes from the rounded dO, and delta has to cancel against it.
                    delta.add(tiles.unpack_piece(words, cta.dtype), times=attended)
                return words

            gradients = cta.through_norm(OUT, output.__getitem__, rows.piece, statistics, self.use)
            rows.write_words(rounded(j, gradient) for j, gradient in enumerate(gradients))
        else:
            for j, attended in enumerate(output):
                delta.add(rows.piece(j), times=attended)
        if not softmax:
            return None
        totals = quad_total(delta.result())
        ptx.stop_reordering()  # or the sum sinks below the next MMA, and the output stays in registers beside dP
        return totals

    def score_gradient(self, delta: list[Float32] | None) -> None:
        """Adds this tile to dV, and leaves dS in sS."""
        cta, scale = self.cta, self.cta.settings.scale

        def differentiate(chunk: int) -> None:
            dP = mma.accumulator(KEY_CHUNK)
            values, weights = cta.sKV[V].nth(chunk), cta.sP.nth(chunk)
            mma.start(dP, self.own_rows(cta.sY), values.tensor(), accumulate=False, transpose_b=True)
            mma.start(
                self.dV[chunk], weights.columns_from(cta.warpgroup), cta.sY.tensor(), accumulate=True, transpose_a=True
            )
            mma.wait(still_running=1)
            result = cta.sS.nth(chunk).warp_rows(cta.warp)
            slopes = result if self.stores_slopes else weights.warp_rows(cta.warp)
            pieces = tiles.read_accumulator(dP)
            if delta is None:
                result.write_combined("mul", pieces, slopes)
            else:
                # In fp32: a row of softmax's dS sums to 0, and a second rounding would spoil that.
                shifts = [-scale * x for x in delta]
                centred = (multiply_add_rows(piece, [scale] * 2, shifts) for piece in pieces)
                result.write(multiply(piece, slopes.piece(j)) for j, piece in enumerate(centred))
            mma.wait()

        cta.sync_both()
        self.for_each_chunk(differentiate)

    def start_query_and_key_products(self) -> cute.Tensor:
        """Returns the gradient of the normalised query. This tile's share of dK is still running."""
        cta, dQ = self.cta, mma.accumulator(self.variant.head_dim)
        seeded = self.variant.inner_residual or cta.chunks > 1
        if self.variant.inner_residual:
            tiles.write_accumulator(dQ, map(self.upstream_rows.piece, range(self.upstream_rows.pieces)))
        elif seeded:
            dQ.fill(0.0)
        cta.sync_both()
        if cta.reloads_query or cta.reloads_upstream:
            cta.free_to_reload.arrive(self.use)
        if not self.variant.outer_residual:
            cta.free[UPSTREAM].arrive(self.use)

        def start(chunk: int, still_running: int) -> None:
            dS = cta.sS.nth(chunk)
            mma.start(dQ, self.own_rows(dS), cta.sKV[K].nth(chunk).tensor(), accumulate=seeded)
            mma.start(
                self.dK[chunk], dS.columns_from(cta.warpgroup), cta.sQ.tensor(), accumulate=True, transpose_a=True
            )
            mma.wait(still_running)

        if cta.chunks > 1:
            when(self.keys.length > KEY_CHUNK, lambda: start(1, still_running=0))
        start(0, still_running=1)
        return dQ

    def query_gradient(self) -> None:
        cta = self.cta
        saved = self.saved.read(tiles.thread_rows(), "q_")
        gradient = tiles.read_accumulator(self.start_query_and_key_products())
        rows = cta.sP.narrowed(self.variant.head_dim).warp_rows(cta.warp)
        if cta.reloads_query or cta.reloads_upstream:
            cta.reloaded.wait(self.use)
        if cta.reloads_query:
            tiles.clear_rows_from(rows, self.rows_left)
        pieces = self.query_transform(rows).backward(
            gradient, lambda upstream: cta.through_norm(Q, rows.piece, upstream, parts.unnamed("q", saved), self.use)
        )
        mma.wait()
        cta.free[Q].arrive(self.use)
        when(self.ends_sequence, lambda: cta.free[K].arrive(self.sequences_done))
        if self.variant.outer_residual:
            rows.write_combined("add", pieces, self.upstream_rows)
            cta.free[UPSTREAM].arrive(self.use)
        else:
            rows.write(pieces)
        rows.copy_to(GlobalRows.of(cta.tensors.dq, *self.place))
