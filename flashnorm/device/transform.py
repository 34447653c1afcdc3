"""A norm and a rotation, in either order, on a warp's 16 rows. Either may be missing."""

from collections.abc import Callable, Iterable

from cutlass import Int32

from flashnorm.device import ptx
from flashnorm.device.fragments import Fragment, Source
from flashnorm.device.norm import ColumnSums, RowNorm, RowStatistics
from flashnorm.device.rope import TileRotation
from flashnorm.device.tiles import Numbered, WarpRows, thread_rows


def in_order(fragments: Numbered) -> list[Fragment]:
    return [fragment for _, fragment in sorted(fragments, key=lambda entry: entry[0])]


class Transform:
    def __init__(self, norm: RowNorm | None, rotation: TileRotation | None, rows: WarpRows) -> None:
        self.norm, self.rows = norm, rows
        self.early = rotation if rotation is not None and rotation.before_norm else None
        self.late = rotation if self.early is None else None
        self.changes_anything = norm is not None or rotation is not None

    def rotate_early(self, held_back: int = 1) -> None:
        """Leaves the norm's input in the rows."""
        if self.early is not None:
            self.rows.write_numbered(self.early.rotate(self.rows.fragment, self.rows.fragments), held_back)

    def result(self, x: Source, statistics: RowStatistics | None) -> Numbered:
        """From the norm's input."""

        def normalised(j: int) -> Fragment:
            return x(j) if self.norm is None or statistics is None else self.norm.apply(j, x(j), statistics)

        if self.late is not None:
            return self.late.rotate(normalised, self.rows.fragments)
        return ((j, normalised(j)) for j in range(self.rows.fragments))

    def apply_in_place(self, *, cache: bool, read_ahead: int = 2, held_back: int = 1) -> None:
        """Each option spends registers: on the rows between walks, on fragments being read, and on results."""
        if self.changes_anything:
            self.rotate_early(held_back)
            x = self.rows.cached() if cache else self.rows.fragment
            statistics = (
                None if self.norm is None else self.norm.statistics(x, read_ahead=None if cache else read_ahead)
            )
            self.rows.write_numbered(self.result(x, statistics), held_back)

    def backward(
        self, gradient: list[Fragment], through_norm: Callable[[Source], Iterable[Fragment]]
    ) -> Iterable[Fragment]:
        """The rows hold the raw input if there is a norm, and are used up. `through_norm` finds its input in them."""
        if self.late is not None:
            gradient = in_order(self.late.rotate(gradient.__getitem__, len(gradient), backward=True))
        if self.norm is None:
            return gradient
        self.rotate_early()
        fragments = through_norm(gradient.__getitem__)
        if self.early is None:
            return fragments
        return in_order(self.early.rotate(list(fragments).__getitem__, len(gradient), backward=True))

    def backward_from_input(
        self,
        gradient: list[Fragment],
        count: Int32,
        weight_sums: ColumnSums | None,
        bias_sums: ColumnSums | None,
        *,
        cache: bool,
    ) -> Iterable[Fragment]:
        """The same with no saved statistics. Rows from `count` on must hold zeros, and have a gradient of zeros."""

        def through_norm(upstream: Source) -> Iterable[Fragment]:
            assert self.norm is not None
            x = self.rows.cached() if cache else self.rows.fragment
            mean, rstd, _ = self.norm.statistics(x, read_ahead=4)
            # A padding row's rstd is infinite if eps is 0.
            rstd = [ptx.select(row < count, r, 0.0) for row, r in zip(thread_rows(), rstd, strict=True)]
            return self.norm.backward(
                x, upstream, RowStatistics(mean, rstd), weight_sums=weight_sums, bias_sums=bias_sums
            )

        return self.backward(gradient, through_norm)
