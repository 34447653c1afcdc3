"""The rows' results and the logits' gradient, from a matrix of logits. Some lanes, a CTA or a cluster take a row."""

import math
import operator
from collections.abc import Callable

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, cute

from flashnorm.device import logits, ptx, vectors
from flashnorm.device.barriers import sync_cluster
from flashnorm.device.control import Invariant
from flashnorm.device.dependent_launch import IS_SUPPORTED, wait_at_start
from flashnorm.device.fragments import Combine, across_lanes
from flashnorm.device.tiles import lane_index
from flashnorm.device.vectors import Vector, address_of
from flashnorm.loss.kernels.config import CTA_THREADS, Gradient, Rows, Values
from flashnorm.loss.kernels.rows import nearest_word, target_of, times_exponential, write_values

_FEWEST_THREADS = 256  # of a CTA
_LOWEST = -3.0e38  # finite, so that a stretch of -inf gives no NaN
# The largest logit; the largest before the target; and the sums of the logits, of `exp(exponent)`, and of that times
# the exponent, which is `(logit - largest) * scale`.
_STARTS = _LOWEST, -math.inf, 0.0, 0.0, 0.0


class _Row(Invariant):
    def __init__(self, matrix: cute.Tensor, rows: Rows, smoothing: Float32, number: Int32, threads: int) -> None:
        self.matrix, self.rows, self.smoothing, self.number, self.threads = matrix, rows, smoothing, number, threads
        thread = cute.arch.thread_idx()[0] + (CTA_THREADS * cute.arch.block_idx()[1] if threads > CTA_THREADS else 0)
        self.first, self.target = 8 * (Int32(thread) % threads), target_of(rows, number)
        self.logit = self.read(nearest_word(rows, self.target), 1)[0][0]
        self.statistics = cute.make_rmem_tensor(len(_STARTS), Float32)
        self.keep(*_STARTS)

    def keep(self, *statistics: Float32 | float) -> None:
        for i, x in enumerate(statistics):
            self.statistics[i] = Float32(x)

    def kept(self) -> list[Float32]:
        return [self.statistics[i] for i in range(len(_STARTS))]

    def read(self, column: Int32, count: int = 8) -> list[tuple[Float32, Float32 | None]]:
        """With their slopes."""
        address = address_of(self.matrix, self.number, column)
        vector = Vector.load(address, self.matrix.element_type, count, Boolean(True))
        return [logits.capped(x, self.rows.softcap) for x in vector.values()]

    def rebased(self, peak: Float32, new_peak: Float32, total: Float32, moment: Float32) -> tuple[Float32, Float32]:
        step = logits.finite((peak - new_peak) * self.rows.scale)
        return total * logits.exp(step), ptx.fma(step, total, moment) * logits.exp(step)

    def gather(self, column: Int32) -> None:
        (peak, earlier, plain, total, moment), values = self.kept(), []
        new_peak = peak
        for i, (x, _) in enumerate(self.read(column)):
            exists = column + i < self.rows.words
            values.append(ptx.select(exists, x, -math.inf))
            new_peak, plain = ptx.maximum(new_peak, values[-1]), plain + ptx.select(exists, x, 0.0)
            earlier = ptx.maximum(earlier, ptx.select(column + i < self.target, x, -math.inf))
        total, moment = self.rebased(peak, new_peak, total, moment)
        exponents = [(x - new_peak) * self.rows.scale for x in values]
        total, moment = sum(map(logits.exp, exponents), total), sum(map(times_exponential, exponents), moment)
        self.keep(new_peak, earlier, plain, total, moment)

    def across_cta(self, shared: Int32, x: Float32, combine: Combine) -> Float32:
        (x,) = across_lanes([x], min(self.threads, 32), combine)
        if self.threads <= 32:
            return x
        ptx.store("shared", shared + 4 * cute.arch.warp_idx(), [x], lane_index() == 0)
        cute.arch.sync_threads()
        warps = min(self.threads, CTA_THREADS) // 32
        return across_lanes(ptx.load("shared", shared + 4 * (lane_index() % warps), Float32, 1), warps, combine)[0]

    def combine(self, shared: Int32, has_entropy: bool, has_rank: bool) -> None:
        slots = (shared + 128 * i for i in range(len(_STARTS)))
        self.merge(lambda x, combine: self.across_cta(next(slots), x, combine), has_entropy, has_rank)
        if (ctas := self.threads // CTA_THREADS) > 1:
            own = shared + 128 * len(_STARTS)
            for i, x in enumerate(self.kept()):
                ptx.store("shared", own + 4 * i, [x], cute.arch.thread_idx()[0] == 0)
            sync_cluster(ctas)  # after which no peer still reads the target's logit
            peer = ptx.in_peer(own, lane_index() % ctas)
            self.keep(*[ptx.load("shared::cluster", peer + 4 * i, Float32, 1)[0] for i in range(len(_STARTS))])
            sync_cluster(ctas)  # no CTA exits while a peer reads it
            self.merge(lambda x, combine: across_lanes([x], ctas, combine)[0], has_entropy, has_rank)

    def merge(self, across: Callable[[Float32, Combine], Float32], has_entropy: bool, has_rank: bool) -> None:
        """What is not merged is dead code, in the sweep too."""
        own_peak, earlier, plain, total, moment = self.kept()
        peak = across(own_peak, ptx.maximum)
        total, moment = self.rebased(own_peak, peak, total, moment)
        self.keep(
            peak,
            across(earlier, ptx.maximum) if has_rank else 0.0,
            across(plain, operator.add),
            across(total, operator.add),
            across(moment, operator.add) if has_entropy else 0.0,
        )

    def write(self, values: Values) -> None:
        (peak, earlier, plain, total, moment), rows, logit = self.kept(), self.rows, self.logit
        mean = plain * ptx.reciprocal(Float32(rows.words))
        smoothed = ptx.select(self.smoothing > 0.0, self.smoothing * (logit - mean), 0.0)
        write_values(
            values,
            rows,
            self.number,
            self.target,
            self.first == 0,
            loss=(peak - logit + smoothed) * rows.scale + logits.log(total),
            shift=peak,
            log_total=logits.log(total),
            mean_exponent=moment * ptx.reciprocal(total),
            is_top1=(logit >= peak) & (logit > earlier),
        )

    def weights(self, gradient: Gradient) -> list[Float32 | None]:
        """Of the loss, the LSE and the entropy."""
        counts = ptx.select(self.target < 0, 0.0, 1.0)
        ptx.store("global", address_of(gradient.factors, self.number), [counts], self.first == 0)
        of_loss, *others = [None if x is None else x[self.number, 0] for x in gradient.upstreams]
        return [
            None if x is None else ptx.select(self.target < 0, 0.0, x * gradient.boost * self.rows.scale)
            for x in (self.rows.sign * (1.0 if of_loss is None else of_loss), *others)
        ]

    def differentiate(self, column: Int32, out: cute.Tensor, weights: list[Float32 | None]) -> None:
        (peak, _, _, total, moment), (of_loss, of_lse, of_entropy), gradients = self.kept(), weights, []
        inverse = ptx.select(self.target < self.rows.words, ptx.reciprocal(total), math.nan)
        share = self.smoothing * ptx.reciprocal(Float32(self.rows.words))
        for i, (x, slope) in enumerate(self.read(column)):
            exponent = (x - peak) * self.rows.scale
            wanted = ptx.select(column + i == self.target, 1.0 - self.smoothing + share, share)
            gradient = ptx.fma(logits.exp(exponent), inverse, -wanted) * of_loss
            if of_lse is not None:
                gradient += logits.exp(exponent) * inverse * of_lse
            if of_entropy is not None:
                gradient += logits.exp(exponent) * inverse * of_entropy * (moment * inverse - logits.finite(exponent))
            gradients.append(gradient if slope is None else gradient * slope)
        vectors.store(address_of(out, self.number, column), gradients, out.element_type, Boolean(True))


class SoftmaxLoss:
    def __init__(self, threads: int) -> None:
        """That share a row: a power of two up to 32, a whole CTA, or a cluster of the largest CTAs."""
        self.threads, self.rows_each = threads, max(_FEWEST_THREADS // threads, 1)
        self.ctas = max(threads // CTA_THREADS, 1)

    @cute.jit
    def __call__(
        self,
        matrix: cute.Tensor,
        rows: Rows,
        smoothing: Float32,
        values: Values | None,
        gradient: Gradient | None,
        stream: CUstream,
    ) -> None:
        """The matrices are padded to a multiple of 8 words."""
        self.softmax_loss(matrix, rows, smoothing, values, gradient).launch(
            grid=(cute.ceil_div(matrix.shape[0], self.rows_each), self.ctas, 1),
            block=(self.threads * self.rows_each // self.ctas, 1, 1),
            cluster=(1, self.ctas, 1) if self.ctas > 1 else None,
            use_pdl=IS_SUPPORTED.get(),
            stream=stream,
        )

    @cute.kernel
    def softmax_loss(
        self, matrix: cute.Tensor, rows: Rows, smoothing: Float32, values: Values | None, gradient: Gradient | None
    ) -> None:
        wait_at_start()
        shared = Int32(cutlass.memory.SmemAllocator().allocate((128 + 4) * len(_STARTS), byte_alignment=4).toint())
        number = Int32(cute.arch.block_idx()[0] * self.rows_each + cute.arch.thread_idx()[0] // self.threads)
        if number < matrix.shape[0]:
            row = _Row(matrix, rows, smoothing, number, self.threads)
            for column in cutlass.range(row.first, rows.words, 8 * self.threads, unroll=2):
                row.gather(column)
            row.combine(shared, *_needs(values, gradient))
            if cutlass.const_expr(values is not None):
                row.write(values)  # type: ignore[arg-type]
            if cutlass.const_expr(gradient is not None):
                weights = row.weights(gradient)  # type: ignore[arg-type]
                for column in cutlass.range(row.first, rows.words, 8 * self.threads, unroll=2):
                    row.differentiate(column, gradient.matrix, weights)  # type: ignore[union-attr]


def _needs(values: Values | None, gradient: Gradient | None) -> tuple[bool, bool]:
    """The entropy, and the target's rank."""
    has_entropy = any(x is not None and x.entropy is not None for x in (values, gradient and gradient.upstreams))
    return has_entropy, values is not None and values.is_top1 is not None
