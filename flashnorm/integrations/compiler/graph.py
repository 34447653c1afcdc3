"""A graph that is being rewritten. `Graph.fuse` puts a call in the place of some nodes, if that is safe and gains."""

import contextlib
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx import Node

from flashnorm import torch_private
from flashnorm.integrations import gains, notes
from flashnorm.integrations.compiler import nodes
from flashnorm.integrations.compiler.layouts import laid_out_as, storages
from flashnorm.integrations.compiler.nodes import value
from flashnorm.integrations.compiler.norms import FoundNorm
from flashnorm.integrations.notes import Notes, Place, Site
from flashnorm.torch_private import enable_python_dispatcher

READ_ELSEWHERE = "something else reads or changes a value in between"
_MAY_CHANGE = "a step in between may change its inputs"
_HARMLESS = re.compile("sdp|_log_api|_assert_scalar|sym_constrain")
_INPUTS = "the graph's inputs, any of which may share memory in a later call"


class Mode(NamedTuple):
    """What the graph has switched since its start."""

    autocasts: tuple[Node, ...] = ()
    differentiates: bool = True

    def after(self, node: Node) -> "Mode":
        name = getattr(node.target, "__name__", "")
        if name == "_enter_autocast":
            return self._replace(autocasts=(*self.autocasts, node))
        if name == "_exit_autocast":
            return self._replace(autocasts=self.autocasts[:-1])
        return self._replace(differentiates=bool(node.args[0])) if name == "_set_grad_enabled" else self

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for node in self.autocasts:
                stack.enter_context(torch.autocast(*node.args))  # type: ignore[arg-type]
            stack.enter_context(torch.set_grad_enabled(self.differentiates))
            yield


class Replacement(NamedTuple):
    """`function(notes, *arguments)` gives a tensor for each of `results`, and any after those."""

    parts: tuple[str, ...]
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    results: Sequence[Node]
    products: Sequence[Node]  # its linear layers or attention
    norms: Sequence[FoundNorm] = ()
    later_readers: Sequence[Node] = ()  # of further results, which stand for its inputs as they are then


def tensors_in(arguments: Any) -> list[Node]:
    found: list[Node] = []
    fx.map_arg(arguments, found.append)
    return found


def between(results: Iterable[Node], inputs: Iterable[Node]) -> set[Node]:
    """The nodes that compute `results` from `inputs`."""
    members, pending, inputs = set(), list(results), set(inputs)
    while pending:
        node = pending.pop()
        if node not in members and node not in inputs and node.op != "placeholder" and not _is_scalar(node):
            members.add(node)
            pending += nodes.operands(node)
    return members


def _is_scalar(node: Node) -> bool:
    return isinstance(value(node), (int, float, torch.SymInt, torch.SymFloat, torch.SymBool, torch.Size))


def is_private(results: Sequence[Node], inputs: Iterable[Node]) -> bool:
    """Whether nothing else reads what lies between. A vector, or a cast of an input, may be shared: it stays."""
    inputs = set(inputs)
    members = between(results, inputs)
    vectors = {node for node in members if nodes.is_tensor(node) and len(nodes.shape(node)) < 2}
    shared, inner = {node for node in members if nodes.uncast(node) in inputs} | vectors, members - set(results)
    if any(map(nodes.is_in_place, inner)):  # it must not linger, even for its sizes
        return all(members.issuperset(node.users) for node in inner)
    outside = [(node, reader) for node in inner for reader in nodes.readers(node) if reader not in members]
    return all(
        node in shared and (nodes.changes_nothing(reader) or "fusion" in reader.meta) for node, reader in outside
    )


def _module_path(node: Node) -> str:
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    words = re.findall(r"\w+", paths[-1].partition("]")[2]) if paths else []  # after Dynamo's name for the root
    return ".".join(word for word in words if not word.startswith("_"))


