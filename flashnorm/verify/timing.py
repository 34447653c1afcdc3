"""Measuring GPU time, host time and memory, for `compare` and the benchmarks."""

import gc
import math
import statistics
import time
import timeit
from collections.abc import Callable

import torch

from flashnorm.torch_private import spin_on_gpu

Step = Callable[[], object]

_SPIN_CYCLES = 4_000_000  # about 2 ms
_SECONDS_FOR_A_SPIN, _MOST_SPINS = 0.001, 5  # of the host's time to queue a step, which varies
_SETTLING_STEPS = 3


def _rotated(names: list[str], turn: int) -> list[str]:
    return names[turn % len(names) :] + names[: turn % len(names)]


def side_by_side(steps: dict[str, Step], runs: int = 30, spins: int = 1) -> dict[str, float]:
    """Each step's median µs, by CUDA events. A spin kernel before each run keeps the host ahead of the GPU.

    The steps take turns, in a rotating order: a GPU's clock depends on what it has just done.
    """
    host_seconds = max([min(timeit.repeat(step, number=1, repeat=3)) for step in steps.values()])
    names, spins = [*steps], max(spins, min(math.ceil(host_seconds / _SECONDS_FOR_A_SPIN), _MOST_SPINS))
    events = {name: [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(runs)] for name in names}
    for run in range(runs):
        for name in _rotated(names, run):
            spin_on_gpu(spins * _SPIN_CYCLES)
            events[name][run][0].record()
            steps[name]()
            events[name][run][1].record()
    torch.cuda.current_stream().synchronize()
    return {name: 1e3 * statistics.median(start.elapsed_time(end) for start, end in events[name]) for name in names}


def gpu_microseconds(step: Step, runs: int = 30) -> float:
    return side_by_side({"": step}, runs)[""]


def _in_turns(
    steps: dict[str, Step],
    rounds: int,
    seconds: Callable[[Step], float],
    average: Callable[[list[float]], float] = statistics.median,
) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in steps}
    for step in [*steps.values()] * 3:
        step()
    for number in range(rounds):
        for name in _rotated([*steps], number):
            torch.cuda.synchronize()
            times[name].append(seconds(steps[name]))
    return {name: 1e6 * average(values) for name, values in times.items()}


def host_microseconds(steps: dict[str, Step], calls: int = 40, rounds: int = 25) -> dict[str, float]:
    """What one warm call costs the host. The calls are too few to fill the launch queue and wait for the GPU."""
    return _in_turns(
        steps, rounds, lambda step: timeit.timeit(step, "gc.enable()", number=calls, globals={"gc": gc}) / calls
    )


def wall_microseconds(steps: dict[str, Step], rounds: int = 9) -> dict[str, float]:
    """From an idle GPU until the GPU is idle again. A timed step follows one of its own kind, as in training: the clock
    that a GPU at its power limit allows itself depends on the step before."""

    def seconds(step: Step) -> float:
        step()
        torch.cuda.synchronize()
        start = time.perf_counter()
        step()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    return _in_turns(steps, rounds, seconds)


def sustained_microseconds(steps: dict[str, Step], rounds: int = 10, timed: int = 6) -> dict[str, float]:
    """Each step's mean µs when it runs back to back, for one that holds the GPU at its power limit. The clock follows
    the power some tens of ms late, so in `side_by_side` such a step would pay for what its neighbour drew."""

    def seconds(step: Step) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for number in range(-_SETTLING_STEPS, timed):
            if number == 0:
                start.record()
            step()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / timed

    return _in_turns(steps, rounds, seconds, statistics.mean)


def cpu_microseconds(steps: dict[str, Step]) -> dict[str, float]:
    """The best of three, for a call that takes no GPU."""
    return {name: 1e6 * min(timeit.repeat(step, number=1, repeat=3)) for name, step in steps.items()}


def microseconds_by_kernel(step: Step) -> dict[str, float]:
    """Their sum is what the step would take with an ideal host."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    return {event.key: event.self_device_time_total for event in profile.key_averages()}


def peak_bytes(step: Step) -> int:
    """Beyond what is allocated already, which is the inputs."""
    # What goes during the step would hide its memory: garbage, and the last backward's gradients, which autograd's
    # thread may hold until its next task.
    (leaf := torch.zeros((), device="cuda", requires_grad=True)).backward(leaf.detach())
    gc.collect()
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
