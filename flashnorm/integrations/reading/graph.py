"""One path through a layer's forward, and the Python function that is made from it.

A value is a `Known`, a `Step`, a literal, or a tuple, slice, `Star` or dict of values.
"""

import copy
import itertools
import linecache
import math
import re
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

LITERALS = (bool, int, float, str, type(None), type(...))
CALL, ITEM, STORE = "{}", "{}[{}]", "{}[{}] = {}"
_VIEWS = (
    "view",
    "reshape",
    "flatten",
    "unflatten",
    "contiguous",
    "transpose",
    "permute",
    "split",
    "chunk",
    "unbind",
    "unsqueeze",
)
_numbers = itertools.count()


class Unreadable(Exception):
    """Its text completes a sentence that starts with a module's name."""

    line = ""  # where in the model's code, if that is known

    def __str__(self) -> str:
        return f"{self.args[0]} ({self.line})" if self.line else str(self.args[0])


@dataclass(eq=False)
class Known:
    """A value that exists before the layer runs, such as a submodule or a setting. `source` fetches it anew."""

    source: str
    value: Any
    path: str | None = None  # of a module, from the layer

    @property
    def name(self) -> str:
        return self.path or self.source.rsplit(".", 1)[-1]


@dataclass(eq=False)
class Step:
    """A value that the layer computes: `template` filled with the operands, and then called if it has `args`."""

    template: str
    operands: tuple[Any, ...] = ()
    args: tuple[Any, ...] | None = None
    kwargs: dict[str, Any] = field(default_factory=dict)
    owner: str = ""  # the path of the module in whose forward it stands
    kind: type | None = None  # of one of the layer's own arguments
    name: str | None = None  # that argument's
    parts: dict[str, "Step"] = field(default_factory=dict)  # that argument's attributes, whose kinds are known too
    line: str = ""  # where it stands in the model's code

    @property
    def callee(self) -> Known | None:
        called = self.template == CALL and self.args is not None and isinstance(self.operands[0], Known)
        return self.operands[0] if called else None

    @property
    def reads_sizes(self) -> bool:
        return self.template in ("{}.shape", "{}.shape[-1]", "{}.device", "{}.ndim") or self.calls_method("size", "dim")

    @property
    def is_view(self) -> bool:
        """Or it reads sizes, or picks an item."""
        return self.reads_sizes or self.template == ITEM or self.calls_method(*_VIEWS)

    @property
    def is_arithmetic(self) -> bool:
        return self.args is None and re.fullmatch(r"-?\{\}( (\+|-|\*|//|/|\*\*) \{\})?", self.template) is not None

    def located(self, reason: str) -> str:
        return f"{reason} ({self.line})" if self.line else reason

    def calls_method(self, *names: str) -> bool:
        return self.args is not None and self.template.removeprefix("{}.") in names


