"""Softmax's delta, on the product that gives the gradient of attention's output: each head's sum of `dO * O`.

A head is whole fragments of one tile, and the option is its size. O comes with the remainders of its rounding. The
epilogue may also zero dQ's sums.
"""

from cutlass import Float32, Int32

from flashnorm.device import ptx, remainders
from flashnorm.device.fragments import Fragment, RowSums
from flashnorm.device.tiles import lane_index
from flashnorm.device.vectors import address_of
from flashnorm.gemm.kernels import strips
from flashnorm.gemm.kernels.epilogue import Epilogue, Strip
from flashnorm.gemm.kernels.launchers import Linear
from flashnorm.gemm.kernels.strips import ROWS, SUBTILE_COLUMNS, GlobalStrip, HeldStrip, Position, values_of


class DeltaEpilogue(Epilogue):
    def start(self, first: Position) -> None:
        self.held = [HeldStrip(x, first, halved=True) for x in (self.tensors.attended, self.tensors.remainders)]

    def attended(self, j: int) -> Fragment:
        rounded, rest = (held.read(j) for held in self.held)
        rows = zip(values_of(rounded, self.dtype), rest, strict=True)
        return [remainders.restore(values, remainders.trade_runs(words), self.dtype) for values, words in rows]

    def run(self, strip: Strip) -> None:
        out, products = GlobalStrip(self.tensors.out, strip.own), RowSums()
        zeroed = [GlobalStrip(x, strip.own) for x in self.tensors.zeroed]
        refills = [held.refill(strip.own, strip.next) for held in self.held]
        strip.wait()
        for j in ptx.paced(self.fragments, every=1, total=len(self.fragments)):
            words = strip.read(j, Int32(0))
            if j == self.fragments[-1]:
                strip.release()
            out.write(j, words)
            for half in zeroed:
                half.write(j, [[Int32(0)] * 4] * ROWS)
            products.add(values_of(words, self.dtype), times=self.attended(j))
            for refill in refills:
                refill(j)
            if (j + 1) * SUBTILE_COLUMNS % self.options == 0:
                self.write_delta(strip.own, j, strips.total(products.result()))
                products = RowSums()

    def write_delta(self, position: Position, j: int, deltas: list[Float32]) -> None:
        """Of the head that ends with fragment j. Of the eight lanes that share four rows, four store one each."""
        mDelta, index, columns = self.tensors.delta, lane_index() & 7, position.columns
        delta = deltas[0]
        for other in range(1, ROWS):
            delta = ptx.select(index == other, deltas[other], delta)
        sample, token = ptx.divide(strips.own_rows(position.row)[0] + 4 * index, Int32(mDelta.shape[2]))
        head = ptx.divide(columns.first + j * SUBTILE_COLUMNS, self.options)[0]
        exists = columns.has(j) & (index < ROWS) & (sample < mDelta.shape[0])
        ptx.store("global", address_of(mDelta, sample, head, token), [delta], exists)


class SoftmaxDelta(Linear):
    epilogue = DeltaEpilogue
