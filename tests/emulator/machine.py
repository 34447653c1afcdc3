"""A launch: its clusters and CTAs, and the seeded order in which warps and asynchronous work make progress."""

import itertools
import math
import random
from collections import deque
from typing import NamedTuple

import numpy as np

from tests.emulator.errors import Deadlock, EmulatorError, Fault
from tests.emulator.instructions.tensor_memory import TensorMemory
from tests.emulator.memory import RANK_SHIFT, SHARED_START, Global, Parameters, Shared
from tests.emulator.parser import DYNAMIC_SHARED
from tests.emulator.values import LANE
from tests.emulator.warp import Warp

MOST_SHARED_BYTES = 227 * 1024
_MOST_THREADS, _MOST_CTAS_ALONG_Y_OR_Z = 1024, 65535
_TICK_NANOSECONDS, _MOST_IDLE_TICKS = 6_000_000, 1000


class Launch(NamedTuple):
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    cluster: tuple[int, int, int]
    shared_bytes: int
    parameters: bytes


class Settings(NamedTuple):
    seed: int = 0
    sms: int = 8  # so many CTAs run at once
    patience: int = 5_000_000  # instructions of one warp
    held: int = 0  # SMs that another kernel holds throughout
    any_order: bool = False  # whether the clusters start in a seeded order, and not by their numbers
    haste: float = 0.0  # the chance, at each turn, that the clock ticks although some warp can run


def _points(sizes):
    """With x changing fastest."""
    return [point[::-1] for point in itertools.product(*map(range, sizes[::-1]))]


def _named(**triples):
    return {f"%{name}.{axis}": x for name, triple in triples.items() for axis, x in zip("xyz", triple, strict=True)}


class Operation:
    """Asynchronous work. It completes after the operation `after`, if there is one."""

    def __init__(self, action, after, origin):
        self.action, self.after, self.origin, self.done = action, after, origin, False

    def complete(self):
        try:
            self.action()
        except EmulatorError as error:
            raise type(error)(f"{error}\n  in work started by {self.origin}") from None
        self.done, self.after, self.action = True, None, None


