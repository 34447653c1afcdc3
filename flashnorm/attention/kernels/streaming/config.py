"""What the streaming kernels are compiled for, and their tile sizes."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from flashnorm.attention.kernels.config import OUT, AttentionConfig, K, Q, ScoreConfig, V
from flashnorm.device.config import Int
from flashnorm.rowwise.kernels.config import Config as RowConfig

LARGEST_HEAD = {"sm90": 256, "sm100": 128}
MOST_SPLITS = 32  # of the keys in the forward: one for each lane of the warp that combines them
BIAS_TILE = 128  # the queries and the keys in a tile of a bias's gradient


def tile_widths(head_dim: int, value_dim: int, generation: str) -> tuple[int, int]:
    """For q and k, and for v. The output leaves through q's tile, so both must be made of the same blocks."""

    def padded(size: int) -> int:
        # TMA moves 32 bytes at a time into a tile whose width is an odd multiple of 16. That pays only for these sizes.
        step = 64 if generation == "sm100" else 16 if size in (40, 48, 80) else 32
        return -(-size // step) * step

    wide, narrow = padded(max(head_dim, value_dim)), padded(value_dim)
    return wide, narrow if generation == "sm90" and math.gcd(narrow, 64) == math.gcd(wide, 64) else wide


@dataclass(frozen=True)
class ForwardConfig(AttentionConfig):
    by_head: tuple[bool, ...]  # for each parameter, whether it differs between heads
    warpgroups: int  # of 64 queries each
    keys: int  # in a block
    query_stages: int
    producers_take_queries: bool  # to normalise and rotate, one tile ahead; otherwise each warpgroup does its own
    splits_keys: bool = False  # over several CTAs, whose results have a batch entry each
    sums_rounded: bool = False  # see `LazySoftmax.rounded`

    @classmethod
    def of(
        cls, features: AttentionConfig, by_head: tuple[bool, ...], blackwell: bool, *, small_tiles: bool = False
    ) -> "ForwardConfig":
        if blackwell:
            producers = features.transforms(Q)
            return cls(
                **vars(features),
                by_head=by_head,
                warpgroups=2,
                keys=128,
                query_stages=3,
                producers_take_queries=producers,
            )
        on_load = features.transforms(K) or features.transforms(V)
        # A third warpgroup hides more of a short head's softmax, but leaves the producers no registers.
        warpgroups = 3 if features.head_dim <= 64 and not (on_load or features.scores.bias or small_tiles) else 2
        producers = features.transforms(Q) and warpgroups == 2 and features.head_dim <= 128
        if features.head_dim == 96 and features.channels[0] % 16 and features.is_bare:
            # Such rows straddle sectors, and TMA falls behind unless more queries share a block of keys.
            warpgroups, keys, stages = 3, 96, 2
        elif features.head_dim <= 128:
            # The producers need longer for a tile than a short one lasts, so with a third buffer they can work ahead.
            keys, stages = 128, 3 if producers and not on_load else 2
        else:
            roomy = 128 if features.head_dim + features.value_dim <= 320 else 112
            keys, stages = (
                64 if on_load or features.scores.depends_on_place else roomy if features.head_dim <= 192 else 80,
                1,
            )
        return cls(
            **vars(features),
            by_head=by_head,
            warpgroups=warpgroups,
            keys=keys,
            query_stages=stages,
            producers_take_queries=producers,
        )

    @property
    def rows(self) -> int:
        return 64 * self.warpgroups

    @property
    def keys_on_load(self) -> bool:
        return self.transforms(K) or self.transforms(V)

    @property
    def registers(self) -> tuple[int, int]:
        """For a thread of a consumer warpgroup, and of the producers'."""
        if self.warpgroups == 3:
            return 160, 32
        if self.head_dim > 128:
            return (224, 56) if self.keys_on_load else (232, 40)
        return (208, 88) if self.keys_on_load or self.producers_take_queries else (232, 40)


@dataclass(frozen=True)
class BackwardConfig(AttentionConfig):
    rows: int  # queries in a tile
    keys: int  # in a block
    stages: int
    blackwell: bool

    @classmethod
    def of(
        cls, features: AttentionConfig, masked: bool, blackwell: bool, *, small_tiles: bool = False
    ) -> "BackwardConfig":
        """More rows need less shared-memory traffic for each product. 80 waste more along a mask's or a sequence's
        edge, and leave room for only one parameter."""
        plain = features.softmax and features.scores.is_plain
        parameters = sum(dtype is not None for dtype in features.parameter_dtypes[2 * K : 2 * OUT])
        wide = plain and not masked and not features.packed and parameters <= 1
        by_size = {64: 128, 96: 96 if plain and not small_tiles else 64, 128: 80 if wide and not small_tiles else 64}
        just_fits = features.head_dim == 192 and features.is_bare and not features.packed
        is_narrow = features.head_dim <= 192 and features.head_dim + features.value_dim <= 320
        # Twice the keys halve the traffic through L2. A norm's raw block would not fit into their stages.
        has_128_keys = features.head_dim <= 128 or (is_narrow and plain and not any(features.norms[K:OUT]))
        by_size[192] = 64 if (is_narrow or just_fits) and not has_128_keys else 48
        by_size[256] = 48  # whatever v's size: dO's stages are as wide as q's
        rows = next(rows for size, rows in by_size.items() if features.head_dim <= size)
        # The passes before and after take the query side.
        norms = tuple(None if place in (Q, OUT) else norm for place, norm in enumerate(features.norms))
        used = replace(
            features, norms=norms, ropes=(None, features.ropes[K]), inner_residual=False, outer_residual=False
        )
        rows, keys = 64 if blackwell else rows, 128 if has_128_keys else 64
        return cls(**vars(used), rows=rows, keys=keys, stages=2 + blackwell, blackwell=blackwell)

    @property
    def computes_dq_last(self) -> bool:
        """After dK and dV, and not beside them. A wide head then has the registers, and a narrow one is faster so."""
        return self.head_dim <= 48 or (self.head_dim > 128 and self.keys == 128)

    @property
    def registers(self) -> tuple[int, int]:
        """For a thread of the two warpgroups, and of the producers, who hold a tile's statistics."""
        return (232, 40) if (self.rows == 128 and self.shifts_by_mma) or self.scores.bias else (240, 24)

    @property
    def shifts_by_mma(self) -> bool:
        """Whether the tensor cores add softmax's offset and delta, where registers and shared memory allow."""
        fits = self.rows == 128 or (self.rows == 64 and self.keys == 128 and not self.packed)
        return self.softmax and self.scores.is_plain and fits and not self.blackwell

    @property
    def ds_buffers(self) -> int:
        return 1 if self.blackwell else 2

    @property
    def share(self) -> tuple[int, int]:
        """The rows and the channels of dQ in each of its two shares. They may have room for more than there is."""
        return (self.rows // 2, 64) if self.head_dim <= 64 else (self.rows, 64 if self.head_dim <= 128 else 128)


class PreprocessConfig(NamedTuple):
    rows: RowConfig  # with the output's norm, and the inner residual
    softmax: bool


class CombineConfig(NamedTuple):
    dtype: torch.dtype
    channels: int
    scores: ScoreConfig


class Order(NamedTuple):
    """The work is a table. A column is a head, of one sequence if they are dense, and a slot holds a tile of it.

    Packed sequence s has the slots from `start // rows + s` on, of which the last may stay empty. The table is walked
    in sections of neighbouring columns, `band` slots at a time, so that CTAs share what they read. The last section
    takes all columns from `lead` on: walked from its longest tiles to its shortest, it lets the CTAs finish together.
    """

    columns: Int
    slots: Int
    section: Int
    lead: Int
    band: Int


class Splitting(NamedTuple):
    """How the backward shares the queries of its last wave out over idle SMs."""

    whole: Int  # blocks of keys that have one CTA each
    splits: Int  # CTAs for each of the rest


def keeps_attended(has_out_norm: bool, softmax: bool, has_residual: bool) -> bool:
    """Whether the backward needs `p @ v`, and cannot take the output for it."""
    return has_out_norm or (softmax and has_residual)
