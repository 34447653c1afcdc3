"""What a patched layer or a rewritten graph calls in place of its norms, linear layers and residual sums.

torch.compile puts each call into its graph without tracing it, and so checks no guards for it in every step. For that,
the arguments are tensors, literals and plain tuples of them:

    a norm       None, or the first fields of a `Norm`
    a linear     (weight, bias, whether the weight is [K, N], adapters)
    an adapter   (down weight, up weight, scale), as in LoRA
"""

from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import allow_in_graph

from flashnorm.gemm import branches
from flashnorm.gemm.call import Layer, Ready
from flashnorm.gemm.fused import Opening
from flashnorm.gemm.interface import linear_norm
from flashnorm.integrations.notes import Handle, note
from flashnorm.loss.interface import norm_linear_cross_entropy
from flashnorm.mlp.branch import mlp_branch
from flashnorm.runtime.plan import take_latest
from flashnorm.spec import Norm

Fields = tuple[Any, ...]


def _as_one(adapters: Fields) -> Fields:
    """Of a rank that is a multiple of 8, as the kernels need."""
    if not adapters:
        return ()
    down, up, scale = adapters[0]
    if len(adapters) > 1:
        down, up, scale = torch.cat([x[0] for x in adapters]), torch.cat([x[1] * x[2] for x in adapters], 1), 1.0
    if spare := -len(down) % 8:
        down, up = F.pad(down, (0, 0, 0, spare)), F.pad(up, (0, spare))
    return down, up, float(scale)


def as_layer(linear: Fields, *, adapted: bool = True) -> Layer:
    weight, bias, transposed, adapters = linear
    return Layer(weight.T if transposed else weight, bias, *_as_one(adapters if adapted else ()))


def _halves(layer: Layer) -> list[Layer]:
    weights, biases, ups = [(None, None) if x is None else x.chunk(2) for x in (layer.weight, layer.bias, layer.lora_b)]
    return [layer._replace(weight=weights[i], bias=biases[i], lora_b=ups[i]) for i in range(2)]


def as_norm(fields: Fields | None) -> Norm | None:
    return None if fields is None else Norm(*fields)


def _gate(gate: Tensor | None, x: Tensor) -> Tensor | None:
    """It may be a vector, as in LayerScale."""
    return None if gate is None else gate[(None,) * (x.dim() - gate.dim())]


def _plus_adapter(total: Tensor, low_rank: Tensor, up: Tensor, scale: float) -> Tensor:
    up = up.to(low_rank.dtype)
    if total.dtype != low_rank.dtype or total.shape != (*low_rank.shape[:-1], len(up)):
        return total + F.linear(low_rank, up) * scale  # a wider residual stream, or one that broadcasts
    rows = total.reshape(-1, len(up))
    return torch.addmm(rows, low_rank.reshape(len(rows), -1), up.T, alpha=scale).view(total.shape)


@allow_in_graph
def project(
    notes: Handle, site: int, x: Tensor, linears: tuple[Fields, ...], norm: Fields | None, carries: bool
) -> tuple[Tensor, ...]:
    """The linear layers' results, and with `carries` also `x` for use as the residual."""
    take_latest()
    results, residual = branches.open_branch(x, [as_layer(linear) for linear in linears], as_norm(norm), carries)
    note(notes, site, take_latest())
    return (*results, residual) if carries else tuple(results)


def project_jointly(
    notes: Handle, streams: tuple[Fields, ...], heads: tuple[Any, ...], order: tuple[int, ...]
) -> tuple[Tensor, ...]:
    """Each of two streams is `project`'s last four arguments. The results of their first layers come first, as one
    tensor along the tokens that is cut into `heads` and permuted. Then come the other layers', and then each `x`."""
    take_latest()
    joined, opened = branches.open_joint_branch(
        [Opening(x, [*map(as_layer, linears)], Norm(*norm), carries) for x, linears, norm, carries in streams]
    )
    plan = take_latest()
    for site in range(len(streams)):
        note(notes, site, plan)
    others = [result for results, _ in opened for result in results]
    return joined.unflatten(-1, heads).permute(order), *others, *[x for _, x in opened]


