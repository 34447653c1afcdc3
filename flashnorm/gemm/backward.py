"""Plans the GEMM for the gradient of layers' input. Its epilogue is the backward of whatever made that input."""

from collections.abc import Collection, Sequence

from flashnorm.gemm import fp8, launches, limits
from flashnorm.gemm.call import Mask, NormGradientCall
from flashnorm.gemm.conversions import add_rounding
from flashnorm.gemm.dropout import add_dropout, for_kernel
from flashnorm.gemm.forward import CUBLAS, FUSED, route_of
from flashnorm.gemm.kernels.config import ActivationGradientTensors, Compressed, Fp8Job, Fp8Target
from flashnorm.gemm.products import Product, add_by_cublas
from flashnorm.rowwise import call as rowwise_call
from flashnorm.rowwise import plan as rowwise
from flashnorm.runtime.groups import group_count
from flashnorm.runtime.plan import Route
from flashnorm.runtime.program import Builder
from flashnorm.runtime.views import View


def _moves_for_biases(product: Product) -> int:
    """A sum of its own reads the gradients at about half the rate of a copy."""
    return sum([2 * x.numel() for x, sums in zip(product.inputs, product.input_sums, strict=False) if sums])


def add_sum(build: Builder, clearance: str, product: Product, addend: View | None, out: View) -> None:
    """`out` may be fp32, like any `addend`."""
    rows, dtype = rowwise.count_tokens(out, 1), product.inputs[0].dtype
    if addend is None and out.dtype != dtype:
        add_sum(build, clearance, product, None, total := build.scratch(out.shape, dtype))
        add_rounding(build, total, out)
    elif limits.for_sum(build, clearance, rows, product, addend is not None, _moves_for_biases(product)) is None:
        launches.add_sum(build, product, addend, out)
    else:
        add_by_cublas(build, product, out, addend)


def _obstacle(build: Builder, clearance: str, product: Product, call: NormGradientCall) -> str | None:
    m, n = rowwise.count_tokens(call.x, 1), call.x.shape[-1]
    if (groups := group_count(call.norm)) and 1 < m // groups < launches.STRIP_ROWS:
        return f"a sample of an adaptive norm has under {launches.STRIP_ROWS} tokens"
    passes = 2 + (call.normalised is not None) + 2 * (len(product.inputs) > len(product.input_sums))
    passes += call.mask is not None
    return limits.for_whole_rows(build, clearance, m, n, product.depths, _moves_for_biases(product) + passes * m * n)


def add_norm_gradient(build: Builder, clearance: str, product: Product | None, call: NormGradientCall) -> Route:
    obstacle = "no GEMM comes before it" if product is None else _obstacle(build, clearance, product, call)
    if product is not None and obstacle is None:
        launches.add_norm_gradient(build, product, call)
        return Route(FUSED)
    total = call.upstream
    if product is not None and product.fp8:
        add_sum(build, clearance, product, call.upstream, total := build.scratch_like(call.x))
    elif product is not None:
        add_by_cublas(build, product, total := build.scratch_like(call.x), call.upstream)
    views = call.x, total, call.dx, call.residual, call.normalised
    x, total, dx, addend, normalised = [rowwise.as_heads(build, y, call.norm) for y in views]
    gradients = rowwise_call.Gradients(dx, call.dweight, call.dbias)
    statistics = call.statistics if call.from_standardised else None
    rowwise.add_backward(build, rowwise_call.Call(x, call.norm), total, gradients, addend, statistics, normalised)
    if call.mask is not None:
        add_dropout(build, [(call.dx, call.mask)], [call.rounded_dx])
    elif call.rounded_dx is not None:
        add_rounding(build, call.dx, call.rounded_dx)
    return route_of(call.norm, obstacle)


def _allow_over_kept(build: Builder, kept: Sequence[View], outs: Sequence[View]) -> None:
    """Crosswise, since the gradient of a gate's factor depends on the gate and not on that factor."""
    for out, x in zip(outs, kept[::-1], strict=True):
        if (matrix := x.as_matrix()) is not None:
            build.allow_in_place(out.as_matrix(), matrix)


def add_activation_gradient(
    build: Builder,
    clearance: str,
    product: Product,
    activation: str,
    kept: Sequence[View],
    outs: Sequence[View],
    hidden: View | None,
    addend: View | None,
    mask: Mask | None,
) -> Route:
    """`kept` is what the forward left, and `outs` are the layers' gradients. Any `hidden` is computed once more, and
    any `addend` is another gradient of it."""
    m = rowwise.count_tokens(outs[0], 1)
    saved = 2 * (len(product.inputs) + (mask is not None)) * m * product.width + _moves_for_biases(product)
    if (obstacle := limits.for_table(build, clearance, m, [product.width], product.depths, saved)) is None:
        tensors = ActivationGradientTensors(
            [*map(build.matrix, kept)],
            [*map(build.matrix, outs)],
            build.matrix(hidden),
            build.matrix(addend),
            for_kernel(build, mask),
        )
        launches.TableGemm(build, [product]).launch(launches.ACTIVATION_GRADIENT, tensors, activation)
        _allow_over_kept(build, kept, outs)
        return Route(FUSED)
    add_by_cublas(build, product, upstream := build.scratch_like(outs[0]), addend)
    if mask is not None:
        add_dropout(build, [(upstream, mask)], [upstream])
    results = [*outs, *filter(None, [hidden])]
    launches.add_pass(build, launches.ACTIVATION_GRADIENT_PASS, activation, [upstream, *kept], results)
    _allow_over_kept(build, kept, outs)
    if mask is not None and hidden is not None:
        add_dropout(build, [(hidden, mask)], [hidden])
    return Route(CUBLAS, {"activation": obstacle})


def add_activation_gradient_in_fp8(
    build: Builder,
    product: Product,
    activation: str,
    kept: Sequence[View],
    outs: Sequence[View],
    hidden: View | None,
    addend: View | None,
    next_quantiser: fp8.Quantiser,
    compressed: Compressed | None,
    for_adapters: Collection[View | None],
) -> Route:
    """The same, where `outs` and `hidden` only stand for their copies in FP8, unless they are `for_adapters` too. The
    pass that makes those also does the activation's backward: three epilogue warps would take longer for it than the
    products in FP8 do. Any `compressed` takes the place of `kept`."""
    assert product.fp8 is not None
    launches.add_sum(build, product, addend, upstream := build.scratch_like(outs[0]))
    results, targets = [*outs], next_quantiser.targets([*map(build.flattened, outs)])
    if hidden is not None:
        is_summed = bool(product.fp8.summed_over_rows)
        results.append(hidden)
        targets.append(Fp8Target(None, product.fp8.room_to_transpose(build.flattened(hidden)) if is_summed else None))
    for i, x in enumerate(results):
        targets[i] = targets[i]._replace(in_16_bits=build.matrix(x if x in for_adapters else None))
    job = Fp8Job([*map(build.matrix, (upstream, *kept))], targets, fp8.for_kernel(build, compressed))
    fp8.add_passes(build, [job], activation)
    return Route(FUSED, {"activation": "its pass also rounds the gradients to FP8"})
