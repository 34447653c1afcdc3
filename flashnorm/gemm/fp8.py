"""Says which products take FP8, and plans the rounding of their operands. WGMMA reads those only along the sum, so a
weight's gradient takes transposed copies."""

import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from flashnorm import torch_private
from flashnorm.gemm import heuristics
from flashnorm.gemm.call import Layer
from flashnorm.gemm.conversions import is_transposed
from flashnorm.gemm.kernels.config import Fp8Copy
from flashnorm.rowwise.kernels.config import MAX_ROWS
from flashnorm.runtime import trust
from flashnorm.runtime.program import Builder
from flashnorm.runtime.views import ALIGNMENT, Aligned, Shape, View

FIND_PEAKS = "flashnorm.gemm.kernels.quantise:FindPeaks"
QUANTISE = "flashnorm.gemm.kernels.quantise:Quantise"
IN_FP8 = "FP8"


def precision(
    build: Builder, clearance: str, rows: int, layers: Sequence[Layer], products: int, is_forward: bool
) -> str:
    """`IN_FP8`, or why not. The layers share their input, and take one product or, with the weights' gradients, two."""
    outs, ins = sum([layer.weight.shape[0] for layer in layers]), layers[0].weight.shape[1]
    if build.gpu.generation != "sm90" or clearance == trust.NEVER:
        return "16 bits, since only Hopper has our FP8 kernels"
    if rows == 0 or any([size == 0 or size % 16 != 0 for layer in layers for size in layer.weight.shape]):
        return "16 bits, since there are no rows, or a size of the layer is no multiple of 16"
    n, k = (outs, ins) if is_forward else (ins, outs)
    pays = heuristics.fp8_pays(rows, n, k, products, len(layers), heuristics.H200_COSTS)
    may_pay = heuristics.fp8_pays(MAX_ROWS, n, k, products, len(layers), heuristics.H200_COSTS)
    is_taken = clearance == trust.ALWAYS or (may_pay and build.by_size((IN_FP8, n, k), pays))
    return IN_FP8 if is_taken else "16 bits, since that is faster at this shape"


class Quantised(NamedTuple):
    values: View  # int8. Its rows have room for whole vectors.
    scales: View  # of each row

    @classmethod
    def allocate(cls, build: Builder, rows: int, width: int) -> "Quantised":
        values = build.scratch((rows, -(-width // ALIGNMENT) * ALIGNMENT), torch.int8)
        return cls(values.narrow(1, 0, width), build.scratch((rows,), torch.float32))

    def as_pairs(self, dtype: torch.dtype) -> View:
        """Our GEMMs load it as a 16-bit matrix of half the width."""
        (rows, width), stride = self.values.shape, self.values.stride(0)
        return self.values.carved(0, Shape((rows, stride // 2), dtype)).narrow(1, 0, width // 2)

    def part(self, peaks: View, first: int, width: int) -> Fp8Copy:
        return Fp8Copy(Aligned(self.values.narrow(1, first, width), 8, fixed_width=False), peaks, self.scales)


def _multiply(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, out: Tensor) -> None:
    """Without fast accumulation, which would shrink a sum over many tokens."""
    a, b = a.view(torch.float8_e4m3fn), b.view(torch.float8_e4m3fn)
    torch_private.scaled_mm(a, b.T, a_scale, b_scale, out_dtype=out.dtype, out=out)


class Quantiser:
    """For the products of layers that share an input."""

    def __init__(self, build: Builder, summed_over_rows: Collection[View] = ()) -> None:
        """Those matrices will go to `add_outer_sum` too, so one pass writes both of their copies."""
        self.build, self.summed_over_rows = build, summed_over_rows
        self._transposed: dict[View, Quantised] = {}

    def _peaks(self, count: int = 1) -> View:
        return self.build.scratch((count,), torch.int32, zeroed=True)

    def _add_passes(self, copies: Sequence[tuple[View, Fp8Copy | None, Fp8Copy | None]]) -> None:
        for x, *both in copies:
            of_rows, overall = [copy and copy.peaks for copy in both]
            self.build.launch(FIND_PEAKS, None, x=self.build.matrix(x), of_rows=of_rows, overall=overall)
        for x, by_rows, transposed in copies:
            self.build.launch(QUANTISE, None, x=self.build.matrix(x), by_rows=by_rows, transposed=transposed)

    def _room_to_transpose(self, x: View) -> Fp8Copy:
        """cuBLAS takes a sum of a multiple of 16 terms."""
        length = -(-x.shape[0] // 16) * 16
        self._transposed[x] = Quantised.allocate(self.build, x.shape[1], length)
        return self._transposed[x].part(self._peaks(), 0, length)

    def joined(self, matrices: Sequence[View], *, are_weights: bool) -> Quantised:
        """Side by side, so that a sum of products is one product. Weights that are stored transposed share a scale."""
        matrices = [*map(self.build.flattened, matrices)]
        widths, rows, flips = [x.shape[1] for x in matrices], matrices[0].shape[0], is_transposed(matrices[0])
        flips, whole = flips and are_weights, Quantised.allocate(self.build, rows, sum(widths))
        peaks, copies = self._peaks(1 if flips else rows), []
        for x, end in zip(matrices, itertools.accumulate(widths), strict=True):
            part = whole.part(peaks, end - x.shape[1], x.shape[1])
            other = self._room_to_transpose(x) if x in self.summed_over_rows and not flips else None
            copies.append((x.T, None, part) if flips else (x, part, other))
        self._add_passes(copies)
        return whole

    def add_outer_sum(self, rows: View, columns: View, out: View) -> None:
        """`out = rows.T @ columns`. `out` may be fp32, or transposed."""
        factors = [*map(self.build.flattened, (columns, rows) if is_transposed(out) else (rows, columns))]
        missing = [x for x in dict.fromkeys(factors) if x not in self._transposed]
        self._add_passes([(x, None, self._room_to_transpose(x)) for x in missing])
        a, b = [self._transposed[x] for x in factors]
        scales = [x.scales.narrow(0, 0, 1) for x in (a, b)]
        self.build.call(_multiply, a.values, b.values, *scales, out.T if is_transposed(out) else out)