@allow_in_graph
def mlp(
    notes: Handle,
    sites: tuple[int, ...],
    x: Tensor,
    norm: Fields | None,
    linears: tuple[Fields, ...],
    activated_half: int | None,
    activation: str,
    residual: Tensor | None,
    out_norm: Fields | None,
    norm_first: bool,
    gate: Tensor | None = None,
    ready: Fields = (),
    taps: Fields = (),
) -> Tensor:
    """See `mlps.Mlp` for `activated_half`, `close` for `residual` to `gate`, `close_before_mlp` for `ready`, and
    `attending.attend_and_close` for `taps`."""
    take_latest()
    layers = [as_layer(linear) for linear in linears]
    if activated_half is not None:
        halves = _halves(layers[0])
        layers[:1] = halves[activated_half], halves[1 - activated_half]
    closing = residual, as_norm(out_norm), norm_first, _gate(gate, x)
    result = mlp_branch(x, as_norm(norm), activation, layers, *closing, Ready(*ready), *taps)
    plan = take_latest()
    for site in sites:
        note(notes, site, plan)
    return result


@allow_in_graph
def normalise(notes: Handle, site: int, x: Tensor, norm: Fields) -> Tensor:
    take_latest()
    result = branches.normalise(x, Norm(*norm))
    note(notes, site, take_latest())
    return result


def _with_adapters(total: Tensor | None, linear: Fields, inputs: tuple[Tensor, ...]) -> Any:
    """`inputs` has what each adapter's dropout left, or nothing if the layer itself can take the adapters."""
    for (down, up, scale), x in zip(linear[3], inputs, strict=False):
        low_rank = F.linear(x, down.to(linear[0].dtype))
        if total is None:
            total = F.linear(low_rank * scale, up.to(low_rank.dtype))
        else:
            total = _plus_adapter(total, low_rank, up, scale)
    return total


@allow_in_graph
def close(
    notes: Handle,
    site: int,
    x: Tensor,
    linear: Fields,
    adapter_inputs: tuple[Tensor, ...],
    residual: Tensor,
    norm: Fields | None,
    norm_first: bool,
    gate: Tensor | None = None,
) -> Tensor:
    """`norm(gate * linear(x) + residual)`, or with `norm_first`, `norm(linear(x)) + residual`."""
    take_latest()
    layer = as_layer(linear, adapted=not adapter_inputs)
    if norm_first and adapter_inputs:
        adapted = _with_adapters(None, linear, adapter_inputs)
        result = branches.close_branch(x, layer, adapted, as_norm(norm), norm_first=False) + residual
    else:
        residual = _with_adapters(residual, linear, adapter_inputs)
        result = branches.close_branch(x, layer, residual, as_norm(norm), _gate(gate, x), norm_first=norm_first)
    note(notes, site, take_latest())
    return result


@allow_in_graph
def close_and_normalise(
    notes: Handle,
    site: int,
    x: Tensor,
    linear: Fields,
    adapter_inputs: Fields,
    residual: Tensor,
    norm: Fields,
    gate: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The norm of `gate * linear(x) + residual`, and that sum."""
    take_latest()
    residual = _with_adapters(residual, linear, adapter_inputs)
    results = branches.close_and_normalise(
        x, as_layer(linear, adapted=not adapter_inputs), residual, Norm(*norm), _gate(gate, x)
    )
    note(notes, site, take_latest())
    return results


def close_before_mlp(
    notes: Handle, site: int, x: Tensor, linear: Fields, residual: Tensor, norm: Fields, gate: Tensor | None
) -> tuple[Tensor, Fields]:
    """`gate * linear(x) + residual`, and what saves the next MLP the pass for its norm."""
    take_latest()
    total, ready = branches.close_before_mlp(x, as_layer(linear), residual, Norm(*norm), _gate(gate, x))
    note(notes, site, take_latest())
    return total, tuple(ready)


def normalise_after(notes: Handle, site: int, x: Tensor, linear: Fields, norm: Fields) -> Tensor:
    """`norm(linear(x))`"""
    take_latest()
    layer = as_layer(linear)
    result = linear_norm(x, layer.weight, layer.bias, norm=Norm(*norm))
    note(notes, site, take_latest())
    return cast(Tensor, result)


@allow_in_graph
def join(
    notes: Handle, site: int, x: Tensor, closing: Fields, residual: Tensor, norm: Fields, opening: Fields
) -> tuple[Tensor, Tensor]:
    """`opening` on the norm of `closing(x) + residual`, and that norm."""
    take_latest()
    results = branches.join_branches(x, as_layer(closing), residual, Norm(*norm), as_layer(opening))
    note(notes, site, take_latest())
    return results


@allow_in_graph
def cross_entropy(
    notes: Handle,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    scale: float,
    softcap: float,
    **options: Any,
) -> Tensor:
    """`scale` multiplies the logits, before any softcap."""
    if abs(scale - 1) > 1e-12:
        x, bias = x * scale, None if bias is None else bias * scale
    take_latest()
    loss = norm_linear_cross_entropy(x, weight, target, norm=None, bias=bias, softcap=softcap, **options)
    note(notes, 0, take_latest())
    return loss
