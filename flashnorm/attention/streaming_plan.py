"""Plans the streaming kernels' launches."""

from collections.abc import Mapping

import torch

from flashnorm.attention import operands, streaming_grid
from flashnorm.attention.call import PLACES, Call, Gradients
from flashnorm.attention.kernels.config import OUT, SOFTMAX_STATISTICS, K, Q, V
from flashnorm.attention.kernels.streaming.config import (
    BackwardConfig,
    ForwardConfig,
    PreprocessConfig,
    keeps_attended,
)
from flashnorm.rowwise import plan as rowwise
from flashnorm.runtime.program import Builder
from flashnorm.runtime.views import Shape, View

NAME = "streaming"
HEADS_ON_CHIP = 1
FORWARD = "flashnorm.attention.kernels.streaming.forward_{}:StreamingForward"
PREPROCESS = "flashnorm.attention.kernels.streaming.preprocess:BackwardPreprocess"
BACKWARD = "flashnorm.attention.kernels.streaming.backward_{}:StreamingBackward"

_ONE_PASS_IS_FASTER = "one pass over the keys is faster than the same work for each tile of queries"


def _keeps_attended(call: Call) -> bool:
    return keeps_attended(call.out_norm.present, call.softmax, call.inner_residual or call.outer_residual)


def reads_output(call: Call) -> bool:
    """Whether the backward takes the output for `p @ v`."""
    return call.softmax and not _keeps_attended(call)


def saved_shapes(call: Call) -> dict[str, Shape]:
    """`attended` is `p @ v`, and `remainders` are those of its rounding."""
    like_q = Shape.like(call.q)
    shapes = {
        "statistics": (call.softmax, operands.statistics_shape(call, len(SOFTMAX_STATISTICS))),
        "normalised_q": (call.transforms(Q), like_q),
        "attended": (_keeps_attended(call), like_q),
        "remainders": (call.softmax, like_q._replace(dtype=torch.int8)),
    }
    return {name: shape for name, (needed, shape) in shapes.items() if needed}


def _statistics(build: Builder, call: Call, saved: Mapping[str, View]) -> View:
    return saved.get("statistics") or build.allocate(operands.statistics_shape(call, 0))


