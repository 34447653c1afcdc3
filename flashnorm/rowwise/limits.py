"""Why no kernel can take a call. Each function returns the reason, or None. A reason names no length, since each text
warns once."""

import math
import operator

from torch import Tensor

from flashnorm.rowwise.kernels.config import MAX_ROWS, Layout
from flashnorm.rowwise.plan import TOO_MANY_TOKENS
from flashnorm.runtime import gpu, trust
from flashnorm.runtime.backend import known, runs_while_tracing
from flashnorm.spec import Norm, Rope


@runs_while_tracing
def _fits(spanned_heads: int, head_dim: int, half: int, interleaved: bool) -> bool:
    return Layout.of(spanned_heads, head_dim, half, interleaved) is not None


def common_obstacle(x: Tensor, token_dimensions: int = 2) -> str | None:
    """For every family of kernels."""
    index = x.get_device()
    if (reason := gpu.unsupported(index)) is not None:
        return reason
    if not trust.allows(index, trust.ROWWISE):
        return "the row-wise kernels failed `python -m flashnorm verify` on this GPU"
    too_many = known(x.numel() > MAX_ROWS) and known(math.prod(x.shape[:-token_dimensions]) > MAX_ROWS)
    return TOO_MANY_TOKENS if too_many else None


def width_obstacle(x: Tensor, norm: Norm | None, rope: Rope | None) -> str | None:
    """For a row-wise pass."""
    if x.shape[-1] % 8 != 0:
        return "the norm kernels take head sizes that are multiples of 8"
    spanned = operator.index(x.shape[-2]) if norm is not None and norm.across_heads else 1
    half = 0 if rope is None else operator.index(rope.cos.shape[-1])
    if not _fits(spanned, operator.index(x.shape[-1]), half, rope is not None and rope.interleaved):
        return "a norm or rotation takes up to 16384 channels, and across heads up to 1024 in each"
    return None
