"""A norm, or its backward, applied to a product that waits in shared memory.

An epilogue warp takes one strip after another, always of the same columns. While it finishes a strip, each register
that falls free starts loading the next strip's residual or input.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32, cute

from flashnorm.device import ptx, statistics
from flashnorm.device.control import Invariant, when
from flashnorm.device.dtypes import DSL_DTYPES
from flashnorm.device.fragments import Fragment, elementwise
from flashnorm.device.norm import Peers, RowNorm, RowStatistics, UnevenParts
from flashnorm.device.tiles import lane_index
from flashnorm.gemm.kernels import strips
from flashnorm.gemm.kernels.config import (
    EpilogueConfig,
    GradientConfig,
    GradientTensors,
    PostNormConfig,
    PostNormTensors,
    Settings,
    SumConfig,
    SumTensors,
)
from flashnorm.gemm.kernels.strips import Columns, GlobalStrip, HeldStrip, Packed, ParameterSums, StagedParameter


class Strip(NamedTuple):
    row: Int32
    next_row: Int32  # of the warp's next strip, which may not exist
    peers: Peers | None
    wait: Callable[[], None]
    read: Callable[[int, Int32], Packed]  # the product, between `wait` and `release`
    write: Callable[[int, Packed], None]  # over the lane's own part of it
    release: Callable[[], None]


class Epilogue(Invariant):
    def __init__(self, config: EpilogueConfig, settings: Settings | None, columns: Columns, smem: object) -> None:
        self.columns, self.dtype = columns, DSL_DTYPES[config.gemm.dtype]

    def stage_parameters(self) -> None:
        """For a whole CTA."""

    def hold(self, matrix: cute.Tensor | None, row: Int32) -> None:
        self.held, self.walks, self.zero = HeldStrip(self.columns), 0, Int32(0)
        if matrix is not None:
            source = GlobalStrip(matrix, row, self.columns)
            for j in self.columns.fragments:
                self.held.write(j, source.read(j))

    def finish_tile(self, part: Int32) -> None:
        pass


class SumEpilogue(Epilogue):
    """A residual's sum, with no norm."""

    def start(self, config: SumConfig, tensors: SumTensors, first_row: Int32) -> None:
        self.mResidual, self.mOut = tensors
        self.hold(self.mResidual, first_row)

    def run(self, strip: Strip) -> None:
        out = GlobalStrip(self.mOut, strip.row, self.columns)
        strip.wait()
        for j in self.columns.fragments:
            words = strip.read(j, self.zero)
            out.write(j, words if self.mResidual is None else strips.add(words, self.held.read(j), self.dtype))
            if self.mResidual is not None:
                self.held.write(j, GlobalStrip(self.mResidual, strip.next_row, self.columns).read(j))
        strip.release()


