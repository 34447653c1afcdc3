"""From a tile's scores and dP to P and dS, in the streaming backward kernel. Everything is transposed, with keys along
the rows, so that P and dS are the left operands of the products for dV and dK."""

from typing import Any

from cutlass import Boolean, Int32, cute

from flashnorm.attention.kernels.changes import Changes, Corner
from flashnorm.attention.kernels.config import UPSTREAM, Q
from flashnorm.attention.kernels.scores import ScoreFunction, Visibility, hide, softmax_gradient
from flashnorm.device import ptx, tiles
from flashnorm.device.control import either
from flashnorm.device.fragments import Fragment, multiply, scale_rows
from flashnorm.device.tiles import FRAGMENT_COLUMNS, WARP_ROWS, Words

WARPS = 8


class Held:
    """Fragments in a register tensor, of fp32 or of 16-bit values, which can carry them out of a branch."""

    def __init__(self, registers: cute.Tensor, dtype: ptx.DType, *, relu: bool = False) -> None:
        """With `relu`, the words of fp32 values are 0 where those are negative."""
        self.registers, self.dtype, self.rounded, self.relu = registers, dtype, registers.element_type is dtype, relu

    def put(self, j: int, fragment: Fragment) -> None:
        if self.rounded:
            tiles.write_operand(self.registers, [tiles.pack_fragment(fragment, self.dtype)], first=j)
        else:
            tiles.write_accumulator(self.registers, [fragment], first=j)

    def words(self, j: int) -> Words:
        if self.rounded:
            return tiles.read_operand(self.registers)[j]
        return tiles.pack_fragment(self.fragment(j), self.dtype, relu=self.relu)

    def fragment(self, j: int) -> Fragment:
        if self.rounded:
            return tiles.unpack_fragment(self.words(j), self.dtype)
        return tiles.read_accumulator(self.registers)[j]


class ScoreStep:
    """One warp's part in one tile of queries."""

    def __init__(self, cta: Any, step: Int32) -> None:
        """`cta` is a `backward.BackwardCta`."""
        self.cta, self.config, self.step, self.turn = cta, cta.config, step, cta.first_turn + step
        self.use = use = cta.use_of(step)
        self.record, (self.row_maxima, self.offsets, self.deltas) = cta.step(use)
        self.sQ, self.sDo = cta.stage(use, Q), cta.stage(use, UPSTREAM)
        self.own_rows = cta.sS.nth(self.turn & (cta.config.ds_buffers - 1)).warp_rows(cta.key_warp)
        self.fragments = range(self.config.rows // FRAGMENT_COLUMNS)

    def changes(self, spare_registers: int) -> Changes:
        """Once the step's stage is full."""
        cta = self.cta

        def corner() -> Corner:
            step, first_key = cta.step_origin(self.use), cta.key_warp * WARP_ROWS
            position = first_key - self.record.position
            return Corner(cta.origin.sequence, step.head, cta.origin.row + first_key, step.column, position)

        config, scores = self.config, cta.settings.scores
        return Changes(config.scores, scores, corner, config.rows, transposed=True, spare_registers=spare_registers)

    def visible_bits(self) -> list[Int32]:
        """The mask seen from the keys: a key stands at a query, and looks left as far as the queries look right."""
        cta, (left, right) = self.cta, self.cta.settings.window
        first_key, rows = cta.key_warp * WARP_ROWS, self.config.rows
        # A query that does not exist has no weight anyway, unless the bias holds NaN there.
        queries = self.record.queries if self.config.scores.bias else Int32(rows)
        bits = Visibility(first_key - self.record.position, queries, (right, left), 0, rows).bits()
        keys = cta.work.keys - first_key
        return [ptx.select(row < keys, word, 0, Int32) for row, word in zip(tiles.thread_rows(), bits, strict=True)]

    def weights_and_slopes(self, scores: cute.Tensor, changes: Changes, needs_care: Boolean) -> tuple[Held, Held]:
        """P and G. For softmax with no cap, P is G's positive part, which stays in fp32 if there are the registers."""
        cta, config = self.cta, self.config
        count = 1 if config.softmax and not config.scores.softcap else 2
        results = [Held(scores, cta.dtype)]
        if count == 2 or config.rows == 80:
            blank = [[Int32(0)] * 4] * len(self.fragments)
            results = [Held(tiles.operand_registers(blank, cta.dtype), cta.dtype) for _ in range(count)]

        def compute(careful: bool) -> None:
            function = ScoreFunction(config, cta.settings.scores)
            bits = self.visible_bits() if careful else None
            for j, fragment in enumerate(ptx.paced(tiles.read_accumulator(scores), every=2, total=len(self.fragments))):
                row_maxima = self.row_maxima(j) if config.softmax and careful else None
                offsets = self.offsets(j) if config.softmax and (careful or not config.shifts_by_mma) else None
                computed = function.transposed_weights_and_slopes(j, fragment, changes, row_maxima, offsets)
                for result, values in zip(results, computed[-count:], strict=True):
                    result.put(j, values if bits is None else hide(j, values, bits, 0.0))

        either(needs_care, compute)
        return Held(results[0].registers, cta.dtype, relu=config.scores.dropout), results[-1]

    def score_gradient(self, j: int, dP: Fragment, slopes: Held | tiles.WarpRows) -> Words:
        dtype, scale = self.cta.dtype, self.cta.settings.scores.softmax_scale
        if not self.config.softmax:
            pairs = zip(tiles.pack_fragment(dP, dtype), slopes.words(j), strict=True)
            return [ptx.on_pairs("mul", a, b, dtype) for a, b in pairs]
        if self.config.shifts_by_mma:
            return tiles.pack_fragment(multiply(scale_rows(dP, [scale] * 2), slopes.fragment(j)), dtype)
        gradient = softmax_gradient(self.cta.settings.scores, scale, dP, [self.deltas(j)] * 2, slopes.fragment(j))
        return tiles.pack_fragment(gradient, dtype)
