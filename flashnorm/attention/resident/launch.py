"""From an operator's arguments to kernel launches."""

import functools

import torch
from torch import Tensor

from flashnorm.attention.call import Call, Outline, sum_key_parts, tokens
from flashnorm.attention.features import OUT, K, Q, V
from flashnorm.attention.resident import grid
from flashnorm.attention.resident.variant import (
    BACKWARD_ROWS,
    BACKWARD_WARPS,
    FORWARD_ROWS,
    MAX_CLUSTER,
    Variant,
    statistic_names,
)
from flashnorm.rowwise.launch import sum_parameter_gradients
from flashnorm.runtime import cache, gpu

FORWARD = "flashnorm.attention.resident.forward_{}:ResidentForward"
BACKWARD = "flashnorm.attention.resident.backward_{}:ResidentBackward"
SAVED = ("statistics",)


@functools.cache
def variant_of(outline: Outline) -> Variant:
    features, heads = outline.features(), outline.heads_and_size[0]
    spanning = {place for place, norm in enumerate(features.norms) if norm is not None and norm.across_heads}
    cluster = heads if spanning else 1
    assert cluster <= MAX_CLUSTER and spanning.isdisjoint((K, V))
    # A CTA that takes a whole group loads K and V once and sums dK and dV in registers. It stages only one head's
    # parameters, though, and a cluster needs all heads at the same time.
    by_head = outline.differs_by_head()
    heads_alike = cluster == 1 and not any(by_head[2 * Q : 2 * Q + 2] + by_head[2 * OUT : 2 * OUT + 2])
    group = heads // outline.key_heads
    return Variant(**vars(features), group=group, heads_per_cta=group if heads_alike else 1, cluster=cluster)


def allocate(call: Call, for_backward: bool) -> tuple[Tensor, Tensor]:
    count = len(statistic_names(tuple(call.norms), call.activation)) if for_backward else 0
    return gpu.empty_like(call.q), call.allocate_statistics(count)


def to_save(call: Call, out: Tensor, statistics: Tensor) -> tuple[Tensor]:
    return (statistics,)


def _coarse(count: int) -> int:
    """Rounds up to four significant bits, so that jagged batches of about the same size share a plan."""
    shift = max(count.bit_length() - 4, 0)
    return -(-count >> shift) << shift


def forward(call: Call, out: Tensor, statistics: Tensor) -> None:
    if out.numel() == 0:
        return
    variant, device = variant_of(call.outline()), out.get_device()
    columns = out.shape[-2] // variant.heads_per_cta
    tiles = _coarse(tokens(out) // FORWARD_ROWS + call.sequences) * variant.heads_per_cta
    shares = grid.forward_shares(columns, gpu.concurrent_ctas(device, variant.cluster), tiles)
    cache.launch(FORWARD, variant, device, *call.inputs(), out, statistics, call.settings(), shares)


def backward(call: Call, upstream: Tensor, statistics: Tensor) -> list[Tensor]:
    """The gradients of q, k, v and every parameter that is there."""
    q, k = call.q, call.k
    if q.numel() == 0 or call.sequences == 0:
        return call.zero_gradients()
    variant, device, head_dim = variant_of(call.outline()), q.get_device(), q.shape[-1]
    columns = q.shape[-2] // variant.heads_per_cta
    shares, splits = grid.backward_shares_and_splits(
        columns,
        gpu.concurrent_ctas(device, variant.cluster),
        _coarse(call.sequences) if variant.packed else call.sequences,
        _coarse(-(-tokens(q) // (call.sequences * BACKWARD_ROWS))) * variant.heads_per_cta,
        _coarse(-(-min(call.max_seqlen_q, q.shape[-3]) // BACKWARD_ROWS)) * variant.heads_per_cta,
        # The parts of dK and dV stay within twice q's size, which is what flash attention needs for dQ.
        _coarse(tokens(q) * variant.heads_per_cta // max(tokens(k), 1)),
    )
    inputs = call.inputs()
    batch = 1 if variant.packed else q.shape[0]
    dq = gpu.empty_like(q)
    dk, dv = (k.new_empty((splits * batch, inputs[1].shape[-3], columns, head_dim)) for _ in range(2))
    parameters = [x for x in call.parameters if x is not None]
    sums = q.new_empty((shares * splits * BACKWARD_WARPS, columns, len(parameters), head_dim), dtype=torch.float32)
    tensors = (*inputs, gpu.aligned_rows(upstream), dq, dk, dv, statistics.contiguous(), sums)
    cache.launch(BACKWARD, variant, device, *tensors, call.settings(), shares, splits)
    dk, dv = sum_key_parts(dk, splits, k), sum_key_parts(dv, splits, k)
    return [dq, dk, dv, *sum_parameter_gradients(sums.permute(2, 0, 1, 3), parameters)]
