"""The rows' statistics between a forward and its backward: fp32 [1 or 2, rows], rstd and any mean."""

from cutlass import Boolean, Int32, Int64, cute

from flashnorm.device import ptx
from flashnorm.device.norm import RowStatistics


def _address(saved: cute.Tensor, index: int, row: Int32) -> Int64:
    return Int64(saved.iterator.toint()) + 4 * (index * Int64(saved.stride[0]) + Int64(row))


def save(saved: cute.Tensor, rows: list[Int32], statistics: RowStatistics, wanted: Boolean) -> None:
    """A tensor with no rows turns saving off."""
    for index, values in enumerate((statistics.rstd, statistics.mean)):
        for row, value in zip(rows, values or (), strict=False):
            ptx.store("global", _address(saved, index, row), [value], wanted & (row < saved.shape[1]))


def load(saved: cute.Tensor, rows: list[Int32], *, centred: bool) -> RowStatistics:
    """Rows that do not exist get 0."""
    rstd, mean = (
        [ptx.load_or(0.0, _address(saved, index, row), row < saved.shape[1])[0] for row in rows] if wanted else []
        for index, wanted in enumerate((True, centred))
    )
    return RowStatistics(mean or None, rstd)
