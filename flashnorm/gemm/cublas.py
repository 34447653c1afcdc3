"""Plans one product by cuBLAS. Its fast kernels need a multiple of 8 values along each matrix's unbroken dimension."""

from typing import Any

import torch
from torch import Tensor

from flashnorm.gemm import heuristics
from flashnorm.gemm.conversions import is_transposed
from flashnorm.gemm.kernels.config import Resizing
from flashnorm.runtime.program import Builder
from flashnorm.runtime.views import Shape, View

RESIZE = "flashnorm.gemm.kernels.resize:Resize"
LEAST_PIECE_BYTES, PIECE_UNIT, _MOST_PIECES = 2**24, 256, 16
_NARROWEST_COPY = 384  # a row with fewer values takes about as long


def for_cublas(build: Builder, x: View) -> View:
    """It takes strides of 32 bits, of which one is 1. PyTorch's own copy could put an odd size along the rows."""
    matrix = build.flattened(x)
    return build.copy(matrix) if max(matrix.strides) >= 2**31 - 1 or 1 not in matrix.strides else matrix


def _wider(a: Tensor, out: Tensor) -> dict[str, Any]:
    return {} if out.dtype == a.dtype else {"out_dtype": out.dtype}


def _multiply(a: Tensor, b: Tensor, out: Tensor) -> None:
    torch.mm(a, b, **_wider(a, out), out=out)


def _multiply_and_add(a: Tensor, b: Tensor, out: Tensor, addend: Tensor) -> None:
    torch.addmm(addend if addend.dtype == out.dtype else addend.to(out.dtype), a, b, **_wider(a, out), out=out)


def _padding(a: View, b: View, out: View) -> tuple[set[int], int]:
    """Which of the rows (0), the sum (1) and the columns (2) it pays to pad, and the bytes that this copies."""
    sizes, matrices = [*a.shape, b.shape[1]], ((a, (0, 1)), (b, (1, 2)), (out, (0, 2)))
    short = {axis for x, axes in matrices if sizes[axis := axes[not is_transposed(x)]] % 8}
    copied = [x.T if is_transposed(x) else x for x, axes in matrices if not short.isdisjoint(axes)]
    moves = sum([x.shape[0] * max(x.shape[1], _NARROWEST_COPY) * x.dtype.itemsize for x in copied]) // 2
    is_odd = any([sizes[axis] % 2 for axis in short])
    pays = heuristics.padding_pays(sizes[0], sizes[1], sizes[2], moves, is_odd, heuristics.H200_COSTS)
    return (short, sum([x.numel() * x.dtype.itemsize for x in copied])) if pays else (set(), 0)


def _add_resizings(build: Builder, jobs: list[Resizing]) -> None:
    def as_stored(job: Resizing) -> Resizing:
        return Resizing._make([x and (x.T if is_transposed(job.destination) else x) for x in job])

    if jobs:
        build.launch(RESIZE, None, jobs=[*map(as_stored, jobs)])


def _add_padded(build: Builder, short: set[int], a: View, b: View, out: View, addend: View | None) -> None:
    """Only into a contiguous result does PyTorch have cuBLAS add a bias before it rounds."""
    m, k, n = [size + -size % 8 * (axis in short) for axis, size in enumerate([*a.shape, b.shape[1]])]
    paddings, has_bias = [], addend is not None and addend.dim() == 1

    def padded(x: View, *sizes: int) -> View:
        if x.shape == sizes:
            return x
        paddings.append(Resizing(x, build.allocate(Shape(sizes, x.dtype, transposed=is_transposed(x)))))
        return paddings[-1].destination  # type: ignore[no-any-return]

    is_in_place = out.shape == (m, n) and (out.is_contiguous() or not has_bias)
    room = out if is_in_place else build.scratch((m, n), out.dtype)
    operands, late_addend = [padded(a, m, k), padded(b, k, n), room], None
    if addend is not None and has_bias:
        operands.append(padded(addend.unsqueeze(0), 1, n).unbind()[0])
    elif addend is not None and is_in_place:
        operands.append(addend)
    else:
        late_addend = addend
    _add_resizings(build, paddings)
    build.call(_multiply if len(operands) == 3 else _multiply_and_add, *operands)
    _add_resizings(build, [] if is_in_place else [Resizing(room, out, late_addend)])


def add_multiplication(build: Builder, a: View, b: View, out: View, addend: View | None = None) -> None:
    """`out = a @ b + addend`, which is a bias or a matrix. `out` may be fp32. Large padded copies are made in pieces
    of the longest side."""
    (short, copied), sizes = _padding(a, b, out), [*a.shape, b.shape[1]]
    _, middle, longest = sorted(sizes)
    # Each piece reads or writes the smallest matrix again.
    pieces = min(copied // LEAST_PIECE_BYTES, longest // (2 * max(middle, 1)), _MOST_PIECES)
    if pieces < 2:
        _add_padded(build, short, a, b, out, addend)
        return
    axis, step = sizes.index(longest), -(-longest // (pieces * PIECE_UNIT)) * PIECE_UNIT
    total = build.scratch(out.shape, torch.float32) if axis == 1 and out.dtype != torch.float32 else out
    for first in range(0, longest, step):

        def piece(x: View, *axes: int, first: int = first) -> View:
            own = axes[-x.dim() :]
            return x.narrow(own.index(axis), first, min(step, longest - first)) if axis in own else x

        earlier = total if axis == 1 and first > 0 else addend
        operands = piece(a, 0, 1), piece(b, 1, 2), piece(total, 0, 2)
        _add_padded(build, short, *operands, earlier and piece(earlier, 0, 2))
    _add_resizings(build, [] if total is out else [Resizing(total, out)])
