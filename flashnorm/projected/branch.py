"""Attention as the end of a residual branch, for `flashnorm.patch`."""

from typing import NamedTuple

import torch
from torch import Tensor

from flashnorm.attention import op as attention
from flashnorm.attention.interface import attend
from flashnorm.gemm import branches
from flashnorm.gemm.call import Layer
from flashnorm.projected import op
from flashnorm.projected.call import Call
from flashnorm.runtime import gpu, groups, trust
from flashnorm.spec import AttentionOptions, Norm, Packing


class Closing(NamedTuple):
    """As `close_branch` takes them."""

    layer: Layer
    residual: Tensor
    norm: Norm | None
    norm_first: bool


class Closed(NamedTuple):
    out: Tensor
    taps: tuple[Tensor, ...] = ()  # one or none: see `Results`


def attend_and_close(
    q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, packing: Packing | None, closing: Closing
) -> Closed | Tensor:
    """The closing of attention's merged heads, whose tokens are the residual's. Where one operator would gain nothing
    or does not serve, it gives attention's output alone."""
    layer, residual, norm, norm_first = closing

    def kernels(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, packing: Packing | None) -> Closed | Tensor:
        if (
            torch.is_grad_enabled()
            and gpu.generation(index := q.get_device()) == "sm90"
            and (norm_first or norm is None)
        ):
            merged = q.new_empty(()).expand(*residual.shape[:-1], q.shape[-2] * v.shape[-1])
            if branches.closes_fused(merged, layer, residual, norm, enters_norm=False):
                call = attention.call_of(q, k, v, options, packing)
                fields = layer, residual, groups.norm_fields(norm), trust.gate(index, "branches")
                results = op.forward(Call(call, *fields))
                return Closed(results.out, () if results.tap is None else (results.tap,))
        out: Tensor = attention.attend(q, k, v, options, packing)
        return out

    found: Closed | Tensor = attend(q, k, v, options, packing, kernels)
    return found
