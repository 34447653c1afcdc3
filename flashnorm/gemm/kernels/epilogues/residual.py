"""A residual's sum, with no norm."""

from functools import partial

from cutlass import Float32, Int32

from flashnorm.gemm.kernels import strips
from flashnorm.gemm.kernels.dropout import StripMask
from flashnorm.gemm.kernels.epilogue import Epilogue, Strip
from flashnorm.gemm.kernels.groups import GatedSum
from flashnorm.gemm.kernels.launchers import Linear
from flashnorm.gemm.kernels.strips import GlobalStrip, HeldStrip, Position, values_of


class SumEpilogue(Epilogue):
    def start(self, first: Position) -> None:
        self.is_fp32 = self.tensors.out.element_type is Float32
        self.held = HeldStrip(self.tensors.residual, first, halved=self.is_fp32)

    def run(self, strip: Strip) -> None:
        out, refill = GlobalStrip(self.tensors.out, strip.own), self.held.refill(strip.own, strip.next)
        gated = self.tensors.gate and GatedSum(self.tensors.gate, strip.own, self.dtype)
        mask = StripMask(self.tensors.mask, strip.own)
        strip.wait()
        for j in self.fragments:
            words = mask.on_words(j, strip.read(j, Int32(0)), self.dtype)
            if gated:
                out.write_sum(j, gated(j, words, values_of(self.held.read(j), out.dtype)), None)
            elif self.is_fp32:
                out.write_sum(j, strips.unpack(words, self.dtype, Int32(0)), partial(self.held.read, j))
            else:
                out.write(j, strips.add(words, self.held.read(j), self.dtype))
            refill(j)
        strip.release()


class GemmSum(Linear):
    epilogue = SumEpilogue
