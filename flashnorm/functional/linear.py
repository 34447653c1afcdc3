"""The public linear functions. `x` is [..., K] and a weight is [N, K], as in `torch.nn.functional.linear`."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flashnorm import reference
from flashnorm.functional import linear_arguments as checks
from flashnorm.functional import sharded_linear as sharded
from flashnorm.functional.sharding import mesh_of
from flashnorm.fusion import calls, nodes
from flashnorm.fusion.replay import replayed
from flashnorm.gemm.call import MOST_LAYERS, Layer, Mask
from flashnorm.rowwise.limits import obstacle_for_rows
from flashnorm.runtime.backend import choose_route, product_dtype, public, substitute
from flashnorm.runtime.plan import note_unfused
from flashnorm.spec import Fp8, Norm, as_bool, require_rate, require_type


@public
@replayed
def norm_linear(
    x: Tensor,
    weight: Tensor | Sequence[Tensor],
    bias: Tensor | Sequence[Tensor | None] | None = None,
    *,
    norm: Norm,
    fp8: Fp8 = False,
) -> Tensor | tuple[Tensor, ...]:
    """`linear(norm(x))`. A sequence of weights (and of biases) shares the norm, and gives a tuple."""
    x = checks.checked_input(x)
    checks.check_norm(norm, x.shape[-1], x)
    if isinstance(weight, Tensor):
        if bias is not None and not isinstance(bias, Tensor):
            raise TypeError(f"bias must be a tensor or None, since weight is one tensor, got {type(bias).__name__}")
        layers = [checks.checked_layer("{}", weight, bias, x.shape[-1], x)]
    else:
        lists = (list, tuple, torch.nn.ParameterList)
        require_type("weight", weight, lists, "a tensor or a sequence of tensors")
        require_type("bias", bias, (*lists, type(None)), "a sequence or None, since weight is a sequence")
        biases = [None] * len(weight) if bias is None else bias
        if len(weight) == 0:
            raise ValueError("weight must hold at least one tensor, got an empty sequence")
        if len(biases) != len(weight):
            raise ValueError(f"bias must have an entry for each of the {len(weight)} weights, got {len(biases)}")
        layers = [checks.checked_layer(f"{{}}[{i}]", weight[i], biases[i], x.shape[-1], x) for i in range(len(weight))]
    layers, mesh = checks.with_fp8(layers, fp8), _mesh_of(x, layers, norm)
    results = (
        _norm_linear(x, layers, norm) if mesh is None else sharded.norm_linear(_norm_linear, mesh, x, layers, norm)
    )
    return results[0] if isinstance(weight, Tensor) else tuple(results)


@public
@replayed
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
    dropout_p: float = 0.0,
    fp8: Fp8 = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`norm(h)` with `h = dropout(linear(x)) + residual`; or, with `residual_after_norm`,
    `residual + dropout(norm(linear(x)))`.

    With `return_prenorm`, also returns the norm's input. A `residual_gate` multiplies `linear(x)` in `h`.
    """
    x = checks.checked_input(x)
    layer = checks.checked_layer("{}", weight, bias, x.shape[-1], x)
    checks.check_norm(norm, weight.shape[0], x)
    late, return_prenorm = (
        as_bool("residual_after_norm", residual_after_norm),
        as_bool("return_prenorm", return_prenorm),
    )
    if late and residual is None:
        raise ValueError("residual must be a tensor when residual_after_norm is True, got None")
    if late and residual_gate is not None:
        raise ValueError("residual_gate must be None when residual_after_norm is True")
    layers = checks.with_fp8([layer], fp8)
    return _on_any_tensors(x, layers, residual, norm, late, return_prenorm, residual_gate, dropout_p)


