"""An MLP's hidden units, forward and backward, on words that each hold two 16-bit values.

The forward leaves two tensors for the backward:

- Without a gate, the result and the activation's slope.
- With one, the result and the gate's product. Up's product is then the result over the activation. That needs bf16's
  range, and an activation that is 0 only at 0 or where it is flat.
- Otherwise both products, from which the backward rebuilds the result.
"""

from collections.abc import Sequence

from cutlass import Float32, Int32

from flashnorm.device import ptx
from flashnorm.device.activations import ACTIVATIONS

Words = list[Int32]

_LEAST_GATE = 0x2380  # 2^-56 in bf16. At 0, the result would hold nothing of up's product.
_BELOW_ZERO = -(2.0**-100)  # far to the left, an activation and its slope underflow to -0


class HiddenUnits:
    def __init__(self, activation: str, dtype: ptx.DType) -> None:
        self.activate, self.dtype = ACTIVATIONS[activation](Float32(1.0)), dtype

    def _unpack(self, words: Words) -> list[Float32]:
        return [x for word in words for x in ptx.unpack(word, self.dtype)]

    def _pack(self, values: Sequence[Float32]) -> Words:
        return [ptx.pack(low, high, self.dtype) for low, high in zip(values[::2], values[1::2], strict=True)]

    def _times(self, a: Words, b: Words) -> Words:
        return [ptx.on_pairs("mul", x, y, self.dtype) for x, y in zip(a, b, strict=True)]

    def forward(self, products: Sequence[Words], results: int) -> list[Words]:
        """The result, then what is kept beside it, `results` in all. `products` is up's, after any gate's."""
        if len(products) == results == 2:
            products = [ptx.away_from_zero(word, _LEAST_GATE) for word in products[0]], products[1]
        values, slopes = zip(*map(self.activate, self._unpack(products[0])), strict=True)
        if len(products) == 2:
            return [self._times(self._pack(values), products[1]), *products[: results - 1]]
        return [self._pack(values), *([self._pack([slope() for slope in slopes])] if results > 1 else ())]

    def backward(self, upstream: Words, kept: Sequence[Words], *, from_result: bool, rebuilds: bool) -> list[Words]:
        """The products' gradients, then with `rebuilds` the forward's result.

        `kept` is the slope; or the gate's product, then up's or with `from_result` the result.
        """
        if len(kept) == 1:
            return [self._times(upstream, kept[0])]
        gate, other = kept
        values, slopes = zip(*map(self.activate, self._unpack(gate)), strict=True)
        activated, through = self._pack(values), self._unpack(self._times(upstream, other))
        factors = [
            slope() * ptx.reciprocal(value + _BELOW_ZERO) if from_result else slope()
            for value, slope in zip(values, slopes, strict=True)
        ]
        gradients = [self._pack([x * factor for x, factor in zip(through, factors, strict=True)])]
        return [*gradients, self._times(upstream, activated), *([self._times(activated, other)] if rebuilds else ())]
