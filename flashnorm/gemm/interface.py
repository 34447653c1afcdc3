"""The public linear functions. `x` is [..., K] and a weight is [N, K], as in `torch.nn.functional.linear`."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flashnorm import reference
from flashnorm.gemm import fused, sharded
from flashnorm.gemm.call import Layer, with_width
from flashnorm.runtime import checks
from flashnorm.runtime.backend import autocast_dtype, cast_for_autocast, choose_route, substitute, without_autocast
from flashnorm.runtime.sharding import mesh_of
from flashnorm.spec import Norm, as_bool, require_type


def _checked_input(x: Tensor) -> tuple[Tensor, torch.dtype | None]:
    checks.check_floating("x", x)
    if x.dim() == 0:
        raise ValueError("x must have shape [..., K], got []")
    dtype = autocast_dtype(x)
    return cast_for_autocast(x, dtype), dtype


def _checked(name: str, tensor: Tensor, x: Tensor, dtype: torch.dtype | None) -> Tensor:
    if dtype is not None:
        checks.check_floating(name, tensor)
        tensor = cast_for_autocast(tensor, dtype)
    checks.check_companion(name, tensor, "x", x)
    return tensor


def _checked_layer(
    suffix: str, weight: Tensor, bias: Tensor | None, width: int, x: Tensor, dtype: torch.dtype | None
) -> Layer:
    weight = _checked(f"weight{suffix}", weight, x, dtype)
    if weight.dim() != 2 or weight.shape[1] != width:
        raise ValueError(f"weight{suffix} must have shape [N, {width}], got {list(weight.shape)}")
    if bias is not None:
        bias = _checked(f"bias{suffix}", bias, x, dtype)
        checks.check_shape(f"bias{suffix}", bias, [(weight.shape[0],)])
    return Layer(weight, bias)


def _checked_residual(residual: Tensor | None, width: int, x: Tensor, dtype: torch.dtype | None) -> Tensor | None:
    if residual is not None:
        residual = _checked("residual", residual, x, dtype)
        checks.check_shape("residual", residual, [(*x.shape[:-1], width)])
    return residual


def _check_norm(norm: Norm, width: int, x: Tensor) -> None:
    require_type("norm", norm, Norm, "a flashnorm.Norm")
    checks.check_has_no_heads(norm)
    checks.check_parameters("norm", norm, "x", x, [(width,)])
    if norm.is_adaptive:
        checks.check_adaptation(norm, x, with_width(x, width))


def norm_linear(
    x: Tensor,
    weight: Tensor | Sequence[Tensor],
    bias: Tensor | Sequence[Tensor | None] | None = None,
    *,
    norm: Norm,
) -> Tensor | tuple[Tensor, ...]:
    """`linear(norm(x))`. A sequence of weights (and of biases) shares the norm, and gives a tuple."""
    x, dtype = _checked_input(x)
    _check_norm(norm, x.shape[-1], x)
    if isinstance(weight, Tensor):
        if bias is not None and not isinstance(bias, Tensor):
            raise TypeError(f"bias must be a tensor or None, since weight is one tensor, got {type(bias).__name__}")
        layers = [_checked_layer("", weight, bias, x.shape[-1], x, dtype)]
    else:
        lists = (list, tuple, torch.nn.ParameterList)
        require_type("weight", weight, lists, "a tensor or a sequence of tensors")
        require_type("bias", bias, (*lists, type(None)), "a sequence or None, since weight is a sequence")
        biases = [None] * len(weight) if bias is None else bias
        if len(weight) == 0:
            raise ValueError("weight must hold at least one tensor, got an empty sequence")
        if len(biases) != len(weight):
            raise ValueError(f"bias must have an entry for each of the {len(weight)} weights, got {len(biases)}")
        layers = [_checked_layer(f"[{i}]", weight[i], biases[i], x.shape[-1], x, dtype) for i in range(len(weight))]
    mesh = _mesh_of(x, layers, norm)
    results = (
        _norm_linear(x, layers, norm) if mesh is None else sharded.norm_linear(_norm_linear, mesh, x, layers, norm)
    )
    return results[0] if isinstance(weight, Tensor) else tuple(results)


def linear_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    norm: Norm,
    residual: Tensor | None = None,
    residual_after_norm: bool = False,
    return_prenorm: bool = False,
    residual_gate: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`norm(h)` with `h = linear(x) + residual`; or, with `residual_after_norm`, `residual + norm(linear(x))`.

    With `return_prenorm`, also returns the norm's input. A `residual_gate` multiplies `linear(x)` in `h`.
    """
    x, dtype = _checked_input(x)
    layer = _checked_layer("", weight, bias, x.shape[-1], x, dtype)
    _check_norm(norm, weight.shape[0], x)
    residual = _checked_residual(residual, weight.shape[0], x, dtype)
    late, return_prenorm = (
        as_bool("residual_after_norm", residual_after_norm),
        as_bool("return_prenorm", return_prenorm),
    )
    if late and residual is None:
        raise ValueError("residual must be a tensor when residual_after_norm is True, got None")
    if late and residual_gate is not None:
        raise ValueError("residual_gate must be None when residual_after_norm is True")
    return _on_any_tensors(x, [layer], residual, norm, late, return_prenorm, residual_gate)


