"""What a resident kernel is compiled for, and its limits. Lengths and scalars are not part of it."""

import functools
from typing import NamedTuple

import torch

from flashnorm.spec import NormVariant

MAX_KEYS = {64: 256, 128: 128}  # by head size: K and V take 64 KiB of shared memory
MAX_CLUSTER = 8
MAX_ROWS = 2**30 - 1024  # leaves room to add a window to a row number in 32 bits
NO_LIMIT = 2**30  # a window that hides nothing

KEY_CHUNK = 128
FORWARD_ROWS = 64
BACKWARD_ROWS = 128
BACKWARD_WARPS = 8

Q, K, V, OUT = range(4)  # the places of a norm
UPSTREAM = OUT  # the backward loads the output's gradient


class NormCode:
    """A norm as an operator's int argument. 0 is no norm."""

    PRESENT, CENTRED, ACROSS_HEADS = 1, 2, 4

    @staticmethod
    def encode(centred: bool, across_heads: bool) -> int:
        return NormCode.PRESENT + NormCode.CENTRED * centred + NormCode.ACROSS_HEADS * across_heads


class Variant(NamedTuple):
    dtype: torch.dtype
    head_dim: int
    packed: bool
    group: int  # query heads for each key head
    heads_per_cta: int  # 1, or a whole group
    cluster: int  # the number of heads if a norm spans them, else 1
    norms: tuple[NormVariant | None, ...]  # by place
    activation: str
    softcap: bool
    inner_residual: bool
    outer_residual: bool

    @property
    def softmax(self) -> bool:
        return self.activation == "softmax"

    @property
    def max_keys(self) -> int:
        return MAX_KEYS[self.head_dim]

    @property
    def parameter_dtypes(self) -> list[torch.dtype | None]:
        """Each place's weight, then its bias: the order in which the kernels take them."""
        return [dtype for n in self.norms for dtype in ((n.weight_dtype, n.bias_dtype) if n else (None, None))]

    @property
    def statistics(self) -> list[str]:
        codes = tuple(0 if n is None else NormCode.encode(n.centred, n.across_heads) for n in self.norms)
        return statistic_names(codes, self.activation)


@functools.cache
def statistic_names(codes: tuple[int, ...], activation: str) -> list[str]:
    """What the forward saves for each query and head, in order."""
    names = []
    for name, code in (("q", codes[Q]), ("out", codes[OUT])):
        if code:
            names += [f"{name}_mean", f"{name}_rstd"] if code & NormCode.CENTRED else [f"{name}_rstd"]
    return names + (["peak", "log_sum"] if activation == "softmax" else [])
