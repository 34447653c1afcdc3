"""What the row-wise kernels are compiled for."""

from typing import NamedTuple

import torch

from flashnorm.spec import NormVariant

VECTOR = 8  # 16-bit values in one 16-byte access
MAX_THREADS = 512
MAX_WIDTH = 4 * VECTOR * MAX_THREADS


class Variant(NamedTuple):
    dtype: torch.dtype
    heads: int
    head_dim: int
    packed: bool
    norm: NormVariant
    residual: bool

    @property
    def width(self) -> int:
        return self.heads * self.head_dim

    @property
    def vectors_per_thread(self) -> int:
        return 1 if self.width <= 32 * VECTOR else max(2, -(-self.width // (VECTOR * MAX_THREADS)))

    @property
    def threads(self) -> int:
        return 32 * -(-self.width // (32 * VECTOR * self.vectors_per_thread))
