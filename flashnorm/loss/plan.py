"""Plans the head's forward and backward: the route, the chunks, and what is computed in which pass."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from flashnorm.gemm import limits
from flashnorm.gemm.conversions import add_conversions, is_transposed
from flashnorm.gemm.forward import CUBLAS, FUSED
from flashnorm.gemm.fp8 import IN_FP8
from flashnorm.gemm.kernels.config import Conversion
from flashnorm.gemm.products import add
from flashnorm.loss import fp8, kept
from flashnorm.loss.call import ROWS_OF_A_CLUSTER, BackwardCall, Call, Head, Results
from flashnorm.loss.chunks import Chunks, Work, rows_of
from flashnorm.loss.kept import Gradients, Kept
from flashnorm.loss.kernels.config import Upstreams, Values
from flashnorm.runtime.descriptions import leaves
from flashnorm.runtime.plan import Route
from flashnorm.runtime.program import Builder
from flashnorm.runtime.views import View

MEAN = "flashnorm.loss.kernels.mean:MeanLoss"
_KEPT = "the logits were kept"
# Each chunk reads and writes the weight's fp32 gradient. Twice this many rows still save about 1% of the time.
USUAL_ROWS = 4096
FEW_LOGITS = 2**25  # a chunk may always have so many
_MANY_LOGITS = 2**30  # twice the rows must stay below so many
# Without that gradient a chunk only reads the weight again, which its products hide from this many rows on.
_FEWEST_FROZEN_ROWS = 768
_MOVES_OF_LAUNCHES = 10**7  # as long as the fused route's four further kernels take, for each chunk
_MOST_ROWS_OF_A_CTA = 2**16  # in a mean. For more, PyTorch's four launches are faster.


def chunk_rows(rows: int, words: int, has_weight_gradient: bool) -> int:
    if rows * words <= FEW_LOGITS:
        return rows
    if has_weight_gradient:
        most_rows = max(2 * USUAL_ROWS if 2 * USUAL_ROWS * words < _MANY_LOGITS else USUAL_ROWS, FEW_LOGITS // words)
    else:
        most_rows = max(min(_FEWEST_FROZEN_ROWS, USUAL_ROWS), 4 * FEW_LOGITS // words & -ROWS_OF_A_CLUSTER)
    chunks = max(-(-rows // most_rows), 2)
    return min(-(-rows // (chunks * ROWS_OF_A_CLUSTER)) * ROWS_OF_A_CLUSTER, rows)


def _obstacle(build: Builder, call: Call) -> str | None:
    """It ignores which gradients are wanted, so that a forward gives the same bits with and without them."""
    if call.dtype == torch.float16:
        return "fp16 lacks the range for the exponentials"
    if call.smoothing > 0:
        return "label smoothing needs the logits themselves"
    rows, words, depths = min(call.rows, USUAL_ROWS), -(-call.words // 8) * 8, [x.shape[1] for x in call.head.inputs]
    # The targets' logits read x again, and need a weight whose rows are unbroken.
    extra = (rows + 2 * words * is_transposed(call.head.weights[0]) * rows // call.rows) * sum(depths)
    extra += _MOVES_OF_LAUNCHES * rows // chunk_rows(call.rows, words, True)
    return limits.for_table(build, call.clearance, rows, [words], depths, 3 * rows * words - extra)


def _add_chunks(build: Builder, call: Call, work: Work, obstacle: str | None, size: int | None = None) -> Route:
    gradients, is_chunked = work.gradients and work.gradients.head, size is None
    if size is None and call.head.inputs[0].shape[1] % 8 and call.rows <= call.words:
        size, is_chunked = call.rows, False  # each chunk would pad the weight again
    if size is None:  # with no gradient, the fused GEMM writes no matrix
        size = chunk_rows(call.rows, call.words, bool(gradients.weights[0]) if gradients else obstacle is None)
    in_fp8 = fp8.chunk_rows(gradients, size) if is_chunked and size < call.rows else size
    takes_fp8 = (precision := fp8.precision(build, call, gradients, in_fp8)) == IN_FP8
    Chunks(build, call, work, in_fp8 if takes_fp8 else size, fused=obstacle is None, takes_fp8=takes_fp8).add()
    route = Route(FUSED) if obstacle is None else Route(CUBLAS, {"softmax": obstacle})
    return route._replace(precision=precision)


def _carved(build: Builder, call: Call, buffer: View) -> Kept:
    return kept.carve(call, buffer, build.by_size("few logits", kept.excess_of_logits(call) <= 0))


def _sum(losses: Tensor, out: Tensor) -> None:
    torch.sum(losses, 0, out=out)


def _mean(ignore_index: int, losses: Tensor, targets: Tensor, count: Tensor, out: Tensor) -> None:
    torch.sum(targets != ignore_index, 0, dtype=count.dtype, out=count)
    torch.div(losses.sum(), count, out=out)


def plan_forward(build: Builder, call: Call, results: Results) -> Route:
    count, logits, gradients = (
        _carved(build, call, results.kept) if results.kept else Kept(build.scratch((), torch.float32))
    )
    route = Route(CUBLAS)
    if call.rows > 0:
        values = Values(results.losses, results.lse, results.entropy, results.is_top1)
        work = Work(values, gradients, logits=logits, boost=_boost(call))
        route = _add_chunks(build, call, work, _obstacle(build, call), None if logits is None else call.rows)
    if call.reduction == "sum":
        build.call(_sum, results.losses, results.total)
    elif call.reduction == "mean" and build.by_size("many losses", call.rows > _MOST_ROWS_OF_A_CTA):
        build.call(partial(_mean, call.ignore_index), results.losses, call.targets, count, results.total)
    elif call.reduction == "mean":
        outs = {"count": count.view(1), "out": results.total.view(1)}
        build.launch(MEAN, None, losses=results.losses, rows=rows_of(call, build.vector(call.targets)), **outs)
    return route


def _boost(call: Call) -> float:
    """Few of fp16's logit gradients would be normal numbers without it, and none is past 1 / temperature. Only the
    backward knows the upstream gradient, which has the user's own scale in it."""
    return 2.0**14 * min(call.temperature, 1.0) if call.dtype == torch.float16 else 1.0


