"""Measuring GPU time, host time and memory."""

import statistics
import time
from collections.abc import Callable

import torch

Step = Callable[[], object]

_SPIN_CYCLES = 4_000_000  # about 2 ms: long enough for the host to queue a whole training step


def side_by_side(steps: dict[str, Step], runs: int = 30) -> dict[str, float]:
    """Each step's median µs, by CUDA events. A spin kernel before each run keeps the host ahead of the GPU.

    The steps take turns, in a rotating order: a GPU's clock depends on what it has just done.
    """
    for step in [*steps.values()] * 3:
        step()
    names = [*steps]
    events = {name: [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(runs)] for name in names}
    for run in range(runs):
        for name in names[run % len(names) :] + names[: run % len(names)]:
            torch.cuda._sleep(_SPIN_CYCLES)
            events[name][run][0].record()
            steps[name]()
            events[name][run][1].record()
    torch.cuda.synchronize()
    return {name: 1e3 * statistics.median(start.elapsed_time(end) for start, end in events[name]) for name in names}


def gpu_microseconds(step: Step, runs: int = 30) -> float:
    return side_by_side({"": step}, runs)[""]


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
