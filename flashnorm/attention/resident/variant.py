"""What a resident kernel is compiled for, and its limits."""

import functools
from dataclasses import dataclass

from flashnorm.attention.features import OUT, SOFTMAX_STATISTICS, Features, Q
from flashnorm.spec import NormCode

MAX_KEYS = {64: 256, 128: 128}  # by head size: K and V take 64 KiB of shared memory
MAX_CLUSTER = 8

KEY_CHUNK = 128
FORWARD_ROWS = 64
BACKWARD_ROWS = 128
BACKWARD_WARPS = 8


def holds(keys: int, head_dim: int) -> bool:
    """Whether the resident kernels take so many keys."""
    return head_dim in MAX_KEYS and bool(keys <= MAX_KEYS[head_dim])


@dataclass(frozen=True)
class Variant(Features):
    group: int  # query heads for each key head
    heads_per_cta: int  # 1, or a whole group
    cluster: int  # the number of heads if a norm spans them, else 1

    @property
    def max_keys(self) -> int:
        return MAX_KEYS[self.head_dim]

    @property
    def statistics(self) -> list[str]:
        codes = tuple(0 if n is None else NormCode.PRESENT + NormCode.CENTRED * n.centred for n in self.norms)
        return statistic_names(codes, self.activation)


@functools.cache
def statistic_names(codes: tuple[int, ...], activation: str) -> list[str]:
    names = []
    for name, code in (("q", codes[Q]), ("out", codes[OUT])):
        if code:
            names += [f"{name}_mean", f"{name}_rstd"] if code & NormCode.CENTRED else [f"{name}_rstd"]
    return names + (SOFTMAX_STATISTICS if activation == "softmax" else [])