def _divide(a: Tensor, b: Tensor, out: Tensor) -> None:
    torch.div(a, b, out=out)


def _by_row(x: View, rows: int) -> View:
    """A scalar or a vector, as [rows, 1]."""
    return x.as_strided((rows, 1), (x.strides[0] if x.dim() else 0, 1))


def _upstream_of_losses(build: Builder, call: Call, upstreams: Results, count: View) -> View:
    """A scalar, if all rows have the same."""
    total, losses = upstreams.total, upstreams.losses
    if total is not None and call.reduction == "mean":
        build.call(_divide, total, count, total := build.scratch_like(total))
    if total is not None and losses is not None:
        build.call(add, losses, total, losses := build.scratch_like(losses))
    return losses or total or build.scratch((), torch.float32, zeroed=True)


def _normalise(ignore_index: int, upstream: Tensor, targets: Tensor, weights: Tensor, largest: Tensor) -> None:
    """To at most 1, since the fused route divides them by sums that take most of bf16's range."""
    counted = torch.where(targets != ignore_index, upstream, 0.0)
    sizes = counted.abs().nan_to_num(0.0, 0.0)  # so that a row that is not finite spoils no other
    torch.amax(F.pad(sizes, (0, 1), value=torch.finfo(torch.float32).tiny), 0, out=largest)
    torch.div(counted, largest, out=weights)


def _weigh_rows(factors: Tensor, upstream: Tensor, out: Tensor) -> None:
    """As in PyTorch, an ignored row's upstream gradient reaches nothing, even if it is NaN."""
    torch.mul(factors, upstream, out=out).masked_fill_(factors == 0, 0.0)


