"""The window and the bias, for rows that are pairs of a query and a head."""

import math

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from flashnorm.attention.kernels.decoding.tokens import Row
from flashnorm.attention.kernels.scores import Visibility
from flashnorm.device import ptx
from flashnorm.device.fragments import Fragment, elementwise
from flashnorm.device.tiles import FRAGMENT_COLUMNS, lane_index
from flashnorm.device.vectors import Vector, address_of


class PackedVisibility(Visibility):
    """`steps` says how many keys after the strip's first row each of the lane's rows stands."""

    steps: list[Int32]

    def row_steps(self) -> list[Int32]:
        return self.steps


def _entry(address: Int64, dtype: ptx.DType, wanted: Boolean) -> Float32:
    if dtype is cutlass.Int8:
        return ptx.select(ptx.load_byte_or_zero(address, wanted) != 0, 0.0, -math.inf)
    return Vector.load(address, dtype, 1, wanted).values()[0]


class Bias:
    """For a lane's scores, straight from the caller's [B, H, Sq, Sk]. It starts to load at once."""

    def __init__(self, bias: cute.Tensor | None, batch: Int32, rows: list[Row], first: Int32, columns: int) -> None:
        def entry(row: Row, column: int) -> Float32:
            assert bias is not None
            key = first + column + 2 * (lane_index() & 3)
            address = address_of(bias, batch, row.head, row.token, key)
            return _entry(address, bias.element_type, row.exists & (key < bias.shape[3]))

        starts = () if bias is None else range(0, columns, FRAGMENT_COLUMNS)
        self.fragments = [[[entry(row, start + i) for i in (0, 1, 8, 9)] for row in rows] for start in starts]

    def biased(self, j: int, fragment: Fragment, factor: Float32) -> Fragment:
        return elementwise(lambda s, bias: ptx.fma(s, factor, bias), fragment, self.fragments[j])

    def dropped(self, j: int, fragment: Fragment) -> Fragment:
        return fragment
