"""A program is all that one pass does, worked out once: its allocations, its launches, and any calls of PyTorch's.

It works on numbered buffers. The first are the operator's arguments.
"""

import math
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flashnorm import torch_private
from flashnorm.runtime import cache, gpu
from flashnorm.runtime.memory import Memory
from flashnorm.runtime.signature import Kernel, TensorType, rebuilt
from flashnorm.runtime.views import ALIGNMENT, LAZY, Aligned, Shape, View

Buffers = list[Any]
Action = Callable[[Buffers, int], object]  # takes the stream too

_FEWEST_VALUES_TO_RELEASE = 2**12  # a smaller buffer goes with the rest, at the end
ZERO = "flashnorm.device.zero:Zero"
_NULL = torch.empty(0, device="cpu")


class Launch(NamedTuple):
    kernel: Kernel
    views: list[View]
    constants: list[int | float]

    def action(self) -> Action:
        import tvm_ffi  # noqa: PLC0415

        function, constants = cache.load(self.kernel), tvm_ffi.Array(self.constants)
        starts = [(view.buffer, view.offset) for view in self.views]
        return lambda buffers, stream: function([buffers[i].data_ptr() + at for i, at in starts], constants, stream)


def _viewer(view: View, whole: View) -> Callable[[Buffers], Tensor]:
    """A function that gives the view as a tensor. `whole` is its buffer."""
    buffer, dtype, shape, strides, offset = view.buffer, view.dtype, view.shape, view.strides, view.offset
    if view == whole:
        return itemgetter(buffer)
    if whole.misalignment == LAZY:
        return lambda buffers: (x := buffers[buffer]).as_strided(
            shape, strides, x.storage_offset() + offset // dtype.itemsize
        )
    first, reinterpret = offset // dtype.itemsize, torch_private.reinterpret
    if whole.dtype != dtype:
        return lambda buffers: reinterpret(buffers[buffer].view(dtype), shape, strides, first)
    return lambda buffers: reinterpret(buffers[buffer], shape, strides, first)


class TorchCall(NamedTuple):
    function: Callable[..., object]
    views: list[View]
    wholes: Sequence[View] = ()  # the program's buffers

    def action(self) -> Action:
        function, viewers = self.function, [_viewer(view, self.wholes[view.buffer]) for view in self.views]
        return lambda buffers, _: function(*[viewer(buffers) for viewer in viewers])


