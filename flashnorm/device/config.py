"""What the host tells every family of kernels about a norm and a rotation. This imports without the DSL."""

from typing import Any, NamedTuple, TypeAlias

import torch

# In a kernel's arguments. The host passes a view, an int or a float, and the kernel gets the DSL's counterpart.
Array: TypeAlias = Any
Int: TypeAlias = Any
Float: TypeAlias = Any


class NormConfig(NamedTuple):
    """The part of a `Norm` that a kernel is compiled for."""

    centred: bool
    across_heads: bool
    weight_dtype: torch.dtype | None
    bias_dtype: torch.dtype | None


class RopeConfig(NamedTuple):
    """The part of a `Rope` that a kernel is compiled for."""

    half: int  # of the channels that rotate
    interleaved: bool
    before_norm: bool  # never set without a norm
    per_channel: bool = False


class Tables(NamedTuple):
    """RoPE's, as [row, pair] or [batch, row, pair]. With `per_channel`, a channel stands in place of the pair."""

    cos: Array | None
    sin: Array | None
