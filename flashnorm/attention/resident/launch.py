"""From an operator's arguments to kernel launches."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from flashnorm.attention.resident import grid
from flashnorm.attention.resident.variant import (
    BACKWARD_ROWS,
    BACKWARD_WARPS,
    FORWARD_ROWS,
    MAX_CLUSTER,
    MAX_KEYS,
    OUT,
    K,
    NormCode,
    Q,
    V,
    Variant,
)
from flashnorm.rowwise.launch import sum_parameter_gradients
from flashnorm.runtime import cache, gpu
from flashnorm.spec import NormVariant

FORWARD = "flashnorm.attention.resident.forward_sm90:ResidentForward"
BACKWARD = "flashnorm.attention.resident.backward_sm90:ResidentBackward"


class Call(NamedTuple):
    """The lists have an entry for each place of a norm."""

    q: Tensor
    k: Tensor
    v: Tensor
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    q_weight: Tensor | None
    q_bias: Tensor | None
    k_weight: Tensor | None
    k_bias: Tensor | None
    v_weight: Tensor | None
    v_bias: Tensor | None
    out_weight: Tensor | None
    out_bias: Tensor | None
    norms: list[int]
    eps: list[float]
    weight_offsets: list[float]
    activation: str
    scale: float
    softcap: float
    window_left: int
    window_right: int
    inner_residual: bool
    outer_residual: bool
    max_seqlen_q: int

    @property
    def parameters(self) -> tuple[Tensor | None, ...]:
        return self[5:13]

    @property
    def differentiable(self) -> tuple[Tensor | None, ...]:
        return self[:3] + self.parameters

    @property
    def sequences(self) -> int:
        return self.q.shape[0] if self.cu_seqlens_q is None else self.cu_seqlens_q.shape[0] - 1


def variant_of(call: Call) -> Variant:
    parameters = tuple([None if x is None else (x.dtype, x.numel()) for x in call.parameters])
    switches = (call.activation, call.softcap > 0, call.inner_residual, call.outer_residual)
    q = call.q
    return _variant(q.dtype, q.shape[-2:], call.k.shape[-2], q.dim() == 3, tuple(call.norms), parameters, switches)


@functools.cache
def _variant(
    dtype: torch.dtype,
    heads_and_size: tuple[int, int],
    key_heads: int,
    packed: bool,
    codes: tuple[int, ...],
    parameters: tuple[tuple[torch.dtype, int] | None, ...],
    switches: tuple[str, bool, bool, bool],
) -> Variant:
    heads, head_dim = heads_and_size
    norms: list[NormVariant | None] = []
    for place, code in enumerate(codes):
        spanned = (heads if place in (Q, OUT) else key_heads) if code & NormCode.ACROSS_HEADS else 1
        assert spanned <= (1 if place in (K, V) else MAX_CLUSTER)
        weight, bias = (None if entry is None else entry[0] for entry in parameters[2 * place : 2 * place + 2])
        norms.append(NormVariant(bool(code & NormCode.CENTRED), spanned > 1, weight, bias) if code else None)
    assert head_dim in MAX_KEYS
    cluster = heads if any(norm is not None and norm.across_heads for norm in norms) else 1
    # A CTA that takes a whole group loads K and V once and sums dK and dV in registers. It stages only one head's
    # parameters, though, and a cluster needs all heads at the same time.
    query_side = parameters[2 * Q : 2 * Q + 2] + parameters[2 * OUT : 2 * OUT + 2]
    heads_alike = cluster == 1 and all(entry is None or entry[1] == head_dim for entry in query_side)
    group = heads // key_heads
    return Variant(dtype, head_dim, packed, group, group if heads_alike else 1, cluster, tuple(norms), *switches)


def _inputs(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    k, v = call.k, call.v
    if k.shape[-3] == 0:
        k = v = k.new_zeros((*k.shape[:-3], 1, *k.shape[-2:]))
    return gpu.aligned_rows(call.q), gpu.aligned_rows(k), gpu.aligned_rows(v)


def _settings(call: Call) -> tuple[object, ...]:
    """The fields of parts.Settings."""
    return (
        gpu.flat(call.cu_seqlens_q),
        gpu.flat(call.cu_seqlens_k),
        [gpu.flat(x) for x in call.parameters],
        call.eps,
        call.weight_offsets,
        call.scale,
        call.softcap,
        (call.window_left, call.window_right),
        call.k.shape[-3],
    )


def _tokens(x: Tensor) -> int:
    return x.numel() // (x.shape[-2] * x.shape[-1])


def _coarse(count: int) -> int:
    """Rounds up to four significant bits, so that jagged batches of about the same size share a plan."""
    shift = max(count.bit_length() - 4, 0)
    return -(-count >> shift) << shift


def forward(call: Call, out: Tensor, statistics: Tensor) -> None:
    if out.numel() == 0:
        return
    variant, device = variant_of(call), out.get_device()
    columns = out.shape[-2] // variant.heads_per_cta
    tiles = _coarse(_tokens(out) // FORWARD_ROWS + call.sequences) * variant.heads_per_cta
    shares = grid.forward_shares(columns, gpu.concurrent_ctas(device, variant.cluster), tiles)
    cache.launch(FORWARD, variant, device, *_inputs(call), out, statistics, _settings(call), shares)


def backward(call: Call, upstream: Tensor, statistics: Tensor) -> list[Tensor]:
    """The gradients of q, k, v and every parameter that is there."""
    q, k = call.q, call.k
    if q.numel() == 0 or call.sequences == 0:
        return [x.new_zeros(x.shape) for x in call.differentiable if x is not None]
    variant, device, head_dim = variant_of(call), q.get_device(), q.shape[-1]
    columns = q.shape[-2] // variant.heads_per_cta
    shares, splits = grid.backward_shares_and_splits(
        columns,
        gpu.concurrent_ctas(device, variant.cluster),
        _coarse(call.sequences) if variant.packed else call.sequences,
        _coarse(-(-_tokens(q) // (call.sequences * BACKWARD_ROWS))) * variant.heads_per_cta,
        _coarse(-(-min(call.max_seqlen_q, q.shape[-3]) // BACKWARD_ROWS)) * variant.heads_per_cta,
        # The parts of dK and dV stay within twice q's size, which is what flash attention needs for dQ.
        _coarse(_tokens(q) * variant.heads_per_cta // max(_tokens(k), 1)),
    )
    inputs = _inputs(call)
    batch = 1 if variant.packed else q.shape[0]
    dq = gpu.empty_like(q)
    dk, dv = (k.new_empty((splits * batch, inputs[1].shape[-3], columns, head_dim)) for _ in range(2))
    parameters = [x for x in call.parameters if x is not None]
    sums = q.new_empty((shares * splits * BACKWARD_WARPS, columns, len(parameters), head_dim), dtype=torch.float32)
    tensors = (*inputs, gpu.aligned_rows(upstream), dq, dk, dv, statistics.contiguous(), sums)
    cache.launch(BACKWARD, variant, device, *tensors, _settings(call), shares, splits)
    dk, dv = _sum_parts(dk, splits, k), _sum_parts(dv, splits, k)
    return [dq, dk, dv, *sum_parameter_gradients(sums.permute(2, 0, 1, 3), parameters)]


def _sum_parts(parts: Tensor, splits: int, like: Tensor) -> Tensor:
    """Each part has been through its norm's backward already, which is linear."""
    if like.numel() == 0:
        return like.new_empty(like.shape)
    if parts.numel() == like.numel():
        return parts if like.dim() == 4 else parts[0]
    return parts.view(splits, *like.shape[:-1], -1, like.shape[-1]).sum((0, -2))
