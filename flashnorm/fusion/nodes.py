"""Nodes say what is computed. A fusion is a few of them that one kernel could compute.

A node's first field is its result. In a front end a value is a step of its graph. In a call it is a tensor, or for what
the call itself computes a name that starts with "%".
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from flashnorm.attention import call as attention
from flashnorm.rowwise import call as rowwise

Value = Any


class Linear(NamedTuple):
    result: Value
    x: Value
    layer: Any  # a `gemm.call.Layer`


class Norm(NamedTuple):
    """Over the last dimension."""

    result: Value
    x: Value
    norm: Any  # a `flashnorm.Norm`; in a block, its `NormFields`
    keeps_dtype: bool = True  # otherwise only linear layers may read it, which round it anyway
    is_adaptive: bool = False


class Activation(NamedTuple):
    """`dropout(activation(x) * factor)`. If x is its own factor, `half` tells which half of it is activated."""

    result: Value
    x: Value
    factor: Value | None
    name: str
    half: int | None = None
    mask: Any = None  # as a `Dropout`'s


class Dropout(NamedTuple):
    result: Value
    x: Value
    mask: Any  # a `gemm.call.Mask`; in a front end, the rate


class Gate(NamedTuple):
    """`table * x`, with a row of the table for each sample or token, or one for all."""

    result: Value
    x: Value
    table: Any


class Add(NamedTuple):
    result: Value
    x: Value
    residual: Value


class Attention(NamedTuple):
    """With its norms and rotations."""

    result: Value
    lse: Value | None
    call: attention.Call


class NormRope(NamedTuple):
    """A row-wise pass."""

    result: Value
    call: rowwise.Call


class Join(NamedTuple):
    """Its parts follow each other along the tokens. Each is written in its place, so nothing concatenates."""

    result: Value
    parts: tuple[Value, ...]


class Slice(NamedTuple):
    """A view. Its strides and its offset count in x's memory."""

    result: Value
    x: Value
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class BranchStart(NamedTuple):
    """Linear layers that share an input, with the norm before them and the activation after them."""

    norm: Norm | None
    linears: tuple[Linear, ...]
    activation: Activation | None = None

    @property
    def x(self) -> Value:
        return (self.norm or self.linears[0]).x


class BranchEnd(NamedTuple):
    """`norm(gate * dropout(linear) + residual)`, or `dropout(norm(linear)) + residual`."""

    linear: Linear
    gate: Gate | None = None
    add: Add | None = None
    norm: Norm | None = None
    dropout: Dropout | None = None

    @property
    def residual_after_norm(self) -> bool:
        return self.add is not None and self.norm is not None and (self.dropout or self.add).x == self.norm.result


Node = Linear | Norm | Activation | Dropout | Gate | Add | Attention | NormRope | Join | Slice
Fusion = BranchStart | BranchEnd | Attention | NormRope | Join | Slice


def nodes_of(fusion: Fusion) -> list[Any]:
    """In the order in which they are computed."""
    if isinstance(fusion, BranchStart):
        found: Sequence[Any] = (fusion.norm, *fusion.linears, fusion.activation)
    elif isinstance(fusion, BranchEnd):
        linear, gate, add, norm, dropout = fusion
        found = (linear, norm, dropout, add) if fusion.residual_after_norm else (linear, dropout, gate, add, norm)
    else:
        found = (fusion,)
    return [node for node in found if node is not None]


def all_nodes(fusions: Sequence[Fusion]) -> list[Any]:
    return [node for fusion in fusions for node in nodes_of(fusion)]


def mask_of(node: Any) -> Any:
    """Of the dropout that it has, or None."""
    return (
        node.layer.lora_mask
        if isinstance(node, Linear)
        else node.mask
        if isinstance(node, (Activation, Dropout))
        else None
    )


def with_masks(fusion: Any, function: Callable[[Any], Any]) -> Any:
    """With `function` applied to each mask, in the order in which they are computed."""

    def changed(node: Any) -> Any:
        if (mask := mask_of(node)) is None:
            return node
        if isinstance(node, Linear):
            return node._replace(layer=node.layer._replace(lora_mask=function(mask)))
        return node._replace(mask=function(mask))

    if isinstance(fusion, BranchStart):
        return BranchStart(fusion.norm, tuple([changed(x) for x in fusion.linears]), changed(fusion.activation))
    if isinstance(fusion, BranchEnd):
        return fusion._replace(linear=changed(fusion.linear), dropout=changed(fusion.dropout))
    return fusion


def branch_end(
    prefix: str,
    x: Value,
    layer: Any,
    residual: Value | None = None,
    gate: Any = None,
    norm: Any = None,
    *,
    residual_after_norm: bool = False,
    mask: Any = None,
) -> BranchEnd:
    """Its results' names start with `prefix`."""
    linear, total, normalised = Linear(f"{prefix}product", x, layer), f"{prefix}sum", f"{prefix}normalised"
    late = residual_after_norm and norm is not None
    branch = normalised if late else linear.result
    dropout = None if mask is None else Dropout(f"{prefix}dropped", branch, mask)
    branch = branch if dropout is None else dropout.result
    if late:
        return BranchEnd(linear, None, Add(total, branch, residual), Norm(normalised, linear.result, norm), dropout)
    gated = None if gate is None else Gate(f"{prefix}gated", branch, gate)
    add = None if residual is None else Add(total, branch if gated is None else gated.result, residual)
    after = None if norm is None else Norm(normalised, branch if add is None else total, norm)
    return BranchEnd(linear, gated, add, after, dropout)


def start_of_mlp(x: Value, norm: Any, activation: str, layers: Sequence[Any], mask: Any = None) -> BranchStart:
    """`layers` are the activated one, and any that multiplies it. Its result is "%hidden"."""
    before = None if norm is None else Norm("%mlp_input", x, norm)
    linears = [Linear(f"%up{i}", x if before is None else before.result, layer) for i, layer in enumerate(layers)]
    factor = linears[1].result if len(linears) == 2 else None
    return BranchStart(before, tuple(linears), Activation("%hidden", linears[0].result, factor, activation, None, mask))


def is_name(x: object) -> bool:
    return isinstance(x, str) and x.startswith("%")
