"""An MLP's activation on its first product, and its backward on the gradient of its second product's input."""

from cutlass import Int32

from flashnorm.device import ptx
from flashnorm.device.hidden import HiddenUnits
from flashnorm.gemm.kernels import strips
from flashnorm.gemm.kernels.dropout import StripMask
from flashnorm.gemm.kernels.epilogue import Epilogue, Strip
from flashnorm.gemm.kernels.launchers import Linear
from flashnorm.gemm.kernels.strips import SUBTILE_COLUMNS, GlobalStrip, HeldStrip, Position


class ActivationEpilogue(Epilogue):
    def run(self, strip: Strip) -> None:
        (activation, gated), (mHidden, kept, _) = self.options, self.tensors
        units, outs = HiddenUnits(activation, self.dtype), [GlobalStrip(x, strip.own) for x in (mHidden, *kept)]
        halves = range(0, (1 + gated) * self.columns.count // SUBTILE_COLUMNS, self.columns.count // SUBTILE_COLUMNS)
        mask = StripMask(self.tensors.mask, strip.own)
        strip.wait()
        for j in self.fragments:
            products = [strip.read(first + j, Int32(0)) for first in halves]
            if j == self.fragments[-1]:
                strip.release()
            drop = mask.on_rows(j, self.dtype)
            for row, inputs in enumerate(zip(*products, strict=True)):
                for out, words in zip(outs, units.forward(inputs, keeps=bool(kept)), strict=True):
                    out.write_row(j, row, words if gated and out is not outs[0] else drop(row, words))


class ActivationGradientEpilogue(Epilogue):
    def start(self, first: Position) -> None:
        self.held = [HeldStrip(x, first, halved=len(self.tensors.kept) > 1) for x in self.tensors.kept]
        self.held += [] if self.tensors.addend is None else [HeldStrip(self.tensors.addend, first, single=True)]

    def run(self, strip: Strip) -> None:
        _, gradients, mHidden, mAddend, _ = self.tensors
        units, rebuilds = HiddenUnits(self.options, self.dtype), mHidden is not None
        outs = [GlobalStrip(x, strip.own) for x in (*gradients, *[mHidden] * rebuilds)]
        refills = [held.refill(strip.own, strip.next) for held in self.held]
        mask = StripMask(self.tensors.mask, strip.own)
        strip.wait()
        for j in ptx.paced(self.fragments, every=1, total=len(self.fragments)):
            product, others = strip.read(j, Int32(0)), [held.read(j) for held in self.held]
            product = product if mAddend is None else strips.add(product, others.pop(), self.dtype)
            if j == self.fragments[-1]:
                strip.release()
            drop = mask.on_rows(j, self.dtype)
            for row, (upstream, *kept) in enumerate(zip(product, *others, strict=True)):
                for out, words in zip(outs, units.backward(drop(row, upstream), kept, rebuilds=rebuilds), strict=True):
                    out.write_row(j, row, drop(row, words) if rebuilds and out is outs[-1] else words)
            for refill in refills:
                refill(j)


class Activation(Linear):
    epilogue = ActivationEpilogue


class ActivationGradient(Linear):
    epilogue = ActivationGradientEpilogue
