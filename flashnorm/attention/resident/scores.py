"""From raw scores to the weights of the values: masks, softcap, and softmax or an activation."""

import functools
import math

import cutlass
from cutlass import Boolean, Float32, Int32, cute

from flashnorm.attention.resident.variant import KEY_CHUNK, Variant
from flashnorm.device import activations, ptx
from flashnorm.device.jagged import clamp
from flashnorm.device.pieces import Piece, RowSums, across_lanes, elementwise, quad_total, scale_rows
from flashnorm.device.tiles import WARP_ROWS, lane_index, thread_rows


class Visibility:
    """Which of one chunk's keys a warp's rows see. `position` is the key at which its first row stands."""

    def __init__(self, position: Int32, keys: Int32, window: tuple[Int32, Int32], chunk: Int32 | int) -> None:
        self.position, self.keys = position - chunk * KEY_CHUNK, keys - chunk * KEY_CHUNK
        self.left, self.right = window

    def hides_any(self) -> Boolean:
        return (
            (self.keys < KEY_CHUNK)
            | (self.position + self.right < KEY_CHUNK - 1)
            | (self.position + (WARP_ROWS - 1) > self.left)
        )

    def bits(self) -> list[Int32]:
        """For each of the lane's rows, a word whose bit 4j + i says whether value i of piece j is visible."""

        def columns_before(key: Int32) -> Int32:
            reach = Int32(cutlass.max(clamp(key, 0, KEY_CHUNK) - (lane_index() & 3) * 2, 0))
            return ptx.low_bits((reach >> 3) * 2 + cutlass.min(reach & 7, 2))

        rows = [self.position + row for row in thread_rows()]
        ends = [Int32(cutlass.min(row + self.right + 1, self.keys)) for row in rows]
        starts = [Int32(cutlass.max(row, self.left)) - self.left for row in rows]
        return [columns_before(end) & ~columns_before(start) for start, end in zip(starts, ends, strict=True)]


def hide(j: int, piece: Piece, bits: list[Int32], fill: float) -> Piece:
    return [
        [ptx.select((word >> (4 * j + i)) & 1 != 0, x, fill) for i, x in enumerate(row)]
        for row, word in zip(piece, bits, strict=True)
    ]


class ScoreFunction:
    def __init__(self, variant: Variant, scale: Float32, softcap: Float32) -> None:
        self.softmax = variant.softmax
        self.cap = activations.soft_cap(scale * ptx.reciprocal(softcap)) if variant.softcap else None
        self.scale = softcap if variant.softcap else scale
        self.scale_log2 = self.scale * activations.LOG2_E
        if not self.softmax:
            self.activation = activations.ACTIVATIONS[variant.activation](self.scale)
        self.hidden = -math.inf if self.softmax else 0.0

    def argument(self, s: Float32) -> Float32:
        """What softmax (in base 2) or the activation is applied to. Writing `hidden` over it hides a key."""
        s = s if self.cap is None else self.cap(s)[0]
        return self._exponent(s) if self.softmax else s

    def _exponent(self, s: Float32) -> Float32:
        # Rounded on its own, so that the peak's distance from itself is 0 however large the scores are.
        return ptx.rounded_product(s, self.scale_log2)

    def activate(self, piece: Piece) -> Piece:
        return elementwise(lambda s: self.activation(s)[0], piece)

    def weights_and_slopes(self, piece: Piece, saved: dict[str, list[Float32]]) -> tuple[Piece, Piece]:
        """The backward's P and G, where dS = G * dP, or for softmax G * (dP - delta) * scale."""
        weights, slopes = [], []
        for row, scores in enumerate(piece):
            pairs = [self._weight_and_slope(s, saved, row) for s in scores]
            weights.append([weight for weight, _ in pairs])
            slopes.append([slope for _, slope in pairs])
        return weights, slopes

    def _weight_and_slope(self, s: Float32, saved: dict[str, list[Float32]], row: int) -> tuple[Float32, Float32]:
        if self.cap is not None:
            s, cap_slope = self.cap(s)
        if self.softmax:
            weight = ptx.exp2(self._exponent(s) - saved["peak"][row]) * saved["inverse_sum"][row]
            # The cap's own factor stays out of G, which is rounded to 16 bits and could underflow.
            return weight, weight if self.cap is None else weight * ptx.fma(-s, s, 1.0)
        weight, slope = self.activation(s)
        return weight, slope() if self.cap is None else slope() * cap_slope()


class OnlineSoftmax:
    """Softmax over chunks of keys. The state is in register tensors, so that it can cross a run-time loop."""

    def __init__(self) -> None:
        self.peak, self.sum = (cute.make_rmem_tensor(2, Float32) for _ in range(2))
        self.peak.fill(-math.inf)
        self.sum.fill(0.0)

    def _shifts(self) -> list[Float32]:
        """A row that has seen no key has no peak."""
        return [ptx.select(self.peak[row] == -math.inf, 0.0, self.peak[row]) for row in (0, 1)]

    def absorb(self, pieces: list[Piece]) -> tuple[list[Piece], list[Float32]]:
        """The chunk's unnormalised weights, and the factor for each row's earlier ones."""
        before = [self.peak[row] for row in (0, 1)]
        own = []
        for row in (0, 1):
            chains = [functools.reduce(ptx.maximum, [piece[row][i] for piece in pieces]) for i in range(4)]
            own.append(functools.reduce(ptx.maximum, chains, before[row]))
        for row, peak in enumerate(across_lanes(own, 4, ptx.maximum)):
            self.peak[row] = peak
        shifts = self._shifts()
        weights = [[[ptx.exp2(x - shifts[row]) for x in piece[row]] for row in (0, 1)] for piece in pieces]
        factors = [ptx.exp2(before[row] - shifts[row]) for row in (0, 1)]
        sums = RowSums()
        for piece in weights:
            sums.add(piece)
        for row, total in enumerate(sums.result()):
            self.sum[row] = ptx.fma(self.sum[row], factors[row], total)
        return weights, factors

    def finish(self, pieces: list[Piece]) -> tuple[list[Piece], dict[str, list[Float32]]]:
        """The normalised output, and what the backward needs."""
        totals = quad_total([self.sum[row] for row in (0, 1)])
        inverses = [ptx.select(total == 0.0, 0.0, ptx.reciprocal(total)) for total in totals]
        return [scale_rows(piece, inverses) for piece in pieces], {"peak": self._shifts(), "inverse_sum": inverses}
