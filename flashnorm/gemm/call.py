"""The calls that the GEMMs' planners take. Activations are [..., width], and a weight is [N, K].

Each has views for its inputs, and for the tensors that it is to fill. `clearance` is from `trust.clearance`. A norm
may be adaptive: `runtime/groups.py` has its form, and a residual gate's.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from flashnorm.runtime.fields import NO_NORM, MaybeOperand, NormFields, Operand
from flashnorm.runtime.seeds import DropoutFields
from flashnorm.spec import Fp8

MOST_LAYERS = 4  # that can share an input


class Mask(NamedTuple):
    """An active dropout. Those of one fusion are the same if they have the same `head`."""

    dropout: DropoutFields
    head: int

    @staticmethod
    def of(rate: float, head: int = 0) -> "Mask | None":
        return Mask(DropoutFields(float(rate)), head) if rate > 0 else None


class Layer(NamedTuple):
    """`x @ weight.T + bias + lora_scale * (dropout(x) @ lora_a.T) @ lora_b.T`"""

    weight: Operand
    bias: MaybeOperand = None
    lora_a: MaybeOperand = None
    lora_b: MaybeOperand = None
    lora_scale: float = 0.0
    lora_mask: Mask | None = None  # with a head from 1 on
    fp8: Fp8 = False  # as the layers that share its input have it
    generation: str = ""  # of the GPU, where what a block keeps depends on it

    @property
    def rank(self) -> Any:
        return 0 if self.lora_a is None else self.lora_a.shape[0]


class PreNormCall(NamedTuple):
    """Layers on `norm(x)`, or on x if there is no norm. With a norm, x may be fp32."""

    x: Operand
    layers: Sequence[Layer]
    clearance: str
    low_rank: MaybeOperand  # each adapter's `lora_scale * dropout(x) @ lora_a.T`, side by side
    norm: NormFields = NO_NORM
    statistics: MaybeOperand = None
    normalised: MaybeOperand = None  # only for an fp32 x, like the next
    standardised: MaybeOperand = None  # without the norm's parameters
    kept_weights: Any = None  # see `Quantiser.keep_for_backward`


class PostNormCall(NamedTuple):
    """`out = norm(residual_gate * dropout(layer(x)) + residual)`, or `dropout(norm(layer(x))) + residual`. The residual
    may be fp32."""

    x: Operand
    layer: Layer
    clearance: str
    low_rank: MaybeOperand
    out: Operand
    residual: MaybeOperand = None
    residual_gate: MaybeOperand = None
    branch: MaybeOperand = None  # what a gate multiplies
    norm: NormFields = NO_NORM
    residual_after_norm: bool = False
    prenorm: MaybeOperand = None
    statistics: MaybeOperand = None
    mask: Mask | None = None
    rounded_out: MaybeOperand = None  # a norm's fp32 result in x's dtype
    kept_weights: Any = None  # as a `PreNormCall`'s
    x_in_fp8: Any = None  # a `Quantised`, if an epilogue has written one. x may then only stand for it.

    @property
    def normalises_fp32(self) -> bool:
        return self.residual is not None and self.residual.dtype != self.x.dtype and not self.residual_after_norm


class Term(NamedTuple):
    """A layer's share in the gradient of its input."""

    upstream: Operand
    layer: Layer
    bias_gradient: MaybeOperand = None  # the GEMM sums it from the tiles that it loads anyway


class NormGradientCall(NamedTuple):
    """Takes a product's result plus `upstream` back through a norm, and adds `residual`."""

    x: Operand  # the norm's input, or with `from_standardised` that less its mean and times rstd
    norm: NormFields
    statistics: MaybeOperand
    from_standardised: bool
    upstream: MaybeOperand
    residual: MaybeOperand
    dx: Operand
    dweight: MaybeOperand
    dbias: MaybeOperand
    normalised: MaybeOperand = None  # the norm's result once more, for the weights' gradients
    rounded_dx: MaybeOperand = None  # dx in the products' dtype, after any mask
    mask: Mask | None = None


def has_adapters(layers: Iterable[Layer]) -> bool:
    return any([layer.lora_a is not None for layer in layers])


def total_rank(layers: Iterable[Layer]) -> Any:
    return sum([layer.rank for layer in layers])


def with_width(x: Any, width: int) -> tuple[int, ...]:
    return (*x.shape[:-1], width)