def _with_line(reason: str, node: Node) -> str:
    frames = re.findall(r'File "(.+?)", line (\d+)', node.meta.get("stack_trace") or "")
    frames = [frame for frame in frames if not PurePath(frame[0]).is_relative_to(torch.__path__[0])]
    return f"{reason} ({PurePath(frames[-1][0]).name}, line {frames[-1][1]})" if frames else reason


class Graph:
    def __init__(self, module: fx.GraphModule, mode: Mode) -> None:
        self.graph = module.graph
        self.input_storages = storages(self.graph.find_nodes(op="placeholder"))
        self.places: list[tuple[Node, Place]] = []
        self.reasons: dict[Node, str] = {}  # why a norm was not fused, by its result
        self.modes: dict[Node, Mode] = {}
        for node in self.steps:
            self.modes[node], mode = mode, mode.after(node)
        nodes.mark_reshaped(self.steps)
        self.prune([node for node in self.steps if nodes.name_of(node) in ("getitem", "size")])

    @property
    def steps(self) -> list[Node]:
        return list(self.graph.nodes)

    def has(self, node: Node) -> bool:
        """Whether it still computes what it did: no call of ours has taken its place."""
        return "fusion" not in node.meta and "replaced" not in node.meta

    def prune(self, candidates: Iterable[Node]) -> None:
        for node in sorted(candidates, reverse=True):
            if not node.users:
                self.graph.erase_node(node)

    def leave(self, node: Node, part: str, reason: str) -> None:
        site = Site(part, _with_line(reason, node))
        self.places.append((node, Place(Notes((site,), on_gpu=False), _module_path(node))))

    def _memory(self, candidates: Iterable[Node]) -> set[object]:
        found = storages(candidates)
        return found if found.isdisjoint(self.input_storages) else found | {_INPUTS}

    def _may_write(self, step: Node, memory: set[object]) -> bool:
        if (
            nodes.changes_nothing(step)
            or step.op in ("placeholder", "get_attr")
            or _is_scalar(step)
            or "fusion" in step.meta
        ):
            return False
        if any(isinstance(value(x), (Tensor, tuple, list)) for x in step.all_input_nodes):
            return not memory.isdisjoint(self._memory(step.all_input_nodes))
        is_harmless = self.modes[step].after(step) is not self.modes[step] or _HARMLESS.search(str(step.target))
        return not (is_harmless or isinstance(value(step), Tensor))  # it may switch the stream, say

    def may_change(self, tensors: Iterable[Node], own_steps: set[Node], last: Node) -> bool:
        """Whether another step might, from the first of `own_steps` until `last`."""
        memory, step = self._memory(tensors), min(own_steps)
        while step < last:
            if step not in own_steps and self._may_write(step, memory):
                return True
            step = step.next
        return False

    def _late_inputs(self, inputs: list[Node], place: Node) -> set[Node]:
        """What has to move before `place`."""
        late, pending = set(), list(inputs)
        while pending:
            if (node := pending.pop()) not in late and node >= place:
                late.add(node)
                pending += node.all_input_nodes
        return late

    def _obstacle(
        self, replacement: Replacement, inputs: list[Node], members: set[Node], late: set[Node]
    ) -> str | None:
        mode, dtype = self.modes[min(replacement.results)], value(replacement.products[0]).dtype
        has_norms = all(members >= between([norm.result], norm.inputs) for norm in replacement.norms)
        if any(map(torch_private.is_erased, inputs)) or not (has_norms and is_private(replacement.results, inputs)):
            return READ_ELSEWHERE
        if any(self.modes[node].differentiates != mode.differentiates for node in members) or any(
            self.modes[node] != mode for node in (*replacement.products, *late)
        ):
            return "autocast or the gradient mode changes in between"
        dtypes = {value(node).dtype for node in members if nodes.is_tensor(node)} - {*nodes.FULL_PRECISION}
        if dtypes | {value(node).dtype for node in replacement.products} != {dtype}:
            return "it rounds to another dtype in between"
        if not late.isdisjoint(members) or not all(nodes.is_pure(x) or x.op == "placeholder" for x in late):
            return "one of its inputs is not ready in time"
        touched = members | late | {x for node in late for x in node.all_input_nodes}
        if self.may_change([*inputs, *touched], members, max([*members, *replacement.later_readers])):
            return _MAY_CHANGE
        return None

    @contextlib.contextmanager
    def on_examples(self, place: Node, example: Any) -> Iterator[None]:
        """To compute with Dynamo's examples as at `place`. Without that dispatcher, symbolic sizes would be fixed."""
        with example.fake_mode, enable_python_dispatcher(), self.modes[place].entered():
            yield

    def _try(self, replacement: Replacement, taken: Notes) -> Any:
        """The results on Dynamo's examples, or why the call cannot stand for them."""
        examples = [value(node) for node in replacement.results]
        try:
            with self.on_examples(min(replacement.results), examples[0]):
                found = replacement.function(taken, *fx.map_arg(replacement.arguments, value))
        except Exception as refusal:  # the stock code can still run
            return str(refusal).partition("\n")[0]
        for ours, example in zip(found if isinstance(found, tuple) else (found,), examples, strict=False):
            if ours.dtype != example.dtype or not nodes.same_sizes(ours.shape, example.shape):
                return "its result has another dtype or shape than the kernel's"
        return gains.why_no_gain(taken) or found

    def fuse(self, replacement: Replacement) -> Node | str:
        """The new call, or why the graph stays as it is. Each node of a result lives on, and picks that result."""
        if not all(map(nodes.is_tensor, replacement.results)):
            return "its result is no plain tensor, or is reshaped in place"
        inputs, place = tensors_in(replacement.arguments), min(replacement.results)
        members, late = between(replacement.results, inputs), self._late_inputs(inputs, place)
        taken = Notes(tuple(map(Site, replacement.parts)), value(place).is_cuda)
        found = self._obstacle(replacement, inputs, members, late) or self._try(replacement, taken)
        if isinstance(found, str):
            self.reasons |= {norm.result: found for norm in replacement.norms}
            return found
        for node in sorted(late):
            place.prepend(node)
        call = self.add(place, replacement.function, (notes.nowhere(), *replacement.arguments), found)
        self.places.append((call, Place(taken, _module_path(replacement.products[0]))))
        for index, result in enumerate(replacement.results):
            picks = isinstance(found, tuple)
            self._redefine(result, self.add(result, operator.getitem, (call, index), found[index]) if picks else call)
        for node in members:
            node.meta["replaced"] = True  # it stays for as long as something reads its sizes
        self.prune(members - set(replacement.results))
        return call

    def add(self, place: Node, function: Callable[..., Any], arguments: tuple[Any, ...], example: Any) -> Node:
        with self.graph.inserting_before(place):
            node = self.graph.call_function(function, arguments)
        node.meta = {**place.meta, "example_value": example, "fusion": True}
        self.modes[node] = self.modes[place]
        return node

    def write_out(self, place: Node, function: Callable[..., Any], *arguments: Any) -> Node:
        """Puts each of the function's operations before `place`, as if Dynamo had traced it there."""
        tracer, step = fx.proxy.GraphAppendingTracer(self.graph), place.prev
        with self.graph.inserting_before(place):
            result: Node = function(*fx.map_arg(arguments, tracer.proxy)).node  # type: ignore[arg-type]
        with self.on_examples(place, value(tensors_in(arguments)[0])):
            while (step := step.next) is not place:
                args, kwargs = fx.map_arg((step.args, step.kwargs), value)
                operation: Any = getattr(Tensor, str(step.target)) if step.op == "call_method" else step.target
                step.meta = place.meta | {"example_value": operation(*args, **kwargs)}
                self.modes[step] = self.modes[place]
        return result

    def pick(self, call: Node, index: int) -> Node:
        """One of its further results."""
        return self.add(call.next, operator.getitem, (call, index), value(call)[index])

    def _redefine(self, result: Node, source: Node) -> None:
        result.target, result.args = laid_out_as(result, source)
        result.op, result.kwargs, result.meta["fusion"] = "call_function", {}, True
