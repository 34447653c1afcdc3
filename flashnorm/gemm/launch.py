"""From an operator's arguments to the GEMM kernels' launches. Every tensor here is a matrix with at least one row."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from flashnorm.gemm import plan
from flashnorm.gemm.variant import (
    EPILOGUE_WARPS,
    TILE_DEPTH,
    EpilogueVariant,
    FoldVariant,
    GradientVariant,
    PostNormVariant,
    PreNormVariant,
    Product,
    SumVariant,
    column_tiles,
    exchanges_in_memory,
)
from flashnorm.rowwise import launch as rowwise
from flashnorm.runtime import cache, gpu
from flashnorm.spec import NormVariant

FOLD = "flashnorm.gemm.fold_kernel:FoldWeight"
PRE_NORM = "flashnorm.gemm.pre_norm_{}:PreNorm"
POST_NORM = "flashnorm.gemm.post_norm_{}:PostNorm"
GRADIENT = "flashnorm.gemm.post_norm_{}:NormGradient"
SUM = "flashnorm.gemm.post_norm_{}:ProductSum"

_MAIL_WORDS = 64  # for each epilogue warp: see exchange.MemoryRound


class NormFields(NamedTuple):
    """A `Norm` as an operator's arguments."""

    weight: Tensor | None
    bias: Tensor | None
    centred: bool
    eps: float
    weight_offset: float

    @property
    def parameters(self) -> list[Tensor]:
        return [tensor for tensor in (self.weight, self.bias) if tensor is not None]

    def variant(self) -> NormVariant:
        return NormVariant.of(self.centred, False, self.weight, self.bias)

    def settings(self, statistics: Tensor) -> tuple[object, ...]:
        """The fields of epilogues.Settings."""
        return gpu.flat(self.weight), gpu.flat(self.bias), statistics, self.eps, self.weight_offset


def _as_stored(weights: Sequence[Tensor]) -> tuple[list[Tensor], bool]:
    """Row-major matrices, and whether they are the weights' transposes."""
    transposed = all([weight.stride(0) == 1 != weight.stride(1) for weight in weights])
    return [gpu.aligned_rows(weight.T if transposed else weight) for weight in weights], transposed


def _fold(weight: Tensor, bias: Tensor | None, norm: NormFields) -> tuple[Tensor, tuple[Tensor | None, ...]]:
    """The weight to multiply by, and its columns' scales, row sums and biases."""
    variant = FoldVariant(weight.dtype, norm.variant(), bias is not None and norm.bias is not None)
    rows, folded = gpu.aligned_rows(weight), None if norm.weight is None else gpu.empty_like(weight)
    parameters = [None if x is None else gpu.aligned_rows(x.unsqueeze(0)) for x in (norm.weight, norm.bias)]
    terms = weight.new_empty((3, weight.shape[0]), dtype=torch.float32)
    arguments = (rows, *parameters, folded), gpu.flat(bias) if variant.bias else None, terms, norm.weight_offset
    cache.launch(FOLD, variant, weight.get_device(), *arguments)
    scales, row_sums, biases = terms.unbind()
    kept = scales if variant.scaled else None, row_sums if norm.centred else None
    return rows if folded is None else folded, (*kept, gpu.flat(bias) if norm.bias is None else biases)


def pre_norm(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    norm: NormFields,
    outputs: Sequence[Tensor],
    statistics: Tensor,
) -> None:
    (rows, depth), device, widths = x.shape, x.get_device(), tuple([weight.shape[0] for weight in weights])
    terms: Sequence[tuple[Tensor | None, ...]] = [(None, None, gpu.flat(bias)) for bias in biases]
    if norm.centred or norm.parameters:
        weights, terms = zip(*[_fold(w, bias, norm) for w, bias in zip(weights, biases, strict=True)], strict=True)
    weights, transposed = _as_stored(weights)
    tiling = plan.pre_norm_tiling(widths)
    variant = PreNormVariant(
        Product(x.dtype, not transposed, len(weights), tiling),
        norm.centred,
        scaled=terms[0][0] is not None,
        bias_dtypes=tuple([None if bias is None else bias.dtype for *_, bias in terms]),
        ragged_depth=norm.centred and depth % TILE_DEPTH != 0,
    )
    grid = plan.pre_norm_grid(tiling, rows, depth, widths, gpu.concurrent_ctas(device, tiling.cluster))
    layers = [(weight, out, *own) for weight, out, own in zip(weights, outputs, terms, strict=True)]
    cache.launch(PRE_NORM, variant, device, gpu.aligned_rows(x), layers, statistics, norm.eps, grid)


