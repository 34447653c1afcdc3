"""Where a program's buffers live. Each starts with an allocation of its own, which lasts only while it is in use.

Then a pass's dead input gives its memory to the pass's result. And the smallest buffers move into one workspace for
each dtype, since an allocation costs the host as much as half a launch.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence

import torch

from flashnorm.runtime.views import Shape, View, padded

LARGEST_SHARED_BYTES = 2**23
# A workspace outlives its parts, so all get at most this share of the arguments' and the results' bytes. Beside
# a model's other layers they weigh little, and the host's time much.
_SHARE_IN_A_CALL, _SHARE_IN_A_LAYER = 1 / 64, 1

Uses = Sequence[View]  # those of one step


class Memory:
    def __init__(self, given: Sequence[View]) -> None:
        self.wholes = [*given]  # by buffer
        self.shapes: dict[int, Shape] = {}  # of the buffers to allocate
        self.owned: set[int] = set()  # the arguments that nothing else can see
        self.is_for_a_layer = False
        self._given_bytes = sum([Shape.like(x).nbytes for x in given])
        self._moves: dict[int, tuple[int, int]] = {}  # into another buffer, at an offset in bytes
        self._offers: list[tuple[Uses, View, View]] = []

    def add(self, shape: Shape) -> View:
        self.shapes[buffer := len(self.wholes)] = shape
        self.wholes.append(View(buffer, shape.dtype, shape.sizes, shape.strides))
        return self.wholes[buffer]

    def moved(self, view: View) -> View:
        if view.buffer not in self._moves:
            return view
        buffer, offset = self._moves[view.buffer]
        return self.moved(dataclasses.replace(view, buffer=buffer, offset=view.offset + offset))

    def _move(self, buffer: int, destination: int, offset: int = 0) -> None:
        self._moves[buffer] = destination, offset
        del self.shapes[buffer]

    def gather(self, buffers: Sequence[int], dtype: torch.dtype) -> View:
        """Moves them into a new workspace, which it returns."""
        sizes = [padded(self.shapes[x].nbytes) for x in buffers]
        workspace, offset = self.add(Shape((sum(sizes) // dtype.itemsize,), dtype)), 0
        for buffer, size in zip(buffers, sizes, strict=True):
            self._move(buffer, workspace.buffer, offset)
            offset += size
        return workspace

    def is_whole(self, view: View) -> bool:
        """Whether it is all of a buffer that the program allocates."""
        return view.buffer in self.shapes and self.shapes[view.buffer].nbytes == Shape.like(view).nbytes > 0

    def offer(self, step: Uses, out: View | None, inputs: Sequence[View]) -> None:
        """The step could write `out` over any of `inputs` that has the same layout."""
        self._offers += [(step, x, out) for x in inputs if out and x == dataclasses.replace(out, buffer=x.buffer)]

    def _take_offers(self, steps: Sequence[Uses], returned: set[int]) -> None:
        last_use = {view.buffer: step for step in steps for view in step}
        first_use = {view.buffer: step for step in reversed(steps) for view in step}
        for step, x, out in self._offers:
            is_alone = [view.buffer for view in step].count(x.buffer) == 1
            is_dead = is_alone and last_use.get(x.buffer) is step and x.buffer not in returned
            if not (is_dead and first_use.get(out.buffer) is step and self.is_whole(out)):
                continue
            if self.is_whole(x):
                self._move(x.buffer, out.buffer)
            elif x.buffer in self.owned and out.buffer not in returned:
                self._move(out.buffer, x.buffer)
            else:
                continue
            del first_use[out.buffer], last_use[x.buffer]

    def economise(self, steps: Sequence[Uses], results: Sequence[View]) -> None:
        returned = {view.buffer for view in results}
        self._take_offers(steps, returned)
        share = _SHARE_IN_A_LAYER if self.is_for_a_layer else _SHARE_IN_A_CALL
        room = share * (self._given_bytes + sum([Shape.like(x).nbytes for x in results]))
        used, by_dtype = {self.moved(view).buffer for step in steps for view in step}, defaultdict(list)
        for size, buffer in sorted([(x.nbytes, i) for i, x in self.shapes.items() if i in used and i not in returned]):
            if size <= LARGEST_SHARED_BYTES and (room := room - size) >= 0:
                by_dtype[self.shapes[buffer].dtype].append(buffer)
        for dtype, buffers in by_dtype.items():
            if len(buffers) > 1:
                self.gather(buffers, dtype)
