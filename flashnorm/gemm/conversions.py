"""Copies matrices into another dtype, and may scale them. One launch takes all whose layout allows it."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from flashnorm.gemm.kernels.config import Conversion
from flashnorm.runtime.program import Builder
from flashnorm.runtime.views import ALIGNMENT, Shape, View

CONVERT = "flashnorm.gemm.kernels.convert:Convert"
_MOST_VALUES = 2**33  # the kernel counts vectors in 32 bits


def is_transposed(matrix: View | Tensor) -> bool:
    return bool(matrix.stride(0) == 1 != matrix.stride(1))


def _by_pytorch(scale: float, source: Tensor, destination: Tensor, factors: Tensor | None = None) -> None:
    torch.mul(source, scale if factors is None else factors * scale, out=destination)


def _suits_kernel(conversion: Conversion) -> bool:
    source, destination = conversion[:2]
    is_aligned = source.has_aligned_rows(ALIGNMENT) and destination.has_aligned_rows(ALIGNMENT)
    return bool(is_aligned and source.shape[1] % 8 == 0 and 0 < source.numel() < _MOST_VALUES)


def _as_stored(conversion: Conversion) -> Conversion:
    source, destination, _, factors = conversion
    flips = factors is None and is_transposed(source)
    return conversion._replace(source=source.T, destination=destination.T) if flips else conversion


def rounded(build: Builder, matrix: View, dtype: torch.dtype) -> View:
    """The matrix, or a copy that has the dtype."""
    if matrix.dtype == dtype:
        return matrix
    copy = build.allocate(Shape(matrix.shape, dtype, transposed=is_transposed(matrix)))
    add_rounding(build, matrix, copy)
    return copy


def add_rounding(build: Builder, x: View, out: View) -> None:
    add_conversions(build, [Conversion(build.flattened(x), build.flattened(out), 1.0, None)])


def add_conversions(build: Builder, conversions: Sequence[Conversion]) -> None:
    launched = []
    for given in conversions:
        source, destination, scale, factors = given
        if _suits_kernel(own := _as_stored(given)):
            launched.append(Conversion(build.matrix(own.source), build.matrix(own.destination), scale, factors))
        elif scale == 1 and factors is None:
            build.call(Tensor.copy_, destination, source)
        else:
            build.call(partial(_by_pytorch, scale), source, destination, *([factors] if factors else []))
    if launched:
        build.launch(CONVERT, None, conversions=launched, most_vectors=max([x[0].view.numel() for x in launched]) // 8)
