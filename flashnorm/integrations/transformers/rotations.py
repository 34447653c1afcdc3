"""Which RoPE a model's own function applies, and the tables that the kernels take for it."""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from flashnorm import probing, reference, torch_private
from flashnorm.integrations.transformers import contents
from flashnorm.runtime.placeholders import in_every_call, outside_rehearsal
from flashnorm.spec import Rope
from flashnorm.torch_private import runs_while_tracing

# How a model's table holds its angles. The kernels take each once.
ONCE, IN_HALVES, IN_PAIRS = "once", "in both halves", "in pairs"
# The dimensions of the tensors that a model's function takes
HEADS_FIRST, TOKENS_FIRST, UNBATCHED = "[B, H, S, D]", "[B, S, H, D]", "[S, H, D]"

Form = tuple[str, bool]  # that, and whether the rotation is interleaved


class Rotation(NamedTuple):
    """`function` takes so many `tensors`, then cos, sin and the other arguments."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tensors: int
    dimensions: str
    helpers: tuple[Any, ...]  # that it calls


_rotations: list[Rotation] = []


def register(rotation: Rotation) -> int:
    """A graph takes its number."""
    if rotation not in _rotations:
        _rotations.append(rotation)
    return _rotations.index(rotation)


def call(function: Callable[..., Any], xs: list[Tensor], dimensions: str, /, *args: Any, **kwargs: Any) -> list[Tensor]:
    """A model's function, on tensors of [B, S, H, D]."""
    given = [x.transpose(1, 2) if dimensions == HEADS_FIRST else x[0] if dimensions == UNBATCHED else x for x in xs]
    found = function(*given, *args, **kwargs)
    results = [*found] if len(xs) > 1 else [found]
    return [
        x.transpose(1, 2) if dimensions == HEADS_FIRST else x[None] if dimensions == UNBATCHED else x for x in results
    ]


def _copies(table: Tensor, storage: str) -> tuple[Tensor, ...]:
    if storage == IN_PAIRS:
        return table[..., ::2], table[..., 1::2]
    return table.chunk(2, -1) if storage == IN_HALVES else (table,)


def _tables(cos: Tensor, sin: Tensor, storage: str, dtype: torch.dtype, tokens: int, rows: int | None) -> list[Tensor]:
    tables = [_copies(table, storage)[0] for table in (cos, sin)]
    if cos.dim() == 3 and cos.shape[0] == 1:
        tables = [table[0] for table in tables]
    if cos.dtype not in (dtype, torch.float32):
        tables = [table.float() for table in tables]
    if cos.shape[-2] != tokens:
        margins = (0, 0, tokens - cos.shape[-2], 0)
        tables = [F.pad(table, margins, value=fill) for table, fill in zip(tables, (1, 0), strict=True)]
    return tables if rows is None else [table.expand(rows, -1, -1).flatten(0, 1) for table in tables]


def _shared_tables(cos: Tensor, sin: Tensor, *settings: Any) -> list[Tensor]:
    """A model's layers share the copies."""
    return (
        contents.read(_tables, cos, sin, settings=settings) if contents.can_read(cos) else _tables(cos, sin, *settings)
    )


def rope_for(x: Tensor, cos: Tensor, sin: Tensor, form: Form, *, flat: bool = False) -> Rope:
    """For `x` of [B, S, H, D], or with `flat` for its tokens in one row. Tokens before the tables' first row, such as
    an image's class token, do not turn."""
    given = cos, sin, form[0], x.dtype, x.shape[1], x.shape[0] if flat else None
    copies = flat or cos.dtype not in (x.dtype, torch.float32) or cos.shape[-2] != x.shape[1]
    tables = in_every_call(_shared_tables, *given) if copies else _tables(*given)
    return Rope(tables[0], tables[1], interleaved=form[1])


