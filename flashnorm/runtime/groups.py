"""An adaptive norm's scale and shift, and a residual's gate, as the kernels take them.

Each is a table of [groups, channels]. The rows of the activations fall into so many equal groups, in order: the
samples, or single tokens. An adaptive norm is then an ordinary one with such tables for its weight and its bias.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flashnorm.runtime.backend import known
from flashnorm.runtime.fields import NormFields
from flashnorm.spec import Norm

TOO_LARGE = "the kernels take a scale, a shift or a gate of under 2³¹ values"


def table_shapes(activations: Sequence[Any]) -> list[tuple[Any, ...]]:
    """A table has the activations' sizes up to some dimension, then ones, then the channels."""
    *rows, channels = activations
    return [(*rows[:kept], *[1] * (len(rows) - kept), channels) for kept in range(len(rows) + 1)]


def is_table_for(table: Sequence[Any], activations: Sequence[Any]) -> bool:
    """Whether its shape is among `table_shapes`. This compares fewer sizes, each of which may cost a guard."""
    if len(table) != len(activations) or table[-1] != activations[-1]:
        return False
    kept = len(table) - 1
    while kept > 0 and table[kept - 1] == 1:
        kept -= 1
    return tuple(table[:kept]) == tuple(activations[:kept])


def size_obstacle(norm: Norm | None, gate: Tensor | None = None) -> str | None:
    tables = (gate,) if norm is None else (gate, norm.scale, norm.shift)
    return TOO_LARGE if any([x is not None and known(x.numel() >= 2**31) for x in tables]) else None


def as_table(x: Tensor | None) -> Any:
    return None if x is None else x.unsqueeze(0).flatten(0, -2)


def norm_fields(norm: Norm | None) -> NormFields:
    """With parameters of its own too, an adaptive norm takes a few small operators of PyTorch's."""
    if norm is None or not norm.is_adaptive:
        return NormFields.of(norm)
    weight, bias, offset = norm.weight, norm.bias, norm.weight_offset
    if norm.scale is not None:
        bias = None if bias is None else bias * (1 + norm.scale.float())
        if weight is None:
            weight, offset = norm.scale, 1.0
        else:
            weight, offset = (weight.float() + offset) * (1 + norm.scale.float()), 0.0
    if norm.shift is not None:
        bias = norm.shift if bias is None else bias.float() + norm.shift
    if weight is not None and bias is not None and weight.shape != bias.shape:
        weight, bias = torch.broadcast_tensors(weight.float(), bias.float())  # so that their gradients sum in fp32
    return NormFields.of(norm)._replace(weight=as_table(weight), bias=as_table(bias), weight_offset=float(offset))


def group_count(norm: NormFields) -> Any:
    """Of a norm over whole rows, or None unless it is adaptive."""
    return next((x.shape[0] for x in norm.parameters if len(x.shape) == 2), None)
