"""The public MLP function."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from flashnorm import reference
from flashnorm.functional import linear_arguments as checks
from flashnorm.functional import sharded_linear as sharded
from flashnorm.functional.arguments import check_shape
from flashnorm.functional.linear import norm_linear
from flashnorm.functional.sharding import Shards, distributed, mesh_of, own_dimensions
from flashnorm.fusion import calls, nodes
from flashnorm.fusion.chains import NO_UNITS
from flashnorm.fusion.replay import replayed
from flashnorm.gemm.call import Layer, Mask, with_width
from flashnorm.rowwise.limits import obstacle_for_rows
from flashnorm.runtime.backend import choose_route, product_dtype, public, substitute
from flashnorm.spec import Fp8, Norm, require_rate, require_type


def check_activation(activation: str) -> None:
    require_type("activation", activation, str, "a str")
    if activation not in reference.ACTIVATIONS:
        raise ValueError(f"activation must be one of {tuple(reference.ACTIVATIONS)}, got {activation!r}")


@public
@replayed
def norm_mlp(
    x: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    *,
    norm: Norm | None,
    activation: str,
    gate_weight: Tensor | None = None,
    up_bias: Tensor | None = None,
    gate_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    residual: Tensor | None = None,
    residual_gate: Tensor | None = None,
    dropout_p: float = 0.0,
    fp8: Fp8 = False,
) -> Tensor:
    """`dropout(down(activation(up(n)))) + residual` with `n = norm(x)`. With a gate, the hidden layer is
    `activation(gate(n)) * up(n)`. A `residual_gate` multiplies `down`'s result.

    Under autocast, an fp32 `x` reaches the norm unrounded, and an fp32 `residual` gives an fp32 result.
    """
    adds_x, x = residual is x, checks.checked_input(x)
    checks.check_norm(norm, x.shape[-1], x, optional=True)
    check_activation(activation)
    require_rate("dropout_p", dropout_p)
    layers = [checks.checked_layer("up_{}", up_weight, up_bias, x.shape[-1], x)]
    if gate_weight is not None:
        layers.insert(0, checks.checked_layer("gate_{}", gate_weight, gate_bias, x.shape[-1], x))
        check_shape("gate_weight", gate_weight, [tuple(up_weight.shape)])
    elif gate_bias is not None:
        raise ValueError("gate_bias must be None, since gate_weight is None")
    layers.append(checks.checked_layer("down_{}", down_weight, down_bias, up_weight.shape[0], x))
    layers = checks.with_fp8(layers, fp8)
    residual = checks.checked_residual(x if adds_x else residual, residual_gate, down_weight.shape[0], x)
    mesh = mesh_of([x, residual, residual_gate, *[tensor for layer in layers for tensor in layer[:2]]], norm)
    if mesh is None:
        return _local(x, norm, activation, layers, residual, residual_gate, float(dropout_p))
    return _on_mesh(mesh, x, norm, activation, layers, residual, residual_gate, float(dropout_p))


def _obstacle(x: Tensor, norm: Norm | None, layers: Sequence[Layer], gate: Tensor | None) -> str | None:
    hidden, width = layers[0].weight.shape[0], layers[-1].weight.shape[0]
    if hidden == 0:
        return NO_UNITS
    after = None if gate is None else obstacle_for_rows(x, width, None, gate)
    return after or obstacle_for_rows(x, 8 if norm is None else x.shape[-1], norm)


def _local(
    x: Tensor,
    norm: Norm | None,
    activation: str,
    layers: Sequence[Layer],
    residual: Tensor | None,
    residual_gate: Tensor | None,
    rate: float,
) -> Tensor:
    if choose_route(x, lambda: _obstacle(x, norm, layers, residual_gate), dtype := product_dtype(x)) == "fused":
        start = nodes.start_of_mlp(
            x.to(dtype) if norm is None and x.dtype != dtype else x, norm, activation, layers[:-1]
        )
        end = nodes.branch_end("%", "%hidden", layers[-1], residual, residual_gate, mask=Mask.of(rate))
        return calls.execute([start, end], [nodes.nodes_of(end)[-1].result], x, dtype)[0]
    (*gate, up, down), library = layers, substitute.value or reference
    gating = {"gate_weight": gate[0].weight, "gate_bias": gate[0].bias} if gate else {}
    others = {"up_bias": up.bias, "down_bias": down.bias, "residual": residual, "residual_gate": residual_gate}
    result: Tensor = library.norm_mlp(
        x, up.weight, down.weight, norm=norm, activation=activation, dropout_p=rate, **gating, **others
    )
    return result


def _on_mesh(
    mesh: Any,
    x: Tensor,
    norm: Norm | None,
    activation: str,
    layers: Sequence[Layer],
    residual: Tensor | None,
    residual_gate: Tensor | None,
    rate: float,
) -> Tensor:
    """With sharded weights or dropout, the activation and the last layer are PyTorch's."""
    dimensions, first = own_dimensions(x), layers[:-1]
    if sharded.are_replicated(layers, mesh) and rate == 0:
        shards = Shards(mesh, sharded.row_axes(x, mesh))
        local, own = shards.local(x, dimensions), [sharded.local_layer(shards, layer) for layer in layers]
        added = local if residual is x else shards.local(residual, dimensions)
        out = _local(local, shards.norm(norm), activation, own, added, shards.table(residual_gate), rate)
        return shards.whole(out, dimensions, with_width(x, layers[-1].weight.shape[0]))
    if norm is None:
        products: Any = [sharded.linear(x, layer, mesh) for layer in first]
    else:
        weights, biases = [layer.weight for layer in first], [layer.bias for layer in first]
        products = norm_linear(x, weights, biases, norm=norm, fp8=first[0].fp8)
    hidden = reference.ACTIVATIONS[activation](products[0])
    out = sharded.linear(hidden if len(products) == 1 else hidden * products[1], layers[-1], mesh)
    shards = Shards(mesh, sharded.row_axes(x if residual is None else residual, mesh))
    out = sharded.dropout(shards.arranged(out, dimensions), rate)
    added = None if residual is None else shards.arranged(residual, dimensions)
    return reference.plus_residual(out, added, distributed(residual_gate, mesh))
