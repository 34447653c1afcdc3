"""What a resident kernel is compiled for, and its limits."""

from dataclasses import dataclass
from typing import NamedTuple

from flashnorm.attention.kernels.config import OUT, SOFTMAX_STATISTICS, AttentionConfig, Q
from flashnorm.device.config import Array, Int, NormConfig

MAX_KEYS = {32: 256, 64: 256, 128: 128}  # by head size: K and V take 64 KiB of shared memory
NARROWEST_TILE = 64  # so that a warp's rows of it lie within its own rows of P, whose buffer it takes
MAX_CLUSTER = 8

KEY_CHUNK = 128
FORWARD_ROWS = 64
BACKWARD_ROWS = 128
BACKWARD_WARPS = 8


@dataclass(frozen=True)
class Config(AttentionConfig):
    group: int  # query heads for each key head
    heads_per_cta: int  # 1, or a whole group
    cluster: int  # the number of heads if a norm spans them, else 1

    @property
    def max_keys(self) -> int:
        return MAX_KEYS[self.head_dim]

    @property
    def statistics(self) -> list[str]:
        return statistic_names(self.norms[Q], self.norms[OUT], self.softmax)


class Shares(NamedTuple):
    """How the batch is divided between the CTAs of a column. The first half of the shares may be larger."""

    total: Int
    first_weight: Int = 1
    second_weight: Int = 1  # the weights of all shares add up to under 4096


class Continuations(NamedTuple):
    """What the shares of a packed backward leave, if they start inside a sequence."""

    sequences: Array  # for each share, that sequence or -1
    dk: Array  # [share, key, column, channel], with the rows as far apart as in the whole dK
    dv: Array


def statistic_names(q_norm: NormConfig | None, out_norm: NormConfig | None, softmax: bool) -> list[str]:
    names = []
    for name, norm in (("q", q_norm), ("out", out_norm)):
        if norm is not None:
            names += [f"{name}_mean", f"{name}_rstd"] if norm.centred else [f"{name}_rstd"]
    return names + (SOFTMAX_STATISTICS if softmax else [])
