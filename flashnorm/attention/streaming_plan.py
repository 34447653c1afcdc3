"""Plans the streaming kernels' launches."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from flashnorm.attention import bias, families, operands, streaming_grid
from flashnorm.attention.call import PLACES, BackwardCall, Call, Gradients
from flashnorm.attention.kernels.config import NO_LIMIT, OUT, SOFTMAX_STATISTICS, K, Q, V
from flashnorm.attention.kernels.streaming.config import (
    BackwardConfig,
    CombineConfig,
    ForwardConfig,
    PreprocessConfig,
    keeps_attended,
)
from flashnorm.rowwise import plan as rowwise
from flashnorm.runtime.program import Builder
from flashnorm.runtime.views import Shape, View

NAME = families.STREAMING
HEADS_ON_CHIP = 1
FORWARD = "flashnorm.attention.kernels.streaming.forward_{}:StreamingForward"
PREPROCESS = "flashnorm.attention.kernels.streaming.preprocess:BackwardPreprocess"
COMBINE = "flashnorm.attention.kernels.streaming.combine:CombineSplits"
BACKWARD = "flashnorm.attention.kernels.streaming.backward_{}:StreamingBackward"
LEVELS = ("remainders", "fine_remainders")

_ONE_PASS_IS_FASTER = "one pass over the keys is faster than the same work for each tile of queries"
_KEYS_ARE_SPLIT = "the queries are few, so their keys are split over the GPU"

_Config = TypeVar("_Config", ForwardConfig, BackwardConfig)


def _keeps_attended(call: Call) -> bool:
    return keeps_attended(call.out_norm.present, call.softmax, call.inner_residual or call.outer_residual)


def reads_output(call: Call) -> bool:
    """Whether the backward takes the output for `p @ v`."""
    return call.softmax and not _keeps_attended(call)


def _remainders_shape(sizes: tuple[int, ...]) -> Shape:
    return Shape((*sizes[:-1], -(-sizes[-1] // 32) * 32), torch.int8)


def _levels(call: Call) -> tuple[str, ...]:
    return LEVELS[: 1 + call.has_fp32_scores]


def _remainders(build: Builder, saved: Mapping[str, View]) -> list[Any]:
    return [build.rows(saved[name]) for name in LEVELS if name in saved]


def saved_shapes(call: Call) -> dict[str, Shape]:
    """`attended` is `p @ v`, and `remainders` are those of its rounding."""
    shapes = {
        "statistics": (call.softmax, operands.statistics_shape(call, len(SOFTMAX_STATISTICS))),
        "normalised_q": (call.transforms(Q), call.shape(Q)),
        "attended": (_keeps_attended(call), call.shape(OUT)),
    }
    shapes |= {name: (call.softmax, _remainders_shape(call.shape(OUT).sizes)) for name in _levels(call)}
    return {name: shape for name, (needed, shape) in shapes.items() if needed}


def _table(x: View, sequences: int, heads: int, rows: int) -> tuple[int, int]:
    """The columns and slots of an Order."""
    return (heads, x.shape[0] // rows + sequences) if x.dim() == 3 else (sequences * heads, -(-x.shape[1] // rows))


def _fitted(build: Builder, call: Call, config_of: Callable[..., _Config]) -> _Config:
    """With the smaller tiles of queries, unless the usual ones would be fewer."""
    usual, small = config_of(), config_of(small_tiles=True)
    suffice = _query_tiles(call, small) == _query_tiles(call, usual)
    return small if small.rows < usual.rows and build.by_size("small tiles", suffice) else usual


def _forward_config(build: Builder, call: Call) -> ForwardConfig:
    features, blackwell = call.config(build.gpu.generation), build.gpu.generation == "sm100"
    return _fitted(build, call, functools.partial(ForwardConfig.of, features, call.differs_by_head(), blackwell))


def _backward_config(build: Builder, call: Call) -> BackwardConfig:
    features, blackwell = call.config(build.gpu.generation), build.gpu.generation == "sm100"
    return _fitted(build, call, functools.partial(BackwardConfig.of, features, call.masked, blackwell))


def _query_tiles(call: Call, config: ForwardConfig | BackwardConfig) -> int:
    """Of one head of the longest sequence."""
    tiles: int = -(-min(call.max_seqlen_q, call.q.shape[-3]) // config.rows)
    return tiles


def _key_blocks(call: Call, config: ForwardConfig) -> int:
    """That a tile of queries sees, at most."""
    keys: int = min(call.max_seqlen_k, call.k.shape[-3], call.window_left + config.rows + call.window_right)
    return -(-keys // config.keys)


def _with_group_as_rows(build: Builder, call: Call) -> Call:
    """A lone query sees all keys. So a group's heads can be the rows of one tile, and read their keys once."""
    q, group = call.q, call.q.shape[-2] // call.k.shape[-2]
    sees_all = not call.top_left and call.window_left >= call.k.shape[-3]
    is_long = _key_blocks(call, _forward_config(build, call)) >= streaming_grid.FEWEST_BLOCKS_TO_SPLIT
    if (
        call.packed
        or q.shape[1] > 1
        or group == 1
        or not (sees_all and is_long)
        or call.scores.config().depends_on_place
    ):
        return call
    return call._replace(q=_group_as_rows(q, group), max_seqlen_q=group, window_left=NO_LIMIT, window_right=NO_LIMIT)


