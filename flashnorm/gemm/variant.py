"""What the GEMM kernels are compiled for."""

from typing import NamedTuple

import torch

from flashnorm.spec import NormVariant

TILE_ROWS, TILE_DEPTH = 128, 64
STRIPS = MMA_WARPS = 8  # of 16 rows in a tile; on Hopper, each has a warp that multiplies
EPILOGUE_WARPS = {"sm90": 3, "sm100": 8}
MOST_WEIGHTS = 3  # that share a norm in one launch


class Tiling(NamedTuple):
    columns: int
    cluster: int
    spans_row: bool  # the cluster has all tiles of a row, and shares A; otherwise it has one column's, and shares B
    prefetches: bool  # the next tile's A into L2


class Product(NamedTuple):
    """`A @ B`, where there may be several of B, side by side or each with an A of its own."""

    dtype: torch.dtype
    depth_major: bool  # whether B's rows in memory run along the sum, as those of a forward's weight do
    weights: int
    tiling: Tiling


class PreNormVariant(NamedTuple):
    product: Product
    centred: bool
    scaled: bool  # whether the weights' rows were scaled into fp16's range
    bias_dtypes: tuple[torch.dtype | None, ...]
    ragged_depth: bool  # whether a centred row ends within a tile


class FoldVariant(NamedTuple):
    dtype: torch.dtype
    norm: NormVariant
    bias: bool

    @property
    def scaled(self) -> bool:
        return self.dtype == torch.float16 and self.norm.weight_dtype is not None


class PostNormVariant(NamedTuple):
    product: Product
    width: int
    norm: NormVariant
    bias: bool
    residual: bool
    residual_after_norm: bool


class GradientVariant(NamedTuple):
    product: Product
    width: int
    norm: NormVariant
    from_normalised: bool  # the forward saved the norm's result, which has no weight or bias, in place of its input
    residual: bool  # another gradient is added
    residual_after_norm: bool  # it is a gradient of the norm's result, not of its input
    writes_normalised: bool


class SumVariant(NamedTuple):
    """With no norm."""

    product: Product
    width: int
    bias: bool
    residual: bool


EpilogueVariant = PostNormVariant | GradientVariant | SumVariant


def column_tiles(width: int, tiling: Tiling) -> int:
    return -(-width // tiling.columns)


def sharers(variant: EpilogueVariant) -> int:
    """How many CTAs swap a row's moments."""
    return 1 if isinstance(variant, SumVariant) else column_tiles(variant.width, variant.product.tiling)


def exchanges_in_memory(variant: EpilogueVariant) -> bool:
    return sharers(variant) > 1 and not variant.product.tiling.spans_row
