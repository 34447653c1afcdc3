"""Linear layers whose operands are rounded as FP8 with a scale for each row would round them, in plain PyTorch."""

import contextlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from flashnorm.spec import Fp8


def rounded(x: Tensor) -> Tensor:
    """To e4m3, after a power of two has brought each row's largest magnitude to between 128 and 256."""
    if x.numel() == 0:
        return x
    exponents = torch.frexp(x.float().abs().amax(-1, keepdim=True)).exponent
    scales = torch.exp2((exponents - 8).clamp(min=-126).float())
    return ((x / scales).to(torch.float8_e4m3fn).float() * scales).to(x.dtype)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, rounds: bool) -> Tensor:
        ctx.save_for_backward(x, weight)
        return F.linear(rounded(x), rounded(weight), bias) if rounds else F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = [y.to(upstream.dtype) for y in ctx.saved_tensors]
        rows, x = [torch.atleast_2d(y).flatten(0, -2) for y in (upstream, x)]
        dbias = rows.sum(0) if ctx.needs_input_grad[2] else None
        return rounded(upstream) @ rounded(weight.T).T, rounded(rows.T) @ rounded(x.T).T, dbias, None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, fp8: Fp8) -> Tensor:
    """fp64 is not rounded, so that it stays the truth."""
    if not fp8 or x.dtype == torch.float64:
        return F.linear(x, weight, bias)
    return _Linear.apply(x, weight, bias, fp8 is True)  # type: ignore[no-any-return,no-untyped-call]


class _InEveryLinear(TorchFunctionMode):
    def __init__(self, fp8: Fp8) -> None:
        super().__init__()
        self.fp8 = fp8

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear(input, weight, bias, self.fp8)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._linear if func is F.linear else func)(*args, **kwargs or {})


def in_every_linear(fp8: Fp8) -> contextlib.AbstractContextManager[Any]:
    """For a model's own code."""
    return _InEveryLinear(fp8) if fp8 else contextlib.nullcontext()
