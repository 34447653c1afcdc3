"""A norm and a rotation as fields of a call.

A call's tensors are real ones where it is made, fake ones where it is traced, and views where it is planned.
"""

from typing import Any, NamedTuple

from flashnorm.device.config import NormConfig, RopeConfig
from flashnorm.spec import Norm, Rope

Operand = Any
MaybeOperand = Any  # or None
Length = Any  # an int, which a traced graph may have made symbolic

_PRESENT, _CENTRED, _ACROSS_HEADS = 1, 2, 4


class NormFields(NamedTuple):
    """A `Norm`, or none."""

    switches: int = 0
    weight: MaybeOperand = None
    bias: MaybeOperand = None
    eps: float = 0.0
    weight_offset: float = 0.0

    @classmethod
    def of(cls, norm: Norm | None) -> "NormFields":
        if norm is None:
            return NO_NORM
        switches = _PRESENT + _CENTRED * (norm.kind == "layer") + _ACROSS_HEADS * norm.across_heads
        return cls(switches, norm.weight, norm.bias, float(norm.eps), float(norm.weight_offset))

    @property
    def present(self) -> bool:
        return self.switches != 0

    @property
    def centred(self) -> bool:
        return self.switches & _CENTRED != 0

    @property
    def parameters(self) -> list[Any]:
        return [x for x in (self.weight, self.bias) if x is not None]

    def spanned(self, heads: int) -> int:
        return heads if self.switches & _ACROSS_HEADS else 1

    def config(self, heads: int = 1) -> Any:
        """A NormConfig, or None."""
        dtypes = [None if x is None else x.dtype for x in (self.weight, self.bias)]
        return NormConfig(self.centred, bool(self.spanned(heads) > 1), *dtypes) if self.present else None


class RopeFields(NamedTuple):
    """A `Rope`, or none."""

    cos: MaybeOperand = None
    sin: MaybeOperand = None
    interleaved: bool = False
    before_norm: bool = False
    per_channel: bool = False

    @classmethod
    def of(cls, rope: Rope | None, norm: Norm | None) -> "RopeFields":
        if rope is None:
            return NO_ROPE
        return cls(*rope.tables(), rope.interleaved, rope.before_norm and norm is not None, rope.per_channel)

    @property
    def present(self) -> bool:
        return self.cos is not None

    @property
    def half(self) -> Any:
        return self.cos.shape[-1] // (1 + self.per_channel)

    def config(self) -> RopeConfig | None:
        return RopeConfig(self.half, self.interleaved, self.before_norm, self.per_channel) if self.present else None


NO_NORM, NO_ROPE = NormFields(), RopeFields()
