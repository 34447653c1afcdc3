"""The call that the row-wise kernels' planners take, and its gradients."""

from typing import NamedTuple

import torch

from flashnorm.runtime.fields import MaybeOperand, NormFields, Operand, RopeFields


class Call(NamedTuple):
    """A norm and a rotation over [..., H, D], plus `residual`, with 0 in the packed rows outside every sequence."""

    x: Operand
    norm: NormFields = NormFields()
    rope: RopeFields = RopeFields()
    cu_seqlens: MaybeOperand = None
    residual: MaybeOperand = None
    seqused: MaybeOperand = None
    by_groups: bool = False  # then x is [..., D], and the norm is as `groups.norm_fields` gives it
    dtype: torch.dtype | None = None  # of the result, if it is not x's


class Gradients(NamedTuple):
    x: Operand
    norm_weight: MaybeOperand
    norm_bias: MaybeOperand
