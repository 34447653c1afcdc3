"""The launches for each chunk of rows: its logits, its results, the logits' gradient, and the products with that."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flashnorm.gemm import launches
from flashnorm.gemm.conversions import is_transposed, rounded
from flashnorm.gemm.cublas import add_multiplication, for_cublas
from flashnorm.gemm.kernels.config import ExponentialTensors, column_tiles
from flashnorm.gemm.products import Product, add_by_cublas
from flashnorm.loss import fp8
from flashnorm.loss.call import Call
from flashnorm.loss.kept import Gradients, matrix_shape
from flashnorm.loss.kernels import config as kernels
from flashnorm.rowwise.plan import add_reduction
from flashnorm.runtime.descriptions import mapped
from flashnorm.runtime.program import Builder
from flashnorm.runtime.views import View

EXPONENTIAL = "flashnorm.gemm.kernels.epilogues.exponential:Exponential"
TARGET_LOGITS = "flashnorm.loss.kernels.targets:TargetLogits"
FINISH = "flashnorm.loss.kernels.targets:FinishRows"
ADD_TARGETS = "flashnorm.loss.kernels.scatter:AddTargets"
SOFTMAX = "flashnorm.loss.kernels.softmax:SoftmaxLoss"

_MOST_WORDS = {1: 64, 8: 384, 32: 1536, 256: 16384, kernels.CTA_THREADS: 2**31}  # by the threads that share a row
_MOST_WORDS_OF_A_LONE_CTA = 2**16
_FEWEST_WORDS_TO_SPLIT, LEAST_WORK_TO_SPLIT, _ROWS_OF_A_TILE = 256, 2**29, 64

Multiplication = tuple[View, View, View, bool]  # two factors, the result, and whether it adds to that


class Work(NamedTuple):
    """What a pass over the rows computes."""

    values: kernels.Values | None = None
    gradients: Gradients | None = None  # in fp32, unless the logits are given
    upstreams: kernels.Upstreams = kernels.Upstreams()
    logits: View | None = None  # are written with the values, and otherwise given
    boost: float = 1.0  # multiplies the gradients
    in_place: bool = False  # the given logits' gradient takes their place


def _aligned_stretches(call: Call, whole: int = 0) -> Sequence[tuple[int, int]]:
    """Starts and lengths of the words. cuBLAS is several times slower on a large size that is no multiple of 8."""
    words, work = call.words, max(call.rows, _ROWS_OF_A_TILE) * call.head.weights[0].numel()
    whole = whole or (words if words < _FEWEST_WORDS_TO_SPLIT or work < LEAST_WORK_TO_SPLIT else words // 8 * 8)
    return [(first, count) for first, count in ((0, whole), (whole, words - whole)) if count]


def _threads_of_a_row(build: Builder, call: Call) -> int:
    """A cluster for each row, if all run at once. Clusters leave up to an eighth of the SMs idle."""
    suits_clusters = build.gpu.fuses and call.words > _MOST_WORDS_OF_A_LONE_CTA
    if suits_clusters and build.by_size("few rows", call.rows * kernels.CLUSTER_CTAS <= build.gpu.sms * 7 // 8):
        return kernels.CLUSTER_CTAS * kernels.CTA_THREADS
    return next(count for count, words in _MOST_WORDS.items() if call.words <= words)


def _sort(targets: Tensor, words: Tensor, rows: Tensor) -> None:
    torch.sort(targets, stable=True, out=(words, rows))


def rows_of(call: Call, targets: Any) -> kernels.Rows:
    low, high = (call.ignore_index + 2**31) % 2**32 - 2**31, call.ignore_index >> 32  # both signed
    return kernels.Rows(targets, (low, high), call.words, call.softcap or None, 1 / call.temperature, call.sign)


class Chunks:
    """Of one pass. The methods work on the rows that `select` has chosen."""

    def __init__(self, build: Builder, call: Call, work: Work, size: int, *, fused: bool, takes_fp8: bool) -> None:
        self.build, self.call, self.work, self.size, self.fused = build, call, work, size, fused
        self.all_inputs = [self.operand(x) for x in call.head.inputs]
        weights = [rounded(build, x, call.dtype) for x in call.head.weights]
        self.weights = [x if is_transposed(x) and not fused else self.operand(x) for x in weights]
        self.targets = build.vector(call.targets)
        self.target_words, self.slopes = (build.scratch((call.rows * fused,), x) for x in (torch.int32, torch.float32))
        self.shared: dict[object, View] = {}
        self.in_fp8 = None
        if takes_fp8 and work.gradients is not None:
            weight = self.weights[0].narrow(0, 0, fp8.words_in_fp8(call))
            self.in_fp8 = fp8.Fp8Products(build, weight, size, work.gradients.head.inputs[0] is not None)

    def operand(self, x: View) -> View:
        """Only cuBLAS gets a width that is no multiple of 8."""
        return for_cublas(self.build, x) if x.shape[1] % 8 else self.build.matrix(x).view  # type: ignore[union-attr]

    def add(self) -> None:
        for first in range(0, self.call.rows, self.size):
            self.select(first)
            scaled = self.add_fused() if self.fused else self.add_unfused()
            if self.work.gradients is not None:
                self.add_products(self.work.gradients, scaled)
        if self.fused and self.work.gradients is not None:
            self.add_targets(self.work.gradients)

    def select(self, first: int) -> None:
        self.first, self.count = first, min(self.size, self.call.rows - first)
        self.inputs, self.rows = [*map(self.own, self.all_inputs)], rows_of(self.call, self.own(self.targets))

    def own(self, tree: Any) -> Any:
        return mapped(tree, lambda x: x and x.narrow(0, self.first, self.count))

    def scratch(self, name: object, columns: int, dtype: torch.dtype) -> View:
        """[rows, columns], in memory that all chunks share."""
        if name not in self.shared:
            self.shared[name] = self.build.scratch((self.size, columns), dtype)
        return self.shared[name].narrow(0, 0, self.count)

    def vector(self, name: str) -> View:
        return self.scratch(name, 1, torch.float32).view(self.count)

    def matrix(self) -> View:
        if self.work.in_place:
            return self.own(self.work.logits)  # type: ignore[no-any-return]
        return self.scratch("matrix", matrix_shape(self.call, 0).sizes[1], self.call.dtype)

    def add_fused(self) -> list[Any]:
        """Returns what to multiply the matrix by for each weight's gradient."""
        build, gradients, values = self.build, self.work.gradients, self.own(self.work.values)
        terms = [kernels.Term(build.matrix(x), build.matrix(y)) for x, y in zip(self.inputs, self.weights, strict=True)]
        rounded_logits = values and values.is_top1 and self.vector("rounded")
        targets = kernels.TargetLogits(self.own(self.target_words), self.vector("exact"), rounded_logits)
        build.launch(
            TARGET_LOGITS, None, terms=terms, bias=build.vector(self.call.head.bias), rows=self.rows, out=targets
        )
        found, factors, scaled = self.add_exponentials(targets, values and values.entropy), None, []
        if gradients is not None:
            factors = self.own(kernels.Factors(self.work.upstreams.losses, gradients.factors, self.slopes))
            for i, (dx, dweight) in enumerate(zip(*gradients.head[:2], strict=True)):
                scaled.append(dweight and self.scratch(("scaled", i), dweight.shape[1], self.call.dtype))
                terms[i] = terms[i]._replace(x_gradient=build.matrix(self.own(dx)), scaled=build.matrix(scaled[i]))
        given = {"values": values, "factors": factors, "terms": terms if gradients else []}
        build.launch(FINISH, None, rows=self.rows, targets=targets, found=found, **given)
        return scaled

    def add_exponentials(self, targets: kernels.TargetLogits, entropy: View | None) -> kernels.Exponentials:
        build, count, logits = self.build, self.count, self.own(self.work.logits)
        gemm = launches.TableGemm(build, [Product(self.inputs, self.weights, self.call.head.bias)])
        tiles = column_tiles(self.call.words, gemm.tiling)
        sums = [self.vector("sums"), entropy and self.vector("moments"), targets.rounded and self.vector("rivals")]
        kinds = len([*filter(None, sums)])
        partials = self.scratch("partials", kinds * tiles, torch.float32).view(kinds, tiles, count)
        remaining = iter(partials.unbind())
        outs = build.matrix(self.matrix() if self.work.gradients else logits), *[x and next(remaining) for x in sums]
        peaks, overflowed = (build.scratch((size,), torch.int32, zeroed=True) for size in (count, 1))
        # The second launch raises no peak, and does nothing unless the first has raised one.
        for earlier, wanted in ((build.scratch((0,), torch.int32),) * 2, (peaks, overflowed)):
            tensors = *targets, earlier, peaks, overflowed, *outs, self.rows.softcap, self.rows.scale
            gemm.launch(EXPONENTIAL, ExponentialTensors._make(tensors), logits is not None, wanted=wanted)
        add_reduction(build, partials.unsqueeze(2), sums)
        return kernels.Exponentials._make([peaks, *sums])

    def add_unfused(self) -> list[Any]:
        build, call, work = self.build, self.call, self.work
        logits, gradient = self.own(work.logits) or self.matrix(), None
        for first, count in _aligned_stretches(call) if work.values or not work.logits else ():
            *weights, bias = [x and x.narrow(0, first, count) for x in (*self.weights, call.head.bias)]
            add_by_cublas(build, Product(self.inputs, weights, bias), logits.narrow(1, first, count))
        if work.gradients is not None:
            factors, upstreams = self.own((work.gradients.factors, work.upstreams))
            gradient = kernels.Gradient(build.matrix(self.matrix()), factors, upstreams, work.boost)
        given = {"smoothing": call.smoothing, "values": self.own(work.values), "gradient": gradient}
        build.launch(SOFTMAX, _threads_of_a_row(build, call), matrix=build.matrix(logits), rows=self.rows, **given)
        return self.inputs

    def add_products(self, gradients: Gradients, scaled: list[Any]) -> None:
        """The larger operand that can be freed is used up first."""
        build, (dxs, dweights, dbias), matrix = self.build, gradients.head, self.matrix()
        for_inputs, for_head = list[Multiplication](), list[Multiplication]()
        if dbias is not None and not self.fused and self.count == self.call.rows:  # faster than a product with ones
            add_reduction(build, matrix.narrow(1, 0, self.call.words).unsqueeze(1).unsqueeze(0), [dbias])
            dbias = None
        if dbias is not None:
            factors = self.scratch("factors", 1, self.call.dtype).view(1, self.count)
            build.call(Tensor.copy_, factors.view(self.count), self.own(gradients.factors))
        for first, count in _aligned_stretches(self.call, fp8.words_in_fp8(self.call) if self.in_fp8 else 0):
            own, terms = matrix.narrow(1, first, count), [*zip(dxs, dweights, scaled, self.weights, strict=True)]
            if self.in_fp8 is not None and first == 0:
                dx, dweight, *_ = terms.pop(0)
                outs, adds = (self.own(dx), dweight and dweight.narrow(0, 0, count)), (self.fused, self.first > 0)
                self.in_fp8.add(own, self.own(gradients.factors), self.inputs[0], *outs, adds)
            for dx, dweight, x, weight in terms:
                if dx is not None:
                    for_inputs.append((own, weight.narrow(0, first, count), self.own(dx), first > 0 or self.fused))
                if dweight is not None:
                    for_head.append((own.T, x, dweight.narrow(0, first, count), self.first > 0))
            if dbias is not None:
                for_head.append((factors, own, dbias.narrow(0, first, count).view(1, count), self.first > 0))
        frees_weight = self.weights[0].buffer > build.arguments and self.call.words > self.call.rows
        for a, b, out, accumulates in for_inputs + for_head if frees_weight else for_head + for_inputs:
            add_multiplication(build, a, for_cublas(build, b), out, out if accumulates else None)

    def add_targets(self, gradients: Gradients) -> None:
        """After the last chunk."""
        build, words, (_, dweights, dbias) = self.build, self.target_words, gradients.head
        if not any(dweights) and dbias is None:
            return
        order = kernels.SortedTargets(build.scratch_like(words), build.scratch(words.shape, torch.int64), self.slopes)
        build.call(_sort, words, order.words, order.rows)
        for x, dweight in zip(self.all_inputs, dweights, strict=True):
            if dweight or dbias:
                outs = {"weight_gradient": build.matrix(dweight), "bias_gradient": build.vector(dbias)}
                parts = build.scratch((-(-x.shape[0] // kernels.STRETCH), -(-x.shape[1] // 8) * 8 + 8), torch.float32)
                given = {"x": build.matrix(x), "order": order, "parts": build.matrix(parts), "words": self.call.words}
                build.launch(ADD_TARGETS, None, **given, **outs)
            dbias = None
