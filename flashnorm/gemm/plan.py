"""Plans a linear call: a fused GEMM or, where that would be slower, cuBLAS and a row-wise pass.

Both routes leave the same tensors for the backward, which is planned on its own.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from flashnorm.gemm import launches, obstacles
from flashnorm.gemm.call import (
    GradientCall,
    Gradients,
    Layer,
    Opened,
    PostNormCall,
    PostNormResults,
    PreNormCall,
    PreNormResults,
    opened_in,
)
from flashnorm.gemm.products import (
    Product,
    add_bias_gradients_by_pytorch,
    add_by_cublas,
    backward_product,
    forward_products,
    has_little_to_round,
    rounded_first,
    unrounded_in,
)
from flashnorm.rowwise import call as rowwise_call
from flashnorm.rowwise import plan as rowwise
from flashnorm.runtime.groups import group_count
from flashnorm.runtime.plan import Route
from flashnorm.runtime.program import Builder
from flashnorm.runtime.schema import NormFields
from flashnorm.runtime.views import View

FUSED, CUBLAS = "gemm", "cublas"
NOT_FOLDED = "an adaptive norm cannot be folded into the weights"


def _route(norm: NormFields, obstacle: str | None) -> Route:
    return Route(FUSED) if obstacle is None else Route(CUBLAS, {"norm" if norm.present else "residual": obstacle})


def _add_norm(
    build: Builder,
    x: View,
    norm: NormFields,
    out: View,
    statistics: View | None = None,
    *,
    residual: View | None = None,
    standardised: View | None = None,
) -> View:
    x, residual, result, standardised = [rowwise.as_heads(build, y, norm) for y in (x, residual, out, standardised)]
    rowwise.add_forward(build, rowwise_call.Call(x, norm, residual=residual), result, statistics, standardised)
    return out


def why_never_lazy(call: PreNormCall) -> str | None:
    if group_count(call.norm) is not None:
        return NOT_FOLDED
    if call.x.dtype != call.dtype:
        return "the pass also rounds the fp32 stream"
    has_adapters = any([layer.lora_a is not None for layer in call.layers.values()])
    return "the adapters read its result" if has_adapters else None


def moves_saved_lazily(call: PreNormCall) -> int:
    """The norm's pass, less the fold's."""
    norm, columns = call.norm, sum([layer.weight.shape[0] for layer in call.layers.values()])
    folding = columns * (2 if norm.weight is not None else norm.bias is not None or norm.centred)
    return int((2 * rowwise.count_tokens(call.x, 1) - folding) * call.x.shape[-1])


def open_products(build: Builder, call: PreNormCall, opened: Opened, *, lazily: bool) -> list[Product]:
    """Unless it is left to be applied `lazily`, any norm takes a pass."""
    x = call.x
    if call.norm.present and not lazily:
        out = opened.normalised or build.scratch(x.shape, call.dtype)
        x = _add_norm(build, x, call.norm, out, opened.statistics, standardised=opened.standardised)
    products = forward_products(build, x, list(call.layers.values()), opened.low_rank, opened.rounded)
    return rounded_first(build, products) if lazily else products  # the fold reads the weights


def plan_pre_norm(build: Builder, call: PreNormCall, results: PreNormResults) -> Route:
    outs, unfused = [getattr(results, name) for name in call.layers], {}
    m, ns = rowwise.count_tokens(call.x, 1), [out.shape[-1] for out in outs]
    if call.norm.present:
        sizes = m, ns, [call.x.shape[-1]], moves_saved_lazily(call)
        if (obstacle := why_never_lazy(call) or obstacles.for_table(build, call.gate, *sizes)) is None:
            gemm = launches.TableGemm(build, open_products(build, call, opened_in(results), lazily=True))
            gemm.launch(launches.PRE_NORM, outs=outs, lazy=launches.Lazy(call.norm, results.statistics))
            return Route(FUSED)
        unfused["norm"] = obstacle
    products = open_products(build, call, opened_in(results), lazily=False)
    if results.low_rank is not None or unrounded_in(products):
        saved = 2 * m * sum(ns) * (results.low_rank is not None)
        if (obstacle := obstacles.for_table(build, call.gate, m, ns, products[0].depths, saved)) is None:
            launches.TableGemm(build, products).launch(launches.LINEAR, outs=outs)
            return Route(FUSED, unfused)
        if results.low_rank is not None:
            unfused["adapters"] = obstacle
    for product, out in zip(rounded_first(build, products), outs, strict=True):
        add_by_cublas(build, product, out)
    return Route(CUBLAS, unfused)


def _sum_obstacle(
    build: Builder, gate: str, product: Product, residual: View | None, out: View, saved: int = 0
) -> str | None:
    """cuBLAS reads and writes the result again for each further term, and for a residual. `saved` comes on top."""
    m, n = rowwise.count_tokens(out, 1), out.shape[-1]
    saved += 2 * m * n * (len(product.inputs) - 1 + (residual is not None))
    if saved == 0 and not has_little_to_round([product]):
        return obstacles.SLOWER
    return obstacles.for_table(build, gate, m, [n], product.depths, saved)


def _gated_sum(residual: Tensor, gate: Tensor, branch: Tensor, out: Tensor) -> None:
    groups, width = gate.shape
    residual, branch, out = [x.unflatten(0, (groups, -1)) for x in (residual, branch, out)]
    torch.addcmul(residual, gate.view(groups, 1, width), branch, out=out)


def _add_gated_by_pytorch(build: Builder, product: Product, call: PostNormCall, branch: View | None, out: View) -> None:
    branch = branch or build.scratch(out.shape, call.x.dtype)
    add_by_cublas(build, product, branch)
    if out.numel() > 0:
        build.call(_gated_sum, *map(build.flattened, (call.residual, call.residual_gate, branch, out)))


def plan_post_norm(build: Builder, call: PostNormCall, results: PostNormResults) -> Route:
    norm, late, result = call.norm, call.residual_after_norm, results.normalised or results.prenorm
    (product,) = forward_products(build, call.x, [call.first], results.low_rank, results.rounded)
    early_residual = None if late else call.residual
    if norm.present:
        m, passes = rowwise.count_tokens(result, 1), 2 * (len(product.inputs) + (early_residual is not None))
        is_wide = call.normalises_wide_sum
        saved = (passes + 2 * is_wide) * m * product.width
        obstacle = obstacles.for_whole_rows(build, call.gate, m, product.width, product.depths, saved, is_wide)
    else:
        gating = 0 if call.residual_gate is None else result.numel()
        obstacle = _sum_obstacle(build, call.gate, product, call.residual, result, gating)
    if obstacle is not None:
        prenorm = results.prenorm or build.scratch(result.shape, call.x.dtype if late else result.dtype)
        if call.residual_gate is None:
            add_by_cublas(build, product, prenorm, early_residual)
        else:
            _add_gated_by_pytorch(build, product, call, results.branch, prenorm)
        if norm.present:
            _add_norm(build, prenorm, norm, result, results.statistics, residual=call.residual if late else None)
    elif norm.present:
        launches.add_post_norm(build, product, call, results)
    elif call.residual_gate is not None:
        launches.add_gated_sum(build, product, call, results)
    else:
        launches.add_sum(build, product, call.residual, result)
    if results.out is not None:
        add_by_cublas(build, forward_products(build, result, [call.second])[0], results.out)
    return _route(norm, obstacle) if norm.present or call.residual else Route(CUBLAS if obstacle else FUSED)


def moves_for_biases(layers: Sequence[Layer], rows: int, biases: View | None) -> int:
    """PyTorch's sum reads the gradients at about half the rate of a copy."""
    return 0 if biases is None else 2 * rows * sum([layer.weight.shape[0] for layer in layers])


