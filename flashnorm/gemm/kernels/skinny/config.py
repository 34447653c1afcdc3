"""What the skinny kernel is compiled for, and its run-time arguments."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from flashnorm.device.config import Array, Float

WARPS = 8  # which split the depth
STRIP, TILE_ROWS = 16, 8  # an MMA's rows of a weight, and of x


class SkinnyConfig(NamedTuple):
    dtype: torch.dtype  # of the products
    strips: int  # of a CTA. With `gated`, half of them are each layer's.
    tiles: int  # of x
    centred: bool | None  # None is no norm
    activation: str | None
    gated: bool

    @property
    def rows(self) -> int:
        return TILE_ROWS * self.tiles

    @property
    def columns(self) -> int:
        """Of a CTA's result."""
        return STRIP * self.strips // (1 + self.gated)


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
