"""Logits that are not computed until something needs their values.

A model's own forward works on them. They follow what it does on the way to its loss: a bias, scaling, a softcap, and
picking or reshaping rows. `F.cross_entropy` on them is then our function on the head's input. Anything else computes
them all, by the model's own operations and in their order, and from then on each stands for its tensor.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flashnorm.integrations import parts
from flashnorm.integrations.notes import Handle
from flashnorm.integrations.transformers import heads
from flashnorm.runtime.backend import autocast_dtype
from flashnorm.spec import Fp8

_OPERATORS = ("radd", "sub", "rsub", "rtruediv", "neg", "pow", "matmul", "setitem", "len", "iter", "bool")
_IN_PLACE = ("iadd", "isub", "imul", "itruediv")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_fused_loss = heads.with_notes(parts.cross_entropy)


class Family:
    """The logits that come from one call of the head. It refers to none of them, or a cycle would hold their graph."""

    def __init__(self, head: Any, rows: Tensor, notes: Handle, fp8: Fp8) -> None:
        self.head, self.rows, self.notes, self.differentiates = head, rows, notes, torch.is_grad_enabled()
        self.fp8 = fp8
        self.steps: list[tuple[int, Callable[[Tensor], Tensor]]] = []  # each on the value of that number
        self.values: list[Tensor] = []  # the head's result, then the steps'
        self.is_fused = False  # whether a loss has been computed without them

    def compute(self) -> list[Tensor]:
        with torch.set_grad_enabled(self.differentiates):
            if not self.values:
                self.values.append(self.head(self.rows))
            for source, action in self.steps[len(self.values) - 1 :]:
                self.values.append(action(self.values[source]))
        return self.values


@dataclass  # not a named tuple, whose `_replace` torch 2.11's compiler gets wrong at a graph break
class _Formula:
    """`z = (head(rows) + bias) * scale`, or with a cap, `cap * tanh(z)`."""

    rows: Tensor
    scale: float = 1.0
    cap: float | None = None
    is_fp32: bool = False
    bias: Tensor | None = None


def _computed(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)([_computed(x) for x in value])
    return value.tensor() if isinstance(value, Logits) else value


class Logits:
    def __init__(self, family: Family, formula: _Formula) -> None:
        self.family, self.formula, self.number = family, formula, len(family.steps)

    def tensor(self) -> Tensor:
        return self.family.compute()[self.number]

    def _then(self, action: Callable[[Tensor], Tensor], formula: _Formula | None) -> Any:
        """`formula` is that of the action's result, if it has one."""
        if formula is None or self.family.values:
            return action(self.tensor())
        self.family.steps.append((self.number, action))
        return Logits(self.family, formula)

    def _scaled(self, factor: Any, inverse: bool = False) -> _Formula | None:
        if not isinstance(factor, (int, float)) or not 0 < factor < 2**20:
            return None
        factor, own = 1 / factor if inverse else factor, self.formula
        return replace(own, scale=own.scale * factor) if own.cap is None else replace(own, cap=own.cap * factor)

    def __mul__(self, factor: Any) -> Any:
        return self._then(lambda x: x * _computed(factor), self._scaled(factor))

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Any:
        return self._then(lambda x: x / _computed(divisor), self._scaled(divisor, inverse=True))

    def _biased(self, bias: Any) -> _Formula | None:
        own, words = self.formula, self.shape[-1]
        is_row = isinstance(bias, Tensor) and tuple(bias.shape) in ((words,), (1, words)) and own.rows.dim() > 1
        if not is_row or bias.dtype != self.family.head.weight.dtype:
            return None
        return replace(own, bias=bias.flatten()) if own.cap is None and own.scale == 1 and own.bias is None else None

    def __add__(self, other: Any) -> Any:
        return self._then(lambda x: x + _computed(other), self._biased(other))

    def tanh(self) -> Any:
        return self._then(torch.tanh, replace(self.formula, cap=1.0) if self.formula.cap is None else None)

    def float(self) -> Any:
        return self._then(lambda x: x.float(), replace(self.formula, is_fp32=True))

    def contiguous(self) -> Any:
        return self._then(lambda x: x.contiguous(), self.formula)

    def _as_matrix(self, sizes: tuple[Any, ...]) -> _Formula | None:
        rows, is_matrix = self.formula.rows, len(sizes) == 2 and sizes[0] == -1 and sizes[1] == self.shape[-1]
        return replace(self.formula, rows=rows.reshape(-1, rows.shape[-1])) if is_matrix else None

    def view(self, *sizes: Any) -> Any:
        return self._then(lambda x: x.view(*sizes), self._as_matrix(sizes))

    def reshape(self, *sizes: Any) -> Any:
        return self._then(lambda x: x.reshape(*sizes), self._as_matrix(sizes))

    def __getitem__(self, index: Any) -> Any:
        rows = self.formula.rows
        if isinstance(index, Tensor):
            picks_rows = index.dtype == torch.bool and index.dim() < rows.dim()
        else:
            slices = isinstance(index, tuple) and all([x is ... or isinstance(x, slice) for x in index])
            reaches_last = slices and (len(index) == rows.dim() or index[0] is ...)
            picks_rows = reaches_last and index[-1] == slice(None)
        return self._then(lambda x: x[index], replace(self.formula, rows=rows[index]) if picks_rows else None)

    @property
    def shape(self) -> torch.Size:
        return torch.Size([*self.formula.rows.shape[:-1], self.family.head.weight.shape[0]])

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.formula.rows if name == "device" else self.tensor(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.tanh and len(args) == 1 and not kwargs:
            return args[0].tanh()
        if function is Tensor.add and len(args) == 2 and not kwargs:  # torch.compile sends `+` here, in either order
            logits, other = args if isinstance(args[0], Logits) else args[::-1]
            return logits.__add__(other)
        is_loss = function is F.cross_entropy and len(args) == 2 and isinstance(args[0], Logits)
        if is_loss and (loss := args[0]._cross_entropy(args[1], **kwargs)) is not None:
            return loss
        return function(*_computed(args), **{name: _computed(x) for name, x in kwargs.items()})

    def _cross_entropy(
        self, target: Any, weight: Any = None, size_average: Any = None, reduce: Any = None, **options: Any
    ) -> Tensor | None:
        rows, scale, cap, added = self.formula.rows, self.formula.scale, self.formula.cap, self.formula.bias
        is_plain = weight is None and size_average is None and reduce is None and not self.family.values
        has_classes = isinstance(target, Tensor) and target.dtype == torch.int64 and target.dim() == 1
        if not (is_plain and has_classes and rows.dim() == 2):
            return None
        self.family.is_fused, scaling = True, (scale * (cap or 1.0), cap or 0.0)
        words, bias, *rest = heads.as_linear(self.family.head)
        if added is not None:
            bias = added if bias is None else bias + added
        linear = words, bias, *rest, self.family.fp8
        loss: Tensor = _fused_loss(self.family.notes, rows, linear, target, *scaling, **options)
        return loss.to(torch.float32 if self.formula.is_fp32 or autocast_dtype(rows) else rows.dtype)


def _on_the_tensor(name: str) -> Callable[..., Any]:
    return lambda self, *others: getattr(self.tensor(), name)(*_computed(others))


for _name in (*_OPERATORS, *_IN_PLACE, *_COMPARISONS):
    setattr(Logits, f"__{_name}__", _on_the_tensor(f"__{_name}__"))


class Head:
    """Stands in for a model's head."""

    def __init__(self, head: Any, notes: Handle, fp8: Fp8) -> None:
        self.head, self.notes, self.fp8 = head, notes, fp8

    def __call__(self, rows: Tensor) -> Logits:
        rows = rows.to(self.head.weight.device)  # as accelerate's hook would
        return Logits(Family(self.head, rows, self.notes, self.fp8), _Formula(rows))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.head, name)
