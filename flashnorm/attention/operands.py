"""What the plans of all families of kernels share."""

from collections.abc import Mapping, Sequence

import torch

from flashnorm.attention.call import Call, Gradients
from flashnorm.attention.kernels.config import BiasTable, Scores, Settings
from flashnorm.rowwise.plan import tables_of
from flashnorm.runtime.program import Builder
from flashnorm.runtime.views import Aligned, Shape, View

SUM_KEY_PARTS = "flashnorm.attention.kernels.key_sums:SumKeyParts"


def statistics_shape(call: Call, count: int) -> Shape:
    """[statistic, batch, head, row]"""
    q = call.q
    return Shape((count, 1 if call.packed else q.shape[0], q.shape[-2], q.shape[-3]), torch.float32)


def statistics_of(build: Builder, call: Call, saved: Mapping[str, View]) -> View:
    return saved.get("statistics") or build.allocate(statistics_shape(call, 0))


def as_statistic(build: Builder, call: Call, lse: View | None) -> View | None:
    """The LSE or its gradient."""
    return lse and build.contiguous(lse).view(*statistics_shape(call, 1).sizes)


def add_blank_lse(build: Builder, lse: View | None) -> None:
    if lse is not None and lse.numel() > 0:
        build.call(lambda x: x.fill_(-torch.inf), lse)


def key_rows(call: Call) -> int:
    """TMA cannot describe an empty tensor, so the kernels get a row of zeros in place of none."""
    rows: int = max(call.k.shape[-3], 1)
    return rows


def inputs_of(build: Builder, call: Call) -> dict[str, Aligned | None]:
    k, v = call.k, call.v
    if k.shape[-3] == 0:
        k, v = (build.scratch((*x.shape[:-3], key_rows(call), *x.shape[-2:]), x.dtype, zeroed=True) for x in (k, v))
    return {"q": build.rows(call.q), "k": build.rows(k), "v": build.rows(v)}


def _scores_of(build: Builder, call: Call, table: BiasTable | None) -> Scores:
    scale, softcap, dropout, _, slopes = call.scores
    if slopes is not None:
        strides = (0, *slopes.strides)[-2:]
        slopes = slopes.as_strided((call.sequences, call.q.shape[-2], 1), (*strides, 1))
    return Scores(scale, softcap, dropout and dropout.for_kernel(build), table, slopes)


def settings_of(build: Builder, call: Call, table: BiasTable | None = None) -> Settings:
    """`table` is for a kernel that reads the bias."""
    return Settings(
        build.vector(call.cu_seqlens_q),
        build.vector(call.cu_seqlens_k),
        build.vector(call.seqused_q),
        build.vector(call.seqused_k),
        [build.vector(x) for x in call.parameters],
        (tables_of(build, call.q_rope), tables_of(build, call.k_rope)),
        [norm.eps for norm in call.norms],
        [norm.weight_offset for norm in call.norms],
        _scores_of(build, call, table),
        (call.window_left, call.window_right),
        call.k.shape[-3],
    )


def key_partials(build: Builder, call: Call, gradient: View, splits: int, heads: int) -> View:
    """Where a kernel writes dK or dV: [split and batch, row, head, channel], with `heads` a multiple of k's."""
    sizes = (splits * (1 if call.packed else call.k.shape[0]), key_rows(call), heads, gradient.shape[-1])
    whole = Shape(sizes, gradient.dtype).nbytes == Shape.like(gradient).nbytes
    if not whole:
        return build.scratch(sizes, gradient.dtype)
    return gradient.view(*sizes) if gradient.is_contiguous() else gradient.unsqueeze(0) if call.packed else gradient


def add_key_sums(build: Builder, partials: Sequence[View], gradients: Gradients) -> None:
    """For those of dK and dV."""
    totals = [x if x.dim() == 4 else x.unsqueeze(0) for x in (gradients.k, gradients.v)]
    if 0 < totals[0].numel() < partials[0].numel():
        build.launch(SUM_KEY_PARTS, None, jobs=[*zip(map(build.rows, partials), map(build.rows, totals), strict=True)])
