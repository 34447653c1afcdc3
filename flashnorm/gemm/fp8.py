"""Says which products take FP8, and plans the rounding of their operands. WGMMA reads those only along the sum, so a
weight's gradient takes transposed copies."""

import bisect
import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from flashnorm import torch_private
from flashnorm.gemm import heuristics
from flashnorm.gemm.call import Layer, has_adapters, total_rank
from flashnorm.gemm.conversions import is_transposed
from flashnorm.gemm.kernels.config import (
    FP8_BLOCK,
    FP8_COLUMNS,
    Compressed,
    Fp8Copy,
    Fp8Job,
    Fp8Pass,
    Fp8Phase,
    Fp8Target,
    Normalising,
)
from flashnorm.rowwise.kernels.config import MAX_ROWS
from flashnorm.runtime import trust
from flashnorm.runtime.fields import NormFields
from flashnorm.runtime.groups import group_count
from flashnorm.runtime.program import Builder
from flashnorm.runtime.views import ALIGNMENT, Aligned, Shape, View

QUANTISE = "flashnorm.gemm.kernels.quantise:Quantise"
IN_FP8 = "FP8"
_REPAIRING_STRETCHES = 8  # with more, their CTAs would take long just to find that all is well
_ROWS_OF_A_SUM = 32


def obstacle(generation: str, clearance: str, rows: int, sizes: Sequence[int]) -> str | None:
    if generation != "sm90" or clearance == trust.NEVER:
        return "16 bits, since only Hopper has our FP8 kernels"
    if rows == 0 or any([size == 0 or size % 16 != 0 for size in sizes]):
        return "16 bits, since there are no rows, or a size of the layer is no multiple of 16"
    return None


def _obstacle_of_layers(generation: str, clearance: str, rows: int, layers: Sequence[Layer]) -> str | None:
    if reason := obstacle(generation, clearance, rows, [int(size) for layer in layers for size in layer.weight.shape]):
        return reason
    if has_adapters(layers) and ((rank := int(total_rank(layers))) == 0 or rank % 8 != 0):
        return "16 bits, since the adapters' ranks add up to no multiple of 8"
    return None


def if_faster(clearance: str, pays: bool) -> str:
    return IN_FP8 if pays or clearance == trust.ALWAYS else "16 bits, since that is faster at this shape"


def precision(
    build: Builder, clearance: str, rows: int, layers: Sequence[Layer], products: int, is_forward: bool
) -> str:
    """`IN_FP8`, or why not. The layers share their input, and take one product or, with the weights' gradients, two."""
    if reason := _obstacle_of_layers(build.gpu.generation, clearance, rows, layers):
        return reason
    outs, ins = sum([layer.weight.shape[0] for layer in layers]), layers[0].weight.shape[1]
    n, k = (outs, ins) if is_forward else (ins, outs)
    pays, may_pay = [heuristics.fp8_pays(m, n, k, products, heuristics.H200_COSTS) for m in (rows, MAX_ROWS)]
    return if_faster(clearance, may_pay and build.by_size((IN_FP8, n, k), pays))


def fewest_rows_to_keep(clearance: str, layers: Sequence[Layer]) -> int | None:
    """For a forward in FP8 to keep its weights' transposed copies. From so many rows on both passes take FP8, and the
    copies are at most a quarter of the layers' wider activation: they are not sharded under FSDP."""
    if layers[0].fp8 is not True or _obstacle_of_layers(layers[0].generation, clearance, 1, layers):
        return None
    outs, ins = sum([int(layer.weight.shape[0]) for layer in layers]), int(layers[0].weight.shape[1])

    def pays(rows: int) -> bool:
        passes = (outs, ins, 1), (ins, outs, 2)
        return clearance == trust.ALWAYS or all([heuristics.fp8_pays(rows, *x, heuristics.H200_COSTS) for x in passes])

    return bisect.bisect(range(MAX_ROWS), False, 2 * min(outs, ins), key=pays) if pays(MAX_ROWS) else None


