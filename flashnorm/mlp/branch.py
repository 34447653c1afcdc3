"""An MLP as a residual branch, for `norm_mlp` and `flashnorm.patch`."""

from collections.abc import Sequence
from typing import cast

from torch import Tensor

from flashnorm import reference
from flashnorm.gemm import branches, fused
from flashnorm.gemm.call import NO_LAYER, NOT_READY, Layer, Ready
from flashnorm.mlp import op
from flashnorm.mlp.call import Call
from flashnorm.runtime import groups, trust
from flashnorm.runtime.backend import choose_route, product_dtype
from flashnorm.spec import Norm


def is_served(
    x: Tensor,
    norm: Norm | None,
    layers: Sequence[Layer],
    out_norm: Norm | None = None,
    residual_gate: Tensor | None = None,
) -> bool:
    """Whether the call takes the kernels. If not, the backend decides whether it may go on."""

    def obstacle() -> str | None:
        hidden, width = layers[0].weight.shape[0], layers[-1].weight.shape[0]
        if hidden % 8 != 0 or hidden == 0:
            return "the kernels take a hidden layer whose width is a multiple of 8"
        after = (
            None if out_norm is None and residual_gate is None else fused.obstacle(x, width, out_norm, residual_gate)
        )
        return after or fused.obstacle(x, 8 if norm is None else x.shape[-1], norm)

    return choose_route(x, obstacle, product_dtype(x)) == "fused"


def run_fused(
    x: Tensor,
    norm: Norm | None,
    activation: str,
    layers: Sequence[Layer],
    residual: Tensor | None,
    out_norm: Norm | None = None,
    norm_first: bool = False,
    residual_gate: Tensor | None = None,
    ready: Ready = NOT_READY,
    tap: Tensor | None = None,
) -> Tensor:
    """`layers` are the activated one, any that multiplies it, and the last. See `close_branch` for `norm_first`.

    A `tap` came with x, which then has no other reader.
    """
    is_public = out_norm is None and all([layer.lora_a is None for layer in layers])
    dtype, gate = product_dtype(x), trust.gate(x.get_device(), "norm_mlp" if is_public else "branches")
    x = x.to(dtype) if norm is None and x.dtype != dtype else x
    inputs = (
        x,
        groups.norm_fields(norm),
        gate,
        dtype,
        activation,
        layers[0],
        layers[1] if len(layers) == 3 else NO_LAYER,
    )
    after = (
        None if residual is x else residual,
        residual is x,
        groups.norm_fields(out_norm),
        norm_first and out_norm is not None,
        groups.as_table(residual_gate),
    )
    return cast(Tensor, op.forward(Call(*inputs, layers[-1], *after, ready, tap if residual is x else None)).out)


def activate(activation: str, products: Sequence[Tensor]) -> Tensor:
    activated = reference.ACTIVATIONS[activation](products[0])
    return activated if len(products) == 1 else activated * products[1]


def _fits(
    x: Tensor, norm: Norm | None, layers: Sequence[Layer], residual: Tensor | None, out_norm: Norm | None, late: bool
) -> bool:
    hidden, width = layers[0].weight.shape[0], layers[-1].weight.shape[0]
    enters_norm = out_norm is not None and not late
    return (
        branches.layers_fit(x, layers[:-1], x.shape[-1])
        and layers[-2].weight.shape[0] == hidden
        and branches.layers_fit(x, layers[-1:], hidden)
        and branches.norm_fits(x, norm, x.shape[-1])
        and branches.norm_fits(x, out_norm, width)
        and (residual is None or branches.residual_fits(x, residual, width, enters_norm=enters_norm))
    )


def mlp_branch(
    x: Tensor,
    norm: Norm | None,
    activation: str,
    layers: Sequence[Layer],
    residual: Tensor | None,
    out_norm: Norm | None = None,
    norm_first: bool = False,
    residual_gate: Tensor | None = None,
    ready: Ready = NOT_READY,
    tap: Tensor | None = None,
) -> Tensor:
    """`run_fused` on arguments that nothing has checked. With `out_norm` there is a residual."""
    fits = not branches.is_decoding(x) and _fits(x, norm, layers, residual, out_norm, norm_first)
    fits = fits and (residual_gate is None or branches.tables_fit(x, layers[-1].weight.shape[0], residual_gate))
    if fits and is_served(x, norm, layers, out_norm, residual_gate):
        return run_fused(x, norm, activation, layers, residual, out_norm, norm_first, residual_gate, ready, tap)
    hidden = activate(activation, branches.open_branch(x, layers[:-1], norm, carries=False)[0])
    if residual is None:
        return fused.linear(hidden, layers[-1])
    return branches.close_branch(hidden, layers[-1], residual, out_norm, residual_gate, norm_first=norm_first)
