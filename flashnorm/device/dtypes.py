"""The DSL's names for torch's dtypes, and stand-in tensors to compile against."""

import math

import cutlass
import torch
from cutlass import cute
from quack.compile_utils import make_fake_tensor

DSL_DTYPES = {
    torch.bfloat16: cutlass.BFloat16,
    torch.float16: cutlass.Float16,
    torch.float32: cutlass.Float32,
    torch.int8: cutlass.Int8,
    torch.int32: cutlass.Int32,
}


def stand_in(dtype: torch.dtype | None, rank: int) -> cute.Tensor | None:
    """Any sizes, and a last stride of 1."""
    return None if dtype is None else make_fake_tensor(DSL_DTYPES[dtype], [cute.sym_int() for _ in range(rank)])


def stand_in_matrix(dtype: torch.dtype) -> cute.Tensor:
    """Rows of any length that start on 16-byte boundaries."""
    return make_fake_tensor(DSL_DTYPES[dtype], (cute.sym_int(), cute.sym_int()), divisibility=16 // dtype.itemsize)


def stand_in_rows(dtype: torch.dtype, rank: int, channels: int) -> cute.Tensor:
    """Rows of `channels` values that start on 16-byte boundaries, or on what contiguous rows would."""
    shape = (*(cute.sym_int() for _ in range(rank - 1)), channels)
    return make_fake_tensor(DSL_DTYPES[dtype], shape, divisibility=math.gcd(channels, 16 // dtype.itemsize))
