"""Turns layers into sums of 16-bit matrix products, which a kernel of ours or cuBLAS then computes.

An adapter is one more term of the sum, so it costs no pass over the result.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from flashnorm.gemm import heuristics
from flashnorm.gemm.call import Layer, Term, room_for_bias, total_rank, with_rounded
from flashnorm.gemm.conversions import add_conversions, is_transposed
from flashnorm.gemm.kernels.config import Conversion
from flashnorm.runtime.program import Builder
from flashnorm.runtime.views import View


class Product(NamedTuple):
    """The sum of `input @ weight.T`, and the bias. Whatever computes it must first fill the `unrounded` operands."""

    inputs: list[View]
    weights: list[View]
    bias: View | None = None
    unrounded: tuple[Conversion, ...] = ()  # only in a product of one term

    @property
    def width(self) -> int:
        return self.weights[0].shape[0]

    @property
    def depths(self) -> list[int]:
        return [weight.shape[1] for weight in self.weights]


class _Rounding:
    """Collects the conversions of a call's parameters."""

    def __init__(self, build: Builder, dtype: torch.dtype) -> None:
        self.build, self.dtype, self.conversions = build, dtype, list[Conversion]()

    def room(self, rows: int, columns: int, like: View, *, zeroed: bool = False) -> View:
        if is_transposed(like):
            return self.build.scratch((columns, rows), self.dtype, zeroed=zeroed).T
        return self.build.scratch((rows, columns), self.dtype, zeroed=zeroed)

    def put(self, source: View, destination: View, scale: float = 1.0) -> View:
        self.conversions.append(Conversion(source, destination, scale, None))
        return destination

    def rounded(self, weight: View, scale: float = 1.0) -> View:
        if weight.dtype == self.dtype and scale == 1.0:
            return weight
        return self.put(weight, self.room(weight.shape[0], weight.shape[1], like=weight), scale)

    def left_to(self, products: Sequence[Product]) -> list[Product]:
        """Each product of one term takes over its own operands' conversions. Others need a launch first."""
        if any([len(product.inputs) > 1 for product in products]):
            add_conversions(self.build, self.conversions)
            return list(products)
        return [
            x._replace(unrounded=tuple([y for y in self.conversions if _is_operand(y.destination, x)]))
            for x in products
        ]


def _is_operand(matrix: View, product: Product) -> bool:
    return matrix in (product.inputs[0], product.weights[0], product.weights[0].T)


def unrounded_in(products: Sequence[Product]) -> list[Conversion]:
    return [conversion for product in products for conversion in product.unrounded]


def has_little_to_round(products: Sequence[Product]) -> bool:
    """Whether a GEMM of ours would spare them a pass."""
    return 0 < sum([x.source.numel() for x in unrounded_in(products)]) <= heuristics.MOST_VALUES_TO_ROUND


def rounded_first(build: Builder, products: Sequence[Product]) -> list[Product]:
    """In one launch for all of them."""
    add_conversions(build, unrounded_in(products))
    return [product._replace(unrounded=()) for product in products]


def _adapters(layers: Sequence[Layer]) -> list[tuple[int, int]]:
    """The number of each layer that has one, and its first column among the low ranks."""
    return [(i, total_rank(layers[:i])) for i, layer in enumerate(layers) if layer.lora_a is not None]


def are_ready(layers: Sequence[Layer], dtype: torch.dtype) -> bool:
    """Whether their products need no conversion and have one term."""
    return all([layer.weight.dtype == dtype and layer.lora_a is None for layer in layers])


