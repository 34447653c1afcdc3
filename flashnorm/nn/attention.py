"""Attention with learned norms."""

from typing import Any

import torch
from torch import Tensor

from flashnorm.functional.arguments import check_floating, check_shape, parameter_shapes
from flashnorm.functional.attention.arguments import check_scalar_options
from flashnorm.functional.attention.cached import flashnorm_attn_with_kvcache
from flashnorm.functional.attention.interface import attend
from flashnorm.nn.norms import NormParameters, as_template
from flashnorm.spec import AttentionOptions, Norm, Packing, Rope, as_bool, require_integer


class FlashNormAttention(torch.nn.Module):
    """`flashnorm_attn_func` and its packed form, with learned norms. It has no projections.

    Each of `q_norm`, `k_norm`, `v_norm` and `out_norm` is None, "rms", "layer", or a `Norm`, whose weight and bias
    are copied as initial values. With `elementwise_affine`, every norm has a weight, and every LayerNorm a bias too
    unless `bias` is False. The other options are the function's. `dropout_p` applies only in `train()` mode.
    """

    dropout_p = 0.0  # of a pickled module that has none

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
        dropout_p: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        for name, size in (("num_heads", num_heads), ("head_dim", head_dim), ("num_kv_heads", num_kv_heads)):
            require_integer(name, size, 1)
        if num_heads % num_kv_heads != 0:
            raise ValueError(f"num_kv_heads must divide num_heads, {num_heads}, got {num_kv_heads}")
        elementwise_affine = as_bool("elementwise_affine", elementwise_affine)
        bias = as_bool("bias", bias)
        self.num_heads, self.num_kv_heads, self.head_dim = num_heads, num_kv_heads, head_dim
        self.softmax_scale, self.causal, self.window_size, self.softcap = softmax_scale, causal, window_size, softcap
        self.deterministic, self.activation = deterministic, activation
        self.inner_residual, self.outer_residual = inner_residual, outer_residual
        check_scalar_options(self._options([None] * 4, None, None)._replace(dropout_p=dropout_p))
        # torch.compile would take NumPy's scalars for tensors.
        self.causal, self.deterministic, self.dropout_p = bool(causal), bool(deterministic), float(dropout_p)
        self.inner_residual, self.outer_residual = bool(inner_residual), bool(outer_residual)

        def parameters(name: str, norm: Norm | str | None, heads: int) -> NormParameters | None:
            if norm is None:
                return None
            template = as_template(name, norm, or_none=True)
            shapes, factory = (
                parameter_shapes(heads, head_dim, template.across_heads),
                {"device": device, "dtype": dtype},
            )
            return NormParameters(name, template, shapes, affine=elementwise_affine, bias=bias, factory=factory)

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
            if isinstance(norm, NormParameters):
                norm.reset_parameters()

    def _options(self, norms: list[Norm | None], q_rope: Rope | None, k_rope: Rope | None) -> AttentionOptions:
        return AttentionOptions(
            self.softmax_scale, self.causal, self.window_size, self.softcap, self.deterministic,
            norms[0], norms[1], norms[2], norms[3], q_rope, k_rope,
            self.activation, self.inner_residual, self.outer_residual,
            dropout_p=self.dropout_p if self.training else 0.0,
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
        learnable_sink: Tensor | None = None,
        return_lse: bool = False,
        seqused_q: Tensor | None = None,
        seqused_k: Tensor | None = None,
        attn_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
    ) -> Any:
        """Takes [B, S, H, D] tensors, or packed [T, H, D] ones with all four arguments that describe the packing."""
        for name, x, heads in (("q", q, self.num_heads), ("k", k, self.num_kv_heads), ("v", v, self.num_kv_heads)):
            check_floating(name, x)
            check_shape(name, x, [(*x.shape[:-2], heads, self.head_dim)])
        packing = None
        if (
            cu_seqlens_q is not None
            and cu_seqlens_k is not None
            and max_seqlen_q is not None
            and max_seqlen_k is not None
        ):
            packing = Packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q, seqused_k)
        elif any(argument is not None for argument in (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)):
            raise ValueError(
                "cu_seqlens_q, cu_seqlens_k, max_seqlen_q and max_seqlen_k must come together, got only some"
            )
        elif seqused_q is not None or seqused_k is not None:
            raise ValueError("seqused_q and seqused_k need a packed batch, got no cu_seqlens_q")
        norms = [None if norm is None else norm() for norm in (self.q_norm, self.k_norm, self.v_norm, self.out_norm)]
        options = self._options(norms, q_rope, k_rope)._replace(learnable_sink=learnable_sink, return_lse=return_lse)
        return attend(q, k, v, options._replace(attn_bias=attn_bias, alibi_slopes=alibi_slopes), packing)

    def with_kvcache(
        self,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        k: Tensor | None = None,
        v: Tensor | None = None,
        **given: Any,
    ) -> Any:
        """`flashnorm_attn_with_kvcache` with this module's norms and options, and any other keywords."""
        if self.inner_residual or self.outer_residual or (self.training and self.dropout_p > 0):
            raise ValueError("attention over a cache takes no residual and no dropout, and this module has one")
        names = ("q_norm", "out_norm") if k is None else ("q_norm", "k_norm", "v_norm", "out_norm")
        own = {name: norm() for name in names if (norm := getattr(self, name)) is not None}
        own |= {
            name: getattr(self, name) for name in ("softmax_scale", "causal", "window_size", "softcap", "activation")
        }
        return flashnorm_attn_with_kvcache(q, k_cache, v_cache, k, v, **own, **given)

    def extra_repr(self) -> str:
        return f"{self.num_heads}, {self.head_dim}, num_kv_heads={self.num_kv_heads}, activation={self.activation!r}"
