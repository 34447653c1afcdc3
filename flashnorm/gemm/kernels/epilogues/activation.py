"""An MLP's activation on its first product, and its backward on the gradient of its second product's input."""

from cutlass import Int32

from flashnorm.device import fp8, ptx
from flashnorm.device.hidden import HiddenUnits
from flashnorm.device.tiles import lane_index
from flashnorm.device.vectors import address_of
from flashnorm.gemm.kernels import strips
from flashnorm.gemm.kernels.config import FP8_BLOCK, Compressed, Fp8Blocks
from flashnorm.gemm.kernels.dropout import StripMask
from flashnorm.gemm.kernels.epilogue import Epilogue, Strip
from flashnorm.gemm.kernels.launchers import Linear
from flashnorm.gemm.kernels.strips import SUBTILE_COLUMNS, GlobalStrip, HeldStrip, Position


class _CompressedStrip:
    def __init__(self, matrices: Compressed, position: Position) -> None:
        self.values, self.columns = GlobalStrip(matrices.values, position), position.columns
        self.starts = [
            address_of(matrices.exponents, x, self.columns.own() >> 3) for x in strips.own_rows(position.row)
        ]

    def write_row(self, j: int, row: int, words: list[Int32], exponents: Int32) -> None:
        self.values.write_row(j, row, words)
        exists = self.values.rows[row][1] & self.columns.has(j)
        ptx.store_half(self.starts[row] + 2 * (SUBTILE_COLUMNS // 8) * j, exponents, exists)


class _StripOfBlocks:
    """Two fragments are one block."""

    def __init__(self, matrices: Fp8Blocks, position: Position, dtype: ptx.DType) -> None:
        self.values, self.columns, self.dtype = GlobalStrip(matrices.values, position), position.columns, dtype
        block, self.waiting = ptx.divide(self.columns.first, FP8_BLOCK)[0], dict[int, list[Int32]]()
        self.exponents = [address_of(matrices.exponents, row, block) for row in strips.own_rows(position.row)]

    def write_row(self, j: int, row: int, words: list[Int32]) -> None:
        self.waiting.setdefault(row, []).extend(words)
        if j % 2 == 1 or j == self.columns.fragments[-1]:
            rounded, exponent = fp8.rounded_block(self.waiting.pop(row), self.dtype, lanes=8)
            for half in range(j % 2 + 1):
                self.values.write_row(j - j % 2 + half, row, rounded[2 * half : 2 * half + 2])
            leads = self.values.rows[row][1] & self.columns.has(j - j % 2) & (lane_index() & 7 == 0)
            ptx.store_byte(self.exponents[row] + j // 2, exponent, leads)


class ActivationEpilogue(Epilogue):
    def run(self, strip: Strip) -> None:
        (activation, gated), (mHidden, mKept, _, compressed, in_fp8) = self.options, self.tensors
        units, kept = HiddenUnits(activation, self.dtype), [GlobalStrip(x, strip.own) for x in mKept]
        outs: list[GlobalStrip | _StripOfBlocks] = [] if mHidden is None else [GlobalStrip(mHidden, strip.own)]
        outs += [] if in_fp8 is None else [_StripOfBlocks(in_fp8, strip.own, self.dtype)]
        halves = range(0, (1 + gated) * self.columns.count // SUBTILE_COLUMNS, self.columns.count // SUBTILE_COLUMNS)
        mask, small = StripMask(self.tensors.mask, strip.own), compressed and _CompressedStrip(compressed, strip.own)
        strip.wait()
        count, would_spill = len(self.fragments), in_fp8 is not None and not gated
        for j in ptx.paced(self.fragments, every=1 if would_spill else count, total=count):
            products = [strip.read(first + j, Int32(0)) for first in halves]
            if j == self.fragments[-1]:
                strip.release()
            drop = mask.on_rows(j, self.dtype)
            for row, inputs in enumerate(zip(*products, strict=True)):
                hidden, *for_backward = units.forward(inputs, keeps=bool(kept or small))
                hidden = drop(row, hidden)
                if small is not None:
                    small.write_row(j, row, *fp8.compressed(for_backward, self.dtype))
                for out in outs:
                    out.write_row(j, row, hidden)
                for out, words in zip(kept, for_backward, strict=small is None):
                    out.write_row(j, row, words if gated else drop(row, words))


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