def forward_products(
    build: Builder, x: View, layers: Sequence[Layer], low_rank: View | None = None, rounded: View | None = None
) -> list[Product]:
    """These fill `rounded` and `low_rank`. A layer's second term reads all of that, with zeros for the others' part."""
    rounding, rank = _Rounding(build, x.dtype), total_rank(layers)
    if rounded is not None:
        given, layers = layers, with_rounded(layers, rounded)
        for source, destination in zip(given, layers, strict=True):
            rounding.put(source.weight, destination.weight)
    products = [Product([x], [rounding.rounded(layer.weight)], layer.bias) for layer in layers]
    if low_rank is None:
        return rounding.left_to(products)
    stacked = build.scratch((rank, x.shape[-1]), x.dtype)
    for product in products:
        product.inputs.append(low_rank)
        product.weights.append(rounding.room(product.width, rank, layers[0].weight, zeroed=len(layers) > 1))
    for i, first in _adapters(layers):
        rounding.put(layers[i].lora_a, stacked.narrow(0, first, layers[i].rank), layers[i].lora_scale)
        rounding.put(layers[i].lora_b, products[i].weights[1].narrow(1, first, layers[i].rank))
    add_conversions(build, rounding.conversions)
    add_by_cublas(build, Product([x], [stacked]), low_rank)
    return products


def backward_product(
    build: Builder, terms: Sequence[Term], low_rank: View | None, rounded_upstream: View | None = None
) -> Product:
    """The gradient of the layers' input. With adapters, this computes `low_rank`.

    `rounded_upstream` is for one term whose upstream gradient is wide, and gets that.
    """
    layers, rounding = [term.layer for term in terms], _Rounding(build, (rounded_upstream or terms[0].upstream).dtype)
    if rounded_upstream is not None:
        terms = [Term(rounding.put(build.flattened(terms[0].upstream), rounded_upstream), layers[0])]
    product = Product([term.upstream for term in terms], [rounding.rounded(layer.weight).T for layer in layers])
    if low_rank is None:
        return rounding.left_to([product])[0]
    stacked, pending = rounding.room(total_rank(layers), product.width, like=layers[0].weight), []
    for i, first in _adapters(layers):
        rounding.put(layers[i].lora_a, stacked.narrow(0, first, layers[i].rank))
        own = Product([terms[i].upstream], [rounding.rounded(layers[i].lora_b, layers[i].lora_scale).T])
        pending.append((own, low_rank.narrow(1, first, layers[i].rank)))
    add_conversions(build, rounding.conversions)
    for own, out in pending:
        add_by_cublas(build, own, out)
    return Product([*product.inputs, low_rank], [*product.weights, stacked.T])


def for_cublas(build: Builder, x: View) -> View:
    """It takes strides of 32 bits."""
    matrix = build.flattened(x)
    return build.copy(matrix) if max(matrix.strides) >= 2**31 - 1 else matrix


def _multiply(x: Tensor, weight: Tensor, out: Tensor, addend: Tensor | None = None) -> None:
    if addend is None:
        torch.mm(x, weight, out=out)
    else:
        torch.addmm(addend.to(out.dtype), x, weight, out=out)


def _add(a: Tensor, b: Tensor, out: Tensor) -> None:
    torch.add(a, b, out=out)


def add_by_cublas(build: Builder, product: Product, out: View, residual: View | None = None) -> None:
    """`residual` has out's dtype, which may be wide."""
    add_conversions(build, product.unrounded)
    dtype, out, residual = product.inputs[0].dtype, build.flattened(out), residual and build.flattened(residual)
    adds_later = residual is not None and (product.bias is not None or out.dtype != dtype)
    total = out if out.dtype == dtype else build.scratch(out.shape, dtype)
    addend = product.bias or (None if adds_later else residual)
    for x, weight in zip(product.inputs, product.weights, strict=True):
        build.call(_multiply, for_cublas(build, x), weight.T, total, *([addend] if addend else []))
        addend = total
    if residual is not None and adds_later:
        build.call(_add, residual, total, out)
    elif total is not out:
        build.call(Tensor.copy_, out, total)


def _sum_rows(x: Tensor, out: Tensor) -> None:
    torch.sum(x, 0, dtype=out.dtype, out=out)


def add_bias_gradients_by_pytorch(build: Builder, product: Product, terms: Sequence[Term], biases: View | None) -> None:
    """After the terms' `backward_product` has been computed."""
    if biases is None:
        return
    build.zero([biases])  # the room between them too
    first = 0
    for upstream, (_, layer) in zip(product.inputs, terms, strict=False):
        build.call(_sum_rows, build.flattened(upstream), biases.narrow(0, first, upstream.shape[-1]))
        first += room_for_bias(layer)
