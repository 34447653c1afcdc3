"""What an attention kernel of either family is compiled for. Lengths and scalars are not part of it."""

from dataclasses import dataclass

import torch

from flashnorm.spec import NormVariant, RopeVariant

NO_LIMIT = 2**30  # a window that hides nothing

Q, K, V, OUT = range(4)  # the places of a norm
UPSTREAM = OUT  # the backward loads the output's gradient
SOFTMAX_STATISTICS = ["peak", "log_sum"]


@dataclass(frozen=True)
class Features:
    dtype: torch.dtype
    head_dim: int
    packed: bool
    norms: tuple[NormVariant | None, ...]  # by place
    ropes: tuple[RopeVariant | None, ...]  # of q and k
    activation: str
    softcap: bool
    inner_residual: bool
    outer_residual: bool
    top_left: bool  # query i stands at key i; otherwise the last query stands at the last key

    @property
    def softmax(self) -> bool:
        return self.activation == "softmax"

    @property
    def parameter_dtypes(self) -> list[torch.dtype | None]:
        """Each place's weight, then its bias: the order in which the kernels take them."""
        return [dtype for n in self.norms for dtype in ((n.weight_dtype, n.bias_dtype) if n else (None, None))]

    @property
    def statistics(self) -> list[str]:
        """What the forward saves for each query and head, in order."""
        return SOFTMAX_STATISTICS if self.softmax else []

    def rope(self, place: int) -> RopeVariant | None:
        return self.ropes[place] if place in (Q, K) else None

    def transforms(self, place: int) -> bool:
        return self.norms[place] is not None or self.rope(place) is not None