@public
@replayed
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
    dropout_p: float = 0.0,
    fp8: Fp8 = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`linear2(norm(h))` with `h = dropout(linear1(x)) + residual`. With `return_prenorm`, also returns `h`."""
    x = checks.checked_input(x)
    first = checks.checked_layer("{}1", weight1, bias1, x.shape[-1], x)
    second = checks.checked_layer("{}2", weight2, bias2, weight1.shape[0], x)
    checks.check_norm(norm, weight1.shape[0], x)
    layers, return_prenorm = checks.with_fp8([first, second], fp8), as_bool("return_prenorm", return_prenorm)
    return _on_any_tensors(x, layers, residual, norm, False, return_prenorm, residual_gate, dropout_p)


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
    rate: float,
) -> Tensor | tuple[Tensor, Tensor]:
    require_rate("dropout_p", rate)
    residual = checks.checked_residual(residual, gate, layers[0].weight.shape[0], x)
    x = x if x.dtype == (dtype := product_dtype(x)) else x.to(dtype)
    arguments = x, layers, residual, norm, late, return_prenorm, gate, float(rate)
    mesh = _mesh_of(x, layers, norm, residual, gate)
    out, h = _linear_norm(*arguments) if mesh is None else sharded.linear_norm(_linear_norm, mesh, *arguments)
    return (out, h) if return_prenorm and h is not None else out


def _norm_linear(x: Tensor, layers: Sequence[Layer], norm: Norm) -> Sequence[Tensor]:
    if choose_route(x, lambda: obstacle_for_rows(x, x.shape[-1], norm), dtype := product_dtype(x)) != "fused":
        weights, biases = [y.weight for y in layers], [y.bias for y in layers]
        return tuple((substitute.value or reference).norm_linear(x, weights, biases, norm=norm))
    if len(layers) > MOST_LAYERS:
        note_unfused("cublas", f"one kernel takes up to {MOST_LAYERS} weights")
        normalised = calls.normalise_rows(x, norm, dtype)
        return [F.linear(normalised, layer.weight, layer.bias) for layer in layers]
    linears = tuple([nodes.Linear(f"%out{i}", "%normalised", layer) for i, layer in enumerate(layers)])
    start = nodes.BranchStart(nodes.Norm("%normalised", x, norm), linears)
    return calls.execute([start], [linear.result for linear in linears], x, dtype)


def _linear_norm(
    x: Tensor,
    layers: Sequence[Layer],
    residual: Tensor | None,
    norm: Norm,
    late: bool,
    return_prenorm: bool,
    gate: Tensor | None,
    rate: float,
) -> tuple[Tensor, Tensor | None]:
    """With any second layer after the norm. `late` puts the residual after the norm."""
    if choose_route(x, lambda: obstacle_for_rows(x, layers[0].weight.shape[0], norm, gate)) != "fused":
        options: dict[str, Any] = {"residual": residual, "residual_after_norm": late, "return_prenorm": return_prenorm}
        options |= {"residual_gate": gate, "dropout_p": rate}
        found = (substitute.value or reference).linear_norm(x, *layers[0][:2], norm=norm, **options)
        out, h = found if isinstance(found, tuple) else (found, None)
        return out if len(layers) == 1 else F.linear(out, *layers[1][:2]), h
    end = nodes.branch_end("%", x, layers[0], residual, gate, norm, residual_after_norm=late, mask=Mask.of(rate))
    fusions: list[nodes.Fusion] = [end]
    last, prenorm = nodes.nodes_of(end)[-1].result, end.norm.x  # type: ignore[union-attr]
    if len(layers) == 2:
        start = nodes.BranchStart(None, (nodes.Linear("%out", last, layers[1]),))
        is_fp32 = residual is not None and residual.dtype != x.dtype  # then the norm's pass rounds the sum too
        fusions, last = [end._replace(norm=None), start._replace(norm=end.norm)] if is_fp32 else [end, start], "%out"
    results = calls.execute(fusions, [last, prenorm] if return_prenorm else [last], x, x.dtype)
    return results[0], results[1] if return_prenorm else None
