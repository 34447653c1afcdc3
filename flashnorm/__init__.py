"""LayerNorm and RMSNorm, fused into the attention or GEMM kernel beside them."""

from flashnorm import nn
from flashnorm.functional.attention.cached import flashnorm_attn_with_kvcache
from flashnorm.functional.attention.interface import flashnorm_attn_func, flashnorm_attn_varlen_func
from flashnorm.functional.linear import linear_norm, linear_norm_linear, norm_linear
from flashnorm.functional.loss import norm_linear_cross_entropy, norm_linear_logprobs
from flashnorm.functional.mlp import norm_mlp
from flashnorm.functional.norm_rope import norm_rope
from flashnorm.integrations.compiler import registration as _registration
from flashnorm.integrations.explaining import explain
from flashnorm.integrations.patching import patch
from flashnorm.integrations.unpatching import unpatch
from flashnorm.runtime.backend import FallbackWarning, backend
from flashnorm.spec import Norm, Rope, TokenResults
from flashnorm.verify.checking import check
from flashnorm.verify.comparing import compare

__all__ = [
    "FallbackWarning",
    "Norm",
    "Rope",
    "TokenResults",
    "backend",
    "check",
    "compare",
    "explain",
    "flashnorm_attn_func",
    "flashnorm_attn_varlen_func",
    "flashnorm_attn_with_kvcache",
    "linear_norm",
    "linear_norm_linear",
    "nn",
    "norm_linear",
    "norm_linear_cross_entropy",
    "norm_linear_logprobs",
    "norm_mlp",
    "norm_rope",
    "patch",
    "unpatch",
]
__version__ = "0.1.0"

_registration.register()
