"""Adds the fused GEMM kernels to a program. There is at least one row."""

from collections.abc import Sequence

import torch

from flashnorm.gemm import heuristics
from flashnorm.gemm.call import GradientCall, Gradients, Layer, PostNormCall, PostNormResults, Term
from flashnorm.gemm.kernels import config as kernels
from flashnorm.rowwise.plan import add_reduction, count_tokens
from flashnorm.runtime import gpu
from flashnorm.runtime.program import Builder
from flashnorm.runtime.schema import NormFields
from flashnorm.runtime.views import Aligned, View

FOLD = "flashnorm.gemm.kernels.fold:FoldWeight"
PRE_NORM = "flashnorm.gemm.kernels.pre_norm_{}:PreNorm"
POST_NORM = "flashnorm.gemm.kernels.post_norm_{}:PostNorm"
GRADIENT = "flashnorm.gemm.kernels.post_norm_{}:NormGradient"
SUM = "flashnorm.gemm.kernels.post_norm_{}:GemmSum"

_EXCHANGE_WORDS = 64  # for each epilogue warp: see exchange.MemoryRound


def _as_stored(build: Builder, weights: Sequence[View]) -> tuple[list[Aligned | None], bool]:
    """Row-major matrices, and whether their rows run along K, as those of an ordinary [N, K] weight do."""
    transposed = all([weight.strides[0] == 1 != weight.strides[1] for weight in weights])
    return [build.matrix(weight.T if transposed else weight) for weight in weights], not transposed


def _or_no_statistics(build: Builder, statistics: View | None) -> View:
    return statistics or build.scratch((1, 0), torch.float32)


def _with_queue(build: Builder, grid: kernels.Grid) -> kernels.Grid:
    queue = build.scratch((grid.clusters, kernels.QUEUE_WORDS), torch.int32, zeroed=True)
    return grid._replace(queue=queue)


def _fold(build: Builder, layers: Sequence[Layer], norm: NormFields) -> list[tuple[View, kernels.Terms]]:
    """For each layer, the weight to multiply by, and what the epilogue needs for each of its columns."""
    if not (norm.centred or norm.parameters):
        return [(layer.weight, kernels.Terms(None, None, build.vector(layer.bias))) for layer in layers]
    config, arguments, results = kernels.FoldConfig(layers[0].weight.dtype, norm.config()), [], []
    for layer in layers:
        folded, bias = None if norm.weight is None else build.scratch_like(layer.weight), build.vector(layer.bias)
        terms = build.scratch((3, layer.weight.shape[0]), torch.float32)
        arguments.append(kernels.FoldLayer(build.matrix(layer.weight), norm.bias and bias, build.matrix(folded), terms))
        scales, row_sums, biases = terms.unbind()
        used = scales if config.scaled else None, row_sums if norm.centred else None, biases if norm.bias else bias
        results.append((folded or layer.weight, kernels.Terms(*used)))
    build.launch(
        FOLD,
        config,
        layers=arguments,
        norm_weight=build.matrix(norm.weight),
        norm_bias=build.matrix(norm.bias),
        weight_offset=norm.weight_offset,
        rows=sum([layer.weight.shape[0] for layer in layers]),
    )
    return results


def add_pre_norm(
    build: Builder, x: View, norm: NormFields, layers: Sequence[Layer], outs: Sequence[View], statistics: View | None
) -> None:
    k, widths = x.shape[-1], tuple([out.shape[-1] for out in outs])
    folded, terms = zip(*_fold(build, layers, norm), strict=True)
    weights, k_major = _as_stored(build, folded)
    tiling = heuristics.pre_norm_tiling(widths, build.gpu)
    config = kernels.PreNormConfig(
        kernels.Gemm(x.dtype, k_major, len(weights), tiling),
        norm.centred,
        scaled=terms[0].scales is not None,
        bias_dtypes=tuple([None if own.biases is None else own.biases.dtype for own in terms]),
        ragged_k=norm.centred and k % kernels.TILE_K != 0,
    )
    ctas = gpu.concurrent_ctas(build.gpu, tiling.cluster)
    build.launch(
        PRE_NORM,
        config,
        x=build.matrix(x),
        layers=list(map(kernels.PreNormLayer, weights, map(build.matrix, outs), terms)),
        statistics=_or_no_statistics(build, statistics),
        eps=norm.eps,
        grid=_with_queue(build, heuristics.pre_norm_grid(tiling, count_tokens(x, 1), k, widths, ctas)),
    )


