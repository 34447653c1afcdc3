"""An MLP's activation on its first product, and its backward on the gradient of its second product's input."""

from cutlass import Int32

from flashnorm.device import ptx
from flashnorm.device.hidden import HiddenUnits
from flashnorm.gemm.kernels.epilogue import Epilogue, Strip
from flashnorm.gemm.kernels.launchers import Linear
from flashnorm.gemm.kernels.strips import SUBTILE_COLUMNS, GlobalStrip, HeldStrip, Position


class ActivationEpilogue(Epilogue):
    def run(self, strip: Strip) -> None:
        (activation, gated), (mHidden, kept) = self.options, self.tensors
        units, outs = HiddenUnits(activation, self.dtype), [GlobalStrip(x, strip.own) for x in (mHidden, *kept)]
        halves = range(0, (1 + gated) * self.columns.count // SUBTILE_COLUMNS, self.columns.count // SUBTILE_COLUMNS)
        strip.wait()
        for j in self.fragments:
            products = [strip.read(first + j, Int32(0)) for first in halves]
            if j == self.fragments[-1]:
                strip.release()
            for row, inputs in enumerate(zip(*products, strict=True)):
                for out, words in zip(outs, units.forward(inputs, keeps=bool(kept)), strict=True):
                    out.write_row(j, row, words)


class ActivationGradientEpilogue(Epilogue):
    def start(self, first: Position) -> None:
        self.held = [HeldStrip(x, first, halved=len(self.tensors.kept) > 1) for x in self.tensors.kept]

    def run(self, strip: Strip) -> None:
        _, gradients, mHidden = self.tensors
        units, rebuilds = HiddenUnits(self.options, self.dtype), mHidden is not None
        outs = [GlobalStrip(x, strip.own) for x in (*gradients, *[mHidden] * rebuilds)]
        refills = [held.refill(strip.own, strip.next) for held in self.held]
        strip.wait()
        for j in ptx.paced(self.fragments, every=1, total=len(self.fragments)):
            inputs = zip(strip.read(j, Int32(0)), *[held.read(j) for held in self.held], strict=True)
            if j == self.fragments[-1]:
                strip.release()
            for row, (upstream, *kept) in enumerate(inputs):
                for out, words in zip(outs, units.backward(upstream, kept, rebuilds=rebuilds), strict=True):
                    out.write_row(j, row, words)
            for refill in refills:
                refill(j)


class Activation(Linear):
    epilogue = ActivationEpilogue


class ActivationGradient(Linear):
    epilogue = ActivationGradientEpilogue
