"""A call as one value with named fields, and as an operator's flat arguments.

A call's tensors are real ones where it is made, fake ones where it is traced, and views where it is planned.
"""

import typing
from collections.abc import Callable, Sequence
from operator import attrgetter, itemgetter
from typing import Annotated, Any, NamedTuple

from flashnorm.device.config import NormConfig, RopeConfig
from flashnorm.spec import Norm, Rope

Operand = Annotated[Any, "Tensor"]
MaybeOperand = Annotated[Any, "Tensor?"]
Length = Annotated[int, "SymInt"]
Dtype = Annotated[Any, "ScalarType"]
MaybeDtype = Annotated[Any, "ScalarType?"]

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


def traced_flatten(call: tuple[Any, ...]) -> list[Any]:
    """`Schema.flatten`, in a form that torch.compile follows."""
    return [x for field in call for x in (traced_flatten(field) if isinstance(field, tuple) else [field])]


class Schema:
    """Of a named tuple, whose fields may be named tuples too. The field `norm.weight` is the argument `norm_weight`."""

    def __init__(self, cls: Any) -> None:
        self.cls = cls
        self.types: dict[str, str] = {}  # by the argument's path
        self._fields: list[Callable[[Sequence[Any]], Any]] = []  # each takes its field from the flat arguments
        self._add(cls, "", self._fields)
        self.names = [path.replace(".", "_") for path in self.types]
        self.tensors = [i for i, kind in enumerate(self.types.values()) if kind.startswith("Tensor")]
        self.flatten: Callable[[Any], tuple[Any, ...]] = attrgetter(*self.types)
        self._tensors = itemgetter(*self.tensors)

    def _add(self, cls: Any, prefix: str, takers: list[Callable[[Sequence[Any]], Any]]) -> None:
        for field, hint in typing.get_type_hints(cls, include_extras=True).items():
            first = len(self.types)
            if hasattr(hint, "_fields"):
                inner: list[Callable[[Sequence[Any]], Any]] = []
                self._add(hint, f"{prefix}{field}.", inner)
                takers.append(_taker(hint, inner, slice(first, len(self.types))))
            else:
                self.types[prefix + field] = hint.__metadata__[0] if hasattr(hint, "__metadata__") else hint.__name__
                takers.append(itemgetter(first))

    def __str__(self) -> str:
        return ", ".join(f"{kind} {name}" for name, kind in zip(self.names, self.types.values(), strict=True))

    def unflatten(self, flat: Sequence[Any]) -> Any:
        return tuple.__new__(self.cls, [take(flat) for take in self._fields])

    def tensors_in(self, flat: Sequence[Any]) -> list[Any]:
        return [x for x in self._tensors(flat) if x is not None]


def _taker(cls: Any, fields: list[Callable[[Sequence[Any]], Any]], span: slice) -> Callable[[Sequence[Any]], Any]:
    """`tuple.__new__` makes a named tuple in a third of its own constructor's time."""
    if len(fields) == span.stop - span.start:
        return lambda flat: tuple.__new__(cls, flat[span])
    return lambda flat: tuple.__new__(cls, [take(flat) for take in fields])
