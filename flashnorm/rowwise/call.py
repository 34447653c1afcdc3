"""The row-wise operators' calls and results."""

from typing import NamedTuple

from flashnorm.runtime.schema import MaybeOperand, NormFields, Operand, RopeFields


class Call(NamedTuple):
    """A norm and a rotation over [..., H, D], plus `residual`, with 0 in the packed rows outside every sequence."""

    x: Operand
    norm: NormFields = NormFields()
    rope: RopeFields = RopeFields()
    cu_seqlens: MaybeOperand = None
    residual: MaybeOperand = None
    seqused: MaybeOperand = None
    for_backward: bool = False


class Results(NamedTuple):
    out: Operand


class BackwardCall(NamedTuple):
    upstream: Operand
    forward: Call


class Gradients(NamedTuple):
    x: Operand
    norm_weight: MaybeOperand
    norm_bias: MaybeOperand
