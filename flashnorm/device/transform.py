"""A norm and a rotation, in either order, on a warp's 16 rows. Either may be missing."""

from collections.abc import Callable, Iterable

from cutlass import Int32

from flashnorm.device import ptx
from flashnorm.device.norm import ColumnSums, RowNorm, Statistics
from flashnorm.device.pieces import Piece, Source
from flashnorm.device.rope import TileRotation
from flashnorm.device.tiles import Numbered, WarpRows, thread_rows


def in_order(pieces: Numbered) -> list[Piece]:
    return [piece for _, piece in sorted(pieces, key=lambda entry: entry[0])]


class Transform:
    def __init__(self, norm: RowNorm | None, rotation: TileRotation | None, rows: WarpRows) -> None:
        self.norm, self.rows = norm, rows
        self.early = rotation if rotation is not None and rotation.before_norm else None
        self.late = rotation if self.early is None else None
        self.changes_anything = norm is not None or rotation is not None

    def turn_early(self, held_back: int = 1) -> None:
        """Leaves the norm's input in the rows."""
        if self.early is not None:
            self.rows.write_numbered(self.early.turn(self.rows.piece, self.rows.pieces), held_back)

    def result(self, x: Source, statistics: Statistics | None) -> Numbered:
        """From the norm's input."""

        def normalised(j: int) -> Piece:
            return x(j) if self.norm is None or statistics is None else self.norm.apply(j, x(j), statistics)

        if self.late is not None:
            return self.late.turn(normalised, self.rows.pieces)
        return ((j, normalised(j)) for j in range(self.rows.pieces))

    def apply_in_place(self, *, cache: bool, read_ahead: int = 2, held_back: int = 1) -> None:
        """Each option spends registers: on the rows between walks, on pieces being read, and on results."""
        if self.changes_anything:
            self.turn_early(held_back)
            x = self.rows.cached() if cache else self.rows.piece
            statistics = (
                None if self.norm is None else self.norm.statistics(x, read_ahead=None if cache else read_ahead)
            )
            self.rows.write_numbered(self.result(x, statistics), held_back)

    def backward(self, gradient: list[Piece], through_norm: Callable[[Source], Iterable[Piece]]) -> Iterable[Piece]:
        """The rows hold the raw input if there is a norm, and are used up. `through_norm` finds its input in them."""
        if self.late is not None:
            gradient = in_order(self.late.turn(gradient.__getitem__, len(gradient), backward=True))
        if self.norm is None:
            return gradient
        self.turn_early()
        pieces = through_norm(gradient.__getitem__)
        if self.early is None:
            return pieces
        return in_order(self.early.turn(list(pieces).__getitem__, len(gradient), backward=True))

    def backward_from_input(
        self,
        gradient: list[Piece],
        count: Int32,
        weight_sums: ColumnSums | None,
        bias_sums: ColumnSums | None,
        *,
        cache: bool,
    ) -> Iterable[Piece]:
        """The same with no saved statistics. Rows from `count` on must hold zeros, and have a gradient of zeros."""

        def through_norm(upstream: Source) -> Iterable[Piece]:
            assert self.norm is not None
            x = self.rows.cached() if cache else self.rows.piece
            mean, rstd, _ = self.norm.statistics(x, read_ahead=4)
            # A padding row's rstd is infinite if eps is 0.
            rstd = [ptx.select(row < count, r, 0.0) for row, r in zip(thread_rows(), rstd, strict=True)]
            return self.norm.backward(x, upstream, Statistics(mean, rstd), weight_sums=weight_sums, bias_sums=bias_sums)

        return self.backward(gradient, through_norm)
