"""Plans the row-wise kernels' launches: for `norm_rope`, and as passes of the attention and linear operators."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from flashnorm.device.config import Tables
from flashnorm.rowwise.call import Call, Gradients
from flashnorm.rowwise.kernels.config import MAX_ROWS, MOST_SUMMING_WARPS, TERMS_IN_FLIGHT, Config, Settings, SumConfig
from flashnorm.runtime.fields import NormFields, RopeFields
from flashnorm.runtime.groups import group_count
from flashnorm.runtime.program import Builder
from flashnorm.runtime.views import Aligned, View
from flashnorm.spec import Norm

FORWARD = "flashnorm.rowwise.kernels.norm:NormForward"
BACKWARD = "flashnorm.rowwise.kernels.norm:NormBackward"
GATE_BACKWARD = "flashnorm.rowwise.kernels.gate:GateBackward"
REDUCE = "flashnorm.rowwise.kernels.reduce:SumParameterGradients"
TOO_MANY_TOKENS = f"the kernels take up to {MAX_ROWS} tokens"

# On one SM. A forward has whole waves at the usual occupancies. A backward has so many that the last does not matter,
# or just one if each thread has sums to write.
_FORWARD_THREADS, _BACKWARD_THREADS, _SUMMING_THREADS = 3072, 12288, 512
# A small forward has one wave, so that each thread stages its parameters for several tokens. By the most that it could
# use, without RoPE and with it:
_FEWER_THREADS = {False: {4096: 768, 6144: 1024}, True: {16384: 768}}
# The reduction has a CTA for every 32 vectors. With more terms for each than this, a first pass makes more vectors.
_MOST_TERMS, _FIRST_VECTORS, _SUMMED_VECTOR = 1536, 4096, 4


def count_tokens(x: View, token_dimensions: int = 2) -> int:
    """An eager call with too many takes another route. One traced for any length finds out only here."""
    tokens = math.prod(x.shape[:-token_dimensions])
    if tokens > MAX_ROWS:
        raise ValueError(f"{TOO_MANY_TOKENS}, got {tokens}")
    return tokens


def as_heads(build: Builder, x: View | None, norm: NormFields) -> Any:
    """Whole rows, as these kernels take them. They are one head, or for an adaptive norm one for each group."""
    if x is None:
        return None
    matrix, groups = build.flattened(x), group_count(norm) or 1
    (rows, width), (step, last) = matrix.shape, matrix.strides
    return matrix.as_strided((rows // groups, groups, width), (step, rows // groups * step, last))


def config_of(call: Call, residual: bool) -> Config:
    x, heads = call.x, call.x.shape[-2]
    norm, rope, packed = call.norm.config(heads), call.rope.config(), call.cu_seqlens is not None
    config = Config(x.dtype, call.norm.spanned(heads), x.shape[-1], x.dim(), packed, norm, rope, residual)
    are_shared = all([y.numel() == x.shape[-1] for y in call.norm.parameters]) and group_count(call.norm) is None
    has_many_rows = config.spanned_heads == 1 and config.layout.lanes <= 32
    return config._replace(sums_by_cta=bool(call.norm.parameters) and are_shared and has_many_rows)


def tables_of(build: Builder, rope: RopeFields) -> Tables:
    return Tables(build.rows(rope.cos), build.rows(rope.sin))


def _parameter(build: Builder, x: View | None, like: View) -> Aligned | None:
    """A row for each head is read in place: an adaptive norm's tables are usually slices of one tensor."""
    if x is None:
        return None
    return build.in_pieces(x if x.shape == like.shape[-2:] else build.contiguous(x).view(x.numel()))


def settings_of(build: Builder, call: Call, threads: int | None = None, statistics: View | None = None) -> Settings:
    """With `threads` on each SM, or by default the backward's."""
    threads = threads or (_SUMMING_THREADS if call.norm.parameters else _BACKWARD_THREADS)
    filling = threads * build.gpu.sms // (call.x.shape[-2] * config_of(call, False).layout.lanes)
    return Settings(
        build.vector(call.cu_seqlens),
        build.vector(call.seqused) if call.seqused and call.seqused.numel() else None,
        _parameter(build, call.norm.weight, call.x),
        _parameter(build, call.norm.bias, call.x),
        tables_of(build, call.rope),
        call.norm.eps,
        call.norm.weight_offset,
        token_stride=max(min(count_tokens(call.x), filling), 1),
        statistics=statistics,
    )


