"""From an operator's arguments to the row-wise kernels' launches."""

from typing import NamedTuple

import torch
from torch import Tensor

from flashnorm.rowwise.variant import Variant
from flashnorm.runtime import cache, gpu
from flashnorm.spec import NormVariant

FORWARD = "flashnorm.rowwise.norm_kernels:NormForward"
BACKWARD = "flashnorm.rowwise.norm_kernels:NormBackward"
SUM = "flashnorm.rowwise.sum_kernel:SumParameterGradients"


class Call(NamedTuple):
    x: Tensor
    cu_seqlens: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    centred: bool
    eps: float
    weight_offset: float

    @property
    def parameters(self) -> list[Tensor]:
        return [tensor for tensor in (self.weight, self.bias) if tensor is not None]

    def variant(self, residual: bool) -> Variant:
        norm = NormVariant.of(self.centred, True, self.weight, self.bias)
        return Variant(self.x.dtype, self.x.shape[-2], self.x.shape[-1], self.x.dim() == 3, norm, residual)

    def settings(self) -> tuple[object, ...]:
        return gpu.flat(self.cu_seqlens), gpu.flat(self.weight), gpu.flat(self.bias), self.eps, self.weight_offset


def _ctas(x: Tensor, variant: Variant, threads_per_multiprocessor: int) -> int:
    each = min(max(threads_per_multiprocessor // variant.threads, 1), 32)
    return min(x.numel() // variant.width, each * gpu.multiprocessors(x.get_device()))


def forward(call: Call, residual: Tensor | None) -> Tensor:
    x, out = call.x, gpu.empty_like(call.x)
    if x.numel() > 0:
        variant = call.variant(residual is not None)
        tensors = (gpu.aligned_rows(x), None if residual is None else gpu.aligned_rows(residual), out)
        cache.launch(FORWARD, variant, x.get_device(), *tensors, call.settings(), _ctas(x, variant, 4096))
    return out


def backward(call: Call, upstream: Tensor) -> list[Tensor]:
    """The gradients of x and of the parameters that are there."""
    x, variant = call.x, call.variant(residual=False)
    if x.numel() == 0:
        return [tensor.new_zeros(tensor.shape) for tensor in (x, *call.parameters)]
    dx = gpu.empty_like(x)
    sums = x.new_empty((len(call.parameters), _ctas(x, variant, 1024), *x.shape[-2:]), dtype=torch.float32)
    tensors = (gpu.aligned_rows(x), gpu.aligned_rows(upstream), dx, sums)
    cache.launch(BACKWARD, variant, x.get_device(), *tensors, call.settings())
    return [dx, *sum_parameter_gradients(sums, call.parameters)]


def sum_parameter_gradients(parts: Tensor, parameters: list[Tensor]) -> list[Tensor]:
    """`parts` is fp32 [parameter, part, head, channel]. Each gradient gets its parameter's shape and dtype."""
    gradients = [gpu.empty_like(parameter) for parameter in parameters]
    if gradients:
        dtypes = tuple(gradient.dtype for gradient in gradients)
        cache.launch(SUM, dtypes, parts.get_device(), parts, [gpu.flat(gradient) for gradient in gradients])
    return gradients
