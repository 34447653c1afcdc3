"""The two ends of a residual branch, for `flashnorm.patch`. What no kernel takes goes to PyTorch, which checks it."""

from collections.abc import Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from flashnorm import reference
from flashnorm.gemm import fused
from flashnorm.gemm.call import LAYERS, NOT_READY, Layer, Ready, with_width
from flashnorm.rowwise.op import normalise_rows
from flashnorm.runtime.backend import autocast_dtype, choose_route, product_dtype, substitute
from flashnorm.runtime.groups import is_table_for
from flashnorm.runtime.operator import wants_gradient
from flashnorm.runtime.plan import note_unfused
from flashnorm.spec import Norm


def _is_like(y: Tensor, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...], x: Tensor) -> bool:
    return y.dtype in dtypes and y.device == x.device and y.dim() == len(shape) and y.shape == shape


def layers_fit(x: Tensor, layers: Sequence[Layer], width: int) -> bool:
    """Whether they take an input that is `width` wide, and is otherwise like `x`."""
    dtype = product_dtype(x)
    or_fp32 = dtype, torch.float32
    dtypes = (dtype,) if autocast_dtype(x) is None else or_fp32
    for weight, bias, lora_a, lora_b, _ in layers:
        if weight.dim() != 2 or not _is_like(weight, (weight.shape[0], width), dtypes, x):
            return False
        if bias is not None and not _is_like(bias, (weight.shape[0],), dtypes, x):
            return False
        if lora_a is not None and not (
            _is_like(lora_a, (len(lora_a), width), or_fp32, x)
            and _is_like(lora_b, (weight.shape[0], len(lora_a)), or_fp32, x)
        ):
            return False
    return x.dtype in or_fp32 and len(layers) <= len(LAYERS)


def tables_fit(x: Tensor, width: int, *tables: Tensor | None) -> bool:
    return all([y is None or (is_table_for(y.shape, with_width(x, width)) and y.device == x.device) for y in tables])


def norm_fits(x: Tensor, norm: Norm | None, width: int) -> bool:
    if norm is not None and norm.is_adaptive and not tables_fit(x, width, norm.scale, norm.shift):
        return False
    parameters = () if norm is None else (norm.weight, norm.bias)
    return all([y is None or (y.shape == (width,) and y.device == x.device) for y in parameters])


def residual_fits(x: Tensor, residual: Tensor, width: int, *, enters_norm: bool) -> bool:
    dtype = product_dtype(x)
    return _is_like(residual, (*x.shape[:-1], width), (dtype,) if enters_norm else (dtype, torch.float32), x)


def _is_fused(x: Tensor, norm: Norm | None, width: int, dtype: torch.dtype, gate: Tensor | None = None) -> bool:
    fits = norm_fits(x, norm, width) and (gate is None or tables_fit(x, width, gate))
    return fits and choose_route(x, lambda: fused.obstacle(x, width, norm, gate), dtype) == "fused"


def is_decoding(x: Tensor) -> bool:
    """Then the host's time is all that counts, and PyTorch's own calls take the least."""
    return not torch.is_grad_enabled() and x.dim() == 3 and x.shape[1] == 1


def _pytorch_has(norm: Norm, x: Tensor) -> bool:
    alike = all([y is None or (y.dtype == x.dtype and y.shape == x.shape[-1:]) for y in (norm.weight, norm.bias)])
    return alike and norm.weight_offset == 0 and not norm.is_adaptive and (norm.kind == "layer" or norm.bias is None)


def _unfused(x: Tensor, norm: Norm) -> Tensor:
    normalised: Tensor = (substitute.value or reference).normalise(x, norm)
    return normalised


def normalise_by_pytorch(x: Tensor, norm: Norm) -> Tensor:
    if not _pytorch_has(norm, x):
        return _unfused(x, norm)
    if norm.kind == "layer":
        return F.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.eps)
    return F.rms_norm(x, x.shape[-1:], norm.weight, norm.eps)


def normalise(x: Tensor, norm: Norm, dtype: torch.dtype | None = None) -> Tensor:
    """A kernel gives its result in `dtype`, if there is one."""
    if not _is_fused(x, norm, x.shape[-1], product_dtype(x)):
        return _unfused(x, norm)
    return normalise_rows(x, norm, dtype)


def open_branch(
    x: Tensor, layers: Sequence[Layer], norm: Norm | None, carries: bool = True
) -> tuple[Sequence[Tensor], Tensor]:
    """The projections of `norm(x)`, and `x`. With `carries`, that is for use as the residual."""
    inner, width, dtype = x, x.shape[-1], product_dtype(x)
    has_adapters = any([layer.lora_a is not None for layer in layers])
    gains = norm is not None or wants_gradient([x]) or (has_adapters and not is_decoding(x))
    if norm is not None and is_decoding(x) and _pytorch_has(norm, x):
        note_unfused("pytorch", "a single token takes the host least time that way")
        inner = normalise_by_pytorch(x, norm)
    elif gains and layers_fit(x, layers, width) and _is_fused(x, norm, width, dtype):
        if norm is None and x.dtype != dtype:
            return fused.norm_linear(x.to(dtype), layers, None)[0], x
        return fused.norm_linear(x, layers, norm, carries, dtype)
    elif norm is not None:
        inner = normalise(x, norm, dtype) if len(layers) > len(LAYERS) else _unfused(x, norm)
    return [fused.linear(inner, layer) for layer in layers], x


