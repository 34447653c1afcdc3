"""From an operator's arguments to kernel launches."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from flashnorm.attention.call import Call, Outline, sum_key_parts, tokens
from flashnorm.attention.features import NO_LIMIT, OUT, SOFTMAX_STATISTICS, K, Q, V
from flashnorm.attention.streaming import plan
from flashnorm.attention.streaming.variant import BackwardVariant, ForwardVariant, PrepareVariant, keeps_attended
from flashnorm.rowwise import launch as rowwise
from flashnorm.runtime import cache, gpu

FORWARD = "flashnorm.attention.streaming.forward_{}:StreamingForward"
PREPARE = "flashnorm.attention.streaming.prepare_kernel:PrepareBackward"
BACKWARD = "flashnorm.attention.streaming.backward_{}:StreamingBackward"


class Saved(NamedTuple):
    """What the forward leaves for the backward. Each is empty where it is not needed."""

    statistics: Tensor
    normalised_q: Tensor
    attended: Tensor  # p @ v
    remainders: Tensor  # of its rounding


SAVED = Saved._fields


@functools.cache
def forward_variant(outline: Outline, blackwell: bool) -> ForwardVariant:
    return ForwardVariant.of(outline.features(), outline.differs_by_head(), blackwell)


@functools.cache
def backward_variant(outline: Outline, masked: bool, blackwell: bool) -> BackwardVariant:
    return BackwardVariant.of(outline.features(), masked, blackwell)


def _transforms(call: Call, place: int) -> bool:
    return bool(call.norms[place]) or (place in (Q, K) and (call.q_cos, call.k_cos)[place] is not None)


def _keeps_attended(call: Call) -> bool:
    residual = call.inner_residual or call.outer_residual
    return keeps_attended(bool(call.norms[OUT]), call.activation == "softmax", residual)


def _as_pass(call: Call, place: int, x: Tensor) -> rowwise.Call:
    """The norm and rotation at one place."""
    cu_seqlens = call.cu_seqlens_q if place in (Q, OUT) else call.cu_seqlens_k
    weight, bias = call.parameters[2 * place : 2 * place + 2]
    cos, sin = {Q: (call.q_cos, call.q_sin), K: (call.k_cos, call.k_sin)}.get(place, (None, None))
    codes = call.norms[place], 0 if cos is None else call.ropes[place]
    return rowwise.Call(x, cu_seqlens, weight, bias, cos, sin, *codes, call.eps[place], call.weight_offsets[place])


def allocate(call: Call, for_backward: bool) -> tuple[Tensor, ...]:
    q, softmax = call.q, call.activation == "softmax"
    statistics = call.allocate_statistics(len(SOFTMAX_STATISTICS) if for_backward and softmax else 0)
    wanted = ((_transforms(call, Q), q.dtype), (_keeps_attended(call), q.dtype), (softmax, torch.int8))
    nothing = (*q.shape[:-3], 0, *q.shape[-2:])
    kept = [q.new_empty(q.shape if for_backward and needed else nothing, dtype=dtype) for needed, dtype in wanted]
    return gpu.empty_like(q), statistics, *kept


def to_save(call: Call, out: Tensor, *results: Tensor) -> Saved:
    saved = Saved(*results)
    return saved._replace(attended=out) if call.activation == "softmax" and not _keeps_attended(call) else saved


def _with_keys_prepared(call: Call) -> Call:
    k, v = (rowwise.forward(_as_pass(call, p, x)) if _transforms(call, p) else x for p, x in ((K, call.k), (V, call.v)))
    return call.without(K, V)._replace(k=k, v=v)


def _table(x: Tensor, sequences: int, heads: int, rows: int) -> tuple[int, int]:
    """The columns and slots of schedule.Order."""
    return (heads, x.shape[0] // rows + sequences) if x.dim() == 3 else (sequences * heads, -(-x.shape[1] // rows))


def forward(call: Call, out: Tensor, statistics: Tensor, *kept: Tensor) -> None:
    if out.numel() == 0 or call.sequences == 0:
        for result in (out, statistics, *kept):
            result.zero_()
        return
    device, heads = out.get_device(), out.shape[-2]
    variant = forward_variant(call.outline(), blackwell := gpu.is_blackwell(device))
    group, multiprocessors = heads // call.k.shape[-2], gpu.multiprocessors(device)
    tiles = -(-min(call.max_seqlen_q, out.shape[-3]) // variant.rows)
    if variant.keys_on_load and not plan.normalises_on_load(group * tiles, call.k_cos is not None):
        call = _with_keys_prepared(call)
        variant = forward_variant(call.outline(), blackwell)
    columns, slots = _table(out, call.sequences, heads, variant.rows)
    order, tickets = plan.order(columns, slots, group, multiprocessors), out.new_zeros(1, dtype=torch.int32)
    rows, ctas = (*call.inputs(), out, *kept), min(columns * slots, multiprocessors)
    cache.launch(FORWARD, variant, device, rows, statistics, tickets, call.settings(), order, ctas)


def backward(call: Call, upstream: Tensor, *results: Tensor) -> list[Tensor]:
    """The gradients of q, k, v and every parameter that is there."""
    if call.q.numel() == 0 or call.sequences == 0:
        return call.zero_gradients()
    upstream, saved = gpu.aligned_rows(upstream), Saved(*results)
    queries = gpu.aligned_rows(saved.normalised_q if _transforms(call, Q) else call.q)
    dq_sums = queries.new_empty(queries.shape, dtype=torch.float32)
    out_gradients, *ready = _prepare(call, upstream, queries, saved, dq_sums)
    dk, dv, *key_gradients = _differentiate_keys(call, queries, saved.statistics, dq_sums, *ready)
    del ready  # before dq is allocated
    dq, *q_gradients = rowwise.backward(_as_pass(call, Q, call.q), dq_sums, upstream if call.outer_residual else None)
    return [dq, dk, dv, *q_gradients, *key_gradients, *out_gradients]


def _prepare(
    call: Call, upstream: Tensor, queries: Tensor, saved: Saved, dq_sums: Tensor
) -> tuple[list[Tensor], Tensor, Tensor]:
    """Starts `dq_sums`. Returns the gradients of the output norm's parameters, dO, and softmax's delta."""
    normed, softmax = bool(call.norms[OUT]), call.activation == "softmax"
    rows = _as_pass(call, OUT, upstream)
    variant = PrepareVariant(rows.variant(call.inner_residual), softmax)
    slots = rows.slots(variant.rows)
    gradient = gpu.empty_like(upstream) if normed else None
    delta, sums = call.allocate_statistics(int(softmax)), rows.allocate_sums(slots)
    inputs = (
        gpu.aligned_rows(saved.attended) if normed or softmax else None,
        saved.remainders.contiguous() if softmax else None,
        queries if normed and call.inner_residual else None,
    )
    tensors = (upstream, *inputs, gradient, dq_sums)
    cache.launch(PREPARE, variant, upstream.get_device(), tensors, delta, sums, rows.settings(slots))
    return rowwise.sum_parameter_gradients(sums, rows.parameters), upstream if gradient is None else gradient, delta


def _differentiate_keys(
    call: Call, queries: Tensor, statistics: Tensor, dq_sums: Tensor, gradient: Tensor, delta: Tensor
) -> list[Tensor]:
    """Adds to `dq_sums`. Returns the gradients of k, v and their norms' parameters."""
    k, parameters = call.k, [x for x in call.parameters[2 * K : 2 * OUT] if x is not None]
    if k.numel() == 0:
        return [x.new_zeros(x.shape) for x in (k, call.v, *parameters)]
    masked = min(call.window_left, call.window_right) < NO_LIMIT
    variant = backward_variant(call.outline(), masked, gpu.is_blackwell(k.get_device()))
    device, (heads, head_dim), key_heads = k.get_device(), queries.shape[-2:], k.shape[-2]
    multiprocessors = gpu.multiprocessors(device)
    columns, slots = _table(k, call.sequences, key_heads, variant.keys)
    heads_per_cta = plan.heads_per_cta(heads // key_heads, min(columns * slots, 4096), multiprocessors)
    parts = heads // heads_per_cta
    columns = columns // key_heads * parts
    dk, dv = (k.new_empty((k.shape[0] if k.dim() == 4 else 1, k.shape[-3], parts, head_dim)) for _ in range(2))
    # A packed batch has empty slots, whose CTAs write nothing.
    sums = (k.new_zeros if variant.packed and parameters else k.new_empty)(
        (len(parameters), columns // parts * slots, parts, head_dim), dtype=torch.float32
    )
    in_order = call.deterministic or torch.are_deterministic_algorithms_enabled()
    if in_order:
        turns = k.new_zeros((heads, tokens(queries) // variant.rows + call.sequences), dtype=torch.int32)
        call = _with_rising_boundaries(call)
    else:
        turns = k.new_empty((0, 0), dtype=torch.int32)
    bare = call.without(Q, OUT)._replace(q=queries)
    even = not masked and not variant.packed
    order = plan.backward_order(columns, slots, multiprocessors, even=even)
    splittable = queries.shape[-3] // variant.rows if even and not variant.blackwell else 0
    whole, pieces = plan.split_last_wave(columns * slots, splittable, multiprocessors)
    split = columns * slots - whole
    handed_over = k.new_empty((split * (pieces - 1), 2 * variant.keys * head_dim), dtype=torch.float32)
    counters = turns, (k.new_zeros if split else k.new_empty)((split, 1), dtype=torch.int32)
    rows = (*bare.inputs(), gradient, dq_sums, dk, dv)
    tensors = rows, (statistics.contiguous(), delta, sums), handed_over, counters
    cache.launch(BACKWARD, variant, device, *tensors, bare.settings(), order, (whole, pieces))
    return [sum_key_parts(dk, 1, k), sum_key_parts(dv, 1, k), *rowwise.sum_parameter_gradients(sums, parameters)]


def _with_rising_boundaries(call: Call) -> Call:
    """CTAs that wait their turn would hang if falling boundaries hid the one before them."""
    if call.cu_seqlens_q is None or call.cu_seqlens_k is None:
        return call
    return call._replace(
        cu_seqlens_q=call.cu_seqlens_q.cummax(0).values, cu_seqlens_k=call.cu_seqlens_k.cummax(0).values
    )
