"""Plans the launches of the kernels that extend flash-attn-4's, on Blackwell.

It saves what the streaming kernels save, with the whole LSE as the first of the two statistics.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from flashnorm.attention import families, flash_attn_4, operands, streaming_plan
from flashnorm.attention.call import BackwardCall, Call, Gradients
from flashnorm.attention.kernels.config import OUT, K, Q, V
from flashnorm.attention.kernels.extended.config import (
    TILE_ROWS,
    TOKENS_TOGETHER,
    Accumulator,
    Attention,
    FinishConfig,
    ForwardConfig,
    Side,
)
from flashnorm.attention.streaming_plan import HEADS_ON_CHIP, reads_output, saved_shapes
from flashnorm.rowwise import plan as rowwise
from flashnorm.rowwise.kernels.config import Settings
from flashnorm.runtime.program import Builder
from flashnorm.runtime.views import Aligned, View

__all__ = ["HEADS_ON_CHIP", "NAME", "add_backward", "add_forward", "reads_output", "saved_shapes"]

NAME = families.EXTENDED
FORWARD = "flashnorm.attention.kernels.extended.forward:ExtendedForward"
BACKWARD = "flashnorm.attention.kernels.extended.backward:ExtendedBackward"
BOUNDARIES = "flashnorm.attention.kernels.extended.boundaries:CheckBoundaries"
PAD = "flashnorm.attention.kernels.extended.accumulators:PadStatistics"
FINISH = "flashnorm.attention.kernels.extended.accumulators:FinishGradient"

_MOST_SEQUENCES_TO_SCAN = 256  # as in flash-attn's own interface
_TENSOR_MAP_WORDS, _BACKWARD_TENSOR_MAPS = 16, 7
_QUERY_SIDE, _KEY_SIDE = range(2)


def _add_checked(
    build: Builder, call: Call, side: int, results: list[View], tiling: tuple[int, int]
) -> tuple[Call, tuple[Side, Side]]:
    """The call with safe boundaries. `results` are on that `side`, and get 0 where flash-attn will write nothing."""
    given = Side(call.cu_seqlens_q, call.seqused_q), Side(call.cu_seqlens_k, call.seqused_k)
    if not call.packed:
        return call, given
    if given[side].seqused is not None:
        build.zero(results)
        results = []
    safe = [Side(*[x and build.scratch_like(x) for x in one]) for one in given]
    if call.sequences > _MOST_SEQUENCES_TO_SCAN:
        safe[side] = safe[side]._replace(cu_tiles=build.scratch_like(call.cu_seqlens_q))
    build.launch(
        BOUNDARIES,
        side,
        given=[Side(*map(build.vector, one)) for one in given],
        safe=safe,
        rows=(call.q.shape[0], call.k.shape[0]),
        tiling=tiling,
        results=[build.rows(x) for x in results],
        heads=results[0].shape[-2] if results else 1,
    )
    queries, keys = safe
    call = call._replace(cu_seqlens_q=queries.cu_seqlens, seqused_q=queries.seqused)
    return call._replace(cu_seqlens_k=keys.cu_seqlens, seqused_k=keys.seqused), (queries, keys)


def _norm_settings(build: Builder, call: Call, place: int) -> Settings:
    norm = call.norms[place]
    weight, bias = (build.rows(build.vector(x)) for x in (norm.weight, norm.bias))
    tables = rowwise.tables_of(build, call.rope(place))
    return Settings(None, None, weight, bias, tables, norm.eps, norm.weight_offset, token_stride=None, statistics=None)


def _lse_in(statistics: View, call: Call) -> View:
    """As the call's own result is shaped."""
    return statistics.unbind()[0].view(*call.q.shape[:-3], call.q.shape[-2], call.q.shape[-3])


