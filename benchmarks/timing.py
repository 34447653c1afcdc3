"""Measuring GPU time, host time and memory."""

import statistics
import time
from collections.abc import Callable

import torch

Step = Callable[[], object]

_SPIN_CYCLES = 4_000_000  # about 2 ms: long enough for the host to queue a whole training step


def gpu_microseconds(step: Step, runs: int = 30) -> float:
    """The median, by CUDA events. A spin kernel before each run keeps the host ahead of the GPU."""
    for _ in range(3):
        step()
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(runs)]
    for start, end in events:
        torch.cuda._sleep(_SPIN_CYCLES)
        start.record()
        step()
        end.record()
    torch.cuda.synchronize()
    return 1e3 * statistics.median(start.elapsed_time(end) for start, end in events)


def host_microseconds(step: Step, calls: int = 100, rounds: int = 9) -> float:
    """What one warm call costs the host, on inputs small enough that it never waits for the GPU."""
    times = []
    for _ in range(rounds):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            step()
        times.append((time.perf_counter() - start) / calls)
    return 1e6 * statistics.median(times)


def peak_bytes(step: Step) -> int:
    """Beyond what is allocated already, which is the inputs."""
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


def copy_bytes_per_microsecond() -> float:
    """Bytes read plus bytes written."""
    source = torch.randn(2**28, device="cuda")
    destination = torch.empty_like(source)
    return 2 * source.nbytes / gpu_microseconds(lambda: destination.copy_(source))
