"""A warp: its registers, and its walk through a program, with the lanes in lock step."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tests.emulator.errors import EmulatorError, Fault
from tests.emulator.values import ALL_LANES, LANE, Registers

_NO_BYTES, _ALL_BYTES = bytes(32), ALL_LANES.tobytes()
_SPIN_LENGTH = 16  # a warp that polls again within so many instructions is waiting


class Wait(NamedTuple):
    """What an instruction returns to hold up its warp."""

    reason: Callable[[], str]
    over: Callable[[], bool]


PAUSE = Wait(lambda: "its turn", lambda: True)  # after a signal, so that its receiver can race ahead


class Groups:
    """Asynchronous operations that are committed and awaited in groups."""

    def __init__(self):
        self.open, self.committed = [], []

    def commit(self):
        self.committed.append(self.open)
        self.open = []

    @staticmethod
    def wait(owners, still_running):
        """For all but the newest groups of each of `owners`."""
        awaited = []
        for groups in owners:
            while len(groups.committed) > still_running:
                awaited += groups.committed.pop(0)

        def over():
            while awaited and awaited[-1].done:
                awaited.pop()
            return not awaited

        return Wait(lambda: "its own asynchronous work", over)


def _mask(lanes):
    """None if empty."""
    as_bytes = lanes.tobytes()
    return None if as_bytes == _NO_BYTES else ALL_LANES if as_bytes == _ALL_BYTES else lanes


class Warp:
    def __init__(self, cta, index, special, threads):
        self.cta, self.cluster, self.gpu, self.index = cta, cta.cluster, cta.cluster.gpu, index
        self.registers = Registers(special)
        self.alive = _mask(threads > LANE)
        self.wait, self.instruction, self.executed = PAUSE, None, 0
        self._last_poll, self._state = (None, 0), {}
        self._steps = self._walk(self.gpu.program)

    def __str__(self):
        return f"warp {self.index} of {self.cta}"

    def state(self, kind):
        """What an instruction family keeps for each warp."""
        if kind not in self._state:
            self._state[kind] = kind()
        return self._state[kind]

    def later(self, action, after=None):
        return self.gpu.later(action, after, f"{self}, {self.instruction}")

    def polls_again(self, what):
        """Whether this is a loop that does nothing but ask for `what`."""
        (last, when), self._last_poll = self._last_poll, ((self.instruction.line, what), self.executed)
        return last == self._last_poll[0] and self.executed - when <= _SPIN_LENGTH

    def require_converged(self, lanes):
        if lanes is not ALL_LANES and (lanes != self.alive).any():
            raise Fault(f"the whole warp must execute this, but only lanes {np.flatnonzero(lanes).tolist()} do")

    def run(self):
        """Until the warp must wait. Its `wait` is None once it has exited."""
        try:
            self.wait = next(self._steps, None)
        except EmulatorError as error:
            raise type(error)(f"{error}\n  in {self}, {self.instruction}") from None

    def _walk(self, program):
        """Lanes that part at a branch take turns, and meet again at its post-dominator."""
        registers, steps, paths = self.registers, program.steps, [(0, self.alive, len(program.steps))]
        while paths and self.alive is not None:
            position, path, meeting = paths.pop()
            path = _mask(path & self.alive)
            while path is not None and position != meeting:
                self.instruction, guard, step, target = steps[position]
                self.executed += 1
                position += 1
                lanes = path if guard is None else _mask(guard(registers) & path)
                if lanes is None:
                    continue
                if step is not None:
                    if (wait := step(self, lanes)) is not None:
                        yield wait
                    continue
                rest = None if lanes is path else _mask(path & ~lanes)
                if target == len(steps):
                    self.alive, path = _mask(self.alive & ~lanes), rest
                elif rest is None:
                    if target < position and self.executed > self.gpu.patience:
                        raise Fault(f"still running after {self.gpu.patience} instructions")
                    position = target
                else:
                    join = program.post_dominators[position - 1]
                    paths += [
                        (join, path, meeting),
                        *self.gpu.shuffled([(position, rest, join), (target, lanes, join)]),
                    ]
                    break
