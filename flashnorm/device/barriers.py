"""Arrays of mbarriers in shared memory."""

import cutlass
from cutlass import Int32, cute

from flashnorm.device import ptx
from flashnorm.device.control import Invariant, when


class Barriers(Invariant):
    """`count` mbarriers, each of which completes a phase once `warps` warps have arrived.

    One lane can arrive for its warp, but compute-sanitizer then takes the other lanes' accesses for races. So a
    barrier that guards plain loads and stores counts `every_lane`.
    """

    def __init__(self, smem: cutlass.memory.SmemAllocator, count: int, warps: int, *, every_lane: bool = False) -> None:
        self.first = smem.allocate_array(cutlass.Int64, count)
        self.count, self.arrivals, self.every_lane = count, warps * (32 if every_lane else 1), every_lane

    def index(self, use: Int32 | int) -> Int32:
        """The barriers take turns: `use` counts all uses of the array from 0."""
        return Int32(cutlass.Uint32(use) % self.count)

    def at(self, use: Int32 | int) -> cute.Pointer:
        return self.first + self.index(use)

    def _parity(self, use: Int32 | int) -> Int32:
        return Int32(cutlass.Uint32(use) // self.count) & 1

    def wait(self, use: Int32) -> None:
        cute.arch.mbarrier_wait(self.at(use), self._parity(use))

    def wait_for_previous(self, use: Int32) -> None:
        """Waits for the last use of the same barrier, if there was one."""
        cute.arch.mbarrier_wait(self.at(use), self._parity(use) ^ 1)

    def wait_for_all_before(self, use: Int32) -> None:
        """So that no arrival is still on its way when the CTA exits."""
        for later in range(self.count):
            self.wait_for_previous(use + later)

    def arrive(self, use: Int32) -> None:
        """For a whole warp."""
        if self.every_lane:
            cute.arch.mbarrier_arrive(self.at(use))
            return
        cute.arch.sync_warp()
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive(self.at(use))

    def expect(self, use: Int32, size: Int32 | int) -> None:
        """The loading warp's arrival: the phase completes once `size` bytes have landed."""
        announce = cute.arch.mbarrier_expect_tx if self.every_lane else cute.arch.mbarrier_arrive_and_expect_tx
        with cute.arch.elect_one():
            announce(self.at(use), size)
        if self.every_lane:
            self.arrive(use)


class Relay(Barriers):
    """From one warp of a cluster's second CTA to the first CTA. It passes on what that warp has waited for."""

    def __init__(self, smem: cutlass.memory.SmemAllocator, count: int) -> None:
        super().__init__(smem, count, warps=1)

    def arrive(self, use: Int32) -> None:
        ptx.release_shared_to_cluster()
        ptx.arrive_in_peer(Int32(self.at(use).toint()), Int32(0), cute.arch.lane_idx() == 0)

    def wait(self, use: Int32) -> None:
        ptx.wait_for_peers(Int32(self.at(use).toint()), self._parity(use))
        ptx.acquire_shared_from_cluster()


def initialise_barriers(arrays: list[Barriers]) -> None:
    """A barrier over everyone who will use them must follow."""

    def initialise() -> None:
        for array in arrays:
            for index in range(array.count):
                cute.arch.mbarrier_init(array.first + index, array.arrivals)
        cute.arch.mbarrier_init_fence()

    when(cute.arch.thread_idx()[0] == 0, initialise)


def sync_cluster(size: int) -> None:
    """A barrier over all threads of the cluster, which may be one CTA."""
    if size == 1:
        cute.arch.sync_threads()
    else:
        cute.arch.sync_warp()
        cute.arch.cluster_arrive()
        cute.arch.cluster_wait()