def _weigh_all(factors: Tensor, upstream: Tensor, out: Tensor) -> None:
    out.copy_(torch.where(factors.any(), upstream, 0.0))


def _add_scaling(build: Builder, gradients: Gradients, upstream: View | None, scale: float, outs: Head) -> None:
    """`upstream` is a scalar if the head has a gradient of its own."""
    of_rows = of_all = None
    if upstream is not None and any(outs.inputs):
        build.call(_weigh_rows, gradients.factors, upstream, of_rows := build.scratch_like(gradients.factors))
    if upstream is not None and any([*outs.weights, outs.bias]):
        build.call(_weigh_all, gradients.factors, upstream, of_all := build.scratch_like(upstream))
    weights = [of_rows] * len(outs.inputs) + [of_all] * (len(outs.weights) + 1)
    for gradient, out, weight in zip(leaves(gradients.head), leaves(outs), weights, strict=True):
        if out is not None:  # each has a launch, after which its fp32 form is freed
            source, matrix = build.flattened(gradient), build.flattened(out)
            add_conversions(build, [Conversion(source, matrix, scale, weight and _by_row(weight, matrix.shape[0]))])


def _add_from_logits(build: Builder, call: Call, work: Work, outs: Head) -> Route:
    """Unless their gradient takes their place, it comes in chunks if fp32 sums for the head take less memory."""
    assert work.gradients is not None
    size = chunk_rows(call.rows, call.words, True)
    if work.in_place or size == call.rows or kept.matrix_shape(call, call.rows).nbytes <= kept.gradient_bytes(call):
        return _add_chunks(build, call, work, _KEPT, call.rows)
    of_head = outs._replace(inputs=(None,) * len(outs.inputs))
    sums = work.gradients._replace(head=kept.selected(outs, of_head, lambda x: build.allocate(kept.in_fp32(x))))
    with_inputs = sums._replace(head=sums.head._replace(inputs=outs.inputs))
    route = _add_chunks(build, call, work._replace(gradients=with_inputs), _KEPT, size)
    _add_scaling(build, sums, None, 1.0, of_head)
    return route


def plan_backward(build: Builder, given: BackwardCall, outs: Head) -> Route:
    call, upstreams = given.forward, given.upstreams
    if call.rows == 0:
        build.zero(leaves(outs))
        return Route(CUBLAS)
    count, logits, gradients = _carved(build, call, build.contiguous(given.kept, 16))
    upstream: View | None = _upstream_of_losses(build, call, upstreams, count)
    if gradients is not None and kept.gradients_serve(call, upstreams, given.wanted):
        _add_scaling(build, gradients, upstream, 1 / _boost(call), outs)
        return Route("row-wise")
    by_row = Upstreams._make([x and _by_row(x, call.rows) for x in (upstream, upstreams.lse, upstreams.entropy)])
    factors = build.allocate(kept.in_fp32(call.targets))
    if logits is not None:
        work = Work(None, Gradients(outs, factors), by_row, logits, in_place=given.owns_kept)
        return _add_from_logits(build, call, work, outs)
    gradients = Gradients(kept.selected(call.head, given.wanted, lambda x: build.allocate(kept.in_fp32(x))), factors)
    obstacle = "the LSE or the entropy has a gradient" if any(by_row[1:]) else _obstacle(build, call)
    largest = None if obstacle else build.scratch((), torch.float32)
    if upstream and largest:
        weights = build.scratch_like(factors)
        build.call(partial(_normalise, call.ignore_index), upstream, call.targets, weights, largest)
        by_row = Upstreams(_by_row(weights, call.rows))
    route = _add_chunks(build, call, Work(None, gradients, by_row), obstacle)
    _add_scaling(build, gradients, largest, 1.0, outs)
    return route
