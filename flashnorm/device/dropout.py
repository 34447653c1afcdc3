"""Dropout's mask for a warp's 16 rows, in the MMA's register layout. `philox.py` defines it."""

from cutlass import Int32, Int64

from flashnorm.device import ptx
from flashnorm.device.fragments import Fragment
from flashnorm.device.philox import Dropout, kept_word
from flashnorm.device.tiles import lane_index

_FRAGMENTS_AT_ONCE = 4  # of eight words each, one for every lane


def drawn_word(dropout: Dropout, place: tuple[Int32, Int32, Int32, Int32]) -> Int32:
    seed = ptx.load("global.nc", Int64(dropout.seed.iterator.toint()), Int32, 2)
    return kept_word(seed, dropout.digits, place, ptx.multiply_wide)


class WarpMask:
    """For so many fragments from `first_row` and `first_column` on, which are multiples of 16. If `transposed`, the
    warp's rows are the mask's columns. It takes a register for four fragments."""

    def __init__(
        self,
        dropout: Dropout,
        sample: Int32,
        head: Int32,
        first_row: Int32,
        first_column: Int32,
        fragments: int,
        *,
        transposed: bool = False,
    ) -> None:
        lane, self.transposed, self.words = ptx.opaque(lane_index()), transposed, []
        for first in range(0, fragments, _FRAGMENTS_AT_ONCE):
            blocks = first_row >> 4, (first_column >> 4) + (lane >> 3) + first
            down, across = blocks[::-1] if transposed else blocks
            place = sample, head, 4 * down + ((lane >> 1) & 3), 2 * across + (lane & 1)
            self.words.append(drawn_word(dropout, place))

    def select(self, j: int, kept: Fragment, dropped: Fragment) -> Fragment:
        """For a fragment. The whole warp asks together."""
        row, pair = lane_index() >> 2, lane_index() & 3
        if self.transposed:
            source, shift = 2 * pair + (row >> 2), 8 * (row & 2) + 4 * (row & 1)
            places = {8 * (i & 1) + (i & 2) + half: (half, i) for half in (0, 1) for i in range(4)}
        else:
            source, shift = (row & 6) + (pair >> 1), 16 * (pair & 1) + 8 * (row & 1)
            places = {4 * (i & 1) + 2 * half + (i >> 1): (half, i) for half in (0, 1) for i in range(4)}
        index, fragment = divmod(j, _FRAGMENTS_AT_ONCE)
        word, result = ptx.from_lane(self.words[index], source + 8 * fragment) >> shift, [[*x] for x in kept]
        for bit, (half, i) in sorted(places.items()):  # in this order, ptxas tests several bits in one instruction
            result[half][i] = ptx.select((word >> bit) & 1 != 0, kept[half][i], dropped[half][i])
        return result

    def apply(self, j: int, fragment: Fragment) -> Fragment:
        """Zeroes what is dropped, and scales nothing."""
        return self.select(j, fragment, [[0.0] * 4] * 2)
