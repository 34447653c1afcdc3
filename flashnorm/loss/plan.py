"""Plans the loss. For each chunk of rows, it makes the logits' gradient, and cuBLAS multiplies that out."""

from collections.abc import Sequence

import torch
from torch import Tensor

from flashnorm.gemm import launches, limits
from flashnorm.gemm.conversions import add_conversions, rounded
from flashnorm.gemm.forward import CUBLAS, FUSED
from flashnorm.gemm.kernels.config import Conversion, ExponentialTensors, column_tiles
from flashnorm.gemm.products import Product, add_by_cublas, for_cublas, multiply_into_fp32, sum_rows
from flashnorm.loss.call import BOOSTS, Call, Results, ScaleCall
from flashnorm.loss.kernels.config import Exponentials, Rows, SortedTargets, TargetTerms
from flashnorm.rowwise.plan import add_reduction, count_tokens
from flashnorm.runtime.plan import Route
from flashnorm.runtime.program import Builder
from flashnorm.runtime.views import Shape, View

EXPONENTIAL = "flashnorm.gemm.kernels.epilogues.exponential:Exponential"
TARGET_LOGITS = "flashnorm.loss.kernels.targets:TargetLogits"
FINISH = "flashnorm.loss.kernels.targets:FinishRows"
ADD_TARGETS = "flashnorm.loss.kernels.targets:AddTargets"
SOFTMAX = "flashnorm.loss.kernels.softmax:SoftmaxLoss"

# Each chunk reads and writes the weight's fp32 gradient. Twice this many rows still save about 1% of the time.
USUAL_ROWS = 4096
FEW_LOGITS = 2**25  # a chunk may always have so many
_MANY_LOGITS = 2**30  # twice the rows must stay below so many
_ROWS_OF_A_CLUSTER = 256


