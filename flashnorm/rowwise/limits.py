"""Why no kernel can take a call. Each function returns the reason, or None. A reason names no length, since each text
warns once."""

import math
import operator

from torch import Tensor

from flashnorm.rowwise.kernels.config import MAX_ROWS, MAX_WIDTH, Layout
from flashnorm.rowwise.plan import TOO_MANY_TOKENS
from flashnorm.runtime import gpu, groups, trust
from flashnorm.runtime.backend import known
from flashnorm.spec import Norm, Rope
from flashnorm.torch_private import runs_while_tracing

# A CTA keeps a weight and a bias for each of its threads' values, and some GPUs have only 99 KiB of shared memory.
_MOST_VALUES_ON_OTHER_GPUS, _WIDEST_ON_OTHER_GPUS = 12288, 8192
_TOO_WIDE_FOR_GPU = f"on this GPU, a norm takes up to {_WIDEST_ON_OTHER_GPUS} channels"


@runs_while_tracing
def _layout_obstacle(index: int, spanned_heads: int, head_dim: int, half: int, interleaved: bool) -> str | None:
    if (layout := Layout.of(spanned_heads, head_dim, half, interleaved)) is None:
        return "a norm or rotation takes up to 16384 channels, and across heads up to 1024 in each"
    values = layout.threads * layout.fragments * layout.vector
    return _TOO_WIDE_FOR_GPU if values > _MOST_VALUES_ON_OTHER_GPUS and not gpu.describe(index).fuses else None


def common_obstacle(x: Tensor, token_dimensions: int = 2) -> str | None:
    """For every family of kernels."""
    index = x.get_device()
    if (reason := gpu.unsupported(index)) is not None:
        return reason
    if not trust.allows(index, trust.ROWWISE):
        return "the row-wise kernels failed `python -m flashnorm verify` on this GPU"
    too_many = known(x.numel() > MAX_ROWS) and known(math.prod(x.shape[:-token_dimensions]) > MAX_ROWS)
    return TOO_MANY_TOKENS if too_many else None


def width_obstacle(index: int, heads: int, head_dim: int, norm: Norm | None, rope: Rope | None) -> str | None:
    """For a row-wise pass."""
    if rope is not None and head_dim % 4 != 0:
        return "the kernels rotate only heads whose size is a multiple of 4"
    spanned = operator.index(heads) if norm is not None and norm.across_heads else 1
    half = 0 if rope is None else operator.index(rope.half)
    return _layout_obstacle(index, spanned, operator.index(head_dim), half, rope is not None and rope.interleaved)


def _adaptive_obstacle(x: Tensor, norm: Norm) -> str | None:
    if not norm.across_heads and any([y is not None and y.dim() == 2 for y in (norm.weight, norm.bias)]):
        return "the kernels take no adaptive norm with a weight or a bias for each head"
    return common_obstacle(x, token_dimensions=1) or groups.size_obstacle(norm)


def obstacle(x: Tensor, norm: Norm | None, rope: Rope | None) -> str | None:
    if norm is not None and norm.is_adaptive and (reason := _adaptive_obstacle(x, norm)):
        return reason
    return common_obstacle(x) or width_obstacle(x.get_device(), x.shape[-2], x.shape[-1], norm, rope)


def obstacle_for_rows(x: Tensor, width: int, norm: Norm | None = None, gate: Tensor | None = None) -> str | None:
    """For a norm over whole rows of so many channels, in a pass or in a GEMM."""
    if not 0 < width <= MAX_WIDTH:
        return f"the kernels take norms over 1 to {MAX_WIDTH} channels"
    if reason := groups.size_obstacle(norm, gate):
        return reason
    too_wide = width > _WIDEST_ON_OTHER_GPUS and not gpu.fuses(x.get_device())
    return common_obstacle(x, token_dimensions=1) or (_TOO_WIDE_FOR_GPU if too_wide else None)
