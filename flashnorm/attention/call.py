"""An attention call as an operator's flat arguments."""

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flashnorm.attention.features import NO_LIMIT, OUT, Features, K, Q
from flashnorm.runtime import gpu
from flashnorm.spec import AttentionOptions, Norm, NormCode, NormVariant, Packing, Rope, RopeCode, RopeVariant

SCHEMA = (
    "Tensor q, Tensor k, Tensor v, "
    "Tensor? q_weight, Tensor? q_bias, Tensor? k_weight, Tensor? k_bias, "
    "Tensor? v_weight, Tensor? v_bias, Tensor? out_weight, Tensor? out_bias, "
    "Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? q_cos, Tensor? q_sin, Tensor? k_cos, Tensor? k_sin, "
    "int[] norms, int[] ropes, float[] eps, float[] weight_offsets, str activation, float scale, float softcap, "
    "SymInt window_left, SymInt window_right, bool inner_residual, bool outer_residual, bool top_left, "
    "bool deterministic, SymInt max_seqlen_q"
)
DIFFERENTIABLE, TENSORS = 11, 17  # so many of the first fields


class Call(NamedTuple):
    """The lists have an entry for each place."""

    q: Tensor
    k: Tensor
    v: Tensor
    q_weight: Tensor | None
    q_bias: Tensor | None
    k_weight: Tensor | None
    k_bias: Tensor | None
    v_weight: Tensor | None
    v_bias: Tensor | None
    out_weight: Tensor | None
    out_bias: Tensor | None
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    q_cos: Tensor | None
    q_sin: Tensor | None
    k_cos: Tensor | None
    k_sin: Tensor | None
    norms: list[int]  # NormCodes
    ropes: list[int]  # RopeCodes
    eps: list[float]
    weight_offsets: list[float]
    activation: str
    scale: float
    softcap: float
    window_left: int
    window_right: int
    inner_residual: bool
    outer_residual: bool
    top_left: bool
    deterministic: bool
    max_seqlen_q: int

    @property
    def parameters(self) -> tuple[Tensor | None, ...]:
        return self[3:11]

    @property
    def differentiable(self) -> tuple[Tensor | None, ...]:
        return self[:11]

    @property
    def sequences(self) -> int:
        return self.q.shape[0] if self.cu_seqlens_q is None else self.cu_seqlens_q.shape[0] - 1

    def without(self, *places: int) -> "Call":
        """With no norm and no rotation at these places."""
        names = [
            f"{('q', 'k', 'v', 'out')[place]}_{part}" for place in places for part in ("weight", "bias", "cos", "sin")
        ]
        nothing: dict[str, Any] = {name: None for name in names if name in self._fields}
        return self._replace(norms=[0 if place in places else code for place, code in enumerate(self.norms)], **nothing)

    def zero_gradients(self) -> list[Tensor]:
        return [x.new_zeros(x.shape) for x in self.differentiable if x is not None]

    def allocate_statistics(self, count: int) -> Tensor:
        """[statistic, batch, head, row]"""
        q = self.q
        return q.new_empty((count, q.shape[0] if q.dim() == 4 else 1, q.shape[-2], q.shape[-3]), dtype=torch.float32)

    def inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        k, v = self.k, self.v
        if k.shape[-3] == 0:
            k = v = k.new_zeros((*k.shape[:-3], 1, *k.shape[-2:]))
        return gpu.aligned_rows(self.q), gpu.aligned_rows(k), gpu.aligned_rows(v)

    def settings(self) -> tuple[object, ...]:
        """The fields of parts.Settings."""
        tables = [gpu.aligned_table(x) for x in (self.q_cos, self.q_sin, self.k_cos, self.k_sin)]
        return (
            gpu.flat(self.cu_seqlens_q),
            gpu.flat(self.cu_seqlens_k),
            [gpu.flat(x) for x in self.parameters],
            (tables[:2], tables[2:]),
            self.eps,
            self.weight_offsets,
            self.scale,
            self.softcap,
            (self.window_left, self.window_right),
            self.k.shape[-3],
        )

    def outline(self) -> "Outline":
        q = self.q
        return Outline(
            q.dtype,
            q.shape[-2:],
            self.k.shape[-2],
            q.dim() == 3,
            tuple(self.norms),
            tuple([None if x is None else (x.dtype, x.numel()) for x in self.parameters]),
            (
                RopeVariant.of(self.q_cos, self.q_sin, self.ropes[Q]),
                RopeVariant.of(self.k_cos, self.k_sin, self.ropes[K]),
            ),
            (self.activation, self.softcap > 0, self.inner_residual, self.outer_residual, self.top_left),
        )


