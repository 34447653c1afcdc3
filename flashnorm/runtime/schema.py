"""A call as one value with named fields, and as an operator's flat arguments.

A call's tensors are real ones where it is made, fake ones where it is traced, and views where it is planned.
"""

import itertools
import typing
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, NamedTuple, Self

from flashnorm.device.config import NormConfig, RopeConfig
from flashnorm.spec import Norm, Rope

Operand = Annotated[Any, "Tensor"]
MaybeOperand = Annotated[Any, "Tensor?"]
Length = Annotated[int, "SymInt"]

_PRESENT, _CENTRED, _ACROSS_HEADS = 1, 2, 4


class NormFields(NamedTuple):
    """A `Norm`, or none."""

    switches: int = 0
    weight: MaybeOperand = None
    bias: MaybeOperand = None
    eps: float = 0.0
    weight_offset: float = 0.0

    @classmethod
    def of(cls, norm: Norm | None) -> Self:
        if norm is None:
            return cls()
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

    def config(self, heads: int = 1) -> NormConfig | None:
        dtypes = [None if x is None else x.dtype for x in (self.weight, self.bias)]
        return NormConfig(self.centred, bool(self.spanned(heads) > 1), *dtypes) if self.present else None


class RopeFields(NamedTuple):
    """A `Rope`, or none."""

    cos: MaybeOperand = None
    sin: MaybeOperand = None
    interleaved: bool = False
    before_norm: bool = False

    @classmethod
    def of(cls, rope: Rope | None, norm: Norm | None) -> Self:
        return cls() if rope is None else cls(*rope.tables(), rope.interleaved, rope.before_norm and norm is not None)

    @property
    def present(self) -> bool:
        return self.cos is not None

    def config(self) -> RopeConfig | None:
        return RopeConfig(self.cos.shape[-1], self.interleaved, self.before_norm) if self.present else None


def flatten(call: tuple[Any, ...]) -> list[Any]:
    flat: list[Any] = []
    for field in call:
        if isinstance(field, tuple):
            flat += flatten(field)
        else:
            flat.append(field)
    return flat


class Schema:
    """Of a named tuple. The field `norm.weight` is the argument `norm_weight`."""

    def __init__(self, cls: Any) -> None:
        self.cls = cls
        self.types: dict[str, str] = {}  # by argument
        self._groups: list[Schema | None] = []
        for field, hint in typing.get_type_hints(cls, include_extras=True).items():
            group = Schema(hint) if hasattr(hint, "_fields") else None
            self._groups.append(group)
            if group is not None:
                self.types |= {f"{field}_{name}": kind for name, kind in group.types.items()}
            else:
                self.types[field] = hint.__metadata__[0] if hasattr(hint, "__metadata__") else hint.__name__
        self.names = list(self.types)
        self.tensors = [i for i, kind in enumerate(self.types.values()) if kind.startswith("Tensor")]
        self._is_flat = not any(self._groups)

    def __str__(self) -> str:
        return ", ".join(f"{kind} {name}" for name, kind in self.types.items())

    def unflatten(self, flat: Iterable[Any]) -> Any:
        return self._take(iter(flat))

    def _take(self, flat: Iterator[Any]) -> Any:
        if self._is_flat:
            return self.cls._make(itertools.islice(flat, len(self.names)))
        return self.cls._make([next(flat) if group is None else group._take(flat) for group in self._groups])
