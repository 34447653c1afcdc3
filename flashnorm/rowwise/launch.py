"""From an operator's arguments to the row-wise kernels' launches."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from flashnorm.rowwise.variant import Variant
from flashnorm.runtime import cache, gpu
from flashnorm.spec import NormCode, NormVariant, RopeVariant

FORWARD = "flashnorm.rowwise.norm_kernels:NormForward"
BACKWARD = "flashnorm.rowwise.norm_kernels:NormBackward"
SUM = "flashnorm.rowwise.sum_kernel:SumParameterGradients"

# On one multiprocessor: whole waves at the usual occupancies, and just one if each thread has sums to write.
_FORWARD_THREADS, _BACKWARD_THREADS, _SUMMING_THREADS = 3072, 1536, 512
# The sum kernel has a CTA for every 32 results. With more terms for each than this, a first pass makes more results.
_MOST_TERMS, _FIRST_RESULTS = 1536, 4096


class Call(NamedTuple):
    x: Tensor
    cu_seqlens: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    cos: Tensor | None
    sin: Tensor | None
    norm: int  # a NormCode
    rope: int  # a RopeCode
    eps: float
    weight_offset: float

    @property
    def parameters(self) -> list[Tensor]:
        return [tensor for tensor in (self.weight, self.bias) if tensor is not None]

    def variant(self, residual: bool, wide_upstream: bool = False) -> Variant:
        x, code = self.x, self.norm
        spanned = x.shape[-2] if code & NormCode.ACROSS_HEADS else 1
        norm = NormVariant.of(bool(code & NormCode.CENTRED), spanned > 1, self.weight, self.bias) if code else None
        rope = RopeVariant.of(self.cos, self.sin, self.rope)
        packed = self.cu_seqlens is not None
        return Variant(x.dtype, spanned, x.shape[-1], x.dim(), packed, norm, rope, residual, wide_upstream)

    def settings(self, slots: int) -> tuple[object, ...]:
        """The fields of thread.Settings."""
        tables = gpu.aligned_table(self.cos), gpu.aligned_table(self.sin)
        flat = gpu.flat(self.cu_seqlens), gpu.flat(self.weight), gpu.flat(self.bias)
        return (*flat, tables, self.eps, self.weight_offset, slots)

    def slots(self, variant: Variant, threads: int | None = None) -> int:
        """How many tokens the grid takes at a time, with `threads` on each multiprocessor, or the backward's."""
        threads = threads or (_SUMMING_THREADS if self.parameters else _BACKWARD_THREADS)
        heads, head_dim = self.x.shape[-2:]
        wanted = threads * gpu.multiprocessors(self.x.get_device()) // (heads * _lanes(variant))
        return max(min(self.x.numel() // (heads * head_dim), wanted), 1)

    def allocate_sums(self, slots: int) -> Tensor:
        return self.x.new_empty((len(self.parameters), slots, *self.x.shape[-2:]), dtype=torch.float32)


@functools.cache
def _lanes(variant: Variant) -> int:
    return variant.layout.lanes


def forward(call: Call, residual: Tensor | None = None) -> Tensor:
    x, out = call.x, gpu.empty_like(call.x)
    if x.numel() > 0:
        variant = call.variant(residual is not None)
        tensors = (gpu.aligned_rows(x), None if residual is None else gpu.aligned_rows(residual), out)
        cache.launch(FORWARD, variant, x.get_device(), tensors, call.settings(call.slots(variant, _FORWARD_THREADS)))
    return out


def backward(call: Call, upstream: Tensor, residual: Tensor | None = None) -> list[Tensor]:
    """The gradients of x, with `residual` added, and of the parameters that are there. `upstream` may be fp32."""
    x, variant = call.x, call.variant(residual is not None, upstream.dtype == torch.float32)
    if x.numel() == 0:
        return [tensor.new_zeros(tensor.shape) for tensor in (x, *call.parameters)]
    dx, slots = gpu.empty_like(x), call.slots(variant)
    inputs = [None if t is None else gpu.aligned_rows(t) for t in (x if call.norm else None, upstream, residual)]
    sums = call.allocate_sums(slots)
    cache.launch(BACKWARD, variant, x.get_device(), (*inputs, dx), sums, call.settings(slots))
    return [dx, *sum_parameter_gradients(sums, call.parameters)]


def sum_parameter_gradients(parts: Tensor, parameters: list[Tensor]) -> list[Tensor]:
    """`parts` is fp32 [parameter, part, head, channel]. Each gradient gets its parameter's shape and dtype."""
    gradients = [gpu.empty_like(parameter) for parameter in parameters]
    if gradients:
        count, terms, heads, channels = parts.shape
        if terms * heads * channels > _MOST_TERMS * min([gradient.numel() for gradient in gradients]):
            fewer = parts.new_empty((count, -(-_FIRST_RESULTS // (heads * channels)), heads, channels))
            _sum(parts, fewer.unbind())
            parts = fewer
        _sum(parts, gradients)
    return gradients


def _sum(parts: Tensor, results: Sequence[Tensor]) -> None:
    dtypes, largest = tuple([result.dtype for result in results]), max([result.numel() for result in results])
    cache.launch(SUM, dtypes, parts.get_device(), parts, [gpu.flat(result) for result in results], largest)
