"""The CTA's sixteen named barriers, and the cluster's one."""

from tests.emulator.errors import Fault
from tests.emulator.instructions.registry import decodes
from tests.emulator.values import reader, uniform
from tests.emulator.warp import PAUSE, Wait


class _Meeting:
    """One use of a named barrier. With no count of threads, it is for every warp that has not exited."""

    def __init__(self, cta, threads):
        self.cta, self.threads, self.arrived, self.waited_at = cta, threads, [], None

    def over(self):
        return len(self.arrived) >= (self.cta.running_warps if self.threads is None else self.threads // 32)


@decodes("bar.sync", "bar.arrive", "barrier.sync", "barrier.arrive")
def _named_barrier(instruction, opcode):
    instruction.ignore("aligned")
    reads = [reader(x, "u32") for x in instruction.operands]

    def step(warp, lanes):
        warp.require_converged(lanes)
        name, threads = (*(uniform(read(warp.registers)[lanes], "the barrier") for read in reads), None)[:2]
        if name > 15 or (threads is not None and (threads % 32 or not threads)):
            raise Fault(f"there is no barrier {name} for {threads} threads")
        meeting = warp.cta.named_barriers.get(name)
        if meeting is None or meeting.over():
            meeting = warp.cta.named_barriers[name] = _Meeting(warp.cta, threads)
        if meeting.threads != threads and {meeting.threads, threads} != {None, 32 * len(warp.cta.warps)}:
            raise Fault(f"barrier {name} is in use for {meeting.threads} threads, not {threads}")
        meeting.arrived.append(warp.index)
        if opcode.endswith("arrive"):
            return PAUSE
        # The hardware allows it, and flash-attn's kernels for Blackwell do it.
        if instruction.is_for_hopper and meeting.waited_at not in (None, instruction):
            raise Fault(f"warps wait for barrier {name} in two places, which synccheck rejects")
        meeting.waited_at = instruction
        return Wait(
            lambda: (
                f"barrier {name}, for {threads or 'all'} threads, which warps {sorted(meeting.arrived)} have reached"
            ),
            meeting.over,
        )

    return step


class _ClusterBarrier:
    arrivals = waits = 0


@decodes("barrier.cluster.arrive", "barrier.cluster.wait")
def _cluster_barrier(instruction, opcode):
    instruction.ignore("aligned", "relaxed", "release", "acquire")
    arriving = opcode.endswith("arrive")

    def step(warp, lanes):
        warp.require_converged(lanes)
        own = warp.state(_ClusterBarrier)
        if (own.arrivals == own.waits) != arriving:
            raise Fault("arrivals at the cluster's barrier and waits for it must alternate")
        if arriving:
            own.arrivals += 1
            return PAUSE
        own.waits += 1
        missing = list(warp.cluster.warps)

        def over():
            while missing and (missing[-1].wait is None or missing[-1].state(_ClusterBarrier).arrivals >= own.waits):
                missing.pop()
            return not missing

        return Wait(lambda: f"the cluster's barrier, which {missing[-1]} has not reached", over)

    return step
