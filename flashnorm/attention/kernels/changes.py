"""The changes to a block of scores that depend on its place: the bias, ALiBi and dropout."""

from collections.abc import Callable
from typing import NamedTuple

from cutlass import Float32, Int32

from flashnorm.attention.kernels.bias_table import StripBias
from flashnorm.attention.kernels.config import ScoreConfig, Scores
from flashnorm.device import ptx
from flashnorm.device.dropout import WarpMask
from flashnorm.device.fragments import Fragment, elementwise
from flashnorm.device.records import Record
from flashnorm.device.tiles import FRAGMENT_COLUMNS, lane_index


class Corner(NamedTuple):
    """Of a warp's 16 rows in a block. The row and the column count from their sequence's start, in steps of 16."""

    sequence: Int32
    head: Int32
    row: Int32
    column: Int32
    position: Int32  # the column at which the first row stands, counted from the block's first


class Origin(Record):
    """What a schedule keeps of a tile only if its scores take such changes."""

    sequence: Int32
    head: Int32
    row: Int32
    column: Int32
    first_rank: Int32  # among the blocks that the bias shows


class Changes:
    """If there are none, it emits nothing, and never asks for its corner."""

    def __init__(
        self,
        config: ScoreConfig,
        scores: Scores,
        corner: Callable[[], Corner],
        columns: int,
        *,
        transposed: bool = False,
        spare_registers: int = 0,
    ) -> None:
        """With `spare_registers`, it starts to read the bias."""
        self.config, self.scores, self.transposed = config, scores, transposed
        self.fragments = columns // FRAGMENT_COLUMNS
        if config.depends_on_place:
            self.corner = corner()
        if config.bias:
            self.bias = StripBias(scores.bias, *self.corner[:4], ahead=spare_registers)
        if config.alibi:
            self.slope = Float32(scores.alibi_slopes[self.corner.sequence, self.corner.head, 0])
            self.distance = Float32(self.corner.position + (lane_index() >> 2) - 2 * (lane_index() & 3))

    def draw(self) -> None:
        """Dropout's mask. It depends on no score, so it can overlap their MMA."""
        if self.config.dropout:
            self.mask = WarpMask(self.scores.dropout, *self.corner[:4], self.fragments, transposed=self.transposed)

    def biased(self, j: int, fragment: Fragment, factor: Float32) -> Fragment:
        """`factor * fragment`, plus the bias and ALiBi's."""
        if self.config.bias:
            fragment = elementwise(lambda s, bias: ptx.fma(s, factor, bias), fragment, self.bias.fragment(j))
        else:
            fragment = elementwise(lambda s: s * factor, fragment)
        if not self.config.alibi:
            return fragment
        steps = [[float(row - FRAGMENT_COLUMNS * j - column) for column in (0, 1, 8, 9)] for row in (0, 8)]
        return elementwise(lambda s, step: ptx.fma(ptx.absolute(self.distance + step), -self.slope, s), fragment, steps)

    def dropped(self, j: int, fragment: Fragment) -> Fragment:
        """Not yet scaled."""
        return self.mask.apply(j, fragment) if self.config.dropout else fragment
