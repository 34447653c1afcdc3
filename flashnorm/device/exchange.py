"""Row sums across the CTAs of a cluster, through distributed shared memory.

Each warp deals only with the warp of the same number in the other CTAs. It publishes its rows' values in its own
shared memory and reads the peers' from theirs, so the buffer does not grow with the cluster. Two barriers guard a
warp's slot: `published` (every peer has written) and `consumed` (every peer has read).
"""

import cutlass
from cutlass import Float32, Int32, cute

from flashnorm.device import ptx
from flashnorm.device.barriers import Barriers
from flashnorm.device.pieces import quad_total

_QUAD_BYTES = 16  # two values for each of a quad's two rows
_WARP_BYTES = 8 * _QUAD_BYTES


class ClusterExchange:
    """The shared memory for `warps` warps. No CTA may exit before a cluster barrier that follows the last round."""

    def __init__(self, smem: cutlass.memory.SmemAllocator, warps: int, size: int) -> None:
        self.size = size
        self.slots = Int32(smem.allocate(warps * _WARP_BYTES, byte_alignment=16).toint())
        self.published, self.consumed = Barriers(smem, warps, size), Barriers(smem, warps, size)

    @staticmethod
    def bytes_for(warps: int) -> int:
        return warps * (_WARP_BYTES + 16)


class Round:
    """A warp's exchange number `number`, counted from 0. Every CTA of the cluster must take part in every round."""

    def __init__(self, exchange: ClusterExchange, warp: Int32, number: Int32) -> None:
        self.exchange, self.warp, self.parity = exchange, warp, Int32(number) & 1
        self.count = exchange.size
        self._unacknowledged: tuple[Int32, Int32, cutlass.Boolean] | None = None

    def gather(self, values: list[Float32]) -> list[list[Float32]]:
        """Lane i of a quad gets the values of CTAs i and i + 4."""
        lane = ptx.opaque(Int32(cute.arch.lane_idx()))
        slot = self.exchange.slots + self.warp * _WARP_BYTES + (lane >> 2) * _QUAD_BYTES
        published = Int32((self.exchange.published.first + self.warp).toint())
        consumed = Int32((self.exchange.consumed.first + self.warp).toint())
        peer, signals = cutlass.min(lane, self.count - 1), lane < self.count

        ptx.wait_for_peers(consumed, self.parity ^ 1)
        ptx.store("shared", slot, values, wanted=(lane & 3) == 0)
        cute.arch.sync_warp()
        ptx.release_shared_to_cluster()
        ptx.arrive_in_peer(published, peer, signals)
        ptx.wait_for_peers(published, self.parity)
        ptx.acquire_shared_from_cluster()
        ranks = [cutlass.min((lane & 3) + first, self.count - 1) for first in range(0, self.count, 4)]
        parts = [ptx.load("shared::cluster", ptx.in_peer(slot, rank), Float32, len(values)) for rank in ranks]
        self._unacknowledged = (consumed, peer, signals)
        return parts

    def total(self, parts: list[list[Float32]]) -> list[Float32]:
        """Sums over the CTAs in an order that is the same in all of them."""
        lane_in_quad = Int32(cute.arch.lane_idx()) & 3
        spare = self.count % 4
        last = [ptx.select(lane_in_quad < spare, x, 0.0) for x in parts[-1]] if spare else parts[-1]
        sums = quad_total([sum(others, x) for x, *others in zip(last, *parts[:-1], strict=True)])
        if self._unacknowledged is not None:
            # The peers may overwrite their slots once this lands, and it can overtake a load that is still on its
            # way. So it depends on the loaded values, by a test that always passes: no sum is this NaN.
            barrier, peer, signals = self._unacknowledged
            ptx.arrive_in_peer(barrier, peer, signals & (ptx.bits_of(sums[0]) != -1))
            self._unacknowledged = None
        return sums