class EpilogueWithNorm(Epilogue):
    def __init__(
        self,
        config: PostNormConfig | GradientConfig,
        settings: Settings,
        columns: Columns,
        smem: cutlass.memory.SmemAllocator,
    ) -> None:
        super().__init__(config, settings, columns, smem)
        self.settings, self.centred = settings, config.norm.centred
        self.parameters = [
            None if x is None else StagedParameter(smem, columns) for x in (settings.weight, settings.bias)
        ]

    def stage_parameters(self) -> None:
        settings = self.settings
        sources = (settings.weight, settings.weight_offset), (settings.bias, Float32(0.0))
        for staged, (source, offset) in zip(self.parameters, sources, strict=True):
            if staged is not None:
                staged.stage(source, offset)

    def norm(self) -> RowNorm:
        width, count, uneven = self.columns.width, self.columns.count, None
        if width > count and width % count:
            firsts = [self.columns.first, *(((lane_index() & 3) + i) * count for i in range(0, -(-width // count), 4))]
            own, *parts = (Float32(cutlass.min(width - first, count)) for first in firsts)
            uneven = UnevenParts(width, own, parts)
        weight, bias = (None if staged is None else partial(self.read_parameter, staged) for staged in self.parameters)
        return RowNorm(
            centred=self.centred,
            width=min(width, count),
            fragments=len(self.columns.fragments),
            total=strips.total,
            eps=self.settings.eps,
            weight=weight,
            bias=bias,
            uneven=uneven,
        )

    def read_parameter(self, staged: StagedParameter, j: int) -> list[Float32]:
        return staged.read(j, self.zero)

    def next_walk(self, strip: Strip) -> None:
        """What was read so far will be read anew: see `strips.unpack`."""
        self.walks += 1
        self.zero = ptx.opaque(strip.row + self.walks) >> 31


class NormEpilogue(EpilogueWithNorm):
    def start(self, config: PostNormConfig, tensors: PostNormTensors, first_row: Int32) -> None:
        self.config, (self.mResidual, self.mOut, self.mInput) = config, tensors
        self.hold(self.mResidual, first_row)

    def run(self, strip: Strip) -> None:
        held, columns, dtype, norm = self.held, self.columns, self.dtype, self.norm()
        late = self.config.residual_after_norm
        strip.wait()
        if not late:
            for j in columns.fragments:
                words = strip.read(j, self.zero)
                held.write(j, strips.add(words, held.read(j), dtype) if self.config.residual else words)
            strip.release()

        def read(j: int) -> Packed:
            return strip.read(j, self.zero) if late else held.read(j)

        def keep_input() -> None:
            kept = GlobalStrip(self.mInput, strip.row, columns)
            for j in columns.fragments:
                kept.write(j, read(j))

        when(self.mInput.shape[0] > 0, keep_input)

        def drop_padding(j: int, fragment: Fragment) -> Fragment:
            return elementwise(lambda x: ptx.select(columns.has(j), x, 0.0), fragment)

        def x(j: int) -> Fragment:
            # With nothing else to hold, the strip fits in fp32.
            if j == 0 and (self.config.residual or any(self.parameters)):
                self.next_walk(strip)
            return strips.unpack(read(j), dtype, self.zero)

        moments = norm.statistics(x, strip.peers, drop_padding=drop_padding, read_ahead=1)
        saved, rows = self.settings.statistics, strips.own_rows(strip.row)
        when(
            (saved.shape[1] > 0) & (columns.first == 0),
            lambda: statistics.save(saved, rows, moments, columns.own() == 0),
        )
        out = GlobalStrip(self.mOut, strip.row, columns)
        ahead = GlobalStrip(self.mResidual, strip.next_row, columns) if self.config.residual else None
        for j in ptx.paced(columns.fragments, every=1, total=len(columns.fragments)):
            words = strips.pack(norm.apply(j, x(j), moments), dtype)
            out.write(j, strips.add(words, held.read(j), dtype) if late else words)
            if ahead is not None:
                held.write(j, ahead.read(j))
        if late:
            strip.release()


class GradientEpilogue(EpilogueWithNorm):
    """The GEMM gives the gradient of the norm's result."""

    def start(self, config: GradientConfig, tensors: GradientTensors, first_row: Int32) -> None:
        self.config, (self.mX, self.mResidual, self.mDx, self.mNormalised, self.mSums) = config, tensors
        self.has_mean = self.centred and not config.from_normalised
        self.sums = [None if staged is None else ParameterSums(self.columns) for staged in self.parameters]
        self.hold(self.mX, first_row)
        self.moments = cute.make_rmem_tensor(2 * strips.ROWS, Float32)
        self.hold_statistics(first_row)

    def hold_statistics(self, first_row: Int32) -> None:
        rows = strips.own_rows(first_row)
        mean, rstd, _ = statistics.load(self.settings.statistics, rows, centred=self.has_mean)
        for i, value in enumerate(rstd + (mean or [])):
            self.moments[i] = value

    def run(self, strip: Strip) -> None:
        held, columns, dtype, norm = self.held, self.columns, self.dtype, self.norm()
        rstd, mean = ([self.moments[first + i] for i in range(strips.ROWS)] for first in (0, strips.ROWS))
        moments = RowStatistics(mean if self.has_mean else None, rstd)
        self.hold_statistics(strip.next_row)
        residual = None if self.mResidual is None else GlobalStrip(self.mResidual, strip.row, columns)
        if residual is not None:
            residual.prefetch()

        def x(j: int) -> Fragment:
            return strips.unpack(held.read(j), dtype, self.zero)

        def upstream(j: int) -> Fragment:
            return strips.unpack(strip.read(j, self.zero), dtype, Int32(0))

        strip.wait()
        if residual is not None and self.config.residual_after_norm:
            for j in ptx.paced(columns.fragments, every=2, total=len(columns.fragments)):
                strip.write(j, strips.add(strip.read(j, self.zero), residual.read_or_zero(j), dtype))
            residual = None
        gradient = norm.backward(
            x,
            upstream,
            moments,
            weight_sums=self.sums[0],
            bias_sums=self.sums[1],
            peers=strip.peers,
            read_ahead=1,
            normalised=self.config.from_normalised,
        )
        self.next_walk(strip)
        normalised = None if self.mNormalised is None else GlobalStrip(self.mNormalised, strip.row, columns)
        out, ahead = GlobalStrip(self.mDx, strip.row, columns), GlobalStrip(self.mX, strip.next_row, columns)
        for j, fragment in enumerate(
            ptx.paced(gradient, every=1 if any(self.parameters) else 2, total=len(columns.fragments))
        ):
            words = strips.pack(fragment, dtype)
            out.write(j, words if residual is None else strips.add(words, residual.read(j), dtype))
            if normalised is not None:
                normalised.write(j, strips.pack(norm.apply(j, x(j), moments), dtype))
            held.write(j, ahead.read(j))
        strip.release()

    def finish_tile(self, part: Int32) -> None:
        for index, sums in enumerate(sums for sums in self.sums if sums is not None):
            sums.flush(self.mSums[index, part, None])
