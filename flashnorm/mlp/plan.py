"""Plans an MLP. Each of its GEMMs is fused or left to cuBLAS on its own, and every route keeps the same tensors."""

from flashnorm.gemm import launches, obstacles
from flashnorm.gemm import plan as gemm
from flashnorm.gemm.call import PostNormResults, opened_in, total_rank, with_width
from flashnorm.gemm.kernels.config import ActivationGradientTensors, ActivationTensors
from flashnorm.gemm.products import (
    Product,
    add_bias_gradients_by_pytorch,
    add_by_cublas,
    backward_product,
    rounded_first,
)
from flashnorm.mlp.call import Call, GradientCall, Gradients, Results
from flashnorm.rowwise.plan import count_tokens
from flashnorm.runtime.plan import Route
from flashnorm.runtime.program import Builder
from flashnorm.runtime.schema import NO_NORM
from flashnorm.runtime.views import View

ACTIVATION = "flashnorm.gemm.kernels.epilogues.activation:Activation"
GRADIENT = "flashnorm.gemm.kernels.epilogues.activation:ActivationGradient"
PASS = "flashnorm.mlp.kernels.activation:ActivationPass"
GRADIENT_PASS = "flashnorm.mlp.kernels.activation:ActivationGradientPass"


def _present(*views: View | None) -> list[View]:
    return [view for view in views if view is not None]


def _add_pass(build: Builder, path: str, activation: str, inputs: list[View], outs: list[View]) -> None:
    if outs[0].numel() > 0:
        build.launch(path, activation, inputs=[*map(build.matrix, inputs)], outs=[*map(build.matrix, outs)])


def _add_unfused(build: Builder, call: Call, products: list[Product], hidden: View, kept: list[View]) -> None:
    keeps_products = call.is_gated and bool(kept)
    inputs = kept if keeps_products else [build.scratch_like(hidden) for _ in products]
    for product, out in zip(rounded_first(build, products), inputs, strict=True):
        add_by_cublas(build, product, out)
    _add_pass(build, PASS, call.activation, inputs, [hidden] if keeps_products else [hidden, *kept])


def _plan_opening(build: Builder, call: Call, results: Results, hidden: View) -> Route:
    opening, kept, unfused = call.opening, _present(results.first_kept, results.second_kept), {}
    if call.ready.normalised is not None:
        opening = opening._replace(x=call.ready.normalised, norm=NO_NORM)
    m, ns = count_tokens(hidden, 1), [hidden.shape[-1]] * (1 + call.is_gated)
    ks = [call.x.shape[-1], *([total_rank(opening.layers.values())] if results.low_rank else [])]
    saved = 2 * hidden.numel() + 2 * m * sum(ns) * (len(ks) - 1)
    obstacle = obstacles.for_table(build, call.gate, m, ns, ks, saved, gated=call.is_gated)
    if opening.norm.present:
        lazy = gemm.moves_saved_lazily(opening), m * sum(ns) * ks[0], call.norm.centred
        if reason := obstacle or gemm.why_never_lazy(opening) or obstacles.for_lazy_norm(build, call.gate, *lazy):
            unfused["norm"] = reason
    lazily = opening.norm.present and not unfused
    products = gemm.open_products(build, opening, opened_in(results), lazily=lazily)
    if obstacle is not None:
        _add_unfused(build, call, products, hidden, kept)
        return Route(gemm.CUBLAS, unfused | {"activation": obstacle})
    launches.TableGemm(build, products, gated=call.is_gated).launch(
        ACTIVATION,
        ActivationTensors(build.matrix(hidden), [*map(build.matrix, kept)]),
        (call.activation, call.is_gated),
        lazy=launches.Lazy(call.norm, results.statistics) if lazily else None,
    )
    return Route(gemm.FUSED, unfused)


def plan_forward(build: Builder, call: Call, results: Results) -> Route:
    hidden = results.hidden or build.scratch(with_width(call.x, call.first.weight.shape[0]), call.dtype)
    opening = _plan_opening(build, call, results, hidden)
    prenorm, normalised = (results.prenorm, results.out) if call.out_norm.present else (results.out, None)
    outs = PostNormResults(
        prenorm, normalised, low_rank=results.last_low_rank, branch=results.branch, rounded=results.last_rounded
    )
    closing = gemm.plan_post_norm(build, call.closing(hidden), outs)
    return opening._replace(closing=closing)


def plan_gradient(build: Builder, call: GradientCall, gradients: Gradients) -> Route:
    product = backward_product(build, [call.last], gradients.low_rank, gradients.rounded_upstream)
    kept = _present(call.first_kept, call.second_kept)
    outs, m = _present(gradients.first, gradients.second), count_tokens(call.first_kept, 1)
    saved = 2 * len(product.inputs) * m * product.width + gemm.moves_for_biases([call.last.layer], m, gradients.biases)
    if (obstacle := obstacles.for_table(build, call.gate, m, [product.width], product.depths, saved)) is None:
        matrices = [*map(build.matrix, kept)], [*map(build.matrix, outs)], build.matrix(gradients.hidden)
        tensors = ActivationGradientTensors(*matrices)
        launches.TableGemm(build, [product]).launch(GRADIENT, tensors, call.activation, input_sums=gradients.biases)
        return Route(gemm.FUSED)
    upstream = build.scratch_like(gradients.first)
    add_by_cublas(build, product, upstream)
    add_bias_gradients_by_pytorch(build, product, [call.last], gradients.biases)
    _add_pass(build, GRADIENT_PASS, call.activation, [upstream, *kept], _present(*outs, gradients.hidden))
    return Route(gemm.CUBLAS, {"activation": obstacle})
