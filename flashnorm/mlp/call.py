"""The MLP operators' calls and results. See `gemm/call.py` for their words."""

from typing import Any, NamedTuple

from flashnorm.gemm.call import NO_LAYER, NOT_READY, Layer, PostNormCall, PreNormCall, Ready, Term
from flashnorm.runtime.schema import NO_NORM, Dtype, MaybeDtype, MaybeOperand, NormFields, Operand

OPENING = ("first", "second")


class Call(NamedTuple):
    """`last(activation(first(n)) * second(n))` with `n = norm(x)`, then the residual and `out_norm`.

    Only `first` and `last` must be there. All widths are multiples of 8.
    """

    x: Operand
    norm: NormFields
    gate: str
    dtype: Dtype
    activation: str
    first: Layer
    second: Layer
    last: Layer
    residual: MaybeOperand = None
    adds_x: bool = False  # as the residual. Its gradient is then added in an epilogue.
    out_norm: NormFields = NO_NORM
    residual_after_norm: bool = False
    residual_gate: MaybeOperand = None
    ready: Ready = NOT_READY
    x_tap: MaybeOperand = None  # see `projected.call.Results`
    for_backward: bool = False

    @property
    def is_gated(self) -> bool:
        return self.second.weight is not None

    @property
    def opening(self) -> PreNormCall:
        layers = self.first, self.second, NO_LAYER, NO_LAYER
        return PreNormCall(self.x, self.norm, self.gate, self.dtype, False, *layers, self.for_backward)

    def closing(self, hidden: Any) -> PostNormCall:
        residual = self.x if self.adds_x else self.residual
        switches = self.residual_after_norm, not self.out_norm.present, False, self.residual_gate, self.for_backward
        return PostNormCall(hidden, self.last, residual, self.out_norm, self.gate, NO_LAYER, *switches)


class Results(NamedTuple):
    """All but the first are for the backward."""

    out: Operand
    prenorm: MaybeOperand  # `out_norm`'s input
    last_low_rank: MaybeOperand
    last_rounded: MaybeOperand
    branch: MaybeOperand  # the last layer's result, if it has a gate
    hidden: MaybeOperand  # without a gate
    first_kept: MaybeOperand  # the activation's slope or, with a gate, the two products
    second_kept: MaybeOperand
    statistics: MaybeOperand
    low_rank: MaybeOperand
    normalised: MaybeOperand
    standardised: MaybeOperand
    rounded: MaybeOperand


class GradientCall(NamedTuple):
    """Takes the gradient of the last layer's result back to the first two layers' results."""

    first_kept: Operand
    second_kept: MaybeOperand
    last: Term
    activation: str
    gate: str
    rebuilds_hidden: bool
    bias_dtype: MaybeDtype


class Gradients(NamedTuple):
    first: Operand
    second: MaybeOperand
    hidden: MaybeOperand
    biases: MaybeOperand
    low_rank: MaybeOperand
    rounded_upstream: MaybeOperand