def open_joint_branch(streams: Sequence[fused.Opening]) -> tuple[Tensor, list[tuple[Sequence[Tensor], Tensor]]]:
    """`open_branch` for two streams with adaptive norms. Their first layers' results are joined along the tokens."""
    if all(
        [
            layers_fit(x, layers, x.shape[-1]) and _is_fused(x, norm, x.shape[-1], product_dtype(x))
            for x, layers, norm, _ in streams
        ]
    ):
        return fused.joint_norm_linear(streams)
    opened = [open_branch(*stream) for stream in streams]
    return torch.cat([results[0] for results, _ in opened], 1), [(results[1:], x) for results, x in opened]


def closes_fused(
    x: Tensor, layer: Layer, residual: Tensor, norm: Norm | None, gate: Tensor | None = None, *, enters_norm: bool
) -> bool:
    width = layer.weight.shape[0]
    if x.dtype != product_dtype(x) or not residual_fits(x, residual, width, enters_norm=enters_norm):
        if x.is_cuda:
            note_unfused("pytorch", "the residual has another shape, or enters a norm in fp32")
        return False
    return layers_fit(x, [layer], x.shape[-1]) and _is_fused(x, norm, width, x.dtype, gate)


def close_branch(
    x: Tensor, layer: Layer, residual: Tensor, norm: Norm | None, gate: Tensor | None = None, *, norm_first: bool
) -> Tensor:
    """`norm(gate * linear(x) + residual)`, or with `norm_first` and no gate, `norm(linear(x)) + residual`."""
    enters_norm, norm_first = norm is not None and not norm_first, norm is not None and norm_first
    if not (norm is None and is_decoding(x)) and closes_fused(x, layer, residual, norm, gate, enters_norm=enters_norm):
        is_public = norm is not None and layer.lora_a is None and residual.dtype == x.dtype
        kernels = "linear_norm" if is_public else "branches"
        results = fused.linear_norm(
            x, layer, residual, norm, kernels, gate, residual_after_norm=norm_first, returns_prenorm=norm is None
        )
        return cast(Tensor, results.prenorm if norm is None else results.normalised)
    product = fused.linear(x, layer)
    if norm is None:
        return reference.plus_residual(product, residual, gate)
    if enters_norm:
        return _unfused(reference.plus_residual(product, residual, gate), norm)
    return _unfused(product.to(torch.promote_types(product.dtype, residual.dtype)), norm) + residual


def close_and_normalise(
    x: Tensor, layer: Layer, residual: Tensor, norm: Norm, gate: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The norm of `gate * linear(x) + residual`, and that sum."""
    if closes_fused(x, layer, residual, norm, gate, enters_norm=True):
        results = fused.linear_norm(x, layer, residual, norm, "linear_norm", gate, returns_prenorm=True)
        return results.normalised, results.prenorm
    total = reference.plus_residual(fused.linear(x, layer), residual, gate)
    return _unfused(total, norm), total


def close_before_mlp(
    x: Tensor, layer: Layer, residual: Tensor, norm: Norm, gate: Tensor | None = None
) -> tuple[Tensor, Ready]:
    """`gate * linear(x) + residual`, and its norm for `mlp_branch`. The norm's forward and backward are then both
    epilogues, although no GEMM could apply it lazily."""
    if not closes_fused(x, layer, residual, norm, gate, enters_norm=True):
        return reference.plus_residual(fused.linear(x, layer), residual, gate), NOT_READY
    norm = norm.with_tensors(
        *[None if y is None else y.detach() for y in (norm.weight, norm.bias, norm.scale, norm.shift)]
    )
    results = fused.linear_norm(x, layer, residual, norm, "linear_norm", gate, returns_prenorm=True, hands_on_norm=True)
    return results.prenorm, Ready(results.normalised.detach(), results.statistics)


def join_branches(x: Tensor, closing: Layer, residual: Tensor, norm: Norm, opening: Layer) -> tuple[Tensor, Tensor]:
    """`opening`, which has no adapter, on the norm of `closing(x) + residual`; and that norm."""
    opens = layers_fit(x, [opening], closing.weight.shape[0])
    if opens and closes_fused(x, closing, residual, norm, enters_norm=True):
        results = fused.linear_norm(x, closing, residual, norm, "branches", second=opening, returns_normalised=True)
        return results.out, results.normalised
    normalised = close_branch(x, closing, residual, norm, norm_first=False)
    return fused.linear(normalised, opening), normalised
