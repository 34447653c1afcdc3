"""The linear operators' calls and results. Activations are [..., width], and a weight is [N, K].

`gate` is from `trust.gate`. Any parameter may be fp32, and is then rounded for its product, as autocast would. A stream
is *wide* if it is fp32. A norm may be adaptive: `runtime/groups.py` has its form, and a gate's.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from flashnorm.gemm.kernels.config import TILE_K
from flashnorm.runtime.schema import Dtype, MaybeDtype, MaybeOperand, NormFields, Operand

LAYERS = ("first", "second", "third", "fourth")  # that can share an input


class Layer(NamedTuple):
    """`x @ weight.T + bias + lora_scale * (x @ lora_a.T) @ lora_b.T`"""

    weight: MaybeOperand = None
    bias: MaybeOperand = None
    lora_a: MaybeOperand = None
    lora_b: MaybeOperand = None
    lora_scale: float = 0.0

    @property
    def rank(self) -> Any:
        return 0 if self.lora_a is None else self.lora_a.shape[0]


NO_LAYER = Layer()


class PreNormCall(NamedTuple):
    """Up to four layers on `norm(x)`, or on x if there is no norm. With a norm, x may be wide."""

    x: Operand
    norm: NormFields
    gate: str
    dtype: Dtype  # of the products
    taps: bool
    first: Layer
    second: Layer = NO_LAYER
    third: Layer = NO_LAYER
    fourth: Layer = NO_LAYER
    for_backward: bool = False

    @property
    def layers(self) -> dict[str, Layer]:
        named = zip(LAYERS, (self.first, self.second, self.third, self.fourth), strict=True)
        return {name: layer for name, layer in named if layer.weight is not None}


class Opened(NamedTuple):
    """What layers on a norm leave for their backward."""

    statistics: MaybeOperand
    low_rank: MaybeOperand  # each adapter's `lora_scale * x @ lora_a.T`, side by side
    normalised: MaybeOperand  # these two take the place of a wide x
    standardised: MaybeOperand  # without the norm's parameters, if it has any
    rounded: MaybeOperand  # fp32 weights in the products' dtype, one above the other


class PreNormResults(NamedTuple):
    first: Operand
    second: MaybeOperand
    third: MaybeOperand
    fourth: MaybeOperand
    tap: MaybeOperand  # takes no memory and holds nothing. Its gradient is added to x's: see `fused._Carried`.
    statistics: MaybeOperand
    low_rank: MaybeOperand
    normalised: MaybeOperand
    standardised: MaybeOperand
    rounded: MaybeOperand


def opened_in(results: Any) -> Opened:
    return Opened(results.statistics, results.low_rank, results.normalised, results.standardised, results.rounded)


def with_rounded(layers: Iterable[Layer], rounded: Any) -> list[Layer]:
    """The layers with their parts of `rounded` for weights, if there is one."""
    if rounded is None:
        return list(layers)
    found, first = [], 0
    for layer in layers:
        found.append(layer._replace(weight=rounded.narrow(0, first, layer.weight.shape[0])))
        first += layer.weight.shape[0]
    return found


class Ready(NamedTuple):
    """The norm of a stream, if the GEMM that wrote the stream has computed it too. No gradient passes through these."""

    normalised: MaybeOperand = None
    statistics: MaybeOperand = None


NOT_READY = Ready()


class PostNormCall(NamedTuple):
    """`prenorm = residual_gate * first(x) + residual`, then any norm of that, then any second layer.

    The residual may be wide if there is no second layer, and that has no adapter.
    """

    x: Operand
    first: Layer
    residual: MaybeOperand
    norm: NormFields
    gate: str
    second: Layer = NO_LAYER
    residual_after_norm: bool = False
    returns_prenorm: bool = False
    returns_normalised: bool = False  # beside the second layer's result
    residual_gate: MaybeOperand = None
    for_backward: bool = False
    hands_on_norm: bool = False  # as a `Ready`, to an operator that has the norm's backward

    @property
    def normalises_wide_sum(self) -> bool:
        return self.residual is not None and self.residual.dtype != self.x.dtype and not self.residual_after_norm

    @property
    def backward_reads_normalised(self) -> bool:
        """Otherwise it works from the norm's input, and rebuilds the result if a second layer needs it."""
        return self.second.weight is not None and not self.returns_normalised

    @property
    def backward_reads_prenorm(self) -> bool:
        has_norm = self.norm.present and not self.hands_on_norm
        return has_norm and (bool(self.norm.parameters) or not self.backward_reads_normalised)


class PostNormResults(NamedTuple):
    prenorm: MaybeOperand
    normalised: MaybeOperand
    out: MaybeOperand = None  # of the second layer
    statistics: MaybeOperand = None
    low_rank: MaybeOperand = None
    branch: MaybeOperand = None  # the first layer's result, if it has a gate
    rounded: MaybeOperand = None  # the first layer's weight, if that is fp32


class Term(NamedTuple):
    """The gradient of a layer's input, from that of its result. That may be wide if there is no other term."""

    upstream: MaybeOperand = None
    layer: Layer = NO_LAYER


NO_TERM = Term()


class GradientCall(NamedTuple):
    """Takes the sum of the terms and `upstream` back through the norm, if there is one, and adds `residual`."""

    x: Operand  # the norm's input, or with `from_standardised` that less its mean and times rstd
    norm: NormFields
    gate: str
    statistics: MaybeOperand = None
    upstream: MaybeOperand = None
    residual: MaybeOperand = None
    from_standardised: bool = False
    rebuilds_normalised: bool = False
    is_wide: bool = False  # the result, and `residual`
    bias_dtype: MaybeDtype = None  # asks for the gradients of the terms' biases
    rounds: bool = False  # a wide result comes in x's dtype too
    first: Term = NO_TERM
    second: Term = NO_TERM
    third: Term = NO_TERM
    fourth: Term = NO_TERM

    @property
    def terms(self) -> list[Term]:
        return [term for term in (self.first, self.second, self.third, self.fourth) if term.upstream is not None]


class Gradients(NamedTuple):
    x: Operand
    norm_weight: MaybeOperand
    norm_bias: MaybeOperand
    normalised: MaybeOperand
    biases: MaybeOperand  # each term's, in the room that `room_for_bias` gives it
    low_rank: MaybeOperand  # the gradient of each adapter's `x @ lora_a.T`, side by side
    rounded: MaybeOperand = None
    rounded_upstream: MaybeOperand = None  # as a matrix, if the only term's is wide


def room_for_bias(layer: Layer) -> Any:
    return (layer.weight.shape[0] + (TILE_K - 1)) // TILE_K * TILE_K


def total_rank(layers: Iterable[Layer]) -> Any:
    return sum([layer.rank for layer in layers])


def with_width(x: Any, width: int) -> tuple[int, ...]:
    return (*x.shape[:-1], width)