class Allocation(NamedTuple):
    buffer: int
    shape: Shape
    device: torch.device
    poisoned: bool  # with NaN, as PyTorch does in deterministic mode

    def action(self) -> Action:
        buffer, sizes, strides, dtype = self.buffer, self.shape.sizes, self.shape.strides, self.shape.dtype

        def by_dispatcher(sizes: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
            return torch.empty_strided(sizes, strides, dtype=dtype, device=self.device)

        is_plain = self.device.type == "cuda" and not self.poisoned
        allocate = torch_private.empty_strided_on_gpu if is_plain else by_dispatcher

        def run(buffers: Buffers, _: int) -> None:
            buffers[buffer] = allocate(sizes, strides, dtype)

        return run


class Release(NamedTuple):
    buffer: int

    def action(self) -> Action:
        buffer = self.buffer
        return lambda buffers, _: buffers.__setitem__(buffer, None)


Step = Launch | TorchCall | Allocation | Release


class Program:
    def __init__(self, steps: list[Step], results: Sequence[View], build: "Builder") -> None:
        self.steps, self.device, self.depends_on_sms = steps, build.gpu.number, build.depends_on_sms
        self.blank = [_NULL, *[None] * (len(build.wholes) - build.arguments - 1)]
        self.results = [_viewer(view, build.wholes[view.buffer]) for view in results]
        self.returned_arguments = [i for i, view in enumerate(results) if view.buffer < build.arguments]
        self.actions: list[Action] | None = None

    @property
    def kernels(self) -> list[Kernel]:
        return [step.kernel for step in self.steps if isinstance(step, Launch)]

    def load(self, ahead: Callable[[], list[Kernel]]) -> None:
        """`ahead` lists kernels that will be needed soon."""
        if not all(map(cache.is_loaded, self.kernels)):
            cache.start_compiling([*self.kernels, *ahead()])
        self.actions = [step.action() for step in self.steps]

    def run(self, buffers: Buffers) -> list[Tensor]:
        """It takes over the list of the arguments."""
        if not gpu.is_current(self.device):
            with torch.cuda.device(self.device):
                return self.run(buffers)
        stream = gpu.current_stream(self.device)
        buffers += self.blank
        for action in self.actions:  # type: ignore[union-attr]
            action(buffers, stream)
        return [viewer(buffers) for viewer in self.results]


class Builder:
    """Writes a program. An input that a kernel cannot read in place is copied first."""

    def __init__(
        self,
        card: gpu.Gpu,
        device: torch.device,
        arguments: Sequence[View],
        deterministic: bool,
        reversed_choices: Collection[Hashable] = (),
    ) -> None:
        self.gpu, self.device, self.deterministic = card, device, deterministic
        self.depends_on_sms = False  # set for a kernel that is slow in a context with too few SMs
        self.arguments = len(arguments)  # also the number of the buffer for tensors that do not exist
        self.memory = Memory([*arguments, View(self.arguments, _NULL.dtype, (0,), (1,))])
        self.wholes = self.memory.wholes
        self.choices, self._reversed_choices = dict[Hashable, None](), reversed_choices
        self._zeroed: list[int] = []  # buffers
        self._copies: dict[View, View] = {}
        self._steps: list[Launch | TorchCall] = []
        self._written_by_dependents: dict[int, set[int]] = {}  # the buffers, by the number of the step that follows

    def by_size(self, subject: Hashable, choice: bool) -> bool:
        """Marks a choice that another length could make the other way. To find the kernels that such a length would
        need, a builder reverses the choices on some subjects."""
        self.choices[subject] = None
        return choice != (subject in self._reversed_choices)

    def tensor(self, shape: Shape) -> View:
        """It has a buffer even if it is empty, as a result must."""
        return self.memory.add(shape)

    def scratch(self, sizes: tuple[int, ...], dtype: torch.dtype, *, zeroed: bool = False) -> View:
        if (shape := Shape(sizes, dtype)).nbytes == 0:
            return View(self.arguments, dtype, sizes, shape.strides)
        view = self.tensor(shape)
        self._zeroed += [view.buffer] * zeroed
        return view

    def allocate(self, shape: Shape) -> View:
        if shape.transposed:
            return self.scratch(shape.sizes[::-1], shape.dtype).T
        return self.scratch(shape.sizes, shape.dtype)

    def scratch_like(self, x: View) -> View:
        return self.scratch(x.shape, x.dtype)

    def call(self, function: Callable[..., object], *views: View) -> None:
        """`function` gets the views as tensors."""
        present = [x if x.numel() else self.tensor(Shape.like(x)) for x in views]
        self._steps.append(TorchCall(function, present, self.wholes))

    def zero(self, views: Iterable[View | None]) -> None:
        for view in views:
            if view is not None and view.numel() > 0:
                self.call(Tensor.zero_, view)

    def copy(self, x: View) -> View:
        if x not in self._copies:
            self._copies[x] = self.scratch_like(x)
            self.call(Tensor.copy_, self._copies[x], x)
        return self._copies[x]

    def contiguous(self, x: View, unit: int = 0) -> View:
        flat = x.is_contiguous() and x.view(x.numel()).has_aligned_rows(unit or x.dtype.itemsize)
        return x.view(*x.shape) if flat else self.copy(x)

    def flattened(self, x: View) -> View:
        """As a matrix, of any strides."""
        matrix = x.as_matrix() or self.copy(x).as_matrix()
        assert matrix is not None
        return matrix

    def aligned(self, x: View, unit: int, fixed_width: bool) -> Aligned:
        view = x if x.has_aligned_rows(unit) else self.copy(x)
        assert view.has_aligned_rows(unit) or x.numel() == 0, (
            f"no copy aligns rows of {x.shape[-1]} values to {unit} bytes"
        )
        return Aligned(view, unit, fixed_width)

    def rows(self, x: View | None) -> Aligned | None:
        """Of a width that the kernel is compiled for. They start on 16-byte boundaries, or where contiguous rows do."""
        if x is None:
            return None
        return self.aligned(x, math.gcd(x.shape[-1] * x.dtype.itemsize, ALIGNMENT), fixed_width=True)

    def matrix(self, x: View | None) -> Aligned | None:
        """Of any width, with its leading dimensions merged."""
        return None if x is None else self.aligned(self.flattened(x), ALIGNMENT, fixed_width=False)

    def in_pieces(self, x: View) -> Aligned:
        """For a kernel that moves as much at a time as the rows' starts and their width allow."""
        x = x if x.has_aligned_rows(x.dtype.itemsize) else self.copy(x)
        steps = [step * x.dtype.itemsize for step in (*x.strides[:-1], x.shape[-1])]
        return Aligned(x, math.gcd(ALIGNMENT, x.misalignment + x.offset, *steps), fixed_width=False)

    def vector(self, x: View | None) -> View | None:
        return x and self.contiguous(x).view(x.numel())

    def launch(self, path: str, config: object, **arguments: Any) -> None:
        """`path` is "module:Class", with {} for the GPU's generation. The keywords are those of its `__call__`."""
        views: list[View] = []
        constants: list[int | float] = []

        def parameter(x: Any) -> Any:
            if isinstance(x, View):
                x = self.aligned(x, x.dtype.itemsize, fixed_width=False)
            if isinstance(x, Aligned):
                view = x.view
                views.append(view)
                constants.extend((*view.shape, *view.strides[:-1]))
                return TensorType(view.dtype, view.dim(), view.shape[-1] if x.fixed_width else None, x.unit)
            if isinstance(x, (tuple, list)):
                return rebuilt(x, [parameter(item) for item in x])
            if x is not None:
                constants.append(x)
            return None if x is None else type(x)

        parameters = tuple([(keyword, parameter(x)) for keyword, x in arguments.items()])
        module, _, name = path.format(self.gpu.generation).partition(":")
        self._steps.append(Launch(Kernel(module, name, config, parameters, self.gpu.architecture), views, constants))

    def note_dependent_launch(self, written: Iterable[View]) -> None:
        """The last launch lets the next kernel start early, but only once all before itself have ended."""
        self._written_by_dependents[len(self._steps)] = {view.buffer for view in written}

    def are_settled(self, views: Iterable[View]) -> bool:
        """Whether the next kernel may read these while the previous one runs. Only arguments count: a new
        tensor's memory may have been another's a moment ago."""
        written = self._written_by_dependents.get(len(self._steps))
        return written is not None and all([x.buffer < self.arguments and x.buffer not in written for x in views])

    def allow_in_place(self, out: View | None, *inputs: View) -> None:
        """In the last launch, each value of `out` depends on those of `inputs` at its place, and only the thread that
        writes it reads them. So no reordering can put the write before the read."""
        self.memory.offer(self._steps[-1].views, out, inputs)

    def can_return(self, view: View) -> bool:
        return self.memory.is_whole(view) and view.buffer not in self._zeroed

    def _add_zeroing(self) -> None:
        """One launch for all, just before the first is used."""
        users = [i for i, step in enumerate(self._steps) if any([view.buffer in self._zeroed for view in step.views])]
        if users:
            workspace = self.memory.gather(self._zeroed, torch.uint8)
            vectors = workspace.carved(0, Shape((workspace.numel() // ALIGNMENT, 4), torch.int32))
            self.launch(ZERO, None, vectors=self.rows(vectors))
            self._steps.insert(users[0], self._steps.pop())

    def finish(self, results: Sequence[View]) -> Program:
        """Each buffer lasts from its first use to its last."""
        self._add_zeroing()
        self.memory.economise([step.views for step in self._steps], results)
        moved = [step._replace(views=[*map(self.memory.moved, step.views)]) for step in self._steps]
        returned = {view.buffer for view in results}
        last_use = {view.buffer: step for step in moved for view in step.views}
        waiting = {x: Allocation(x, shape, self.device, self.deterministic) for x, shape in self.memory.shapes.items()}
        steps = list[Step]()
        for step in moved:
            own = dict.fromkeys([view.buffer for view in step.views])
            steps += [waiting.pop(buffer) for buffer in own if buffer in waiting]
            steps.append(step)
            if step is not moved[-1]:
                done = [buffer for buffer in own if last_use[buffer] is step and buffer not in returned]
                steps += [Release(x) for x in done if self.wholes[x].numel() > _FEWEST_VALUES_TO_RELEASE]
        steps += [waiting[buffer] for buffer in returned if buffer in waiting]
        return Program(steps, results, self)
