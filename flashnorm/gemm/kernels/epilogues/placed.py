"""Stores a product's rows with a gap after each sample, where another stream's tokens go."""

import cutlass
from cutlass import Int32

from flashnorm.gemm.kernels import strips
from flashnorm.gemm.kernels.epilogue import Epilogue, Strip
from flashnorm.gemm.kernels.groups import StripGroups
from flashnorm.gemm.kernels.launchers import Linear
from flashnorm.gemm.kernels.strips import GlobalStrip


class PlacingEpilogue(Epilogue):
    def run(self, strip: Strip) -> None:
        mOut, samples, tokens, gap = self.tensors
        own = zip(strips.own_rows(strip.own.row), StripGroups(strip.own, tokens).groups, strict=True)
        # A row past the last sample lands past `mOut`, and the minimum keeps that within 32 bits.
        out = GlobalStrip(mOut, strip.own, [row + cutlass.min(sample, samples) * gap for row, sample in own])
        strip.wait()
        for j in self.fragments:
            out.write(j, strip.read(j, Int32(0)))
        strip.release()


class GemmPlaced(Linear):
    epilogue = PlacingEpilogue