def partials_of(build: Builder, call: Call, settings: Settings) -> View:
    config, parts, (heads, head_dim) = config_of(call, False), settings.token_stride, call.x.shape[-2:]
    if config.sums_by_cta:
        parts, heads = -(-parts * heads * config.layout.lanes // config.layout.threads), 1
    return build.scratch((len(call.norm.parameters), parts, heads, head_dim), torch.float32)


def add_forward(
    build: Builder,
    call: Call,
    out: Any,
    statistics: View | None = None,
    standardised: View | None = None,
    addend: View | None = None,
    total: View | None = None,
    in_fp8: View | None = None,
    scales: View | None = None,
) -> Any:
    """Returns `out`. See `NormForward` for the others."""
    if call.x.numel() > 0:
        config = config_of(call, call.residual is not None)
        usable = call.x.numel() // config.head_dim * config.layout.lanes / build.gpu.sms
        limits = _FEWER_THREADS[config.rope is not None]
        threads = next((fewer for most, fewer in limits.items() if usable <= most), _FORWARD_THREADS)
        build.launch(
            FORWARD,
            config,
            x=build.rows(call.x),
            residual=build.rows(call.residual),
            out=build.rows(out),
            standardised=build.rows(standardised),
            addend=build.rows(addend),
            total=build.rows(total),
            in_fp8=build.rows(in_fp8),
            scales=scales,
            settings=settings_of(build, call, threads, statistics),
        )
        build.allow_in_place(out, call.x)
    return out


def add_backward(
    build: Builder,
    call: Call,
    upstream: View,
    gradients: Gradients,
    addend: View | None = None,
    statistics: View | None = None,
    normalised: View | None = None,
) -> None:
    """`upstream` may be fp32. `addend` is another gradient of x. With `statistics`, x is standardised. Otherwise
    `normalised` may get the forward's result."""
    if call.x.numel() == 0:
        build.zero(gradients)
        return
    settings = settings_of(build, call, statistics=statistics)
    partials = partials_of(build, call, settings)
    build.launch(
        BACKWARD,
        config_of(call, addend is not None),
        x=build.rows(call.x) if call.norm.present else None,
        upstream=build.rows(upstream),
        addend=build.rows(addend),
        dx=build.rows(gradients.x),
        normalised=build.rows(normalised),
        partials=partials,
        settings=settings,
    )
    build.allow_in_place(gradients.x, upstream, call.x)
    add_reduction(build, partials, [gradients.norm_weight, gradients.norm_bias])


def _summed_vector(partials: View) -> int:
    """A bias's gradient sums a whole activation, so there a lane loads several channels at a time."""
    return _SUMMED_VECTOR if partials.dtype.itemsize == 2 and partials.shape[-1] % _SUMMED_VECTOR == 0 else 1


def add_reduction(build: Builder, partials: View, gradients: Sequence[View | None]) -> None:
    """`partials` is [parameter, partial, head, channel], with a parameter for each gradient that is not None."""

    def launch(partials: View, results: list[View]) -> None:
        dtypes, sizes = tuple([x.dtype for x in results]), [x.numel() for x in results]
        # Enough to load all terms at once. With more, a table's many CTAs would take several waves.
        warps = min(math.prod(partials.shape[1:]) // (min(sizes) * TERMS_IN_FLIGHT) + 1, MOST_SUMMING_WARPS)
        vectors = [build.vector(x) for x in results]
        config = SumConfig(dtypes, _summed_vector(partials))
        parts = build.aligned(partials, config.vector * partials.dtype.itemsize, fixed_width=False)
        build.launch(REDUCE, config, parts=parts, gradients=vectors, largest=max(sizes), warps=warps)

    if present := [gradient for gradient in gradients if gradient is not None]:
        count, terms, heads, channels = partials.shape
        if terms == 1 and heads > _MOST_TERMS and all([x.numel() == heads * channels for x in present]):
            for gradient, term in zip(present, partials.unbind(), strict=True):  # each token has its own parameters
                build.call(torch.Tensor.copy_, gradient.view(1, heads, channels), term)
            return
        is_long = terms * heads * channels > _MOST_TERMS * min([gradient.numel() for gradient in present])
        if build.by_size("long sums", is_long):
            parts = -(-_FIRST_VECTORS * _summed_vector(partials) // (heads * channels))
            fewer = build.scratch((count, parts, heads, channels), torch.float32)
            launch(partials, fewer.unbind())
            partials = fewer
        launch(partials, present)


def with_heads(build: Builder, call: Call, *others: View | None) -> tuple[Any, ...]:
    """The call, and other views like its x."""
    x, *rest = [as_heads(build, view, call.norm) if call.by_groups else view for view in (call.x, *others)]
    return call._replace(x=x), *rest


def add_norm(
    build: Builder,
    x: View,
    norm: NormFields,
    out: Any,
    statistics: View | None = None,
    *,
    residual: View | None = None,
    standardised: View | None = None,
    addend: View | None = None,
    total: View | None = None,
    in_fp8: Sequence[View | None] = (None, None),
) -> Any:
    """Over whole rows. Returns `out`, which may be None beside the values and scales `in_fp8`."""
    views = x, residual, out, standardised, addend, total, in_fp8[0]
    x, residual, result, *others = [as_heads(build, y, norm) for y in views]
    add_forward(build, Call(x, norm, residual=residual), result, statistics, *others, scales=in_fp8[1])  # type: ignore[misc]
    return out


def add_gate_gradients(build: Builder, upstream: View, branch: View, gate: View, dbranch: View, dgate: View) -> None:
    """The backward of `gate * branch`. The gate is a table of groups, and `upstream` may be fp32."""
    if branch.numel() == 0:
        build.zero([dgate])
        return
    norm = NormFields.of(Norm("rms"))._replace(weight=gate)
    branch, upstream, gradient = [as_heads(build, x, norm) for x in (branch, upstream, dbranch)]
    rows = Call(branch, norm)
    settings = settings_of(build, rows)
    partials = partials_of(build, rows, settings)
    tensors = {"branch": build.rows(branch), "upstream": build.rows(upstream), "gradient": build.rows(gradient)}
    build.launch(GATE_BACKWARD, config_of(rows, False), **tensors, partials=partials, settings=settings)
    add_reduction(build, partials, [dgate])
