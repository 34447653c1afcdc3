"""Plans a GEMM's forward: a fused kernel or, where that would be slower, cuBLAS and a row-wise pass.

Both routes leave the same tensors for the backward, which is planned on its own.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from flashnorm.gemm import fp8, heuristics, launches, limits
from flashnorm.gemm.call import Mask, PostNormCall, PreNormCall, total_rank
from flashnorm.gemm.conversions import add_rounding
from flashnorm.gemm.dropout import add_dropout, for_kernel
from flashnorm.gemm.kernels.config import ActivationTensors, Compressed, Fp8Blocks
from flashnorm.gemm.products import Product, add_by_cublas, forward_products
from flashnorm.rowwise import plan as rowwise
from flashnorm.runtime.fields import NormFields
from flashnorm.runtime.groups import group_count
from flashnorm.runtime.plan import Route
from flashnorm.runtime.program import Builder
from flashnorm.runtime.views import View

FUSED, CUBLAS = "gemm", "cublas"


def route_of(norm: NormFields, obstacle: str | None) -> Route:
    return Route(FUSED) if obstacle is None else Route(CUBLAS, {"norm" if norm.present else "residual": obstacle})


def _why_never_lazy(call: PreNormCall) -> str | None:
    if group_count(call.norm) is not None:
        return "an adaptive norm cannot be folded into the weights"
    if call.x.dtype != call.layers[0].weight.dtype:
        return "the pass also rounds the fp32 stream"
    if call.layers[0].fp8 is True:
        return "its result is rounded to FP8"
    return None if call.low_rank is None else "the adapters read its result"


def _moves_saved_lazily(call: PreNormCall) -> int:
    """The norm's pass, less the fold's."""
    norm, columns = call.norm, sum([layer.weight.shape[0] for layer in call.layers])
    folding = columns * (2 if norm.weight is not None else norm.bias is not None or norm.centred)
    return int((2 * rowwise.count_tokens(call.x, 1) - folding) * call.x.shape[-1])


def _products(build: Builder, call: PreNormCall, *, lazily: bool) -> list[Product]:
    """Unless it is left to be applied `lazily`, any norm takes a pass. That also rounds its result to FP8."""
    x = call.x
    if lazily or not call.norm.present:
        return forward_products(build, x, call.layers, call.low_rank, call.kept_weights)
    out = call.normalised or build.scratch(x.shape, call.layers[0].weight.dtype)
    sizes = rowwise.count_tokens(x, 1), x.shape[-1]
    rounded = fp8.Quantised.allocate(build, *sizes) if call.layers[0].fp8 is True else None
    written = out if rounded is None or call.low_rank is not None else call.normalised
    rowwise.add_norm(
        build, x, call.norm, written, call.statistics, standardised=call.standardised, in_fp8=rounded or (None, None)
    )
    return forward_products(build, out, call.layers, call.low_rank, call.kept_weights, rounded)


def _add_in_place(build: Builder, clearance: str, product: Product, out: View) -> None:
    """`out` may be some of the tokens of a contiguous [B, S, N]."""
    rows = rowwise.count_tokens(out, 1)
    if out.as_matrix() is not None:
        _add_product(build, product, out)
    elif limits.for_table(build, clearance, rows, [product.width], product.depths, 2 * out.numel()) is None:
        launches.add_placed(build, product, out)
    else:
        add_by_cublas(build, product, whole := build.scratch_like(out))
        build.call(Tensor.copy_, out, whole)


def add_pre_norm(build: Builder, call: PreNormCall, outs: Sequence[View]) -> Route:
    m, ns, unfused = rowwise.count_tokens(call.x, 1), [out.shape[-1] for out in outs], {}
    if call.norm.present:
        sizes = m, ns, [call.x.shape[-1]], _moves_saved_lazily(call)
        if (obstacle := _why_never_lazy(call) or limits.for_table(build, call.clearance, *sizes)) is None:
            gemm = launches.TableGemm(build, _products(build, call, lazily=True))
            gemm.launch(launches.PRE_NORM, outs=outs, lazy=launches.Lazy(call.norm, call.statistics))
            return Route(FUSED)
        unfused["norm"] = obstacle
    products = _products(build, call, lazily=False)
    if (call.low_rank is not None or products[0].fp8) and all([out.as_matrix() for out in outs]):
        if (obstacle := limits.for_table(build, call.clearance, m, ns, products[0].depths, 2 * m * sum(ns))) is None:
            launches.TableGemm(build, products).launch(launches.LINEAR, outs=outs)
            return Route(FUSED, unfused)
        unfused["adapters"] = obstacle
    for product, out in zip(products, outs, strict=True):
        _add_in_place(build, call.clearance, product, out)
    return Route(FUSED if products[0].fp8 else CUBLAS, unfused)


def add_activation_pass(
    build: Builder, activation: str, products: list[View], outs: list[View], mask: Mask | None
) -> None:
    launches.add_pass(build, launches.ACTIVATION_PASS, activation, products, outs)
    if mask is not None:
        add_dropout(build, [(out, mask) for out in outs], outs)


def add_activation(
    build: Builder,
    call: PreNormCall,
    activation: str,
    hidden: View,
    kept: list[View],
    mask: Mask | None,
    compressed: Compressed | None,
    in_fp8: fp8.Quantised | None,
    is_read: bool,
) -> Route:
    """`hidden = dropout(activation(first) * second)`, if there is a second layer. Any `kept` gets the slope of all
    that, or both layers' results. In FP8, `compressed` may get them instead, and `in_fp8` may get the hidden
    layer. Then `hidden` is written only if it `is_read`."""
    is_gated, unfused = len(call.layers) == 2, {}
    m, ns = rowwise.count_tokens(hidden, 1), [hidden.shape[-1]] * len(call.layers)
    ks = [call.x.shape[-1], *([total_rank(call.layers)] if call.low_rank else [])]
    saved = 2 * hidden.numel() * (1 + (mask is not None)) + 2 * m * sum(ns) * (len(ks) - 1)
    obstacle = limits.for_table(build, call.clearance, m, ns, ks, saved, gated=is_gated)
    if call.norm.present:
        lazy = _moves_saved_lazily(call), m * sum(ns) * ks[0], call.norm.centred
        if reason := obstacle or _why_never_lazy(call) or limits.for_lazy_norm(build, call.clearance, *lazy):
            unfused["norm"] = reason
    lazily = call.norm.present and not unfused
    products = _products(build, call, lazily=lazily)
    if obstacle is None:
        launches.TableGemm(build, products, gated=is_gated, whole_blocks=in_fp8 is not None).launch(
            launches.ACTIVATION,
            ActivationTensors(
                build.matrix(hidden if is_read or in_fp8 is None else None),
                [*map(build.matrix, kept)],
                for_kernel(build, mask),
                fp8.for_kernel(build, compressed),
                in_fp8 and Fp8Blocks(build.matrix(in_fp8.values), in_fp8.scales),
            ),
            (activation, is_gated),
            lazy=launches.Lazy(call.norm, call.statistics) if lazily else None,
        )
        return Route(FUSED, unfused)
    results = kept if is_gated and kept else [build.scratch_like(hidden) for _ in products]
    for product, out in zip(products, results, strict=True):
        add_by_cublas(build, product, out)
    add_activation_pass(build, activation, results, [hidden] if is_gated else [hidden, *kept], mask)
    return Route(CUBLAS, unfused | {"activation": obstacle})


def _gated_sum(residual: Tensor, gate: Tensor, branch: Tensor, out: Tensor) -> None:
    groups, width = gate.shape
    residual, branch, out = [x.unflatten(0, (groups, -1)) for x in (residual, branch, out)]
    torch.addcmul(residual, gate.view(groups, 1, width), branch, out=out)


def _add_product(build: Builder, product: Product, out: View, residual: View | None = None) -> None:
    """With no epilogue but a sum."""
    if product.fp8 is None:
        add_by_cublas(build, product, out, residual)
    else:
        launches.add_sum(build, product, residual, out)


def _add_dropped(build: Builder, product: Product, mask: Mask | None, out: View, residual: View | None = None) -> None:
    if mask is None:
        _add_product(build, product, out, residual)
    else:
        _add_product(build, product, whole := build.scratch(out.shape, product.inputs[0].dtype))
        add_dropout(build, [(whole, mask), (residual, None)], [out])


def _norm_adds_residual(call: PostNormCall) -> bool:
    """As a pass."""
    is_plain_sum = call.residual is not None and call.residual_gate is None and call.mask is None
    return call.norm.present and is_plain_sum and not call.residual_after_norm


def _add_post_norm_unfused(build: Builder, product: Product, call: PostNormCall) -> None:
    late, total = call.residual_after_norm, call.out
    if call.norm.present:
        total = call.prenorm or build.scratch(total.shape, call.x.dtype if late else total.dtype)
    if _norm_adds_residual(call):
        branch = total if total.dtype == call.x.dtype else build.scratch(total.shape, call.x.dtype)
        _add_product(build, product, branch)
        rowwise.add_norm(build, branch, call.norm, call.out, call.statistics, addend=call.residual, total=call.prenorm)
    elif late:
        _add_product(build, product, total)
    elif call.residual_gate is None:
        _add_dropped(build, product, call.mask, total, call.residual)
    else:
        _add_dropped(build, product, call.mask, branch := call.branch or build.scratch(total.shape, call.x.dtype))
        if total.numel() > 0:
            build.call(_gated_sum, *map(build.flattened, (call.residual, call.residual_gate, branch, total)))
    if late and call.mask is not None:
        normalised = rowwise.add_norm(build, total, call.norm, build.scratch_like(total), call.statistics)
        add_dropout(build, [(normalised, call.mask), (call.residual, None)], [call.out])
    elif call.norm.present and not _norm_adds_residual(call):
        rowwise.add_norm(build, total, call.norm, call.out, call.statistics, residual=call.residual if late else None)
    if call.rounded_out is not None:
        add_rounding(build, call.out, call.rounded_out)


def add_post_norm(build: Builder, call: PostNormCall) -> Route:
    (product,) = forward_products(build, call.x, [call.layer], call.low_rank, call.kept_weights, call.x_in_fp8)
    m = rowwise.count_tokens(call.out, 1)
    if call.norm.present:
        sums_apart = (call.residual_gate is not None or call.mask is not None) * (1 + call.normalises_fp32)
        passes = len(product.inputs) + sums_apart + (call.rounded_out is not None)
        n, ks, is_fp32 = product.width, product.depths, call.normalises_fp32
        overhead = heuristics.post_norm_overhead(m, sum(ks), n, build.gpu, is_fp32=is_fp32, centred=call.norm.centred)
        obstacle = limits.for_whole_rows(build, call.clearance, m, n, ks, 2 * passes * m * n - overhead, is_fp32)
    elif call.residual is None and call.mask is not None:
        obstacle = "no residual follows its dropout"
    else:
        gating = 0 if call.residual_gate is None else call.out.numel()
        obstacle = limits.for_sum(build, call.clearance, m, product, call.residual is not None, gating)
    if obstacle is not None:
        _add_post_norm_unfused(build, product, call)
    elif call.norm.present:
        launches.add_post_norm(build, product, call)
    else:
        launches.add_sum(build, product, call.residual, call.out, call.residual_gate, call.branch, call.mask)
    return route_of(call.norm, obstacle) if call.norm.present or call.residual else Route(CUBLAS if obstacle else FUSED)