@dataclass(eq=False)
class Star:
    value: Any


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Star):
        yield from leaves(value.value)
    elif isinstance(value, slice):
        yield from leaves((value.start, value.stop, value.step))
    elif isinstance(value, (tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


def inputs_of(step: Step) -> list[Step]:
    return [x for x in leaves((step.operands, step.args, step.kwargs)) if isinstance(x, Step)]


def is_static(value: Any) -> bool:
    """Whether it can be worked out before the layer runs. Arithmetic on parameters is left to run in its place."""
    return not any(isinstance(x, Step) or isinstance(getattr(x, "value", x), Tensor) for x in leaves(value))


def _mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(value, Star):
        return Star(_mapped(value.value, function))
    if isinstance(value, slice):
        return slice(*_mapped((value.start, value.stop, value.step), function))
    if isinstance(value, dict):
        return {name: _mapped(item, function) for name, item in value.items()}
    return tuple([_mapped(item, function) for item in value]) if isinstance(value, tuple) else function(value)


def _needed(assignments: list[str], body: list[str]) -> list[str]:
    """`body`, after those of the assignments that it depends on."""
    for line in reversed(assignments):
        if re.search(rf"\b{line.split()[0]}\b", "\n".join(body)):
            body = [line, *body]
    return body


class Functions(NamedTuple):
    holds: Callable[[Any], bool | None]  # of a layer
    run: Callable[..., Any]  # returns None, before it has done anything, unless `holds`
    run_unchecked: Callable[..., Any]


class Graph:
    def __init__(self, layer: Any) -> None:
        self.steps: list[Step] = []
        self.result: Any = None
        self._prologue: dict[str, None] = {}  # lines in order, each once
        self._constants: dict[str, Any] = {}
        self._values: dict[str, Any] = {"layer": layer}  # the constants, and what the prologue fetches
        self._names: dict[object, str] = {}

    def constant(self, value: Any) -> Known:
        """The object itself, such as a class or a function of ours."""
        name = self._names.setdefault(id(value), f"c{len(self._names)}")
        self._constants[name] = self._values[name] = value
        return Known(name, value)

    def is_constant(self, value: Any) -> bool:
        return isinstance(value, Known) and value.source in self._constants

    def known(self, source: str) -> Known:
        try:
            return Known(source, eval(source, self._values))
        except Exception as error:
            raise Unreadable(f"raises {type(error).__name__}") from error

    def hoisted(self, source: str, path: str | None = None) -> Known:
        """Fetched once, before the first step."""
        value, name = self.known(source).value, self._names.setdefault(source, f"k{len(self._names)}")
        self._values[name] = value
        self._prologue[f"{name} = {source}"] = None
        return Known(name, value, path)

    def fields(self, module: Known) -> str:
        """Its `__dict__`. A module has a `__getattr__`, which makes each of its attributes several times slower."""
        return self.hoisted(f"{module.source}.__dict__").source

    def assume(self, source: str) -> bool:
        """Whether the condition is true now. The program is only for layers where it is the same."""
        outcome = bool(self.known(source).value)
        self._prologue[f"if {'not ' * outcome}({source}): return None"] = None
        return outcome

    def assume_same(self, source: str) -> Any:
        """Its value now, which the program is only for."""
        value = self.known(source).value
        plain = all(type(x) in LITERALS for x in (value if isinstance(value, (tuple, list)) else [value]))
        literal = plain and value is not None and not isinstance(value, bool)
        expected = repr(value) if type(value) in (bool, type(None)) else self.constant(value).source
        if literal:
            expected = repr(value) if isinstance(value, list) else self.render(value)
        if not self.assume(f"{source} {'==' if literal else 'is'} {expected}"):
            raise Unreadable("reads a value that is new each time")
        return value

    def users(self, value: Any) -> list[Step]:
        """A step for each use. Returning the value counts as one."""
        returning = Step("return {}", (self.result,))
        return [step for step in (*self.steps, returning) for x in inputs_of(step) if x is value]

    def redirect(self, old: Step, new: Any, within: list[Step] | None = None) -> None:
        def swap(value: Any) -> Any:
            return _mapped(value, lambda x: new if x is old else x)

        for step in self.steps if within is None else within:
            step.operands, step.args, step.kwargs = swap((step.operands, step.args, step.kwargs))
        if within is None:
            self.result = swap(self.result)

    def append(self, step: Step) -> Step:
        self.steps.append(step)
        return step

    def insert(self, before: Step, step: Step) -> Step:
        step.owner, step.line = before.owner, before.line
        self.steps.insert(self.steps.index(before), step)
        return step

    def remove(self, *steps: Step | None) -> None:
        self.steps = [step for step in self.steps if step not in steps]

    def render(self, value: Any) -> str:
        if isinstance(value, Known):
            return value.source
        if isinstance(value, Step):
            return value.template if value.kind else self._names.setdefault(value, f"t{len(self._names)}")
        if isinstance(value, Star):
            return f"*{self.render(value.value)}"
        if isinstance(value, slice):
            return f"slice{self.render((value.start, value.stop, value.step))}"
        if isinstance(value, dict):
            return "{" + ", ".join(f"{name!r}: {self.render(item)}" for name, item in value.items()) + "}"
        if isinstance(value, tuple):
            return "(" + "".join(f"{self.render(item)}, " for item in value) + ")"
        if type(value) not in LITERALS or (isinstance(value, float) and not math.isfinite(value)):
            return self.constant(value).source
        return f"({value!r})" if type(value) in (int, float) else repr(value)

    def expression(self, step: Step) -> str:
        text = step.template.format(*map(self.render, step.operands))
        if step.args is None:
            return text
        keywords = [f"{name}={self.render(value)}" for name, value in step.kwargs.items()]
        return f"{text}({', '.join([*map(self.render, step.args), *keywords])})"

    def _body(self) -> Iterator[str]:
        """Each value is freed after its last use, as the forward's own variables are when they are assigned again."""
        last_use = {x: step for step in self.steps for x in (step, *inputs_of(step)) if not x.kind}
        for x in leaves(self.result):
            last_use.pop(x, None)
        for step in self.steps:
            yield self.expression(step) if step.template == STORE else f"{self.render(step)} = {self.expression(step)}"
            if dead := [self.render(x) for x, last in last_use.items() if last is step and x.template != STORE]:
                yield f"del {', '.join(dead)}"
        yield f"return {self.render(self.result)}"

    def functions(self, parameters: str, title: str) -> Functions:
        """`run` takes the layer and `parameters`."""
        holds = ["def holds(layer):", *self._prologue, "return True"]
        run = [f"def run(layer, {parameters}):", *self._prologue, *self._body()]
        fetches = [line for line in self._prologue if not line.startswith("if ")]
        unchecked = [f"def run_unchecked(layer, {parameters}):", *_needed(fetches, [*self._body()])]
        return Functions(*self._defined(title, holds, run, unchecked))

    def outlined(self, steps: list[Step], parameters: list[Any], results: list[Step]) -> Callable[..., Any]:
        """A function of the parameters that runs these steps alone, and returns the results as a tuple."""
        inner = copy.copy(self)
        inner.steps, inner.result = [], ()
        values: dict[Any, Any] = {x: Known(f"a{i}", None) for i, x in enumerate(parameters)}
        for step in steps:
            fields = _mapped(
                (step.operands, step.args, step.kwargs),
                lambda x: values.get(x, x) if isinstance(x, (Step, Known)) else x,
            )
            values[step] = inner.append(Step(step.template, *fields))
        inner.result = tuple([values[step] for step in results])
        header = f"def run({', '.join(values[x].source for x in parameters)}):"
        return inner._defined(f"run {next(_numbers)}", [header, *inner._body()])[0]

    def _defined(self, title: str, *definitions: list[str]) -> list[Callable[..., Any]]:
        source = "\n".join("\n    ".join(lines) for lines in definitions) + "\n"
        file, namespace = f"<flashnorm: {title}>", dict(self._constants)
        linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file  # for tracebacks
        exec(compile(source, file, "exec"), namespace)
        names = [lines[0].removeprefix("def ").partition("(")[0] for lines in definitions]
        functions = [namespace.pop(name) for name in names]  # so that they are in no cycle
        weakref.finalize(functions[0], linecache.cache.pop, file, None)
        return functions
