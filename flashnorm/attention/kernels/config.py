"""What an attention kernel of either family is compiled for, and its run-time settings."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from flashnorm.device.config import Array, Float, Int, NormConfig, RopeConfig, Tables

NO_LIMIT = 2**30  # a window that hides nothing

Q, K, V, OUT = range(4)  # the places of a norm
UPSTREAM = OUT  # the backward loads the output's gradient
SOFTMAX_STATISTICS = ["row_max", "log_sum"]  # the two terms of the LSE


@dataclass(frozen=True)
class ScoreConfig:
    """Which changes a score takes before softmax or the activation. `scores.ScoreFunction` makes them."""

    softcap: bool
    dropout: bool = False
    bias: bool = False
    alibi: bool = False

    @property
    def is_biased(self) -> bool:
        return self.bias or self.alibi

    @property
    def depends_on_place(self) -> bool:
        return self.dropout or self.is_biased

    @property
    def is_plain(self) -> bool:
        return not (self.softcap or self.depends_on_place)


class BlockLists(NamedTuple):
    lists: Array  # [sequence, head, tile, 2 * blocks + 1]
    is_alike_across: Int  # whether one block stands for all


class BiasTable(NamedTuple):
    """See `bias_table.py`. A dimension that the bias broadcasts along has size 1."""

    entries: Array  # [sequence, head, strip, block, value]
    shown: BlockLists


class TableConfig(NamedTuple):
    dtype: torch.dtype  # of the entries
    rows: int  # of a tile
    columns: int  # of a block
    packed: bool


class Scores(NamedTuple):
    """The operands of those changes. They travel as one, from the call to the kernel."""

    softmax_scale: Float
    softcap: Float
    dropout: Any = None  # `DropoutFields`, and for a kernel a `philox.Dropout`
    bias: Any = None  # the caller's tensor, and for a kernel a `BiasTable`
    alibi_slopes: Any = None  # for a kernel, [sequence, head, 1]

    def config(self) -> ScoreConfig:
        return ScoreConfig(self.softcap > 0, *[x is not None for x in self[2:]])


@dataclass(frozen=True)
class AttentionConfig:
    dtype: torch.dtype
    head_dim: int  # of a tile of q or k, which is padded with zeros
    value_dim: int  # of a tile of v or the output
    channels: tuple[int, int]  # the same two without padding
    packed: bool
    norms: tuple[NormConfig | None, ...]  # by place
    ropes: tuple[RopeConfig | None, ...]  # of q and k
    activation: str
    scores: ScoreConfig
    inner_residual: bool
    outer_residual: bool
    top_left: bool  # query i stands at key i; otherwise the last query stands at the last key

    @property
    def softmax(self) -> bool:
        return self.activation == "softmax"

    @property
    def is_bare(self) -> bool:
        """Whether it is plain softmax attention and no more."""
        extras = not self.scores.is_plain, self.inner_residual, self.outer_residual, *self.norms, *self.ropes
        return self.softmax and not any(extras)

    @property
    def parameter_dtypes(self) -> list[torch.dtype | None]:
        """Each place's weight, then its bias: the order in which the kernels take them."""
        return [dtype for n in self.norms for dtype in ((n.weight_dtype, n.bias_dtype) if n else (None, None))]

    @property
    def statistics(self) -> list[str]:
        """What the forward saves for each query and head, in order."""
        return SOFTMAX_STATISTICS if self.softmax else []

    def tile_width(self, place: int) -> int:
        return self.head_dim if place in (Q, K) else self.value_dim

    def channels_at(self, place: int) -> int:
        return self.channels[place not in (Q, K)]

    def rope(self, place: int) -> RopeConfig | None:
        return self.ropes[place] if place in (Q, K) else None

    def transforms(self, place: int) -> bool:
        return self.norms[place] is not None or self.rope(place) is not None


class Settings(NamedTuple):
    """The run-time arguments besides the activations."""

    cu_seqlens_q: Array | None
    cu_seqlens_k: Array | None
    seqused_q: Array | None
    seqused_k: Array | None
    parameters: Sequence[Array | None]  # each place's weight, then its bias
    tables: tuple[Tables, Tables]
    eps: Sequence[Float]
    weight_offsets: Sequence[Float]
    scores: Scores
    window: tuple[Int, Int]
    key_rows: Int  # not k's own size, which is never 0: TMA cannot describe an empty tensor
