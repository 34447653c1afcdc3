"""The public loss function."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from flashnorm import reference
from flashnorm.functional import linear_arguments as checks
from flashnorm.functional import sharded_linear as sharded
from flashnorm.functional.arguments import check_device, check_shape, is_readable
from flashnorm.functional.sharding import Shards, mesh_of, own_dimensions
from flashnorm.fusion.chains import normalise
from flashnorm.gemm.call import Layer
from flashnorm.loss import op
from flashnorm.loss.call import Call
from flashnorm.rowwise.limits import common_obstacle
from flashnorm.runtime import trust
from flashnorm.runtime.backend import choose_route, product_dtype, public, substitute
from flashnorm.spec import Norm, require_finite, require_integer, require_type

REDUCTIONS = ("mean", "sum", "none")


class _Options(NamedTuple):
    softcap: float
    ignore_index: int
    reduction: str
    label_smoothing: float


def _check_options(options: _Options) -> None:
    require_finite("softcap", options.softcap, non_negative=True)
    require_integer("ignore_index", options.ignore_index, -(2**63))
    if options.reduction not in REDUCTIONS:
        raise ValueError(f"reduction must be one of {REDUCTIONS}, got {options.reduction!r}")
    require_finite("label_smoothing", options.label_smoothing, non_negative=True)
    if options.label_smoothing > 1:
        raise ValueError(f"label_smoothing must be at most 1, got {options.label_smoothing}")


def _checked_target(target: Tensor, x: Tensor, words: int, ignore_index: int) -> Tensor:
    require_type("target", target, Tensor, "a tensor")
    if target.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"target must hold class numbers in torch.int64 or torch.int32, got {target.dtype}")
    check_device("target", target, "x", x)
    check_shape("target", target, [tuple(x.shape[:-1])])
    if words == 0:
        raise ValueError("weight must have a row for each class, got none")
    target = target.long()
    if is_readable(target) and (outside := (target != ignore_index) & ((target < 0) | (target >= words))).any():
        raise IndexError(f"target must be ignore_index or from 0 to {words - 1}, got {target[outside][0].item()}")
    return target


@public
def norm_linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    norm: Norm | None,
    bias: Tensor | None = None,
    softcap: float = 0.0,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`F.cross_entropy` of the softcapped `linear(norm(x))`, in fp32. `x` is [..., K], and `target` is [...].

    The kernels hold only a chunk of the logits. For them, a target that is out of range gives NaN.
    """
    x, options = checks.checked_input(x), _Options(softcap, ignore_index, reduction, label_smoothing)
    checks.check_norm(norm, x.shape[-1], x, optional=True)
    _check_options(options)
    head = checks.checked_layer("{}", weight, bias, x.shape[-1], x)
    target = _checked_target(target, x, weight.shape[0], ignore_index)
    if (mesh := mesh_of([x, target, weight, bias], norm)) is not None:
        return _on_mesh(mesh, x, norm, head, target, options)
    return _local(x, norm, head, target, options)


def _mean(total: Tensor, counted: Tensor) -> Tensor:
    """With no row to count it is NaN, and the gradients are 0, as in PyTorch."""
    count = counted.sum()
    return total / count.clamp(min=1) + torch.where(count == 0, math.nan, 0.0)


def _obstacle(x: Tensor) -> str | None:
    return "x has no channels" if x.shape[-1] == 0 else common_obstacle(x, token_dimensions=1)


def _local(x: Tensor, norm: Norm | None, head: Layer, target: Tensor, options: _Options) -> Tensor:
    dtype, (weight, bias) = product_dtype(x), head[:2]
    if choose_route(x, lambda: _obstacle(x), dtype) != "fused":
        function = (substitute.value or reference).norm_linear_cross_entropy
        return function(x, weight, target, norm=norm, bias=bias, **options._asdict())  # type: ignore[no-any-return]
    if norm is not None:  # folding its weight into the head's would move more than this pass does
        x = normalise(x, norm, dtype)
    x, words, counted = x.to(dtype).reshape(-1, x.shape[-1]), weight.shape[0], target != options.ignore_index
    if spare := -x.shape[1] % 8:
        x, weight = F.pad(x, (0, spare)), F.pad(weight, (0, spare))
    targets = torch.where(counted, torch.where(target < 0, words, target.clamp(max=words)), -1).int().flatten()
    clearance, sums = trust.clearance(x.get_device(), "cross_entropy"), options.reduction != "none"
    scalars = float(options.softcap), float(options.label_smoothing), sums, not weight.requires_grad
    loss = op.forward(Call(x, weight, bias, targets, clearance, *scalars))[0]
    return _mean(loss, counted) if options.reduction == "mean" else loss if sums else loss.view(target.shape)


def _on_mesh(mesh: Any, x: Tensor, norm: Norm | None, head: Layer, target: Tensor, options: _Options) -> Tensor:
    """Each rank takes its own rows and the whole head."""
    shards, rows, sums = Shards(mesh, sharded.row_axes(x, mesh)), own_dimensions(target), options.reduction != "none"
    local, own = shards.local(x, own_dimensions(x)), Layer(shards.local(head.weight, {}), shards.local(head.bias, {}))
    target = shards.arranged(target, rows)
    loss = _local(
        local, shards.norm(norm), own, target.to_local(), options._replace(reduction="sum" if sums else "none")
    )
    if not sums:
        return shards.whole(loss, rows, target.shape)
    parts = [shards.ranks_along(axis) for axis in rows]
    total = shards.arranged(shards.whole(loss.view([1] * len(parts)), rows, parts), {}).sum()
    return _mean(total, shards.arranged(target, {}) != options.ignore_index) if options.reduction == "mean" else total


@public
def norm_linear_logprobs(x: Tensor, weight: Tensor, target: Tensor, **options: Any) -> Any:
    choose_route(x, lambda: "log-probabilities have no kernel", product_dtype(x))
    return reference.norm_linear_logprobs(x, weight, target, **options)
