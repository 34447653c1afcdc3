"""The way into and out of the layouts of flash-attn's backward, where each sequence starts on a tile of its own."""

import math

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute
from flash_attn.cute.bwd_accum_tile import accum_tile_layout
from flash_attn.cute.seqlen_info import sequence_row_offset

from flashnorm.attention.kernels.extended.config import TOKENS_TOGETHER, Accumulator, FinishConfig, Side
from flashnorm.device import ptx
from flashnorm.device.fragments import Source, add, elementwise
from flashnorm.device.jagged import Sequences
from flashnorm.device.vectors import Vector
from flashnorm.rowwise.kernels.config import Settings
from flashnorm.rowwise.kernels.norm import Rows, differentiate
from flashnorm.rowwise.kernels.thread import RowThread, Token, all_rows_first, launch_shape

_THREADS, _RUN = 256, 4  # an accumulator keeps runs of so many channels together


def _place(layout: Accumulator, sequences: Sequences, head: Int32, row: Int32) -> tuple[Int32, Int32]:
    """The accumulator's head and row."""
    outer_head, inner_head = ptx.divide(head, layout.heads_in_rows)
    first = 0
    if sequences.boundaries is not None:
        sequence = sequences.holder(row)
        start = sequences.boundaries[sequence]
        first, row = sequence_row_offset(start, sequence, layout.heads_in_rows, layout.boundary), row - start
    return outer_head, first + row * layout.heads_in_rows + inner_head


class PadStatistics:
    """Moves the LSE and delta to their places. The padding must be 0 already: there, q and dO are 0 too."""

    def __init__(self, layout: Accumulator) -> None:
        self.layout = layout

    @cute.jit
    def __call__(
        self, plain: tuple[cute.Tensor, ...], padded: tuple[cute.Tensor, ...], side: Side, stream: CUstream
    ) -> None:
        """Each holds the LSE and delta, as [batch, head, row]."""
        batch, heads, rows = plain[0].shape
        self.pad_statistics(plain, padded, side).launch(
            grid=(cute.ceil_div(batch * rows, _THREADS), heads, 1), block=(_THREADS, 1, 1), stream=stream
        )

    @cute.kernel
    def pad_statistics(self, plain: tuple[cute.Tensor, ...], padded: tuple[cute.Tensor, ...], side: Side) -> None:
        block, head, _ = cute.arch.block_idx()
        entries, _, rows = plain[0].shape
        batch, row = ptx.divide(block * _THREADS + cute.arch.thread_idx()[0], rows)
        count = Int32(0 if cutlass.const_expr(side.cu_seqlens is None) else cute.size(side.cu_seqlens) - 1)
        sequences = Sequences(side.cu_seqlens, count, Int32(rows), side.seqused)
        first, end = sequences.owned()
        wanted = (batch < entries) & (row >= first) & (row < end)
        if cutlass.const_expr(side.seqused is not None):
            wanted = wanted & sequences.uses(row)
        if wanted:
            own_head, own_row = _place(self.layout, sequences, head, row)
            lse = plain[0][batch, head, row]
            padded[0][batch, own_head, own_row] = ptx.select(lse == -math.inf, 0.0, lse * math.log2(math.e))
            padded[1][batch, own_head, own_row] = plain[1][batch, head, row]


class _SumsThread(RowThread):
    """Its upstream gradient is an accumulator times a scale, plus `mExtra` if there is one."""

    def __init__(
        self, config: FinishConfig, settings: Settings, rows: Rows, scale: Float32, mExtra: cute.Tensor | None
    ) -> None:
        super().__init__(config.rows, settings, rows.dx)
        self.accumulator, self.mSums, self.scale, self.mExtra = config.accumulator, rows.upstream, scale, mExtra

    def first_token_and_head(self, row: Int32, heads: Int32) -> tuple[Int32, Int32]:
        rest, token = ptx.divide(row, TOKENS_TOGETHER)
        run, head = ptx.divide(rest, heads)
        return run * TOKENS_TOGETHER + token, head

    def read(self, tensor: cute.Tensor, token: Token) -> Source:
        if tensor is not self.mSums:
            return super().read(tensor, token)
        layout = self.accumulator
        head, row = _place(layout, self.sequences, self.head, token.row)
        tile, row = ptx.divide(row, layout.tile_rows)
        first = Int64(token.batch) * tensor.stride[0] + Int64(head) * tensor.stride[1]
        start = Int64(tensor.iterator.toint()) + 4 * (first + Int64(tile) * (layout.tile_rows * layout.width))
        within = accum_tile_layout(layout.order, layout.tile_rows, layout.width)

        def run(j: int, skipped: int) -> list[Float32]:
            offset = cute.crd2idx((row, self.column(j) + skipped), within)
            return Vector.load(start + Int64(4 * offset), Float32, _RUN, token.owned & self.has(j)).values()

        runs = range(0, self.layout.vector, _RUN)
        sums = [[[x for skipped in runs for x in run(j, skipped)]] for j in self.fragments]
        extra = None if self.mExtra is None else super().read(self.mExtra, token)
        scaled = [elementwise(lambda x: x * self.scale, fragment) for fragment in sums]
        return [x if extra is None else add(x, extra(j)) for j, x in enumerate(scaled)].__getitem__


class FinishGradient:
    """Takes an accumulator back through the rotation and the norm, and rounds it."""

    def __init__(self, config: FinishConfig) -> None:
        self.config = config

    @cute.jit
    def __call__(
        self,
        x: cute.Tensor | None,
        sums: cute.Tensor,
        scale: Float32,
        inner_addend: cute.Tensor | None,
        outer_addend: cute.Tensor | None,
        dx: cute.Tensor,
        partials: cute.Tensor,
        settings: Settings,
        stream: CUstream,
    ) -> None:
        """The addends are the gradients of the two residuals."""
        mX, mInner, mOuter, mDx = all_rows_first(x, inner_addend, outer_addend, dx)
        self.finish_gradient(Rows(mX, sums, mOuter, mDx), scale, mInner, partials, settings).launch(
            **launch_shape(self.config.rows, settings, mDx), stream=stream
        )

    @cute.kernel
    def finish_gradient(
        self, rows: Rows, scale: Float32, mInner: cute.Tensor | None, mPartials: cute.Tensor, settings: Settings
    ) -> None:
        differentiate(_SumsThread(self.config, settings, rows, scale, mInner), rows, mPartials)