class Cta:
    def __init__(self, cluster, rank, index, special):
        launch = cluster.gpu.launch
        self.cluster, self.rank, self.index = cluster, rank, index
        self.shared_start = rank << RANK_SHIFT | SHARED_START
        self.shared_end = self.shared_start + launch.shared_bytes
        self.shared, self.tensor_memory = cluster.shared.window_of(self), TensorMemory()
        self.named_barriers = {}
        special = special | _named(ctaid=index) | {"%cluster_ctarank": rank, DYNAMIC_SHARED: self.shared_start}
        threads = math.prod(launch.block)
        self.warps = []
        for first in range(0, threads, 32):
            thread = np.unravel_index(np.minimum(first + LANE, threads - 1), launch.block, order="F")
            self.warps.append(Warp(self, first // 32, special | _named(tid=thread), threads - first))
        self.running_warps = len(self.warps)

    def __str__(self):
        return f"CTA {self.index}"


class Cluster:
    def __init__(self, gpu, index):
        launch, self.gpu = gpu.launch, gpu
        size = math.prod(launch.cluster)
        self.ctas, self.mbarriers = {}, {}
        self.shared = Shared.allocate(self.ctas, size, launch.shared_bytes)
        special = _named(ntid=launch.block, nctaid=launch.grid, cluster_nctaid=launch.cluster)
        special |= _named(clusterid=index, nclusterid=gpu.clusters) | {"%laneid": LANE, "%cluster_nctarank": size}
        for rank, place in enumerate(_points(launch.cluster)):
            block = tuple(i * n + p for i, n, p in zip(index, launch.cluster, place, strict=True))
            self.ctas[rank] = Cta(self, rank, block, special | _named(cluster_ctaid=place))
        self.warps = [warp for cta in self.ctas.values() for warp in cta.warps]


def _check_limits(launch, bounds):
    """Refuses what the driver would."""
    if any(blocks % size or not blocks for blocks, size in zip(launch.grid, launch.cluster, strict=True)):
        raise Fault(f"a grid of {launch.grid} does not divide into clusters of {launch.cluster}")
    if max(launch.grid[1:]) > _MOST_CTAS_ALONG_Y_OR_Z:
        raise Fault(f"a grid of {launch.grid} is too large")
    most_threads = math.prod(bounds.get("maxntid", [_MOST_THREADS]))
    if not 0 < math.prod(launch.block) <= most_threads or launch.block != bounds.get("reqntid", launch.block):
        raise Fault(f"a CTA of {launch.block} threads is outside the kernel's bounds")
    if launch.shared_bytes > MOST_SHARED_BYTES:
        raise Fault(f"{launch.shared_bytes} bytes of shared memory do not fit")


class Gpu:
    """Runs one launch.

    The warps stand in a seeded order of priority, and the first that can run does. So some run far ahead while
    others starve, which is what brings out a missing wait.
    """

    def __init__(self, program, launch, extents, settings):
        _check_limits(launch, program.bounds)
        self.program, self.launch, self.patience = program, launch, settings.patience
        self.parameters, self.memory = Parameters(launch.parameters), Global(extents)
        self.clusters = tuple(blocks // size for blocks, size in zip(launch.grid, launch.cluster, strict=True))
        self._room = max((settings.sms - settings.held) // math.prod(launch.cluster), 1)
        self._random = random.Random(settings.seed)
        self.unstarted = deque((self.shuffled if settings.any_order else list)(_points(self.clusters)))
        self.nanoseconds, self.has_sleepers, self._haste, self._idle_ticks = 0, False, settings.haste, 0
        # The chances, at each turn, that asynchronous work completes before it must, and that a warp changes place.
        self._eagerness, self._churn = (0.0, 0.02, 0.3)[settings.seed % 3], (0.02, 0.3)[settings.seed % 2]
        self._warps, self._pending = [], []

    def shuffled(self, items):
        return self._random.sample(items, len(items))

    def later(self, action, after, origin):
        self._pending.append(Operation(action, after, origin))
        return self._pending[-1]

    def run(self):
        with np.errstate(all="ignore"):
            while self._warps or self._pending or self.unstarted:
                while self._room and self.unstarted:
                    self._room -= 1
                    for warp in Cluster(self, self.unstarted.popleft()).warps:
                        self._place(warp)
                warp = next((warp for warp in self._warps if warp.wait.over()), None)
                if self._pending and (warp is None or self._random.random() < self._eagerness):
                    self._complete_something()
                elif warp is None and not (self.has_sleepers and self._idle_ticks < _MOST_IDLE_TICKS):
                    raise Deadlock(self._who_waits())
                elif warp is None or (self.has_sleepers and self._random.random() < self._haste):
                    self._idle_ticks += warp is None
                    self.nanoseconds, self.has_sleepers = self.nanoseconds + _TICK_NANOSECONDS, False
                else:
                    self._give_turn(warp)

    def _place(self, warp):
        self._warps.insert(self._random.randint(0, len(self._warps)), warp)

    def _complete_something(self):
        operation = self._random.choice(self._pending)
        while operation.after is not None and not operation.after.done:
            operation = operation.after
        self._pending.remove(operation)
        operation.complete()

    def _give_turn(self, warp):
        warp.run()
        if warp.wait is None:
            self._warps.remove(warp)
            warp.cta.running_warps -= 1
            if warp.cta.running_warps == 0:
                warp.cta.tensor_memory.require_freed(warp.cta)
                self._room += not any(cta.running_warps for cta in warp.cluster.ctas.values())
        elif self._random.random() < self._churn:
            self._warps.remove(warp)
            self._place(warp)

    def _who_waits(self):
        groups = {}
        for warp in sorted(self._warps, key=lambda warp: (warp.cta.index[::-1], warp.index)):
            groups.setdefault((str(warp.cta), warp.wait.reason(), str(warp.instruction)), []).append(warp.index)
        lines = [f"{cta}, warps {warps}: {reason}\n    {where}" for (cta, reason, where), warps in groups.items()]
        return "\n  ".join(["every warp is waiting", *lines])
