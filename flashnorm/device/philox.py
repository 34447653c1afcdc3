"""Dropout's mask, as a function of a seed and an element's place. This imports without the DSL: the kernels and the
reference run the same code, on 32-bit words of their own kinds.

A word decides 32 elements of a 16 by 16 block, which are four rows and eight columns:

    row    = 8 * row_half    + 2 * row_pair                     + row_parity       row_pair is 0 to 3
    column = 8 * column_half + 4 * column_quad + 2 * column_pair + column_parity    the others are 0 or 1
    bit    = 16 * column_pair + 8 * row_parity + 4 * column_parity + 2 * row_half + column_half

So all that a lane holds of the block in the MMA's layout is in one word, whether or not the block is transposed.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from flashnorm.device.config import Array, Float, Int

Word = Any  # an Int32 of the DSL, or an int32 tensor
WideProduct = Callable[[Word, int], tuple[Word, Word]]  # of unsigned words: the high half, then the low one

ROUNDS, DIGITS = 7, 16
_MULTIPLIERS, _KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)


class Dropout(NamedTuple):
    """As a kernel takes it."""

    seed: Array  # two int32
    digits: Sequence[Int]  # of the chance to keep an element, from the lowest on: -1 for a 1, or 0
    factor: Float  # for what is kept

    @staticmethod
    def of(rate: float, seed: Any) -> "Dropout":
        whole = 2**DIGITS
        kept = 0 if rate == 1 else min(max(round((1 - rate) * whole), 1), whole - 1)
        return Dropout(seed, tuple([-(kept >> i & 1) for i in range(DIGITS)]), whole / kept if kept else 0.0)


def _signed(x: int) -> int:
    return (x + 2**31) % 2**32 - 2**31


def philox_states(counter: Sequence[Word], multiply: WideProduct) -> list[tuple[Word, ...]]:
    """After each round of Philox4x32 (Salmon et al., 2011). The key is 0, so its steps take no registers."""
    states = [tuple(counter)]
    for done in range(ROUNDS):
        a, b, c, d = states[-1]
        (high_a, low_a), (high_c, low_c) = multiply(a, _MULTIPLIERS[0]), multiply(c, _MULTIPLIERS[1])
        first_key, second_key = [_signed(done * step) for step in _KEY_STEPS]
        states.append((high_c ^ b ^ first_key, low_c, high_a ^ d ^ second_key, low_a))
    return states[1:]


def kept_word(
    seed: Sequence[Word], digits: Sequence[Word], place: tuple[Word, Word, Word, Word], multiply: WideProduct
) -> Word:
    """`place` is the sample, the head, `4 * block + row_pair` down the rows, and `2 * block + column_quad` across.

    Each element compares a random number with the chance to be kept, and word i has digit i of all 32 numbers. Two
    results of Philox are the upper eight digits. The lower ones, which decide one element in 256, come from the two
    rounds before.
    """
    sample, head, down, across = place
    runs = [philox_states((across, 2 * down + i, seed[0] + head, seed[1] + sample), multiply) for i in (0, 1)]
    words = [word for states in runs for state in states[-3:-1] for word in state[1::2]]
    words += [word for states in runs for word in states[-1]]
    kept = words[0] & digits[0]
    for word, digit in zip(words[1:], digits[1:], strict=True):
        kept = (word & kept) | (digit & (word | kept))
    return kept
