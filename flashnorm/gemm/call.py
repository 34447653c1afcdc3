"""The linear operators' calls and results. Activations are [..., width], and a weight is [N, K].

`gate` is from `trust.gate`.
"""

from typing import Any, NamedTuple

from flashnorm.runtime.schema import MaybeOperand, NormFields, Operand

LAYERS = ("first", "second", "third", "fourth")  # that can share an input


class Layer(NamedTuple):
    weight: MaybeOperand = None
    bias: MaybeOperand = None


class PreNormCall(NamedTuple):
    """Up to four layers on `norm(x)`, or on x if there is no norm."""

    x: Operand
    norm: NormFields
    gate: str
    taps: bool
    first: Layer
    second: Layer = Layer()
    third: Layer = Layer()
    fourth: Layer = Layer()
    for_backward: bool = False

    @property
    def layers(self) -> dict[str, Layer]:
        named = zip(LAYERS, (self.first, self.second, self.third, self.fourth), strict=True)
        return {name: layer for name, layer in named if layer.weight is not None}


class PreNormResults(NamedTuple):
    first: Operand
    second: MaybeOperand
    third: MaybeOperand
    fourth: MaybeOperand
    statistics: MaybeOperand
    tap: MaybeOperand  # takes no memory and holds nothing. Its gradient is added to x's: see `fused._Carried`.


class PostNormCall(NamedTuple):
    """`prenorm = first(x) + residual`, then its norm if there is one, then the second layer if there is one."""

    x: Operand
    first: Layer
    residual: MaybeOperand
    norm: NormFields
    gate: str
    second: Layer = Layer()
    residual_after_norm: bool = False
    returns_prenorm: bool = False
    returns_normalised: bool = False  # beside the second layer's result
    for_backward: bool = False

    @property
    def backward_reads_normalised(self) -> bool:
        """Otherwise it works from the norm's input, and rebuilds the result if a second layer needs it."""
        return self.second.weight is not None and not self.returns_normalised

    @property
    def backward_reads_prenorm(self) -> bool:
        return self.norm.present and (bool(self.norm.parameters) or not self.backward_reads_normalised)


class PostNormResults(NamedTuple):
    prenorm: MaybeOperand
    normalised: MaybeOperand
    out: MaybeOperand  # of the second layer
    statistics: MaybeOperand


class Term(NamedTuple):
    """`upstream @ weight`"""

    upstream: MaybeOperand = None
    weight: MaybeOperand = None


class GradientCall(NamedTuple):
    """Takes the sum of the terms and `upstream` back through the norm, if there is one, and adds `residual`."""

    x: Operand  # the norm's input, or with `from_normalised` its result
    norm: NormFields
    gate: str
    statistics: MaybeOperand = None
    upstream: MaybeOperand = None
    residual: MaybeOperand = None
    from_normalised: bool = False
    rebuilds_normalised: bool = False
    first: Term = Term()
    second: Term = Term()
    third: Term = Term()
    fourth: Term = Term()

    @property
    def terms(self) -> list[Term]:
        return [term for term in (self.first, self.second, self.third, self.fourth) if term.upstream is not None]


class Gradients(NamedTuple):
    x: Operand
    norm_weight: MaybeOperand
    norm_bias: MaybeOperand
    normalised: MaybeOperand


def with_width(x: Any, width: int) -> tuple[int, ...]:
    return (*x.shape[:-1], width)
