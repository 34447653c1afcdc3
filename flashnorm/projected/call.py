"""The operators' calls and results. See `gemm/call.py` for their words."""

from collections import namedtuple
from typing import Any, NamedTuple

from flashnorm.attention import call as attention
from flashnorm.gemm.call import NO_LAYER, Layer, PostNormCall, Term
from flashnorm.runtime.schema import MaybeDtype, MaybeOperand, NormFields, Operand


class Call(NamedTuple):
    """`last` on attention's merged heads, then any norm, then the residual. Attention returns no LSE.

    It has 64 arguments, which is the most that PyTorch allows.
    """

    attention: attention.Call
    last: Layer
    residual: Operand
    norm: NormFields
    gate: str
    for_backward: bool = False

    @property
    def attending(self) -> Any:
        return self.attention._replace(for_backward=self.for_backward)

    def closing(self, attended: Any) -> PostNormCall:
        switches = self.norm.present, not self.norm.present, False, None, self.for_backward
        return PostNormCall(attended, self.last, self.residual, self.norm, self.gate, NO_LAYER, *switches)


class Results(NamedTuple):
    """All but the first two are for the backward."""

    out: Operand
    # Beside a wide `out`; it takes no memory and holds nothing. The only reader of `out` may give it the same gradient
    # in the products' dtype, from an epilogue. That saves the pass that rounds it.
    tap: MaybeOperand
    attended: MaybeOperand  # with the residual's leading sizes
    saved: MaybeOperand  # attention's
    prenorm: MaybeOperand
    low_rank: MaybeOperand
    rounded: MaybeOperand


class BackwardCall(NamedTuple):
    """Takes the gradient of the layer's result back to attention's inputs."""

    attended: Operand
    saved: Operand
    attention: attention.Call
    last: Term
    gate: str
    bias_dtype: MaybeDtype


OF_THE_LAYER = ("biases", "low_rank", "rounded_upstream")
Gradients = namedtuple("Gradients", [*attention.Gradients._fields, *OF_THE_LAYER])  # type: ignore[misc]