def _gradient_obstacle(build: Builder, call: GradientCall, product: Product, gradients: Gradients) -> str | None:
    if call.upstream is not None and call.residual is not None:
        return "the norm's input and its result both have another gradient"
    m, n = rowwise.count_tokens(call.x, 1), call.x.shape[-1]
    if (groups := group_count(call.norm)) and 1 < m // groups < launches.STRIP_ROWS:
        return f"a sample of an adaptive norm has under {launches.STRIP_ROWS} tokens"
    saved = moves_for_biases([term.layer for term in call.terms], m, gradients.biases)
    if not call.norm.present:
        return _sum_obstacle(build, call.gate, product, call.residual, gradients.x, saved)
    passes = 2 + call.rebuilds_normalised + 2 * (gradients.low_rank is not None)
    return obstacles.for_whole_rows(build, call.gate, m, n, product.depths, saved + passes * m * n)


def _add_norm_gradient(build: Builder, call: GradientCall, upstream: View, gradients: Gradients) -> None:
    x, upstream, dx, addend = [
        rowwise.as_heads(build, y, call.norm) for y in (call.x, upstream, gradients.x, call.residual)
    ]
    rowwise.add_backward(
        build,
        rowwise_call.Call(x, call.norm),
        upstream,
        rowwise_call.Gradients(dx, gradients.norm_weight, gradients.norm_bias),
        addend=addend,
        statistics=call.statistics if call.from_standardised else None,
    )
    if call.rebuilds_normalised:
        _add_norm(build, call.x, call.norm, gradients.normalised)


def plan_gradient(build: Builder, call: GradientCall, gradients: Gradients) -> Route:
    if not call.terms:
        _add_norm_gradient(build, call, call.upstream, gradients)
        return _route(call.norm, "no GEMM comes before it")
    product = backward_product(build, call.terms, gradients.low_rank, gradients.rounded_upstream)
    if (obstacle := _gradient_obstacle(build, call, product, gradients)) is not None:
        total = build.scratch_like(call.x) if call.norm.present else gradients.x
        add_by_cublas(build, product, total, call.upstream if call.norm.present else call.residual)
        add_bias_gradients_by_pytorch(build, product, call.terms, gradients.biases)
        if call.norm.present:
            _add_norm_gradient(build, call, total, gradients)
        if gradients.rounded is not None:
            build.call(Tensor.copy_, gradients.rounded, gradients.x)
    elif call.norm.present:
        launches.add_gradient(build, product, call, gradients)
    else:
        launches.add_sum(build, product, call.residual, gradients.x, gradients.biases)
    return _route(call.norm, obstacle)
