"""The gradients of layers' weights, biases and adapters. cuBLAS computes the products, in each parameter's dtype."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from flashnorm.gemm.call import Layer, room_for_bias
from flashnorm.runtime.backend import known

PARAMETERS = ("weight", "lora_a", "lora_b")  # that a backward reads


def kept_parameters(*layers: str) -> tuple[str, ...]:
    return tuple([f"{layer}_{name}" for layer in layers for name in PARAMETERS])


def as_matrix(x: Tensor) -> Tensor:
    """cuBLAS takes strides of 32 bits."""
    matrix = x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    return matrix.contiguous() if known(matrix.stride(0) >= 2**31 - 1) else matrix


def wide_product(a: Tensor, b: Tensor) -> Tensor:
    return torch.mm(a, b, out_dtype=torch.float32)


def _outer_sum(rows: Tensor, columns: Tensor, like: Tensor) -> Tensor:
    """`rows.T @ columns`, laid out as `like` is."""
    multiply = torch.mm if like.dtype == rows.dtype else wide_product
    return multiply(columns.t(), rows).t() if like.stride(0) == 1 else multiply(rows.t(), columns)


def bias_dtype(layers: Mapping[str, Layer], wanted: Collection[str]) -> torch.dtype | None:
    """For a `GradientCall`. A bias is not kept, and autograd converts the gradient of one that is unlike its weight."""
    for name, layer in layers.items():
        if f"{name}_bias" in wanted:
            dtype: torch.dtype = layer.weight.dtype
            return dtype
    return None


def reads_input(layers: Collection[str], wanted: Collection[str]) -> bool:
    return any([f"{name}_weight" in wanted or f"{name}_lora_a" in wanted for name in layers])


def parameter_gradients(
    layers: Mapping[str, Layer],
    upstreams: Mapping[str, Any],
    x: Any,
    low_rank: Any,
    found: Any,
    wanted: Collection[str],
) -> dict[str, Tensor]:
    """Of layers that share the input `x`, and whose forward left `low_rank`. A layer's upstream gradient may be None.

    `found` has `biases` and `low_rank` as `Gradients` does. It may be None if no `lora_a` wants a gradient.
    """
    gradients, x, stacked = {}, None if x is None else as_matrix(x), None
    next_bias = next_rank = next_rank_gradient = 0
    for name, layer in layers.items():
        rank, upstream = layer.rank, upstreams[name]
        next_rank += rank
        if upstream is None:
            continue
        upstream = as_matrix(upstream)
        if f"{name}_weight" in wanted:
            gradients[f"{name}_weight"] = _outer_sum(upstream, x, layer.weight)
        if f"{name}_bias" in wanted and found is None:
            gradients[f"{name}_bias"] = upstream.sum(0, dtype=layer.weight.dtype)
        elif f"{name}_bias" in wanted:
            gradients[f"{name}_bias"] = found.biases[next_bias : next_bias + upstream.shape[1]]
        if rank and f"{name}_lora_b" in wanted:
            gradients[f"{name}_lora_b"] = _outer_sum(upstream, low_rank[:, next_rank - rank : next_rank], layer.lora_b)
        if rank and f"{name}_lora_a" in wanted:
            stacked = _outer_sum(found.low_rank, x, layer.lora_a) if stacked is None else stacked
            gradients[f"{name}_lora_a"] = stacked[next_rank_gradient : next_rank_gradient + rank]
        next_bias, next_rank_gradient = next_bias + room_for_bias(layer), next_rank_gradient + rank
    return gradients
