"""Modules that own their parameters."""

from flashnorm.nn.attention import FlashNormAttention
from flashnorm.nn.linear import LinearNorm, LinearNormLinear, NormLinear, NormMLP

__all__ = ["FlashNormAttention", "LinearNorm", "LinearNormLinear", "NormLinear", "NormMLP"]
