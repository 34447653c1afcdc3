"""One tile of queries in the resident backward kernel.

Each of eight warps owns 16 of the tile's rows for everything that runs along a row. Beside dK and dV, Hopper has
registers for only one more accumulator, so the rest lives in four buffers:

    sQ   q, normalised in place                     sP   P, then q again, then dq on its way out
    sY   the upstream gradient, then dO, then the   sS   the activation's slope, then dS
         upstream gradient again

What is needed "again" comes from L2, since there is no shared memory left to keep it in.
"""

from collections.abc import Callable, Iterable
from typing import Any, Protocol

from cutlass import Float32, Int32

from flashnorm.attention.kernels.changes import Changes, Corner
from flashnorm.attention.kernels.common import SavedStatistics
from flashnorm.attention.kernels.config import OUT, UPSTREAM, K, Q, V
from flashnorm.attention.kernels.resident import common
from flashnorm.attention.kernels.resident.common import Progress
from flashnorm.attention.kernels.resident.config import KEY_CHUNK
from flashnorm.attention.kernels.scores import ScoreFunction, Visibility, hide, late_factor, softmax_gradient
from flashnorm.device import ptx, tiles
from flashnorm.device.barriers import Barriers
from flashnorm.device.control import Action, either, when
from flashnorm.device.fragments import Fragment, RowSums, elementwise, quad_total, scale_rows
from flashnorm.device.tiles import FRAGMENT_COLUMNS, WARP_ROWS, GlobalRows, Tile, WarpRows, Words
from flashnorm.device.transform import Transform


class Cores(Protocol):
    """An architecture's tensor cores, as the eight warps use them together. A result is theirs to represent."""

    strip: Int32  # which 16 rows of a result this warp has
    registers: tuple[int, int]  # for a thread of theirs, and of the producers
    counts_in_memory: bool  # for want of registers

    @property
    def start_half(self) -> Callable[..., None] | None:
        """Like `multiply`, for the first half of `a`'s columns, while the warps go on to write the second."""

    def begin(self, barriers: list[Barriers], cluster: int) -> None:
        """For every thread of the cluster, like `end`."""

    def end(self, cluster: int) -> None: ...

    def zero(self) -> Int32 | int:
        """0, to add to an address. An opaque 0 stops ptxas from computing it ahead of a loop, and spilling it."""

    def sync_rows(self) -> None:
        """Hands the rows that the warps wrote to `multiply`."""

    def sync_both(self) -> None:
        """Hands all that they wrote to each other and to `add_transposed`."""

    def zero_sums(self, index: int) -> Any:
        """One of the results that last for a sequence."""

    def scores(self) -> Any:
        """A result for a chunk of keys."""

    def channels(self, seed: Iterable[Fragment] | None) -> Any:
        """A result for a head's channels."""

    def multiply(
        self, result: Any, a: Tile, b: Tile, *, accumulate: bool, transpose_b: bool = False, begun: bool = False
    ) -> None:
        """Starts `result (+)= a @ b`, or what is left of it if `start_half` has `begun` it."""

    def add_transposed(self, sums: Any, a: Tile, b: Tile) -> None:
        """Starts `sums += a.T @ b`, straight after a `multiply`."""

    def wait(self, still_running: int = 0) -> None: ...

    def read(self, result: Any) -> list[Fragment]: ...


