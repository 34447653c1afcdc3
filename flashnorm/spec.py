"""Descriptions of a norm and of a rotation."""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from flashnorm.probing import norm_form

Fp8 = bool | Literal["backward"]  # which products may take FP8
NORM_KINDS = ("rms", "layer")


class TokenResults(NamedTuple):
    """Of `norm_linear_logprobs`. Each is 0 at ignored rows, and None unless `outputs` names it."""

    logprobs: Tensor | None = None
    entropy: Tensor | None = None
    lse: Tensor | None = None
    is_top1: Tensor | None = None


def require_type(name: str, value: object, kinds: type | tuple[type, ...], expected: str) -> None:
    if not isinstance(value, kinds):
        raise TypeError(f"{name} must be {expected}, got {type(value).__name__}")


def as_bool(name: str, value: object) -> bool:
    """NumPy's counts too."""
    if isinstance(value, bool):
        return value
    require_type(name, value, np.bool_, "a bool")
    return bool(value)


def as_fp8(value: object) -> Fp8:
    if isinstance(value, (bool, np.bool_)):
        return bool(value)
    if isinstance(value, str) and value == "backward":
        return "backward"
    raise (ValueError if isinstance(value, str) else TypeError)(f'fp8 must be False, "backward" or True, got {value!r}')


def require_integer(name: str, value: int, lowest: int, expected: str = "an int") -> None:
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt, Integral)):
        raise TypeError(f"{name} must be {expected}, got {type(value).__name__}")
    if value < lowest:
        raise ValueError(f"{name} must be at least {lowest}, got {value}")


def require_finite(name: str, value: float, *, non_negative: bool = False) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, float, Real)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    # Kernels take scalars in fp32. The comparisons are false for NaN.
    if not (0 if non_negative else -3.4e38) <= value <= 3.4e38:
        raise ValueError(f"{name} must be finite in fp32{' and at least 0' if non_negative else ''}, got {value}")


def require_rate(name: str, value: float) -> None:
    require_finite(name, value)
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be between 0 and 1, got {value}")


def _make_bool(frozen: object, field: str, value: object) -> None:
    if not isinstance(value, bool):
        object.__setattr__(frozen, field, as_bool(field, value))


@dataclass(frozen=True, eq=False)
class Norm:
    """RMSNorm (`kind="rms"`) or LayerNorm (`kind="layer"`), then `* (weight + weight_offset) + bias`.

    In attention it spans one head's channels, or with `across_heads` all channels of a token. An adaptive norm
    ends with `* (1 + scale) + shift`, which have a row for each sample or for each token.
    """

    kind: str
    weight: Tensor | None = None
    bias: Tensor | None = None
    eps: float = 1e-5
    weight_offset: float = 0.0
    across_heads: bool = False
    scale: Tensor | None = None
    shift: Tensor | None = None

    def __post_init__(self) -> None:
        if self.kind not in NORM_KINDS:
            raise ValueError(f"kind must be one of {NORM_KINDS}, got {self.kind!r}")
        require_type("weight", self.weight, (Tensor, type(None)), "a tensor or None")
        require_type("bias", self.bias, (Tensor, type(None)), "a tensor or None")
        if self.is_adaptive:
            require_type("scale", self.scale, (Tensor, type(None)), "a tensor or None")
            require_type("shift", self.shift, (Tensor, type(None)), "a tensor or None")
        require_finite("eps", self.eps, non_negative=True)
        require_finite("weight_offset", self.weight_offset)
        _make_bool(self, "across_heads", self.across_heads)
        if self.weight is None and self.weight_offset != 0:
            raise ValueError(f"weight_offset must be 0 when there is no weight, got {self.weight_offset}")

    @property
    def is_adaptive(self) -> bool:
        return self.scale is not None or self.shift is not None

    def with_tensors(self, weight: Any, bias: Any, scale: Any = None, shift: Any = None) -> "Norm":
        return Norm(self.kind, weight, bias, self.eps, self.weight_offset, self.across_heads, scale, shift)

    @classmethod
    def from_module(cls, module: Any, across_heads: bool = False) -> "Norm":
        """The norm that a module computes. It shares the module's parameters.

        A class with a forward of its own is tried on a few inputs, and refused unless it is an RMSNorm or a LayerNorm.
        """
        require_type("module", module, torch.nn.Module, "a torch.nn.Module")
        pytorchs = type(module).forward in (torch.nn.RMSNorm.forward, torch.nn.LayerNorm.forward)
        if not pytorchs or type(module).__call__ is not torch.nn.Module.__call__:
            return cls._from_probe(module, across_heads)
        shape = tuple(module.normalized_shape)
        if len(shape) > (2 if across_heads else 1):
            raise ValueError(f"module must normalise over [D], or over [H, D] with across_heads=True, got {shape}")
        if isinstance(module, torch.nn.LayerNorm):
            return cls("layer", module.weight, module.bias, module.eps, across_heads=across_heads)
        eps = module.eps
        if eps is None:
            # PyTorch's default: the epsilon of the type that it computes in.
            double = module.weight is not None and module.weight.dtype == torch.float64
            eps = torch.finfo(torch.float64 if double else torch.float32).eps
        return cls("rms", module.weight, None, eps, across_heads=across_heads)

    @classmethod
    def _from_probe(cls, module: torch.nn.Module, across_heads: bool) -> "Norm":
        if (form := norm_form(module)) is None:
            name = type(module).__name__
            raise TypeError(f"module must compute an RMSNorm or a LayerNorm of the last dimension, got {name}")
        attributes = getattr(module, "weight", None), getattr(module, "bias", None)
        weight, bias = [x if isinstance(x, Tensor) else None for x in attributes]
        if (form.dimensions == 2 or (weight is not None and weight.dim() == 2)) and across_heads != form.dimensions - 1:
            spans = "[H, D]" if form.dimensions == 2 else "each head"
            raise ValueError(f"module normalises {spans}, and so needs across_heads={not across_heads}")
        return cls(form.kind, weight, bias, form.eps, form.weight_offset, across_heads)