def _table(x: View, sequences: int, heads: int, rows: int) -> tuple[int, int]:
    """The columns and slots of an Order."""
    return (heads, x.shape[0] // rows + sequences) if x.dim() == 3 else (sequences * heads, -(-x.shape[1] // rows))


def _forward_config(build: Builder, call: Call) -> ForwardConfig:
    by_head = tuple(map(call.differs_by_head, call.parameters))
    return ForwardConfig.of(call.config(), by_head, build.gpu.generation == "sm100")


def add_forward(build: Builder, call: Call, out: View, saved: Mapping[str, View]) -> dict[str, str]:
    """Returns the norms that it gives a pass of their own, and why."""
    config, heads, sms = _forward_config(build, call), out.shape[-2], build.gpu.sms
    group, tiles = heads // call.k.shape[-2], -(-min(call.max_seqlen_q, out.shape[-3]) // config.rows)
    places = [place for place in (K, V) if call.transforms(place)]
    if streaming_grid.normalises_on_load(group * tiles, call.k_rope.present):
        places = []
    call = call.with_inputs(
        {p: rowwise.add_forward(build, call.as_pass(p), build.scratch_like(call.k)) for p in places}
    )
    config = _forward_config(build, call)
    columns, slots = _table(out, call.sequences, heads, config.rows)
    no_rows = (*out.shape[:-3], 0, *out.shape[-2:])
    dtypes = {"normalised_q": out.dtype, "attended": out.dtype, "remainders": torch.int8}
    build.launch(
        FORWARD,
        config,
        **operands.inputs_of(build, call),
        out=build.rows(out),
        **{name: build.rows(saved.get(name) or build.scratch(no_rows, dtype)) for name, dtype in dtypes.items()},
        statistics=_statistics(build, call, saved),
        tile_counter=build.scratch((1,), torch.int32, zeroed=True),
        settings=operands.settings_of(build, call),
        order=streaming_grid.order(columns, slots, group, sms),
        ctas=min(columns * slots, sms),
    )
    return {f"{PLACES[place]}_norm": _ONE_PASS_IS_FASTER for place in places}


def add_backward(
    build: Builder, call: Call, upstream: View, out: View | None, saved: Mapping[str, View], gradients: Gradients
) -> None:
    queries, dq_accum = saved.get("normalised_q", call.q), build.scratch(call.q.shape, torch.float32)
    dout = build.scratch_like(upstream) if call.out_norm.present else None
    delta = build.allocate(operands.statistics_shape(call, int(call.softmax)))

    rows = call.as_pass(OUT, upstream)
    settings = rowwise.settings_of(build, rows)
    partials = rowwise.partials_of(build, rows, settings)
    build.launch(
        PREPROCESS,
        PreprocessConfig(rowwise.config_of(rows, call.inner_residual), call.softmax),
        upstream=build.rows(upstream),
        attended=build.rows(out if reads_output(call) else saved.get("attended")),
        remainders=build.rows(saved.get("remainders")),
        normalised_q=build.rows(queries) if call.out_norm.present and call.inner_residual else None,
        dout=build.rows(dout),
        dq_accum=build.rows(dq_accum),
        delta=delta,
        sums=partials,
        settings=settings,
    )
    rowwise.add_reduction(build, partials, gradients.of_norms(OUT))

    if call.k.numel() == 0:
        build.zero(gradients.of_norms(K, V))
    else:
        keys_only = call.without(OUT).with_inputs({Q: queries})
        _add_main(build, keys_only, dout or upstream, dq_accum, _statistics(build, call, saved), delta, gradients)
    rowwise.add_backward(
        build, call.as_pass(Q), dq_accum, gradients.of_pass(Q), upstream if call.outer_residual else None
    )


def _add_main(
    build: Builder, call: Call, dout: View, dq_accum: View, statistics: View, delta: View, gradients: Gradients
) -> None:
    """Adds to `dq_accum`, and writes the gradients of k, v and their norms' parameters."""
    q, k, sms = call.q, call.k, build.gpu.sms
    config = BackwardConfig.of(call.config(), call.masked, build.gpu.generation == "sm100")
    (heads, head_dim), key_heads = q.shape[-2:], k.shape[-2]
    columns, slots = _table(k, call.sequences, key_heads, config.keys)
    parts = heads // streaming_grid.heads_per_cta(heads // key_heads, columns * slots, sms)
    columns = columns // key_heads * parts
    dk, dv = (operands.key_partials(build, call, x, 1, parts) for x in (gradients.k, gradients.v))
    parameters = len(call.k_norm.parameters + call.v_norm.parameters)
    # A packed batch has empty slots, whose CTAs write nothing.
    partials = build.scratch((parameters, columns // parts * slots, parts, head_dim), torch.float32, zeroed=call.packed)
    in_order = call.deterministic or build.deterministic
    semaphores = (heads, rowwise.count_tokens(q) // config.rows + call.sequences) if in_order else (0, 0)
    if in_order and call.packed:
        call = call._replace(
            cu_seqlens_q=_rising(build, call.cu_seqlens_q), cu_seqlens_k=_rising(build, call.cu_seqlens_k)
        )
    even = not call.masked and not call.packed
    splittable = q.shape[-3] // config.rows if even and not config.blackwell else 0
    splitting = streaming_grid.split_last_wave(columns * slots, splittable, sms)
    split_blocks = columns * slots - splitting.whole
    build.launch(
        BACKWARD,
        config,
        **operands.inputs_of(build, call),
        dout=build.rows(dout),
        dq_accum=build.rows(dq_accum),
        dk=build.rows(dk),
        dv=build.rows(dv),
        statistics=statistics,
        delta=delta,
        parameter_sums=partials,
        handed_over=build.scratch((split_blocks * (splitting.splits - 1), 2 * config.keys * head_dim), torch.float32),
        semaphores=build.scratch(semaphores, torch.int32, zeroed=True),
        handovers=build.scratch((split_blocks, 1), torch.int32, zeroed=True),
        settings=operands.settings_of(build, call),
        order=streaming_grid.backward_order(columns, slots, sms, even=even),
        splitting=splitting,
    )
    operands.add_key_sum(build, dk, 1, gradients.k)
    operands.add_key_sum(build, dv, 1, gradients.v)
    rowwise.add_reduction(build, partials, gradients.of_norms(K, V))


def _rising(build: Builder, boundaries: View) -> View:
    """CTAs that wait for each other would hang if falling boundaries hid the one before them."""
    rising = build.scratch_like(boundaries)
    build.call(lambda x, result: result.copy_(x.cummax(0).values), boundaries, rising)
    return rising
