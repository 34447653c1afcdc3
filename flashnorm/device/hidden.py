"""An MLP's hidden units, forward and backward, on words that each hold two 16-bit values.

Without a gate, the forward keeps the activation's slope, and the backward is one multiplication. With one, it keeps
both products, and the backward rebuilds the result: that takes two thirds of the memory.
"""

from collections.abc import Sequence

from cutlass import Float32, Int32

from flashnorm.device import ptx
from flashnorm.device.activations import ACTIVATIONS

Words = list[Int32]


class HiddenUnits:
    def __init__(self, activation: str, dtype: ptx.DType) -> None:
        self.activate, self.dtype = ACTIVATIONS[activation](Float32(1.0)), dtype

    def _unpack(self, words: Words) -> list[Float32]:
        return [x for word in words for x in ptx.unpack(word, self.dtype)]

    def _pack(self, values: Sequence[Float32]) -> Words:
        return [ptx.pack(low, high, self.dtype) for low, high in zip(values[::2], values[1::2], strict=True)]

    def _times(self, a: Words, b: Words) -> Words:
        return [ptx.on_pairs("mul", x, y, self.dtype) for x, y in zip(a, b, strict=True)]

    def forward(self, products: Sequence[Words], *, keeps: bool) -> list[Words]:
        """The result, then with `keeps` what the backward needs. `products` is up's, or the gate's and up's."""
        values, slopes = zip(*map(self.activate, self._unpack(products[0])), strict=True)
        if len(products) == 2:
            return [self._times(self._pack(values), products[1]), *(products if keeps else ())]
        return [self._pack(values), *([self._pack([slope() for slope in slopes])] if keeps else ())]

    def backward(self, upstream: Words, kept: Sequence[Words], *, rebuilds: bool) -> list[Words]:
        """The products' gradients, then with `rebuilds` the forward's result."""
        if len(kept) == 1:
            return [self._times(upstream, kept[0])]
        gate, up = kept
        values, slopes = zip(*map(self.activate, self._unpack(gate)), strict=True)
        activated, through = self._pack(values), self._unpack(self._times(upstream, up))
        gradients = [self._pack([x * slope() for x, slope in zip(through, slopes, strict=True)])]
        return [*gradients, self._times(upstream, activated), *([self._times(activated, up)] if rebuilds else ())]
