"""A norm's backward, on the product that gives the gradient of its result."""

from functools import partial

from cutlass import Float32, Int32, cute

from flashnorm.device import ptx, statistics
from flashnorm.device.fragments import Fragment, Source, multiply
from flashnorm.device.norm import RowStatistics
from flashnorm.gemm.kernels import strips
from flashnorm.gemm.kernels.epilogue import Strip
from flashnorm.gemm.kernels.epilogues.norm import EpilogueWithNorm
from flashnorm.gemm.kernels.groups import GroupSums, TokenTerms
from flashnorm.gemm.kernels.launchers import WholeRows
from flashnorm.gemm.kernels.strips import GlobalStrip, HeldStrip, ParameterSums, Position


class GradientEpilogue(EpilogueWithNorm):
    def start(self, first: Position) -> None:
        _, self.mX, self.mResidual, self.mDx, self.mNormalised, self.mSums, self.mRounded = self.tensors
        self.has_mean = self.centred and not self.options.from_standardised
        self.sums = [None if staged is None else ParameterSums(self.columns) for staged in self.parameters]
        self.held = HeldStrip(self.mX, first)
        self.moments = cute.make_rmem_tensor(2 * strips.ROWS, Float32)
        self.hold_statistics(first.row)

    def hold_statistics(self, first_row: Int32) -> None:
        rows = strips.own_rows(first_row)
        mean, rstd, _ = statistics.load(self.settings.statistics, rows, centred=self.has_mean)
        for i, value in enumerate(rstd + (mean or [])):
            self.moments[i] = value

    def sum_over_groups(self, strip: Strip, upstream: Source, standardised: Source) -> None:
        """Each table's gradient has a walk of its own. Beside the rows' weights, its terms would spill."""
        terms: list[Source] = [lambda j: multiply(upstream(j), standardised(j)), upstream]
        wanted = [source for source, table in zip(terms, self.given, strict=True) if table is not None]
        for source, out in zip(wanted, self.mSums, strict=True):
            sums = (
                TokenTerms(out, strip.own)
                if cute.rank(out) == 2
                else GroupSums(out, strip.own, self.settings.rows_each)
            )
            for j in ptx.paced(self.fragments, every=1, total=len(self.fragments)):
                sums(j, source(j))
            self.next_walk(strip)

    def run(self, strip: Strip) -> None:
        held, columns, dtype, norm = self.held, self.columns, self.dtype, self.norm(strip.own)
        rstd, mean = ([self.moments[first + i] for i in range(strips.ROWS)] for first in (0, strips.ROWS))
        moments = RowStatistics(mean if self.has_mean else None, rstd)
        self.hold_statistics(strip.next.row)
        residual = None if self.mResidual is None else GlobalStrip(self.mResidual, strip.own)
        if residual is not None:
            residual.prefetch()

        def x(j: int) -> Fragment:
            return strips.unpack(held.read(j), dtype, self.zero)

        def upstream(j: int) -> Fragment:
            return strips.unpack(strip.read(j, self.zero), dtype, Int32(0))

        if self.is_adaptive and self.mNormalised is not None:  # the last walk has no registers left for both tables
            early = GlobalStrip(self.mNormalised, strip.own)
            for j in ptx.paced(self.fragments, every=1):
                early.write(j, strips.pack(norm.apply(j, x(j), moments), dtype))
            self.next_walk(strip)
        strip.wait()
        if residual is not None and self.options.residual_after_norm:
            for j in ptx.paced(columns.fragments, every=2, total=len(columns.fragments)):
                strip.write(j, strips.add(strip.read(j, self.zero), residual.read_or_zero(j), dtype))
            residual = None
        if self.is_adaptive:
            self.sum_over_groups(
                strip, upstream, x if self.options.from_standardised else lambda j: norm.standardise(x(j), moments)
            )
        gradient = norm.backward(
            x,
            upstream,
            moments,
            weight_sums=self.sums[0],
            bias_sums=self.sums[1],
            peers=strip.peers,
            read_ahead=1,
            normalised=self.options.from_standardised,
        )
        self.next_walk(strip)
        normalised = None if self.mNormalised is None or self.is_adaptive else GlobalStrip(self.mNormalised, strip.own)
        out, refill = GlobalStrip(self.mDx, strip.own), held.refill(strip.own, strip.next)
        rounded = None if self.mRounded is None else GlobalStrip(self.mRounded, strip.own)
        for j, fragment in enumerate(
            ptx.paced(gradient, every=1 if self.has_parameters else 2, total=len(columns.fragments))
        ):
            out.write_sum(j, fragment, None if residual is None else partial(residual.read, j), rounded)
            if normalised is not None:
                normalised.write(j, strips.pack(norm.apply(j, x(j), moments), dtype))
            refill(j)
        strip.release()

    def finish_tile(self, part: Int32) -> None:
        for index, sums in enumerate(sums for sums in self.sums if sums is not None):
            sums.flush(self.mSums[index, part, None])


class NormGradient(WholeRows):
    epilogue = GradientEpilogue
