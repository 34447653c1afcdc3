"""Adds the fused GEMM kernels to a program. There is at least one row."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from flashnorm.gemm import heuristics
from flashnorm.gemm.call import Mask, NormGradientCall, PostNormCall
from flashnorm.gemm.conversions import is_transposed
from flashnorm.gemm.dropout import for_kernel
from flashnorm.gemm.kernels import config as kernels
from flashnorm.gemm.products import Product, add_input_sums
from flashnorm.rowwise.plan import add_reduction, count_tokens
from flashnorm.runtime import gpu
from flashnorm.runtime.fields import NormFields
from flashnorm.runtime.groups import group_count
from flashnorm.runtime.program import Builder
from flashnorm.runtime.views import View

FOLD = "flashnorm.gemm.kernels.fold:FoldWeight"
LINEAR = "flashnorm.gemm.kernels.launchers:Linear"
PRE_NORM = "flashnorm.gemm.kernels.launchers:PreNorm"
SUM = "flashnorm.gemm.kernels.epilogues.residual:GemmSum"
PLACED = "flashnorm.gemm.kernels.epilogues.placed:GemmPlaced"
POST_NORM = "flashnorm.gemm.kernels.epilogues.norm:PostNorm"
NORM_GRADIENT = "flashnorm.gemm.kernels.epilogues.norm_gradient:NormGradient"
ACTIVATION = "flashnorm.gemm.kernels.epilogues.activation:Activation"
ACTIVATION_GRADIENT = "flashnorm.gemm.kernels.epilogues.activation:ActivationGradient"
ACTIVATION_PASS = "flashnorm.gemm.kernels.activation_pass:ActivationPass"
ACTIVATION_GRADIENT_PASS = "flashnorm.gemm.kernels.activation_pass:ActivationGradientPass"

STRIP_ROWS = kernels.TILE_M // kernels.STRIPS
_SLOT_WORDS = 32  # see exchange.MemoryRound


class Lazy(NamedTuple):
    """A norm of the products' one input, which is applied to their results."""

    norm: NormFields
    statistics: View | None


def _or_no_statistics(build: Builder, statistics: View | None) -> View:
    return statistics or build.scratch((1, 0), torch.float32)


def _fold(build: Builder, products: Sequence[Product], norm: NormFields) -> list[tuple[list[View], kernels.Terms]]:
    """For each product, the weights to multiply by, and what each of the result's columns then needs."""
    if not (norm.centred or norm.parameters):
        return [(weights, kernels.Terms(biases=build.vector(bias))) for _, weights, bias, *_ in products]
    config, arguments, results = kernels.FoldConfig(products[0].weights[0].dtype, norm.config()), [], []
    for _, (weight,), given_bias, *_ in products:
        folded, bias = None if norm.weight is None else build.scratch_like(weight), build.vector(given_bias)
        terms = build.scratch((3, weight.shape[0]), torch.float32)
        arguments.append(kernels.FoldLayer(build.matrix(weight), norm.bias and bias, build.matrix(folded), terms))
        scales, row_sums, biases = terms.unbind()
        used = scales if config.scaled else None, row_sums if norm.centred else None, biases if norm.bias else bias
        results.append(([folded or weight], kernels.Terms(*used)))
    build.launch(
        FOLD,
        config,
        layers=arguments,
        norm_weight=build.matrix(norm.weight),
        norm_bias=build.matrix(norm.bias),
        weight_offset=norm.weight_offset,
        rows=sum([product.width for product in products]),
    )
    return results