def add_forward(build: Builder, call: Call, out: View, lse: View | None, saved: Mapping[str, View]) -> dict[str, str]:
    """Returns the norms that it gives a pass of their own, and why."""
    unfused = streaming_plan.key_pass_reasons(call)
    call = streaming_plan.with_keys_normalised(build, call)
    if call.k.shape[-3] == 0 and not call.packed:  # its stand-in has one row
        call = call._replace(seqused_k=build.scratch((call.sequences,), torch.int32, zeroed=True))
    saved_lse = _lse_in(saved["statistics"], call) if saved else None
    attention = flash_attn_4.forward(call, build.gpu, has_lse=(lse or saved_lse) is not None)
    tuning, heads = attention.tuning, call.q.shape[-2]
    heads_in_rows = attention.group if tuning.pack_gqa else 1
    tile_rows = TILE_ROWS * tuning.q_stage * (1 + tuning.use_2cta_instrs)
    call, sides = _add_checked(build, call, _QUERY_SIDE, [out], (heads_in_rows, tile_rows))
    if call.packed:
        operands.add_blank_lse(build, lse)

    normalised_q = saved.get("normalised_q")
    if call.inner_residual and call.transforms(Q):
        normalised_q = normalised_q or build.scratch_like(call.q)
    residuals = (normalised_q or call.q) if call.inner_residual else None, call.q if call.outer_residual else None
    most_tiles = (rowwise.count_tokens(call.q) * heads_in_rows // TILE_ROWS + 2 * call.sequences + 1) * heads
    map_rows = max(most_tiles // heads_in_rows, build.gpu.sms) + 1
    rows = [rowwise.config_of(call.as_pass(p, x)._replace(cu_seqlens=None), False) for p, x in ((Q, None), (OUT, out))]
    build.launch(
        FORWARD,
        ForwardConfig(attention, *rows),
        **operands.inputs_of(build, call),
        out=build.rows(out),
        lse=lse or saved_lse,
        normalised_q=build.rows(normalised_q),
        out_tensors=[build.rows(x) for x in (*residuals, saved.get("attended"), saved.get("remainders"))],
        q_settings=_norm_settings(build, call, Q),
        out_settings=_norm_settings(build, call, OUT),
        sinks=build.vector(call.sinks),
        scores=flash_attn_4.scores_of(call),
        sides=sides,
        tile_counter=build.scratch((1,), torch.int32, zeroed=True) if tuning.use_dynamic_varlen else None,
        tensor_maps=None if sides[_KEY_SIDE] == Side() else _tensor_maps(build, map_rows),
        ctas=build.gpu.sms,
    )
    if lse and saved_lse:
        build.call(Tensor.copy_, saved_lse, lse)
    return unfused


def _tensor_maps(build: Builder, *sizes: int) -> Aligned | None:
    return build.rows(build.scratch((*sizes, _TENSOR_MAP_WORDS), torch.int64))


def _sink_gradient(lse: Tensor, delta: Tensor, sinks: Tensor, result: Tensor) -> None:
    """A sink is a key whose dP is 0. Outside all sequences the LSE may be anything, and delta is 0."""
    exponent = (sinks.float()[:, None] - lse).nan_to_num_().clamp_(max=0)
    result.copy_(exponent.exp_().mul_(delta).sum((0, 2)).neg_())


def _sums(build: Builder, call: Call, x: View, layout: Accumulator, width: int) -> View:
    """Zeroed, with `width` values for each row of the accumulator."""
    rows = layout.rows(x.shape[-3], call.sequences if call.packed else None)
    sizes = 1 if call.packed else call.sequences, x.shape[-2] // layout.heads_in_rows, rows * width
    return build.scratch(sizes, torch.float32, zeroed=True)


def _as_argument(call: Call, sums: View) -> Aligned:
    """A packed batch has no batch dimension there."""
    return Aligned(sums.unbind()[0] if call.packed else sums, unit=16, fixed_width=False)


def _add_finish(
    build: Builder,
    call: Call,
    place: int,
    sums: View,
    layout: Accumulator,
    gradients: Gradients,
    addends: tuple[View | None, View | None] = (None, None),
) -> None:
    rows = call.as_pass(place)
    settings = rowwise.settings_of(build, rows)
    settings = settings._replace(token_stride=-(-settings.token_stride // TOKENS_TOGETHER) * TOKENS_TOGETHER)
    partials = rowwise.partials_of(build, rows, settings)
    build.launch(
        FINISH,
        FinishConfig(rowwise.config_of(rows, addends[1] is not None), layout),
        x=build.rows(rows.x) if rows.norm.present else None,
        sums=sums,
        scale=1.0 if place == V else call.scores.softmax_scale,
        inner_addend=build.rows(addends[0]),
        outer_addend=build.rows(addends[1]),
        dx=build.rows(gradients.of_pass(place).x),
        partials=partials,
        settings=settings,
    )
    rowwise.add_reduction(build, partials, gradients.of_norms(place))


def _semaphores(build: Builder, call: Call, x: View, layout: Accumulator, count: int) -> View:
    """A packed sequence may be as long as all of them together, since its maximum is unchecked."""
    tiles = layout.rows(x.shape[-3], None) // layout.tile_rows
    return build.scratch((call.sequences, x.shape[-2] // layout.heads_in_rows, tiles, count), torch.int32, zeroed=True)


def _written_width(attention: Attention, call: Call, place: int) -> int:
    """Where no query sees a tile of keys, flash-attn writes zeros to whole rows of its tile, past the head's end."""
    size: int = call.input(place).shape[-1]
    step: int = attention.tuning.hdim_multiple_of if call.packed or attention.local else 1
    return -(-size // step) * step


def _layouts(attention: Attention) -> dict[int, Accumulator]:
    """By place, for the gradients that flash-attn leaves in accumulators. Any other, it rounds and writes itself."""
    tuning, (query_order, key_order) = attention.tuning, flash_attn_4.accumulator_orders(attention.tuning)
    step = tuning.hdim_multiple_of
    width, value_width = (-(-size // step) * step for size in (attention.head_dim, attention.value_dim))
    layouts = {Q: Accumulator(query_order, tuning.tile_m, width, tuning.pack_factor, tuning.tile_m)}
    if attention.group > tuning.pack_factor and not tuning.head_loop:
        layouts[K] = Accumulator(key_order, tuning.tile_n, width, 1, tuning.tile_n * tuning.cluster_size)
        layouts[V] = layouts[K]._replace(width=value_width)
    return layouts


def add_backward(build: Builder, backward: BackwardCall, saved: Mapping[str, View], gradients: Gradients) -> None:
    call, in_order = backward.forward, backward.forward.deterministic or build.deterministic
    attention = flash_attn_4.backward(call, build.gpu, in_order)
    tuning, layouts = attention.tuning, _layouts(attention)
    widths = {p: _written_width(attention, call, p) for p in (K, V) if p not in layouts}
    final = [p for p, width in widths.items() if width == call.input(p).shape[-1] and not call.transforms(p)]
    direct = {p: gradients.of_pass(p).x for p in final}
    key_tile_rows = tuning.tile_n * tuning.cluster_size
    call, sides = _add_checked(build, call, _KEY_SIDE, [x for x in direct.values() if x.numel()], (1, key_tile_rows))

    saved = {name: x for name, x in saved.items() if name not in streaming_plan.LEVELS[1:]}  # its forward has one
    dout, delta = streaming_plan.add_preprocess(build, backward._replace(forward=call), saved, gradients, None)
    statistics = saved["statistics"].unbind()[0], delta.unbind()[0]
    if call.sinks is not None:
        build.call(_sink_gradient, *statistics, call.sinks, gradients.sinks)

    sums = {place: _sums(build, call, call.input(place), layout, layout.width) for place, layout in layouts.items()}
    if call.k.numel() == 0:
        build.zero(gradients.of_norms(K, V))
    else:
        inputs = streaming_plan.with_keys_normalised(build, call.with_inputs({Q: saved.get("normalised_q", call.q)}))
        rounded = {p: direct.get(p) or build.scratch((*call.k.shape[:-1], x), call.k.dtype) for p, x in widths.items()}
        padded = [_sums(build, call, call.q, layouts[Q], width=1) for _ in statistics]
        build.launch(PAD, layouts[Q], plain=statistics, padded=padded, side=sides[_QUERY_SIDE])
        counts = {Q: tuning.cluster_size, K: 2, V: 2}
        most_ctas = (call.k.shape[0] // key_tile_rows + call.sequences) * tuning.cluster_size * call.q.shape[-2]
        build.launch(
            BACKWARD,
            attention,
            inputs=[build.rows(x) for x in (inputs.q, inputs.k, inputs.v, dout)],
            statistics=[_as_argument(call, x) for x in padded],
            gradients=[_as_argument(call, sums[p]) if p in sums else build.rows(rounded[p]) for p in (Q, K, V)],
            semaphores=[
                _semaphores(build, call, call.input(p), layouts[p], count) if in_order and p in layouts else None
                for p, count in counts.items()
            ],
            scores=flash_attn_4.scores_of(call),
            sides=sides,
            tensor_maps=_tensor_maps(build, most_ctas + 1, _BACKWARD_TENSOR_MAPS) if call.packed else None,
        )
        for place in (K, V):
            if place in sums:
                _add_finish(build, call, place, sums[place], layouts[place], gradients)
            elif place not in direct:
                upstream = rounded[place].as_strided(call.input(place).shape, rounded[place].strides)
                rowwise.add_backward(build, call.as_pass(place), upstream, gradients.of_pass(place))
    addends = dout if call.inner_residual else None, backward.upstream if call.outer_residual else None
    _add_finish(build, call, Q, sums[Q], layouts[Q], gradients, addends)
