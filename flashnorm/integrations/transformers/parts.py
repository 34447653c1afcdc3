"""What a patched layer calls in place of its norms, linear layers and residual sums.

torch.compile puts each call into its graph without tracing it, and so checks no guards for it in every step. For that,
the arguments are tensors, literals and plain tuples of them:

    a norm       None, or the first five fields of a `Norm`
    a linear     (weight, bias, whether the weight is [K, N], adapters)
    an adapter   (down weight, up weight, scale), as in LoRA
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import allow_in_graph

from flashnorm.gemm import branches
from flashnorm.gemm.call import Layer
from flashnorm.integrations.transformers.notes import Handle, note
from flashnorm.runtime.plan import take_latest
from flashnorm.spec import Norm

Fields = tuple[Any, ...]


def _layer(linear: Fields) -> Layer:
    weight, bias, transposed, _ = linear
    return Layer(weight.T if transposed else weight, bias)


def _norm(fields: Fields | None) -> Norm | None:
    return None if fields is None else Norm(*fields)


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
    layers, downs = [_layer(linear) for linear in linears], [down for linear in linears for down, *_ in linear[3]]
    if downs:
        # All adapters' down projections are one more layer on the norm. The kernels take a multiple of 8 columns.
        spare = -sum(map(len, downs)) % 8
        downs += [downs[0].new_zeros(spare, downs[0].shape[1])] if spare else []
        layers.append(Layer(torch.cat(downs).to(layers[0].weight.dtype)))
    found, residual = branches.open_branch(x, layers, _norm(norm), carries)
    note(notes, site, take_latest())
    results = list(found)
    if downs:
        low_ranks = iter(results.pop().split([len(down) for down in downs], -1))
        for index, linear in enumerate(linears):
            for _, up, scale in linear[3]:
                results[index] = _plus_adapter(results[index], next(low_ranks), up, scale)
    return (*results, residual) if carries else tuple(results)


@allow_in_graph
def normalise(notes: Handle, site: int, x: Tensor, norm: Fields) -> Tensor:
    take_latest()
    result = branches.normalise(x, Norm(*norm))
    note(notes, site, take_latest())
    return result


def _with_adapters(total: Tensor | None, linear: Fields, inputs: tuple[Tensor, ...]) -> Any:
    for (down, up, scale), x in zip(linear[3], inputs, strict=True):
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
) -> Tensor:
    """`norm(linear(x) + residual)`, or with `norm_first`, `norm(linear(x)) + residual`."""
    take_latest()
    if norm_first and adapter_inputs:
        adapted = _with_adapters(None, linear, adapter_inputs)
        result = branches.close_branch(x, _layer(linear), adapted, _norm(norm), norm_first=False) + residual
    else:
        residual = _with_adapters(residual, linear, adapter_inputs)
        result = branches.close_branch(x, _layer(linear), residual, _norm(norm), norm_first=norm_first)
    note(notes, site, take_latest())
    return result


@allow_in_graph
def close_and_normalise(
    notes: Handle, site: int, x: Tensor, linear: Fields, adapter_inputs: Fields, residual: Tensor, norm: Fields
) -> tuple[Tensor, Tensor]:
    """The norm of `linear(x) + residual`, and that sum."""
    take_latest()
    residual = _with_adapters(residual, linear, adapter_inputs)
    results = branches.close_and_normalise(x, _layer(linear), residual, Norm(*norm))
    note(notes, site, take_latest())
    return results


@allow_in_graph
def join(
    notes: Handle, site: int, x: Tensor, closing: Fields, residual: Tensor, norm: Fields, opening: Fields
) -> tuple[Tensor, Tensor]:
    """`opening` on the norm of `closing(x) + residual`, and that norm."""
    take_latest()
    results = branches.join_branches(x, _layer(closing), residual, Norm(*norm), _layer(opening))
    note(notes, site, take_latest())
    return results
