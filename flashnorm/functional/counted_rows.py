"""What a large eager call of the head gains from a sync with the host, which cuBLAS needs to be given less work."""

from typing import Any

import torch
from torch import Tensor

from flashnorm import torch_private
from flashnorm.loss.call import ROWS_OF_A_CLUSTER
from flashnorm.runtime import gpu

# The GPU idles from the sync to the first launch, for about 0.7 ms. A product of this size takes 3.
FEWEST_MULTIPLY_ADDS = 2**40


def may_sync(targets: Tensor, weight: Tensor) -> bool:
    if torch.compiler.is_compiling() or type(targets) is not Tensor or targets.is_meta:
        return False
    if torch_private.is_jit_tracing() or len(targets) * weight.numel() < FEWEST_MULTIPLY_ADDS:
        return False
    return not gpu.is_captured(targets)


def find(targets: Tensor, ignore_index: int) -> Tensor | None:
    """The rows to compute, or None for all. Some ignored ones round their number up, so that plans recur."""
    ignored = targets == ignore_index
    order = ignored.argsort(stable=True)  # before the sync, while the host is still ahead
    count = max(-(-(len(targets) - int(ignored.sum())) // ROWS_OF_A_CLUSTER), 1) * ROWS_OF_A_CLUSTER
    return order[:count] if 32 * count <= 31 * len(targets) else None


class _ThroughTotal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, losses: Tensor, total: Tensor, counted: Tensor) -> Tensor:
        ctx.save_for_backward(counted)
        return losses.view_as(losses)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (counted,) = ctx.saved_tensors
        common = upstream.take(counted.int().argmax())
        return (None, common, None) if ((upstream == common) | ~counted).all() else (upstream, None, None)


def through_total(losses: Tensor, total: Tensor, counted: Tensor) -> Tensor:
    """The losses. If all that count get the same gradient, it goes to their sum, whose forward has done the work."""
    return _ThroughTotal.apply(losses, total, counted)  # type: ignore[no-any-return,no-untyped-call]
