"""The schedule of CTAs that swap their rows' moments through L2, although CUDA does not promise to run them together.

Each cluster takes a ticket as it starts, and consecutive tickets form a team. So a CTA waits only for peers that run.
If a team stays short of members while the launch makes no progress, it closes the roster. It and all later teams then
work *apart*: they leave each strip's moments in memory, wait for nobody, and store results that mean nothing. A spare
team, which has the last tickets, does their cells again with those moments. The bits are the same either way.
"""

import cutlass
from cutlass import Int32, Int64, cute

from flashnorm.device import ptx
from flashnorm.device.exchange import WARP_BYTES, MemoryRound
from flashnorm.device.records import Record
from flashnorm.device.tiles import WARP_ROWS, lane_index
from flashnorm.gemm.kernels.config import Grid, TeamTensors, Tiling
from flashnorm.gemm.kernels.schedule import ColumnSchedule, Schedule

_PATIENCE_NANOSECONDS = 10_000_000  # longer than most kernels that hold the SMs, since working apart is slow
# The roster's low half counts the tickets. Its high half is 0 while it is open, and then 1 + the first team apart.
_HALF = 16


class _Course(Record):
    roster: Int32  # as the cluster found it. Only its first CTA has this.
    step: Int32  # from one cell to the next, or 0 unless the team works apart
    end: Int32  # of those cells


def _read(address: Int64) -> Int32:
    return cute.arch.make_warp_uniform(ptx.load("relaxed.gpu.global", address, Int32, 1)[0])


class TeamSchedule(ColumnSchedule):
    def __init__(self, grid: Grid, tiling: Tiling, tensors: TeamTensors, epilogue_warps: int) -> None:
        super().__init__(grid, tiling)
        self.tensors, self.epilogue_warps = tensors, epilogue_warps
        self.teams = ptx.divide(grid.clusters, grid.columns)[0] - 1

    def allocate(self, smem: cutlass.memory.SmemAllocator) -> None:
        super().allocate(smem)
        self.course = _Course.allocate(smem)

    def _roster(self) -> Int64:
        return Int64(self.tensors.counters.iterator.toint())

    def _finished_apart(self) -> Int64:
        """Counts epilogue warps."""
        return self._roster() + 4

    def start(self) -> None:
        roster = ptx.fetch_and_increment(self._roster(), (self.rank == 0) & (lane_index() == 0))
        self.course.write(roster=roster, step=Int32(0))

    def take_place(self) -> None:
        address, space = self.course.address, "shared"
        if self.tiling.cluster > 1:
            address, space = ptx.in_peer(address, Int32(0)), "shared::cluster"
        roster = cute.arch.make_warp_uniform(ptx.load(space, address, Int32, 1)[0])
        self.cluster, first_apart = roster & (1 << _HALF) - 1, (roster >> _HALF) - 1
        self.team, self.column_tile = ptx.divide(self.cluster, self.grid.columns)
        first_to_redo = ptx.select(first_apart < 0, self.cells, first_apart, Int32)
        self.first_cell = ptx.select(self.team < self.teams, self.team, first_to_redo, Int32)
        self.leader = self.cluster - self.column_tile
        # Only the last member knows at once that its team is whole: it found the roster open.
        completes = (self.column_tile == self.grid.columns - 1) & (first_apart < 0) & (self.team < self.teams)
        self.draw_second_cell(completes & (self.rank == 0) & (cute.arch.thread_idx()[0] == 0))

    @cute.jit
    def _muster(self) -> Int32:
        """The roster, once the team is whole or the roster is closed."""
        roster, drawn, since = _read(self._roster()), Int32(-1), Int32(0)
        while roster < self.leader + self.grid.columns:
            now, latest = ptx.fresh("globaltimer_lo"), _read(self.counter())
            since, drawn = ptx.select(latest == drawn, since, now, Int32), latest
            gives_up = (now - since > _PATIENCE_NANOSECONDS) & (lane_index() == 0)
            ptx.swap_if_equal(self._roster(), roster, roster | (self.team + 1) << _HALF, gives_up)
            ptx.sleep(100)
            roster = _read(self._roster())
        return roster

    @cute.jit
    def _choose_course(self) -> None:
        """The epilogue warps start no strip before the second cell is published, which follows this."""
        first_apart = (self._muster() >> _HALF) - 1
        if (first_apart < 0) | (self.team < first_apart):
            self.wait_for_post(Int32(1))  # a third cell that was drawn before the second might never be reached
        else:
            # Any whole team draws all the cells that are no team's first.
            end = ptx.select(first_apart == 0, self.cells, self.teams, Int32)
            self.course.write(step=ptx.select(self.team < self.teams, self.teams, 1, Int32), end=end)
            if self.team == self.teams:
                ctas = (self.teams - first_apart) * self.grid.columns * self.tiling.cluster
                ptx.wait_for_count(self._finished_apart(), ctas * self.epilogue_warps)

    @cute.jit
    def advance(self, number: Int32) -> Int32:
        if number == 1:
            self._choose_course()
        cell = self.course.step
        if cell == 0:
            cell = Schedule.advance(self, number)
        else:
            cell += self.cell(number - 1)
            cell = ptx.select(cell < self.course.end, cell, self.cells, Int32)
            self.publish(number, cell)
        return cell

    def round(self, warp: Int32, number: Int32, row: Int32, parts: int) -> MemoryRound:
        """An epilogue warp's exchange for its strip `number`, which starts at `row`. Its two sets of slots take turns.
        A set is free again, since its readers have joined the round in between."""
        together = self.course.step == 0
        turn = 2 * ((self.team * self.tiling.cluster + self.rank) * self.epilogue_warps + warp) + (number & 1)
        shared, apart = (Int64(x.iterator.toint()) for x in (self.tensors.slots, self.tensors.slots_apart))
        index = ptx.select(together, turn, ptx.divide(row, WARP_ROWS)[0], Int32)
        slots = ptx.select(together, shared, apart, Int64) + Int64(index) * (parts * WARP_BYTES)
        return MemoryRound(slots, parts, self.column_tile, ((number >> 1) & 1) ^ 1, together)

    def finish(self) -> None:
        """For each epilogue warp, after its last strip."""
        cute.arch.sync_warp()
        ptx.signal_stores(self._finished_apart(), (self.course.step != 0) & (lane_index() == 0))
