"""The row-wise operators' calls and results."""

from typing import NamedTuple

from flashnorm.runtime.schema import MaybeDtype, MaybeOperand, NormFields, Operand, RopeFields


class Call(NamedTuple):
    """A norm and a rotation over [..., H, D], plus `residual`, with 0 in the packed rows outside every sequence."""

    x: Operand
    norm: NormFields = NormFields()
    rope: RopeFields = RopeFields()
    cu_seqlens: MaybeOperand = None
    residual: MaybeOperand = None
    seqused: MaybeOperand = None
    by_groups: bool = False  # then x is [..., D], and the norm is as `groups.norm_fields` gives it
    dtype: MaybeDtype = None  # of the result, if it is not x's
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


class JoinCall(NamedTuple):
    """Two calls on [B, S, H, D], whose results follow each other along the tokens."""

    first: Call
    second: Call
    for_backward: bool = False


class GateCall(NamedTuple):
    """The backward of `gate * branch`. The gate is a table of groups, and `upstream` may be fp32."""

    upstream: Operand
    branch: Operand
    gate: Operand


class GateGradients(NamedTuple):
    branch: Operand
    gate: Operand