class TileStep:
    """One warp's part in one tile of queries."""

    def __init__(
        self,
        cta: Any,
        work: Any,
        done: Progress,
        tile: Int32,
        dK: list[Any],
        dV: list[Any],
    ) -> None:
        self.cta, self.config, self.keys, self.dK, self.dV = cta, cta.config, work.keys, dK, dV
        self.use = done.tiles + tile - work.first_tile
        self.ends_sequence = tile + 1 == work.end_tile
        self.own = cta.rows_of(work, tile, cta.strip * WARP_ROWS)
        self.rows_left, self.row = self.own.remaining, self.own.first - work.queries.start
        self.end_position = (work.queries if cta.config.top_left else work.keys).length  # of the queries
        self.saved = SavedStatistics(cta.config.statistics, cta.tensors.statistics, *self.own)
        self.query_rows, self.upstream_rows = cta.sQ.warp_rows(cta.strip), cta.sY.warp_rows(cta.strip)
        self.stores_slopes = not self.config.softmax or self.config.scores.softcap or self.config.scores.dropout
        self.is_normed = self.config.norms[OUT] is not None
        self.needs_output = self.is_normed or self.config.softmax
        self.seeds_output = self.is_normed and self.config.inner_residual
        self.seeds_query_gradient = self.config.inner_residual or cta.chunks > 1
        self.starts_early = cta.cores.start_half is not None

    def run(self) -> None:
        self.normalise_query()
        self.recompute_weights()
        delta = self.output_gradient()
        self.score_gradient(delta)
        self.query_gradient()

    def for_each_chunk(self, action: Callable[[int], None]) -> None:
        common.for_each_chunk(self.config, self.keys, action)

    def half_of(self, result: Callable[[], Any], a: Tile, b: Tile, **options: bool) -> Action | None:
        """What to do once half of `a` is written."""
        return (lambda: self.cta.cores.start_half(result(), a, b, **options)) if self.starts_early else None

    def channels(self) -> Any:
        """That result, as it stands."""
        return self.cta.cores.channels(None)

    def seeded_output(self) -> Any:
        rows = self.query_rows
        return self.cta.cores.channels(map(rows.fragment, range(rows.fragments)) if self.seeds_output else None)

    def seeded_query_gradient(self) -> Any:
        rows = self.upstream_rows
        seed = rows.fragment if self.config.inner_residual else lambda _: [[Float32(0.0)] * 4] * 2
        return self.cta.cores.channels(map(seed, range(rows.fragments)) if self.seeds_query_gradient else None)

    def query_transform(self, rows: WarpRows) -> Transform:
        transform: Transform = self.cta.norms.transform(Q, rows, self.own.batch, self.own.first, self.own.remaining)
        return transform

    def normalise_query(self) -> None:
        cta, rows, transform = self.cta, self.query_rows, self.query_transform(self.query_rows)
        saved = self.saved.read(tiles.thread_rows(), "q_")
        cta.full[Q].wait(self.use)
        tiles.clear_rows_from(rows, self.rows_left)
        if transform.changes_anything:
            transform.rotate_early()
            statistics = None if transform.norm is None else common.unnamed("q", saved)
            rows.write_numbered(transform.result(rows.cached(), statistics))
        cta.cores.sync_rows()

    def recompute_weights(self) -> None:
        cta, saved = self.cta, self.saved.read(tiles.thread_rows(), ("row_max", "log_sum"))

        def recompute(chunk: int) -> None:
            scores = cta.cores.scores()
            cta.cores.multiply(scores, cta.sQ, cta.sKV[K].nth(chunk), accumulate=False, transpose_b=True)
            visibility = Visibility(
                self.end_position - self.rows_left, self.keys.length, cta.settings.window, chunk * KEY_CHUNK, KEY_CHUNK
            )

            def corner() -> Corner:
                sequence = cta.first_sequence.read() + cta.sequences_done.read()
                return Corner(sequence, self.own.head, self.row, Int32(chunk * KEY_CHUNK), visibility.position)

            changes = Changes(self.config.scores, cta.settings.scores, corner, KEY_CHUNK)
            changes.draw()
            if self.starts_early and chunk == 0:
                self.seeded_output()
            cta.cores.wait()

            def write(masked: bool) -> None:
                function = ScoreFunction(self.config, cta.settings.scores)
                bits = visibility.bits() if masked else None
                buffers = (cta.sP, cta.sS) if self.stores_slopes else (cta.sP,)
                for j, fragment in enumerate(ptx.paced(cta.cores.read(scores), every=2)):
                    computed = function.weights_and_slopes(j, fragment, changes, saved)
                    for buffer, values in zip(buffers, computed, strict=False):
                        visible = values if bits is None else hide(j, values, bits, 0.0)
                        buffer.nth(chunk).warp_rows(cta.strip).put(j, tiles.pack_fragment(visible, cta.dtype))
                    if self.starts_early and self.needs_output and (j + 1) * FRAGMENT_COLUMNS == KEY_CHUNK // 2:
                        operands = cta.sP.nth(chunk), cta.sKV[V].nth(chunk)
                        cta.cores.start_half(self.channels(), *operands, accumulate=self.seeds_output or chunk > 0)

            either(visibility.hides_any(), write)

        self.for_each_chunk(recompute)

    def recompute_output(self) -> list[Fragment]:
        cta, begun = self.cta, self.starts_early
        output = self.channels() if begun else self.seeded_output()
        cta.cores.sync_rows()

        def weigh(chunk: int) -> None:
            operands = cta.sP.nth(chunk), cta.sKV[V].nth(chunk)
            cta.cores.multiply(output, *operands, accumulate=self.seeds_output or chunk > 0, begun=begun)
            cta.cores.wait()

        self.for_each_chunk(weigh)
        result: list[Fragment] = cta.cores.read(output)
        if (factor := late_factor(self.config, cta.settings.scores)) is None:
            return result
        if not self.seeds_output:
            return [scale_rows(fragment, [factor] * 2) for fragment in result]
        return [
            elementwise(lambda x, seed: ptx.fma(x - seed, factor, seed), fragment, self.query_rows.fragment(j))
            for j, fragment in enumerate(result)
        ]

    def output_gradient(self) -> list[Float32] | None:
        """Leaves dO in sY. For softmax, returns each row's delta: the sum of dO * (P @ v)."""
        cta, rows, softmax = self.cta, self.upstream_rows, self.config.softmax
        saved = self.saved.read(tiles.thread_rows(), "out_")
        output = self.recompute_output() if self.needs_output else []
        cta.full[UPSTREAM].wait(self.use)
        tiles.clear_rows_from(rows, self.rows_left)
        delta = RowSums()
        start_dP = self.half_of(cta.cores.scores, cta.sY, cta.sKV[V], accumulate=False, transpose_b=True)
        if self.is_normed:
            statistics = common.unnamed("out", saved)

            def rounded(j: int, gradient: Fragment) -> Words:
                words = tiles.pack_fragment(gradient, cta.dtype)
                if softmax:
                    attended = output[j]
                    if self.seeds_output:
                        attended = elementwise(lambda x, y: x - y, attended, self.query_rows.fragment(j))
                    # dP comes from the rounded dO, and delta has to cancel against it.
                    delta.add(tiles.unpack_fragment(words, cta.dtype), times=attended)
                return words

            gradients = cta.through_norm(OUT, output.__getitem__, rows.fragment, statistics, self.use)
            rows.write_words((rounded(j, gradient) for j, gradient in enumerate(gradients)), halfway=start_dP)
        else:
            if start_dP is not None:
                start_dP()
            for j, attended in enumerate(output):
                delta.add(rows.fragment(j), times=attended)
        if not softmax:
            return None
        totals = quad_total(delta.result())
        ptx.stop_reordering()  # or the sum sinks below the next MMA, and the output stays in registers beside dP
        return totals

    def score_gradient(self, delta: list[Float32] | None) -> None:
        """Adds this tile to dV, and leaves dS in sS."""
        cta, scale = self.cta, self.cta.settings.scores.softmax_scale

        def differentiate(chunk: int) -> None:
            dP, begun = cta.cores.scores(), self.starts_early and chunk == 0
            values, weights = cta.sKV[V].nth(chunk), cta.sP.nth(chunk)
            cta.cores.multiply(dP, cta.sY, values, accumulate=False, transpose_b=True, begun=begun)
            cta.cores.add_transposed(self.dV[chunk], weights, cta.sY)
            if begun:
                self.seeded_query_gradient()
            cta.cores.wait(still_running=1)
            result = cta.sS.nth(chunk).warp_rows(cta.strip)
            slopes = result if self.stores_slopes else weights.warp_rows(cta.strip)
            fragments = cta.cores.read(dP)
            operands = cta.sS.nth(chunk), cta.sKV[K].nth(chunk)
            start_dQ = self.half_of(self.channels, *operands, accumulate=self.seeds_query_gradient)
            if delta is None:
                result.write_combined("mul", fragments, slopes, start_dQ)
            else:
                shifts, scores = [[-scale * x] * 4 for x in delta], cta.settings.scores
                products = (
                    softmax_gradient(scores, scale, x, shifts, slopes.fragment(j)) for j, x in enumerate(fragments)
                )
                result.write_words((tiles.pack_fragment(x, cta.dtype) for x in products), halfway=start_dQ)
            cta.cores.wait()

        cta.cores.sync_both()
        self.for_each_chunk(differentiate)

    def start_query_and_key_products(self) -> Any:
        """Returns the gradient of the normalised query. This tile's share of dK is still running."""
        cta, begun = self.cta, self.starts_early
        dQ = self.channels() if begun else self.seeded_query_gradient()
        cta.cores.sync_both()
        if cta.reloads_query or cta.reloads_upstream:
            cta.free_to_reload.arrive(self.use)
        if not self.config.outer_residual:
            cta.empty[UPSTREAM].arrive(self.use)

        def start(chunk: int, still_running: int) -> None:
            dS = cta.sS.nth(chunk)
            cta.cores.multiply(dQ, dS, cta.sKV[K].nth(chunk), accumulate=self.seeds_query_gradient, begun=begun)
            cta.cores.add_transposed(self.dK[chunk], dS, cta.sQ)
            cta.cores.wait(still_running)

        if cta.chunks > 1:
            when(self.keys.length > KEY_CHUNK, lambda: start(1, still_running=0))
        start(0, still_running=1)
        return dQ

    def query_gradient(self) -> None:
        cta = self.cta
        saved = self.saved.read(tiles.thread_rows(), "q_")
        gradient = cta.cores.read(self.start_query_and_key_products())
        rows = cta.sP.narrowed(self.config.head_dim).warp_rows(cta.strip)
        if cta.reloads_query or cta.reloads_upstream:
            cta.reloaded.wait(self.use)
        if cta.reloads_query:
            tiles.clear_rows_from(rows, self.rows_left)
        fragments = self.query_transform(rows).backward(
            gradient,
            lambda upstream: cta.through_norm(Q, rows.fragment, upstream, common.unnamed("q", saved), self.use),
        )
        cta.cores.wait()
        cta.empty[Q].arrive(self.use)
        when(self.ends_sequence, lambda: cta.empty[K].arrive(cta.sequences_done.read()))
        if self.config.outer_residual:
            rows.write_combined("add", fragments, self.upstream_rows)
            cta.empty[UPSTREAM].arrive(self.use)
        else:
            rows.write(fragments)
        rows.copy_to(GlobalRows.of(cta.tensors.dq, *self.own))
