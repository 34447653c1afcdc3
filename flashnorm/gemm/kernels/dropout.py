"""Dropout in the strips' layout, for the epilogues and as a pass of its own. `device/philox.py` defines the mask."""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import starmap

from cuda.bindings.driver import CUstream
from cutlass import Int32, cute

from flashnorm.device import ptx
from flashnorm.device.dependent_launch import IS_SUPPORTED, wait_at_start
from flashnorm.device.dropout import drawn_word
from flashnorm.device.fragments import Fragment, add, multiply
from flashnorm.device.hidden import Words
from flashnorm.device.tiles import WARP_ROWS, lane_index
from flashnorm.device.vectors import load_pieces, store_pieces
from flashnorm.gemm.kernels import strips
from flashnorm.gemm.kernels.config import Mask
from flashnorm.gemm.kernels.strips import ROWS, SUBTILE_COLUMNS, Columns, Packed, Position, values_of

_WARPS, _COLUMNS = 4, 2 * SUBTILE_COLUMNS  # of a CTA of the pass, in which each warp has a strip


class StripMask:
    """Each lane draws one of a fragment's 32 words, and reads four. The whole warp asks together."""

    def __init__(self, mask: Mask | None, position: Position, zero: Int32 | int = 0) -> None:
        """With no mask it changes nothing. See `strips.unpack` for `zero`."""
        self.mask, self.zero, self.words = mask, zero, []
        if mask is not None:
            lane, columns = ptx.opaque(lane_index()), position.columns
            down, across = (position.row >> 2) + (lane >> 3), (columns.first >> 3) + (lane & 7)
            self.words = [
                drawn_word(mask.dropout, (Int32(0), mask.head, down, across + 8 * j)) for j in columns.fragments
            ]

    def factors(self, j: int) -> Fragment:
        assert self.mask is not None
        lane, factor = lane_index() + self.zero, self.mask.dropout.factor
        first, shift = ((lane >> 4) << 3) + (lane & 6), lane & 9
        words = [[ptx.from_lane(self.words[j], first + 16 * i + quad) >> shift for quad in (0, 1)] for i in (0, 1)]
        bits = [[1 << (8 * (i & 2) + 4 * (i & 1) + (row & 2)) for i in range(4)] for row in range(ROWS)]
        return [
            [ptx.select(word & bit != 0, factor, 0.0) for word in words[row & 1] for bit in bits[row]]
            for row in range(ROWS)
        ]

    def __call__(self, j: int, fragment: Fragment) -> Fragment:
        return fragment if self.mask is None else multiply(fragment, self.factors(j))

    def on_rows(self, j: int, dtype: ptx.DType) -> Callable[[int, Words], Words]:
        """A function that takes the number of one of the lane's rows, and its 16-bit values."""
        if self.mask is None:
            return lambda row, words: words
        factors = self.factors(j)
        return lambda row, words: strips.pack(multiply(values_of([words], dtype), [factors[row]]), dtype)[0]

    def on_words(self, j: int, words: Packed, dtype: ptx.DType) -> Packed:
        return [*starmap(self.on_rows(j, dtype), enumerate(words))]


class DropoutPass:
    """Drops each source with its mask, into its own matrix of `outs`. A single one gets their sum."""

    def __init__(self, width: int) -> None:
        self.width = width

    @cute.jit
    def __call__(
        self,
        sources: Sequence[cute.Tensor],
        masks: Sequence[Mask | None],
        outs: Sequence[cute.Tensor],
        stream: CUstream,
    ) -> None:
        grid = cute.ceil_div(outs[0].shape[0], _WARPS * WARP_ROWS), -(-self.width // _COLUMNS), 1
        self.drop(sources, masks, outs).launch(
            grid=grid, block=(32 * _WARPS, 1, 1), use_pdl=IS_SUPPORTED.get(), stream=stream
        )

    @cute.kernel
    def drop(self, sources: Sequence[cute.Tensor], masks: Sequence[Mask | None], outs: Sequence[cute.Tensor]) -> None:
        wait_at_start()
        self.run(sources, masks, outs)

    def run(self, sources: Sequence[cute.Tensor], masks: Sequence[Mask | None], outs: Sequence[cute.Tensor]) -> None:
        down, across, _ = cute.arch.block_idx()
        strip = Int32(down * _WARPS + (cute.arch.thread_idx()[0] >> 5))
        position = Position(strip * WARP_ROWS, Columns(self.width, _COLUMNS, Int32(across)))
        rows, columns = strips.own_rows(position.row), position.columns
        places = [[(row, columns.own() + j * SUBTILE_COLUMNS) for row in rows] for j in columns.fragments]
        exist = [row < outs[0].shape[0] for row in rows]
        loaded = [
            [[load_pieces(x, *place, wanted=exists) for place, exists in zip(own, exist, strict=True)] for x in sources]
            for own in places
        ]
        drawn = [StripMask(mask, position) for mask in masks]
        for j in columns.fragments:
            terms = [mask(j, fragment) for mask, fragment in zip(drawn, loaded[j], strict=True)]
            for out, fragment in zip(outs, [reduce(add, terms)] if len(outs) == 1 else terms, strict=True):
                for place, values, exists in zip(places[j], fragment, exist, strict=True):
                    store_pieces(out, *place, values=values, wanted=exists)