def chunk_rows(rows: int, words: int, has_weight_gradient: bool) -> int:
    if rows * words <= FEW_LOGITS:
        return rows
    most_rows = 2 * USUAL_ROWS if has_weight_gradient and 2 * USUAL_ROWS * words < _MANY_LOGITS else USUAL_ROWS
    chunks = max(-(-rows // max(most_rows, FEW_LOGITS // words)), 2)
    return min(-(-rows // (chunks * _ROWS_OF_A_CLUSTER)) * _ROWS_OF_A_CLUSTER, rows)


def _aligned_stretches(words: int) -> Sequence[tuple[int, int]]:
    """Starts and lengths. cuBLAS is several times slower on a size that is no multiple of 8."""
    return [(first, count) for first, count in ((0, words // 8 * 8), (words // 8 * 8, words % 8)) if count]


def _add_product(a: Tensor, b: Tensor, out: Tensor) -> None:
    torch.addmm(out, a, b, out_dtype=torch.float32, out=out)


def _sort(targets: Tensor, words: Tensor, rows: Tensor) -> None:
    torch.sort(targets, stable=True, out=(words, rows))


class _Chunks:
    """Of one call. The methods work on the rows that `select` has chosen."""

    def __init__(self, build: Builder, call: Call, results: Results, losses: View) -> None:
        self.build, self.call, self.results = build, call, results
        self.whole_x, self.words = build.matrix(call.x).view, call.weight.shape[0]  # type: ignore[union-attr]
        self.weight = build.matrix(rounded(build, call.weight, call.x.dtype)).view  # type: ignore[union-attr]
        self.size = chunk_rows(call.x.shape[0], self.words, results.weight_gradient is not None)
        vectors = build.vector(call.targets), build.vector(call.row_weights), losses, results.factors
        self.whole_rows = Rows(*vectors, call.softcap or None)
        self.room = build.scratch((self.size, -(-self.words // 64) * 64), call.x.dtype)  # rows start on whole lines
        self.slopes = build.scratch(losses.shape, torch.float32)
        self.kept: dict[str, View] = {}

    def scratch(self, name: str, columns: int, dtype: torch.dtype) -> View:
        """[rows, columns], in memory that all chunks share."""
        if name not in self.kept:
            self.kept[name] = self.build.scratch((self.size, columns), dtype)
        return self.kept[name].narrow(0, 0, self.count)

    def select(self, first: int) -> None:
        self.first, self.count = first, min(self.size, self.whole_x.shape[0] - first)
        self.x, self.matrix = self.own(self.whole_x), self.room.narrow(0, 0, self.count)
        self.rows = Rows._make([self.own(x) if isinstance(x, View) else x for x in self.whole_rows])

    def own(self, x: View) -> View:
        return x.narrow(0, self.first, self.count)

    def add_fused(self) -> View:
        """Returns what to multiply the matrix by for the weight's gradient."""
        build, rows, count = self.build, self.rows, self.count
        x, matrix = build.matrix(self.x), build.matrix(self.matrix) if self.call.differentiates else None
        target_logits, sums = (self.scratch(name, 1, torch.float32).view(count) for name in ("logits", "sums"))
        weight, bias = build.matrix(self.weight), build.vector(self.call.bias)
        build.launch(TARGET_LOGITS, None, x=x, weight=weight, bias=bias, rows=rows, out=target_logits)
        gemm = launches.TableGemm(build, [Product([self.x], [self.weight], self.call.bias)])
        tiles = column_tiles(self.words, gemm.tiling)
        partials = self.scratch("partials", tiles, torch.float32).view(tiles, count)
        peaks, overflowed = (build.scratch((size,), torch.int32, zeroed=True) for size in (count, 1))
        # The second launch raises no peak, and does nothing unless the first has raised one.
        for earlier, wanted in ((build.scratch((0,), torch.int32),) * 2, (peaks, overflowed)):
            vectors = target_logits, rows.targets, earlier, peaks, overflowed
            gemm.launch(EXPONENTIAL, ExponentialTensors(*vectors, matrix, partials, rows.softcap), wanted=wanted)
        add_reduction(build, partials.unsqueeze(1).unsqueeze(0), [sums])
        scaled = self.results.weight_gradient and self.scratch("scaled", self.x.shape[1], self.x.dtype)
        found, dx = Exponentials(target_logits, peaks, sums), self.results.x_gradient
        terms = dx and TargetTerms(weight, build.matrix(self.own(dx)), self.own(self.slopes))
        build.launch(FINISH, None, x=x, scaled=build.matrix(scaled), rows=rows, found=found, terms=terms)
        return scaled or self.x

    def add_unfused(self) -> View:
        for first, count in _aligned_stretches(self.words):
            bias = self.call.bias and self.call.bias.narrow(0, first, count)
            product = Product([self.x], [self.weight.narrow(0, first, count)], bias)
            add_by_cublas(self.build, product, self.matrix.narrow(1, first, count))
        settings = {"width": self.words, "smoothing": self.call.smoothing, "boost": BOOSTS[self.x.dtype]}
        self.build.launch(SOFTMAX, None, matrix=self.build.matrix(self.matrix), rows=self.rows, **settings)
        return self.x

    def add_gradients(self, scaled: View, *, after_targets: bool) -> None:
        build, results, over_rows = self.build, self.results, _add_product if self.first else multiply_into_fp32
        if results.bias_gradient is not None:
            factors = self.scratch("factors", 1, self.x.dtype).view(self.count)
            build.call(Tensor.copy_, factors, self.own(results.factors))
        for first, count in _aligned_stretches(self.words):
            matrix, weight = self.matrix.narrow(1, first, count), for_cublas(build, self.weight.narrow(0, first, count))
            over_words = _add_product if first or after_targets else multiply_into_fp32
            build.call(over_words, matrix, weight, self.own(results.x_gradient))
            if results.weight_gradient is not None:
                build.call(
                    over_rows, matrix.T, for_cublas(build, scaled), results.weight_gradient.narrow(0, first, count)
                )
            if results.bias_gradient is not None:
                build.call(
                    over_rows, factors.view(1, self.count), matrix, results.bias_gradient.narrow(1, first, count)
                )

    def add_targets(self) -> None:
        """After the last chunk."""
        build, targets, results = self.build, self.whole_rows.targets, self.results
        order = SortedTargets(build.scratch_like(targets), build.scratch(targets.shape, torch.int64), self.slopes)
        build.call(_sort, targets, order.words, order.rows)
        x, weight, bias = *map(build.matrix, (self.whole_x, results.weight_gradient)), results.bias_gradient
        build.launch(
            ADD_TARGETS,
            None,
            x=x,
            order=order,
            words=self.words,
            weight_gradient=weight,
            bias_gradient=build.vector(bias),
        )


def _obstacle(build: Builder, call: Call, rows: int) -> str | None:
    if call.x.dtype == torch.float16:
        return "fp16 lacks the range for the exponentials"
    if call.smoothing > 0:
        return "label smoothing needs the logits themselves"
    words = -(-call.weight.shape[0] // 8) * 8
    return limits.for_table(build, call.clearance, rows, [words], [call.x.shape[1]], 3 * rows * words)


def plan_forward(build: Builder, call: Call, results: Results) -> Route:
    if (rows := count_tokens(call.x, 1)) == 0:
        build.zero(results)
        return Route(CUBLAS)
    losses = build.scratch((rows,), torch.float32) if call.sums else results.loss
    chunks = _Chunks(build, call, results, losses)
    obstacle = _obstacle(build, call, chunks.size)
    for first in range(0, rows, chunks.size):
        chunks.select(first)
        scaled = chunks.add_unfused() if obstacle else chunks.add_fused()
        if call.differentiates:
            chunks.add_gradients(scaled, after_targets=obstacle is None)
    if obstacle is None and (results.weight_gradient or results.bias_gradient):
        chunks.add_targets()
    if call.sums:
        build.call(sum_rows, losses, results.loss)
    return Route(FUSED) if obstacle is None else Route(CUBLAS, {"softmax": obstacle})


def plan_scale(build: Builder, call: ScaleCall) -> tuple[list[View], list[Route]]:
    scaled = build.tensor(Shape(call.matrix.shape, call.dtype))
    add_conversions(build, [Conversion(call.matrix, scaled, call.scale, call.factors)])
    return [scaled], [Route("row-wise")]
