"""Modules that own their parameters."""

from typing import Any

import torch
from torch import Tensor

from flashnorm.attention.checks import check_scalar_options, require_integer
from flashnorm.attention.interface import attend
from flashnorm.runtime.checks import check_floating, check_shape, parameter_shapes
from flashnorm.spec import NORM_KINDS, AttentionOptions, Norm, Packing, Rope, require_type

__all__ = ["FlashNormAttention"]


class _NormParameters(torch.nn.Module):
    """One norm's weight and bias, under the names that torch.nn.LayerNorm gives them."""

    def __init__(
        self, template: Norm, shape: tuple[int, ...], *, weight: bool, bias: bool, factory: dict[str, Any]
    ) -> None:
        super().__init__()
        self.kind, self.eps, self.across_heads = template.kind, template.eps, template.across_heads
        self.weight_offset = template.weight_offset

        def parameter(given: Tensor | None, wanted: bool) -> torch.nn.Parameter | None:
            if given is None and not wanted:
                return None
            return torch.nn.Parameter(torch.empty(shape if given is None else given.shape, **factory))

        self.weight, self.bias = parameter(template.weight, weight), parameter(template.bias, bias)
        self.reset_parameters()
        with torch.no_grad():
            for own, given in ((self.weight, template.weight), (self.bias, template.bias)):
                if own is not None and given is not None:
                    own.copy_(given)

    def reset_parameters(self) -> None:
        if self.weight is not None:
            torch.nn.init.constant_(self.weight, 1 - self.weight_offset)
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)

    def forward(self) -> Norm:
        return Norm(self.kind, self.weight, self.bias, self.eps, self.weight_offset, self.across_heads)

    def extra_repr(self) -> str:
        return f"{self.kind!r}, eps={self.eps}, across_heads={self.across_heads}"


class FlashNormAttention(torch.nn.Module):
    """`flashnorm_attn_func` and its packed form, with learned norms. It has no projections.

    Each of `q_norm`, `k_norm`, `v_norm` and `out_norm` is None, "rms", "layer", or a `Norm`, whose weight and bias
    are copied as initial values. With `elementwise_affine`, every norm has a weight, and every LayerNorm a bias too
    unless `bias` is False. The other options are the function's.
    """

    def __init__(
        self,
        num_heads: int,
        head_dim: int,
        *,
        num_kv_heads: int | None = None,
        q_norm: Norm | str | None = None,
        k_norm: Norm | str | None = None,
        v_norm: Norm | str | None = None,
        out_norm: Norm | str | None = None,
        elementwise_affine: bool = True,
        bias: bool = True,
        softmax_scale: float | None = None,
        causal: bool = False,
        window_size: tuple[int | None, int | None] = (None, None),
        softcap: float = 0.0,
        deterministic: bool = False,
        activation: str = "softmax",
        inner_residual: bool = False,
        outer_residual: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        for name, size in (("num_heads", num_heads), ("head_dim", head_dim), ("num_kv_heads", num_kv_heads)):
            require_integer(name, size, 1)
        if num_heads % num_kv_heads != 0:
            raise ValueError(f"num_kv_heads must divide num_heads, {num_heads}, got {num_kv_heads}")
        require_type("elementwise_affine", elementwise_affine, bool, "a bool")
        require_type("bias", bias, bool, "a bool")
        self.num_heads, self.num_kv_heads, self.head_dim = num_heads, num_kv_heads, head_dim
        self.softmax_scale, self.causal, self.window_size, self.softcap = softmax_scale, causal, window_size, softcap
        self.deterministic, self.activation = deterministic, activation
        self.inner_residual, self.outer_residual = inner_residual, outer_residual
        check_scalar_options(self._options([None] * 4, None, None))

        def parameters(name: str, norm: Norm | str | None, heads: int) -> _NormParameters | None:
            if norm is None:
                return None
            require_type(name, norm, (Norm, str), "a flashnorm.Norm, a norm's kind or None")
            if isinstance(norm, str) and norm not in NORM_KINDS:
                raise ValueError(f"{name} must be one of {NORM_KINDS}, a flashnorm.Norm or None, got {norm!r}")
            template = Norm(norm) if isinstance(norm, str) else norm
            shapes = parameter_shapes(heads, head_dim, template.across_heads)
            for field, given in (("weight", template.weight), ("bias", template.bias)):
                if given is not None:
                    check_shape(f"{name}.{field}", given, shapes)
            with_bias = elementwise_affine and bias and template.kind == "layer"
            factory = {"device": device, "dtype": dtype}
            return _NormParameters(template, shapes[0], weight=elementwise_affine, bias=with_bias, factory=factory)

        self.q_norm = parameters("q_norm", q_norm, num_heads)
        self.k_norm = parameters("k_norm", k_norm, num_kv_heads)
        self.v_norm = parameters("v_norm", v_norm, num_kv_heads)
        self.out_norm = parameters("out_norm", out_norm, num_heads)

    @classmethod
    def pffn(cls, num_heads: int, head_dim: int, **options: Any) -> "FlashNormAttention":
        """The PFFN block of Meta's Kunlun model. `options` add to its settings, or replace them."""
        block: dict[str, Any] = {
            "q_norm": Norm("layer", across_heads=True),
            "out_norm": Norm("rms", across_heads=True),
            "activation": "gelu_tanh",
            "softmax_scale": 1.0,
            "inner_residual": True,
            "outer_residual": True,
        }
        return cls(num_heads, head_dim, **(block | options))

    def reset_parameters(self) -> None:
        for norm in self.children():
            if isinstance(norm, _NormParameters):
                norm.reset_parameters()

    def _options(self, norms: list[Norm | None], q_rope: Rope | None, k_rope: Rope | None) -> AttentionOptions:
        return AttentionOptions(
            self.softmax_scale, self.causal, self.window_size, self.softcap, self.deterministic,
            norms[0], norms[1], norms[2], norms[3], q_rope, k_rope,
            self.activation, self.inner_residual, self.outer_residual,
        )  # fmt: skip

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_k: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_k: int | None = None,
        *,
        q_rope: Rope | None = None,
        k_rope: Rope | None = None,
    ) -> Tensor:
        """Takes [B, S, H, D] tensors, or packed [T, H, D] ones with all four arguments that describe the packing."""
        for name, x, heads in (("q", q, self.num_heads), ("k", k, self.num_kv_heads)):
            check_floating(name, x)
            check_shape(name, x, [(*x.shape[:-2], heads, self.head_dim)])
        packing = None
        if (
            cu_seqlens_q is not None
            and cu_seqlens_k is not None
            and max_seqlen_q is not None
            and max_seqlen_k is not None
        ):
            packing = Packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
        elif any(argument is not None for argument in (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)):
            raise ValueError(
                "cu_seqlens_q, cu_seqlens_k, max_seqlen_q and max_seqlen_k must come together, got only some"
            )
        norms = [None if norm is None else norm() for norm in (self.q_norm, self.k_norm, self.v_norm, self.out_norm)]
        return attend(q, k, v, self._options(norms, q_rope, k_rope), packing)

    def extra_repr(self) -> str:
        return f"{self.num_heads}, {self.head_dim}, num_kv_heads={self.num_kv_heads}, activation={self.activation!r}"
