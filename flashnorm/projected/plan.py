"""Plans attention and its projection. Only the backward's first steps differ from those of the two operators."""

from typing import Any

import torch

from flashnorm.attention import call as attention_call
from flashnorm.attention import operands
from flashnorm.attention import plan as attention
from flashnorm.attention.kernels.config import OUT
from flashnorm.attention.streaming_plan import Prepared
from flashnorm.gemm import call as gemm_call
from flashnorm.gemm import heuristics, launches, obstacles
from flashnorm.gemm import plan as gemm
from flashnorm.gemm.kernels.config import TILE_K, DeltaTensors
from flashnorm.gemm.products import backward_product
from flashnorm.projected.call import OF_THE_LAYER, BackwardCall, Call, Results
from flashnorm.rowwise.plan import count_tokens
from flashnorm.runtime import trust
from flashnorm.runtime.plan import Route
from flashnorm.runtime.program import Builder
from flashnorm.runtime.schema import NO_NORM
from flashnorm.runtime.views import Shape, View

DELTA = "flashnorm.gemm.kernels.epilogues.delta:SoftmaxDelta"
_SHORTEST_SUM = 1024  # with less, the epilogue would take longer than the products


def plan_forward(build: Builder, call: Call, results: Results) -> Route:
    sizes = gemm_call.with_width(call.residual, call.last.weight.shape[1])
    attended = results.attended or build.scratch(sizes, call.attention.q.dtype)
    heads = attended.view(*call.attention.shape(OUT).sizes)
    route = attention.plan_forward(build, call.attending, attention_call.Results(heads, results.saved, None))
    prenorm, normalised = (results.prenorm, results.out) if call.norm.present else (results.out, None)
    outs = gemm_call.PostNormResults(prenorm, normalised, low_rank=results.low_rank, rounded=results.rounded)
    return route._replace(closing=gemm.plan_post_norm(build, call.closing(attended), outs))


def _has_epilogue(build: Builder, call: BackwardCall) -> bool:
    (depth, width), head_dim = call.last.layer.weight.shape, call.attention.v.shape[-1]
    if head_dim % TILE_K != 0 or heuristics.table_tiling((width,), build.gpu).columns % head_dim != 0:
        return False  # a head must be whole fragments of one tile
    if depth < _SHORTEST_SUM and call.gate != trust.ALWAYS:
        return False
    rows, depths = count_tokens(call.attended, 1), [depth, *filter(None, [call.last.layer.rank])]
    return obstacles.for_table(build, call.gate, rows, [width], depths, (2 * len(depths) - 1) * rows * width) is None


def _sums_to_zero(build: Builder, call: BackwardCall) -> View | None:
    """dQ's, if there are as many as the product has results. Beside a bias's sums, the zeros would spill."""
    q = call.attention.q
    if q.numel() != call.attended.numel() or call.bias_dtype is not None:
        return None
    return build.scratch(q.shape, torch.float32)


def _add_product_and_delta(
    build: Builder, call: BackwardCall, remainders: View, dout: View, gradients: Any
) -> Prepared:
    product = backward_product(build, [call.last], gradients.low_rank, gradients.rounded_upstream)
    delta, remainders = build.allocate(operands.statistics_shape(call.attention, 1)), remainders.view(*dout.shape)
    sums = _sums_to_zero(build, call)
    halves = [] if sums is None else sums.carved(0, Shape((2, *dout.shape), dout.dtype)).unbind()
    matrices = map(build.matrix, (call.attended, remainders, dout))
    tensors = DeltaTensors._make([*matrices, delta.unbind()[0], [*map(build.matrix, halves)]])
    launches.TableGemm(build, [product], sums=True).launch(
        DELTA, tensors, call.attention.v.shape[-1], input_sums=gradients.biases
    )
    return Prepared(delta, sums)


def plan_backward(build: Builder, call: BackwardCall, gradients: Any) -> Route:
    dout, heads, prepared = build.scratch_like(call.attended), call.attention.shape(OUT).sizes, None
    out = build.contiguous(call.attended).view(*heads)
    backward = attention_call.BackwardCall(dout.view(*heads), None, out, call.saved, call.attention)
    if (remainders := attention.remainders_for_delta(build, backward)) is not None and _has_epilogue(build, call):
        prepared = _add_product_and_delta(build, call, remainders, dout, gradients)
    else:
        product = gemm_call.GradientCall(call.attended, NO_NORM, call.gate, first=call.last)
        own = {name: getattr(gradients, name) for name in OF_THE_LAYER}
        gemm.plan_gradient(build, product, gemm_call.Gradients(dout, None, None, None, **own))
    return attention.plan_backward(
        build, backward, attention_call.Gradients(*gradients[: -len(OF_THE_LAYER)]), prepared
    )
