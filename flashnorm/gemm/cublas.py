"""Plans one product by cuBLAS. Its fast kernels need a multiple of 8 values along each matrix's unbroken dimension."""

import math
from typing import Any

import torch
from torch import Tensor

from flashnorm.gemm.conversions import is_transposed
from flashnorm.runtime.program import Builder
from flashnorm.runtime.views import Shape, View

# Its other kernels take five times as long at an odd size, and twice at an even one. Padded copies pay beyond these.
SHORTEST_ODD_SIDE, SHORTEST_EVEN_SIDE, LEAST_WORK = 256, 1024, 2**30


def for_cublas(build: Builder, x: View) -> View:
    """It takes strides of 32 bits."""
    matrix = build.flattened(x)
    return build.copy(matrix) if max(matrix.strides) >= 2**31 - 1 else matrix


def _wider(a: Tensor, out: Tensor) -> dict[str, Any]:
    return {} if out.dtype == a.dtype else {"out_dtype": out.dtype}


def multiply(a: Tensor, b: Tensor, out: Tensor) -> None:
    """`out` may be fp32, here and in the next."""
    torch.mm(a, b, **_wider(a, out), out=out)


def add_product(a: Tensor, b: Tensor, out: Tensor) -> None:
    torch.addmm(out, a, b, **_wider(a, out), out=out)


def _multiply_and_add(a: Tensor, b: Tensor, out: Tensor, addend: Tensor) -> None:
    torch.addmm(addend if addend.dtype == out.dtype else addend.to(out.dtype), a, b, out=out)


def _padded_sizes(a: View, b: View, out: View) -> list[int]:
    """Of the rows, the sum and the columns."""
    sizes = [*a.shape, b.shape[1]]
    unbroken = {axes[not is_transposed(x)] for x, axes in ((a, (0, 1)), (b, (1, 2)), (out, (0, 2)))}
    shortest = SHORTEST_ODD_SIDE if any([sizes[axis] % 2 for axis in unbroken]) else SHORTEST_EVEN_SIDE
    pays = min(sizes) > shortest and math.prod(sizes) >= LEAST_WORK
    return [size + -size % 8 * (pays and axis in unbroken) for axis, size in enumerate(sizes)]


def _corner(room: View, like: View) -> View:
    return room.as_strided(like.shape, room.strides)


def _padded(build: Builder, x: View, sizes: tuple[int, ...], summed: int | None = None) -> View:
    """Only the padding along the `summed` axis reaches a result, so only that is zeroed."""
    if tuple(x.shape) == sizes:
        return x
    room = build.allocate(Shape(sizes, x.dtype, transposed=x.dim() == 2 and is_transposed(x)))
    build.call(Tensor.copy_, _corner(room, x), x)
    if summed is not None:
        build.zero([room.narrow(summed, x.shape[summed], sizes[summed] - x.shape[summed])])
    return room


def add_multiplication(build: Builder, a: View, b: View, out: View, addend: View | None = None) -> None:
    """`out = a @ b + addend`, which is a bias or a matrix."""
    m, k, n = _padded_sizes(a, b, out)
    room = out if tuple(out.shape) == (m, n) else build.scratch((m, n), out.dtype)
    operands = _padded(build, a, (m, k), summed=1), _padded(build, b, (k, n), summed=0), room
    if addend is None:
        build.call(multiply, *operands)
    else:
        build.call(_multiply_and_add, *operands, _padded(build, addend, (m, n)[-addend.dim() :]))
    if room is not out:
        build.call(Tensor.copy_, out, _corner(room, out))
