"""What the forward keeps: the logits, or the gradients that it can already compute, whichever are smaller. Up to a
bounded size it prefers the logits, where they save a product or many small launches.

They share one buffer of bytes, whose size is a formula in the sizes, so that a traced graph serves both.
"""

from typing import Any, NamedTuple

import torch

from flashnorm.loss.call import Call, Head, has_own_gradient
from flashnorm.runtime import trust
from flashnorm.runtime.descriptions import leaves
from flashnorm.runtime.views import PADDING, Shape, View, padded, size_by_sign

_BYTES_FOR_LAUNCHES, _BYTES_FOR_A_PRODUCT = 2**21, 2**30
_BYTES_FOR_A_SORT = 2**26  # the targets' own rows of a head's gradient take a sort and two more kernels


class Gradients(NamedTuple):
    head: Head
    factors: Any  # by which each row of an input's gradient is still to be multiplied; 0 if the row is ignored


class Kept(NamedTuple):
    counted: View  # the number of rows in a mean, as an fp32 scalar
    logits: View | None = None
    gradients: Gradients | None = None  # for an upstream gradient of 1, in fp32


def matrix_shape(call: Call, rows: Any) -> Shape:
    """For logits or their gradient. Rows start on whole lines, unless they are shorter than one or have a bias,
    with which `cublas.add_multiplication` needs a contiguous result."""
    words = call.words
    if call.head.bias is not None:
        return Shape((rows, (words + 7) // 8 * 8), call.dtype)
    return Shape((rows, torch.sym_min((words + 63) // 64 * 64, (words + 7) // 8 * 8 + words // 64 * 64)), call.dtype)


def selected(head: Head, flags: Head, change: Any) -> Head:
    """`change` of each tensor whose flag is set, and None for the others."""
    own = iter([change(x) if flag else None for x, flag in zip(leaves(head), leaves(flags), strict=True)])
    return Head(tuple([next(own) for _ in head.inputs]), tuple([next(own) for _ in head.weights]), next(own))


def in_fp32(x: Any) -> Shape:
    return Shape(tuple(x.shape), torch.float32)


def gradient_bytes(call: Call) -> Any:
    sizes = [x.numel() for x, flag in zip(leaves(call.head), leaves(call.trained), strict=True) if flag]
    return sum([padded(4 * size) for size in (call.rows, *sizes)])


def excess_of_logits(call: Call) -> Any:
    """In bytes, over the most that it keeps. Tests and `verify` force or withhold the kernels on small problems, and
    mean the routes of large ones."""
    allowed = _BYTES_FOR_A_SORT if has_own_gradient(call.trained) else _BYTES_FOR_LAUNCHES
    allowed = allowed if call.can_differentiate_early else _BYTES_FOR_A_PRODUCT
    allowed *= call.clearance not in (trust.ALWAYS, trust.NEVER)
    return matrix_shape(call, call.rows).nbytes - torch.sym_max(gradient_bytes(call), allowed)


def buffer_shape(call: Call) -> Shape:
    of_gradients = gradient_bytes(call) if call.can_differentiate_early else 0
    size = size_by_sign(excess_of_logits(call), matrix_shape(call, call.rows).nbytes, of_gradients)
    return Shape((PADDING + torch.sym_max(padded(size), 0),), torch.uint8)


def carve(call: Call, buffer: View, has_logits: bool) -> Kept:
    used = 0

    def take(shape: Shape) -> View:
        nonlocal used
        view, used = buffer.carved(used, shape), used + padded(shape.nbytes)
        return view

    count = take(Shape((), torch.float32))
    if has_logits:
        return Kept(count, logits=take(matrix_shape(call, call.rows)))
    if not call.can_differentiate_early:
        return Kept(count)
    head = selected(call.head, call.trained, lambda x: take(in_fp32(x)))
    return Kept(count, gradients=Gradients(head, take(in_fp32(call.targets))))


def gradients_serve(call: Call, upstreams: Any, wanted: Head) -> bool:
    """Whether those of the forward, if it has computed any, need only be scaled."""
    has_all = all([flag or not needed for flag, needed in zip(leaves(call.trained), leaves(wanted), strict=True)])
    is_of_losses = upstreams.lse is None and upstreams.entropy is None
    is_uniform = upstreams.losses is None or not has_own_gradient(wanted)
    return call.can_differentiate_early and has_all and is_of_losses and is_uniform
