"""A norm over whole rows of a product, with a residual before or after it."""

from functools import partial
from typing import Any

import cutlass
from cutlass import Float32, Int32, cute

from flashnorm.device import ptx, statistics
from flashnorm.device.control import when
from flashnorm.device.fragments import Fragment, add, elementwise
from flashnorm.device.norm import AdaptiveNorm, RowNorm, UnevenParts
from flashnorm.device.tiles import lane_index
from flashnorm.gemm.kernels import strips
from flashnorm.gemm.kernels.config import Config
from flashnorm.gemm.kernels.dropout import StripMask
from flashnorm.gemm.kernels.epilogue import Epilogue, Strip
from flashnorm.gemm.kernels.groups import GatedSum, StripGroups
from flashnorm.gemm.kernels.launchers import WholeRows
from flashnorm.gemm.kernels.strips import Columns, GlobalStrip, HeldStrip, Packed, Position, StagedParameter, values_of


class EpilogueWithNorm(Epilogue):
    def __init__(self, config: Config, tensors: Any, columns: Columns, smem: cutlass.memory.SmemAllocator) -> None:
        super().__init__(config, tensors, columns, smem)
        self.settings, self.centred, self.walks, self.zero = tensors.settings, self.options.norm.centred, 0, Int32(0)
        self.given, self.is_adaptive = (self.settings.weight, self.settings.bias), self.settings.rows_each is not None
        self.has_parameters = any(x is not None for x in self.given)
        self.parameters = [
            None if x is None or self.is_adaptive else StagedParameter(smem, columns) for x in self.given
        ]

    def stage_parameters(self) -> None:
        settings = self.settings
        sources = (settings.weight, settings.weight_offset), (settings.bias, Float32(0.0))
        for staged, (source, offset) in zip(self.parameters, sources, strict=True):
            if staged is not None:
                staged.stage(source, offset)

    def norm(self, position: Position) -> RowNorm:
        width, count, uneven = self.columns.width, self.columns.count, None
        if width > count and width % count:
            firsts = [self.columns.first, *(((lane_index() & 3) + i) * count for i in range(0, -(-width // count), 4))]
            own, *parts = (Float32(cutlass.min(width - first, count)) for first in firsts)
            uneven = UnevenParts(width, own, parts)
        readers: list[Any] = [None if x is None else partial(self.read_parameter, x) for x in self.parameters]
        if self.is_adaptive:
            groups = StripGroups(position, self.settings.rows_each)
            tables = zip(self.given, (self.settings.weight_offset, None), strict=True)
            readers = [None if x is None else partial(self.read_table, groups, x, offset) for x, offset in tables]
        weight, bias = readers
        return (AdaptiveNorm if self.is_adaptive else RowNorm)(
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

    def read_table(self, groups: StripGroups, table: cute.Tensor, offset: Float32 | None, j: int) -> Fragment:
        values = groups.read(table, j, self.zero)
        return values if offset is None else elementwise(lambda x: x + offset, values)

    def next_walk(self, strip: Strip) -> None:
        """What was read so far will be read anew: see `strips.unpack`."""
        self.walks += 1
        self.zero = ptx.opaque(strip.own.row + self.walks) >> 31


class NormEpilogue(EpilogueWithNorm):
    def start(self, first: Position) -> None:
        _, self.mResidual, self.mOut, self.mInput, self.gate, self.mask, self.mRounded = self.tensors
        self.is_fp32 = self.mInput.element_type is Float32
        self.held = HeldStrip(self.mResidual, first, halved=self.mOut.element_type is Float32 and not self.is_fp32)

    def run(self, strip: Strip) -> None:
        held, columns, dtype, norm = self.held, self.columns, self.dtype, self.norm(strip.own)
        late, has_residual = self.options.residual_after_norm, self.mResidual is not None
        gated = self.gate and GatedSum(self.gate, strip.own, dtype)
        mask = StripMask(self.mask, strip.own)
        strip.wait()
        if not late:
            for j in columns.fragments:
                words = mask.on_words(j, strip.read(j, self.zero), dtype)
                if self.is_fp32:
                    residual = values_of(held.read(j), Float32)
                    total = gated(j, words, residual) if gated else add(values_of(words, dtype), residual)
                    held.write(j, elementwise(ptx.bits_of, total))
                elif gated:
                    held.write(j, strips.pack(gated(j, words, values_of(held.read(j), dtype)), dtype))
                else:
                    held.write(j, strips.add(words, held.read(j), dtype) if has_residual else words)
            strip.release()

        def read(j: int) -> Packed:
            return strip.read(j, self.zero) if late else held.read(j)

        def keep_input() -> None:
            kept = GlobalStrip(self.mInput, strip.own)
            for j in columns.fragments:
                kept.write(j, read(j))

        when(self.mInput.shape[0] > 0, keep_input)

        def drop_padding(j: int, fragment: Fragment) -> Fragment:
            return elementwise(lambda x: ptx.select(columns.has(j), x, 0.0), fragment)

        def x(j: int) -> Fragment:
            # With nothing else to hold, the strip fits in fp32.
            if j == 0 and (has_residual or self.has_parameters):
                self.next_walk(strip)
            return values_of(read(j), Float32) if self.is_fp32 else strips.unpack(read(j), dtype, self.zero)

        moments = norm.statistics(x, strip.peers, drop_padding=drop_padding, read_ahead=1)
        saved, rows = self.settings.statistics, strips.own_rows(strip.own.row)
        when(
            (saved.shape[1] > 0) & (columns.first == 0),
            lambda: statistics.save(saved, rows, moments, columns.own() == 0),
        )
        out, refill = GlobalStrip(self.mOut, strip.own), held.refill(strip.own, strip.next) if has_residual else None
        rounded = None if self.mRounded is None else GlobalStrip(self.mRounded, strip.own)
        for j in ptx.paced(columns.fragments, every=1, total=len(columns.fragments)):
            result = norm.apply(j, x(j), moments)
            result = (
                out.write_sum(j, mask(j, result), partial(held.read, j)) if late else out.write_sum(j, result, None)
            )
            if rounded is not None:
                rounded.write(j, strips.pack(result, dtype))
            if refill is not None:
                refill(j)
        if late:
            strip.release()


class PostNorm(WholeRows):
    epilogue = NormEpilogue
