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
        operands = (rounded(x), rounded(weight)) if rounds else (x, weight)
        return F.linear(*operands, bias).clone()  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = [y.to(upstream.dtype) for y in ctx.saved_tensors]
        rows, x = [torch.atleast_2d(y).flatten(0, -2) for y in (upstream, x)]
        dbias = rows.sum(0) if ctx.needs_input_grad[2] else None
        return F.linear(rounded(upstream), rounded(weight.T)), F.linear(rounded(rows.T), rounded(x.T)), dbias, None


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
        if func is torch.addmm and not kwargs and args[0].dim() == 1:  # as in GPT-2
            return self._linear(args[1], args[2].T, args[0])
        if func in (torch.matmul, Tensor.matmul) and not kwargs and args[1].dim() == 2:
            return self._linear(args[0], args[1].T)
        return (self._linear if func is F.linear else func)(*args, **kwargs or {})


def in_every_linear(fp8: Fp8) -> contextlib.AbstractContextManager[Any]:
    """For a model's own code."""
    return _InEveryLinear(fp8) if fp8 else contextlib.nullcontext()
