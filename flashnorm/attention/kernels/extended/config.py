"""What the extended kernels are compiled for, and the run-time arguments that several of them take."""

from typing import Any, NamedTuple

from flashnorm.device.config import Float, Int
from flashnorm.rowwise.kernels.config import Config as RowConfig

TILE_ROWS = 128  # of queries, in one CTA


class Attention(NamedTuple):
    """What flash-attn's kernels of both directions are compiled for."""

    head_dim: int
    value_dim: int
    group: int
    causal: bool
    local: bool
    tuning: Any  # flash-attn's own FwdConfig or BwdConfig


class ForwardConfig(NamedTuple):
    attention: Attention
    queries: RowConfig  # q's norm and rotation
    output: RowConfig  # the output's norm


class Scores(NamedTuple):
    scale: Float
    softcap: Float | None
    window_left: Int | None
    window_right: Int | None


class Side(NamedTuple):
    """Where the queries' or the keys' sequences lie. flash-attn trusts these, so `CheckBoundaries` writes them."""

    cu_seqlens: Any = None
    seqused: Any = None
    cu_tiles: Any = None  # spares the scheduler a linear search among many sequences


class Accumulator(NamedTuple):
    """How flash-attn lays out the fp32 sums of a gradient, as [batch, head, tile and place in it]."""

    order: Any  # its AccumTileOrder
    tile_rows: int
    width: int
    heads_in_rows: int  # so many neighbouring heads share a head of the accumulator, token by token
    boundary: int  # a packed sequence starts at a multiple of so many rows

    def rows(self, tokens: int, sequences: int | None) -> int:
        """`sequences` is None for a dense batch."""
        spare = 0 if sequences is None else sequences * self.boundary
        return -(-(tokens * self.heads_in_rows + spare) // self.boundary) * self.boundary


class FinishConfig(NamedTuple):
    rows: RowConfig
    accumulator: Accumulator


# Neighbouring tokens lie side by side in an accumulator, 16 bytes each, so a warp reads so many together.
TOKENS_TOGETHER = 4
