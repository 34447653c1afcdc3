"""Hopper's WGMMA on 64 rows."""

from cutlass import AddressSpace, Boolean, cute
from cutlass.cute.nvgpu import warpgroup
from quack import sm90_utils


def _transposed(matrix: cute.Tensor) -> cute.Tensor:
    return cute.make_tensor(matrix.iterator, cute.select(matrix.layout, [1, 0]))


def start(
    result: cute.Tensor,
    a: cute.Tensor,
    b: cute.Tensor,
    *,
    accumulate: bool | Boolean,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> None:
    """Starts `result (+)= a @ b` as one group. `b` is in shared memory, and `a` there or in registers."""
    in_registers = a.memspace == AddressSpace.rmem
    mma = sm90_utils.make_tiled_mma(
        b.element_type,
        "MN" if transpose_a else "K",
        "K" if transpose_b else "MN",
        2 * cute.size(result),
        source="RS" if in_registers else "SS",
    ).get_slice(0)
    if not in_registers:
        a = mma.make_fragment_A(mma.partition_A(_transposed(a) if transpose_a else a))
    b = mma.make_fragment_B(mma.partition_B(b if transpose_b else _transposed(b)))
    overwrite = not accumulate if isinstance(accumulate, bool) else accumulate == Boolean(False)
    sm90_utils.gemm(mma, result, a, b, overwrite, wg_wait=-1)


def wait(still_running: int = 0) -> None:
    """Waits for all groups but the newest `still_running`."""
    warpgroup.wait_group(still_running)