def linear_norm_linear(
    x: Tensor,
    weight1: Tensor,
    weight2: Tensor,
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
    *,
    norm: Norm,
    residual: Tensor | None = None,
    return_prenorm: bool = False,
    residual_gate: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`linear2(norm(h))` with `h = linear1(x) + residual`. With `return_prenorm`, also returns `h`."""
    x, dtype = _checked_input(x)
    first = _checked_layer("1", weight1, bias1, x.shape[-1], x, dtype)
    second = _checked_layer("2", weight2, bias2, weight1.shape[0], x, dtype)
    _check_norm(norm, weight1.shape[0], x)
    residual = _checked_residual(residual, weight1.shape[0], x, dtype)
    return _on_any_tensors(
        x, [first, second], residual, norm, False, as_bool("return_prenorm", return_prenorm), residual_gate
    )


def _mesh_of(x: Tensor, layers: Sequence[Layer], norm: Norm, *others: Tensor | None) -> Any:
    return mesh_of([x, *others, *[tensor for layer in layers for tensor in layer[:2]]], norm)


def _on_any_tensors(
    x: Tensor,
    layers: Sequence[Layer],
    residual: Tensor | None,
    norm: Norm,
    late: bool,
    return_prenorm: bool,
    gate: Tensor | None,
) -> Tensor | tuple[Tensor, Tensor]:
    if gate is not None:
        checks.check_gate(gate, residual, x)
    arguments, mesh = (x, layers, residual, norm, late, return_prenorm, gate), _mesh_of(x, layers, norm, residual, gate)
    out, h = _linear_norm(*arguments) if mesh is None else sharded.linear_norm(_linear_norm, mesh, *arguments)
    return (out, h) if return_prenorm and h is not None else out


def _norm_linear(x: Tensor, layers: Sequence[Layer], norm: Norm) -> Sequence[Tensor]:
    if choose_route(x, lambda: fused.obstacle(x, x.shape[-1], norm)) == "fused":
        return fused.norm_linear(x, layers, norm)[0]
    with without_autocast(x):
        weights, biases = [y.weight for y in layers], [y.bias for y in layers]
        return tuple((substitute.value or reference).norm_linear(x, weights, biases, norm=norm))


def _linear_norm(
    x: Tensor,
    layers: Sequence[Layer],
    residual: Tensor | None,
    norm: Norm,
    late: bool,
    return_prenorm: bool,
    gate: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """With any second layer after the norm. `late` puts the residual after the norm."""
    first, second = layers[0], layers[1] if len(layers) == 2 else Layer()
    if choose_route(x, lambda: fused.obstacle(x, first.weight.shape[0], norm, gate)) == "fused":
        kernels = "linear_norm" if second.weight is None else "linear_norm_linear"
        results = fused.linear_norm(
            x,
            first,
            residual,
            norm,
            kernels,
            gate,
            second=second,
            residual_after_norm=late,
            returns_prenorm=return_prenorm,
        )
        return results.normalised if results.out is None else results.out, results.prenorm if return_prenorm else None
    with without_autocast(x):
        found = (substitute.value or reference).linear_norm(
            x,
            *first[:2],
            norm=norm,
            residual=residual,
            residual_after_norm=late,
            return_prenorm=return_prenorm,
            residual_gate=gate,
        )
        out, h = found if isinstance(found, tuple) else (found, None)
        return out if second.weight is None else F.linear(out, second.weight, second.bias), h