def _group_as_rows(x: View, group: int) -> View:
    (batch, _, heads, channels), (batch_stride, _, head_stride, last) = x.shape, x.strides
    return x.as_strided(
        (batch, group, heads // group, channels), (batch_stride, head_stride, group * head_stride, last)
    )


def _splits(build: Builder, call: Call) -> int:
    """Of the keys, or 0 if the kernel finishes its tiles itself."""
    if not call.softmax or call.inner_residual:
        return 0
    core = _with_group_as_rows(build, bare := call.without(Q, OUT))
    config = _forward_config(build, core)
    tiles = min(
        _query_tiles(core, config) * core.sequences, rowwise.count_tokens(core.q) // config.rows + core.sequences
    )
    splits = streaming_grid.key_splits(tiles * core.q.shape[-2], _key_blocks(core, config), build.gpu.sms)
    return splits if build.by_size("split keys", splits > 1) or core is not bare else 0


def _with_keys_prepared(build: Builder, call: Call, unfused: dict[str, str]) -> Call:
    """After the passes that are faster than normalising K and V on load, which it adds to `unfused`."""
    reads = call.q.shape[-2] // call.k.shape[-2] * _query_tiles(call, _forward_config(build, call))
    if build.by_size(("keys on load", call.packed), streaming_grid.normalises_on_load(reads, call.k_rope.present)):
        return call
    unfused |= key_pass_reasons(call)
    return with_keys_normalised(build, call)


def key_pass_reasons(call: Call) -> dict[str, str]:
    return {f"{PLACES[place]}_norm": _ONE_PASS_IS_FASTER for place in (K, V) if call.transforms(place)}


def with_keys_normalised(build: Builder, call: Call) -> Call:
    """After a pass for each of K and V that needs one."""
    places = [place for place in (K, V) if call.transforms(place)]
    return call.with_inputs(
        {p: rowwise.add_forward(build, call.as_pass(p), build.allocate(call.shape(p))) for p in places}
    )


def _launch_forward(
    build: Builder, call: Call, out: View, lse: View | None, saved: Mapping[str, View], splits: int = 0
) -> None:
    # Split keys may get their sinks later, and wait for memory anyway.
    sums_rounded = call.has_fp32_scores or (splits > 0 and call.scores.dropout is None)
    config = replace(_forward_config(build, call), splits_keys=splits > 0, sums_rounded=sums_rounded)
    heads, sms = out.shape[-2], build.gpu.sms
    columns, slots = _table(call.q, call.sequences, heads * max(splits, 1), config.rows)
    no_rows = (*out.shape[:-3], 0, *out.shape[-2:])
    absent = {
        "normalised_q": Shape((*no_rows[:-1], call.q.shape[-1]), out.dtype),
        "attended": Shape(no_rows, out.dtype),
    }
    no_remainders = [build.rows(build.allocate(_remainders_shape(no_rows)))] * len(_levels(call))
    build.launch(
        FORWARD,
        config,
        **operands.inputs_of(build, call),
        out=build.rows(out),
        **{name: build.rows(saved.get(name) or build.allocate(shape)) for name, shape in absent.items()},
        remainders=_remainders(build, saved) or no_remainders,
        statistics=operands.statistics_of(build, call, saved),
        lse=lse,
        sinks=build.vector(call.sinks),
        tile_counter=build.scratch((int(columns * slots > sms),), torch.int32, zeroed=True),
        settings=operands.settings_of(build, call, bias.add_table(build, call, config.rows, config.keys)),
        order=streaming_grid.order(columns, slots, heads // call.k.shape[-2], sms),
        ctas=min(columns * slots, sms),
    )


def _add_partials(
    build: Builder, call: Call, splits: int, levels: tuple[str, ...], unfused: dict[str, str]
) -> tuple[Any, ...]:
    """Returns `p @ v`, its remainders, the statistics and the LSE, with the whole batch once for each split."""
    core = _with_keys_prepared(build, _with_group_as_rows(build, call), unfused)
    sizes = (splits * (1 if call.packed else call.sequences), *call.shape(OUT).sizes[-3:])
    batch, rows, heads, _ = sizes
    rowed = [build.scratch(sizes, call.q.dtype), *[build.allocate(_remainders_shape(sizes)) for _ in levels]]
    scalars = [build.scratch((count, batch, heads, rows), torch.float32) for count in (len(SOFTMAX_STATISTICS), 1)]
    group = heads // core.q.shape[-2]
    out, *remainders = (_group_as_rows(x, group) if group > 1 else x for x in rowed)
    statistics, lse = (x.view(*x.shape[:2], heads // group, rows * group) for x in scalars)
    _launch_forward(build, core, out, lse, dict(zip(levels, remainders, strict=True), statistics=statistics), splits)
    return build.rows(rowed[0]), [*map(build.rows, rowed[1:])], *scalars


def _add_split_forward(
    build: Builder, call: Call, out: View, lse: View | None, saved: Mapping[str, View], splits: int
) -> dict[str, str]:
    """The queries are few, so passes of their own cost little."""
    unfused = {f"{PLACES[place]}_norm": _KEYS_ARE_SPLIT for place in (Q, OUT) if call.transforms(place)}
    queries = call.q
    if call.transforms(Q):
        queries = rowwise.add_forward(build, call.as_pass(Q), saved.get("normalised_q") or build.scratch_like(call.q))
    core = call.without(OUT).with_inputs({Q: queries})._replace(outer_residual=False, sinks=None)
    attended = (saved.get("attended") or build.scratch_like(out)) if _keeps_attended(call) else out
    build.launch(
        COMBINE,
        CombineConfig(out.dtype, out.shape[-1], call.scores.config()),
        partials=_add_partials(build, core, splits, _levels(call), unfused),
        results=(build.rows(attended), _remainders(build, saved), operands.statistics_of(build, call, saved), lse),
        sinks=build.vector(call.sinks),
        settings=operands.settings_of(build, core.without(K, V)),
    )
    if attended is not out:
        last = call.as_pass(OUT, attended)._replace(residual=call.q if call.outer_residual else None)
        rowwise.add_forward(build, last, out)
    return unfused


def add_forward(build: Builder, call: Call, out: View, lse: View | None, saved: Mapping[str, View]) -> dict[str, str]:
    """Returns the norms that it gives a pass of their own, and why."""
    lse, unfused = operands.as_statistic(build, call, lse), dict[str, str]()
    if splits := _splits(build, call):
        return _add_split_forward(build, call, out, lse, saved, splits)
    if call.seqused_q is not None:  # the kernel writes only the rows before and after all sequences
        build.zero([out, saved.get("statistics")])
        operands.add_blank_lse(build, lse)
    _launch_forward(build, _with_keys_prepared(build, call, unfused), out, lse, saved)
    return unfused


def _sink_gradient(rate: float, statistics: Tensor, delta: Tensor, sinks: Tensor, result: Tensor) -> None:
    """A sink is a key whose dP is 0. Its weight is at most 1, also in rows outside every sequence."""
    row_max, log_sum = statistics
    exponent = (sinks.float()[:, None] * math.log2(math.e) - row_max * rate - log_sum).clamp_(max=0)
    result.copy_(exponent.exp2_().mul_(delta[0]).sum((0, 2)).neg_())


def add_preprocess(
    build: Builder, backward: BackwardCall, saved: Mapping[str, View], gradients: Gradients, dq_accum: View | None
) -> tuple[View, View]:
    """Returns the gradient of `p @ v`, and delta."""
    call, upstream = backward.forward, backward.upstream
    dout = build.scratch_like(upstream) if call.out_norm.present else None
    delta = build.allocate(operands.statistics_shape(call, int(call.softmax)))
    rows = call.as_pass(OUT, upstream)
    settings = rowwise.settings_of(build, rows)
    partials = rowwise.partials_of(build, rows, settings)
    normalised_q = saved.get("normalised_q", call.q) if call.out_norm.present and call.inner_residual else None
    build.launch(
        PREPROCESS,
        PreprocessConfig(rowwise.config_of(rows, call.inner_residual), call.softmax),
        upstream=build.rows(upstream),
        attended=build.rows(backward.out if reads_output(call) else saved.get("attended")),
        remainders=_remainders(build, saved),
        normalised_q=build.rows(normalised_q),
        dout=build.rows(dout),
        dq_accum=build.rows(dq_accum),
        dlse=operands.as_statistic(build, call, backward.dlse),
        delta=delta,
        sums=partials,
        settings=settings,
    )
    rowwise.add_reduction(build, partials, gradients.of_norms(OUT))
    return dout or upstream, delta


class Prepared(NamedTuple):
    """What an earlier kernel has done in the first pass's place."""

    delta: View
    dq_accum: View | None  # zeros


def add_backward(
    build: Builder,
    backward: BackwardCall,
    saved: Mapping[str, View],
    gradients: Gradients,
    prepared: Prepared | None = None,
) -> None:
    call, upstream, dout = backward.forward, backward.upstream, backward.upstream
    delta, zeros = prepared or (None, None)
    queries, dq_accum = saved.get("normalised_q", call.q), zeros or build.scratch(call.q.shape, torch.float32)
    statistics, alike = operands.statistics_of(build, call, saved), upstream.shape == call.q.shape
    if zeros is None and (delta is not None or not alike):
        build.zero([dq_accum])
    if delta is None:
        dout, delta = add_preprocess(build, backward, saved, gradients, dq_accum if alike else None)
    if call.sinks is not None:
        factor = 1.0 if call.scores.config().is_biased else call.scores.softcap or call.scores.softmax_scale
        rate = abs(factor) * math.log2(math.e)
        build.call(functools.partial(_sink_gradient, rate), statistics, delta, call.sinks, gradients.sinks)

    if call.k.numel() == 0:
        build.zero([*gradients.of_norms(K, V), gradients.bias])
    else:
        keys_only = call.without(OUT).with_inputs({Q: queries})
        _add_main(build, keys_only, dout, dq_accum, statistics, delta, gradients)
        if gradients.bias is not None:
            bias.add_gradient(build, with_keys_normalised(build, keys_only), dout, statistics, delta, gradients.bias)
    rowwise.add_backward(
        build, call.as_pass(Q), dq_accum, gradients.of_pass(Q), upstream if call.outer_residual else None
    )


def _add_main(
    build: Builder, call: Call, dout: View, dq_accum: View, statistics: View, delta: View, gradients: Gradients
) -> None:
    """Adds to `dq_accum`, and writes the gradients of k, v and their norms' parameters."""
    q, k, sms = call.q, call.k, build.gpu.sms
    config = _backward_config(build, call)
    heads, key_heads, head_dim = q.shape[-2], k.shape[-2], config.head_dim
    columns, slots = _table(k, call.sequences, key_heads, config.keys)
    even, tiles = not call.masked and not call.packed, _query_tiles(call, config)
    splittable = q.shape[-3] // config.rows if even and not config.blackwell else 0
    together = streaming_grid.heads_per_cta(heads // key_heads, columns * slots, tiles, splittable, sms, even=even)
    parts = heads // together
    columns = columns // key_heads * parts
    dk, dv = (operands.key_partials(build, call, x, 1, parts) for x in (gradients.k, gradients.v))
    if call.seqused_k is not None:
        build.zero([dk, dv])
    parameters = len(call.k_norm.parameters + call.v_norm.parameters)
    # A packed batch has empty slots, whose CTAs write nothing.
    partials = build.scratch((parameters, columns // parts * slots, parts, head_dim), torch.float32, zeroed=call.packed)
    in_order = call.deterministic or build.deterministic
    semaphores = (heads, rowwise.count_tokens(q) // config.rows + call.sequences) if in_order else (0, 0)
    if in_order and call.packed:
        call = call._replace(
            cu_seqlens_q=_rising(build, call.cu_seqlens_q), cu_seqlens_k=_rising(build, call.cu_seqlens_k)
        )
    by_queries = bias.add_table(build, call, config.rows, config.keys, heads_together=together) if in_order else None
    table = bias.add_table(build, call, config.keys, config.rows, transposed=True, heads_together=together)
    splitting = streaming_grid.split_last_wave(columns * slots, together, splittable, sms)
    split_blocks = columns * slots - splitting.whole
    works = splitting.whole + split_blocks * splitting.splits
    ctas = min(works, sms)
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
        tickets=build.scratch((int(in_order or split_blocks > 0 or works > ctas),), torch.int32, zeroed=True),
        visitors=table and (by_queries or table).shown,
        settings=operands.settings_of(build, call, table),
        order=streaming_grid.backward_order(columns, slots, sms, even=even),
        splitting=splitting,
        ctas=ctas,
    )
    operands.add_key_sums(build, (dk, dv), gradients)
    done = 0
    for places in [(K, V)] if k.shape == call.v.shape else [(K,), (V,)]:
        count = sum(len(call.norms[place].parameters) for place in places)
        own = (count, *partials.shape[1:3], call.shape(places[0]).sizes[-1])
        rowwise.add_reduction(build, partials.as_strided(own, partials.strides, done), gradients.of_norms(*places))
        done += count * partials.strides[0]


def _rising(build: Builder, boundaries: View) -> View:
    """CTAs that wait for each other would hang if falling boundaries hid the one before them."""
    rising = build.scratch_like(boundaries)
    build.call(lambda x, result: result.copy_(x.cummax(0).values), boundaries, rising)
    return rising
