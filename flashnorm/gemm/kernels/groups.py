"""An epilogue's tables with a row for each group of rows: an adaptive norm's parameters, and a residual's gate."""

import cutlass
from cutlass import Int32, Int64, cute

from flashnorm.device import ptx
from flashnorm.device.fragments import Fragment, elementwise
from flashnorm.device.tiles import WARP_ROWS
from flashnorm.device.vectors import address_of
from flashnorm.gemm.kernels import strips
from flashnorm.gemm.kernels.strips import SUBTILE_COLUMNS, GlobalStrip, Packed, Position, values_of


def _group_of(row: Int32, rows_each: Int32) -> Int32:
    return Int32(cutlass.Uint32(row) // cutlass.Uint32(rows_each))


class StripGroups:
    """Those of a lane's rows. A table is small, so it is read from the cache whenever it is needed, and never held."""

    def __init__(self, position: Position, rows_each: Int32) -> None:
        self.position, self.groups = position, [_group_of(row, rows_each) for row in strips.own_rows(position.row)]

    def read(self, table: cute.Tensor, j: int, zero: Int32) -> Fragment:
        """See `strips.unpack` for `zero`."""
        rows = GlobalStrip(table, self.position, [group + zero for group in self.groups])
        return values_of(rows.read(j), table.element_type)


class GatedSum:
    """`gate * product + residual` in fp32. It also keeps the product, for the gate's gradient."""

    def __init__(self, gate: tuple[cute.Tensor, Int32, cute.Tensor], position: Position, dtype: ptx.DType) -> None:
        self.table, rows_each, kept = gate
        self.groups, self.kept, self.dtype = StripGroups(position, rows_each), GlobalStrip(kept, position), dtype

    def __call__(self, j: int, product: Packed, residual: Fragment) -> Fragment:
        self.kept.write(j, product)
        return elementwise(ptx.fma, self.groups.read(self.table, j, Int32(0)), values_of(product, self.dtype), residual)


class GroupSums:
    """A strip's part of a table's gradient. A group has at least a strip's rows, so the strip meets one or two.

    `partials` is fp32 [group, strip within the group, channel].
    """

    def __init__(self, partials: cute.Tensor, position: Position, rows_each: Int32) -> None:
        group, self.columns = _group_of(position.row, rows_each), position.columns
        end, column = (group + 1) * rows_each, strips.summed_column(position.columns)
        self.in_first = [row < end for row in strips.own_rows(position.row)]
        number = ptx.divide(position.row, WARP_ROWS)[0] - ptx.divide(group * rows_each, WARP_ROWS)[0]
        self.destinations = [
            (address_of(partials, group, number, column), group < partials.shape[0]),
            (
                address_of(partials, group + 1, 0, column),
                (group + 1 < partials.shape[0]) & (end < position.row + WARP_ROWS),
            ),
        ]

    def __call__(self, j: int, fragment: Fragment) -> None:
        rows = list(zip(self.in_first, fragment, strict=True))
        first = [[ptx.select(is_first, x, 0.0) for x in row] for is_first, row in rows]
        second = [[ptx.select(is_first, 0.0, x) for x in row] for is_first, row in rows]
        for terms, (start, exists) in zip((first, second), self.destinations, strict=True):
            address = start + Int64(4 * SUBTILE_COLUMNS * j)
            ptx.store("global", address, strips.column_sums(terms), exists & self.columns.has(j))


class TokenTerms:
    """In place of `GroupSums`, where each row is a group."""

    def __init__(self, gradient: cute.Tensor, position: Position) -> None:
        self.gradient = GlobalStrip(gradient, position)

    def __call__(self, j: int, fragment: Fragment) -> None:
        self.gradient.write_sum(j, fragment, None)