class Outline(NamedTuple):
    """All of a call that selects a kernel, in a form that is quick to make and to hash."""

    dtype: torch.dtype
    heads_and_size: tuple[int, ...]
    key_heads: int
    packed: bool
    codes: tuple[int, ...]
    parameters: tuple[tuple[torch.dtype, int] | None, ...]  # dtype and size
    ropes: tuple[RopeVariant | None, ...]
    switches: tuple[str, bool, bool, bool, bool]

    def features(self) -> Features:
        heads, head_dim = self.heads_and_size
        norms: list[NormVariant | None] = []
        for place, code in enumerate(self.codes):
            spans = bool(code & NormCode.ACROSS_HEADS) and (heads if place in (Q, OUT) else self.key_heads) > 1
            weight, bias = (None if entry is None else entry[0] for entry in self.parameters[2 * place : 2 * place + 2])
            norms.append(NormVariant(bool(code & NormCode.CENTRED), spans, weight, bias) if code else None)
        return Features(self.dtype, head_dim, self.packed, tuple(norms), self.ropes, *self.switches)

    def differs_by_head(self) -> tuple[bool, ...]:
        """For each parameter."""
        return tuple(entry is not None and entry[1] > self.heads_and_size[1] for entry in self.parameters)


def tokens(x: Tensor) -> int:
    return x.numel() // (x.shape[-2] * x.shape[-1])


def sum_key_parts(parts: Tensor, splits: int, like: Tensor) -> Tensor:
    """`parts` is [split and batch, row, column of CTAs, channel]. Each has been through the norm's backward already,
    which is linear."""
    if like.numel() == 0:
        return like.new_empty(like.shape)
    if parts.numel() == like.numel():
        return parts if like.dim() == 4 else parts[0]
    return parts.view(splits, *like.shape[:-1], -1, like.shape[-1]).sum((0, -2))


def _as_int(length: int) -> int:
    """Turns a NumPy integer into Python's, and leaves a symbolic one symbolic."""
    return length if isinstance(length, (int, torch.SymInt)) else int(length)


def flatten(
    inputs: list[Tensor],
    norms: list[Norm | None],
    ropes: list[Rope | None],
    outer_residual: bool,
    options: AttentionOptions,
    packing: Packing | None,
) -> tuple[Any, ...]:
    """The fields of a Call. The norms, rotations and outer residual replace those of `options`."""
    parameters: list[Tensor | None] = []
    eps, offsets = [0.0] * 4, [0.0] * 4
    for place, norm in enumerate(norms):
        parameters += (None, None) if norm is None else (norm.weight, norm.bias)
        if norm is not None:
            eps[place], offsets[place] = float(norm.eps), float(norm.weight_offset)
    tables: list[Tensor | None] = []
    for rope in ropes:
        tables += (None, None) if rope is None else rope.tables()
    left, right = options.window()
    return (
        *inputs,
        *parameters,
        *((None, None) if packing is None else packing[:2]),
        *tables,
        [NormCode.of(norm) for norm in norms],
        [RopeCode.of(ropes[Q], norms[Q]), RopeCode.of(ropes[K], norms[K])],
        eps,
        offsets,
        options.activation,
        options.scale(operator.index(inputs[Q].shape[-1])),
        float(options.softcap),
        NO_LIMIT if left is None else left,
        NO_LIMIT if right is None else right,
        options.inner_residual,
        outer_residual,
        options.top_left,
        options.deterministic,
        inputs[Q].shape[1] if packing is None else _as_int(packing.max_seqlen_q),
    )
