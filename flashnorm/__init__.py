"""LayerNorm and RMSNorm, fused into the attention or GEMM kernel beside them."""

from flashnorm import nn
from flashnorm.attention.interface import flashnorm_attn_func, flashnorm_attn_varlen_func
from flashnorm.gemm.interface import linear_norm, linear_norm_linear, norm_linear
from flashnorm.integrations.compiler import registration as _registration
from flashnorm.integrations.explaining import explain
from flashnorm.integrations.patching import patch
from flashnorm.loss.interface import norm_linear_cross_entropy
from flashnorm.mlp.interface import norm_mlp
from flashnorm.rowwise.interface import norm_rope
from flashnorm.runtime.backend import FallbackWarning, backend
from flashnorm.spec import Norm, Rope
from flashnorm.verify.checking import check
from flashnorm.verify.comparing import compare

__all__ = [
    "FallbackWarning",
    "Norm",
    "Rope",
    "backend",
    "check",
    "compare",
    "explain",
    "flashnorm_attn_func",
    "flashnorm_attn_varlen_func",
    "linear_norm",
    "linear_norm_linear",
    "nn",
    "norm_linear",
    "norm_linear_cross_entropy",
    "norm_mlp",
    "norm_rope",
    "patch",
]

_registration.register()
