"""The instructions, a file for each family. Importing a file registers it."""

from tests.emulator.instructions import (  # noqa: F401
    access,
    barriers,
    bulk_copies,
    floating,
    hints,
    integer,
    lanes,
    launch_control,
    mbarriers,
    moves,
    tcgen05_mma,
    tensor_memory,
    thread_copies,
    tma,
    warp_mma,
    wgmma,
)
from tests.emulator.instructions.registry import decode

__all__ = ["decode"]
