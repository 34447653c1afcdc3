"""What a fusion whose forward is in FP8 keeps for its backward, on enough rows: its weights, rounded and transposed,
and what its activation left, compressed. The second saves more memory than the first takes.

With fewer rows it keeps the usual 16 bits. Both share one buffer of bytes, whose size is a formula in the rows, so that
a traced graph serves any number of them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from flashnorm.gemm import fp8
from flashnorm.gemm.call import Layer
from flashnorm.gemm.kernels.config import Compressed
from flashnorm.runtime.program import Builder
from flashnorm.runtime.views import ALIGNMENT, PADDING, Shape, View, packed_offsets, size_by_sign

_WEIGHTS, _ACTIVATION = (".weights", ".scales"), (".compressed", ".exponents")


class KeptInFp8(NamedTuple):
    """The shapes are by name."""

    name: str  # of the buffer
    layers: list[str]  # their results
    spare_rows: Any  # beyond the fewest for FP8, or negative
    in_fp8: dict[str, Shape]
    in_16_bits: dict[str, Shape]

    @classmethod
    def of(cls, results: list[str], rows: Any, layers: Sequence[Layer], clearance: str) -> "KeptInFp8 | None":
        """The layers share their input."""
        if (fewest := fp8.fewest_rows_to_keep(clearance, layers)) is None:
            return None
        outs, ins = sum([layer.weight.shape[0] for layer in layers]), layers[0].weight.shape[1]
        shapes = Shape((ins, outs), torch.int8), Shape((ins,), torch.float32)
        name = f"{results[0]}.fp8"
        return cls(
            name, results, rows - fewest, {name + x: shape for x, shape in zip(_WEIGHTS, shapes, strict=True)}, {}
        )

    def with_activation(self, rows: Any, kept: dict[str, Shape]) -> "KeptInFp8":
        """`kept` is its slope, or both layers' results."""
        (*_, width), dtype, *_ = next(iter(kept.values()))
        shapes = Shape((rows, width), dtype if len(kept) == 2 else torch.int8), Shape((rows, width // 8), dtype)
        own = {self.name + x: shape for x, shape in zip(_ACTIVATION, shapes, strict=True)}
        return self._replace(in_fp8=self.in_fp8 | own, in_16_bits=kept)

    @property
    def shape(self) -> Shape:
        size = size_by_sign(self.spare_rows + 1, packed_offsets(self.in_16_bits)[1], packed_offsets(self.in_fp8)[1])
        return Shape((PADDING + torch.sym_max(size, 0),), torch.uint8)  # PyTorch guards on sizes of 0 and 1

    def views(self, build: Builder, buffer: View) -> dict[str, View]:
        shapes = self.in_fp8 if build.by_size("kept in FP8", self.spare_rows >= 0) else self.in_16_bits
        buffer = build.contiguous(buffer, ALIGNMENT)
        return {name: buffer.carved(offset, shapes[name]) for name, offset in packed_offsets(shapes)[0].items()}


def _pair(views: dict[str, View], first: str, endings: tuple[str, str]) -> list[View]:
    return [x for ending in endings if (x := views.get(f"{first}.fp8{ending}")) is not None]


def weights(views: dict[str, View], first: str) -> fp8.Quantised | None:
    """`first` is the result of a fusion's first linear layer, here and in the next."""
    return fp8.Quantised._make(pair) if (pair := _pair(views, first, _WEIGHTS)) else None


def activation(views: dict[str, View], first: str) -> Compressed | None:
    return Compressed._make(pair) if (pair := _pair(views, first, _ACTIVATION)) else None