class _GemmWithEpilogue:
    """The sum of `input @ weight.T`, with a result like `out`."""

    def __init__(self, build: Builder, inputs: Sequence[View], weights: Sequence[View], out: View) -> None:
        self.build, self.inputs, self.width = build, inputs, out.shape[-1]
        self.weights, k_major = _as_stored(build, weights)
        self.tiling = heuristics.post_norm_tiling(sum([x.shape[-1] for x in inputs]), self.width, build.gpu)
        self.gemm = kernels.Gemm(out.dtype, k_major, len(weights), self.tiling)
        self.ctas = gpu.concurrent_ctas(build.gpu, self.tiling.cluster)
        self.grid = heuristics.post_norm_grid(self.tiling, count_tokens(out, 1), self.width, self.ctas)
        self.epilogue_warps = kernels.EPILOGUE_WARPS[build.gpu.generation]

    def launch(
        self,
        path: str,
        config: kernels.EpilogueConfig,
        tensors: kernels.EpilogueTensors,
        bias: View | None = None,
        settings: kernels.Settings | None = None,
    ) -> None:
        build, words = self.build, self.ctas * self.epilogue_warps * _EXCHANGE_WORDS
        if kernels.exchanges_in_memory(config):
            build.needs_whole_team = True
        build.launch(
            path,
            config,
            a=[build.matrix(x) for x in self.inputs],
            b=self.weights,
            bias=build.vector(bias),
            tensors=tensors,
            settings=settings,
            exchange_buffer=build.scratch((words,), torch.int32, zeroed=True)
            if kernels.exchanges_in_memory(config)
            else None,
            grid=_with_queue(build, self.grid),
        )


def _settings(build: Builder, norm: NormFields, statistics: View | None) -> kernels.Settings:
    weight, bias = build.vector(norm.weight), build.vector(norm.bias)
    return kernels.Settings(weight, bias, _or_no_statistics(build, statistics), norm.eps, norm.weight_offset)


def add_sum(
    build: Builder, inputs: Sequence[View], weights: Sequence[View], bias: View | None, residual: View | None, out: View
) -> None:
    """The sum of `input @ weight.T`, the bias and the residual."""
    gemm = _GemmWithEpilogue(build, inputs, weights, out)
    config = kernels.SumConfig(gemm.gemm, gemm.width, bias is not None, residual is not None)
    gemm.launch(SUM, config, kernels.SumTensors(build.matrix(residual), build.matrix(out)), bias)


def add_post_norm(build: Builder, call: PostNormCall, results: PostNormResults) -> None:
    gemm, bias = _GemmWithEpilogue(build, [call.x], [call.first.weight], results.normalised), call.first.bias
    config = kernels.PostNormConfig(
        gemm.gemm, gemm.width, call.norm.config(), bias is not None, call.residual is not None, call.residual_after_norm
    )
    prenorm = results.prenorm or build.scratch((0, gemm.width), call.x.dtype)
    tensors = kernels.PostNormTensors(*map(build.matrix, (call.residual, results.normalised, prenorm)))
    gemm.launch(POST_NORM, config, tensors, bias, _settings(build, call.norm, results.statistics))


def transposed(terms: Sequence[Term]) -> tuple[list[View], list[View]]:
    """The inputs and weights of a forward GEMM that computes their sum."""
    return [term.upstream for term in terms], [term.weight.T for term in terms]


def add_gradient(build: Builder, call: GradientCall, gradients: Gradients) -> None:
    """The call has `upstream` or `residual`, but not both."""
    gemm, norm, residual = (
        _GemmWithEpilogue(build, *transposed(call.terms), call.x),
        call.norm,
        call.upstream or call.residual,
    )
    config = kernels.GradientConfig(
        gemm.gemm,
        gemm.width,
        norm.config(),
        call.from_normalised,
        residual=residual is not None,
        residual_after_norm=call.upstream is not None,
        writes_normalised=call.rebuilds_normalised,
    )
    count = gemm.grid.rows * (1 if gemm.tiling.spans_row else gemm.tiling.cluster) * gemm.epilogue_warps
    partials = build.scratch((len(norm.parameters), count, gemm.width), torch.float32)
    x, addend, dx, normalised = map(build.matrix, (call.x, residual, gradients.x, gradients.normalised))
    gemm.launch(
        GRADIENT,
        config,
        kernels.GradientTensors(x, addend, dx, normalised, partials),
        settings=_settings(build, norm, call.statistics),
    )
    add_reduction(build, partials.unsqueeze(2), [gradients.norm_weight, gradients.norm_bias])
