"""Runs a function on placeholders, and joins the blocks that it calls into one."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flashnorm.fusion import nodes
from flashnorm.fusion.block import Block, Layout, block_of, input_names
from flashnorm.fusion.calls import carried_among
from flashnorm.runtime import trust
from flashnorm.runtime.descriptions import mapped
from flashnorm.runtime.placeholders import NotReplayable, Placeholder, outside_rehearsal
from flashnorm.runtime.plan import Plan, latest
from flashnorm.runtime.views import Shape, View
from flashnorm.spec import Norm, Rope


class Slot(NamedTuple):
    """Stands for a tensor in the arguments of a reading, or in the function's result."""

    of_block: bool  # one of its outputs. Otherwise it is one of the function's tensors.
    number: int


def with_tensors(tree: Any, function: Callable[[Any], Any]) -> Any:
    """The tree of containers, norms and rotations, with `function` applied to each tensor or slot."""
    if isinstance(tree, (Tensor, Slot)):
        return function(tree)
    if isinstance(tree, (tuple, list)):
        items = [with_tensors(item, function) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if isinstance(tree, dict):
        return {name: with_tensors(item, function) for name, item in tree.items()}
    return type(tree)(**with_tensors(vars(tree), function)) if isinstance(tree, (Norm, Rope)) else tree


def _columns(node: nodes.Slice, total: int) -> tuple[int, int] | None:
    """If it is some columns of a matrix that holds all `total` values: their number, and the matrix's width."""
    runs: list[tuple[int, int]] = []
    for stride, size in sorted(
        [(stride, size) for size, stride in zip(node.sizes, node.strides, strict=True) if size != 1]
    ):
        if runs and stride == math.prod(runs[-1]):
            runs[-1] = runs[-1][0], runs[-1][1] * size
        else:
            runs.append((stride, size))
    if len(runs) not in (1, 2) or runs[0][0] != 1 or (len(runs) == 2 and math.prod(runs[1]) != total):
        return None
    return runs[0][1], runs[1][0] if len(runs) == 2 else total


def _have_gradients(slices: Sequence[nodes.Slice], x: View) -> bool:
    """Whether the backward can take them: each is all of a contiguous x, or one of the parts that tile it."""
    found = sorted([(node.offset, *(_columns(node, x.numel()) or (0, 0))) for node in slices])
    parts, end = [(first, length, row) for first, length, row in found if length != x.numel()], 0
    for first, length, row in parts:
        if (first, row) != (end, parts[0][2]) or length == 0:
            return False
        end += length
    return x.is_contiguous() and (not parts or end == parts[0][2])


class Rehearsal:
    def __init__(self, backend: str, on_reading: Callable[[Callable[..., Any], Any, Any], None]) -> None:
        """`on_reading` gets each function that must run in every call, its arguments with slots, and its result."""
        self.backend, self.on_reading = backend, on_reading
        self.tensors: list[Tensor] = []  # the real ones: the function's arguments, then the readings' results
        self.seeds: list[Tensor] = []  # without values: a rehearsal may be given up, so only a replay draws them
        self.fusions: list[Any] = []
        self.clearances: list[str] = []
        self.dtypes: set[torch.dtype] = set()
        self.plan: list[Plan] = []  # gets the joined block's
        self._values: dict[
            str, tuple[Any, View]
        ] = {}  # by a placeholder's root: its tensor or its name, and its layout
        self._placeholders: dict[int, Placeholder] = {}  # by the id of a real tensor
        self._slices: dict[nodes.Slice, str] = {}
        self._carried: list[Placeholder] = []

    def _root(self, value: Any, x: View, device: torch.device, requires_grad: bool = False) -> Placeholder:
        self._values[root := f"%{len(self._values)}"] = value, x
        twin = torch.empty_strided(x.shape, x.strides, dtype=x.dtype, device="meta")
        return Placeholder.of(root, twin, device, requires_grad)

    def placeholder(self, x: Tensor) -> Placeholder:
        if id(x) not in self._placeholders:
            self.tensors.append(x)
            self._placeholders[id(x)] = self._root(
                x, View(0, x.dtype, tuple(x.shape), x.stride()), x.device, x.requires_grad
            )
        return self._placeholders[id(x)]

    def seed(self, device: torch.device) -> Placeholder:
        self.seeds.append(x := torch.empty(2, dtype=torch.int32, device=device))
        return self._root(x, View(0, x.dtype, (2,), (1,)), device)

    def _whole(self, x: Tensor) -> Any:
        """The real tensor or the name that it stands for, or None if it is only a view of that."""
        if not isinstance(x, Placeholder):
            raise NotReplayable
        value, root = self._values[x.root]
        return value if x.shape == root.shape and root.has_strides(x.stride()) and x.storage_offset() == 0 else None

    def _operand(self, x: Placeholder) -> Any:
        if (whole := self._whole(x)) is not None:
            return whole
        node = nodes.Slice(None, x.root, tuple(x.shape), x.stride(), int(x.storage_offset()))
        if node not in self._slices:
            self._slices[node] = f"%view{len(self._slices)}"
            self.fusions.append(node._replace(result=self._slices[node], x=self._values[x.root][0]))
            self.clearances.append(trust.OPEN)
        return self._slices[node]

    def slot(self, x: Tensor) -> Slot:
        if not isinstance(real := self._whole(x), Tensor):
            raise NotReplayable
        return Slot(False, next(i for i, y in enumerate(self.tensors) if y is real))

    def read(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        slots = with_tensors(args, self.slot)
        result = outside_rehearsal(function, *with_tensors(slots, lambda slot: self.tensors[slot.number]))
        self.on_reading(function, slots, result)
        return with_tensors(result, self.placeholder)

    def add(self, block: Block) -> list[Tensor]:
        """Returns placeholders for its outputs."""
        names = dict(zip(input_names(block), map(self._operand, block.inputs), strict=True))
        first, mark = len([x for x in self.fusions if not isinstance(x, (nodes.Slice, nodes.Join))]), len(self.fusions)

        def renamed(x: Any) -> Any:
            return names.get(x, f"{x}_{mark}") if nodes.is_name(x) else x

        self.fusions += mapped(block.fusions, renamed)
        self.clearances += block.clearances
        self.dtypes |= {block.dtype for x in block.fusions if isinstance(x, (nodes.BranchStart, nodes.BranchEnd))}
        views = [View(0, x.dtype, tuple(x.shape), x.stride()) for x in block.inputs]
        shapes, outputs, plan = Layout(block._replace(inputs=tuple(views))).shapes, [], self.plan
        latest.plan = lambda: plan[0].part(first, len(plan[0].routes))
        for name in block.outputs:
            if name in names:
                x = block.inputs[int(name[1:])]
                self._carried.append(Placeholder.of(x.root, x.layout_twin, x.device))
                outputs.append(self._carried[-1])
            else:
                shape: Shape = shapes[name]
                layout = View(0, shape.dtype, shape.sizes, shape.strides)
                outputs.append(self._root(renamed(name), layout, block.inputs[0].device))
        return outputs  # type: ignore[return-value]

    def finish(self, result: Any, differentiates: bool) -> tuple[Block, Any]:
        """The block, and the function's result with slots."""
        outputs: list[Any] = []

        def slot(x: Tensor) -> Slot:
            if (value := self._whole(x)) is None:
                raise NotReplayable
            is_carried = any([x is y for y in self._carried]) and carried_among([value], differentiates)
            if isinstance(value, Tensor) and not is_carried:
                return self.slot(x)
            outputs.extend([] if any([value is y for y in outputs]) else [value])
            return Slot(True, next(i for i, y in enumerate(outputs) if y is value))

        template = with_tensors(result, slot)
        if not outputs or len(self.dtypes) > 1:
            raise NotReplayable
        for root, (value, layout) in self._values.items() if differentiates else ():
            slices = [node for node in self._slices if node.x == root]
            if slices and getattr(value, "requires_grad", True) and not _have_gradients(slices, layout):
                raise NotReplayable
        return block_of(self.fusions, self.clearances, outputs, next(iter(self.dtypes), torch.float32)), template
