"""Moves registers between a CTA's warpgroups."""

from collections.abc import Sequence

from cutlass import cute


def set_registers(budgets: Sequence[int], warpgroup: int) -> None:
    """`budgets` has the registers for a thread of each warpgroup. They share out what the CTA starts with."""
    at_start = 65536 // (128 * len(budgets)) // 8 * 8
    assert sum(budgets) <= at_start * len(budgets)
    if budgets[warpgroup] != at_start:
        change = (
            cute.arch.setmaxregister_increase if budgets[warpgroup] > at_start else cute.arch.setmaxregister_decrease
        )
        change(budgets[warpgroup])