def _try_form(number: int, head_dim: int, shape: tuple[int, ...], prefix: int, form: Form) -> bool:
    function, args, kwargs, count, dimensions, _ = _rotations[number]
    scales = torch.tensor(probing.SCALES).view(-1, 1, 1, 1)
    xs = [
        (scales * probing.noise(len(scales), 5 + prefix, 3 - i, head_dim, seed=i)).requires_grad_()
        for i in range(count)
    ]
    angles = [probing.noise(*shape[:-1], shape[-1] // (1 if form[0] == ONCE else 2), seed=8 + i) for i in range(2)]
    spread = {
        ONCE: lambda x: x,
        IN_HALVES: lambda x: torch.cat((x, x), -1),
        IN_PAIRS: lambda x: x.repeat_interleave(2, -1),
    }
    cos, sin = map(spread[form[0]], angles)
    batches = zip(*[x.split(1 if dimensions == UNBATCHED else len(x)) for x in xs], strict=True)
    found = [call(function, [*batch], dimensions, cos, sin, *args, **kwargs) for batch in batches]
    results = [torch.cat(pieces) for pieces in zip(*found, strict=True)]
    expected = [reference.rotate(x, rope_for(x, cos, sin, form)) for x in xs]
    return all(probing.agree(result, exact, [x]) for result, exact, x in zip(results, expected, xs, strict=True))


@functools.cache
def _form(number: int, head_dim: int, width: int, batched: bool, prefix: int) -> Form | None:
    shape = (*[len(probing.SCALES)] * batched, 5, width)
    for form in itertools.product((IN_HALVES, IN_PAIRS, ONCE), (False, True)):
        fits = 2 * width <= head_dim if form[0] == ONCE else width <= head_dim and width % 2 == 0
        if fits and probing.probe(functools.partial(_try_form, number, head_dim, shape, prefix, form)):
            return form
    return None


@runs_while_tracing
def _probed_form(number: int, head_dim: int, width: int, batched: bool, prefix: int) -> Form | None:
    return outside_rehearsal(_form, number, head_dim, width, batched, prefix)


def form_of(number: int | None, x: Tensor, cos: Any, sin: Any) -> Form | None:
    """None if the kernels do not rotate `x` as that function does."""
    if not (isinstance(cos, Tensor) and isinstance(sin, Tensor)) or cos.shape != sin.shape or cos.dtype != sin.dtype:
        return None
    if (
        number is None
        or x.dim() != 4
        or cos.dim() not in (2, 3)
        or not cos.is_floating_point()
        or cos.shape[-2] > x.shape[1]
    ):
        return None
    if cos.dim() == 3 and cos.shape[0] != 1 and cos.shape[0] != x.shape[0]:
        return None
    prefix = 0 if cos.shape[-2] == x.shape[1] else operator.index(x.shape[1] - cos.shape[-2])
    return _probed_form(number, operator.index(x.shape[-1]), operator.index(cos.shape[-1]), cos.dim() == 3, prefix)


def _repeats(cos: Tensor, sin: Tensor, storage: str) -> Tensor:
    return torch.eq(*_copies(torch.stack((cos, sin)), storage)).all()


def read_storages(cos: Tensor, sin: Tensor) -> tuple[str, ...]:
    """The ways in which the tables may be taken."""
    if cos.shape != sin.shape or cos.dim() == 0 or cos.shape[-1] % 2:
        return (ONCE,)
    holds = torch.stack([_repeats(cos, sin, IN_HALVES), _repeats(cos, sin, IN_PAIRS)]).tolist()
    return ONCE, *itertools.compress((IN_HALVES, IN_PAIRS), holds)


@runs_while_tracing
def _example_allows(storage: str) -> bool:
    tables = contents.take_example().values
    return tables is None or storage in read_storages(*tables)


def tables_repeat(cos: Tensor, sin: Tensor, storage: str, reading: tuple[str, ...] | None) -> bool:
    """A graph goes by the tables that it is traced with, and checks later ones on the device."""
    if storage == ONCE or reading is not None:
        return storage in (reading or (ONCE,))
    if contents.can_read(cos):
        return storage in contents.read(read_storages, cos, sin)
    contents.look_at(cos, sin)
    if not _example_allows(storage):
        return False
    torch_private.assert_on_device(
        _repeats(cos, sin, storage), "flashnorm: RoPE's tables no longer hold each angle twice"
    )
    return True
