"""Argument checks of the linear functions, the MLP and the loss. Under autocast, fp32 tensors stay as they are: the
operators round what goes into a product."""

from collections.abc import Sequence

from torch import Tensor

from flashnorm.functional import arguments as checks
from flashnorm.gemm.call import Layer, with_width
from flashnorm.spec import Norm, as_fp8, require_type


def checked_input(x: Tensor) -> Tensor:
    checks.check_floating("x", x)
    if x.dim() == 0:
        raise ValueError("x must have shape [..., K], got []")
    return checks.checked_operand("x", x, "x", x, unrounded=True)


def checked_layer(
    name: str, weight: Tensor, bias: Tensor | None, width: int, x: Tensor, *, fp32_bias: bool = False
) -> Layer:
    """`name` has {} for "weight" or "bias"."""
    weight = checks.checked_operand(name.format("weight"), weight, "x", x, unrounded=True)
    if weight.dim() != 2 or weight.shape[1] != width:
        raise ValueError(f"{name.format('weight')} must have shape [N, {width}], got {list(weight.shape)}")
    if bias is not None:
        bias = checks.checked_operand(name.format("bias"), bias, "x", x, unrounded=True, or_fp32=fp32_bias)
        checks.check_shape(name.format("bias"), bias, [(weight.shape[0],)])
    return Layer(weight, bias)


def checked_residual(residual: Tensor | None, gate: Tensor | None, width: int, x: Tensor) -> Tensor | None:
    if residual is not None:
        residual = checks.checked_operand("residual", residual, "x", x, unrounded=True)
        checks.check_shape("residual", residual, [with_width(x, width)])
    if gate is not None:
        checks.check_gate(gate, residual, x)
    return residual


def check_norm(norm: Norm | None, width: int, x: Tensor, *, optional: bool = False) -> None:
    if norm is None and optional:
        return
    require_type("norm", norm, Norm, "a flashnorm.Norm or None" if optional else "a flashnorm.Norm")
    assert norm is not None
    checks.check_has_no_heads(norm)
    checks.check_parameters("norm", norm, "x", x, [(width,)])
    if norm.is_adaptive:
        checks.check_adaptation(norm, x, with_width(x, width))


def with_fp8(layers: Sequence[Layer], fp8: object) -> list[Layer]:
    mode = as_fp8(fp8)
    return [layer._replace(fp8=mode) for layer in layers]
