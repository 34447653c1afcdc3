"""Turns layers into sums of 16-bit matrix products, which a kernel of ours or cuBLAS then computes.

An adapter is one more term of the sum, so it costs no pass over the result.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from flashnorm.gemm import adapters
from flashnorm.gemm.call import Layer, Term, total_rank
from flashnorm.gemm.conversions import add_conversions, add_rounding, is_transposed
from flashnorm.gemm.cublas import add_multiplication, for_cublas
from flashnorm.gemm.dropout import add_dropout
from flashnorm.gemm.fp8 import Quantised, Quantiser
from flashnorm.gemm.kernels.config import Conversion
from flashnorm.rowwise.plan import add_reduction
from flashnorm.runtime.program import Builder
from flashnorm.runtime.views import View


class Product(NamedTuple):
    """The sum of `input @ weight.T`, and the bias."""

    inputs: list[View]
    weights: list[View]
    bias: View | None = None
    input_sums: Sequence[View | None] = ()  # whatever computes it also sums the first inputs' columns into these
    fp8: Quantiser | None = None  # then only our kernels take it
    is_adapted: bool = False  # then the last term is the adapters'

    @property
    def width(self) -> int:
        return self.weights[0].shape[0]

    @property
    def depths(self) -> list[int]:
        return [weight.shape[1] for weight in self.weights]


def _room(build: Builder, sizes: tuple[int, int], like: View, *, zeroed: bool = False) -> View:
    """With the dtype and the layout of a weight."""
    if is_transposed(like):
        return build.scratch(sizes[::-1], like.dtype, zeroed=zeroed).T
    return build.scratch(sizes, like.dtype, zeroed=zeroed)


def adapters_in(layers: Sequence[Layer]) -> list[tuple[int, int]]:
    """The number of each layer that has one, and its first column among the low ranks."""
    return [(i, total_rank(layers[:i])) for i, layer in enumerate(layers) if layer.lora_a is not None]


def forward_products(
    build: Builder,
    x: View,
    layers: Sequence[Layer],
    low_rank: View | None,
    kept_weights: Quantised | None = None,
    x_in_fp8: Quantised | None = None,
) -> list[Product]:
    """This fills `low_rank`. A layer's second term reads all of that, with zeros for the others' part."""
    quantiser = Quantiser(build) if layers[0].fp8 is True else None
    if quantiser is not None and kept_weights is not None:
        quantiser.keep_for_backward([layer.weight for layer in layers], kept_weights)
    if quantiser is not None and x_in_fp8 is not None:
        quantiser.take_rounded(x, x_in_fp8)
    products = [Product([x], [layer.weight], layer.bias, (), quantiser, low_rank is not None) for layer in layers]
    if low_rank is None:
        return products
    rank, conversions = total_rank(layers), []
    stacked = build.scratch((rank, x.shape[-1]), x.dtype)
    for product in products:
        product.inputs.append(low_rank)
        product.weights.append(_room(build, (product.width, rank), layers[0].weight, zeroed=len(layers) > 1))
    for i, first in adapters_in(layers):
        down, up, scale = layers[i].lora_a, layers[i].lora_b, adapters.factor_of(layers[i])
        conversions.append(Conversion(down, stacked.narrow(0, first, down.shape[0]), scale, None))
        conversions.append(Conversion(up, products[i].weights[1].narrow(1, first, down.shape[0]), 1.0, None))
    add_conversions(build, conversions)
    if adapters.has_dropout(layers):
        adapters.add_down(build, x, layers, stacked, low_rank)
    else:
        add_by_cublas(build, Product([x], [stacked]), low_rank)
    return products


def backward_product(build: Builder, terms: Sequence[Term]) -> tuple[Product, Product | None]:
    """The gradient of the layers' input, and any adapters' part in it, whose input is the gradient of their
    `x @ lora_a.T`. The first includes the second, unless dropout follows that."""
    layers, upstreams = [term.layer for term in terms], [term.upstream for term in terms]
    product = Product(upstreams, [layer.weight.T for layer in layers], None, [term.bias_gradient for term in terms])
    if (rank := total_rank(layers)) == 0:
        return product, None
    drops, like, conversions, pending = adapters.has_dropout(layers), layers[0].weight, [], []
    stacked = build.scratch((rank, product.width), like.dtype) if drops else _room(build, (rank, product.width), like)
    low_rank = build.scratch((build.flattened(upstreams[0]).shape[0], rank), stacked.dtype)
    for i, first in adapters_in(layers):
        down, up, scale = layers[i].lora_a, layers[i].lora_b, adapters.factor_of(layers[i])
        scaled = build.scratch(up.shape, stacked.dtype)
        conversions.append(Conversion(down, stacked.narrow(0, first, down.shape[0]), 1.0, None))
        conversions.append(Conversion(up, scaled, scale, None))
        pending.append((Product([upstreams[i]], [scaled.T]), low_rank.narrow(1, first, down.shape[0])))
    add_conversions(build, conversions)
    for own, out in pending:
        add_by_cublas(build, own, out)
    whole = product._replace(inputs=[*upstreams, low_rank], weights=[*product.weights, stacked.T], is_adapted=True)
    return product if drops else whole, Product([low_rank], [stacked.T])


def add(a: Tensor, b: Tensor, out: Tensor) -> None:
    torch.add(a, b, out=out)


def add_input_sums(build: Builder, product: Product) -> None:
    """Where no GEMM of ours does them on its way."""
    partials = {} if product.fp8 is None else product.fp8.partial_sums
    for x, sums in zip(product.inputs, product.input_sums, strict=False):
        if x.numel() == 0:
            build.zero([sums])
        elif sums is not None:
            add_reduction(build, partials.get(x, build.flattened(x)).unsqueeze(1).unsqueeze(0), [sums])


def add_by_cublas(build: Builder, product: Product, out: View, residual: View | None = None) -> None:
    """`residual` has out's dtype, which may be fp32."""
    assert product.fp8 is None, "its input may exist only in FP8"
    dtype, out, residual = product.inputs[0].dtype, build.flattened(out), residual and build.flattened(residual)
    adds_later = residual is not None and (product.bias is not None or out.dtype != dtype)
    total = out if out.dtype == dtype else build.scratch(out.shape, dtype)
    addend = product.bias or (None if adds_later else residual)
    for x, weight in zip(product.inputs, product.weights, strict=True):
        add_multiplication(build, for_cublas(build, x), weight.T, total, addend)
        addend = total
    if residual is not None and adds_later:
        add_dropout(build, [(total, None), (residual, None)], [out])
    elif total is not out:
        add_rounding(build, total, out)
    add_input_sums(build, product)


def add_outer_sum(build: Builder, rows: View, columns: View, out: View) -> None:
    """`out = rows.T @ columns`, as for a weight's gradient. `out` may be fp32, or transposed."""
    rows, columns = for_cublas(build, rows), for_cublas(build, columns)
    operands = (columns.T, rows, out.T) if is_transposed(out) else (rows.T, columns, out)
    add_multiplication(build, *operands)