class _Gemm:
    """Of products that share their inputs."""

    tiling: kernels.Tiling
    grid: kernels.Grid
    gated = False

    def __init__(self, build: Builder, products: Sequence[Product]) -> None:
        self.row_scales, self.column_scales = None, list[View]()
        if (quantiser := products[0].fp8) is not None:
            inputs, dtype = products[0].inputs, products[0].inputs[0].dtype
            count = len(inputs) - products[0].is_adapted  # the adapters' term stays in 16 bits
            x = quantiser.joined(inputs[:count], are_weights=False)
            weights = [quantiser.joined(product.weights[:count], are_weights=True) for product in products]
            quantiser.flush()
            add_input_sums(build, products[0])
            self.row_scales, self.column_scales = x.scales_for_kernel, [weight.scales for weight in weights]
            products = [
                Product([x.as_pairs(dtype), *inputs[count:]], [weight.as_pairs(dtype), *y.weights[count:]], y.bias)
                for weight, y in zip(weights, products, strict=True)
            ]
        self.build, self.products, self.x = build, products, products[0].inputs[0]
        self.rows, self.depth = count_tokens(self.x, 1), sum(products[0].depths)

    @property
    def row_tiles(self) -> int:
        """With any that a cluster has past the last row."""
        return int(self.grid.rows * (1 if self.tiling.spans_row else self.tiling.cluster))

    def team_tensors(self) -> kernels.TeamTensors | None:
        return None

    def _layers(self, norm: NormFields, outs: Sequence[View]) -> tuple[list[kernels.LayerTensors], bool]:
        """And whether the weights' rows in memory run along K, as those of an ordinary [N, K] weight do."""
        build, folded = self.build, _fold(self.build, self.products, norm)
        for i, scales in enumerate(self.column_scales):
            folded[i] = folded[i][0], folded[i][1]._replace(scales=scales)
        transposed, inputs = is_transposed(folded[0][0][0]), [build.matrix(x) for x in self.products[0].inputs]
        layers = []
        for i, halves in enumerate([folded] if self.gated else [[one] for one in folded]):
            weights, terms = zip(*halves, strict=True)
            stored = [[build.matrix(x.T if transposed else x) for x in term] for term in zip(*weights, strict=True)]
            layers.append(kernels.LayerTensors(inputs, stored, list(terms), build.matrix(outs[i]) if outs else None))
        return layers, not transposed

    def launch(
        self,
        path: str,
        tensors: Any = None,
        options: Any = None,
        *,
        outs: Sequence[View] = (),
        lazy: Lazy | None = None,
        wanted: View | None = None,
    ) -> None:
        """It takes an epilogue's `tensors` and `options`, or `outs`. See `Grid` for `wanted`."""
        build, x, norm = self.build, self.x, lazy.norm if lazy else NormFields()
        layers, k_major = self._layers(norm, outs)
        config = kernels.Config(
            kernels.Gemm(build.gpu.generation, x.dtype, k_major, self.tiling, self.gated, self.row_scales is not None),
            lazy and kernels.LazyConfig(norm.centred, ragged_k=norm.centred and self.depth % kernels.TILE_K != 0),
            0 if outs else self.products[0].width,
            options,
        )
        steps = sum([-(-depth // kernels.TILE_K) for depth in self.products[0].depths])
        has_sums = any(self.products[0].input_sums)
        partials = build.scratch((self.row_tiles, steps * kernels.TILE_K), torch.float32) if has_sums else None
        queue = build.scratch((self.grid.clusters, kernels.QUEUE_WORDS), torch.int32, zeroed=True)
        build.launch(
            path,
            config,
            layers=layers,
            lazy=lazy and kernels.LazyTensors(build.matrix(x), _or_no_statistics(build, lazy.statistics), norm.eps),
            row_scales=self.row_scales,
            column_sums=partials,
            tensors=tensors,
            team=self.team_tensors(),
            grid=self.grid._replace(queue=queue, wanted=wanted),
        )
        if partials is not None:
            _finish_input_sums(build, self.products[0], partials)


def _finish_input_sums(build: Builder, product: Product, partials: View) -> None:
    """`partials` has a row for each tile of rows, in which each input is padded to whole steps."""
    rooms = [-(-depth // kernels.TILE_K) * kernels.TILE_K for depth in product.depths]
    sums, first = product.input_sums, 0
    for shape, alike in itertools.groupby(range(len(sums)), lambda i: (x := sums[i]) and x.shape):
        numbers = [*alike]
        if shape is not None:
            sizes, strides = (
                (len(numbers), partials.shape[0], 1, *shape),
                (rooms[numbers[0]], *partials.strides[:1] * 2, 1),
            )
            add_reduction(build, partials.as_strided(sizes, strides, first), [sums[i] for i in numbers])
        first += sum([rooms[i] for i in numbers])


class TableGemm(_Gemm):
    """Any CTA takes any tile. The products lie side by side, or with `gated` are the halves of each tile."""

    def __init__(
        self,
        build: Builder,
        products: Sequence[Product],
        *,
        gated: bool = False,
        sums: bool = False,
        whole_blocks: bool = False,
    ) -> None:
        """`sums` is for a sum with a residual, and `whole_blocks` for an epilogue that writes `Fp8Blocks`."""
        super().__init__(build, products)
        widths = heuristics.table_widths([product.width for product in products], gated)
        self.gated, self.tiling = gated, heuristics.table_tiling(widths, build.gpu, gated, self.depth if sums else None)
        if whole_blocks:
            self.tiling = self.tiling._replace(columns=2 * kernels.FP8_BLOCK)
        ctas = gpu.concurrent_ctas(build.gpu, self.tiling.cluster)
        self.grid = heuristics.table_grid(self.tiling, self.rows, self.depth, widths, ctas)


class WholeRowsGemm(_Gemm):
    """For an epilogue with a norm."""

    def __init__(self, build: Builder, product: Product, is_fp32: bool = False) -> None:
        super().__init__(build, [product])
        self.width = product.width
        self.tiling = heuristics.post_norm_tiling(self.depth, self.width, build.gpu, is_fp32)
        self.ctas = gpu.concurrent_ctas(build.gpu, self.tiling.cluster)
        self.grid = heuristics.post_norm_grid(self.tiling, self.rows, self.width, self.ctas)
        self.epilogue_warps = kernels.EPILOGUE_WARPS[build.gpu.generation]

    def team_tensors(self) -> kernels.TeamTensors | None:
        if not kernels.exchanges_in_memory(self.width, self.tiling):
            return None
        build = self.build
        build.depends_on_sms = True
        return kernels.TeamTensors(
            build.scratch((2,), torch.int32, zeroed=True),
            build.scratch((2 * self.ctas * self.epilogue_warps * _SLOT_WORDS,), torch.int32, zeroed=True),
            build.scratch((self.row_tiles * kernels.STRIPS, self.grid.columns * _SLOT_WORDS), torch.int32),
        )


def _settings(gemm: _Gemm, norm: NormFields, statistics: View | None) -> kernels.Settings:
    build, groups = gemm.build, group_count(norm)
    weight, bias = map(build.vector if groups is None else build.matrix, (norm.weight, norm.bias))
    scalars = norm.eps, norm.weight_offset, groups and gemm.rows // groups
    return kernels.Settings(weight, bias, _or_no_statistics(build, statistics), *scalars)


def _gate(gemm: _Gemm, table: View | None, branch: View | None) -> kernels.Gate | None:
    if table is None:
        return None
    kept = branch or gemm.build.scratch((0, table.shape[1]), gemm.x.dtype)
    return kernels.Gate(gemm.build.matrix(table), gemm.rows // table.shape[0], gemm.build.matrix(kept))


def add_pass(build: Builder, path: str, activation: str, inputs: list[View], outs: list[View]) -> None:
    if outs[0].numel() > 0:
        sources, results = [[build.in_pieces(build.flattened(x)) for x in views] for views in (inputs, outs)]
        build.launch(path, activation, inputs=sources, outs=results)
        build.allow_in_place(results[0].view, sources[0].view)


def add_sum(
    build: Builder,
    product: Product,
    residual: View | None,
    out: View,
    residual_gate: View | None = None,
    branch: View | None = None,
    mask: Mask | None = None,
) -> None:
    if residual is None:
        TableGemm(build, [product]).launch(LINEAR, outs=[out])
    else:
        gemm = TableGemm(build, [product], sums=True)
        residual_rows, out_rows, gate = build.matrix(residual), build.matrix(out), _gate(gemm, residual_gate, branch)
        gemm.launch(SUM, kernels.SumTensors(residual_rows, out_rows, gate, for_kernel(build, mask)))


def add_placed(build: Builder, product: Product, out: View) -> None:
    """`out` is some of the tokens of a contiguous [B, S, N]."""
    samples, tokens, width = out.shape
    gap = out.stride(0) // width - tokens
    rows = build.matrix(out.as_strided((samples * (tokens + gap) - gap, width), (width, 1)))
    TableGemm(build, [product]).launch(PLACED, kernels.PlacedTensors(rows, samples, tokens, gap))


def add_post_norm(build: Builder, product: Product, call: PostNormCall) -> None:
    gemm = WholeRowsGemm(build, product, call.normalises_fp32)
    prenorm = call.prenorm or build.scratch((0, product.width), torch.float32 if call.normalises_fp32 else call.x.dtype)
    residual, out, kept, rounded = map(build.matrix, (call.residual, call.out, prenorm, call.rounded_out))
    settings, gate = _settings(gemm, call.norm, call.statistics), _gate(gemm, call.residual_gate, call.branch)
    options = kernels.NormOptions(call.norm.config(), call.residual_after_norm)
    tensors = kernels.PostNormTensors(settings, residual, out, kept, gate, for_kernel(build, call.mask), rounded)
    gemm.launch(POST_NORM, tensors, options)


def _parameter_partials(gemm: WholeRowsGemm, norm: NormFields, gradients: list[View]) -> tuple[Any, View | None]:
    """As the kernel takes them, and as `add_reduction` does if they are still to be summed."""
    build, groups = gemm.build, group_count(norm)
    if groups is None:
        partials = build.scratch((len(gradients), gemm.row_tiles * gemm.epilogue_warps, gemm.width), torch.float32)
        return partials, partials.unsqueeze(2)
    if groups == gemm.rows:
        return [build.matrix(gradient) for gradient in gradients], None
    strips = gemm.rows // groups // STRIP_ROWS + 2  # that a group can meet
    partials = build.scratch((len(gradients), groups, strips, gemm.width), torch.float32, zeroed=True)
    return partials.unbind(), partials.permute(0, 2, 1, 3)


def add_norm_gradient(build: Builder, product: Product, call: NormGradientCall) -> None:
    gemm, norm = WholeRowsGemm(build, product), call.norm
    of_parameters = [x for x in (call.dweight, call.dbias) if x is not None]
    partials, terms = _parameter_partials(gemm, norm, of_parameters)
    *matrices, rounded = map(
        build.matrix, (call.x, call.upstream, call.residual, call.dx, call.normalised, call.rounded_dx)
    )
    settings, mask = _settings(gemm, norm, call.statistics), for_kernel(build, call.mask)
    tensors = kernels.GradientTensors._make([settings, *matrices, partials, rounded, mask])
    options = kernels.NormOptions(norm.config(), from_standardised=call.from_standardised)
    gemm.launch(NORM_GRADIENT, tensors, options)
    if terms is not None:
        add_reduction(build, terms, of_parameters)
