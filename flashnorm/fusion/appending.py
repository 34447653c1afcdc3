"""The operator for a block that appends to a cache. Its schema tells a tracer which two tensors change."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flashnorm.fusion import op
from flashnorm.fusion.block import Block
from flashnorm.runtime.descriptions import SIGNATURE, pack
from flashnorm.runtime.revision import OVERLOAD

_LIBRARY = torch.library.Library("flashnorm", "FRAGMENT")
_ARGUMENTS = "Tensor(a!) keys, Tensor(b!) values, Tensor[] others, int keys_at, int values_at"
_RESULTS = "(Tensor out, Tensor lse)"  # PyTorch cannot trace an operator that writes in place and returns a list
_LIBRARY.define(f"appending.{OVERLOAD}({_ARGUMENTS}, {SIGNATURE}) -> {_RESULTS}", tags=(torch.Tag.pt2_compliant_tag,))
registered = getattr(torch.ops.flashnorm.appending, OVERLOAD)


def _as_block(keys: Tensor, values: Tensor, others: list[Tensor], keys_at: int, values_at: int, *rest: Any) -> Any:
    caches, remaining = {keys_at: keys, values_at: values}, iter(others)
    tensors = [caches[i] if i in caches else next(remaining) for i in range(len(others) + 2)]
    out, *lse = op.forward.registered(tensors, *rest, False)
    return out, lse[0] if lse else out.new_empty(0)


_LIBRARY.impl(registered, _as_block, "CompositeExplicitAutograd")
torch.library.register_fake(registered, _as_block, lib=_LIBRARY)


def run(block: Block, names: Sequence[str]) -> Sequence[Tensor]:
    """`names` are the two caches'."""
    (tensors, (sizes, reals, text)), places = pack(block), [int(name[1:]) for name in names]
    others = [x for i, x in enumerate(tensors) if i not in places]
    results: Sequence[Tensor] = registered(*[tensors[i] for i in places], others, *places, [*sizes], [*reals], text)
    return results[: len(block.outputs)]
