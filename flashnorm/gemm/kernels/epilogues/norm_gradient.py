"""A norm's backward, on the product that gives the gradient of its result."""

from functools import partial

from cutlass import Float32, Int32, cute

from flashnorm.device import ptx, statistics
from flashnorm.device.fragments import Fragment, Source, multiply
from flashnorm.device.norm import RowStatistics
from flashnorm.gemm.kernels import strips
from flashnorm.gemm.kernels.dropout import StripMask
from flashnorm.gemm.kernels.epilogue import Strip
from flashnorm.gemm.kernels.epilogues.norm import EpilogueWithNorm
from flashnorm.gemm.kernels.groups import GroupSums, TokenTerms
from flashnorm.gemm.kernels.launchers import WholeRows
from flashnorm.gemm.kernels.strips import GlobalStrip, HeldStrip, ParameterSums, Position


class GradientEpilogue(EpilogueWithNorm):
    def start(self, first: Position) -> None:
        self.mX, self.mUpstream, self.mResidual, self.mDx, self.mNormalised, self.mSums, self.mRounded = self.tensors[
            1:-1
        ]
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
        addend, residual = [None if y is None else GlobalStrip(y, strip.own) for y in (self.mUpstream, self.mResidual)]
        for other in filter(None, (addend, residual)):
            other.prefetch()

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
        if addend is not None:
            for j in ptx.paced(columns.fragments, every=2, total=len(columns.fragments)):
                strip.write(j, strips.add(strip.read(j, self.zero), addend.read_or_zero(j), dtype))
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
        if addend is not None and residual is not None:  # its addresses would spill
            residual = GlobalStrip(self.mResidual, strip.own._replace(row=strip.own.row + self.zero))
        normalised = None if self.mNormalised is None or self.is_adaptive else GlobalStrip(self.mNormalised, strip.own)
        out, refill = GlobalStrip(self.mDx, strip.own), held.refill(strip.own, strip.next)
        rounded = None if self.mRounded is None else GlobalStrip(self.mRounded, strip.own)
        for j, fragment in enumerate(
            ptx.paced(gradient, every=1 if self.has_parameters else 2, total=len(columns.fragments))
        ):
            total = out.write_sum(j, fragment, None if residual is None else partial(residual.read, j))
            if rounded is not None:
                (rounded if self.tensors.mask is None else strip).write(j, strips.pack(total, dtype))
            if normalised is not None:
                normalised.write(j, strips.pack(norm.apply(j, x(j), moments), dtype))
            refill(j)
        if self.tensors.mask is not None:
            self.write_dropped(strip)
        strip.release()

    def write_dropped(self, strip: Strip) -> None:
        """From the staged tile, in a walk of its own: beside the norm's backward, the mask would spill."""
        ptx.stop_reordering()
        self.next_walk(strip)
        position = strip.own._replace(row=strip.own.row + self.zero)
        mask, out = StripMask(self.tensors.mask, position, self.zero), GlobalStrip(self.mRounded, position)
        for j in ptx.paced(self.fragments, every=1, total=len(self.fragments)):
            out.write(j, mask.on_words(j, strip.read(j, self.zero), self.dtype))

    def finish_tile(self, part: Int32) -> None:
        for index, sums in enumerate(sums for sums in self.sums if sums is not None):
            sums.flush(self.mSums[index, part, None])


class NormGradient(WholeRows):
    epilogue = GradientEpilogue