class Quantised(NamedTuple):
    values: View  # int8. Its rows have room for whole vectors.
    scales: View  # of each row, or the exponents of `Fp8Blocks`

    @classmethod
    def allocate(cls, build: Builder, rows: int, width: int) -> "Quantised":
        values = build.scratch((rows, -(-width // ALIGNMENT) * ALIGNMENT), torch.int8)
        return cls(values.narrow(1, 0, width), build.scratch((rows,), torch.float32))

    @classmethod
    def allocate_blocks(cls, build: Builder, rows: int, width: int) -> "Quantised":
        blocks = -(-width // FP8_BLOCK)
        exponents = build.scratch((rows, blocks + -blocks % 4), torch.int8)
        return cls(build.scratch((rows, width), torch.int8), exponents)

    @property
    def scales_for_kernel(self) -> Aligned:
        return Aligned(self.scales, 4, fixed_width=False)

    def as_pairs(self, dtype: torch.dtype) -> View:
        """Our GEMMs load it as a 16-bit matrix of half the width."""
        (rows, width), stride = self.values.shape, self.values.stride(0)
        return self.values.carved(0, Shape((rows, stride // 2), dtype)).narrow(1, 0, width // 2)

    def part(self, bounds: View, first: int, width: int) -> Fp8Copy:
        """`bounds` is zeroed, with a row for the guesses and one for the peaks."""
        guesses, peaks = bounds.unbind()
        return Fp8Copy(Aligned(self.values.narrow(1, first, width), 8, fixed_width=False), guesses, peaks, self.scales)


def multiply(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, out: Tensor) -> None:
    """`a @ b.T` by cuBLAS. Without fast accumulation, which would shrink a long sum."""
    a, b = a.view(torch.float8_e4m3fn), b.view(torch.float8_e4m3fn)
    torch_private.scaled_mm(a, b.T, a_scale, b_scale, out_dtype=out.dtype, out=out)


def for_kernel(build: Builder, compressed: Compressed | None) -> Compressed | None:
    return compressed and compressed._replace(values=build.matrix(compressed.values))


def expand(values: Tensor, exponents: Tensor, *outs: Tensor) -> None:
    """The matrices of a `Compressed`, for a backward that does not read them in its pass to FP8."""
    blocks = values.view(torch.float8_e4m3fn).unflatten(1, (-1, len(outs), 8))
    scales = (exponents.view(torch.uint8).unflatten(1, (-1, 2, 1)).int() << 23).view(torch.float32)
    for i, out in enumerate(outs):
        out.view(len(values), -1, 8).copy_(blocks[:, :, i].float().mul_(scales[:, :, i]))


def add_passes(build: Builder, jobs: Sequence[Fp8Job], activation: str | None = None, *, guesses: bool = True) -> None:
    """See `kernels/quantise.py`. The jobs' `stretches` are set here."""
    phases = (Fp8Phase.SAMPLE, Fp8Phase.GUESSED, Fp8Phase.REPAIR) if guesses else (Fp8Phase.MEASURE, Fp8Phase.MEASURED)
    for phase in phases if jobs else ():
        most = {Fp8Phase.SAMPLE: 1, Fp8Phase.REPAIR: _REPAIRING_STRETCHES}.get(phase, MAX_ROWS)
        own = [job._replace(stretches=min(-(-job.inputs[0].view.shape[1] // FP8_COLUMNS), most)) for job in jobs]
        build.launch(QUANTISE, Fp8Pass(phase, activation), jobs=own)


class Quantiser:
    """For the products of layers that share an input. It rounds each matrix once, and several in one launch."""

    def __init__(self, build: Builder, summed_over_rows: Collection[View] = (), biased: Collection[View] = ()) -> None:
        """The first of those matrices will go to `add_outer_sum` too, and the second want the sums of their columns."""
        self.build, self.summed_over_rows, self.biased = build, summed_over_rows, biased
        self.partial_sums: dict[View, View] = {}  # [part, column]
        self._joined: dict[tuple[View, ...], Quantised] = {}
        self._rooms: dict[tuple[View, ...], Quantised] = {}  # that outlast the program
        self._transposed: dict[View, Quantised] = {}
        self._jobs: list[Fp8Job] = []

    def _bounds(self, count: int = 1) -> View:
        return self.build.scratch((2, count), torch.int32, zeroed=True)

    def room_to_transpose(self, x: View, scales: int = 1) -> Fp8Copy:
        """cuBLAS takes a sum of a multiple of 16 terms."""
        length = -(-x.shape[0] // 16) * 16
        self._transposed[x] = self._joined[x.T,] = Quantised.allocate(self.build, x.shape[1], length)
        return self._transposed[x].part(self._bounds(scales), 0, length)

    def take_rounded(self, x: View, rounded: Quantised) -> None:
        """From the kernel that computed x."""
        self._joined[self.build.flattened(x),] = rounded

    def _parts(self, matrices: Sequence[View], scales: int) -> list[Fp8Copy]:
        key, bounds, widths = tuple(matrices), self._bounds(scales), [x.shape[1] for x in matrices]
        self._joined[key] = whole = self._rooms.get(key) or Quantised.allocate(self.build, key[0].shape[0], sum(widths))
        return [whole.part(bounds, end - x, x) for x, end in zip(widths, itertools.accumulate(widths), strict=True)]

    def targets(self, matrices: Sequence[View]) -> list[Fp8Target]:
        """Side by side, with a scale for each row."""
        for x in filter(self.biased.__contains__, matrices):
            self.partial_sums[x] = self.build.scratch((-(-x.shape[0] // _ROWS_OF_A_SUM), x.shape[1]), torch.float32)
        return [
            Fp8Target(
                part,
                self.room_to_transpose(x) if x in self.summed_over_rows else None,
                self.build.matrix(self.partial_sums.get(x)),
            )
            for x, part in zip(matrices, self._parts(matrices, matrices[0].shape[0]), strict=True)
        ]

    def _add_job(self, x: View, target: Fp8Target) -> None:
        """A job makes up to one copy of each kind."""
        inputs = [self.build.matrix(x)]
        for i, job in enumerate(self._jobs):
            (other,), reads_the_same = job.targets, job.inputs == inputs and job.norm is None
            if reads_the_same and not any([a and b for a, b in zip(other, target, strict=True)]):
                self._jobs[i] = Fp8Job(inputs, [Fp8Target._make([a or b for a, b in zip(other, target, strict=True)])])
                return
        self._jobs.append(Fp8Job(inputs, [target]))

    def _in_backward(self, weights: Sequence[View]) -> tuple[View, ...]:
        return tuple([self.build.flattened(x.T) for x in weights])

    def keep_for_backward(self, weights: Sequence[View], room: Quantised) -> None:
        """The pass that rounds the weights for a forward also writes them as the input's gradient takes them."""
        self._rooms[key := self._in_backward(weights)] = room
        self.joined(key, are_weights=True)

    def take_from_forward(self, weights: Sequence[View], room: Quantised) -> None:
        self._joined[self._in_backward(weights)] = room

    def joined(self, matrices: Sequence[View], *, are_weights: bool) -> Quantised:
        """Side by side, so that a sum of products is one product. Weights that are stored transposed share a scale.
        `flush` must follow."""
        if (key := tuple(map(self.build.flattened, matrices))) not in self._joined:
            flips = are_weights and is_transposed(key[0])
            targets = [Fp8Target(None, part) for part in self._parts(key, 1)] if flips else self.targets(key)
            for x, target in zip(key, targets, strict=True):
                self._add_job(x.T if flips else x, target)
        return self._joined[key]

    def transposed(self, x: View) -> Quantised:
        """`flush` must follow."""
        if (x := self.build.flattened(x)) not in self._transposed:
            self._add_job(x, Fp8Target(None, self.room_to_transpose(x)))
        return self._transposed[x]

    def transpose_normalised(self, result: View, x: View, norm: NormFields, statistics: View) -> None:
        """`result` only stands for `norm(x)`, which the pass computes on its way."""
        build, (rstd, *mean), groups = self.build, statistics.unbind(), group_count(norm)
        tables = [y and build.in_pieces(build.flattened(y)) for y in (norm.weight, norm.bias)]
        target = Fp8Target(None, self.room_to_transpose(build.flattened(result)))
        rows_each = groups and rstd.numel() // groups
        given = Normalising._make([rstd, next(iter(mean), None), *tables, norm.weight_offset, rows_each])
        self._jobs.append(Fp8Job([build.matrix(x)], [target], norm=given))

    def flush(self) -> None:
        add_passes(self.build, self._jobs)
        self._jobs = []

    def add_outer_sum(self, rows: View, columns: View, out: View) -> None:
        """`out = rows.T @ columns`. `out` may be fp32, or transposed."""
        a, b = map(self.transposed, (columns, rows) if is_transposed(out) else (rows, columns))
        self.flush()
        scales = [x.scales.narrow(0, 0, 1) for x in (a, b)]
        self.build.call(multiply, a.values, b.values, *scales, out.T if is_transposed(out) else out)
