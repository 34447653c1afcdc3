"""Programmatic dependent launch: a kernel starts while the one before it still runs.

Until it has waited, such a kernel only prefetches to L2, which is coherent. So it cannot take in a stale value,
whichever kernel came before it.
"""

from cutlass import Boolean, Int32, Int64

from flashnorm.device import ptx

PREFETCHED_BYTES = 64  # by one instruction of a thread


def wait_for_previous_kernel() -> None:
    """Then the next may start, so that at most two overlap. Every thread must call this."""
    ptx.asm("griddepcontrol.wait; griddepcontrol.launch_dependents;", [])


def peek(address: Int64, wanted: Boolean | bool = True) -> Int32:
    """A word from L2, which leaves no copy in L1. Before the wait it may be stale, and can only guide a prefetch."""
    return ptx.asm("mov.b32 $0, 0; @$2 ld.global.cg.b32 $0, [$1];", [Int32], address, Boolean(wanted))[0]
