"""What the skinny kernel is compiled for, and its run-time arguments."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch

from flashnorm.device.config import Array, Float, Int

STRIP, TILE_ROWS = 16, 8  # an MMA's rows of a weight, and of x
RUN = 4  # the columns of the result that a thread finishes at a time


class SkinnyTiling(NamedTuple):
    strips: int  # of a CTA. In a gated MLP, half of their rows are each layer's.
    tiles: int  # of x
    warps: int  # which take turns along the depth
    splits: int  # the CTAs of a cluster, which do so too
    depth: int  # of a warp's turn

    @property
    def rows(self) -> int:
        return TILE_ROWS * self.tiles


class SkinnyConfig(NamedTuple):
    """A lazy norm is an RMSNorm whose rstd multiplies the product. For an adapter's first product it is "weighted":
    the lazy launch that follows applies the rstd to both terms."""

    dtype: torch.dtype  # of the products
    tiling: SkinnyTiling
    norm: Literal["rms", "layer", "lazy", "weighted"] | None
    activation: str | None
    gated: bool
    settled: bool  # whether the weights may be loaded before the previous kernel ends

    @property
    def columns(self) -> int:
        """Of a CTA's result."""
        return STRIP * self.tiling.strips // (1 + self.gated)


class SkinnyLayer(NamedTuple):
    """`out = scale * (x @ weight.T + low_rank @ up.T) + bias`. All layers of a launch have the same fields, so one
    with no bias or adapter may have empty ones. Any but `out` and `low_rank` may be fp32."""

    weight: Array
    bias: Array | None  # [1, N]
    low_rank: Array | None
    up: Array | None
    out: Array
    scale: Float


class SkinnyTensors(NamedTuple):
    x: Array
    norm_weight: Array | None  # [1, K], like the next
    norm_bias: Array | None
    eps: Float
    weight_offset: Float
    layers: Sequence[SkinnyLayer]
    residual: Array | None


class Upcoming(NamedTuple):
    """A later kernel's weight, to be prefetched."""

    weight: Array
    row_bytes: Int