def _product(x: Tensor, weights: Sequence[Tensor], *, backward: bool) -> tuple[Product, list[Tensor]]:
    """Of a sum over `weights`, or `backward` over their transposes; and the matrices to pass."""
    width, depth = weights[0].shape[backward], sum([weight.shape[not backward] for weight in weights])
    stored, transposed = _as_stored(weights)
    tiling = plan.post_norm_tiling(depth, width, gpu.multiprocessors(x.get_device()))
    return Product(x.dtype, transposed == backward, len(weights), tiling), stored


def _epilogue_warps(x: Tensor) -> int:
    return EPILOGUE_WARPS[gpu.generation(x.get_device())]


def _mail_and_grid(out: Tensor, variant: EpilogueVariant) -> tuple[Tensor | None, tuple[int, ...]]:
    tiling = variant.product.tiling
    (rows, width), ctas = out.shape, gpu.concurrent_ctas(out.get_device(), tiling.cluster)
    mail = (
        out.new_zeros(ctas * _epilogue_warps(out) * _MAIL_WORDS, dtype=torch.int32)
        if exchanges_in_memory(variant)
        else None
    )
    return mail, plan.post_norm_grid(tiling, rows, width, ctas)


def product_sum(
    inputs: Sequence[Tensor], weights: Sequence[Tensor], bias: Tensor | None, residual: Tensor | None, out: Tensor
) -> None:
    """The sum of `input @ weight.T`, the bias and the residual."""
    product, weights = _product(out, weights, backward=False)
    variant = SumVariant(product, out.shape[1], bias is not None, residual is not None)
    tensors = None if residual is None else gpu.aligned_rows(residual), out
    arguments = [gpu.aligned_rows(x) for x in inputs], weights, gpu.flat(bias), tensors, None
    cache.launch(SUM, variant, out.get_device(), *arguments, *_mail_and_grid(out, variant))


def post_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    norm: NormFields,
    results: Sequence[Tensor],
    *,
    residual_after_norm: bool = False,
) -> None:
    """`results` are the output, the norm's input and the statistics. The last two may have no rows."""
    (out, prenorm, statistics), width = results, weight.shape[0]
    product, weights = _product(x, [weight], backward=False)
    variant = PostNormVariant(
        product, width, norm.variant(), bias is not None, residual is not None, residual_after_norm
    )
    tensors = None if residual is None else gpu.aligned_rows(residual), out, prenorm
    arguments = [gpu.aligned_rows(x)], weights, gpu.flat(bias), tensors, norm.settings(statistics)
    cache.launch(POST_NORM, variant, x.get_device(), *arguments, *_mail_and_grid(out, variant))


def norm_gradient(
    upstreams: Sequence[Tensor],
    weights: Sequence[Tensor],
    x: Tensor,
    statistics: Tensor,
    residual: Tensor | None,
    norm: NormFields,
    results: Sequence[Tensor],
    *,
    from_normalised: bool,
    residual_after_norm: bool,
) -> list[Tensor]:
    """Takes the sum of `upstream @ weight` back through the norm of `x`, and adds `residual` after or before.

    `results` are x's gradient and the norm's result, which may have no rows. Returns the parameters' gradients.
    """
    (dx, normalised), width = results, x.shape[1]
    product, weights = _product(x, weights, backward=True)
    tiling, writes = product.tiling, normalised.shape[0] > 0
    variant = GradientVariant(
        product, width, norm.variant(), from_normalised, residual is not None, residual_after_norm, writes
    )
    mail, grid = _mail_and_grid(dx, variant)
    slots = grid[0] * tiling.cluster // column_tiles(width, tiling) * _epilogue_warps(x)
    sums = x.new_empty((len(norm.parameters), slots, width), dtype=torch.float32)
    inputs = [None if tensor is None else gpu.aligned_rows(tensor) for tensor in (x, residual)]
    tensors = *inputs, dx, normalised if writes else None, sums
    arguments = [gpu.aligned_rows(upstream) for upstream in upstreams], weights, None, tensors
    cache.launch(GRADIENT, variant, x.get_device(), *arguments, norm.settings(statistics.contiguous()), mail, grid)
    return rowwise.sum_parameter_gradients(sums.unsqueeze(2), norm.parameters)
