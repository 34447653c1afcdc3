"""Descriptions of a norm and of a rotation."""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import NamedTuple

import torch
from torch import Tensor

NORM_KINDS = ("rms", "layer")


def require_type(name: str, value: object, kinds: type | tuple[type, ...], expected: str) -> None:
    if not isinstance(value, kinds):
        raise TypeError(f"{name} must be {expected}, got {type(value).__name__}")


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


@dataclass(frozen=True, eq=False)
class Norm:
    """RMSNorm (`kind="rms"`) or LayerNorm (`kind="layer"`), then `* (weight + weight_offset) + bias`.

    In attention it spans one head's channels, or with `across_heads` all channels of a token.
    """

    kind: str
    weight: Tensor | None = None
    bias: Tensor | None = None
    eps: float = 1e-5
    weight_offset: float = 0.0
    across_heads: bool = False

    def __post_init__(self) -> None:
        if self.kind not in NORM_KINDS:
            raise ValueError(f"kind must be one of {NORM_KINDS}, got {self.kind!r}")
        require_type("weight", self.weight, (Tensor, type(None)), "a tensor or None")
        require_type("bias", self.bias, (Tensor, type(None)), "a tensor or None")
        require_finite("eps", self.eps, non_negative=True)
        require_finite("weight_offset", self.weight_offset)
        require_type("across_heads", self.across_heads, bool, "a bool")
        if self.weight is None and self.weight_offset != 0:
            raise ValueError(f"weight_offset must be 0 when there is no weight, got {self.weight_offset}")

    @classmethod
    def from_module(cls, module: torch.nn.Module, across_heads: bool = False) -> "Norm":
        """The norm that a `torch.nn.RMSNorm` or `torch.nn.LayerNorm` computes. It shares the module's parameters."""
        if not isinstance(module, (torch.nn.RMSNorm, torch.nn.LayerNorm)):
            raise TypeError(f"module must be a torch.nn.RMSNorm or torch.nn.LayerNorm, got {type(module).__name__}")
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


@dataclass(frozen=True, eq=False)
class Rope:
    """Rotary embedding of the first `2 * cos.shape[-1]` channels, after the norm unless `before_norm`."""

    cos: Tensor
    sin: Tensor
    interleaved: bool = False
    before_norm: bool = False

    def __post_init__(self) -> None:
        require_type("cos", self.cos, Tensor, "a tensor")
        require_type("sin", self.sin, Tensor, "a tensor")
        require_type("interleaved", self.interleaved, bool, "a bool")
        require_type("before_norm", self.before_norm, bool, "a bool")
        if self.cos.shape != self.sin.shape:
            raise ValueError(f"sin must have the shape of cos, {list(self.cos.shape)}, got {list(self.sin.shape)}")

    def tables(self) -> tuple[Tensor, Tensor]:
        """They get no gradient."""
        cos, sin = self.cos, self.sin
        return (cos.detach(), sin.detach()) if cos.requires_grad or sin.requires_grad else (cos, sin)


class NormCode:
    """A norm as an operator's int argument. 0 is no norm."""

    PRESENT, CENTRED, ACROSS_HEADS = 1, 2, 4

    @staticmethod
    def of(norm: Norm | None) -> int:
        if norm is None:
            return 0
        return NormCode.PRESENT + NormCode.CENTRED * (norm.kind == "layer") + NormCode.ACROSS_HEADS * norm.across_heads


class RopeCode:
    """A rotation's switches as an operator's int argument."""

    INTERLEAVED, BEFORE_NORM = 1, 2

    @staticmethod
    def of(rope: Rope | None, norm: Norm | None) -> int:
        if rope is None:
            return 0
        return RopeCode.INTERLEAVED * rope.interleaved + RopeCode.BEFORE_NORM * (rope.before_norm and norm is not None)


class NormVariant(NamedTuple):
    """The part of a `Norm` that a kernel is compiled for."""

    centred: bool
    across_heads: bool
    weight_dtype: torch.dtype | None
    bias_dtype: torch.dtype | None

    @classmethod
    def of(cls, centred: bool, across_heads: bool, weight: Tensor | None, bias: Tensor | None) -> "NormVariant":
        return cls(centred, across_heads, *(None if tensor is None else tensor.dtype for tensor in (weight, bias)))


class RopeVariant(NamedTuple):
    """The part of a `Rope` that a kernel is compiled for."""

    half: int  # of the channels that turn
    interleaved: bool
    before_norm: bool  # never set without a norm
    batched: bool
    cos_dtype: torch.dtype
    sin_dtype: torch.dtype

    @classmethod
    def of(cls, cos: Tensor | None, sin: Tensor | None, code: int) -> "RopeVariant | None":
        if cos is None or sin is None:
            return None
        interleaved, before_norm = bool(code & RopeCode.INTERLEAVED), bool(code & RopeCode.BEFORE_NORM)
        return cls(cos.shape[-1], interleaved, before_norm, cos.dim() == 3, cos.dtype, sin.dtype)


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
