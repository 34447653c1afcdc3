"""An attention call, its results and its gradients."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from flashnorm.attention.kernels.config import NO_LIMIT, OUT, AttentionConfig, K, Q, Scores, V
from flashnorm.attention.kernels.streaming.config import tile_widths
from flashnorm.rowwise import call as rowwise
from flashnorm.runtime.fields import Length, MaybeOperand, NormFields, Operand, RopeFields
from flashnorm.runtime.seeds import DropoutFields
from flashnorm.runtime.views import Shape
from flashnorm.spec import AttentionOptions, Packing

PLACES = {Q: "q", K: "k", V: "v", OUT: "out"}


class CacheFields(NamedTuple):
    """A `KVCache`. If the call does not append to it, its k and v are the caches themselves."""

    keys: Operand
    values: Operand
    lengths: MaybeOperand = None
    entries: MaybeOperand = None
    leftpad: MaybeOperand = None
    page_table: MaybeOperand = None
    appends: bool = False
    by_place: tuple[bool, bool] = (False, False)  # whether q's and k's tables have a row for each place in it


class Call(NamedTuple):
    q: Operand
    k: Operand
    v: Operand
    q_norm: NormFields
    k_norm: NormFields
    v_norm: NormFields
    out_norm: NormFields
    q_rope: RopeFields
    k_rope: RopeFields
    cu_seqlens_q: MaybeOperand
    cu_seqlens_k: MaybeOperand
    seqused_q: MaybeOperand
    seqused_k: MaybeOperand
    sinks: MaybeOperand
    max_seqlen_q: Length
    max_seqlen_k: Length
    activation: str
    scores: Scores
    window_left: Length
    window_right: Length
    inner_residual: bool
    outer_residual: bool
    top_left: bool
    deterministic: bool
    return_lse: bool
    cache: CacheFields | None = None

    @staticmethod
    def of(q: Any, k: Any, v: Any, options: AttentionOptions, packing: Packing | None) -> "Call":
        left, right = options.window()
        return Call(
            q,
            k,
            v,
            q_norm=NormFields.of(options.q_norm),
            k_norm=NormFields.of(options.k_norm),
            v_norm=NormFields.of(options.v_norm),
            out_norm=NormFields.of(options.out_norm),
            q_rope=RopeFields.of(options.q_rope, options.q_norm),
            k_rope=RopeFields.of(options.k_rope, options.k_norm),
            cu_seqlens_q=None if packing is None else packing.cu_seqlens_q,
            cu_seqlens_k=None if packing is None else packing.cu_seqlens_k,
            seqused_q=None if packing is None else packing.seqused_q,
            seqused_k=None if packing is None else packing.seqused_k,
            sinks=options.learnable_sink,
            max_seqlen_q=q.shape[1] if packing is None else packing.max_seqlen_q,
            max_seqlen_k=k.shape[1] if packing is None else packing.max_seqlen_k,
            activation=options.activation,
            scores=Scores(
                options.scale(operator.index(q.shape[-1])),
                float(options.softcap),
                DropoutFields(float(options.dropout_p)) if options.dropout_p > 0 else None,
                options.attn_bias,
                options.alibi_slopes,
            ),
            window_left=NO_LIMIT if left is None else left,
            window_right=NO_LIMIT if right is None else right,
            inner_residual=bool(options.inner_residual),
            outer_residual=bool(options.outer_residual),
            top_left=options.top_left,
            deterministic=bool(options.deterministic),
            return_lse=bool(options.return_lse),
        )

    @property
    def softmax(self) -> bool:
        return self.activation == "softmax"

    @property
    def packed(self) -> bool:
        return self.cu_seqlens_q is not None

    @property
    def masked(self) -> bool:
        return bool(min(self.window_left, self.window_right) < NO_LIMIT)

    @property
    def sequences(self) -> int:
        count: int = self.cu_seqlens_q.shape[0] - 1 if self.packed else self.q.shape[0]
        return count

    @property
    def norms(self) -> tuple[NormFields, ...]:
        """By place."""
        return self.q_norm, self.k_norm, self.v_norm, self.out_norm

    @property
    def parameters(self) -> list[Any]:
        """Each place's weight, then its bias."""
        return [x for norm in self.norms for x in (norm.weight, norm.bias)]

    @property
    def only_streams(self) -> bool:
        """Whether it has an option that the resident kernels lack."""
        tensors = self.sinks is not None or self.seqused_q is not None or self.seqused_k is not None
        may_learn = self.scores.bias is not None and self.scores.bias.dtype.is_floating_point
        return bool(tensors or may_learn or self.return_lse or self.q.shape[-1] != self.v.shape[-1])

    @property
    def has_fp32_scores(self) -> bool:
        """In the plain chain, whose softmax is then so exact that ours must take more care to meet the rule."""
        scores = self.scores
        has_fp32_bias = scores.bias is not None and scores.bias.dtype == torch.float32
        return scores.dropout is None and (self.sinks is not None or scores.alibi_slopes is not None or has_fp32_bias)

    def input(self, place: int) -> Any:
        return (self.q, self.k, self.v)[place]

    def shape(self, place: int) -> Shape:
        return (
            Shape((*self.q.shape[:-1], self.v.shape[-1]), self.q.dtype)
            if place == OUT
            else Shape.like(self.input(place))
        )

    def rope(self, place: int) -> RopeFields:
        return self.q_rope if place == Q else self.k_rope if place == K else RopeFields()

    def transforms(self, place: int) -> bool:
        return self.norms[place].present or self.rope(place).present

    def as_pass(self, place: int, x: Any = None) -> rowwise.Call:
        """The norm and rotation at one place, on its input or on `x`."""
        cu_seqlens, seqused = (
            (self.cu_seqlens_q, self.seqused_q) if place in (Q, OUT) else (self.cu_seqlens_k, self.seqused_k)
        )
        x = self.input(place) if x is None else x
        return rowwise.Call(x, self.norms[place], self.rope(place), cu_seqlens, seqused=seqused)

    def without(self, *places: int) -> "Call":
        """With no norm and no rotation at these places."""
        nothing: dict[str, Any] = {f"{PLACES[place]}_norm": NormFields() for place in places}
        nothing |= {f"{PLACES[place]}_rope": RopeFields() for place in places if place in (Q, K)}
        return self._replace(**nothing)

    def with_inputs(self, inputs: dict[int, Any]) -> "Call":
        """Where these, by place, have been normalised and rotated already."""
        return self.without(*inputs)._replace(**{PLACES[place]: x for place, x in inputs.items()})

    def config(self, generation: str, widths: Sequence[int] | None = None) -> AttentionConfig:
        """`widths` are the tiles', if they are not those of the streaming kernels."""
        channels = self.q.shape[-1], self.v.shape[-1]
        head_dim, value_dim = widths or tile_widths(*channels, generation)
        return AttentionConfig(
            self.q.dtype,
            head_dim,
            value_dim,
            channels,
            self.packed,
            tuple([norm.config(self.shape(place).sizes[-2]) for place, norm in enumerate(self.norms)]),
            (self.q_rope.config(), self.k_rope.config()),
            self.activation,
            self.scores.config(),
            self.inner_residual,
            self.outer_residual,
            self.top_left,
        )

    def differs_by_head(self) -> tuple[bool, ...]:
        """For each of the parameters."""
        sizes = [self.shape(index // 2).sizes[-1] for index in range(len(self.parameters))]
        return tuple([x is not None and x.numel() > size for x, size in zip(self.parameters, sizes, strict=True)])


class Results(NamedTuple):
    out: Operand
    saved: MaybeOperand  # bytes: all else that the backward needs, laid out by the plan
    lse: MaybeOperand


class BackwardCall(NamedTuple):
    upstream: Operand
    dlse: MaybeOperand
    out: MaybeOperand
    saved: Operand
    forward: Call


class Gradients(NamedTuple):
    q: Operand
    k: Operand
    v: Operand
    q_norm_weight: MaybeOperand
    q_norm_bias: MaybeOperand
    k_norm_weight: MaybeOperand
    k_norm_bias: MaybeOperand
    v_norm_weight: MaybeOperand
    v_norm_bias: MaybeOperand
    out_norm_weight: MaybeOperand
    out_norm_bias: MaybeOperand
    sinks: MaybeOperand
    bias: MaybeOperand

    def of_norms(self, *places: int) -> list[Any]:
        return [getattr(self, f"{PLACES[place]}_norm_{part}") for place in places for part in ("weight", "bias")]

    def of_pass(self, place: int, dx: Any = None) -> rowwise.Gradients:
        return rowwise.Gradients(getattr(self, PLACES[place]) if dx is None else dx, *self.of_norms(place))

    def without(self, *places: int) -> "Gradients":
        return self._replace(
            **{f"{PLACES[place]}_norm_{part}": None for place in places for part in ("weight", "bias")}
        )
