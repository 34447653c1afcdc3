"""Plans a linear call: a fused GEMM or, where that would be slower, cuBLAS and a row-wise pass.

Both routes leave the same tensors for the backward, which is planned on its own.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from flashnorm.gemm import heuristics, launches
from flashnorm.gemm.call import (
    GradientCall,
    Gradients,
    Layer,
    PostNormCall,
    PostNormResults,
    PreNormCall,
    PreNormResults,
)
from flashnorm.gemm.heuristics import Wave
from flashnorm.rowwise import call as rowwise_call
from flashnorm.rowwise import plan as rowwise
from flashnorm.runtime import gpu, trust
from flashnorm.runtime.plan import Route
from flashnorm.runtime.program import Builder
from flashnorm.runtime.schema import NormFields
from flashnorm.runtime.views import View

FUSED, CUBLAS = "gemm", "cublas"


def _obstacle(
    build: Builder, gate: str, m: int, ns: Sequence[int], ks: Sequence[int], wave: Wave, saved: int
) -> str | None:
    """Why the GEMM is not fused, if that would save moving `saved` values. The gate comes last: it may warn."""
    if not build.gpu.fuses:
        return gpu.ROWWISE_ONLY
    if m == 0 or any([size == 0 or size % 8 != 0 for size in (*ns, *ks)]):
        return "a size of the layer is 0, or no multiple of 8"
    if wave.ctas == 0:
        return "a row is too wide for the SMs that would share it"
    n, k, costs = sum(ns), sum(ks), trust.measured_costs(build.gpu) or heuristics.H200_COSTS
    if gate != trust.ALWAYS and not heuristics.pays(wave, m, n, k, saved, len(ns) * len(ks), costs):
        return "that is faster at this shape"
    return None if trust.is_open(build.gpu.number, gate, heuristics.size_class(n, k)) else trust.SWITCHED_OFF


def _epilogue_obstacle(build: Builder, gate: str, inputs: Sequence[View], out: View, saved_passes: int) -> str | None:
    """A pass here is one read or write of the result."""
    m, n, ks = rowwise.count_tokens(out, 1), out.shape[-1], [x.shape[-1] for x in inputs]
    wave = heuristics.post_norm_wave(sum(ks), max(n, 1), build.gpu)
    return _obstacle(build, gate, m, [n], ks, wave, saved_passes * m * n)


def _route(norm: NormFields, obstacle: str | None) -> Route:
    return Route(FUSED) if obstacle is None else Route(CUBLAS, {"norm" if norm.present else "residual": obstacle})


def _for_cublas(build: Builder, x: View) -> View:
    """It takes strides of 32 bits."""
    matrix = build.flattened(x)
    return build.copy(matrix) if max(matrix.strides) >= 2**31 - 1 else matrix


def _multiply(x: Tensor, weight: Tensor, out: Tensor, addend: Tensor | None = None) -> None:
    if addend is None:
        torch.mm(x, weight, out=out)
    else:
        torch.addmm(addend, x, weight, out=out)


def _add_linear(build: Builder, x: View, layer: Layer, out: View, residual: View | None = None) -> None:
    """By cuBLAS. `residual` may be `out` itself."""
    matrix, addends = build.flattened(out), [y for y in (layer.bias, residual and build.flattened(residual)) if y]
    build.call(_multiply, _for_cublas(build, x), layer.weight.T, matrix, *addends[:1])
    if len(addends) == 2:
        build.call(Tensor.add_, matrix, addends[1])


def _tokens(build: Builder, x: View | None) -> View | None:
    """As the row-wise kernels take it, with one head."""
    return x and build.flattened(x).unsqueeze(1)


def _add_norm(
    build: Builder, x: View, norm: NormFields, out: View, statistics: View | None = None, residual: View | None = None
) -> View:
    call = rowwise_call.Call(_tokens(build, x), norm, residual=_tokens(build, residual))
    rowwise.add_forward(build, call, build.flattened(out).unsqueeze(1), statistics)
    return out


def plan_pre_norm(build: Builder, call: PreNormCall, results: PreNormResults) -> Route:
    x, norm, layers = call.x, call.norm, list(call.layers.values())
    outs, obstacle = [getattr(results, name) for name in call.layers], None
    if norm.present:
        m, k, ns = rowwise.count_tokens(x, 1), x.shape[-1], tuple([out.shape[-1] for out in outs])
        folding = sum(ns) * (2 if norm.weight is not None else norm.bias is not None or norm.centred)
        obstacle = _obstacle(
            build, call.gate, m, ns, [k], heuristics.pre_norm_wave(ns, build.gpu), (2 * m - folding) * k
        )
        if obstacle is None:
            launches.add_pre_norm(build, x, norm, layers, outs, results.statistics)
            return Route(FUSED)
        x = _add_norm(build, x, norm, build.scratch_like(x), results.statistics)
    for layer, out in zip(layers, outs, strict=True):
        _add_linear(build, x, layer, out)
    return Route(CUBLAS) if obstacle is None else _route(norm, obstacle)


def plan_post_norm(build: Builder, call: PostNormCall, results: PostNormResults) -> Route:
    x, norm, late = call.x, call.norm, call.residual_after_norm
    early_residual, result = None if late else call.residual, results.normalised or results.prenorm
    obstacle = _epilogue_obstacle(build, call.gate, [x], result, 2 * norm.present + 2 * (early_residual is not None))
    if obstacle is not None:
        prenorm = results.prenorm or build.scratch_like(result)
        _add_linear(build, x, call.first, prenorm, early_residual)
        if norm.present:
            _add_norm(build, prenorm, norm, result, results.statistics, call.residual if late else None)
    elif norm.present:
        launches.add_post_norm(build, call, results)
    else:
        launches.add_sum(build, [x], [call.first.weight], call.first.bias, call.residual, result)
    if results.out is not None:
        _add_linear(build, result, call.second, results.out)
    return _route(norm, obstacle)


def _gradient_obstacle(build: Builder, call: GradientCall) -> str | None:
    if not call.terms:
        return "no GEMM comes before it"
    if call.upstream is not None and call.residual is not None:
        return "the norm's input and its result both have another gradient"
    saved_passes = 2 + call.rebuilds_normalised if call.norm.present else 2 * len(call.terms)
    return _epilogue_obstacle(build, call.gate, [term.upstream for term in call.terms], call.x, saved_passes)


def plan_gradient(build: Builder, call: GradientCall, gradients: Gradients) -> Route:
    obstacle, norm, (inputs, weights) = _gradient_obstacle(build, call), call.norm, launches.transposed(call.terms)
    if obstacle is None and norm.present:
        launches.add_gradient(build, call, gradients)
    elif obstacle is None:
        launches.add_sum(build, inputs, weights, None, call.residual, gradients.x)
    else:
        total = call.upstream if norm.present else call.residual
        destination = build.scratch_like(call.x) if norm.present and inputs else gradients.x
        for upstream, weight in zip(inputs, weights, strict=True):
            _add_linear(build, upstream, Layer(weight), destination, total)
            total = destination
        if norm.present:
            rowwise.add_backward(
                build,
                rowwise_call.Call(_tokens(build, call.x), norm),
                build.flattened(total).unsqueeze(1),
                rowwise_call.Gradients(_tokens(build, gradients.x), gradients.norm_weight, gradients.norm_bias),
                addend=_tokens(build, call.residual),
                statistics=call.statistics if call.from_normalised else None,
            )
        if call.rebuilds_normalised:
            _add_norm(build, call.x, norm, gradients.normalised)
    return _route(norm, obstacle)
