"""Row sums across CTAs: through distributed shared memory within a cluster, and through L2 beyond one.

Each warp deals only with the warp of the same number in the other CTAs. It sends its rows' values to a slot of its
own in each of them. A kernel with no room for that many slots has one for each warp, which the peers read. Two
barriers guard a warp's slots: `arrived` (every peer's values are there) and `consumed` (every peer has read them).
"""

import cutlass
from cutlass import Float32, Int32, Int64, cute

from flashnorm.device import ptx
from flashnorm.device.barriers import Barriers
from flashnorm.device.fragments import quad_total

_QUAD_BYTES = 16  # two values for each of a quad's two rows
WARP_BYTES = 8 * _QUAD_BYTES


def _ranks(lane: Int32, count: int) -> list[Int32]:
    """Lane i of a quad has the parts i, i + 4 and so on. Its last may not exist."""
    return [(lane & 3) + first for first in range(0, count, 4)]


def _total(parts: list[list[Float32]], count: int) -> list[Float32]:
    """The order of the sum is the same in all CTAs."""
    lane_in_quad, spare = Int32(cute.arch.lane_idx()) & 3, count % 4
    last = [ptx.select(lane_in_quad < spare, x, 0.0) for x in parts[-1]] if spare else parts[-1]
    return quad_total([sum(others, x) for x, *others in zip(last, *parts[:-1], strict=True)])


class ClusterExchange:
    """The shared memory for `warps` warps. No CTA may exit before a cluster barrier that follows the last round."""

    def __init__(self, smem: cutlass.memory.SmemAllocator, warps: int, size: int, *, sends: bool = True) -> None:
        self.size, self.sends, self.rank_bytes = size, sends, warps * WARP_BYTES
        self.slots = Int32(smem.allocate(self.rank_bytes * (size if sends else 1), byte_alignment=16).toint())
        self.arrived, self.consumed = Barriers(smem, warps, 1 if sends else size), Barriers(smem, warps, size)


class Round:
    """A warp's exchange number `number`, counted from 0. Every CTA of the cluster must take part in every round."""

    def __init__(self, exchange: ClusterExchange, warp: Int32, number: Int32) -> None:
        self.exchange, self.warp, self.parity = exchange, warp, Int32(number) & 1
        self.count = exchange.size
        self._unacknowledged: tuple[Int32, Int32, cutlass.Boolean] | None = None

    def gather(self, values: list[Float32]) -> list[list[Float32]]:
        """Lane i of a quad gets the values of CTAs i and i + 4."""
        exchange, lane = self.exchange, ptx.fresh("laneid")
        slots = exchange.slots + ((self.warp * 32 + lane) >> 2) * _QUAD_BYTES
        arrived, consumed = (Int32((x.first + self.warp).toint()) for x in (exchange.arrived, exchange.consumed))
        wanted = _ranks(lane, self.count)
        ranks = [cutlass.min(rank, self.count - 1) for rank in wanted]
        peer, signals = cutlass.min(lane, self.count - 1), lane < self.count
        self._unacknowledged = (consumed, peer, signals)

        ptx.wait_for_peers(consumed, self.parity ^ 1)
        if exchange.sends:
            own_slot = slots + cute.arch.block_idx_in_cluster() * exchange.rank_bytes
            # Not `Barriers.expect`, with which the resident backward spills.
            ptx.expect_bytes(arrived, self.count * 8 * 4 * len(values), lane == 0)
            for rank, unclamped in zip(ranks, wanted, strict=True):
                ptx.send(ptx.in_peer(own_slot, rank), values, ptx.in_peer(arrived, rank), unclamped < self.count)
            cute.arch.mbarrier_wait(exchange.arrived.first + self.warp, self.parity)
            return [ptx.load("shared", slots + rank * exchange.rank_bytes, Float32, len(values)) for rank in ranks]
        ptx.store("shared", slots, values, wanted=(lane & 3) == 0)
        cute.arch.sync_warp()
        ptx.release_shared_to_cluster()
        ptx.arrive_in_peer(arrived, peer, signals)
        ptx.wait_for_peers(arrived, self.parity)
        ptx.acquire_shared_from_cluster()
        return [ptx.load("shared::cluster", ptx.in_peer(slots, rank), Float32, len(values)) for rank in ranks]

    def total(self, parts: list[list[Float32]]) -> list[Float32]:
        sums = _total(parts, self.count)
        if self._unacknowledged is not None:
            # The peers may overwrite the slots once this lands, and it can overtake a load that is still on its
            # way. So it depends on the loaded values, by a test that always passes: no sum is this NaN.
            barrier, peer, signals = self._unacknowledged
            ptx.arrive_in_peer(barrier, peer, signals & (ptx.bits_of(sums[0]) != -1))
            self._unacknowledged = None
        return sums


class MemoryRound:
    """The same through `count` slots in global memory. A value's lowest bit is the `tag` once it has arrived.

    Unless it `waits`, a warp takes whatever the slots hold.
    """

    def __init__(self, slots: Int64, count: int, rank: Int32, tag: Int32, waits: cutlass.Boolean) -> None:
        self.slots, self.count, self.rank, self.tag, self.waits = slots, count, rank, tag, waits

    def gather(self, values: list[Float32]) -> list[list[Float32]]:
        lane = ptx.opaque(Int32(cute.arch.lane_idx()))
        slots = self.slots + Int64((lane >> 2) * _QUAD_BYTES)
        words = [ptx.bits_of(x) & -2 | self.tag for x in values]
        ptx.store("relaxed.gpu.global", slots + Int64(self.rank * WARP_BYTES), words, (lane & 3) == 0)
        ranks = [cutlass.min(rank, self.count - 1) for rank in _ranks(lane, self.count)]
        parts = [ptx.poll(slots + Int64(rank * WARP_BYTES), len(values), self.tag, self.waits) for rank in ranks]
        return [[ptx.float_of(word & -2) for word in part] for part in parts]

    def total(self, parts: list[list[Float32]]) -> list[Float32]:
        return _total(parts, self.count)
