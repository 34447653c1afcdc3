"""The loss operators' calls and results."""

from typing import NamedTuple

import torch

from flashnorm.runtime.fields import MaybeOperand, Operand

# Few of fp16's logit gradients would be normal numbers without this factor, and none is past 1.
BOOSTS = {torch.bfloat16: 1.0, torch.float16: 2.0**14}


class Call(NamedTuple):
    """The cross-entropy of each row's logits, or its sum.

    The logits are gone when the backward starts. So for a sum the forward computes the gradients as well, and the
    backward only scales them. Otherwise the backward runs the forward again, with `row_weights`.
    """

    x: Operand  # [M, K], where K is a multiple of 8
    weight: Operand  # it and the bias may be fp32
    bias: MaybeOperand
    targets: Operand  # see `kernels.config.Rows`
    clearance: str
    softcap: float
    smoothing: float
    sums: bool
    frozen_weight: bool
    row_weights: MaybeOperand = None  # fp32, and at most 1 in size where they are finite
    for_backward: bool = False

    @property
    def differentiates(self) -> bool:
        return self.for_backward and self.sums


class Results(NamedTuple):
    """All are fp32. The gradients are too large by the dtype's boost."""

    loss: Operand
    x_gradient: MaybeOperand  # each row is still to be multiplied by its factor
    factors: MaybeOperand
    weight_gradient: MaybeOperand
    bias_gradient: MaybeOperand


class ScaleCall(NamedTuple):
    """`matrix * factors * scale`"""

    matrix: Operand
    factors: Operand  # fp32 [rows, 1]
    scale: float
    dtype: torch.dtype
