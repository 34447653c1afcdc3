"""The head operators' calls and results."""

from typing import Any, NamedTuple

from flashnorm.runtime.fields import MaybeOperand, Operand

ROWS_OF_A_CLUSTER = 256  # of the head's GEMM


class Head(NamedTuple):
    """The logits are the sum of each `input @ weight.T`, and the bias. Terms after the first are adapters'.

    In place of these tensors it may also hold their gradients, or whether each has one.
    """

    inputs: tuple[Any, ...]  # [M, K]
    weights: tuple[Any, ...]  # they and the bias may be fp32
    bias: Any


class Call(NamedTuple):
    """The cross-entropy of each row's logits, and other results of their softmax."""

    head: Head
    targets: Operand  # int64
    trained: Head
    clearance: str
    softcap: float
    temperature: float
    smoothing: float
    ignore_index: int
    reduction: str
    outputs: tuple[str, ...]  # the fields of `Results` that are wanted, among the three after `total`
    fp8: bool = False  # is allowed for the gradients
    sign: float = 1.0  # multiplies the losses
    for_backward: bool = False

    @property
    def rows(self) -> Any:
        return self.targets.shape[0]

    @property
    def words(self) -> Any:
        return self.head.weights[0].shape[0]

    @property
    def dtype(self) -> Any:
        return self.head.inputs[0].dtype

    @property
    def can_differentiate_early(self) -> bool:
        """In the forward. A row's upstream gradient only scales that row of an input's, but the rows' shares in the
        head's own gradients cannot be weighted afterwards."""
        return self.reduction != "none" or not has_own_gradient(self.trained)


def has_own_gradient(flags: Head) -> bool:
    return any(flags.weights) or flags.bias


class Results(NamedTuple):
    """Or their upstream gradients. The operator returns those that exist."""

    losses: MaybeOperand
    total: MaybeOperand  # their sum or mean
    lse: MaybeOperand
    entropy: MaybeOperand
    is_top1: MaybeOperand  # int32
    kept: MaybeOperand = None  # bytes: see `kept.py`


class BackwardCall(NamedTuple):
    forward: Call
    kept: Operand
    upstreams: Results
    wanted: Head
    owns_kept: bool = False  # nothing else can see it, so the logits' gradient may take their place
