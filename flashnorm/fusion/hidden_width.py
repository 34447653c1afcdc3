"""Pads an MLP's hidden layer with zeros to a multiple of 8 units, which our GEMMs need and cuBLAS's fast ones too."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from flashnorm.fusion.nodes import BranchEnd, BranchStart, Linear
from flashnorm.runtime.backend import known


def spare_units(x: Tensor, hidden: int) -> int:
    """`x` has the MLP's rows. With twice as many of those as channels, the weights' copies are the smaller part."""
    return 0 if hidden % 8 == 0 or known(x.numel() < 2 * x.shape[-1] ** 2) else -hidden % 8


def _padded(linear: Linear, fields: Sequence[str], axis: int, spare: int) -> Linear:
    tensors = {name: x for name in fields if (x := getattr(linear.layer, name)) is not None}
    padded = {name: F.pad(x, (0, 0) * (x.dim() - 1 - axis) + (0, spare)) for name, x in tensors.items()}
    return linear._replace(layer=linear.layer._replace(**padded))


def padded(fusions: Sequence[Any], x: Tensor) -> list[Any]:
    """Each activation is 0 at 0, and only the layer after it reads its result."""
    found, spares = [*fusions], {}
    for i, fusion in enumerate(fusions):
        if isinstance(fusion, BranchStart) and fusion.activation is not None:
            if spare := spare_units(x, fusion.linears[0].layer.weight.shape[0]):
                linears = [_padded(y, ("weight", "bias", "lora_b"), 0, spare) for y in fusion.linears]
                found[i], spares[fusion.activation.result] = fusion._replace(linears=tuple(linears)), spare
        elif isinstance(fusion, BranchEnd) and isinstance(name := fusion.linear.x, str) and name in spares:
            found[i] = fusion._replace(linear=_padded(fusion.linear, ("weight", "lora_a"), 1, spares[name]))
    return found
