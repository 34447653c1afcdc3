"""Programmatic dependent launch: a kernel starts while the one before it still runs.

Until it has waited, such a kernel may load only *settled* memory, which its plan knows that kernel not to write.
Anything else it can prefetch to L2, which is coherent.
"""

from contextvars import ContextVar

from cutlass import Boolean, Int32, Int64

from flashnorm.device import ptx
from flashnorm.device.control import for_each

PREFETCHED_BYTES = 64  # by one instruction of a thread
WHOLE_CARVEOUT = 100  # percent for shared memory. Two kernels share an SM only under the same.

IS_SUPPORTED = ContextVar("by the GPU that is compiled for", default=False)


def wait_for_previous_kernel() -> None:
    """Only then may the next start, so for that one all earlier kernels have ended. Every thread must call this."""
    ptx.asm("griddepcontrol.wait; griddepcontrol.launch_dependents;", [])


def wait_at_start() -> None:
    """For a short kernel, launched with `use_pdl=IS_SUPPORTED.get()`. That hides most of the gap before it."""
    if IS_SUPPORTED.get():
        wait_for_previous_kernel()
        ptx.stop_reordering()  # ptxas may move a load that it takes for a constant


def peek(address: Int64, wanted: Boolean | bool = True) -> Int32:
    """A word from L2, which leaves no stale copy in L1."""
    return ptx.asm("mov.b32 $0, 0; @$2 ld.global.cg.b32 $0, [$1];", [Int32], address, Boolean(wanted))[0]


def prefetch(start: Int64, size: Int32 | int, thread: Int32, threads: int) -> None:
    """So many bytes, to L2."""
    step = PREFETCHED_BYTES
    for_each(thread * step, Int32(size), threads * step, lambda at: ptx.prefetch_to_l2(start + at, Boolean(True)))