@dataclass(frozen=True, eq=False)
class Rope:
    """Rotary embedding of the first `2 * cos.shape[-1]` channels, after the norm unless `before_norm`.

    The tables have a row for each token, unless `positions` picks rows: an int for the first token's, or a tensor.
    With `per_channel`, they have a column for each channel that turns, and not for each pair.
    """

    cos: Tensor
    sin: Tensor
    interleaved: bool = False
    before_norm: bool = False
    positions: int | Tensor | None = None
    per_channel: bool = False

    def __post_init__(self) -> None:
        require_type("cos", self.cos, Tensor, "a tensor")
        require_type("sin", self.sin, Tensor, "a tensor")
        _make_bool(self, "interleaved", self.interleaved)
        _make_bool(self, "before_norm", self.before_norm)
        _make_bool(self, "per_channel", self.per_channel)
        if self.cos.shape != self.sin.shape:
            raise ValueError(f"sin must have the shape of cos, {list(self.cos.shape)}, got {list(self.sin.shape)}")
        if isinstance(self.positions, Tensor):
            if self.positions.dtype not in (torch.int32, torch.int64):
                raise TypeError(f"positions must have dtype torch.int32 or torch.int64, got {self.positions.dtype}")
        elif self.positions is not None:
            require_integer("positions", self.positions, 0, "an int, a tensor or None")

    def for_tokens(self, count: int) -> "Rope":
        """With a row for each of a sequence's `count` tokens. A position outside the table gets NaN."""
        is_shared = self.cos.dim() == 3 and self.cos.shape[0] == 1
        if self.positions is None and not is_shared:
            return self
        tables, positions = [x[0] if is_shared else x for x in self.tables()], self.positions
        if isinstance(positions, Tensor):
            positions = positions[0] if positions.dim() == 2 and positions.shape[0] == 1 else positions
            rows = positions.clamp(0, max(tables[0].shape[0] - 1, 0))
            outside = (rows != positions).unsqueeze(-1)
            tables = [torch.embedding(x, rows).masked_fill(outside, torch.nan) for x in tables]
        elif positions is not None:
            tables = [x.narrow(-2, positions, count) for x in tables]
        return self.with_tables(tables[0], tables[1])

    def with_tables(self, cos: Tensor, sin: Tensor, positions: int | Tensor | None = None) -> "Rope":
        return Rope(cos, sin, self.interleaved, self.before_norm, positions, self.per_channel)

    @property
    def half(self) -> int:
        """Of the channels that turn."""
        return self.cos.shape[-1] // 2 if self.per_channel else self.cos.shape[-1]

    def tables(self) -> tuple[Tensor, Tensor]:
        """They get no gradient."""
        cos, sin = self.cos, self.sin
        return (cos.detach(), sin.detach()) if cos.requires_grad or sin.requires_grad else (cos, sin)


class AttentionOptions(NamedTuple):
    """The keyword arguments of the attention functions."""

    softmax_scale: float | None = None
    causal: bool = False
    window_size: tuple[int | None, int | None] = (None, None)
    softcap: float = 0.0
    deterministic: bool = False
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    v_norm: Norm | None = None
    out_norm: Norm | None = None
    q_rope: Rope | None = None
    k_rope: Rope | None = None
    activation: str = "softmax"
    inner_residual: bool = False
    outer_residual: bool = False
    top_left: bool = False  # query i stands at key i; not public, since only padded batches need it
    learnable_sink: Tensor | None = None
    return_lse: bool = False
    dropout_p: float = 0.0
    attn_bias: Tensor | None = None
    alibi_slopes: Tensor | None = None

    @property
    def is_biased(self) -> bool:
        return self.attn_bias is not None or self.alibi_slopes is not None

    def scale(self, head_dim: int) -> float:
        return float(head_dim**-0.5 if self.softmax_scale is None else self.softmax_scale)

    def window(self) -> tuple[int | None, int | None]:
        """How far a query sees to the left and right, `causal` included. None is no limit."""
        left, right = (None if side is None or side == -1 or side >= 2**30 else int(side) for side in self.window_size)
        return left, 0 if self.causal else right


class Packing(NamedTuple):
    """Where the sequences of a packed batch lie."""

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int
    seqused_q: Tensor | None = None
    seqused_k: Tensor | None = None


Side = tuple[Tensor | None, Tensor | None]  # cu_seqlens and seqused, of the queries or of the keys


def sides_of(packing: Packing | None) -> tuple[Side, Side]:
    if packing is None:
        return (None, None), (None, None)
    return (packing.cu_seqlens_q, packing.seqused_q), (packing.cu_seqlens_k, packing.seqused_k)


class KVCache(NamedTuple):
    """Where the sequences of a cache lie. The fields are arguments of `flashnorm_attn_with_kvcache`, in their order."""

    keys: Tensor
    values: Tensor
    lengths: Tensor
    entries: Tensor | None = None
    leftpad: Tensor | None = None
    page_table: Tensor | None = None

    @property
    def capacity(self) -> int:
        """The rows that one sequence has room for."""
        return self.keys.shape[1] * (1 if self.page_table is None else self.page_table.shape[1])
