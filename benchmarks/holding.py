"""A kernel that holds some SMs on another stream, as NCCL's do for most of a backward pass."""

import contextlib
from collections.abc import Iterator

import torch
import triton
import triton.language as tl

_PATIENCE_NANOSECONDS = 5 * 10**9


@triton.jit
def _spin(flags, patience: tl.constexpr):
    """`flags` are: whether to stop, how many CTAs have started, and how many gave up."""
    tl.atomic_add(flags + 1, 1)
    now = tl.extra.cuda.globaltimer()
    deadline = now + patience
    while (tl.load(flags, volatile=True) == 0) & (now < deadline):
        now = tl.extra.cuda.globaltimer()
    tl.atomic_add(flags + 2, (now >= deadline).to(tl.int32))


@contextlib.contextmanager
def holding(sms: int) -> Iterator[None]:
    """Until the current stream's work in the block is done. Raises if that work waited for this kernel to end.

    Run the same work once before: CUDA itself waits for every stream to load a kernel.
    """
    flags, side = torch.zeros(3, dtype=torch.int32, device="cuda"), torch.cuda.Stream(priority=-1)
    flags[:1].fill_(0)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        _spin[(sms,)](flags, _PATIENCE_NANOSECONDS, num_warps=16)
    while flags.tolist()[1] < sms:
        pass
    try:
        yield
    finally:
        flags[:1].fill_(1)
        torch.cuda.synchronize()
    if flags.tolist()[2]:
        raise RuntimeError(f"the work waited for a kernel that held {sms} SMs")


@triton.jit
def _spin_by_number(steps, nanoseconds):
    turn = tl.program_id(0) * steps // tl.num_programs(0) + 1
    deadline = tl.extra.cuda.globaltimer() + turn.to(tl.int64) * nanoseconds
    while tl.extra.cuda.globaltimer() < deadline:
        pass


def release_in_steps(steps: int, seconds: float) -> None:
    """Takes every SM, and hands back an equal share each time that `seconds` have passed."""
    sms = torch.cuda.get_device_properties(0).multi_processor_count
    with torch.cuda.stream(torch.cuda.Stream()):
        _spin_by_number[(sms,)](steps, 16 * (1 + int(seconds * 1e9) // 16), num_warps=16)
