"""What the GEMM kernels are compiled for, and their run-time arguments."""

from typing import NamedTuple

import torch

from flashnorm.device.config import Array, Float, Int, NormConfig

TILE_M, TILE_K = 128, 64
STRIPS = MMA_WARPS = 8  # of 16 rows in a tile; on Hopper, each has a warp that multiplies
QUEUE_WORDS = 32
EPILOGUE_WARPS = {"sm90": 3, "sm100": 8}


class Tiling(NamedTuple):
    columns: int
    cluster: int
    spans_row: bool  # the cluster has all tiles of a row, and shares A; otherwise it has one column's, and shares B
    prefetches: bool  # the next tile's A into L2
    paired: bool  # on Blackwell, a cluster of two shares its MMAs, and each CTA holds half of B


class Gemm(NamedTuple):
    """`A @ B`, where there may be several of B, side by side or each with an A of its own."""

    dtype: torch.dtype
    k_major: bool  # whether B's rows in memory run along the sum, as those of a forward's weight do
    weights: int
    tiling: Tiling


class PreNormConfig(NamedTuple):
    gemm: Gemm
    centred: bool
    scaled: bool  # whether the weights' rows were scaled into fp16's range
    bias_dtypes: tuple[torch.dtype | None, ...]
    ragged_k: bool  # whether a centred row ends within a tile


class FoldConfig(NamedTuple):
    dtype: torch.dtype
    norm: NormConfig

    @property
    def scaled(self) -> bool:
        return self.dtype == torch.float16 and self.norm.weight_dtype is not None


class PostNormConfig(NamedTuple):
    gemm: Gemm
    width: int
    norm: NormConfig
    bias: bool
    residual: bool
    residual_after_norm: bool


class GradientConfig(NamedTuple):
    gemm: Gemm
    width: int
    norm: NormConfig
    from_normalised: bool  # the forward saved the norm's result, which has no weight or bias, in place of its input
    residual: bool  # another gradient is added
    residual_after_norm: bool  # it is a gradient of the norm's result, not of its input
    writes_normalised: bool


class SumConfig(NamedTuple):
    """With no norm."""

    gemm: Gemm
    width: int
    bias: bool
    residual: bool


EpilogueConfig = PostNormConfig | GradientConfig | SumConfig


def column_tiles(width: int, tiling: Tiling) -> int:
    return -(-width // tiling.columns)


def sharers(config: EpilogueConfig) -> int:
    """How many CTAs swap a row's moments."""
    return 1 if isinstance(config, SumConfig) else column_tiles(config.width, config.gemm.tiling)


def exchanges_in_memory(config: EpilogueConfig) -> bool:
    return sharers(config) > 1 and not config.gemm.tiling.spans_row


class Grid(NamedTuple):
    """The work is a table with a cell for each cluster's tiles. It is walked in bands of rows, column by column, so
    that the cells in progress share what they read."""

    clusters: Int
    rows: Int
    columns: Int
    band: Int
    queue: Array  # zeroed int32 [cluster, QUEUE_WORDS]: see `schedule.py`


class Settings(NamedTuple):
    """Of an epilogue's norm."""

    weight: Array | None
    bias: Array | None
    statistics: Array
    eps: Float
    weight_offset: Float


class FoldLayer(NamedTuple):
    weight: Array
    bias: Array | None
    folded: Array | None
    terms: Array  # [3, N]: gets the inverse scales, the row sums and bias'


class Terms(NamedTuple):
    """For each column of a GEMM after a norm: see `fold.py`."""

    scales: Array | None
    row_sums: Array | None
    biases: Array | None


class PreNormLayer(NamedTuple):
    weight: Array
    out: Array
    terms: Terms


class SumTensors(NamedTuple):
    residual: Array | None
    out: Array


class PostNormTensors(NamedTuple):
    residual: Array | None
    out: Array
    prenorm: Array  # the norm's input; it has no rows unless it is wanted


class GradientTensors(NamedTuple):
    x: Array  # the norm's input, or its result
    residual: Array | None  # another gradient to add
    dx: Array
    normalised: Array | None
    partials: Array  # [parameter, partial, channel], of the parameters' gradients


EpilogueTensors = SumTensors | PostNormTensors | GradientTensors
