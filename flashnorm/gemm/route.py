"""Sends a checked call to a fused kernel or, where that would be slower, to cuBLAS and a row-wise kernel."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flashnorm.gemm import ops, plan
from flashnorm.gemm.variant import MOST_WEIGHTS
from flashnorm.rowwise.ops import common_obstacle, norm_rope
from flashnorm.rowwise.variant import MAX_WIDTH
from flashnorm.runtime import gpu, trust
from flashnorm.runtime.library import wants_gradient
from flashnorm.spec import Norm


def obstacle(x: Tensor, width: int) -> str | None:
    """Why no kernel of ours can take a norm that is `width` wide, or None."""
    if width % 8 != 0 or not 0 < width <= MAX_WIDTH:
        return f"the kernels take norms over a multiple of 8 channels, from 8 to {MAX_WIDTH}"
    return common_obstacle(x, row_dimensions=1)


def _sizes(x: Tensor, weights: Sequence[Tensor]) -> list[int] | None:
    """x's rows and width, and the weights' rows, if the fused kernels can take them."""
    widths = [operator.index(size) for size in (x.shape[-1], *[weight.shape[0] for weight in weights])]
    return [x.numel() // widths[0], *widths] if all([size > 0 and size % 8 == 0 for size in widths]) else None


def _pre_norm_pays(x: Tensor, norm: Norm, rows: int, depth: int, *widths: int) -> bool:
    wave = plan.Wave(*plan.pre_norm_wave(widths, gpu.multiprocessors(x.device.index)))
    folding = sum(widths) * (2 if norm.weight is not None else norm.bias is not None or norm.kind == "layer")
    return len(widths) <= MOST_WEIGHTS and plan.pays(wave, rows, depth, sum(widths), (2 * rows - folding) * depth)


def _epilogue_pays(x: Tensor, rows: int, depth: int, width: int, saved_passes: int) -> bool:
    """A pass is one read or write of the result."""
    wave = plan.Wave(*plan.post_norm_wave(depth, width, gpu.multiprocessors(x.device.index)))
    return wave.ctas > 0 and plan.pays(wave, rows, depth, width, saved_passes * rows * width)


def _post_norm_pays(x: Tensor, sizes: list[int], adds_residual: bool) -> bool:
    return _epilogue_pays(x, sizes[0], sizes[1], sizes[2], 4 if adds_residual else 2)


def _allowed(x: Tensor, kernels: str) -> bool:
    """Asked last, so that a call which would not be fused anyway warns of nothing."""
    return trust.allows(x.device.index, kernels)


def _fields(norm: Norm) -> tuple[Any, ...]:
    return norm.weight, norm.bias, norm.kind == "layer", float(norm.eps), float(norm.weight_offset)


def _rows(x: Tensor | None) -> Any:
    return x if x is None or x.dim() == 2 else x.reshape(-1, x.shape[-1])


def _shaped(rows: Tensor, like: Tensor) -> Tensor:
    return rows if like.dim() == 2 else rows.view(*like.shape[:-1], rows.shape[-1])


def _normalise(x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
    tokens, addend = (None if y is None else y.reshape(-1, 1, x.shape[-1]) for y in (x, residual))
    assert tokens is not None
    return norm_rope(tokens, norm, None, None, addend).view(x.shape)


class _Carried(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, tap: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, Tensor]:
        return None, _rows(upstream)


def carried(x: Tensor, tap: Tensor) -> Tensor:
    """`x` for use as a residual. Its gradient goes to the operator that made `tap`, which adds it for free."""
    result: Tensor = _Carried.apply(x.detach(), tap)  # type: ignore[no-untyped-call]
    return result


def norm_linear(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], norm: Norm, carries: bool = False
) -> tuple[list[Tensor], Tensor]:
    """Also returns `x`: `carried`, if that is asked for and gains anything."""
    sizes = _sizes(x, weights)
    if sizes is None or not (_pre_norm_pays(x, norm, *sizes) and _allowed(x, "norm_linear")):
        normalised = _normalise(x, norm)
        return [F.linear(normalised, weight, bias) for weight, bias in zip(weights, biases, strict=True)], x
    arguments = _rows(x), *ops.in_slots(weights), *ops.in_slots(biases), *_fields(norm)
    taps = carries and wants_gradient([x])
    fuses_backward = _epilogue_pays(x, sizes[0], sum(sizes[2:]), sizes[1], saved_passes=3)
    results = ops.norm_linear(wants_gradient(arguments), fuses_backward, taps, *arguments)
    return [_shaped(result, x) for result in results[: len(weights)]], carried(x, results[-1]) if taps else x


def _sum_pays(x: Tensor, rows: int, depth: int, width: int, terms: int) -> bool:
    return _epilogue_pays(x, rows, depth, width, saved_passes=2 * terms) and _allowed(x, "branches")


def linears(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> tuple[list[Tensor], Tensor]:
    """The same with no norm."""
    sizes = _sizes(x, weights) if wants_gradient([x]) and len(weights) <= MOST_WEIGHTS else None
    if sizes is None or not _sum_pays(x, sizes[0], sum(sizes[2:]), sizes[1], len(weights)):
        return [F.linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)], x
    results = ops.linears(_rows(x), *ops.in_slots(weights), *ops.in_slots(biases))
    return [_shaped(result, x) for result in results[: len(weights)]], carried(x, results[-1])


def linear_plus(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor) -> Tensor:
    sizes = _sizes(x, [weight])
    if sizes is None or not _sum_pays(x, sizes[0], sizes[1], sizes[2], 1):
        return F.linear(x, weight, bias) + residual
    return _shaped(ops.linear_sum(_rows(residual), bias, *ops.in_slots([_rows(x)]), *ops.in_slots([weight])), x)


def linear_norm(
    x: Tensor, weight: Tensor, bias: Tensor | None, norm: Norm, residual: Tensor | None, late: bool, wants_prenorm: bool
) -> tuple[Tensor, Tensor | None]:
    """`late` puts the residual after the norm."""
    sizes = _sizes(x, [weight])
    if sizes is None or not (
        _post_norm_pays(x, sizes, residual is not None and not late) and _allowed(x, "linear_norm")
    ):
        h = F.linear(ops.for_cublas(x), weight, bias)
        h = h if late or residual is None else h + residual
        return _normalise(h, norm, residual if late else None), h
    arguments = _rows(x), weight, bias, _rows(residual), *_fields(norm)
    out, h = ops.linear_norm(wants_prenorm or wants_gradient(arguments), late, *arguments)
    return _shaped(out, x), _shaped(h, x) if wants_prenorm else None


def _regrouping_pays(x: Tensor, weights: Sequence[Tensor], adds_residual: bool) -> bool:
    sizes = _sizes(x, weights)
    if sizes is None or not _post_norm_pays(x, sizes, adds_residual):
        return False
    return _epilogue_pays(x, sizes[0], sizes[3], sizes[2], saved_passes=2)


def joined_branches(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], norm: Norm, residual: Tensor
) -> tuple[list[Tensor], Tensor]:
    """`linear_norm`, then `linears`."""
    arguments = _rows(x), weights[0], biases[0], _rows(residual), weights[1], biases[1], *_fields(norm)
    if (
        len(weights) == 2
        and wants_gradient(arguments)
        and _regrouping_pays(x, weights, True)
        and _allowed(x, "branches")
    ):
        out, normalised, _, _ = ops.joined_branches(True, True, *arguments)
        return [_shaped(out, x)], _shaped(normalised, x)
    return linears(linear_norm(x, weights[0], biases[0], norm, residual, False, False)[0], weights[1:], biases[1:])


def linear_norm_linear(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    norm: Norm,
    residual: Tensor | None,
    wants_prenorm: bool,
) -> tuple[Tensor, Tensor | None]:
    if not (_regrouping_pays(x, weights, residual is not None) and _allowed(x, "linear_norm_linear")):
        normalised, h = linear_norm(x, weights[0], biases[0], norm, residual, False, wants_prenorm)
        return F.linear(normalised, weights[1], biases[1]), h
    arguments = _rows(x), weights[0], biases[0], _rows(residual), weights[1], biases[1], *_fields(norm)
    out, _, h, _ = ops.linear_norm_linear(wants_gradient(arguments), wants_prenorm, *arguments)
    return _shaped(out, x), _shaped(h, x) if wants_prenorm else None
